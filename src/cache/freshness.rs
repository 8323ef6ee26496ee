//! Whether a response may be stored, and for how long it counts (RFC 9111 3 and 4.2).

use std::time::{Duration, SystemTime};

use hyper::StatusCode;
use hyper::header::{self, HeaderMap};

use crate::http::headers;

const MAX_HEURISTIC_LIFETIME: Duration = Duration::from_hours(24);
/// RFC 9111 1.2.2.
const MAX_DELTA: u64 = 1 << 31;
/// RFC 9110 15.1, less 501.
const CACHEABLE_BY_DEFAULT: [u16; 10] = [200, 203, 204, 300, 301, 308, 404, 405, 410, 414];
/// Partial content, answers to one request's conditions, and refusals that a retry may get past.
const NEVER_STORED: [u16; 12] = [206, 304, 401, 402, 403, 407, 408, 412, 416, 428, 429, 431];

/// The directives of a Cache-Control field, each with its argument.
pub fn directives(fields: &HeaderMap) -> impl Iterator<Item = (&str, Option<&str>)> {
    headers::list(fields, header::CACHE_CONTROL).map(|it| {
        it.split_once('=').map_or((it, None), |(name, value)| (name.trim_end(), Some(value)))
    })
}

pub fn delta_seconds(text: &str) -> Option<Duration> {
    let digits = text.strip_prefix('"').and_then(|it| it.strip_suffix('"')).unwrap_or(text);
    let is_number = !digits.is_empty() && digits.bytes().all(|byte| byte.is_ascii_digit());
    is_number.then(|| Duration::from_secs(digits.parse().unwrap_or(u64::MAX).min(MAX_DELTA)))
}

fn has(fields: &HeaderMap, names: &[&str]) -> bool {
    directives(fields).any(|(name, _)| names.iter().any(|it| it.eq_ignore_ascii_case(name)))
}

/// A directive that is malformed counts as zero, and of several the least counts (4.2.1).
fn seconds(fields: &HeaderMap, wanted: &str) -> Option<Duration> {
    let found = directives(fields).filter(|(name, _)| name.eq_ignore_ascii_case(wanted));
    found.map(|(_, value)| value.and_then(delta_seconds).unwrap_or_default()).min()
}

fn has_explicit_lifetime(fields: &HeaderMap) -> bool {
    has(fields, &["max-age", "s-maxage"]) || fields.contains_key(header::EXPIRES)
}

fn heuristic_freshness(status: StatusCode, fields: &HeaderMap) -> bool {
    CACHEABLE_BY_DEFAULT.contains(&status.as_u16()) || has(fields, &["public"])
}

pub fn sets_cookies(fields: &HeaderMap) -> bool {
    fields.contains_key(header::SET_COOKIE) || fields.contains_key("set-cookie2")
}

pub fn has_validator(fields: &HeaderMap) -> bool {
    fields.contains_key(header::ETAG) || fields.contains_key(header::LAST_MODIFIED)
}

fn may_keep(status: StatusCode, fields: &HeaderMap) -> bool {
    !has(fields, &["no-store"])
        && !NEVER_STORED.contains(&status.as_u16())
        && (200..500).contains(&status.as_u16())
        && !headers::list_has(fields, header::VARY, "*")
        && (status.canonical_reason().is_some() || !has(fields, &["must-understand"]))
}

/// Whether the answer to a GET may be kept for everyone, and could ever be used again.
pub fn may_share(status: StatusCode, fields: &HeaderMap) -> bool {
    // A directive that names fields is taken for the whole response, which is always allowed.
    may_keep(status, fields)
        && !has(fields, &["private"])
        && !sets_cookies(fields)
        && (has_explicit_lifetime(fields)
            || heuristic_freshness(status, fields) && has_validator(fields))
}

/// Whether one crawler may keep it, to ask the site each time whether it has changed.
pub fn may_keep_privately(status: StatusCode, fields: &HeaderMap) -> bool {
    status == StatusCode::OK && has_validator(fields) && may_keep(status, fields)
}

/// Whether a crawler that replays keeps it: pages, and the redirects that lead to them.
pub fn may_replay(status: StatusCode) -> bool {
    matches!(status.as_u16(), 200..=205 | 301..=303 | 307 | 308)
}

#[derive(Debug, Clone)]
pub struct Freshness {
    received: SystemTime,
    age_when_received: Duration,
    /// What the site stated.
    lifetime: Option<Duration>,
    guess: Duration,
    pub always_revalidate: bool,
    pub never_stale: bool,
}

impl Freshness {
    pub fn new(
        status: StatusCode,
        fields: &HeaderMap,
        requested: SystemTime,
        received: SystemTime,
    ) -> Self {
        let between = |from, to: SystemTime| to.duration_since(from).unwrap_or_default();
        let date = headers::date(fields, header::DATE).unwrap_or(received);
        let until = |expires: &header::HeaderValue| {
            Some(between(date, httpdate::parse_http_date(expires.to_str().ok()?.trim()).ok()?))
        };
        let expires =
            fields.get_all(header::EXPIRES).iter().map(|it| until(it).unwrap_or_default());
        // The first member counts, and an invalid one is ignored (RFC 9111 5.1).
        let age = headers::list(fields, header::AGE).next().and_then(delta_seconds);
        let guess = headers::date(fields, header::LAST_MODIFIED)
            .filter(|_| heuristic_freshness(status, fields))
            .map_or(Duration::ZERO, |modified| between(modified, date) / 10);
        // Date is rounded down to the second, which alone must not age a response.
        let apparent_age = Duration::from_secs(between(date, received).as_secs());
        let corrected_age = age.unwrap_or_default() + between(requested, received);
        let max_age = seconds(fields, "s-maxage").or_else(|| seconds(fields, "max-age"));
        Self {
            received,
            age_when_received: apparent_age.max(corrected_age),
            lifetime: max_age.or_else(|| expires.min()),
            guess: guess.min(MAX_HEURISTIC_LIFETIME),
            always_revalidate: has(fields, &["no-cache"]),
            never_stale: has(fields, &["must-revalidate", "proxy-revalidate", "s-maxage"]),
        }
    }

    /// `None` if the clock has been set back.
    pub fn time_held(&self, now: SystemTime) -> Option<Duration> {
        now.duration_since(self.received).ok()
    }

    pub fn age(&self, now: SystemTime) -> Option<Duration> {
        Some(self.age_when_received + self.time_held(now)?)
    }

    pub fn lifetime(&self, heuristic_freshness: bool) -> Duration {
        self.lifetime.unwrap_or(if heuristic_freshness { self.guess } else { Duration::ZERO })
    }
}
