//! Finds the gate of this machine's state directory, and starts one if none runs.

use std::ffi::OsString;
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::de::DeserializeOwned;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::process::Command;
use tokio::time::timeout;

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
/// The gate reads these after it has left its parent's working directory.
const PATH_VARIABLES: [&str; 3] = ["SSL_CERT_FILE", "SSL_CERT_DIR", "TMPDIR"];

/// Backs off between attempts while another process starts or stops in a state directory.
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
        if waited >= MAX_QUIET_WAIT && !self.has_explained {
            self.has_explained = true;
            output::eprint(format_args!("{}: waiting for it to start or stop", holder()));
        }
        tokio::time::sleep(Duration::from_millis(5) + waited / 10).await;
        Ok(())
    }
}

/// A channel to the running gate, and its status.
pub async fn running(state: &StateDir) -> Result<Option<(Channel, Status)>> {
    let Some(mut gate) = connect(state).await? else { return Ok(None) };
    // A gate that is stopping hangs up.
    let Some(Ok(status)) = gate.try_call::<Status>(&Request::Status).await? else {
        return Ok(None);
    };
    if status.version == VERSION {
        return Ok(Some((gate, status)));
    }
    ensure!(
        ask_to_stop(&mut gate).await?,
        "the running gate (process {}) is another version of crawlgate: restart it",
        status.process
    );
    Ok(None)
}

/// Returns whether the gate is stopping.
pub async fn ask_to_stop(gate: &mut Channel) -> Result<bool> {
    gate.try_call(&Request::GiveWay).await?.unwrap_or(Ok(true)).map_err(|why| anyhow!(why))
}

/// Asks on a connection of its own. A hung gate is an error, and an absent one is not.
pub async fn poll<T: DeserializeOwned>(state: &StateDir, request: &Request) -> Result<Option<T>> {
    let Ok(Some(mut gate)) = connect(state).await else { return Ok(None) };
    Ok(gate.try_call(request).await?.and_then(Result::ok))
}

/// Fails if the gate hangs. `work` cannot tell that from a long wait for a slot.
pub async fn unless_gate_hangs<T>(
    global: &GlobalArgs,
    work: impl Future<Output = Result<T>>,
) -> Result<T> {
    let state = global.state()?;
    let hang = async {
        loop {
            tokio::time::sleep(WATCH_EVERY).await;
            poll::<Status>(&state, &Request::Status).await?;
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
    attach_in(&global.state()?, global).await
}

/// For a caller that has read the settings for their state directory already.
pub async fn attach_in(state: &StateDir, global: &GlobalArgs) -> Result<Channel> {
    let source = Source { state_dir: Some(state.path().into()), ..global.source()? };
    let mut attempts = Attempts::new(state);
    loop {
        let mut found = running(state).await?;
        if found.is_none() {
            start(&source).await?;
            found = running(state).await?;
        }
        if let Some((mut gate, _)) = found
            && let Some(answer) = gate.try_call(&Request::Attach(source.clone().into())).await?
            && let Attached::Yes = answer.map_err(|why| anyhow!(why))?
        {
            if global.verbose {
                let log: String = gate.call(&Request::Verbose).await?;
                output::eprint(format_args!("each step of each request is logged to {log}"));
            }
            return Ok(gate);
        }
        attempts.pause().await?;
    }
}

/// Returns once the new gate is ready, or has found that another holds the lock.
async fn start(source: &Source) -> Result<()> {
    let paths = PATH_VARIABLES.map(|name| Some((name, with_absolute_paths(name)?)));
    let mut gate = Command::new(std::env::current_exe()?)
        .arg("on-demand")
        .envs(paths.into_iter().flatten())
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()
        .context("cannot start a gate")?;
    let mut input = gate.stdin.take().context("the gate has no pipes")?;
    let mut output = gate.stdout.take().context("the gate has no pipes")?;
    input.write_all(&serde_json::to_vec(source)?).await.context("cannot start a gate")?;
    drop(input);
    let mut error = String::new();
    let Ok(read) = timeout(START_TIMEOUT, output.read_to_string(&mut error)).await else {
        let id = gate.id().unwrap_or_default();
        bail!("the gate (process {id}) is starting, and does not answer yet");
    };
    read?;
    ensure!(error.is_empty(), error);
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
            let authority = Authority::open(&settings.tls, state.path())?;
            files.write(&authority.chain, &settings.tls.extra_roots)?;
            return Ok((files, None));
        }
        attempts.pause().await?;
    }
}

/// What a proxy URL needs to act as a crawler.
pub fn credentials(settings: &Settings, name: Option<String>) -> Result<Option<(String, String)>> {
    if name.is_none() && settings.has_passwords() {
        output::eprint(
            "this gate has passwords: add --crawler NAME, unless a crawler's `from` chooses one",
        );
    }
    name.map(|name| settings.credentials(&name)).transpose()
}
