//! Stores a body while it streams to the client. Nothing is kept unless it ends whole.

use std::fs::File;
use std::io::{self, Write};
use std::path::PathBuf;
use std::pin::Pin;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use hyper::body::{Body, Frame, SizeHint};
use hyper::header::CONTENT_ENCODING;
use tokio::task::{JoinHandle, spawn_blocking};
use xxhash_rust::xxh3::Xxh3;

use super::body::{BodyFile, Content};
use super::entry::{Entry, Head};
use super::facts::BodyFacts;
use super::lock::{self, LockStatus, WritePermit};
use super::tiers::{Cache, Epoch};
use crate::http::headers::is_html;
use crate::upstream::{Codings, Download, PolledFrame, UpstreamError, challenger};

/// A larger body goes to a file of its own, in pieces of this size.
const MAX_SIZE_IN_MEMORY: usize = 512 << 10;

/// A challenge is a small page, so a larger one is not decompressed to look for it.
const MAX_ENCODED_CHALLENGE: usize = 16 << 10;
const MAX_CHALLENGE: usize = 64 << 10;

pub struct Filling {
    body: Download,
    fill: Option<Box<Fill>>,
}

struct Fill {
    cache: Arc<Cache>,
    head: Head,
    facts: OnceLock<Arc<BodyFacts>>,
    epoch: Epoch,
    write_permit: Option<WritePermit>,
    buffer: Vec<u8>,
    /// One write at a time, so that a slow disk slows this transfer and fills no memory.
    writing: Option<JoinHandle<io::Result<Spill>>>,
    spill: Option<Spill>,
}

/// A body file that is being written. It is deleted unless it is finished.
struct Spill {
    cache: Arc<Cache>,
    path: Option<PathBuf>,
    file: File,
    length: u64,
    hasher: Box<Xxh3>,
}

impl Spill {
    fn append(spill: Option<Self>, cache: Arc<Cache>, bytes: &[u8]) -> io::Result<Self> {
        let mut spill = match spill {
            Some(spill) => spill,
            None => {
                let (path, file) = cache.disk.new_body_file()?;
                Self { cache, path: Some(path), file, length: 0, hasher: Box::default() }
            }
        };
        spill.length += bytes.len() as u64;
        spill.cache.disk.reserve(bytes.len() as u64)?;
        spill.hasher.update(bytes);
        spill.file.write_all(bytes).map(|()| spill)
    }

    fn finish(mut self) -> Option<Content> {
        let file = BodyFile::new(self.path.take()?, self.length, self.hasher.digest());
        Some(Content::File(file.into()))
    }
}

impl Drop for Spill {
    fn drop(&mut self) {
        self.cache.disk.release(self.length, self.path.take());
    }
}

impl Fill {
    fn write_buffer(&mut self) -> JoinHandle<io::Result<Spill>> {
        let spill = self.spill.take();
        let cache = self.cache.clone();
        let bytes = std::mem::take(&mut self.buffer);
        spawn_blocking(move || Spill::append(spill, cache, &bytes))
    }

    fn commit(self, content: Content) {
        self.cache.put(Entry { facts: self.facts, ..Entry::new(self.head, content) }, self.epoch);
        lock::release(self.write_permit, LockStatus::Stored);
    }

    /// Some challenges show only in their page.
    fn is_challenge(&self) -> bool {
        let Head { status, fields, .. } = &self.head;
        let shows = |page: &[u8]| challenger(*status, fields, page).is_some();
        match fields.contains_key(CONTENT_ENCODING) {
            _ if !is_html(fields) => false,
            true if self.buffer.len() > MAX_ENCODED_CHALLENGE => false,
            true => shows(&Codings::of(fields).decode_start(&self.buffer, MAX_CHALLENGE)),
            false => shows(&self.buffer),
        }
    }

    fn finish(mut self) {
        if self.is_challenge() {
            return lock::release(self.write_permit, LockStatus::NotStorable);
        }
        if self.spill.is_none() && self.buffer.len() <= MAX_SIZE_IN_MEMORY {
            let body = std::mem::take(&mut self.buffer).into_boxed_slice();
            return self.commit(Content::Memory(body.into()));
        }
        let written = self.write_buffer();
        tokio::spawn(async move {
            if let Some(content) = written.await.ok().and_then(|spill| spill.ok()?.finish()) {
                self.commit(content);
            }
        });
    }
}

impl Filling {
    pub(super) fn new(
        body: Download,
        cache: Arc<Cache>,
        head: Head,
        facts: OnceLock<Arc<BodyFacts>>,
        epoch: Epoch,
        write_permit: Option<WritePermit>,
    ) -> Self {
        write_permit.iter().for_each(WritePermit::progress);
        let buffer = Vec::new();
        let fill =
            Fill { cache, head, facts, epoch, write_permit, buffer, writing: None, spill: None };
        // An empty body is never polled.
        if body.is_end_stream() {
            fill.finish();
            return Self { body, fill: None };
        }
        Self { body, fill: Some(fill.into()) }
    }
}

impl Body for Filling {
    type Data = Bytes;
    type Error = UpstreamError;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> PolledFrame {
        let this = self.get_mut();
        if let Some(fill) = &mut this.fill
            && let Some(writing) = &mut fill.writing
        {
            fill.spill = ready!(Pin::new(writing).poll(cx)).ok().and_then(Result::ok);
            fill.writing = None;
            // A full disk stops the caching, and not the transfer.
            if let Some(failed) = this.fill.take_if(|fill| fill.spill.is_none()) {
                lock::release(failed.write_permit, LockStatus::NotStorable);
            }
        }
        let next = ready!(Pin::new(&mut this.body).poll_frame(cx));
        let data = next.as_ref().map(|frame| frame.as_ref().ok().and_then(Frame::data_ref));
        match (this.fill.take(), data) {
            (Some(fill), None) => fill.finish(),
            (Some(mut fill), Some(Some(data))) => {
                fill.buffer.extend_from_slice(data);
                fill.write_permit.iter().for_each(WritePermit::progress);
                if this.body.is_end_stream() {
                    fill.finish();
                } else {
                    fill.writing =
                        (fill.buffer.len() > MAX_SIZE_IN_MEMORY).then(|| fill.write_buffer());
                    this.fill = Some(fill);
                }
            }
            // It broke off, or has trailers, which a hit could not repeat.
            _ => {}
        }
        Poll::Ready(next)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
