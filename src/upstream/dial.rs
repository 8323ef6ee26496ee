//! Opens a connection along a route: resolve, check, then dial that very address.

use std::net::SocketAddr;
use std::sync::Arc;

use tokio::time::timeout;
use tokio_socks::TargetAddr;

use super::connection::{Opened, Peer};
use super::error::Result;
use super::proxies::{MAX_PROXIES_TRIED, Proxy};
use super::{ErrorKind, Pool, Route, Stream, UpstreamConnection, UpstreamError, stream};
use crate::config::ProxyKind;
use crate::target::{Origin, Scheme};
use crate::tls::MAX_MISSING;
use crate::util::text::{format_duration, printable};

impl Route {
    pub fn pick_proxy(&self) -> Option<&Arc<Proxy>> {
        self.proxies.as_ref().map(|proxies| proxies.pick())
    }

    /// A stream to the origin's port, for bytes that the gate does not read.
    pub async fn tunnel(&self, origin: &Origin) -> Result<Stream> {
        Ok(self.open(origin, self.pick_proxy(), true).await?.stream)
    }

    pub(super) async fn dial(
        &self,
        pool: &Arc<Pool>,
        origin: &Origin,
        proxy: Option<&Arc<Proxy>>,
    ) -> Result<UpstreamConnection> {
        if origin.scheme() == Scheme::Http {
            return UpstreamConnection::new(
                self,
                origin,
                self.open(origin, proxy, false).await?,
                None,
            )
            .await;
        }
        stream::check_tls_name(origin.host())?;
        // A handshake cannot wait for a fetch, so one that needs a certificate is made again.
        for _ in 0..=MAX_MISSING {
            let opened = self.open(origin, proxy, true).await?;
            let connector = self.network.tls.connector(self.http2);
            let handshake =
                async { Ok(stream::secure(connector, origin.host(), opened.stream).await) };
            match self.in_time("finish a TLS handshake with", origin, handshake).await? {
                Ok((stream, tls)) => {
                    return UpstreamConnection::new(
                        self,
                        origin,
                        Opened { stream, ..opened },
                        Some(tls),
                    )
                    .await;
                }
                Err(error) => match stream::missing_issuer(&error) {
                    Some(missing) => self.fetch_issuer(pool, missing, proxy).await.map_err(|error| {
                        let (host, url) = (origin.host(), printable(&missing.url));
                        let message = format!("the chain of {host} lacks its issuer's certificate, and that cannot be had from {url}: {error}");
                        let kind = if error.kind == ErrorKind::Overloaded { error.kind } else { ErrorKind::Certificate };
                        UpstreamError::new(kind, message)
                    })?,
                    None => return Err(stream::explain(origin.host(), &error)),
                },
            }
        }
        let message =
            format!("the certificate chain of {} lacks too many certificates", origin.host());
        Err(UpstreamError::new(ErrorKind::Certificate, message))
    }

    async fn in_time<T>(
        &self,
        step: &str,
        origin: &Origin,
        work: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let limit = self.network.settings.network.connect_timeout.0;
        let site = origin.authority();
        let late = |_| {
            let message = format!("could not {step} {site} in {}", format_duration(limit));
            UpstreamError::new(ErrorKind::Timeout, message)
        };
        timeout(limit, work).await.map_err(late)?
    }

    async fn open(
        &self,
        origin: &Origin,
        first: Option<&Arc<Proxy>>,
        tunnel: bool,
    ) -> Result<Opened> {
        self.network.denials.check(origin.host())?;
        let (Some(first), Some(proxies)) = (first, &self.proxies) else {
            let found = self.in_time("look up", origin, self.guarded_addresses(origin)).await?;
            let (stream, peer) = self.in_time("connect to", origin, stream::connect(found)).await?;
            let peer = Peer { address: Some(peer.ip()), proxy: None };
            return Ok(Opened { stream: Box::new(stream), peer, ends_at_proxy: false });
        };
        let mut result = self.open_through(first, origin, tunnel).await;
        let is_down = UpstreamError::is_proxy_down;
        if result.as_ref().is_err_and(is_down) {
            for proxy in proxies.others(first).into_iter().take(MAX_PROXIES_TRIED - 1) {
                result = self.open_through(proxy, origin, tunnel).await;
                if !result.as_ref().is_err_and(is_down) {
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
    ) -> Result<Opened> {
        self.guard_name(origin)?;
        let mut address = origin.host().address();
        if matches!(proxy.url.kind, ProxyKind::Socks5) {
            let found = self.in_time("look up", origin, self.guarded_addresses(origin)).await?;
            address = Some(found[0].ip());
        }
        let is_socks = matches!(proxy.url.kind, ProxyKind::Socks5 | ProxyKind::Socks5h);
        let ends_at_proxy = !is_socks && !tunnel;
        let open = async {
            let stream = self.connect_to_proxy(proxy).await.map_err(|error| match error.kind {
                ErrorKind::Overloaded => error,
                _ => proxy.down(error),
            })?;
            let target = match address {
                _ if ends_at_proxy => return Ok(stream),
                _ if !is_socks => return proxy.http_tunnel(stream, origin).await,
                Some(address) => TargetAddr::Ip(SocketAddr::new(address, origin.port())),
                None => TargetAddr::Domain(origin.host().as_str().into(), origin.port()),
            };
            proxy.socks_tunnel(stream, target).await
        };
        let stream = match self.in_time("connect to", origin, open).await {
            Err(failure) if failure.kind == ErrorKind::Timeout => return Err(proxy.down(failure)),
            opened => opened?,
        };
        if !ends_at_proxy {
            proxy.mark_up();
        }
        Ok(Opened { stream, peer: Peer { address, proxy: Some(proxy.clone()) }, ends_at_proxy })
    }

    /// The operator named the proxy, so it may have a private address.
    async fn connect_to_proxy(&self, Proxy { url, .. }: &Proxy) -> Result<Stream> {
        let found = self.network.resolve(&url.host).await?;
        let addresses: Vec<_> = found.into_iter().map(|it| SocketAddr::new(it, url.port)).collect();
        if addresses.iter().any(|&address| self.network.own.holds(address)) {
            return Err(UpstreamError::new(ErrorKind::Loop, "it is this gate"));
        }
        let stream: Stream = Box::new(stream::connect(addresses).await?.0);
        if !matches!(url.kind, ProxyKind::Https) {
            return Ok(stream);
        }
        let secured = stream::secure(self.network.tls.connector(false), &url.host, stream).await;
        Ok(secured.map_err(|error| stream::explain(&url.host, &error))?.0)
    }
}
