//! One thread owns the SQLite connection, and commits whatever is queued as one transaction.

use std::path::{Path, PathBuf};
use std::pin::Pin;
use std::sync::mpsc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use rusqlite::{Connection, ErrorCode};
use tokio::sync::oneshot;

const SCHEMA: &str = "
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = NORMAL;
    CREATE TABLE IF NOT EXISTS running (since TEXT NOT NULL);
    CREATE TABLE IF NOT EXISTS pacing (host TEXT PRIMARY KEY, state TEXT NOT NULL) WITHOUT ROWID;
    CREATE TABLE IF NOT EXISTS traffic (
        minute INTEGER PRIMARY KEY,
        allowed INTEGER, refused INTEGER, failed INTEGER,
        hits INTEGER, revalidated INTEGER, misses INTEGER, spared_bytes INTEGER
    );
    CREATE TABLE IF NOT EXISTS user_agents (
        crawler TEXT PRIMARY KEY, user_agent TEXT NOT NULL, since INTEGER NOT NULL
    ) WITHOUT ROWID;
    CREATE TABLE IF NOT EXISTS runs (
        id TEXT PRIMARY KEY, crawler TEXT NOT NULL, last_seen INTEGER NOT NULL, details TEXT NOT NULL
    ) WITHOUT ROWID;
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
const LOG_EVERY: Duration = Duration::from_secs(60);

#[derive(Debug, Clone, thiserror::Error)]
#[error("{message}")]
pub struct StoreError {
    message: String,
    pub is_damage: bool,
}

impl From<rusqlite::Error> for StoreError {
    fn from(error: rusqlite::Error) -> Self {
        let code = error.sqlite_error_code();
        let is_damage = matches!(code, Some(ErrorCode::NotADatabase | ErrorCode::DatabaseCorrupt))
            || matches!(error, rusqlite::Error::FromSqlConversionFailure(..));
        Self { message: error.to_string(), is_damage }
    }
}

/// Does its work inside the transaction, and returns what to do once that has ended.
type Job = Box<dyn FnOnce(&Connection) -> Reply + Send>;
/// Returns the error that it passed on, if any.
type Reply = Box<dyn FnOnce(Result<(), StoreError>) -> Option<StoreError>>;

#[derive(Clone)]
pub struct Store(mpsc::Sender<Job>);

/// Work that is queued, and ready when it has been committed.
#[must_use]
pub struct Pending<T>(oneshot::Receiver<Result<T, StoreError>>);

impl<T> Pending<T> {
    /// Lets the work finish in the background. A failure is logged.
    pub fn detach(self) {}
}

impl<T> Future for Pending<T> {
    type Output = Result<T, StoreError>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let stopped = |_| {
            Err(StoreError { message: "the database thread has stopped".into(), is_damage: false })
        };
        Pin::new(&mut self.0).poll(cx).map(|reply| reply.unwrap_or_else(stopped))
    }
}

/// What becomes of a database that SQLite cannot read.
#[derive(Clone, Copy, PartialEq)]
pub enum WhenDamaged {
    SetAside,
    /// For what can be fetched again.
    Discard,
}

/// A database file, and how to start it afresh.
struct DatabaseFile {
    path: PathBuf,
    schema: &'static str,
    when_damaged: WhenDamaged,
}

impl Store {
    /// The state database.
    pub fn open(path: &Path) -> anyhow::Result<Self> {
        Self::with_schema(path, SCHEMA, WhenDamaged::SetAside)
    }

    pub fn with_schema(
        path: &Path,
        schema: &'static str,
        when_damaged: WhenDamaged,
    ) -> anyhow::Result<Self> {
        let file = DatabaseFile { path: path.into(), schema, when_damaged };
        let database = match file.connect().map_err(StoreError::from) {
            Err(error) if error.is_damage => file.start_afresh(&error)?,
            opened => opened?,
        };
        let (jobs, queue) = mpsc::channel();
        let run = move || serve(&file, database, &queue);
        std::thread::Builder::new().name("store".into()).spawn(run)?;
        Ok(Self(jobs))
    }

    pub fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Connection) -> rusqlite::Result<T> + Send + 'static,
    ) -> Pending<T> {
        let (sender, receiver) = oneshot::channel();
        // If the thread is gone, the sender is dropped with the job, and `Pending` says so.
        _ = self.0.send(Box::new(move |database| {
            let result = work(database).map_err(StoreError::from);
            Box::new(move |committed| {
                let result = result.and_then(|value| committed.map(|()| value));
                let error = result.as_ref().err().cloned();
                _ = sender.send(result);
                error
            })
        }));
        Pending(receiver)
    }
}

impl DatabaseFile {
    fn connect(&self) -> rusqlite::Result<Connection> {
        let database = Connection::open(&self.path)?;
        database.set_prepared_statement_cache_capacity(32);
        database.execute_batch(self.schema).map(|()| database)
    }

    fn start_afresh(&self, damage: &StoreError) -> anyhow::Result<Connection> {
        let now = jiff::Timestamp::now().as_millisecond();
        let aside = self.path.with_added_extension(format!("damaged-{now}"));
        for suffix in ["", "-wal", "-shm"] {
            let [from, to] = [&self.path, &aside].map(|path| format!("{}{suffix}", path.display()));
            match self.when_damaged {
                _ if !std::fs::exists(&from)? => {}
                WhenDamaged::SetAside => std::fs::rename(from, to)?,
                WhenDamaged::Discard => std::fs::remove_file(from)?,
            }
        }
        let kept = match self.when_damaged {
            WhenDamaged::SetAside => format!(" It is kept as {}", aside.display()),
            WhenDamaged::Discard => String::new(),
        };
        let path = self.path.display();
        tracing::error!("{path} is damaged ({damage}), so a new one is begun.{kept}");
        Ok(self.connect()?)
    }
}

fn serve(file: &DatabaseFile, mut database: Connection, queue: &mpsc::Receiver<Job>) {
    let path = file.path.display();
    let mut logged_at: Option<Instant> = None;
    while let Ok(first) = queue.recv() {
        let transaction = database.unchecked_transaction();
        let batch = std::iter::once(first).chain(queue.try_iter().take(MAX_BATCH));
        let replies: Vec<_> = batch.map(|job| job(&database)).collect();
        let committed = transaction.and_then(|it| it.commit()).map_err(StoreError::from);
        let errors = replies.into_iter().filter_map(|reply| reply(committed.clone()));
        match errors.max_by_key(|error| error.is_damage) {
            Some(error) if error.is_damage => {
                drop(database);
                database = match file.start_afresh(&error) {
                    Ok(database) => database,
                    Err(error) => return tracing::error!("cannot replace {path}: {error}"),
                };
            }
            Some(error) if logged_at.is_none_or(|at| at.elapsed() > LOG_EVERY) => {
                tracing::error!("cannot use {path}: {error}");
                logged_at = Some(Instant::now());
            }
            _ => {}
        }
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
