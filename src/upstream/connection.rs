//! One connection to a site.

use std::net::IpAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use hyper::client::conn::http1::SendRequest;
use tokio::time::{Instant, Sleep, sleep};

use super::error::Result;
use super::http2::Http2;
use super::proxies::Proxy;
use super::stream::TlsInfo;
use super::upload::Activity;
use super::{ErrorKind, Network, Route, RouteKey, Stream, Upload, UpstreamError, http1};
use crate::target::Origin;
use crate::util::text::{format_duration, with_causes};

/// A connection is dialled shortly before its slot, and counts as new for this long.
const MAX_AGE_WHEN_NEW: Duration = Duration::from_millis(500);

/// How often a transfer that is waiting looks whether its site has been denied.
const CHECK_EVERY: Duration = Duration::from_millis(500);

/// The other end of a connection.
#[derive(Clone, Default)]
pub struct Peer {
    /// The site's address, if the gate resolved it.
    pub address: Option<IpAddr>,
    pub proxy: Option<Arc<Proxy>>,
}

impl Peer {
    /// The error, if the upstream proxy has answered in the site's place.
    pub fn own_answer<B>(&self, response: &hyper::Response<B>) -> Option<UpstreamError> {
        self.proxy.as_ref()?.own_answer(response)
    }
}

/// Connections with equal keys can serve the same requests.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Key {
    pub origin: Origin,
    route: RouteKey,
    proxy: u32,
    http2: bool,
}

impl Key {
    pub fn new(route: &Route, origin: &Origin, proxy: Option<&Proxy>) -> Self {
        let proxy = proxy.map_or(0, |it| it.id);
        Self { origin: origin.clone(), route: route.key(), proxy, http2: route.http2 }
    }
}

/// A stream to a site or a proxy, before TLS and HTTP.
pub(super) struct Opened {
    pub stream: Stream,
    pub peer: Peer,
    pub ends_at_proxy: bool,
}

pub struct UpstreamConnection {
    pub(super) key: Key,
    pub(super) protocol: Protocol,
    pub peer: Peer,
    /// Whether requests go to the proxy as whole URLs, and not through a tunnel.
    ends_at_proxy: bool,
    pub(super) is_reused: bool,
    /// Whether other HTTP/2 requests were using it when it left the pool.
    is_busy: bool,
    pub(super) last_active: Instant,
    /// The `timeout` in the last answer's `Keep-Alive` header.
    pub(super) stated_timeout: Option<Duration>,
    /// Reset only when it fires early, so that most requests set no timer.
    pub(super) read_timer: Pin<Box<Sleep>>,
    pub(super) network: Arc<Network>,
    pub(super) upload: Option<Activity>,
    /// Set if TLS ends with no `close_notify`.
    ended_abruptly: Option<Arc<AtomicBool>>,
}

pub(super) enum Protocol {
    /// The connection has no task: the request that holds it polls it. `None` once it has ended.
    Http1(SendRequest<Upload>, Option<BoxFuture<'static, hyper::Result<()>>>),
    Http2(Http2),
}

impl UpstreamConnection {
    /// Does the HTTP handshake. `tls` is `None` for a plain connection.
    pub(super) async fn new(
        route: &Route,
        origin: &Origin,
        opened: Opened,
        tls: Option<TlsInfo>,
    ) -> Result<Self> {
        let Opened { stream, peer, ends_at_proxy } = opened;
        let failed = |error| UpstreamError::other(with_causes(&error));
        let protocol = if tls.as_ref().is_some_and(|tls| tls.http2) {
            Protocol::Http2(Http2::handshake(stream).await.map_err(failed)?)
        } else {
            let (sender, connection) = http1::handshake(stream).await.map_err(failed)?;
            Protocol::Http1(sender, Some(connection.with_upgrades().boxed()))
        };
        Ok(Self {
            key: Key::new(route, origin, peer.proxy.as_deref()),
            protocol,
            peer,
            ends_at_proxy,
            is_reused: false,
            is_busy: false,
            last_active: Instant::now(),
            stated_timeout: None,
            read_timer: Box::pin(sleep(route.network.read_timeout().min(CHECK_EVERY))),
            network: route.network.clone(),
            upload: None,
            ended_abruptly: tls.map(|tls| tls.ended_abruptly),
        })
    }

