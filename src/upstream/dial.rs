//! Opens a connection along a route: resolve, check, then dial that very address.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use tokio::time::timeout;
use tokio_socks::TargetAddr;

use super::proxies::Proxy;
use super::{ErrorKind, Route, Stream, UpstreamConnection, UpstreamError, stream};
use crate::config::ProxyKind;
use crate::target::{Origin, Scheme};
use crate::util::text::format_duration;

/// So that a large pool that is wholly down fails in a bounded time.
const MAX_PROXIES_TRIED: usize = 8;

pub(super) struct Opened {
    pub stream: Stream,
    /// The site's address, if the gate resolved it.
    pub address: Option<IpAddr>,
    pub proxy: Option<Arc<Proxy>>,
    /// Whether the stream ends at the proxy, which then needs whole URLs.
    pub ends_at_proxy: bool,
    pub http2: bool,
    /// Over TLS.
    pub ended_abruptly: Option<Arc<AtomicBool>>,
}

impl Opened {
    fn direct(stream: Stream, address: Option<IpAddr>) -> Self {
        Self {
            stream,
            address,
            proxy: None,
            ends_at_proxy: false,
            http2: false,
            ended_abruptly: None,
        }
    }
}

impl Route {
    pub fn pick_proxy(&self) -> Option<&Arc<Proxy>> {
        self.proxies.as_ref().map(|proxies| proxies.pick())
    }

    /// A stream to the origin's port, for bytes that the gate does not read.
    pub async fn tunnel(&self, origin: &Origin) -> Result<Stream, UpstreamError> {
        Ok(self.open(origin, self.pick_proxy(), true).await?.stream)
    }

    pub(super) async fn dial(
        &self,
        origin: &Origin,
        proxy: Option<&Arc<Proxy>>,
    ) -> Result<UpstreamConnection, UpstreamError> {
        let is_secure = origin.scheme() == Scheme::Https;
        let mut opened = self.open(origin, proxy, is_secure).await?;
        if is_secure {
            let handshake = stream::secure(
                self.network.tls.connector(self.http2),
                origin.host(),
                opened.stream,
            );
            let tls = self.in_time("finish a TLS handshake with", origin, handshake).await?;
            (opened.stream, opened.http2, opened.ended_abruptly) =
                (tls.stream, tls.http2, Some(tls.ended_abruptly));
        }
        UpstreamConnection::new(self, origin, opened).await
    }

    async fn in_time<T>(
        &self,
        step: &str,
        origin: &Origin,
        work: impl Future<Output = Result<T, UpstreamError>>,
    ) -> Result<T, UpstreamError> {
        let limit = self.network.settings.network.connect_timeout.0;
        let late = |_| {
            UpstreamError::new(
                ErrorKind::Timeout,
                format!("could not {step} {} in {}", origin.authority(), format_duration(limit)),
            )
        };
        timeout(limit, work).await.map_err(late)?
    }

    async fn open(
        &self,
        origin: &Origin,
        first: Option<&Arc<Proxy>>,
        tunnel: bool,
    ) -> Result<Opened, UpstreamError> {
        let (Some(first), Some(proxies)) = (first, &self.proxies) else {
            let connect = async { stream::connect(self.guarded_addresses(origin).await?).await };
            let (stream, peer) = self.in_time("connect to", origin, connect).await?;
            return Ok(Opened::direct(Box::new(stream), Some(peer.ip())));
        };
        let mut result = self.open_through(first, origin, tunnel).await;
        let is_down = |result: &Result<_, UpstreamError>| {
            result.as_ref().is_err_and(|it| it.kind == ErrorKind::ProxyDown)
        };
        if is_down(&result) {
            for proxy in proxies.others(first).into_iter().take(MAX_PROXIES_TRIED - 1) {
                result = self.open_through(proxy, origin, tunnel).await;
                if !is_down(&result) {
                    break;
                }
            }
        }
        result
    }

    async fn open_through(
        &self,
        proxy: &Arc<Proxy>,
        origin: &Origin,
        tunnel: bool,
    ) -> Result<Opened, UpstreamError> {
        self.guard_name(origin)?;
        let address = match proxy.url.kind {
            ProxyKind::Socks5 => {
                Some(self.in_time("look up", origin, self.guarded_addresses(origin)).await?[0].ip())
            }
            _ => origin.host().address(),
        };
        let is_socks = matches!(proxy.url.kind, ProxyKind::Socks5 | ProxyKind::Socks5h);
        let open = async {
            let stream = proxy.connect(&self.network).await?;
            match address {
                _ if !is_socks && !tunnel => Ok(stream),
                _ if !is_socks => proxy.http_tunnel(stream, origin).await,
                Some(address) => {
                    proxy
                        .socks_tunnel(
                            stream,
                            TargetAddr::Ip(SocketAddr::new(address, origin.port())),
                        )
                        .await
                }
                None => {
                    proxy
                        .socks_tunnel(
                            stream,
                            TargetAddr::Domain(origin.host().as_str().into(), origin.port()),
                        )
                        .await
                }
            }
        };
        let stream = match self.in_time("connect to", origin, open).await {
            Err(failure) if failure.kind == ErrorKind::Timeout => return Err(proxy.down(failure)),
            opened => opened?,
        };
        if is_socks || tunnel {
            proxy.mark_up();
        }
        Ok(Opened {
            proxy: Some(proxy.clone()),
            ends_at_proxy: !is_socks && !tunnel,
            ..Opened::direct(stream, address)
        })
    }
}
