//! Fetches a robots.txt, and says what the answer means (RFC 9309 2.3.1).

use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use cookie_store::{CookieStore, RawCookie};
use encoding_rs::mem::{decode_latin1, encode_latin1_lossy};
use hyper::header::{self, HeaderMap, HeaderValue};
use hyper::{Request, Response, StatusCode};
use jiff::Timestamp;

use super::{Asker, MAX_BYTES};
use crate::http::headers;
use crate::store::StoredCopy;
use crate::target::{Origin, Target};
use crate::tls::sha256_hex;
use crate::upstream::{
    Download, ErrorKind, Pool, Proxy, Upload, UpstreamConnection, UpstreamError, challenger,
    read_decoded,
};
use crate::util::text::format_duration;

const MAX_REDIRECTS: usize = 10;
const MIN_LIFETIME: Duration = Duration::from_mins(5);
/// For the body of a 401 or 403, which is read only to see whether it is a challenge.
const ERROR_PAGE_TIMEOUT: Duration = Duration::from_secs(1);

/// Why nothing is known of what a site allows.
#[derive(Debug)]
pub struct Unreachable {
    pub failure: UpstreamError,
    /// The site's own answer, if it gave one.
    pub status: Option<StatusCode>,
    pub retry_after: Option<Duration>,
}

impl Unreachable {
    /// Whether a retry within seconds stands a chance.
    pub fn may_pass(&self) -> bool {
        !self.failure.is_guard()
            && !matches!(self.failure.kind, ErrorKind::UnknownName | ErrorKind::Certificate)
    }
}

impl From<UpstreamError> for Unreachable {
    fn from(failure: UpstreamError) -> Self {
        Self { failure, status: None, retry_after: None }
    }
}

fn failure(message: String) -> Unreachable {
    UpstreamError::new(ErrorKind::Other, message).into()
}

/// The files that a site publishes for crawlers. They are fetched and kept by the same rules.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Document {
    RobotsTxt,
    TdmRep,
}

impl Document {
    fn path(self) -> &'static str {
        match self {
            Self::RobotsTxt => "/robots.txt",
            Self::TdmRep => "/.well-known/tdmrep.json",
        }
    }

    pub fn at(self, origin: &Origin) -> Target {
        Target::at(origin.clone(), self.path())
    }

    /// Whether a URL's path ends in this file's name.
    pub(super) fn is_named_in(self, url: &str) -> bool {
        url.split('?').next().is_some_and(|it| it.ends_with(self.path()))
    }
}

pub struct Fetched {
    pub response: Response<Download>,
    address: Option<IpAddr>,
    proxy: Option<Arc<Proxy>>,
}

pub async fn fetch(
    target: Target,
    asker: &Asker,
    known: Option<&StoredCopy>,
) -> Result<StoredCopy, Unreachable> {
    // Waiting for a slot is not the site being slow.
    match asker.paced {
        Some(_) => follow(target, asker, known).await,
        None => in_time(asker, follow(target, asker, known)).await?,
    }
}

async fn in_time<T>(asker: &Asker, work: impl Future<Output = T>) -> Result<T, Unreachable> {
    let limit = asker.settings.robots.timeout.0;
    let late = |_| {
        failure(format!("it did not arrive within {} (robots.timeout)", format_duration(limit)))
    };
    tokio::time::timeout(limit, work).await.map_err(late)
}

