//! `log`, `report`, `manifest`, `check` and the end of a run, for a teammate with `--gate`.
//!
//! The question is JSON. The answer is JSON lines, each a record or a `Reply`. Blank lines show that the gate is alive.

use std::collections::HashSet;
use std::io::{self, BufWriter, Write};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use bytes::Bytes;
use futures_util::stream;
use http_body_util::{BodyExt, Limited};
use hyper::Response;
use hyper::body::Incoming;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::{Semaphore, SemaphorePermit, mpsc};
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};

use super::RunStatus;
use super::client::ClientConnection;
use super::response::ResponseBody;
use crate::config::{Mode, Purposes};
use crate::journal::Id;
use crate::policy::{Caller, CheckResult};
use crate::review::{Access, Format, Journals, ManifestFormat, Query, StoredRun, render};
use crate::store::History;
use crate::tls::sha256_hex;

pub const ASK_PATH: &str = "/ask";
const MAX_QUESTION_BYTES: usize = 32 << 20;
const HEARTBEAT: Duration = Duration::from_secs(2);
const FOLLOW_EVERY: Duration = Duration::from_millis(200);
/// How long the last requests of a run may take to end, once its command has.
const DRAIN_TIME: Duration = Duration::from_secs(3);

/// So that teammates cannot take every core from the crawls.
static READERS: Semaphore = Semaphore::const_new(2);
/// A log is read only as fast as its client takes it, which may be not at all, so logs have a limit of their own.
static LOGS: Semaphore = Semaphore::const_new(64);

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Ask {
    pub question: Question,
    /// A run's id and token, which let a client with no password read that run.
    pub own_run: Option<(String, u128)>,
}

#[derive(Serialize, Deserialize)]
pub enum Question {
    Log { query: Query, follow: bool },
    Record { id: Id, as_json: bool },
    Report { query: Query, format: Format },
    Manifest { query: Query, format: ManifestFormat },
    Check { urls: Vec<String>, purposes: Purposes },
    EndRun { token: u128, exit_code: u8 },
}

#[derive(Serialize, Deserialize)]
pub enum Reply {
    /// For stdout.
    Text(String),
    /// For stderr.
    Warning(String),
    Error(String),
    Checked(Vec<CheckResult>),
    Ended(Box<RunStatus>),
}

pub(super) fn token_sha256(token: u128) -> String {
    sha256_hex(&token.to_le_bytes())
}

impl Reply {
    fn line(&self) -> Bytes {
        (serde_json::to_string(self).expect("plain data") + "\n").into()
    }
}

fn log_permit() -> Result<SemaphorePermit<'static>> {
    LOGS.try_acquire().ok().context("too many logs are being read at this gate: try again later")
}

#[derive(Clone)]
struct Replies(mpsc::Sender<Bytes>);

impl Replies {
    async fn send(&self, reply: Reply) {
        _ = self.0.send(reply.line()).await;
    }

    async fn warn(&self, warning: Option<String>) {
        if let Some(warning) = warning {
            self.send(Reply::Warning(warning)).await;
        }
    }
}

