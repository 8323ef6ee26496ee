//! Finds the gate of this machine's state directory, and starts one if none runs.

use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::process::Command;

use super::{Place, output};
use crate::app::protocol::{Attached, Request, Status, VERSION};
use crate::app::{Channel, connect};
use crate::config::{Settings, Source};
use crate::store::StateDir;
use crate::tls::{Authority, ClientFiles};

/// Longer than a gate takes to drain.
const PATIENCE: Duration = Duration::from_secs(30);

/// Paces the tries while another process is starting or stopping in a state directory.
pub struct Attempts<'a> {
    state: &'a StateDir,
    began: Instant,
}

impl<'a> Attempts<'a> {
    pub fn new(state: &'a StateDir) -> Self {
        Self { state, began: Instant::now() }
    }

    pub async fn pause(&mut self) -> Result<()> {
        let waited = self.began.elapsed();
        ensure!(
            waited < PATIENCE,
            "a process holds the lock in {} and does not answer",
            self.state.path().display()
        );
        tokio::time::sleep(Duration::from_millis(5) + waited / 10).await;
        Ok(())
    }
}

/// The running gate and what it says of itself.
pub async fn running(state: &StateDir) -> Result<Option<(Channel, Status)>> {
    let Some(mut gate) = connect(state).await? else { return Ok(None) };
    // A gate that is stopping hangs up.
    let Ok(Ok(status)) = gate.try_ask::<Status>(&Request::Status).await else { return Ok(None) };
    if status.version == VERSION {
        return Ok(Some((gate, status)));
    }
    let is_leaving = gate.ask::<bool>(&Request::GiveWay).await?;
    ensure!(
        is_leaving,
        "the running gate (process {}) is another version of crawlgate: restart it",
        status.process
    );
    Ok(None)
}

/// Becomes a user of a gate with these settings, for as long as the channel stays open.
/// Only the gate reads the secrets that they name.
pub async fn attach(place: &Place) -> Result<Channel> {
    attach_in(&StateDir::new(&place.source()?.state_dir()?), place).await
}

/// For a caller that has read the settings for their state directory already.
pub async fn attach_in(state: &StateDir, place: &Place) -> Result<Channel> {
    let source = Source { state_dir: Some(state.path().into()), ..place.source()? };
    let mut attempts = Attempts::new(state);
    let mut may_start = true;
    loop {
        match running(state).await? {
            Some((mut gate, _)) => {
                match gate.try_ask(&Request::Attach(source.clone().into())).await {
                    Ok(Ok(Attached::Yes)) => return Ok(gate),
                    Ok(Err(why)) => bail!(why),
                    Ok(Ok(Attached::Leaving)) | Err(_) => {}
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
    output.read_to_string(&mut complaint).await?;
    ensure!(complaint.is_empty(), complaint);
    Ok(())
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