async fn follow(
    mut target: Target,
    asker: &Asker,
    known: Option<&StoredCopy>,
) -> Result<StoredCopy, Unreachable> {
    let first_host = target.origin.host().clone();
    let (mut address, mut redirects) = (None, 0);
    // Some sites redirect to the same URL until a cookie comes back.
    let mut cookies = CookieStore::default();
    loop {
        let final_url = (redirects > 0).then(|| target.masked());
        let known = known.filter(|known| {
            known.final_url == final_url
                && known.etag.as_ref().or(known.last_modified.as_ref()).is_some()
        });
        let host = target.origin.host();
        if *host != first_host
            && asker.settings.site(host.as_str()).is_some_and(|site| site.deny.is_some())
        {
            return Err(failure(format!("it redirects to {host}, which the team's settings deny")));
        }
        if let Some(left) = asker.pause_left(&target.origin).filter(|_| redirects > 0) {
            let cause =
                failure(format!("it redirects to {}, which has asked for a pause", target.origin));
            return Err(Unreachable { retry_after: Some(left), ..cause });
        }
        let fetched =
            get(&target, asker, known, &cookies).await.map_err(|cause| match &final_url {
                Some(url) if cause.is_guard() => {
                    failure(format!("it redirects to {url}, and {cause}"))
                }
                _ => cause.into(),
            })?;
        let Some(Fetched { response, address: peer, proxy }) = fetched else {
            return Ok(finished(StoredCopy {
                status: StatusCode::NOT_FOUND.as_u16(),
                ..StoredCopy::default()
            }));
        };
        if redirects == 0 {
            address = peer;
        }

        if let Some(failure) = proxy.as_ref().and_then(|it| it.own_answer(&response)) {
            return Err(failure.into());
        }
        let (status, headers) = (response.status(), &response.headers().clone());
        let retry_after = headers::retry_after(headers, SystemTime::now());
        if let (429 | 503, Some(pause)) = (status.as_u16(), retry_after) {
            let host = target.origin.host().as_str();
            asker.pacer.pause(asker.settings.pace_key(host), host, pause);
            tracing::warn!(
                "{host} answered {}: paused for {}",
                status.as_u16(),
                format_duration(pause)
            );
        }
        let unless_challenge = |page: &[u8]| match challenger(status, headers, page) {
            Some(vendor) => {
                let cause = failure(format!(
                    "{vendor} answered with a bot challenge ({})",
                    status.as_u16()
                ));
                // A client must not take the challenge's status for the site's word.
                Err(Unreachable { retry_after, ..cause })
            }
            None => Ok(()),
        };
        unless_challenge(b"")?;
        let text = |name| headers::text(headers, name).map(String::from);
        let mut copy = StoredCopy {
            status: status.as_u16(),
            max_age: headers::seconds_in(headers, header::CACHE_CONTROL, "max-age")
                .map(|it| it.max(MIN_LIFETIME)),
            final_url,
            address,
            ..StoredCopy::default()
        };
        match (copy.status, known, headers.get(header::LOCATION)) {
            (200..300, ..) => {
                (copy.etag, copy.last_modified) = (text(header::ETAG), text(header::LAST_MODIFIED));
                copy.content_type = text(header::CONTENT_TYPE);
                copy.body = in_time(asker, read_decoded(response, MAX_BYTES + 1)).await??;
                unless_challenge(&copy.body)?;
            }
            (304, Some(known), _) => {
                let stated = known.max_age.filter(|it| !it.is_zero() && known.stale.is_none());
                let max_age = copy.max_age.or(stated);
                copy =
                    StoredCopy { max_age, address, only_for: None, stale: None, ..known.clone() };
            }
            (300..400, _, Some(location)) if redirects < MAX_REDIRECTS => {
                keep_cookies(&mut cookies, &target, headers);
                target = target.join_header(location).map_err(|why| {
                    failure(format!("it redirects to a URL that cannot be used: {why}"))
                })?;
                redirects += 1;
                continue;
            }
            // A loop, or as good as one.
            (300..400, _, Some(_)) => {}
            (401..=403, ..) => {
                let page =
                    tokio::time::timeout(ERROR_PAGE_TIMEOUT, read_decoded(response, MAX_BYTES));
                unless_challenge(&page.await.ok().and_then(Result::ok).unwrap_or_default())?;
                copy.only_for = Some(asker.requester().key());
            }
            (400..500, ..) if !matches!(copy.status, 407 | 408 | 429) => {}
            _ => {
                let cause = failure(format!("the site answered {status}"));
                return Err(Unreachable { status: Some(status), retry_after, ..cause });
            }
        }
        // It may be the proxy's own answer, with no mark to say so.
        if proxy.is_some() && status.is_client_error() && !matches!(status.as_u16(), 404 | 410) {
            copy.only_for = Some(asker.requester().key());
            copy.max_age = Some(MIN_LIFETIME);
        }
        return Ok(finished(copy));
    }
}

fn finished(copy: StoredCopy) -> StoredCopy {
    StoredCopy { fetched_at: Timestamp::now(), sha256: sha256_hex(&copy.body), ..copy }
}

/// The jar holds text. Latin-1 turns any bytes into text and back unchanged.
fn keep_cookies(cookies: &mut CookieStore, target: &Target, headers: &HeaderMap) {
    let lines = headers.get_all(header::SET_COOKIE).iter();
    let set =
        lines.filter_map(|it| RawCookie::parse(decode_latin1(it.as_bytes()).into_owned()).ok());
    if let Ok(url) = target.to_string().parse() {
        cookies.store_response_cookies(set, &url);
    }
}

fn cookie_header(cookies: &CookieStore, target: &Target) -> Option<HeaderValue> {
    let url = target.to_string().parse().ok()?;
    let pairs: Vec<_> =
        cookies.get_request_values(&url).map(|(name, value)| format!("{name}={value}")).collect();
    HeaderValue::from_bytes(&encode_latin1_lossy(&pairs.join("; ")))
        .ok()
        .filter(|_| !pairs.is_empty())
}

/// `None` if robots.txt keeps the gate from asking.
async fn get(
    target: &Target,
    asker: &Asker,
    known: Option<&StoredCopy>,
    cookies: &CookieStore,
) -> Result<Option<Fetched>, UpstreamError> {
    let value = |text: &str| HeaderValue::from_str(text).ok();
    let fields = [
        (header::HOST, value(target.origin.authority())),
        (header::USER_AGENT, asker.user_agent.clone()),
        (header::ACCEPT, value("text/plain, */*")),
        (header::ACCEPT_ENCODING, value("gzip")),
        (header::COOKIE, cookie_header(cookies, target)),
        (header::IF_NONE_MATCH, known.and_then(|it| value(it.etag.as_ref()?))),
        (header::IF_MODIFIED_SINCE, known.and_then(|it| value(it.last_modified.as_ref()?))),
    ];
    let fields: HeaderMap =
        fields.into_iter().filter_map(|(name, value)| Some((name, value?))).collect();
    if let Some(paced) = &asker.paced {
        return paced(target.clone(), fields).await;
    }
    let mut reuse = true;
    loop {
        let link = asker.pool.connect(&asker.route, &target.origin, reuse).await?;
        match send(link, &asker.pool, target, fields.clone(), || ()).await {
            Err(failure) if failure.kind == ErrorKind::Stale => reuse = false,
            fetched => return fetched.map(Some),
        }
    }
}

pub async fn send(
    link: Box<UpstreamConnection>,
    pool: &Arc<Pool>,
    target: &Target,
    fields: HeaderMap,
    written: impl FnOnce(),
) -> Result<Fetched, UpstreamError> {
    let (address, proxy) = (link.address, link.proxy.clone());
    let mut request = Request::new(Upload::empty());
    *request.headers_mut() = fields;
    Ok(Fetched { response: link.exchange(pool, target, request, written).await?, address, proxy })
}
