//! The Unix socket in the state directory, whose mode keeps other users out.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::pin::pin;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::time::timeout;

use super::protocol::{Answer, Request};
use crate::store::StateDir;

/// The longest path that safely fits in a Unix socket address.
const MAX_PATH: usize = 100;
const HEARTBEAT: Duration = Duration::from_secs(1);
/// Counted, not timed, so that a command which was itself suspended does not blame the gate.
const MAX_MISSED_HEARTBEATS: u32 = 5;

/// A short enough path to the socket. It is valid only while the returned directory stays open.
fn address(state: &StateDir) -> io::Result<(PathBuf, Option<File>)> {
    let path = state.socket();
    if path.as_os_str().len() <= MAX_PATH || !cfg!(target_os = "linux") {
        return Ok((path, None));
    }
    let folder = File::open(state.path())?;
    let short = PathBuf::from(format!("/proc/self/fd/{}", folder.as_raw_fd()));
    Ok((short.join(path.file_name().unwrap_or_default()), Some(folder)))
}

/// The caller must hold the directory's lock, so any existing socket is stale.
pub(super) fn listen(state: &StateDir) -> Result<UnixListener> {
    _ = std::fs::remove_file(state.socket());
    let bound = address(state).and_then(|(path, _folder)| UnixListener::bind(path));
    bound.with_context(|| format!("cannot listen on {}", state.socket().display()))
}

/// The gate of this state directory, if one runs.
pub async fn connect(state: &StateDir) -> Result<Option<Channel>> {
    let connect = async {
        let (path, _folder) = address(state)?;
        UnixStream::connect(path).await
    };
    match connect.await {
        Ok(stream) => Ok(Some(Channel::new(stream))),
        Err(error)
            if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::ConnectionRefused) =>
        {
            Ok(None)
        }
        Err(error) => Err(error)
            .with_context(|| format!("cannot reach the gate at {}", state.socket().display())),
    }
}

pub struct Channel(BufReader<UnixStream>);

impl Channel {
    pub(super) fn new(stream: UnixStream) -> Self {
        Self(BufReader::new(stream))
    }

    /// The gate's side: the next request, whenever it comes.
    pub(super) async fn receive(&mut self) -> io::Result<Request> {
        let mut line = Vec::new();
        self.0.read_until(b'\n', &mut line).await?;
        Ok(serde_json::from_slice(&line)?)
    }

    /// The gate's side: sends heartbeats until the answer is ready, and then the answer.
    pub(super) async fn reply<T: Serialize>(
        &mut self,
        work: impl Future<Output = Result<T>>,
    ) -> io::Result<()> {
        let mut work = pin!(work);
        let answer = loop {
            match timeout(HEARTBEAT, &mut work).await {
                Ok(answer) => break answer.map_err(|error| format!("{error:#}")),
                // Ignore a write error, so that the work finishes even if the client has gone.
                Err(_) => _ = self.0.write_all(b" ").await,
            }
        };
        self.0.write_all(&line_of(&answer)?).await
    }

    /// `None` if the gate has hung up, as one that is stopping does. A silent gate is an error.
    pub async fn try_call<T: DeserializeOwned>(
        &mut self,
        request: &Request,
    ) -> Result<Option<Answer<T>>> {
        let request = line_of(request)?;
        match self.exchange(&request).await {
            Ok(line) => {
                serde_json::from_slice(&line).map(Some).context("cannot read the gate's answer")
            }
            Err(error) if error.kind() == ErrorKind::TimedOut => {
                let process = self.0.get_ref().peer_cred().ok().and_then(|it| it.pid());
                match process.filter(|&id| id > 0) {
                    Some(id) => bail!(
                        "the gate (process {id}) does not answer. If it is suspended, `kill -CONT {id}` resumes it"
                    ),
                    None => bail!("the gate, a process in another container, does not answer"),
                }
            }
            Err(_) => Ok(None),
        }
    }

    pub async fn call<T: DeserializeOwned>(&mut self, request: &Request) -> Result<T> {
        self.try_call(request).await?.context("the gate has stopped")?.map_err(|why| anyhow!(why))
    }

    async fn exchange(&mut self, mut request: &[u8]) -> io::Result<Vec<u8>> {
        while !request.is_empty() {
            request = &request[with_heartbeat_timeout(self.0.write(request)).await?..];
        }
        let mut line = Vec::new();
        while !line.ends_with(b"\n") {
            let received = with_heartbeat_timeout(self.0.fill_buf()).await?;
            if received.is_empty() {
                return Err(ErrorKind::UnexpectedEof.into());
            }
            line.extend_from_slice(received);
            let length = received.len();
            self.0.consume(length);
        }
        Ok(line)
    }

    /// Returns when the gate has gone.
    pub async fn closed(&mut self) {
        _ = self.0.fill_buf().await;
    }
}

fn line_of(message: &impl Serialize) -> io::Result<Vec<u8>> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    Ok(line)
}

async fn with_heartbeat_timeout<T>(step: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    let mut step = pin!(step);
    for _ in 0..MAX_MISSED_HEARTBEATS {
        if let Ok(done) = timeout(HEARTBEAT, &mut step).await {
            return done;
        }
    }
    Err(ErrorKind::TimedOut.into())
}
