//! Finds the gate of this machine's state directory, and starts one if none runs.

use std::ffi::OsString;
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::process::Command;

use super::{GlobalArgs, output};
use crate::app::protocol::{Attached, Request, Status, VERSION};
use crate::app::{Channel, connect};
use crate::config::{Settings, Source};
use crate::store::StateDir;
use crate::tls::{Authority, ClientFiles};

/// Longer than a gate takes to drain.
const START_TIMEOUT: Duration = Duration::from_secs(30);
/// A wait is explained once it is this long.
const MAX_QUIET_WAIT: Duration = Duration::from_secs(3);
const WATCH_EVERY: Duration = Duration::from_secs(1);
/// The gate reads these after it has left the starter's directory.
const PATH_VARIABLES: [&str; 3] = ["SSL_CERT_FILE", "SSL_CERT_DIR", "TMPDIR"];

/// Paces the tries while another process is starting or stopping in a state directory.
pub struct Attempts<'a> {
    state: &'a StateDir,
    began: Instant,
    has_explained: bool,
}

impl<'a> Attempts<'a> {
    pub fn new(state: &'a StateDir) -> Self {
        Self { state, began: Instant::now(), has_explained: false }
    }

    pub async fn pause(&mut self) -> Result<()> {
        let waited = self.began.elapsed();
        let holder = || {
            let process =
                self.state.lock_holder().map_or("a process".into(), |id| format!("process {id}"));
            format!("{process} holds the lock in {}", self.state.path().display())
        };
        ensure!(waited < START_TIMEOUT, "{} and does not answer", holder());
        if waited >= MAX_QUIET_WAIT && !std::mem::replace(&mut self.has_explained, true) {
            output::tell(format_args!("{}: waiting for it to start or stop", holder()));
        }
        tokio::time::sleep(Duration::from_millis(5) + waited / 10).await;
        Ok(())
    }
}

/// The running gate and what it says of itself.
pub async fn running(state: &StateDir) -> Result<Option<(Channel, Status)>> {
    let Some(mut gate) = connect(state).await? else { return Ok(None) };
    // A gate that is stopping hangs up.
    let Some(Ok(status)) = gate.try_ask::<Status>(&Request::Status).await? else { return Ok(None) };
    if status.version == VERSION {
        return Ok(Some((gate, status)));
    }
    ensure!(
        ask_to_leave(&mut gate).await?,
        "the running gate (process {}) is another version of crawlgate: restart it",
        status.process
    );
    Ok(None)
}

/// Returns whether the gate is leaving.
pub async fn ask_to_leave(gate: &mut Channel) -> Result<bool> {
    gate.try_ask(&Request::GiveWay).await?.unwrap_or(Ok(true)).map_err(|why| anyhow!(why))
}

/// After a pause, what the gate says of its journal. A silent gate is an error, and an absent one is not.
pub async fn poll(state: &StateDir) -> Result<Option<String>> {
    tokio::time::sleep(WATCH_EVERY).await;
    let Ok(Some(mut gate)) = connect(state).await else { return Ok(None) };
    let status = gate.try_ask::<Status>(&Request::Status).await?;
    Ok(status.and_then(|it| it.ok()?.journal_problem))
}

/// For work that fetches through a port, where a long wait for a slot looks just like a hang.
pub async fn unless_gate_hangs<T>(
    global: &GlobalArgs,
    work: impl Future<Output = Result<T>>,
) -> Result<T> {
    let state = StateDir::new(&global.source()?.state_dir()?);
    let hang = async {
        loop {
            poll(&state).await?;
        }
    };
    tokio::select! {
        done = work => done,
        error = hang => error,
    }
}

/// Becomes a user of a gate with these settings, for as long as the channel stays open.
/// Only the gate reads the secrets that they name.
pub async fn attach(global: &GlobalArgs) -> Result<Channel> {
    attach_in(&StateDir::new(&global.source()?.state_dir()?), global).await
}

/// For a caller that has read the settings for their state directory already.
pub async fn attach_in(state: &StateDir, global: &GlobalArgs) -> Result<Channel> {
    let source = Source { state_dir: Some(state.path().into()), ..global.source()? };
    let mut attempts = Attempts::new(state);
    let mut may_start = true;
    loop {
        match running(state).await? {
            Some((mut gate, _)) => {
                match gate.try_ask(&Request::Attach(source.clone().into())).await? {
                    Some(Ok(Attached::Yes)) => {
                        if global.verbose {
                            let place: String = gate.ask(&Request::Verbose).await?;
                            output::tell(format_args!(
                                "each step of each request is logged to {place}"
                            ));
                        }
                        return Ok(gate);
                    }
                    Some(Err(why)) => bail!(why),
                    Some(Ok(Attached::Leaving)) | None => {}
                }
            }
            None if std::mem::take(&mut may_start) => {
                start(&source).await?;
                continue;
            }
            None => {}
        }
        attempts.pause().await?;
        may_start = true;
    }
}

/// Returns once the gate is ready, or has found another in its place.
async fn start(source: &Source) -> Result<()> {
    let mut gate = Command::new(std::env::current_exe()?)
        .arg("on-demand")
        .envs(
            PATH_VARIABLES.into_iter().filter_map(|name| Some((name, with_absolute_paths(name)?))),
        )
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()
        .context("cannot start a gate")?;
    let (mut input, mut output) =
        gate.stdin.take().zip(gate.stdout.take()).context("the gate has no pipes")?;
    input.write_all(&serde_json::to_vec(source)?).await.context("cannot start a gate")?;
    drop(input);
    let mut complaint = String::new();
    let Ok(read) = tokio::time::timeout(START_TIMEOUT, output.read_to_string(&mut complaint)).await
    else {
        bail!(
            "the gate (process {}) is starting, and does not answer yet",
            gate.id().unwrap_or_default()
        );
    };
    read?;
    ensure!(complaint.is_empty(), complaint);
    Ok(())
}

fn with_absolute_paths(variable: &str) -> Option<OsString> {
    let value = std::env::var_os(variable)?;
    let paths =
        std::env::split_paths(&value).map(|path| std::path::absolute(&path).unwrap_or(path));
    std::env::join_paths(paths).ok()
}

/// The CA's files and the running gate, if any. With no gate, this makes the files itself.
pub async fn client_files(settings: &Settings) -> Result<(ClientFiles, Option<Status>)> {
    let state = StateDir::new(&settings.state_dir);
    let files = ClientFiles::in_folder(state.path());
    let mut attempts = Attempts::new(&state);
    loop {
        if let Some((_, status)) = running(&state).await? {
            return Ok((files, Some(status)));
        }
        if let Some(_lock) = state.lock()? {
            files.write(
                &Authority::open(&settings.tls, state.path())?.chain,
                &settings.tls.extra_roots,
            )?;
            return Ok((files, None));
        }
        attempts.pause().await?;
    }
}

/// What a proxy URL needs to act as a crawler.
pub fn credentials(
    settings: &Settings,
    crawler: Option<String>,
) -> Result<Option<(String, String)>> {
    if crawler.is_none() && settings.has_passwords() {
        output::tell(
            "this gate has passwords: add --crawler NAME, unless a crawler's `from` chooses one",
        );
    }
    crawler.map(|name| settings.credentials(&name)).transpose()
}
