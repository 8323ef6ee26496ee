//! A site's response body. It is read only as fast as it is asked for.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use futures_util::FutureExt;
use hyper::body::{Body, Frame, Incoming, SizeHint};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio::time::Instant;

use super::error::Result;
use super::{Pool, Stream, Throttle, UpstreamConnection, UpstreamError};
use crate::util::text::with_causes;

/// What `poll_frame` returns, for each body that the gate streams to a client.
pub type PolledFrame = Poll<Option<Result<Frame<Bytes>>>>;

/// The connection that a body comes by, and the pool that it then goes back to.
pub(super) type Source = (Box<UpstreamConnection>, Arc<Pool>);

pub struct Download {
    body: Incoming,
    /// Until the body ends.
    connection: Option<Source>,
    /// Whether the site, and not the client, is the one being waited for.
    is_waiting: bool,
    throttle: Option<Box<Throttle>>,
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
            throttle: None,
            bytes_read: 0,
            is_delimited,
            ended_abruptly: false,
        }
    }

    pub fn throttle(&mut self, throttle: Throttle) {
        self.throttle = Some(throttle.into());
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

    fn poll_site(&mut self, cx: &mut Context<'_>) -> PolledFrame {
        let mut polled = Pin::new(&mut self.body).poll_frame(cx);
        if let Some((connection, _)) = self.connection.as_mut().filter(|_| polled.is_pending()) {
            connection.drive(cx);
            polled = Pin::new(&mut self.body).poll_frame(cx);
            if polled.is_pending() {
                if !self.is_waiting {
                    self.is_waiting = true;
                    connection.last_active = Instant::now();
                }
                return connection.poll_give_up(cx).map(|failure| Some(Err(failure)));
            }
        }
        self.is_waiting = false;
        match &polled {
            Poll::Ready(Some(Ok(frame))) => {
                self.bytes_read += frame.data_ref().map_or(0, Bytes::len) as u64
            }
            Poll::Ready(None) => self.release_connection(),
            _ => {}
        }
        let broke = |error| format!("the body broke off: {}", with_causes(&error));
        polled.map_err(|error| UpstreamError::other(broke(error)))
    }

    /// What has been read and not passed on yet.
    fn bytes_held(&self) -> usize {
        self.throttle.as_ref().map_or(0, |it| it.bytes_held())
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
        if let Some((connection, _)) = &this.connection {
            connection.check_denial()?;
        }
        loop {
            if let Some(throttle) = this.throttle.as_mut().filter(|it| it.bytes_held() > 0) {
                return throttle.poll_next(cx).map(|data| Some(Ok(Frame::data(data))));
            }
            match (ready!(this.poll_site(cx)), &mut this.throttle) {
                (Some(Ok(frame)), Some(throttle)) if frame.is_data() => {
                    throttle.hold(frame.into_data().unwrap_or_default())
                }
                (next, _) => return Poll::Ready(next),
            }
        }
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream() && self.bytes_held() == 0
    }

    fn size_hint(&self) -> SizeHint {
        let left = self.body.size_hint().exact().map(|left| left + self.bytes_held() as u64);
        left.map_or_else(SizeHint::default, SizeHint::with_exact)
    }
}
