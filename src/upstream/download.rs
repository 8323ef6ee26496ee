//! A site's response body. It is read only as fast as it is asked for.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use hyper::body::{Body, Frame, Incoming, SizeHint};
use hyper::upgrade::OnUpgrade;
use tokio::time::Instant;

use super::{Failure, Fault, Link, Pool, Stream};
use crate::text::with_causes;

pub struct Download {
    body: Incoming,
    /// Until the body ends.
    link: Option<(Box<Link>, Arc<Pool>)>,
    /// Whether the site, and not the client, is the one being waited for.
    is_waiting: bool,
    is_delimited: bool,
    ended_abruptly: bool,
}

impl Download {
    pub(super) fn new(
        body: Incoming,
        is_delimited: bool,
        link: Box<Link>,
        pool: &Arc<Pool>,
    ) -> Self {
        Self {
            body,
            link: Some((link, pool.clone())),
            is_waiting: false,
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
        self.link.take()?.0.upgraded(upgrade).await
    }

    fn give_back(&mut self) {
        if let Some((link, pool)) = self.link.take() {
            self.ended_abruptly = link.has_ended_abruptly();
            pool.put_back(link);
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
    type Error = Failure;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Failure>>> {
        let this = self.get_mut();
        let mut polled = Pin::new(&mut this.body).poll_frame(cx);
        if let Some((link, _)) = this.link.as_mut().filter(|_| polled.is_pending()) {
            link.drive(cx);
            polled = Pin::new(&mut this.body).poll_frame(cx);
            if polled.is_pending() {
                if !std::mem::replace(&mut this.is_waiting, true) {
                    link.last_active = Instant::now();
                }
                return link.poll_silence(cx).map(|failure| Some(Err(failure)));
            }
        }
        this.is_waiting = false;
        if matches!(polled, Poll::Ready(None)) {
            this.give_back();
        }
        polled.map_err(|error| {
            Failure::new(Fault::Other, format!("the body broke off: {}", with_causes(&error)))
        })
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
