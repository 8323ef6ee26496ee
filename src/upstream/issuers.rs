//! Fetches a certificate that a site has left out of its chain, from the address that the chain gives.

use std::sync::Arc;

use bytes::Bytes;
use hyper::Request;
use hyper::header::{HOST, LOCATION, USER_AGENT};
use tokio::time::timeout;

use super::error::Result;
use super::proxies::Proxy;
use super::{Pool, Route, Upload, UpstreamError, read_decoded};
use crate::target::{Scheme, Target};
use crate::util::text::printable;

const MAX_BYTES: usize = 64 << 10;
const MAX_REDIRECTS: usize = 3;

impl Route {
    /// The address is a stranger's choice, so it goes the same way, and past the same guard, as the site itself.
    pub(super) async fn fetch_issuer(
        &self,
        pool: &Arc<Pool>,
        url: String,
        proxy: Option<&Arc<Proxy>>,
    ) {
        let intermediates = &self.network.tls.intermediates;
        let _one_at_a_time =
            self.network.issuer_fetches.get_with_by_ref(&url, Arc::default).lock_owned().await;
        if intermediates.has(&url) {
            return;
        }
        let fetched =
            timeout(self.network.settings.network.connect_timeout.0, self.get(pool, &url, proxy))
                .await;
        let fetched =
            fetched.unwrap_or_else(|_| Err(UpstreamError::other("it did not arrive in time")));
        let place = printable(&url);
        match &fetched {
            Ok(_) => tracing::info!("fetched {place}, which a site's certificate chain lacks"),
            Err(error) => tracing::warn!(
                "cannot fetch {place}, which a site's certificate chain lacks: {error}"
            ),
        }
        intermediates.add(url, &fetched.unwrap_or_default());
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
