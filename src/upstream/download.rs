//! A site's response body. It is read only as fast as it is asked for.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use futures_util::FutureExt;
use hyper::body::{Body, Frame, Incoming, SizeHint};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio::time::Instant;

use super::error::Result;
use super::{Pool, Stream, UpstreamConnection, UpstreamError};
use crate::util::text::with_causes;

/// What `poll_frame` returns, for each body that the gate streams to a client.
pub type PolledFrame = Poll<Option<Result<Frame<Bytes>>>>;

/// The connection that a body comes by, and the pool that it then goes back to.
type Source = (Box<UpstreamConnection>, Arc<Pool>);

pub struct Download {
    body: Incoming,
    /// Until the body ends.
    connection: Option<Source>,
    /// Whether the site, and not the client, is the one being waited for.
    is_waiting: bool,
    pub bytes_read: u64,
    is_delimited: bool,
    ended_abruptly: bool,
}

impl Download {
    pub(super) fn new(body: Incoming, is_delimited: bool, source: Source) -> Self {
        Self {
            body,
            connection: Some(source),
            is_waiting: false,
            bytes_read: 0,
            is_delimited,
            ended_abruptly: false,
        }
    }

    /// Whether the body has a length or framing, so that truncation can be detected.
    pub fn is_delimited(&self) -> bool {
        self.is_delimited
    }

    /// Whether it ended with a TLS connection that was not closed properly (RFC 9112 9.8).
    pub(super) fn may_be_cut(&self) -> bool {
        self.ended_abruptly && !self.is_delimited
    }

    /// The connection itself, after a 101.
    pub async fn upgraded(mut self, mut upgrade: OnUpgrade) -> Option<Stream> {
        let (mut connection, _) = self.connection.take()?;
        let upgraded = std::future::poll_fn(|cx| {
            connection.drive(cx);
            upgrade.poll_unpin(cx)
        });
        Some(Box::new(TokioIo::new(upgraded.await.ok()?)))
    }

    fn release_connection(&mut self) {
        if let Some((connection, pool)) = self.connection.take() {
            self.ended_abruptly = connection.has_ended_abruptly();
            pool.put_back(connection);
        }
    }
}

impl Drop for Download {
    fn drop(&mut self) {
        if self.body.is_end_stream() {
            self.release_connection();
        }
    }
}

impl Body for Download {
    type Data = Bytes;
    type Error = UpstreamError;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> PolledFrame {
        let this = self.get_mut();
        let mut polled = Pin::new(&mut this.body).poll_frame(cx);
        if let Some((connection, _)) = this.connection.as_mut().filter(|_| polled.is_pending()) {
            connection.drive(cx);
            polled = Pin::new(&mut this.body).poll_frame(cx);
            if polled.is_pending() {
                if !this.is_waiting {
                    this.is_waiting = true;
                    connection.last_active = Instant::now();
                }
                return connection.poll_read_timeout(cx).map(|failure| Some(Err(failure)));
            }
        }
        this.is_waiting = false;
        match &polled {
            Poll::Ready(Some(Ok(frame))) => {
                this.bytes_read += frame.data_ref().map_or(0, Bytes::len) as u64
            }
            Poll::Ready(None) => this.release_connection(),
            _ => {}
        }
        let broke = |error| format!("the body broke off: {}", with_causes(&error));
        polled.map_err(|error| UpstreamError::other(broke(error)))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
