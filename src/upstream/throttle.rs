//! Passes a body on no faster than its site's bandwidth allows. TCP then slows the site down.

use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;

/// Pieces are small, so that a client never waits long for its next byte.
const PIECES_PER_SECOND: u64 = 10;

/// Books this much of the site's time, and waits until that has passed.
type Book = Box<dyn Fn(Duration) -> BoxFuture<'static, ()> + Send>;

pub struct Throttle {
    bytes_per_second: u64,
    book: Book,
    held: Bytes,
    /// For the first piece of `held`.
    wait: Option<BoxFuture<'static, ()>>,
}

impl Throttle {
    pub fn new(bytes_per_second: u64, book: Book) -> Self {
        Self { bytes_per_second, book, held: Bytes::new(), wait: None }
    }

    pub(super) fn bytes_held(&self) -> usize {
        self.held.len()
    }

    pub(super) fn hold(&mut self, data: Bytes) {
        self.held = data;
    }

    pub(super) fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<Bytes> {
        let length = (self.held.len() as u64).min(self.bytes_per_second / PIECES_PER_SECOND);
        let time = Duration::from_secs_f64(length as f64 / self.bytes_per_second as f64);
        ready!(self.wait.get_or_insert_with(|| (self.book)(time)).poll_unpin(cx));
        self.wait = None;
        Poll::Ready(self.held.split_to(length as usize))
    }
}
