//! One request and the head of its answer.
//!
//! Whichever request holds an HTTP/1 connection polls it, which saves two task switches and lets
//! the caller know just when the request was written.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::Either;
use hyper::body::Body;
use hyper::header::{
    COOKIE, HOST, HeaderMap, HeaderName, HeaderValue, PROXY_AUTHORIZATION, TRANSFER_ENCODING,
};
use hyper::upgrade::OnUpgrade;
use hyper::{Request, Response, Uri, Version};
use hyper_util::rt::TokioIo;
use tokio::task::coop::unconstrained;
use tokio::time::Instant;

use super::connection::Protocol;
use super::upload::Activity;
use super::{Download, ErrorKind, Pool, Stream, Upload, UpstreamConnection, UpstreamError};
use crate::target::Target;
use crate::util::text::{format_duration, with_causes};

const KEEP_ALIVE: HeaderName = HeaderName::from_static("keep-alive");

impl UpstreamConnection {
    /// Sends a request, calls `written`, and waits for the head of the answer.
    /// The connection goes back to `pool` when the body has been read.
    pub async fn exchange(
        mut self: Box<Self>,
        pool: &Arc<Pool>,
        target: &Target,
        mut request: Request<Upload>,
        written: impl FnOnce(),
    ) -> Result<Response<Download>, UpstreamError> {
        self.address_to(target, &mut request);
        let now = Instant::now();
        let idle = (self.is_reused || self.has_been_idle(now)).then(|| now - self.last_active);
        self.upload = request.body_mut().watch();
        self.last_active = now;
        let mut response = pin!(unconstrained(match &mut self.protocol {
            Protocol::Http1(sender, _) => Either::Left(sender.send_request(request)),
            Protocol::Http2(connection) => {
                let response = connection.sender.send_request(request);
                connection.flush();
                Either::Right(response)
            }
        }));
        let mut written = Some(written);
        let answer = poll_fn(|cx| {
            self.drive(cx);
            if let Some(written) = written.take() {
                written();
            }
            // Over HTTP/1 only `drive` can bring the answer, so a second wake-up would be wasted.
            let waker = if self.is_shared() { cx.waker() } else { Waker::noop() };
            match response.as_mut().poll(&mut Context::from_waker(waker)) {
                Poll::Ready(answer) => {
                    Poll::Ready(answer.map_err(|error| self.classify(&error, idle)))
                }
                Poll::Pending => self.poll_silence(cx).map(Err),
            }
        });
        let response = answer.await?;
        self.stated_timeout =
            crate::http::headers::seconds_in(response.headers(), KEEP_ALIVE, "timeout");
        match self.forwarder().and_then(|proxy| proxy.own_answer(&response)) {
            Some(failure) => Err(failure),
            None => {
                let is_delimited = self.is_shared()
                    || response.body().size_hint().exact().is_some()
                    || crate::http::headers::list_has(
                        response.headers(),
                        TRANSFER_ENCODING,
                        "chunked",
                    );
                Ok(response.map(|body| Download::new(body, is_delimited, self, pool)))
            }
        }
    }

    /// The connection itself, after a 101.
    pub(super) async fn upgraded(mut self: Box<Self>, mut upgrade: OnUpgrade) -> Option<Stream> {
        let upgraded = poll_fn(|cx| {
            self.drive(cx);
            upgrade.poll_unpin(cx)
        });
        Some(Box::new(TokioIo::new(upgraded.await.ok()?)))
    }

    /// Ready when nothing has moved since `last_active` for the whole read timeout.
    pub(super) fn poll_silence(&mut self, cx: &mut Context<'_>) -> Poll<UpstreamError> {
        let read_timeout = self.network.read_timeout();
        loop {
            ready!(self.read_timer.poll_unpin(cx));
            let moved =
                self.upload.as_ref().map_or(self.last_active, |it| it.last().max(self.last_active));
            if moved + read_timeout <= Instant::now() {
                break;
            }
            self.read_timer.as_mut().reset(moved + read_timeout);
        }
        let message = format!(
            "nothing came from {} for {}{}",
            self.key.origin.authority(),
            format_duration(read_timeout),
            if self.upload.is_some() { ", nor more of the request's body" } else { "" }
        );
        Poll::Ready(UpstreamError::new(ErrorKind::Timeout, message))
    }

    /// Writes the target in the form that this connection needs.
    fn address_to(&self, target: &Target, request: &mut Request<Upload>) {
        let mut uri = hyper::http::uri::Parts::default();
        uri.path_and_query = Some(target.path_and_query().clone());
        if self.is_shared() || self.forwarder().is_some() {
            uri.scheme = Some(target.origin.scheme().into());
            uri.authority = target.origin.authority().parse().ok();
        }
        *request.uri_mut() = Uri::from_parts(uri).expect("a canonical target is a valid URI");
        if let Some(authorization) = self.forwarder().and_then(|it| it.authorization.as_ref()) {
            request.headers_mut().insert(PROXY_AUTHORIZATION, authorization.clone());
        }
        if self.is_shared() {
            *request.version_mut() = Version::HTTP_2;
            crate::http::headers::retain(request.headers_mut(), |name| name != HOST);
        } else if std::mem::replace(request.version_mut(), Version::HTTP_11) == Version::HTTP_2 {
            join_cookies(request.headers_mut());
            // hyper would leave out a GET's body whose length is not known.
            if request.body().size_hint().exact().is_none() {
                request
                    .headers_mut()
                    .insert(TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
            }
        }
    }

    /// `idle` is for how long the connection had been unused, unless it was new.
    fn classify(&self, error: &hyper::Error, idle: Option<Duration>) -> UpstreamError {
        let kind = if self.upload.as_ref().is_some_and(Activity::has_broken) {
            return UpstreamError::new(ErrorKind::Client, "the request's body broke off");
        } else if let Some(idle) = idle.filter(|_| !error.is_parse()) {
            self.network.idle_timeouts.observe(&self.key.origin, idle);
            ErrorKind::Stale
        } else {
            ErrorKind::Other
        };
        let peer = match self.forwarder() {
            Some(proxy) => format!("the upstream proxy {}", proxy.url),
            None => self.key.origin.authority().into(),
        };
        UpstreamError::new(kind, format!("no usable answer from {peer}: {}", with_causes(error)))
    }
}

/// HTTP/2 may split Cookie into several fields, and HTTP/1 may not (RFC 9113 8.2.3).
fn join_cookies(headers: &mut HeaderMap) {
    let crumbs: Vec<_> = headers.get_all(COOKIE).iter().map(HeaderValue::as_bytes).collect();
    if crumbs.len() > 1
        && let Ok(joined) = HeaderValue::from_bytes(&crumbs.join(&b"; "[..]))
    {
        headers.insert(COOKIE, joined);
    }
}
