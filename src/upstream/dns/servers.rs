//! Asks `network.nameservers`, and keeps each answer for its TTL.

use std::net::IpAddr;
use std::time::Duration;

use futures_util::future::select_ok;
use hickory_resolver::config::{LookupIpStrategy, NameServerConfig, ResolverConfig};
use hickory_resolver::net::NetError;
use hickory_resolver::net::runtime::TokioRuntimeProvider;
use hickory_resolver::proto::op::Query;
use hickory_resolver::proto::rr::{Name, RecordType};
use hickory_resolver::{Hosts, TokioResolver, lookup::Lookup};

use super::{both_or_ipv4, unknown};
use crate::config::Listen;
use crate::upstream::error::Result;
use crate::upstream::{ErrorKind, UpstreamError};

pub struct Resolver {
    /// One for all the servers, and then one for each. Pinned names work despite an error here.
    resolvers: std::result::Result<Vec<TokioResolver>, NetError>,
    hosts: Hosts,
}

fn addresses(lookup: Lookup) -> Vec<IpAddr> {
    lookup.answers().iter().filter_map(|record| record.data.ip_addr()).collect()
}

fn asking(nameservers: &[Listen]) -> std::result::Result<TokioResolver, NetError> {
    let server = |address: &Listen| {
        let mut server = NameServerConfig::udp_and_tcp(address.0.ip());
        server.connections.iter_mut().for_each(|connection| connection.port = address.0.port());
        server
    };
    let config = ResolverConfig::from_name_servers(nameservers.iter().map(server).collect());
    let mut builder = TokioResolver::builder_with_config(config, TokioRuntimeProvider::default());
    let options = builder.options_mut();
    options.ip_strategy = LookupIpStrategy::Ipv4AndIpv6;
    // The defaults suit a desktop, not a broad crawl.
    options.cache_size = 200_000;
    options.max_active_requests = 1024;
    options.negative_max_ttl = Some(Duration::from_secs(60));
    builder.build()
}

async fn ask(resolver: &TokioResolver, name: &Name, text: &str) -> Result<Vec<IpAddr>> {
    let failed = |error: NetError| match error.is_no_records_found() {
        true => unknown(text),
        false => UpstreamError::other(format!("cannot look up {text}: {error}")),
    };
    let both =
        async { Ok(resolver.lookup_ip(name.clone()).await.map_err(failed)?.iter().collect()) };
    let ipv4 = async { resolver.ipv4_lookup(name.clone()).await.map(addresses).map_err(failed) };
    both_or_ipv4(both, ipv4).await
}

impl Resolver {
    pub fn new(nameservers: &[Listen]) -> Self {
        let each_alone = nameservers.chunks(1).filter(|_| nameservers.len() > 1);
        let resolvers = [nameservers].into_iter().chain(each_alone).map(asking).collect();
        Self { resolvers, hosts: Hosts::from_system().unwrap_or_default() }
    }

    pub async fn lookup(&self, text: &str) -> Result<Vec<IpAddr>> {
        // As raw bytes, since hickory's rules for text refuse some underscores and hyphens.
        let name =
            Name::from_labels(text.split('.').map(str::as_bytes)).map_err(|_| unknown(text))?;
        // hickory would ask DNS for whichever family the hosts file lacks.
        let in_hosts = |kind| self.hosts.lookup_static_host(&Query::query(name.clone(), kind));
        let pinned = [RecordType::A, RecordType::AAAA].into_iter().filter_map(in_hosts);
        let pinned: Vec<_> = pinned.flat_map(addresses).collect();
        if !pinned.is_empty() {
            return Ok(pinned);
        }
        let resolvers = self.resolvers.as_ref().map_err(UpstreamError::other)?;
        let (together, each_alone) = resolvers.split_first().expect("the first asks them all");
        match ask(together, &name, text).await {
            // hickory takes one server's REFUSED or SERVFAIL for the answer of all.
            Err(error) if error.kind != ErrorKind::UnknownName && !each_alone.is_empty() => {
                let asked = each_alone.iter().map(|it| Box::pin(ask(it, &name, text)));
                Ok(select_ok(asked).await?.0)
            }
            answer => answer,
        }
    }
}
