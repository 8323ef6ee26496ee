//! What a request allows the cache to do (RFC 9111 5.2.1).

use std::time::{Duration, SystemTime};

use hyper::header::{self, HeaderMap, HeaderName};

use super::freshness::{Freshness, delta_seconds, directives};
use crate::config::FieldName;
use crate::http::headers;
use crate::signing::{has_bot_signature, is_signature_field};

const CREDENTIAL_WORDS: &[&str] = &[
    "cookie",
    "auth",
    "token",
    "key",
    "secret",
    "passw",
    "session",
    "signature",
    "credential",
    "jwt",
    "csrf",
    "xsrf",
];

/// Sites accept credentials under many names, and seldom mark the responses private.
pub fn is_credential(name: &HeaderName) -> bool {
    match name.as_str() {
        // A shortcut for the commonest headers.
        "host" | "user-agent" | "connection" | "referer" | "proxy-connection" => false,
        "accept" | "accept-encoding" | "accept-language" => false,
        // These only look like credentials for the site.
        "proxy-authorization" | "authority" => false,
        name => CREDENTIAL_WORDS.iter().any(|word| name.contains(word)),
    }
}

#[derive(Debug, Default)]
pub struct RequestDirectives {
    pub has_credentials: bool,
    /// It has a condition that only the site can evaluate, or asks for an upgrade.
    pub is_for_site_alone: bool,
    pub no_store: bool,
    pub only_if_cached: bool,
    no_cache: bool,
    max_age: Option<Duration>,
    max_stale: Option<Duration>,
    min_fresh: Duration,
}

#[derive(Debug, PartialEq)]
pub enum Fit {
    Usable,
    Stale,
    /// Fresh, but not enough for this request.
    Unwanted,
}

impl RequestDirectives {
    pub fn of(fields: &HeaderMap, ignored: &[FieldName]) -> Self {
        let mut directives = Self::default();
        for name in fields.keys() {
            match *name {
                header::CACHE_CONTROL => directives.read_directives(fields),
                header::PRAGMA if !fields.contains_key(header::CACHE_CONTROL) => {
                    directives.no_cache = headers::list_has(fields, name, "no-cache")
                }
                header::IF_MATCH | header::IF_UNMODIFIED_SINCE | header::UPGRADE => {
                    directives.is_for_site_alone = true
                }
                // Headers that it names would be in the cache key, but never reach the site.
                header::CONNECTION => {
                    directives.is_for_site_alone |= !headers::nominated(fields).is_empty()
                }
                _ if is_signature_field(name) && has_bot_signature(fields) => {}
                _ if ignored.iter().any(|it| it.0 == name) => {}
                _ => directives.has_credentials |= is_credential(name),
            }
        }
        directives
    }

    fn read_directives(&mut self, fields: &HeaderMap) {
        for (name, value) in directives(fields) {
            let seconds = value.map(|value| delta_seconds(value).unwrap_or_default());
            match name.to_ascii_lowercase().as_str() {
                "no-store" => self.no_store = true,
                "no-cache" => self.no_cache = true,
                "only-if-cached" => self.only_if_cached = true,
                "max-age" => self.max_age = Some(seconds.unwrap_or_default()),
                "max-stale" => self.max_stale = Some(seconds.unwrap_or(Duration::MAX)),
                "min-fresh" => self.min_fresh = seconds.unwrap_or_default(),
                _ => {}
            }
        }
    }

    pub fn fit(&self, stored: &Freshness, heuristic_freshness: bool, now: SystemTime) -> Fit {
        let Some(age) = stored.age(now).filter(|_| !stored.always_revalidate) else {
            return Fit::Stale;
        };
        let lifetime = stored.lifetime(heuristic_freshness);
        let max_stale = self.max_stale.filter(|_| !stored.never_stale).unwrap_or_default();
        let is_wanted = !self.no_cache && self.max_age.is_none_or(|max_age| age < max_age);
        if is_wanted && age + self.min_fresh < lifetime.saturating_add(max_stale) {
            Fit::Usable
        } else if age < lifetime {
            Fit::Unwanted
        } else {
            Fit::Stale
        }
    }
}