/// For a thread that may block.
impl Write for Replies {
    fn write(&mut self, lines: &[u8]) -> io::Result<usize> {
        self.0.blocking_send(Bytes::copy_from_slice(lines)).map_err(io::Error::other)?;
        Ok(lines.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub(super) fn answer(
    client: Arc<ClientConnection>,
    caller: Caller,
    body: Incoming,
) -> Response<ResponseBody> {
    let (sender, receiver) = mpsc::channel(4);
    let replies = Replies(sender);
    tokio::spawn(async move {
        let work = client.closing.run_until_cancelled(reply(&client, caller, body, &replies));
        if let Err(error) = work.await.context("the gate is stopping").flatten() {
            replies.send(Reply::Error(format!("{error:#}"))).await;
        }
    });
    ResponseBody::stream(stream::unfold(receiver, async |mut receiver| {
        let next = timeout(HEARTBEAT, receiver.recv()).await.unwrap_or(Some("\n".into()));
        Some((next?, receiver))
    }))
}

async fn reply(
    client: &ClientConnection,
    caller: Caller,
    body: Incoming,
    replies: &Replies,
) -> Result<()> {
    let body = Limited::new(body, MAX_QUESTION_BYTES).collect().await.map_err(|it| anyhow!(it))?;
    let Ask { question, own_run } = serde_json::from_slice(&body.to_bytes())
        .context("the gate does not support this command, so it may need an upgrade")?;
    let journals = journals_for(client, &caller, own_run, replies);
    match question {
        Question::Check { urls, purposes } => {
            let purposes = Purposes::declared(caller.purposes.iter().chain(purposes.iter()));
            let (mut caller, noted) = (caller.clone(), Mutex::new(HashSet::<String>::new()));
            (caller.purposes, caller.mode) = (purposes, Mode::Enforce);
            let checked =
                client.worker.check_all(urls, &caller, |it| noted.lock().insert(it.into()));
            replies.send(Reply::Checked(checked.await)).await;
        }
        Question::EndRun { token, exit_code } => {
            let run = client
                .listener
                .remote_runs
                .get(&token)
                .context("the gate has restarted while the command ran")?;
            let drained = async {
                while !run.is_idle() {
                    sleep(Duration::from_millis(10)).await;
                }
            };
            _ = timeout(DRAIN_TIME, drained).await;
            replies
                .send(Reply::Ended(
                    client.listener.last_status_of(&run, Some(exit_code)).await.into(),
                ))
                .await;
        }
        Question::Record { id, as_json } => {
            let journals = journals.await?;
            let found = read(move || journals.record(id)).await?;
            let found = found.with_context(|| format!("none of your records has the id {id}"))?;
            replies.send(Reply::Text(found.printed(as_json))).await;
        }
        Question::Report { query, format } => {
            let journals = journals.await?;
            let (text, warning) = read(move || {
                let ((report, warning), mut text) = (journals.report(query, |_| {})?, Vec::new());
                render(&report, format, &mut text)?;
                Ok((String::from_utf8(text)?, warning))
            })
            .await?;
            replies.warn(warning).await;
            replies.send(Reply::Text(text)).await;
        }
        Question::Manifest { query, format } => {
            let (journals, _permit, mut out) = (journals.await?, log_permit()?, replies.clone());
            let send = move |text: &str| out.write_all(&Reply::Text(text.into()).line());
            for warning in spawn_blocking(move || journals.manifest(query, format, send)).await?? {
                replies.send(Reply::Warning(warning)).await;
            }
        }
        Question::Log { query, follow } => log(journals.await?, query, follow, replies).await?,
    }
    Ok(())
}

async fn read<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    let permit = READERS.acquire().await?;
    spawn_blocking(move || (work(), permit).0).await?
}

async fn log(journals: Journals, query: Query, follow: bool, replies: &Replies) -> Result<()> {
    ensure!(!(follow && query.lost), "lost pages cannot be followed");
    let _permit = log_permit()?;
    let mut log = read(move || journals.log(query)).await?;
    loop {
        let mut out = BufWriter::with_capacity(64 << 10, replies.clone());
        log = spawn_blocking(move || {
            log.read(|_, line| out.write_all(line))?;
            anyhow::Ok(out.flush().map(|()| log)?)
        })
        .await??;
        if !follow || timeout(FOLLOW_EVERY, replies.0.closed()).await.is_ok() {
            replies.warn(log.warning()).await;
            return Ok(());
        }
    }
}

/// Anyone can claim a name, so a name alone opens no records.
async fn journals_for(
    client: &ClientConnection,
    caller: &Caller,
    own_run: Option<(String, u128)>,
    replies: &Replies,
) -> Result<Journals> {
    const WHY: &str = "only a [[crawler]] with a password or `from` can read all of its records";
    let gate = client.gate();
    replies.warn(gate.journal.clone().problem().await).await;
    let all = Journals::of(&gate.state);
    if caller.is_authenticated() {
        return Ok(Journals { access: Access::Crawler(caller.crawler.to_string()), ..all });
    }
    let Some((id, token)) = own_run else {
        bail!(
            "{WHY}. Other clients can read only the runs that they started from this account, and this is not one of them"
        );
    };
    let states = all.states.clone();
    let run = read(move || StoredRun::find(&History::open(&states)?, &id)).await?;
    let run = run
        .filter(|it| it.token_sha256 == Some(token_sha256(token)))
        .context("the gate has no such run on record")?;
    replies.warn(Some(format!("this is run {} alone: {WHY}", run.id))).await;
    Ok(Journals { access: Access::Run(run.id), ..all })
}
