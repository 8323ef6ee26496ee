//! Finds the server and connects to it, directly or through Sentinel.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use redis::aio::MultiplexedConnection;
use redis::{AsyncConnectionConfig, Client, InfoDict, TlsCertificates, cmd};
use tokio::sync::watch;

use super::Unavailable;
use super::log::Log;
use super::replicas::Replicas;
use crate::config::{self, ClusterUrl};

const TIMEOUT: Duration = Duration::from_secs(1);
const POLL_SENTINEL_EVERY: Duration = Duration::from_millis(200);

/// The primary that Sentinel last named, and when that query was sent.
type Named = watch::Sender<Option<(String, Instant)>>;

#[derive(Clone)]
struct Dialer {
    url: ClusterUrl,
    sentinel_password: Option<String>,
    trust: Option<Vec<u8>>,
}

pub struct Connector {
    dialer: Dialer,
    named: Named,
    /// The last primary that was connected to, and its replicas.
    replicas: (String, Replicas),
}

pub struct Server {
    pub connection: MultiplexedConnection,
    pub address: String,
    /// Differs after a restart or a failover.
    pub identity: String,
    /// Its `maxmemory-policy`, if that lets it evict keys.
    pub eviction_policy: Option<String>,
    evicted_keys: u64,
}

impl Server {
    /// Such a server never evicts a key that has no expiry.
    pub fn evicts_only_volatile(&self) -> bool {
        self.eviction_policy.as_ref().is_some_and(|policy| policy.starts_with("volatile"))
    }

    pub fn may_have_evicted_clocks(&self) -> bool {
        self.evicted_keys > 0 && !self.evicts_only_volatile()
    }
}

impl Dialer {
    async fn open(&self, url: String) -> Result<MultiplexedConnection> {
        let client = match self.trust.clone().filter(|_| self.url.is_secure) {
            None => Client::open(url)?,
            root_cert => {
                Client::build_with_tls(url, TlsCertificates { client_tls: None, root_cert })?
            }
        };
        let config = AsyncConnectionConfig::new()
            .set_connection_timeout(Some(TIMEOUT))
            .set_response_timeout(Some(TIMEOUT));
        Ok(client.get_multiplexed_async_connection_with_config(&config).await?)
    }

    /// Polls one Sentinel until that fails. The old primary cannot be relied on to report a
    /// failover, because it accepts writes for a while afterward.
    async fn follow(&self, sentinel: &str, name: &str, named: &Named) -> Result<Infallible> {
        let url = self.url.for_sentinel(sentinel, self.sentinel_password.as_deref());
        let mut connection = self.open(url).await?;
        let mut query = cmd("SENTINEL");
        query.arg("get-master-addr-by-name").arg(name);
        loop {
            let sent = Instant::now();
            let found: Option<(String, u16)> = query.query_async(&mut connection).await?;
            let (host, port) =
                found.with_context(|| format!("it knows no primary named `{name}`"))?;
            let host = if host.contains(':') { format!("[{host}]") } else { host };
            named.send_replace(Some((format!("{host}:{port}"), sent)));
            tokio::time::sleep(POLL_SENTINEL_EVERY).await;
        }
    }
}

impl Connector {
    pub fn new(url: &ClusterUrl, settings: &config::Cluster) -> Result<Self> {
        let trust = settings.trust.as_deref().map(crate::tls::read_certificates).transpose()?;
        let dialer = Dialer {
            url: url.clone(),
            sentinel_password: settings.sentinel_password.as_ref().map(|it| it.reveal().into()),
            trust: trust.map(|roots| crate::tls::ClientFiles::pem(&roots).into()),
        };
        Ok(Self { dialer, named: watch::Sender::new(None), replicas: Default::default() })
    }

    /// A task of its own, so that a Sentinel which is dead or hung holds nothing up.
    pub fn watch_sentinels(&self, log: Arc<Log>) -> impl Future<Output = ()> + use<> {
        let dialer = self.dialer.clone();
        let named = self.named.clone();
        async move {
            let Some(name) = &dialer.url.primary else { return };
            loop {
                for sentinel in &dialer.url.addresses {
                    let Err(error) = dialer.follow(sentinel, name, &named).await;
                    let error = crate::util::text::with_causes(error.as_ref());
                    log.warn(&format!("cannot use the Sentinel at {sentinel}: {error}"));
                }
                tokio::time::sleep(POLL_SENTINEL_EVERY).await;
            }
        }
    }

    async fn primary(&self) -> Result<String> {
        if self.dialer.url.primary.is_none() {
            return Ok(self.dialer.url.addresses[0].clone());
        }
        _ = tokio::time::timeout(TIMEOUT, self.named.subscribe().wait_for(Option::is_some)).await;
        Ok(self.named.borrow().clone().context(Unavailable::NoSentinel)?.0)
    }

    pub async fn connect(&mut self) -> Result<Server> {
        let address = self.primary().await?;
        let mut connection = self.dialer.open(self.dialer.url.for_server(&address)).await?;
        // Managed services forbid CONFIG.
        let info: InfoDict = cmd("INFO").query_async(&mut connection).await?;
        ensure!(info.get::<String>("role").as_deref() == Some("master"), Unavailable::ReadOnly);
        if self.replicas.0 != address {
            self.replicas = (address.clone(), Replicas::default());
        }
        let has_limit = info.get::<u64>("maxmemory") != Some(0);
        let policy = info.get::<String>("maxmemory_policy");
        Ok(Server {
            identity: info.get("run_id").context("the server has no run_id")?,
            eviction_policy: policy.filter(|policy| has_limit && policy != "noeviction"),
            evicted_keys: info.get("evicted_keys").unwrap_or_default(),
            connection,
            address,
        })
    }

    /// The latest time at which the server is known to have been the primary.
    pub async fn primary_at(&mut self, server: &mut Server) -> Result<Instant> {
        let now = Instant::now();
        let Some((address, named_at)) = self.named.borrow().clone() else { return Ok(now) };
        ensure!(address == server.address, Unavailable::Failover);
        let info: String =
            cmd("INFO").arg("replication").query_async(&mut server.connection).await?;
        Ok(self.replicas.1.primary_at(&info, named_at, now))
    }
}
