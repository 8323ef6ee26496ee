//! Pools of upstream proxies, and how to get through each kind.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use hyper::header::{HOST, HeaderValue, PROXY_AUTHORIZATION};
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio_socks::TargetAddr;
use tokio_socks::tcp::Socks5Stream;

use super::error::Result;
use super::{ErrorKind, Stream, Upload, UpstreamError, http1};
use crate::config::ProxyUrl;
use crate::http::headers;
use crate::target::Origin;
use crate::util::text::with_causes;

/// How long a member that failed is skipped.
const COOLDOWN: Duration = Duration::from_secs(30);

/// The headers with which commercial proxies mark their own errors. They decrypt https, so these
/// also arrive inside a tunnel.
const VENDOR_MARKS: [(&str, &str); 3] =
    [("Zyte", "zyte-error-type"), ("Zyte", "x-crawlera-error"), ("Bright Data", "x-brd-err-code")];

/// A number above zero that nothing else in this process has.
pub(super) fn unique_id() -> u32 {
    static NEXT: AtomicU32 = AtomicU32::new(1);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

pub struct Proxies {
    pub(super) id: u32,
    /// The same for the same members, from one start to the next.
    pub(super) digest: u64,
    members: Vec<Arc<Proxy>>,
    next: AtomicUsize,
    pub(super) wants_credentials: tokio::sync::OnceCell<bool>,
}

pub struct Proxy {
    pub id: u32,
    pub url: ProxyUrl,
    pub authorization: Option<HeaderValue>,
    failed_at: Mutex<Option<Instant>>,
}

impl Proxies {
    pub fn new(urls: &[ProxyUrl]) -> Self {
        let member = |url: &ProxyUrl| Proxy {
            id: unique_id(),
            url: url.clone(),
            authorization: url.authorization(),
            failed_at: Mutex::default(),
        };
        let members = urls.iter().map(member).map(Arc::new).collect();
        // Vendors choose the country by the user name or the password.
        let all: Vec<_> = urls.iter().map(ProxyUrl::with_credentials).collect();
        let digest = xxhash_rust::xxh3::xxh3_64(all.join(" ").as_bytes());
        Self {
            id: unique_id(),
            digest,
            members,
            next: AtomicUsize::new(0),
            wants_credentials: Default::default(),
        }
    }

    /// The next member that is not down, or just the next if all are.
    pub(super) fn pick(&self) -> &Arc<Proxy> {
        let next = || &self.members[self.next.fetch_add(1, Ordering::Relaxed) % self.members.len()];
        let mut round = std::iter::repeat_with(next).take(self.members.len());
        round.find(|member| !member.is_down()).unwrap_or_else(next)
    }

    /// The members to try after `first`, with those that are down last.
    pub(super) fn others(&self, first: &Proxy) -> Vec<&Arc<Proxy>> {
        let mut others: Vec<_> = self.members.iter().filter(|it| it.id != first.id).collect();
        others.sort_by_cached_key(|member| member.is_down());
        others
    }
}

impl Proxy {
    fn is_down(&self) -> bool {
        self.failed_at.lock().is_some_and(|at| at.elapsed() < COOLDOWN)
    }

    pub fn mark_up(&self) {
        *self.failed_at.lock() = None;
    }

    pub fn down(&self, why: impl std::fmt::Display) -> UpstreamError {
        let message = format!("the upstream proxy {} failed: {why}", self.url);
        if !self.is_down() {
            tracing::warn!("{message}");
        }
        *self.failed_at.lock() = Some(Instant::now());
        UpstreamError::new(ErrorKind::ProxyDown, message)
    }

    fn refused(&self, answer: impl std::fmt::Display) -> UpstreamError {
        let message = format!("the upstream proxy {} answered {answer}", self.url);
        UpstreamError::new(ErrorKind::ProxyRefused, message)
    }

    fn refused_with(&self, status: StatusCode) -> UpstreamError {
        if status == StatusCode::PROXY_AUTHENTICATION_REQUIRED {
            let mut error = self.down("it answered 407, so it does not accept the credentials");
            error.kind = ErrorKind::ProxyAuth;
            error
        } else {
            self.refused(status)
        }
    }

    /// The failure that an answer stands for, if it is marked as the proxy's own.
    pub fn own_answer<B>(&self, response: &Response<B>) -> Option<UpstreamError> {
        let status = response.status();
        let headers = response.headers();
        if status == StatusCode::PROXY_AUTHENTICATION_REQUIRED {
            return Some(self.refused_with(status));
        }
        if status.as_u16() < 400 {
            return None;
        }
        if let Some((vendor, _)) = VENDOR_MARKS.iter().find(|(_, it)| headers.contains_key(*it)) {
            return Some(self.refused(format!("{status}, as an error of {vendor}'s own")));
        }
        // Only the last member of Proxy-Status is this proxy's (RFC 9209 2).
        let last = headers::list(headers, "proxy-status").last().unwrap_or_default();
        let is_marked = headers.contains_key("x-squid-error") || last.contains("error=");
        // The site's own CDN may have set that mark, and a request to slow down must not be lost.
        let asks_for_pause = status == StatusCode::TOO_MANY_REQUESTS
            || status == StatusCode::SERVICE_UNAVAILABLE && headers.contains_key("retry-after");
        (is_marked && !asks_for_pause).then(|| self.refused(status))
    }

    pub async fn http_tunnel(&self, stream: Stream, origin: &Origin) -> Result<Stream> {
        let authority = format!("{}:{}", origin.host(), origin.port());
        let mut request = Request::connect(&authority).header(HOST, &authority);
        if let Some(authorization) = &self.authorization {
            request = request.header(PROXY_AUTHORIZATION, authorization);
        }
        let request = request.body(Upload::empty()).map_err(UpstreamError::other)?;
        let broke = |error: hyper::Error| self.down(with_causes(&error));
        let (mut sender, connection) = http1::handshake(stream).await.map_err(broke)?;
        let tunnel = async move {
            let response = sender.send_request(request).await.map_err(broke)?;
            if !response.status().is_success() {
                return Err(self.refused_with(response.status()));
            }
            Ok(Box::new(TokioIo::new(hyper::upgrade::on(response).await.map_err(broke)?)) as Stream)
        };
        // The connection's own error reaches the request too.
        let drive = async { Ok(connection.with_upgrades().await) };
        Ok(tokio::try_join!(tunnel, drive)?.0)
    }

    pub async fn socks_tunnel(&self, stream: Stream, target: TargetAddr<'_>) -> Result<Stream> {
        use tokio_socks::Error::*;
        let tunnel = match &self.url.credentials {
            Some((user, password)) => {
                Socks5Stream::connect_with_password_and_socket(stream, target, user, password).await
            }
            None => Socks5Stream::connect_with_socket(stream, target).await,
        };
        tunnel.map(Socks5Stream::into_inner).map_err(|error| match error {
            GeneralSocksServerFailure
            | ConnectionNotAllowedByRuleset
            | NetworkUnreachable
            | HostUnreachable
            | ConnectionRefused
            | TtlExpired
            | AddressTypeNotSupported => self.refused(format!("\"{error}\"")),
            _ => self.down(error),
        })
    }
}
