//! One connection to a site.

use std::net::IpAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Waker};
use std::time::Duration;

use hyper::client::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use tokio::io::{AsyncRead, ReadBuf};
use tokio::time::Instant;

use super::alarm::Alarm;
use super::dial::Opened;
use super::pool::Key;
use super::proxies::Proxy;
use super::speaker::{MAX_RESPONSE_HEADER_BYTES, Speaker};
use super::streams::Streams;
use super::upload::Activity;
use super::{Failure, Fault, Network, Route, Stream, Upload};
use crate::target::Origin;
use crate::text::with_causes;

const HTTP2_PING: Duration = Duration::from_secs(30);
/// A connection is dialled shortly before its slot, and counts as new for this long.
const MAX_AGE_WHEN_NEW: Duration = Duration::from_millis(500);

pub struct Link {
    pub(super) key: Key,
    pub(super) wire: Wire,
    /// The site's address, if the gate resolved it.
    pub address: Option<IpAddr>,
    pub proxy: Option<Arc<Proxy>>,
    /// Whether requests go to that proxy as whole URLs, and not through a tunnel.
    ends_at_proxy: bool,
    pub(super) is_reused: bool,
    pub(super) last_active: Instant,
    /// The `timeout` in the last answer's `Keep-Alive` header.
    pub(super) stated_timeout: Option<Duration>,
    pub(super) network: Arc<Network>,
    pub(super) upload: Option<Activity>,
    /// Over TLS.
    ended_abruptly: Option<Arc<AtomicBool>>,
}

pub(super) enum Wire {
    /// It has a speaker for the length of an exchange, and its stream until that is found unfit.
    Http1(Option<Stream>, Option<Box<Speaker>>),
    Http2(http2::SendRequest<Upload>, Streams, Alarm),
}

impl Link {
    pub(super) async fn new(
        route: &Route,
        origin: &Origin,
        opened: Opened,
    ) -> Result<Self, Failure> {
        let wire = if opened.http2 {
            let (sender, connection) = http2::Builder::new(TokioExecutor::new())
                .timer(TokioTimer::new())
                .keep_alive_interval(HTTP2_PING)
                .max_header_list_size(MAX_RESPONSE_HEADER_BYTES)
                .handshake(TokioIo::new(opened.stream))
                .await
                .map_err(|error| Failure::new(Fault::Other, with_causes(&error)))?;
            Wire::Http2(sender, Streams::run(connection), Alarm::default())
        } else {
            Wire::Http1(Some(opened.stream), None)
        };
        Ok(Self {
            key: Key::new(route, origin, opened.proxy.as_deref()),
            wire,
            address: opened.address,
            proxy: opened.proxy,
            ends_at_proxy: opened.ends_at_proxy,
            is_reused: false,
            last_active: Instant::now(),
            stated_timeout: None,
            network: route.network.clone(),
            upload: None,
            ended_abruptly: opened.ended_abruptly,
        })
    }

    /// Another handle on the same connection, if it can carry several requests at once.
    pub(super) fn share(&self) -> Option<Self> {
        let Wire::Http2(sender, streams, _) = &self.wire else { return None };
        Some(Self {
            key: self.key.clone(),
            wire: Wire::Http2(sender.clone(), streams.clone(), Alarm::default()),
            proxy: self.proxy.clone(),
            network: self.network.clone(),
            upload: None,
            ended_abruptly: None,
            ..*self
        })
    }

    pub(super) fn forwarder(&self) -> Option<&Proxy> {
        self.proxy.as_deref().filter(|_| self.ends_at_proxy)
    }

    pub(super) fn is_shared(&self) -> bool {
        matches!(self.wire, Wire::Http2(..))
    }

    pub(super) fn has_free_stream(&self) -> bool {
        matches!(&self.wire, Wire::Http2(_, streams, _) if streams.has_one_free())
    }

    pub(super) fn has_ended_abruptly(&self) -> bool {
        self.ended_abruptly.as_ref().is_some_and(|it| it.load(Relaxed))
    }

    pub fn follows(&self, route: &Route) -> bool {
        self.key.route == route.key()
    }

    /// Whether the site may close it at any moment, before it sees the next request.
    pub(super) fn has_been_idle(&self, now: Instant) -> bool {
        self.is_reused || now > self.last_active + MAX_AGE_WHEN_NEW
    }

    /// Whether it can take a request now. One that cannot be repeated needs a new connection.
    pub fn can_take(&mut self, can_repeat: bool) -> bool {
        let now = Instant::now();
        if self.has_been_idle(now) {
            let (origin, idle) = (&self.key.origin, now - self.last_active);
            if !can_repeat || self.network.idle_timeouts.is_near(origin, self.stated_timeout, idle)
            {
                return false;
            }
        }
        self.is_open()
    }

    /// Not if the site has closed it, or has spoken unasked.
    pub(super) fn is_open(&mut self) -> bool {
        match &mut self.wire {
            Wire::Http1(stream, _) => {
                let cx = &mut Context::from_waker(Waker::noop());
                stream.take_if(|it| {
                    Pin::new(it).poll_read(cx, &mut ReadBuf::new(&mut [0])).is_ready()
                });
                stream.is_some()
            }
            Wire::Http2(sender, ..) => sender.is_ready(),
        }
    }
}
