//! One stored response.

use std::net::IpAddr;
use std::sync::atomic::AtomicI64;
use std::sync::{Arc, OnceLock};
use std::time::SystemTime;

use bytes::Bytes;
use hyper::StatusCode;
use hyper::ext::ReasonPhrase;
use hyper::header::{self, HeaderMap, HeaderName, HeaderValue};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::answer::CACHE_STATUS;
use super::body::Content;
use super::facts::BodyFacts;
use super::freshness::{Freshness, sets_cookies};
use super::key;
use crate::target::{Origin, Target};

/// For one URL, over all User-Agents and routes. The oldest is dropped first.
pub const MAX_VARIANTS: usize = 64;

/// An owned copy of a `Target`, which would keep a connection's whole buffer alive.
#[derive(Debug, Clone)]
pub struct Url {
    pub origin: Origin,
    path: Box<str>,
    pub hash: u64,
}

impl Url {
    /// It is stored on disk, so it must never change. Equal hashes are always followed by a full comparison.
    pub fn hash_of(target: &Target) -> u64 {
        let origin = xxh3_64(target.origin.as_str().as_bytes());
        xxh3_64_with_seed(target.path_and_query().as_str().as_bytes(), origin)
    }

    pub fn of(target: &Target) -> Self {
        let path = target.path_and_query().as_str().into();
        Self { origin: target.origin.clone(), path, hash: Self::hash_of(target) }
    }

    pub fn is(&self, target: &Target) -> bool {
        *self.path == *target.path_and_query().as_str() && self.origin == target.origin
    }

    /// Stored in place of the URL, since a URL can carry a credential.
    pub fn sha256(&self) -> String {
        crate::tls::sha256_hex(format!("{}{}", self.origin, self.path).as_bytes())
    }
}

/// All that is known of a response but its fields and its body.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Provenance {
    /// The User-Agent, the route and any owner, as a digest.
    pub scope: u64,
    /// The request's headers, as a digest.
    pub variant: u64,
    pub status: u16,
    pub phrase: Option<Vec<u8>>,
    pub requested: SystemTime,
    pub received: SystemTime,
    pub address: Option<IpAddr>,
    /// It may be meant for one session, so the site is asked before each use.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_personal: bool,
}

#[derive(Debug)]
pub struct Head {
    pub url: Url,
    pub provenance: Provenance,
    pub status: StatusCode,
    pub phrase: Option<ReasonPhrase>,
    pub fields: HeaderMap,
    pub vary: Vec<HeaderName>,
    pub freshness: Freshness,
}

#[derive(Debug)]
pub struct Entry {
    pub head: Head,
    pub content: Content,
    /// Made when a crawler with purposes first takes the body.
    pub facts: OnceLock<Arc<BodyFacts>>,
    /// When its row on disk was last marked as used, in seconds since the epoch.
    pub touched_at: AtomicI64,
}

impl Head {
    /// Copies the fields, and dates them if the site did not (RFC 9110 6.6.1).
    pub fn new(url: Url, provenance: Provenance, fields: &HeaderMap) -> Option<Self> {
        let mut values =
            Bytes::from(fields.values().map(HeaderValue::as_bytes).collect::<Vec<_>>().concat());
        let copy = |(name, value): (&HeaderName, &HeaderValue)| {
            Some((name.clone(), HeaderValue::from_maybe_shared(values.split_to(value.len())).ok()?))
        };
        let mut fields: HeaderMap = fields.iter().map(copy).collect::<Option<_>>()?;
        let date = httpdate::fmt_http_date(provenance.received).try_into().ok()?;
        fields.entry(header::DATE).or_insert(date);
        let status = StatusCode::from_u16(provenance.status).ok()?;
        let mut freshness =
            Freshness::new(status, &fields, provenance.requested, provenance.received);
        freshness.always_revalidate |= provenance.is_personal;
        Some(Self {
            url,
            status,
            phrase: provenance.phrase.clone().and_then(|phrase| phrase.try_into().ok()),
            vary: key::vary(&fields),
            freshness,
            provenance,
            fields,
        })
    }

    /// The fields as a client gets them.
    pub fn served(&self, now: SystemTime, cache_status: HeaderValue) -> HeaderMap {
        let mut fields = self.fields.clone();
        fields.insert(header::AGE, self.freshness.age(now).unwrap_or_default().as_secs().into());
        fields.append(CACHE_STATUS, cache_status);
        fields
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        let mut bytes =
            serde_json::to_vec(&(self.url.sha256(), &self.provenance)).expect("plain data");
        // Padded, so that new times seldom change its length, and its row can be updated in place.
        bytes.resize(bytes.len().next_multiple_of(64), b' ');
        for (name, value) in &self.fields {
            bytes.extend([&b"\n"[..], name.as_ref(), b":", value.as_bytes()].concat());
        }
        bytes
    }

    /// `None` if the bytes are for another URL with the same hash.
    pub fn from_bytes(url: &Url, bytes: &[u8]) -> Option<Self> {
        let mut lines = bytes.split(|&byte| byte == b'\n');
        let (sha256, provenance): (String, _) = serde_json::from_slice(lines.next()?).ok()?;
        let field = |line: &[u8]| {
            let (name, value) = line.split_at(memchr::memchr(b':', line)?);
            Some((HeaderName::from_bytes(name).ok()?, HeaderValue::from_bytes(&value[1..]).ok()?))
        };
        Self::new(url.clone(), provenance, &lines.map(field).collect::<Option<_>>()?)
            .filter(|_| sha256 == url.sha256())
    }

    /// A new entry replaces the one with the same URL and slot.
    pub fn slot(&self) -> u64 {
        let Provenance { variant, scope, received, .. } = self.provenance;
        let slot = xxh3_64_with_seed(&variant.to_le_bytes(), scope);
        if !sets_cookies(&self.fields) {
            return slot;
        }
        // Each is a session of its own, and a run may open several.
        let time = received.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        xxh3_64_with_seed(&time.as_nanos().to_le_bytes(), slot)
    }
}

impl Entry {
    pub fn new(head: Head, content: Content) -> Self {
        let touched_at = jiff::Timestamp::now().as_second().into();
        Self { head, content, facts: OnceLock::new(), touched_at }
    }

    /// Roughly the memory held.
    pub fn weight(&self) -> usize {
        let fields =
            self.head.fields.iter().map(|(name, value)| 250 + name.as_str().len() + value.len());
        700 + self.head.url.path.len() + fields.sum::<usize>() + self.content.in_memory().len()
    }
}
