//! Looks names up, keeping each answer for its TTL.

use std::net::IpAddr;
use std::time::Duration;

use hickory_resolver::TokioResolver;
use hickory_resolver::config::{LookupIpStrategy, NameServerConfig, ResolverConfig};
use hickory_resolver::net::NetError;
use hickory_resolver::net::runtime::TokioRuntimeProvider;

use super::error::Result;
use super::{ErrorKind, UpstreamError};
use crate::config::Listen;

/// Holds the error if the system has no usable resolver settings: pinned names work without.
pub struct Dns(std::result::Result<TokioResolver, NetError>);

impl Dns {
    /// Uses `nameservers`, or the system's if there are none.
    pub fn new(nameservers: &[Listen]) -> Self {
        let server = |address: &Listen| {
            let mut server = NameServerConfig::udp_and_tcp(address.0.ip());
            server.connections.iter_mut().for_each(|connection| connection.port = address.0.port());
            server
        };
        let builder = if nameservers.is_empty() {
            TokioResolver::builder_tokio()
        } else {
            let config =
                ResolverConfig::from_name_servers(nameservers.iter().map(server).collect());
            Ok(TokioResolver::builder_with_config(config, TokioRuntimeProvider::default()))
        };
        Self(builder.and_then(|mut builder| {
            let options = builder.options_mut();
            options.ip_strategy = LookupIpStrategy::Ipv4AndIpv6;
            // The defaults suit a desktop, not a broad crawl.
            options.cache_size = 200_000;
            options.max_active_requests = 1024;
            options.negative_max_ttl = Some(Duration::from_secs(60));
            builder.build()
        }))
    }

    pub async fn lookup(&self, name: &str) -> Result<Vec<IpAddr>> {
        let failed = |error: &NetError| {
            if error.is_no_records_found() {
                UpstreamError::new(ErrorKind::UnknownName, format!("DNS has no address for {name}"))
            } else {
                UpstreamError::other(format!("cannot look up {name}: {error}"))
            }
        };
        let answer = self.0.as_ref().map_err(failed)?.lookup_ip(name).await;
        Ok(answer.map_err(|error| failed(&error))?.iter().collect())
    }
}
