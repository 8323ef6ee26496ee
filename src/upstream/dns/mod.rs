//! Looks names up: as every other program does, or at the name servers in the settings.

mod servers;
mod system;

use std::net::IpAddr;
use std::pin::pin;
use std::time::Duration;

use tokio::time::timeout;

use super::error::Result;
use super::{ErrorKind, UpstreamError};
use crate::config::Listen;

/// Some networks drop AAAA queries. A look-up that takes this long is tried again for IPv4 alone.
const SLOW: Duration = Duration::from_millis(500);
/// How much longer the IPv6 addresses then have (RFC 8305 3).
const RESOLUTION_DELAY: Duration = Duration::from_millis(50);

pub enum Dns {
    System(system::Resolver),
    Servers(Box<servers::Resolver>),
}

impl Dns {
    pub fn new(nameservers: &[Listen]) -> Self {
        match nameservers {
            [] => Self::System(system::Resolver::default()),
            _ => Self::Servers(servers::Resolver::new(nameservers).into()),
        }
    }

    pub async fn lookup(&self, name: &str) -> Result<Vec<IpAddr>> {
        let found = match self {
            Self::System(resolver) => resolver.lookup(name).await,
            Self::Servers(resolver) => resolver.lookup(name).await,
        };
        // A resolver that cannot open a socket says that the name is unknown.
        found.map_err(|error| UpstreamError::if_out_of_descriptors().unwrap_or(error))
    }
}

fn unknown(name: &str) -> UpstreamError {
    UpstreamError::new(ErrorKind::UnknownName, format!("DNS has no address for {name}"))
}

/// `ipv4` is not polled unless `both` is slow.
async fn both_or_ipv4(
    both: impl Future<Output = Result<Vec<IpAddr>>>,
    ipv4: impl Future<Output = Result<Vec<IpAddr>>>,
) -> Result<Vec<IpAddr>> {
    let mut both = pin!(both);
    if let Ok(found) = timeout(SLOW, &mut both).await {
        return found;
    }
    tokio::select! {
        biased;
        found = &mut both => found,
        Ok(found) = ipv4 => timeout(RESOLUTION_DELAY, both).await.ok().and_then(Result::ok).map_or(Ok(found), Ok),
    }
}
