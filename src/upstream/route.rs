//! The network as configured, and the route that one request takes through it.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::{Arc, LazyLock, OnceLock};
use std::time::Duration;

use foldhash::HashMap;
use foldhash::fast::RandomState;
use futures_util::future::BoxFuture;

use super::dns::Dns;
use super::error::Result;
use super::issuers::IssuerFetch;
use super::keep_alive::IdleTimeouts;
use super::proxies::unique_id;
use super::{Denials, ErrorKind, OwnAddresses, Proxies, UpstreamError, guard};
use crate::config::{ProxyUrl, Range, Settings};
use crate::target::{Host, Origin};
use crate::tls::OriginTls;

const MAX_CLIENT_PROXIES: u64 = 10_000;
const MAX_ISSUER_FETCHES: u64 = 1000;
const MAX_HTTP1_ONLY: u64 = 100_000;
const RETRY_HTTP2_AFTER: Duration = Duration::from_hours(24);

pub struct Network {
    id: u32,
    pub(super) settings: Arc<Settings>,
    pub(super) tls: OriginTls,
    pub own: Arc<OwnAddresses>,
    pub denials: Arc<Denials>,
    pub(super) idle_timeouts: IdleTimeouts,
    /// The origins whose HTTP/2 is broken.
    pub(super) http1_only: Arc<moka::sync::Cache<Origin, (), RandomState>>,
    pub(super) issuer_fetches: moka::sync::Cache<(RouteKey, String), IssuerFetch>,
    dns: OnceLock<Dns>,
    proxies: HashMap<String, Arc<Proxies>>,
    /// By URL with credentials, so that connections to each are reused.
    client_proxies: moka::sync::Cache<String, Arc<Proxies>>,
}

impl Network {
    /// `old` is the network that this one replaces. What is not in the settings carries over.
    pub fn new(settings: Arc<Settings>, old: Option<&Self>) -> anyhow::Result<Self> {
        let http1_only = || {
            let builder = moka::sync::Cache::builder()
                .max_capacity(MAX_HTTP1_ONLY)
                .time_to_live(RETRY_HTTP2_AFTER);
            builder.build_with_hasher(RandomState::default()).into()
        };
        let pools = settings.upstreams.iter().map(|entry| entry.get_ref());
        Ok(Self {
            id: unique_id(),
            tls: OriginTls::new(settings.clone())?,
            own: old.map(|it| it.own.clone()).unwrap_or_default(),
            denials: old.map(|it| it.denials.clone()).unwrap_or_default(),
            idle_timeouts: IdleTimeouts::default(),
            http1_only: old.map_or_else(http1_only, |it| it.http1_only.clone()),
            issuer_fetches: moka::sync::Cache::new(MAX_ISSUER_FETCHES),
            dns: OnceLock::new(),
            client_proxies: moka::sync::Cache::new(MAX_CLIENT_PROXIES),
            proxies: pools.map(|it| (it.name.clone(), Arc::new(Proxies::new(&it.urls)))).collect(),
            settings,
        })
    }

    /// For a proxy that a scraper's own code names.
    pub fn client_proxy(&self, url: &ProxyUrl) -> Arc<Proxies> {
        let new = || Proxies::new(std::slice::from_ref(url)).into();
        self.client_proxies.get_with(url.with_credentials(), new)
    }

    /// The private addresses that may be dialled. `allow_private` is a run's flag.
    pub fn allowed_private(&self, allow_private: bool) -> &[Range] {
        static ALL: LazyLock<[Range; 2]> =
            LazyLock::new(|| ["0.0.0.0/0", "::/0"].map(|it| it.parse().expect("a valid range")));
        if allow_private || self.settings.allow_all_private {
            &*ALL
        } else {
            &self.settings.network.allow_private
        }
    }

    pub fn may_use_http2(&self, origin: &Origin) -> bool {
        !self.http1_only.contains_key(origin)
    }

    pub(super) fn read_timeout(&self) -> Duration {
        self.settings.network.read_timeout.0
    }

    pub fn proxies(&self, name: &str) -> Option<&Arc<Proxies>> {
        self.proxies.get(name)
    }

