//! Fetches a certificate that a site has left out of its chain, from the address that the chain gives.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use hyper::Request;
use hyper::header::{HOST, LOCATION, USER_AGENT};
use tokio::time::timeout;

use super::error::Result;
use super::proxies::Proxy;
use super::{ErrorKind, Pool, Route, Upload, UpstreamError, read_decoded};
use crate::target::{Scheme, Target};
use crate::tls::MissingIssuer;
use crate::util::text::printable;

const MAX_BYTES: usize = 64 << 10;
const MAX_REDIRECTS: usize = 3;
const RETRY_AFTER: Duration = Duration::from_mins(1);

/// Locked while one URL is fetched by one route. It holds the last failure, and its time.
pub(super) type IssuerFetch = Arc<tokio::sync::Mutex<Option<(Instant, UpstreamError)>>>;

impl Route {
    /// The address is a stranger's choice, so it goes the same way, and past the same guard, as the site itself.
    pub(super) async fn fetch_issuer(
        &self,
        pool: &Arc<Pool>,
        missing: &MissingIssuer,
        proxy: Option<&Arc<Proxy>>,
    ) -> Result<()> {
        let (intermediates, url) = (&self.network.tls.intermediates, &missing.url);
        let fetch = self.network.issuer_fetches.get_with((self.key(), url.clone()), Arc::default);
        let mut last_failure = fetch.lock().await;
        if intermediates.find(missing).is_some() {
            return Ok(());
        }
        if let Some((_, error)) = last_failure.as_ref().filter(|(at, _)| at.elapsed() < RETRY_AFTER)
        {
            return Err(error.clone());
        }
        let from_any = async {
            let mut file = self.get(pool, url, proxy).await;
            for mirror in &missing.mirrors {
                if file.is_err() {
                    file = self.get(pool, mirror, proxy).await.or(file);
                }
            }
            file
        };
        let fetched = timeout(self.network.settings.network.connect_timeout.0, from_any).await;
        let file =
            fetched.unwrap_or_else(|_| Err(UpstreamError::other("it did not arrive in time")));
        *last_failure = file
            .clone()
            .err()
            .filter(|it| it.kind != ErrorKind::Overloaded)
            .map(|it| (Instant::now(), it));
        if !intermediates.add(missing, &file?) {
            return Err(UpstreamError::other("what is there is not that certificate"));
        }
        tracing::info!("fetched {}, which a site's certificate chain lacks", printable(url));
        Ok(())
    }

    async fn get(&self, pool: &Arc<Pool>, url: &str, proxy: Option<&Arc<Proxy>>) -> Result<Bytes> {
        let mut target = Target::parse(url).map_err(UpstreamError::other)?;
        for _ in 0..=MAX_REDIRECTS {
            let request = Request::builder()
                .header(HOST, target.origin.authority())
                .header(USER_AGENT, concat!("crawlgate/", env!("CARGO_PKG_VERSION")))
                .body(Upload::empty());
            let connection = pool.dial(self, &target.origin, proxy).await?;
            let mut response = connection
                .send(pool, &target, request.map_err(UpstreamError::other)?, false)?
                .await?;
            let next = response.headers().get(LOCATION).and_then(|it| target.join_header(it).ok());
            match next.filter(|it| it.origin.scheme() == Scheme::Http) {
                _ if response.status().is_success() => {
                    return read_decoded(&mut response, MAX_BYTES).await;
                }
                Some(next) if response.status().is_redirection() => target = next,
                _ => {
                    return Err(UpstreamError::other(format!("it answered {}", response.status())));
                }
            }
        }
        Err(UpstreamError::other("it redirects too often"))
    }
}
