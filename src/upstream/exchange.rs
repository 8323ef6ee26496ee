//! One request and the head of its answer.
//!
//! Whichever request holds an HTTP/1 connection polls it, which saves two task switches and lets
//! the caller know just when the request was written.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use futures_util::future::Either;
use hyper::body::Body;
use hyper::header::{
    COOKIE, HOST, HeaderMap, HeaderName, HeaderValue, PROXY_AUTHORIZATION, TRANSFER_ENCODING,
};
use hyper::{Request, Response, Uri, Version};
use tokio::task::coop::unconstrained;
use tokio::time::Instant;

use super::connection::Protocol;
use super::error::Result;
use super::upload::Activity;
use super::{Download, ErrorKind, Pool, Upload, UpstreamConnection, UpstreamError};
use crate::http::headers;
use crate::target::Target;
use crate::util::text::with_causes;

const KEEP_ALIVE: HeaderName = HeaderName::from_static("keep-alive");

impl UpstreamConnection {
    /// Sends a request, calls `written`, and waits for the head of the answer.
    /// The connection goes back to `pool` when the body has been read.
    ///
    /// Unless it `is_timed`, an HTTP/2 request may wait a moment to share its write with others.
    pub async fn exchange(
        mut self: Box<Self>,
        pool: &Arc<Pool>,
        target: &Target,
        mut request: Request<Upload>,
        is_timed: bool,
        written: impl FnOnce(),
    ) -> Result<Response<Download>> {
        self.address_to(target, &mut request);
        let now = Instant::now();
        let idle = (self.is_reused || self.has_been_idle(now)).then(|| now - self.last_active);
        self.upload = request.body_mut().watch();
        self.last_active = now;
        let mut response = pin!(unconstrained(match &mut self.protocol {
            Protocol::Http1(sender, _) => Either::Left(sender.send_request(request)),
            Protocol::Http2(connection) => {
                let response = connection.sender.send_request(request);
                if is_timed {
                    connection.flush();
                }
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
                Poll::Ready(answer) => Poll::Ready(answer.map_err(|it| self.classify(&it, idle))),
                Poll::Pending => self.poll_read_timeout(cx).map(Err),
            }
        });
        let response = answer.await?;
        self.stated_timeout = headers::seconds_in(response.headers(), KEEP_ALIVE, "timeout");
        if let Some(error) = self.forwarder().and_then(|proxy| proxy.own_answer(&response)) {
            return Err(error);
        }
        let is_delimited = self.is_shared()
            || response.body().size_hint().exact().is_some()
            || headers::list_has(response.headers(), TRANSFER_ENCODING, "chunked");
        Ok(response.map(|body| Download::new(body, is_delimited, (self, pool.clone()))))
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
        let came_as_http2 = request.version() == Version::HTTP_2;
        *request.version_mut() = if self.is_shared() { Version::HTTP_2 } else { Version::HTTP_11 };
        if self.is_shared() {
            headers::retain(request.headers_mut(), |name| name != HOST);
        } else if came_as_http2 {
            join_cookies(request.headers_mut());
            // hyper would leave out a GET's body whose length is not known.
            if request.body().size_hint().exact().is_none() {
                let chunked = HeaderValue::from_static("chunked");
                request.headers_mut().insert(TRANSFER_ENCODING, chunked);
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
