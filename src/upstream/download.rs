//! A site's response body. It is read only as fast as it is asked for.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use hyper::body::{Body, Frame, Incoming, SizeHint};
use hyper::upgrade::OnUpgrade;
use tokio::time::Instant;

use super::{ErrorKind, Pool, Stream, UpstreamConnection, UpstreamError};
use crate::util::text::with_causes;

pub struct Download {
    body: Incoming,
    /// Until the body ends.
    connection: Option<(Box<UpstreamConnection>, Arc<Pool>)>,
    /// Whether the site, and not the client, is the one being waited for.
    is_waiting: bool,
    pub bytes_read: u64,
    is_delimited: bool,
    ended_abruptly: bool,
}

impl Download {
    pub(super) fn new(
        body: Incoming,
        is_delimited: bool,
        connection: Box<UpstreamConnection>,
        pool: &Arc<Pool>,
    ) -> Self {
        Self {
            body,
            connection: Some((connection, pool.clone())),
            is_waiting: false,
            bytes_read: 0,
            is_delimited,
            ended_abruptly: false,
        }
    }

    /// Whether it would show if the body were cut short.
    pub fn is_delimited(&self) -> bool {
        self.is_delimited
    }

    /// Whether it ended with a TLS connection that was not closed properly (RFC 9112 9.8).
    pub(super) fn may_be_cut(&self) -> bool {
        self.ended_abruptly && !self.is_delimited
    }

    /// The connection itself, after a 101.
    pub async fn upgraded(mut self, upgrade: OnUpgrade) -> Option<Stream> {
        self.connection.take()?.0.upgraded(upgrade).await
    }

    fn give_back(&mut self) {
        if let Some((connection, pool)) = self.connection.take() {
            self.ended_abruptly = connection.has_ended_abruptly();
            pool.put_back(connection);
        }
    }
}

impl Drop for Download {
    fn drop(&mut self) {
        if self.body.is_end_stream() {
            self.give_back();
        }
    }
}

impl Body for Download {
    type Data = Bytes;
    type Error = UpstreamError;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, UpstreamError>>> {
        let this = self.get_mut();
        let mut polled = Pin::new(&mut this.body).poll_frame(cx);
        if let Some((connection, _)) = this.connection.as_mut().filter(|_| polled.is_pending()) {
            connection.drive(cx);
            polled = Pin::new(&mut this.body).poll_frame(cx);
            if polled.is_pending() {
                if !std::mem::replace(&mut this.is_waiting, true) {
                    connection.last_active = Instant::now();
                }
                return connection.poll_silence(cx).map(|failure| Some(Err(failure)));
            }
        }
        this.is_waiting = false;
        match &polled {
            Poll::Ready(Some(Ok(frame))) => {
                this.bytes_read += frame.data_ref().map_or(0, Bytes::len) as u64
            }
            Poll::Ready(None) => this.give_back(),
            _ => {}
        }
        polled.map_err(|error| {
            UpstreamError::new(
                ErrorKind::Other,
                format!("the body broke off: {}", with_causes(&error)),
            )
        })
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
