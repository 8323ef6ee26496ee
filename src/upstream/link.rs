//! One connection to a site, and one exchange on it.
//!
//! An HTTP/1 connection has no task of its own. Whichever request holds it polls it, which
//! saves two task switches a request and lets the caller know just when the request was written.

use std::future::poll_fn;
use std::net::IpAddr;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use futures_util::future::{BoxFuture, Either};
use hyper::body::Body;
use hyper::client::conn::{http1, http2};
use hyper::header::{COOKIE, HOST, HeaderMap, HeaderValue, PROXY_AUTHORIZATION, TRANSFER_ENCODING};
use hyper::{Request, Response, Uri, Version};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use tokio::task::coop::unconstrained;
use tokio::time::{Instant, Sleep};

use super::dial::Opened;
use super::pool::Key;
use super::proxies::Proxy;
use super::streams::Streams;
use super::upload::Activity;
use super::{Download, Failure, Fault, Pool, Route, Upload};
use crate::target::{Origin, Target};
use crate::text::{span, with_causes};

const MAX_RESPONSE_HEADERS: usize = 1000;
const MAX_RESPONSE_HEADER_BYTES: u32 = 256 << 10;
const HTTP2_PING: Duration = Duration::from_secs(30);

pub struct Link {
    pub(super) key: Key,
    wire: Wire,
    /// The site's address, if the gate resolved it.
    pub address: Option<IpAddr>,
    /// The proxy at the other end, if requests go to it as whole URLs.
    forwarder: Option<Arc<Proxy>>,
    pub(super) is_reused: bool,
    pub(super) last_active: Instant,
    read_timeout: Duration,
    /// Moved only when it rings, so that most requests set no timer.
    alarm: Pin<Box<Sleep>>,
    upload: Option<Activity>,
    /// Over TLS.
    ended_abruptly: Option<Arc<AtomicBool>>,
}

enum Wire {
    Http1(http1::SendRequest<Upload>, Option<BoxFuture<'static, hyper::Result<()>>>),
    Http2(http2::SendRequest<Upload>, Streams),
}

/// As lenient as real sites need.
pub(super) fn http1() -> http1::Builder {
    let mut builder = http1::Builder::new();
    builder
        // A request is mostly its head alone, for which a plain write is quicker.
        .writev(false)
        .preserve_header_case(true)
        .title_case_headers(true)
        .allow_spaces_after_header_name_in_responses(true)
        .allow_obsolete_multiline_headers_in_responses(true)
        .ignore_invalid_headers_in_responses(true)
        .max_headers(MAX_RESPONSE_HEADERS)
        .max_header_size(MAX_RESPONSE_HEADER_BYTES as usize);
    builder
}

impl Link {
    pub(super) async fn new(
        route: &Route,
        origin: &Origin,
        opened: Opened,
        http2: bool,
        ended_abruptly: Option<Arc<AtomicBool>>,
    ) -> Result<Self, Failure> {
        let io = TokioIo::new(opened.stream);
        let failed = |error| Failure::new(Fault::Other, with_causes(&error));
        let wire = if http2 {
            let mut builder = http2::Builder::new(TokioExecutor::new());
            builder
                .timer(TokioTimer::new())
                .keep_alive_interval(HTTP2_PING)
                .max_header_list_size(MAX_RESPONSE_HEADER_BYTES);
            let (sender, connection) = builder.handshake(io).await.map_err(failed)?;
            Wire::Http2(sender, Streams::run(connection))
        } else {
            let (sender, connection) = http1().handshake(io).await.map_err(failed)?;
            Wire::Http1(sender, Some(Box::pin(connection.with_upgrades())))
        };
        let read_timeout = route.network.settings.network.read_timeout.0;
        Ok(Self {
            key: Key::new(route, origin, opened.proxy.as_deref()),
            wire,
            address: opened.address,
            forwarder: opened.proxy.filter(|_| opened.ends_at_proxy),
            is_reused: false,
            last_active: Instant::now(),
            read_timeout,
            alarm: Box::pin(tokio::time::sleep(read_timeout)),
            upload: None,
            ended_abruptly,
        })
    }

    /// Another handle on the same connection, if it can carry several requests at once.
    pub(super) fn share(&self) -> Option<Self> {
        let Wire::Http2(sender, streams) = &self.wire else { return None };
        Some(Self {
            key: self.key.clone(),
            wire: Wire::Http2(sender.clone(), streams.clone()),
            forwarder: None,
            alarm: Box::pin(tokio::time::sleep(self.read_timeout)),
            upload: None,
            ended_abruptly: None,
            ..*self
        })
    }

    pub(super) fn is_shared(&self) -> bool {
        matches!(self.wire, Wire::Http2(..))
    }

    pub(super) fn has_free_stream(&self) -> bool {
        matches!(&self.wire, Wire::Http2(_, streams) if streams.has_one_free())
    }

    pub(super) fn has_ended_abruptly(&self) -> bool {
        self.ended_abruptly.as_ref().is_some_and(|it| it.load(Relaxed))
    }

