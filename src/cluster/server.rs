//! Finds the server and connects to it, directly or through Sentinel.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use redis::aio::MultiplexedConnection;
use redis::{AsyncConnectionConfig, Client, TlsCertificates, cmd};

use crate::config::{self, ClusterUrl};

const TIMEOUT: Duration = Duration::from_secs(1);

pub struct Finder {
    url: ClusterUrl,
    sentinel_password: Option<String>,
    trust: Option<Vec<u8>>,
    /// The one that last answered.
    sentinel: Option<MultiplexedConnection>,
}

pub struct Server {
    pub connection: MultiplexedConnection,
    pub address: String,
    /// Differs after a restart or a failover.
    pub identity: String,
}

impl Finder {
    pub fn new(url: &ClusterUrl, settings: &config::Cluster) -> Result<Self> {
        let trust = settings.trust.as_deref().map(crate::tls::read_certificates).transpose()?;
        Ok(Self {
            url: url.clone(),
            sentinel_password: settings.sentinel_password.as_ref().map(|it| it.reveal().into()),
            trust: trust.map(|roots| crate::tls::ClientFiles::pem(&roots).into()),
            sentinel: None,
        })
    }

    async fn open(&self, url: String) -> Result<MultiplexedConnection> {
        let client = match self.trust.clone().filter(|_| self.url.is_secure) {
            Some(roots) => Client::build_with_tls(
                url,
                TlsCertificates { client_tls: None, root_cert: Some(roots) },
            )?,
            None => Client::open(url)?,
        };
        let config = AsyncConnectionConfig::new()
            .set_connection_timeout(Some(TIMEOUT))
            .set_response_timeout(Some(TIMEOUT));
        Ok(client.get_multiplexed_async_connection_with_config(&config).await?)
    }

    /// Where the primary is now. Sentinel is asked each time: after a failover, the old primary
    /// goes on taking writes for a while.
    pub async fn primary(&mut self) -> Result<String> {
        let Some(name) = self.url.primary.clone() else { return Ok(self.url.addresses[0].clone()) };
        let mut failure = anyhow!("no Sentinel answers");
        for _ in 0..=self.url.addresses.len() {
            let asked = async {
                let mut sentinel = match self.sentinel.take() {
                    Some(sentinel) => sentinel,
                    None => {
                        self.open(self.url.for_sentinel(
                            &self.url.addresses[0],
                            self.sentinel_password.as_deref(),
                        ))
                        .await?
                    }
                };
                let found: Option<(String, u16)> = cmd("SENTINEL")
                    .arg("get-master-addr-by-name")
                    .arg(&name)
                    .query_async(&mut sentinel)
                    .await?;
                let (host, port) =
                    found.with_context(|| format!("Sentinel knows no primary named `{name}`"))?;
                self.sentinel = Some(sentinel);
                anyhow::Ok(if host.contains(':') {
                    format!("[{host}]:{port}")
                } else {
                    format!("{host}:{port}")
                })
            };
            match asked.await {
                Ok(address) => return Ok(address),
                Err(error) => failure = error,
            }
            self.url.addresses.rotate_left(1);
        }
        Err(failure)
    }

    pub async fn connect(&mut self) -> Result<Server> {
        let address = self.primary().await?;
        let mut connection = self.open(self.url.for_server(&address)).await?;
        let info: redis::InfoDict = cmd("INFO").query_async(&mut connection).await?;
        ensure!(info.get::<String>("role").as_deref() == Some("master"), "{address} is a replica");
        Ok(Server {
            identity: info.get("run_id").context("the server has no run_id")?,
            connection,
            address,
        })
    }
}
