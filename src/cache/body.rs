//! Stored bodies on their way to a client. Files are read off the request threads.

use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::PathBuf;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use hyper::body::{Body, Frame, SizeHint};
use parking_lot::Mutex;
use tokio::task::{JoinHandle, spawn_blocking};
use xxhash_rust::xxh3::Xxh3;

use crate::upstream::{PolledFrame, UpstreamError};

const READ_SIZE: u64 = 256 << 10;

#[derive(Debug, Clone)]
pub enum Content {
    Memory(Bytes),
    File(Arc<BodyFile>),
}

impl Content {
    pub fn len(&self) -> u64 {
        match self {
            Self::Memory(bytes) => bytes.len() as u64,
            Self::File(file) => file.length,
        }
    }

    pub fn in_memory(&self) -> &[u8] {
        if let Self::Memory(bytes) = self { bytes } else { &[] }
    }
}

/// A body too large to keep in memory.
#[derive(Debug)]
pub struct BodyFile {
    pub path: PathBuf,
    pub length: u64,
    pub checksum: u64,
    /// The file's ctime when its checksum last matched.
    verified: Mutex<Option<(i64, i64)>>,
}

impl BodyFile {
    pub fn new(path: PathBuf, length: u64, checksum: u64) -> Self {
        Self { path, length, checksum, verified: Mutex::default() }
    }

    /// Checked before any of it is sent, so that damage is a miss and not a broken page.
    fn open_verified(&self) -> io::Result<File> {
        let mut file = File::open(&self.path)?;
        let changed = file.metadata().map(|it| Some((it.ctime(), it.ctime_nsec())))?;
        let mut verified = self.verified.lock();
        if *verified != changed {
            let mut hasher = Xxh3::new();
            let mut buffer = vec![0; READ_SIZE as usize];
            while let read @ 1.. = file.read(&mut buffer)? {
                hasher.update(&buffer[..read]);
            }
            if hasher.digest() != self.checksum {
                return Err(io::ErrorKind::InvalidData.into());
            }
            *verified = changed;
        }
        Ok(file)
    }
}

pub enum Stored {
    Memory(Bytes),
    File(Box<FileBody>),
}

pub struct FileBody {
    file: Arc<File>,
    left: Range<u64>,
    reading: Option<JoinHandle<io::Result<Bytes>>>,
}

impl Stored {
    /// `None` if the file is gone or damaged. Once open, it outlasts any eviction.
    pub(super) async fn open(content: &Content) -> Option<Self> {
        match content.clone() {
            Content::Memory(bytes) => Some(Self::Memory(bytes)),
            Content::File(stored) => {
                let left = 0..stored.length;
                let file = spawn_blocking(move || stored.open_verified()).await.ok()?.ok()?;
                Some(Self::File(FileBody { file: file.into(), left, reading: None }.into()))
            }
        }
    }

    pub(super) fn part(self, range: Range<u64>) -> Self {
        match self {
            Self::Memory(all) => Self::Memory(all.slice(range.start as usize..range.end as usize)),
            Self::File(body) => Self::File(FileBody { left: range, ..*body }.into()),
        }
    }
}

impl Body for FileBody {
    type Data = Bytes;
    type Error = UpstreamError;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> PolledFrame {
        let Self { file, left, reading } = self.get_mut();
        if left.is_empty() {
            return Poll::Ready(None);
        }
        let read = reading.get_or_insert_with(|| {
            let file = file.clone();
            let Range { start, end } = *left;
            spawn_blocking(move || {
                let mut chunk = vec![0; READ_SIZE.min(end - start) as usize];
                file.read_exact_at(&mut chunk, start).map(|()| chunk.into())
            })
        });
        let chunk = ready!(Pin::new(read).poll(cx)).unwrap_or_else(|error| Err(error.into()));
        *reading = None;
        left.start += chunk.as_ref().map_or(0, |chunk| chunk.len() as u64);
        let failed = |error| UpstreamError::other(format!("cannot read the cache: {error}"));
        Poll::Ready(Some(chunk.map(Frame::data).map_err(failed)))
    }

    fn is_end_stream(&self) -> bool {
        self.left.is_empty()
    }

    fn size_hint(&self) -> SizeHint {
        SizeHint::with_exact(self.left.end - self.left.start)
    }
}
