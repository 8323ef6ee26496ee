//! Pools of upstream proxies, and how to get through each kind.

use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use hyper::header::{HOST, HeaderValue, PROXY_AUTHORIZATION};
use hyper::{HeaderMap, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use moka::sync::Cache;
use parking_lot::Mutex;
use tokio_socks::TargetAddr;
use tokio_socks::tcp::Socks5Stream;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::error::Result;
use super::{ErrorKind, Stream, Upload, UpstreamError, http1};
use crate::config::ProxyUrl;
use crate::http::headers;
use crate::target::{Origin, with_parents};
use crate::util::text::with_causes;

/// So that a large pool that is wholly down fails in a bounded time.
pub(super) const MAX_PROXIES_TRIED: usize = 8;
/// How long a member that failed is skipped.
const COOLDOWN: Duration = Duration::from_secs(30);

/// The headers with which commercial proxies mark their own errors. They decrypt https, so these
/// also arrive inside a tunnel.
const VENDOR_MARKS: [(&str, &str); 3] =
    [("Zyte", "zyte-error-type"), ("Zyte", "x-crawlera-error"), ("Bright Data", "x-brd-err-code")];

/// In a member's user name or password, this stands for the name of a crawler's session.
const SESSION: &str = "{session}";
const MAX_SESSIONS: u64 = 10_000;
const MAX_ZYTE_ORIGINS: u64 = 100_000;

/// A crawler's name and its session, from a proxy user name such as `prices-session-42`.
pub fn split_session(user: &str) -> Option<(&str, &str)> {
    user.split_once("-session-")
}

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
    /// The pool as each session sees it. `None` in such a view, which keeps to its first member.
    sessions: Option<Cache<u64, Arc<Self>>>,
    /// Whether a member's credentials need a session's name.
    needs_session: bool,
    pub(super) wants_credentials: tokio::sync::OnceCell<bool>,
}

pub struct Proxy {
    pub id: u32,
    pub url: ProxyUrl,
    pub authorization: Option<HeaderValue>,
    /// Shared with the same member in each session.
    known: Arc<Known>,
}

struct Known {
    failed_at: Mutex<Option<Instant>>,
    is_zyte: bool,
    /// Those whose answers came with Zyte's headers. By origin, since a site can send them too.
    zyte_origins: LazyLock<Cache<Origin, ()>>,
}

impl Proxies {
    pub fn new(urls: &[ProxyUrl]) -> Self {
        let member = |url: &ProxyUrl| {
            let is_zyte =
                with_parents(url.host.as_str()).any(|it| matches!(it, "zyte.com" | "crawlera.com"));
            let known = Known {
                failed_at: Mutex::default(),
                is_zyte,
                zyte_origins: LazyLock::new(|| Cache::new(MAX_ZYTE_ORIGINS)),
            };
            Proxy::new(url.clone(), known.into())
        };
        let members = urls.iter().map(member).collect();
        // Vendors choose the country by the user name or the password.
        let all: Vec<_> = urls.iter().map(ProxyUrl::with_credentials).collect();
        let digest = xxh3_64(all.join(" ").as_bytes());
        Self {
            id: unique_id(),
            digest,
            members,
            next: AtomicUsize::new(0),
            sessions: Some(Cache::new(MAX_SESSIONS)),
            needs_session: urls
                .iter()
                .flat_map(|it| &it.credentials)
                .any(|(user, password)| user.contains(SESSION) || password.contains(SESSION)),
            wants_credentials: Default::default(),
        }
    }

    /// The pool for one of a crawler's sessions, which keeps one exit. If the credentials need a
    /// session, a crawler that names none has one.
    pub fn for_session(self: &Arc<Self>, session: Option<&str>, crawler: &str) -> Arc<Self> {
        let Some(sessions) =
            self.sessions.as_ref().filter(|_| session.is_some() || self.needs_session)
        else {
            return self.clone();
        };
        // A hash, because vendors read their options from the user name, and a client must not add any.
        let hash =
            xxh3_64_with_seed(session.unwrap_or_default().as_bytes(), xxh3_64(crawler.as_bytes()));
        sessions.get_with(hash, || {
            let name = format!("{:012x}", hash >> 16);
            let with_name = |member: &Arc<Proxy>| {
                let mut url = member.url.clone();
                url.credentials = url.credentials.map(|(user, password)| {
                    (user.replace(SESSION, &name), password.replace(SESSION, &name))
                });
                Proxy::new(url, member.known.clone())
            };
            let count = self.members.len();
            let members = self.members.iter().cycle().skip(hash as usize % count);
            let members = members.take(count.min(MAX_PROXIES_TRIED)).map(with_name).collect();
            // It is the same route, so an outage of robots.txt counts for all sessions.
            Self {
                members,
                next: 0.into(),
                sessions: None,
                wants_credentials: Default::default(),
                ..**self
            }
            .into()
        })
    }

    /// The next member that is not down, or just the next if all are.
    pub(super) fn pick(&self) -> &Arc<Proxy> {
        if self.sessions.is_none() {
            return self
                .members
                .iter()
                .find(|member| !member.is_down())
                .unwrap_or(&self.members[0]);
        }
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
    fn new(url: ProxyUrl, known: Arc<Known>) -> Arc<Self> {
        Self { id: unique_id(), authorization: url.authorization(), url, known }.into()
    }

    fn is_down(&self) -> bool {
        self.known.failed_at.lock().is_some_and(|at| at.elapsed() < COOLDOWN)
    }

    pub fn mark_up(&self) {
        *self.known.failed_at.lock() = None;
    }

    pub fn down(&self, why: impl std::fmt::Display) -> UpstreamError {
        let message = format!("the upstream proxy {} failed: {why}", self.url);
        if !self.is_down() {
            tracing::warn!("{message}");
        }
        *self.known.failed_at.lock() = Some(Instant::now());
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

    /// Zyte may be reached under another name, and shows itself in each answer.
    pub(super) fn recognise_vendor(&self, origin: &Origin, answer: &HeaderMap) {
        if !self.known.is_zyte && answer.keys().any(|name| name.as_str().starts_with("zyte-")) {
            self.known.zyte_origins.insert(origin.clone(), ());
        }
    }

    /// A proxy that follows a redirect by itself fetches a page that the gate has not judged.
    pub(super) fn forbid_redirects(&self, origin: &Origin, request: &mut HeaderMap) {
        let seen = LazyLock::get(&self.known.zyte_origins);
        if self.known.is_zyte || seen.is_some_and(|it| it.contains_key(origin)) {
            request.insert("zyte-disable-follow-redirect", HeaderValue::from_static("true"));
        }
    }

    /// The failure that an answer stands for, if a commercial proxy has marked it as its own.
    pub(super) fn vendor_answer<B>(&self, response: &Response<B>) -> Option<UpstreamError> {
        let (status, fields) = (response.status(), response.headers());
        if status.as_u16() < 400 {
            return None;
        }
        let by_header = VENDOR_MARKS.iter().find_map(|&(vendor, name)| {
            Some((vendor, fields.get(name)?.to_str().unwrap_or_default()))
        });
        let by_status = || {
            let last = headers::list(fields, "proxy-status").last()?;
            let is_own =
                last.contains("error=") && last.trim_start_matches('"').starts_with("brd.");
            is_own.then_some(("Bright Data", last))
        };
        let (vendor, detail) = by_header.or_else(by_status)?;
        Some(self.refused(format!("{status}, as an error of {vendor}'s own ({detail:.200})")))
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
        if let Some(error) = self.vendor_answer(response) {
            return Some(error);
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