    /// Another handle on the same connection, if it can carry one more request.
    pub(super) fn share(&self) -> Option<Box<Self>> {
        let Protocol::Http2(connection) = &self.protocol else { return None };
        let is_busy = self.is_reused && connection.streams_in_use() > 0;
        (!self.is_reused || connection.has_free_stream()).then(|| {
            Box::new(Self {
                key: self.key.clone(),
                protocol: Protocol::Http2(connection.clone()),
                peer: self.peer.clone(),
                is_busy,
                last_active: if is_busy { Instant::now() } else { self.last_active },
                read_timer: Box::pin(sleep(self.network.read_timeout().min(CHECK_EVERY))),
                network: self.network.clone(),
                upload: None,
                ended_abruptly: None,
                ..*self
            })
        })
    }

    pub(super) fn forwarder(&self) -> Option<&Proxy> {
        self.peer.proxy.as_deref().filter(|_| self.ends_at_proxy)
    }

    pub(super) fn is_shared(&self) -> bool {
        matches!(self.protocol, Protocol::Http2(_))
    }

    pub(super) fn has_ended_abruptly(&self) -> bool {
        self.ended_abruptly.as_ref().is_some_and(|it| it.load(Relaxed))
    }

    pub fn matches_route(&self, route: &Route) -> bool {
        self.key.route == route.key() && (route.http2 || !self.is_shared())
    }

    /// Whether the site may close it at any moment, before it sees the next request.
    pub(super) fn has_been_idle(&self, now: Instant) -> bool {
        self.is_reused && !self.is_busy || now > self.last_active + MAX_AGE_WHEN_NEW
    }

    /// Whether it can take a request now. A request that cannot be repeated gets no idle one.
    pub fn can_take(&mut self, can_repeat: bool) -> bool {
        let now = Instant::now();
        let idle = now - self.last_active;
        let may_close =
            || self.network.idle_timeouts.is_near(&self.key.origin, self.stated_timeout, idle);
        let is_risky = self.has_been_idle(now) && (!can_repeat || may_close());
        !is_risky && self.is_open()
    }

    /// False if the site has closed it, or has sent unexpected bytes.
    pub(super) fn is_open(&mut self) -> bool {
        self.drive(&mut Context::from_waker(Waker::noop()));
        match &self.protocol {
            Protocol::Http1(sender, connection) => connection.is_some() && sender.is_ready(),
            Protocol::Http2(connection) => connection.sender.is_ready(),
        }
    }

    /// Polls an HTTP/1 connection. Its error reaches the request or the body that it concerns.
    pub(super) fn drive(&mut self, cx: &mut Context<'_>) {
        if let Protocol::Http1(_, connection) = &mut self.protocol
            && connection.as_mut().is_some_and(|it| it.poll_unpin(cx).is_ready())
        {
            *connection = None;
        }
    }

    pub(super) fn check_denial(&self) -> Result<()> {
        self.network.denials.check(self.key.origin.host())
    }

    /// Ready when the site is denied, or nothing has moved since `last_active` for the whole read timeout.
    pub(super) fn poll_give_up(&mut self, cx: &mut Context<'_>) -> Poll<UpstreamError> {
        let read_timeout = self.network.read_timeout();
        loop {
            ready!(self.read_timer.poll_unpin(cx));
            if let Err(denied) = self.check_denial() {
                return Poll::Ready(denied);
            }
            let uploaded = self.upload.as_ref().map_or(self.last_active, Activity::last);
            let deadline = uploaded.max(self.last_active) + read_timeout;
            let now = Instant::now();
            if deadline <= now {
                break;
            }
            self.read_timer.as_mut().reset(deadline.min(now + CHECK_EVERY));
        }
        let site = self.key.origin.authority();
        let upload = if self.upload.is_some() { ", nor more of the request's body" } else { "" };
        let message =
            format!("nothing came from {site} for {}{upload}", format_duration(read_timeout));
        Poll::Ready(UpstreamError::new(ErrorKind::Timeout, message))
    }
}
