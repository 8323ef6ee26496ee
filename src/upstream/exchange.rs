//! One request and the head of its answer.
//!
//! Whichever request holds an HTTP/1 connection polls it, which saves two task switches and lets
//! the caller know just when the request was written.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, OptionFuture, join};
use hyper::body::{Body, Incoming};
use hyper::header::{
    COOKIE, HOST, HeaderMap, HeaderName, HeaderValue, PROXY_AUTHORIZATION, TRANSFER_ENCODING,
};
use hyper::{Request, Response, Uri, Version};
use tokio::task::coop::unconstrained;
use tokio::time::Instant;

use super::connection::Protocol;
use super::download::Source;
use super::error::Result;
use super::transfer_coding::{self, Chunks};
use super::upload::Activity;
use super::{Download, ErrorKind, Pool, Upload, UpstreamConnection, UpstreamError};
use crate::http::headers;
use crate::target::Target;
use crate::util::text::with_causes;

const KEEP_ALIVE: HeaderName = HeaderName::from_static("keep-alive");

/// A request that has been written. It ends with the head of the answer.
pub struct Exchange {
    /// Until the answer has come.
    source: Option<Source>,
    response: BoxFuture<'static, hyper::Result<Response<Incoming>>>,
    /// For how long the connection had been unused, unless it was new.
    idle: Option<Duration>,
}

impl Future for Exchange {
    type Output = Result<Response<Download>>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let Self { source, response, idle } = &mut *self;
        let (connection, _) = source.as_mut().expect("it is not polled after its end");
        connection.drive(cx);
        // Over HTTP/1 only `drive` can bring the answer, so a second wake-up would be wasted.
        let waker = if connection.is_shared() { cx.waker() } else { Waker::noop() };
        let Poll::Ready(answer) = response.poll_unpin(&mut Context::from_waker(waker)) else {
            return connection.poll_give_up(cx).map(Err);
        };
        let mut response = answer.map_err(|error| connection.classify(&error, *idle))?;
        connection.stated_timeout = headers::seconds_in(response.headers(), KEEP_ALIVE, "timeout");
        if let Some(proxy) = &connection.peer.proxy {
            proxy.recognise_vendor(&connection.key.origin, response.headers());
            // Inside a tunnel, any other mark may be that of the site's own CDN.
            let is_in_tunnel = connection.forwarder().is_none();
            let own = if is_in_tunnel {
                proxy.vendor_answer(&response)
            } else {
                proxy.own_answer(&response)
            };
            own.map_or(Ok(()), Err)?;
        }
        let has_length = connection.is_shared() || response.body().size_hint().exact().is_some();
        // With that header, only an answer that has no body has a length.
        let chunks = transfer_coding::take(response.headers_mut(), !has_length);
        match chunks {
            Chunks::Invalid => {
                return Poll::Ready(Err(UpstreamError::other(format!(
                    "the answer from {} is not valid HTTP: its Transfer-Encoding has an unknown coding, or a coding after `chunked`",
                    connection.key.origin.authority()
                ))));
            }
            Chunks::Undecoded => {
                response = response.map(|body| connection.decode_chunks(body));
            }
            _ => {}
        }
        let is_delimited = has_length || chunks != Chunks::None;
        let source = source.take().expect("checked above");
        Poll::Ready(Ok(response.map(|body| Download::new(body, is_delimited, source))))
    }
}

impl UpstreamConnection {
    /// Writes a request. The connection goes back to `pool` when the answer's body has been read.
    ///
    /// Unless it `is_timed`, it may be written a moment later, which saves system calls.
    pub fn send(
        mut self: Box<Self>,
        pool: &Arc<Pool>,
        target: &Target,
        mut request: Request<Upload>,
        is_timed: bool,
    ) -> Result<Exchange> {
        self.check_denial()?;
        self.address_to(target, &mut request);
        let now = Instant::now();
        let idle = (self.is_reused || self.has_been_idle(now)).then(|| now - self.last_active);
        self.upload = request.body_mut().watch();
        self.last_active = now;
        let response = match &mut self.protocol {
            Protocol::Http1(sender, _) => unconstrained(sender.send_request(request)).boxed(),
            Protocol::Http2(it) => unconstrained(it.sender.send_request(request)).boxed(),
        };
        match &self.protocol {
            _ if !is_timed => {}
            Protocol::Http1(..) => self.drive(&mut Context::from_waker(Waker::noop())),
            Protocol::Http2(connection) => connection.flush(),
        }
        Ok(Exchange { source: Some((self, pool.clone())), response, idle })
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
        if let Some(proxy) = &self.peer.proxy {
            proxy.forbid_redirects(&target.origin, request.headers_mut());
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

    /// From here on, to drive the connection is also to drive the decoder.
    fn decode_chunks(&mut self, body: Incoming) -> Incoming {
        let (decoded, decoder) = transfer_coding::decode_chunks(body);
        if let Protocol::Http1(_, connection) = &mut self.protocol {
            let both = join(OptionFuture::from(connection.take()), decoder);
            *connection = Some(both.map(|_| Ok(())).boxed());
        }
        decoded
    }

    fn classify(&self, error: &hyper::Error, idle: Option<Duration>) -> UpstreamError {
        let kind = if self.upload.as_ref().is_some_and(Activity::has_broken) {
            return UpstreamError::new(ErrorKind::Client, "the request's body broke off");
        } else if self.is_shared() && needs_http1(error) {
            self.network.http1_only.insert(self.key.origin.clone(), ());
            ErrorKind::Stale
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
        let cause = with_causes(error);
        UpstreamError::new(
            kind,
            match error.is_parse() {
                true => format!("the answer from {peer} is not valid HTTP: {cause}"),
                false => format!("no usable answer from {peer}: {cause}"),
            },
        )
    }
}

/// Whether the site asks for HTTP/1.1, or breaks HTTP/2's rules, as by sending `Connection` or `Upgrade`.
fn needs_http1(error: &hyper::Error) -> bool {
    let cause = std::error::Error::source(error).and_then(|it| it.downcast_ref::<h2::Error>());
    cause.and_then(h2::Error::reason).is_some_and(|it| {
        matches!(
            it,
            h2::Reason::PROTOCOL_ERROR | h2::Reason::INTERNAL_ERROR | h2::Reason::HTTP_1_1_REQUIRED
        )
    })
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
