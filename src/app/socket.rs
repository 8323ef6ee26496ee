//! The Unix socket in the state directory, whose mode keeps other users out.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};

use super::protocol::{Answer, Request};
use crate::store::StateDir;

/// A socket's address holds about this much of a path.
const LONGEST_PATH: usize = 100;

/// A path to the socket that fits, and the open directory that it may go through.
fn address(state: &StateDir) -> io::Result<(PathBuf, Option<File>)> {
    let path = state.socket();
    if path.as_os_str().len() <= LONGEST_PATH || !cfg!(target_os = "linux") {
        return Ok((path, None));
    }
    let folder = File::open(state.path())?;
    let short = PathBuf::from(format!("/proc/self/fd/{}", folder.as_raw_fd()));
    Ok((short.join(path.file_name().unwrap_or_default()), Some(folder)))
}

/// Only for the holder of the directory's lock, to whom any socket there is a dead gate's.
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
            if matches!(
                error.kind(),
                io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused
            ) =>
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

    pub(super) async fn send(&mut self, message: &impl Serialize) -> io::Result<()> {
        let mut line = serde_json::to_vec(message)?;
        line.push(b'\n');
        self.0.write_all(&line).await
    }

    pub(super) async fn receive<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        let mut line = Vec::new();
        if self.0.read_until(b'\n', &mut line).await? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        Ok(serde_json::from_slice(&line)?)
    }

    /// The outer error is the channel's, and the inner one the gate's own word.
    pub async fn try_ask<T: DeserializeOwned>(
        &mut self,
        request: &Request,
    ) -> io::Result<Answer<T>> {
        self.send(request).await?;
        self.receive().await
    }

    pub async fn ask<T: DeserializeOwned>(&mut self, request: &Request) -> Result<T> {
        self.try_ask(request).await.context("the gate has stopped")?.map_err(|why| anyhow!(why))
    }

    /// Returns when the gate has gone.
    pub async fn closed(&mut self) {
        _ = self.0.fill_buf().await;
    }
}