    /// The address of a host that needs no DNS.
    fn known_address(&self, host: &Host) -> Option<IpAddr> {
        host.address().or_else(|| Some(self.settings.network.resolve.get(host.as_str())?.0))
    }

    pub(super) async fn resolve(&self, host: &Host) -> Result<Vec<IpAddr>> {
        if let Some(address) = self.known_address(host) {
            return Ok(vec![address]);
        }
        let dns = self.dns.get_or_init(|| Dns::new(&self.settings.network.nameservers));
        dns.lookup(host.as_str()).await
    }
}

#[derive(Clone)]
pub struct Route {
    pub network: Arc<Network>,
    pub proxies: Option<Arc<Proxies>>,
    pub allow_private: bool,
    /// Whether the site is offered HTTP/2. It is when the client chose it.
    pub http2: bool,
}

/// Equal for routes that are guarded alike and leave by the same way.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct RouteKey {
    network: u32,
    proxies: u32,
    allow_private: bool,
}

impl Route {
    pub fn key(&self) -> RouteKey {
        let proxies = self.proxies.as_ref().map_or(0, |proxies| proxies.id);
        RouteKey { network: self.network.id, proxies, allow_private: self.allow_private }
    }

    /// Part of the cache key, since a site may show other pages to another proxy.
    pub fn exit(&self) -> u64 {
        self.proxies.as_ref().map_or(0, |proxies| proxies.digest)
    }

    fn objection(&self, address: IpAddr) -> Option<&'static str> {
        guard::objection(address, self.network.allowed_private(self.allow_private))
    }

    /// Whether its proxy answers 407. The first call finds out, by asking for a tunnel to `origin`.
    pub async fn proxy_wants_credentials(&self, origin: &Origin) -> bool {
        let Some(proxies) = &self.proxies else { return false };
        let probe =
            async || self.tunnel(origin).await.is_err_and(|it| it.kind == ErrorKind::ProxyAuth);
        *proxies.wants_credentials.get_or_init(probe).await
    }

    pub fn may_reach(&self, address: IpAddr) -> bool {
        self.objection(address).is_none()
    }

    fn check(&self, origin: &Origin, address: IpAddr) -> Result<SocketAddr> {
        let target = SocketAddr::new(address, origin.port());
        if self.network.own.holds(target) {
            let message = format!("{} is the gate's own address", origin.authority());
            return Err(UpstreamError::new(ErrorKind::Loop, message));
        }
        let Some(kind) = self.objection(address) else { return Ok(target) };
        let name = match origin.host().address() {
            Some(literal) => literal.to_string(),
            None => format!("{} is at {address}, which", origin.host()),
        };
        Err(UpstreamError::new(ErrorKind::Private, format!("{name} is {kind} address")))
    }

    /// The addresses of an origin that the guard lets through. Only these are ever dialled.
    pub(super) async fn guarded_addresses(&self, origin: &Origin) -> Result<Vec<SocketAddr>> {
        let message = format!("DNS has no address for {}", origin.host());
        let mut failure = UpstreamError::new(ErrorKind::UnknownName, message);
        let found = self.network.resolve(origin.host()).await?.into_iter();
        let passed: Vec<_> =
            found.filter_map(|it| self.check(origin, it).map_err(|it| failure = it).ok()).collect();
        if passed.is_empty() { Err(failure) } else { Ok(passed) }
    }

    /// All that the guard can check when an upstream proxy is going to resolve the name.
    pub(super) fn guard_name(&self, origin: &Origin) -> Result<()> {
        let is_localhost = origin.host().as_str().rsplit('.').next() == Some("localhost");
        let localhost = is_localhost.then_some(Ipv4Addr::LOCALHOST.into());
        let address = self.network.known_address(origin.host()).or(localhost);
        address.map_or(Ok(()), |address| self.check(origin, address).map(drop))
    }

    /// Runs the guard without dialling. Boxed, as it is rarely needed and a DNS look-up is large.
    pub fn vet<'a>(&'a self, origin: &'a Origin) -> BoxFuture<'a, Result<()>> {
        Box::pin(async move {
            match self.proxies {
                Some(_) => self.guard_name(origin),
                None => self.guarded_addresses(origin).await.map(drop),
            }
        })
    }
}