    /// Whether it is worth keeping. `is_ready` has the last word, when it is next wanted.
    pub(super) fn may_be_reused(&mut self) -> bool {
        matches!(self.wire, Wire::Http1(_, Some(_))) && (self.upload.is_none() || self.is_ready())
    }

    pub fn follows(&self, route: &Route) -> bool {
        self.key.route == route.key()
    }

    /// Whether it can take a request now. Notices if the site has closed it.
    pub fn is_ready(&mut self) -> bool {
        self.drive(&mut Context::from_waker(Waker::noop()));
        match &self.wire {
            Wire::Http1(sender, connection) => connection.is_some() && sender.is_ready(),
            Wire::Http2(sender, _) => sender.is_ready(),
        }
    }

    pub(super) fn drive(&mut self, cx: &mut Context<'_>) {
        // The connection's error reaches the request or the body that it concerns.
        if let Wire::Http1(_, connection) = &mut self.wire {
            connection.take_if(|connection| connection.as_mut().poll(cx).is_ready());
        }
    }

    /// Ready when nothing has moved since `last_active` for the whole read timeout.
    pub(super) fn poll_silence(&mut self, cx: &mut Context<'_>) -> Poll<Failure> {
        loop {
            ready!(self.alarm.as_mut().poll(cx));
            let moved =
                self.upload.as_ref().map_or(self.last_active, |it| it.last().max(self.last_active));
            if moved + self.read_timeout <= Instant::now() {
                let message = format!(
                    "nothing came from {} for {}{}",
                    self.key.origin.authority(),
                    span(self.read_timeout),
                    if self.upload.is_some() { ", nor more of the request's body" } else { "" }
                );
                return Poll::Ready(Failure::new(Fault::Timeout, message));
            }
            self.alarm.as_mut().reset(moved + self.read_timeout);
        }
    }

    /// Sends a request, calls `written`, and waits for the head of the answer.
    /// The link goes back to `pool` when the body has been read.
    pub async fn exchange(
        mut self: Box<Self>,
        pool: &Arc<Pool>,
        target: &Target,
        mut request: Request<Upload>,
        written: impl FnOnce(),
    ) -> Result<Response<Download>, Failure> {
        self.address_to(target, &mut request);
        (self.upload, self.last_active) = (request.body_mut().watch(), Instant::now());
        let mut response = pin!(unconstrained(match &mut self.wire {
            Wire::Http1(sender, _) => Either::Left(sender.send_request(request)),
            Wire::Http2(sender, _) => Either::Right(sender.send_request(request)),
        }));
        let mut written = Some(written);
        let answer = poll_fn(|cx| {
            self.drive(cx);
            if let Some(written) = written.take() {
                written();
            }
            // Over HTTP/1, only `drive` can bring the answer, and it need not wake the task that runs it.
            let waker = if self.is_shared() { cx.waker() } else { Waker::noop() };
            match response.as_mut().poll(&mut Context::from_waker(waker)) {
                Poll::Ready(answer) => Poll::Ready(answer.map_err(|error| self.blame(&error))),
                Poll::Pending => self.poll_silence(cx).map(Err),
            }
        });
        let response = answer.await?;
        match self.forwarder.as_ref().and_then(|proxy| proxy.own_answer(&response)) {
            Some(failure) => Err(failure),
            None => {
                let is_delimited = self.is_shared()
                    || response.body().size_hint().exact().is_some()
                    || crate::headers::list_has(response.headers(), TRANSFER_ENCODING, "chunked");
                Ok(response.map(|body| Download::new(body, is_delimited, self, pool)))
            }
        }
    }

    /// Writes the target in the form that this connection needs.
    fn address_to(&self, target: &Target, request: &mut Request<Upload>) {
        let mut uri = hyper::http::uri::Parts::default();
        uri.path_and_query = Some(target.path_and_query().clone());
        if self.is_shared() || self.forwarder.is_some() {
            uri.scheme = Some(target.origin.scheme().into());
            uri.authority = target.origin.authority().parse().ok();
        }
        *request.uri_mut() = Uri::from_parts(uri).expect("a canonical target is a valid URI");
        if let Some(authorization) =
            self.forwarder.as_ref().and_then(|it| it.authorization.as_ref())
        {
            request.headers_mut().insert(PROXY_AUTHORIZATION, authorization.clone());
        }
        if self.is_shared() {
            *request.version_mut() = Version::HTTP_2;
            crate::headers::retain(request.headers_mut(), |name| name != HOST);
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

    fn blame(&self, error: &hyper::Error) -> Failure {
        let fault = if self.upload.as_ref().is_some_and(Activity::has_broken) {
            return Failure::new(Fault::Client, "the request's body broke off");
        } else if self.is_reused && !error.is_parse() {
            Fault::Stale
        } else {
            Fault::Other
        };
        let peer = match &self.forwarder {
            Some(proxy) => format!("the upstream proxy {}", proxy.url),
            None => self.key.origin.authority().into(),
        };
        Failure::new(fault, format!("no usable answer from {peer}: {}", with_causes(error)))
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
