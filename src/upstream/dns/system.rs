//! `getaddrinfo`, so that the hosts file, resolv.conf and nsswitch.conf mean what they do elsewhere.

use std::io;
use std::net::IpAddr;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use dns_lookup::{AddrFamily, AddrInfoHints, LookupErrorKind, SockType, getaddrinfo};
use moka::policy::EvictionPolicy;
use moka::sync::Cache;
use tokio::runtime::{Builder, Runtime};
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::timeout;

use super::{both_or_ipv4, unknown};
use crate::upstream::error::Result;
use crate::upstream::{ErrorKind, UpstreamError};

/// The system does not say how long an answer lasts.
const KEPT_FOR: Duration = Duration::from_secs(30);
const MAX_KEPT: u64 = 100_000;
/// Each blocks a thread, and a second one if it is slow.
const MAX_AT_ONCE: usize = 512;
/// Within the default `connect_timeout`, which would blame the site.
const MAX_WAIT: Duration = Duration::from_secs(5);

static LOOKUPS: Semaphore = Semaphore::const_new(MAX_AT_ONCE);
/// Only its blocking threads are used. It is never dropped, so a slow look-up cannot hold up a stop.
static THREADS: LazyLock<Runtime> = LazyLock::new(|| {
    let mut builder = Builder::new_current_thread();
    builder.thread_name("dns").max_blocking_threads(2 * MAX_AT_ONCE);
    builder.build().expect("a runtime with no drivers needs no resources")
});

/// Failures are not kept, since a refusal for one has its own time to retry.
pub struct Resolver(Cache<String, Vec<IpAddr>>);

impl Default for Resolver {
    fn default() -> Self {
        let builder = Cache::builder().eviction_policy(EvictionPolicy::lru());
        Self(builder.max_capacity(MAX_KEPT).time_to_live(KEPT_FOR).build())
    }
}

impl Resolver {
    pub async fn lookup(&self, name: &str) -> Result<Vec<IpAddr>> {
        if let Some(found) = self.0.get(name) {
            return Ok(found);
        }
        let permit = timeout(MAX_WAIT, LOOKUPS.acquire()).await.ok().and_then(|it| it.ok());
        let busy = || {
            UpstreamError::new(
                ErrorKind::Overloaded,
                format!("{MAX_AT_ONCE} other names are being looked up"),
            )
        };
        let permit = Arc::new(permit.ok_or_else(busy)?);
        // The first asks for both at once, or a name in the hosts file would get its other family from DNS.
        let found =
            both_or_ipv4(ask(name, 0, &permit), ask(name, AddrFamily::Inet.into(), &permit))
                .await?;
        self.0.insert(name.into(), found.clone());
        Ok(found)
    }
}

async fn ask(
    name: &str,
    family: i32,
    permit: &Arc<SemaphorePermit<'static>>,
) -> Result<Vec<IpAddr>> {
    let (name, permit) = (name.to_owned(), permit.clone());
    let work = THREADS.spawn_blocking(move || {
        let _permit = permit;
        let hints = AddrInfoHints {
            address: family,
            socktype: SockType::Stream.into(),
            ..Default::default()
        };
        match getaddrinfo(Some(&name), None, Some(hints)) {
            Ok(found) => Ok(found.flatten().map(|it| it.sockaddr.ip()).collect()),
            Err(error)
                if matches!(error.kind(), LookupErrorKind::NoName | LookupErrorKind::NoData) =>
            {
                Err(unknown(&name))
            }
            Err(error) => Err(UpstreamError::other(format!(
                "cannot look up {name}: {}",
                io::Error::from(error)
            ))),
        }
    });
    work.await.map_err(UpstreamError::other)?
}
