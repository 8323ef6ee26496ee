//! One thread owns the SQLite connection, and commits whatever is queued as one transaction.

use std::path::Path;
use std::pin::Pin;
use std::sync::mpsc;
use std::task::{Context, Poll};

use rusqlite::{Connection, ErrorCode};
use tokio::sync::oneshot;

const SCHEMA: &str = "
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = NORMAL;
    CREATE TABLE IF NOT EXISTS running (since TEXT NOT NULL);
    CREATE TABLE IF NOT EXISTS pacing (host TEXT PRIMARY KEY, state TEXT NOT NULL) WITHOUT ROWID;
    CREATE TABLE IF NOT EXISTS traffic (minute INTEGER PRIMARY KEY, allowed INTEGER, refused INTEGER, failed INTEGER);
    CREATE TABLE IF NOT EXISTS robots_files (sha256 TEXT PRIMARY KEY, body BLOB NOT NULL);
    CREATE TABLE IF NOT EXISTS robots_copies (
        host TEXT NOT NULL,
        origin TEXT NOT NULL,
        only_for TEXT NOT NULL,
        sha256 TEXT NOT NULL,
        details TEXT NOT NULL,
        PRIMARY KEY (host, origin, only_for)
    ) WITHOUT ROWID;
    CREATE TABLE IF NOT EXISTS robots_history (
        host TEXT NOT NULL,
        origin TEXT NOT NULL,
        first_seen INTEGER NOT NULL,
        last_seen INTEGER NOT NULL,
        status INTEGER NOT NULL,
        sha256 TEXT NOT NULL,
        PRIMARY KEY (host, origin, first_seen)
    ) WITHOUT ROWID;
";

const MAX_BATCH: usize = 256;

#[derive(Debug, Clone, thiserror::Error)]
#[error("{0}")]
pub struct StoreError(String);

impl From<rusqlite::Error> for StoreError {
    fn from(error: rusqlite::Error) -> Self {
        Self(error.to_string())
    }
}

/// Does its work inside the transaction, and returns what to do once that has ended.
type Job = Box<dyn FnOnce(&Connection) -> Reply + Send>;
type Reply = Box<dyn FnOnce(Result<(), StoreError>)>;

#[derive(Clone)]
pub struct Store(mpsc::Sender<Job>);

/// Work that is queued, and ready when it has been committed.
#[must_use]
pub struct Pending<T>(oneshot::Receiver<Result<T, StoreError>>);

impl<T> Pending<T> {
    /// Lets the work go on unwatched. A failure is logged.
    pub fn detach(self) {}
}

impl<T> Future for Pending<T> {
    type Output = Result<T, StoreError>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let stopped = |_| Err(StoreError("the database thread has stopped".into()));
        Pin::new(&mut self.0).poll(cx).map(|reply| reply.unwrap_or_else(stopped))
    }
}

impl Store {
    pub fn open(path: &Path) -> anyhow::Result<Self> {
        let database = match connect(path) {
            Err(error)
                if matches!(
                    error.sqlite_error_code(),
                    Some(ErrorCode::NotADatabase | ErrorCode::DatabaseCorrupt)
                ) =>
            {
                set_aside(path, &error)?;
                connect(path)?
            }
            opened => opened?,
        };
        let (jobs, queue) = mpsc::channel();
        std::thread::Builder::new().name("store".into()).spawn(move || serve(&database, &queue))?;
        Ok(Self(jobs))
    }

    pub(super) fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Connection) -> rusqlite::Result<T> + Send + 'static,
    ) -> Pending<T> {
        let (sender, receiver) = oneshot::channel();
        // If the thread is gone, the sender is dropped with the job, and `Pending` says so.
        _ = self.0.send(Box::new(move |database| {
            let result = work(database).map_err(StoreError::from);
            Box::new(move |committed| {
                if let Err(Err(error)) = sender.send(committed.and(result)) {
                    tracing::error!("cannot write to the state database: {error}");
                }
            })
        }));
        Pending(receiver)
    }
}

fn connect(path: &Path) -> rusqlite::Result<Connection> {
    let database = Connection::open(path)?;
    database.execute_batch(SCHEMA)?;
    Ok(database)
}

fn set_aside(path: &Path, damage: &rusqlite::Error) -> std::io::Result<()> {
    let aside =
        path.with_added_extension(format!("damaged-{}", jiff::Timestamp::now().as_second()));
    for suffix in ["", "-wal", "-shm"] {
        let [from, to] = [path, &aside].map(|path| format!("{}{suffix}", path.display()));
        if std::fs::exists(&from)? {
            std::fs::rename(from, to)?;
        }
    }
    tracing::error!(
        "the state database is damaged ({damage}): moved it to {} and started afresh",
        aside.display()
    );
    Ok(())
}

fn serve(database: &Connection, queue: &mpsc::Receiver<Job>) {
    while let Ok(first) = queue.recv() {
        let transaction = database.unchecked_transaction();
        let batch = std::iter::once(first).chain(queue.try_iter().take(MAX_BATCH));
        let replies: Vec<_> = batch.map(|job| job(database)).collect();
        let committed = transaction.and_then(|it| it.commit()).map_err(StoreError::from);
        replies.into_iter().for_each(|reply| reply(committed.clone()));
    }
}

pub(super) fn to_json(value: &impl serde::Serialize) -> rusqlite::Result<String> {
    serde_json::to_string(value)
        .map_err(|error| rusqlite::Error::ToSqlConversionFailure(error.into()))
}

pub(super) fn from_json<T: serde::de::DeserializeOwned>(
    row: &rusqlite::Row,
    column: usize,
) -> rusqlite::Result<T> {
    serde_json::from_str(row.get_ref(column)?.as_str()?).map_err(|error| {
        rusqlite::Error::FromSqlConversionFailure(column, rusqlite::types::Type::Text, error.into())
    })
}
