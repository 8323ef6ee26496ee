//! Pools of upstream proxies, and how to get through each kind.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use hyper::header::{HOST, HeaderValue, PROXY_AUTHORIZATION};
use hyper::{HeaderMap, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio_socks::TargetAddr;
use tokio_socks::tcp::Socks5Stream;

use super::error::Result;
use super::{ErrorKind, Stream, Upload, UpstreamError, http1};
use crate::config::{ProxyUrl, is_name_byte};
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
const MAX_SESSION_BYTES: usize = 64;
const MAX_SESSIONS: u64 = 10_000;

/// A crawler's name and its session, from a proxy user name such as `prices-session-42`.
pub fn split_session(user: &str) -> Option<(&str, &str)> {
    let is_plain =
        |it: &str| (1..=MAX_SESSION_BYTES).contains(&it.len()) && it.bytes().all(is_name_byte);
    user.split_once("-session-").filter(|(_, session)| is_plain(session))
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
    sessions: Option<moka::sync::Cache<String, Arc<Self>>>,
    /// Whether a member's credentials need a session's name.
    needs_session: bool,
    pub(super) wants_credentials: tokio::sync::OnceCell<bool>,
}

pub struct Proxy {
    pub id: u32,
    pub url: ProxyUrl,
    pub authorization: Option<HeaderValue>,
    failed_at: Mutex<Option<Instant>>,
    is_zyte: AtomicBool,
}

impl Proxies {
    pub fn new(urls: &[ProxyUrl]) -> Self {
        let member = |url: &ProxyUrl| Proxy {
            id: unique_id(),
            url: url.clone(),
            authorization: url.authorization(),
            failed_at: Mutex::default(),
            is_zyte: with_parents(url.host.as_str())
                .any(|it| matches!(it, "zyte.com" | "crawlera.com"))
                .into(),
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
            sessions: Some(moka::sync::Cache::new(MAX_SESSIONS)),
            needs_session: urls
                .iter()
                .flat_map(|it| &it.credentials)
                .any(|(user, password)| user.contains(SESSION) || password.contains(SESSION)),
            wants_credentials: Default::default(),
        }
    }

    /// The pool for one session, which keeps one exit. A crawler that names none has its own name
    /// for one, if the credentials need it.
    pub fn for_session(self: &Arc<Self>, session: Option<&str>, crawler: &str) -> Arc<Self> {
        let (Some(sessions), Some(session)) =
            (&self.sessions, session.or(self.needs_session.then_some(crawler)))
        else {
            return self.clone();
        };
        sessions.get_with_by_ref(session, || {
            // Vendors read their options from the user name, so a crawler's name must not add any.
            let name: String = session.chars().filter(char::is_ascii_alphanumeric).collect();
            let with_name = |member: &Arc<Proxy>| {
                let mut url = member.url.clone();
                url.credentials = url.credentials.map(|(user, password)| {
                    (user.replace(SESSION, &name), password.replace(SESSION, &name))
                });
                url
            };
            let first =
                xxhash_rust::xxh3::xxh3_64(session.as_bytes()) as usize % self.members.len();
            let members = self
                .members
                .iter()
                .cycle()
                .skip(first)
                .take(self.members.len().min(MAX_PROXIES_TRIED));
            let urls: Vec<_> = members.map(with_name).collect();
            Self { digest: self.digest, sessions: None, ..Self::new(&urls) }.into()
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

    /// Zyte may be reached under another name, and shows itself in each answer.
    pub(super) fn recognise_vendor(&self, answer: &HeaderMap) {
        if answer.keys().any(|name| name.as_str().starts_with("zyte-")) {
            self.is_zyte.store(true, Ordering::Relaxed);
        }
    }

    /// A proxy that follows a redirect by itself fetches a page that the gate has not judged.
    pub(super) fn forbid_redirects(&self, request: &mut HeaderMap) {
        if self.is_zyte.load(Ordering::Relaxed) {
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
