//! What the journal says of one request. Scripts rely on these names.

use std::borrow::Cow;
use std::fmt;
use std::str::FromStr;

use jiff::Timestamp;
use jiff::fmt::temporal::DateTimePrinter;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::config::Purposes;
use crate::http::refusal::Reason;

/// The `client` of the gate's own fetches, which no address can be mistaken for.
pub const OWN_CLIENT: &str = "gate";

#[derive(
    Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[serde(rename_all = "snake_case")]
pub enum Decision {
    #[default]
    Allow,
    Deny,
    WouldDeny,
    Error,
}

impl Decision {
    pub const ALL: [Self; 4] = [Self::Allow, Self::Deny, Self::WouldDeny, Self::Error];

    pub fn name(self) -> &'static str {
        ["allow", "deny", "would_deny", "error"][self as usize]
    }
}

/// Text that is empty, like a number that is `None`, does not apply and is left out.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Record<'a> {
    /// When the request ended. It comes first, so that lines sort by it.
    pub time: Time,
    pub id: Id,
    #[serde(borrow, default, skip_serializing_if = "str::is_empty")]
    pub run: Cow<'a, str>,
    #[serde(borrow, default, skip_serializing_if = "str::is_empty")]
    pub crawler: Cow<'a, str>,
    #[serde(borrow, default, skip_serializing_if = "str::is_empty")]
    pub client: Cow<'a, str>,
    #[serde(borrow, default, skip_serializing_if = "str::is_empty")]
    pub agent: Cow<'a, str>,
    #[serde(borrow, default, skip_serializing_if = "str::is_empty")]
    pub method: Cow<'a, str>,
    #[serde(borrow, default, skip_serializing_if = "str::is_empty")]
    pub url: Cow<'a, str>,
    /// Tells apart URLs that look the same once they are masked.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub url_hash: Option<u32>,
    /// Tells apart requests for one URL that have different bodies or ranges.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub request_hash: Option<u32>,
    pub decision: Decision,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<Reason>,
    #[serde(borrow, default, skip_serializing_if = "str::is_empty")]
    pub rule: Cow<'a, str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub line: Option<u32>,
    #[serde(borrow, default, skip_serializing_if = "str::is_empty")]
    pub group: Cow<'a, str>,
    #[serde(borrow, default, skip_serializing_if = "str::is_empty")]
    pub robots_sha256: Cow<'a, str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub status: Option<u16>,
    /// What the site's refusal looked like.
    #[serde(borrow, default, skip_serializing_if = "str::is_empty")]
    pub blocked: Cow<'a, str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub waited_ms: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sent_at: Option<Time>,
    /// How many times it was sent, if more than once. `sent_at` is the last.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub attempts: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub delay_ms: Option<u64>,
    /// What the site itself asked for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub crawl_delay_ms: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub duration_ms: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bytes: Option<u64>,
    /// Its body did not reach its end. Only report mode needs this, since `reason` is then taken.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub cut: bool,
    /// Of the whole body as it was delivered, if the crawler has purposes.
    #[serde(borrow, default, skip_serializing_if = "str::is_empty")]
    pub sha256: Cow<'a, str>,
    #[serde(default, skip_serializing_if = "has_none")]
    pub purposes: Purposes,
    /// A command such as `audit` fetched it, only to see what the site says.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub metadata_only: bool,
    /// The id of the key.
    #[serde(borrow, default, skip_serializing_if = "str::is_empty")]
    pub signed: Cow<'a, str>,
    /// Where a redirect leads, masked.
    #[serde(borrow, default, skip_serializing_if = "str::is_empty")]
    pub location: Cow<'a, str>,
    /// Stands for the ETag of a page that only a private cache could have kept.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub validator_hash: Option<u32>,
    #[serde(borrow, default, skip_serializing_if = "str::is_empty")]
    pub cache: Cow<'a, str>,
    #[serde(borrow, default, skip_serializing_if = "Vec::is_empty")]
    pub signals: Vec<Cow<'a, str>>,
    #[serde(borrow, default, skip_serializing_if = "str::is_empty")]
    pub exception: Cow<'a, str>,
    #[serde(borrow, default, skip_serializing_if = "str::is_empty")]
    pub detail: Cow<'a, str>,
    /// It was for an image or a script, which its browser left before any answer.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub dropped_asset: bool,
    /// In a fleet.
    #[serde(borrow, default, skip_serializing_if = "str::is_empty")]
    pub gate: Cow<'a, str>,
}

fn has_none(purposes: &Purposes) -> bool {
    purposes.is_empty()
}

impl<'a> Record<'a> {
    pub fn parse(line: &'a [u8]) -> Option<Self> {
        serde_json::from_str(str::from_utf8(line).ok()?).ok()
    }

    pub fn write_line(&self, out: &mut Vec<u8>) {
        serde_json::to_writer(&mut *out, self).expect("a Vec takes any write");
        out.push(b'\n');
    }

    /// For something that the operator did, such as `RESUME`.
    pub fn of_action(action: &'a str, subject: &'a str, detail: String) -> Self {
        Self {
            method: action.into(),
            url: subject.into(),
            exception: action.to_lowercase().into(),
            detail: detail.into(),
            ..Self::default()
        }
    }

    /// Whether the body came from the cache, and not from the site.
    pub fn is_from_cache(&self) -> bool {
        matches!(&*self.cache, "hit" | "revalidated")
    }

    /// How much of the body the site itself sent.
    pub fn site_bytes(&self) -> u64 {
        self.bytes.filter(|_| self.sent_at.is_some() && !self.is_from_cache()).unwrap_or_default()
    }

    /// What the site itself answered, if the record tells.
    pub fn site_status(&self) -> Option<u16> {
        let status = self.status.filter(|_| self.sent_at.is_some())?;
        match self.decision {
            Decision::Deny => None,
            Decision::Error if matches!(status, 400 | 502..=504) => None,
            _ if self.cache == "revalidated" => Some(304),
            _ => Some(status),
        }
    }

    pub fn is_own_fetch(&self) -> bool {
        self.client == OWN_CLIENT
    }

    pub fn is_request(&self) -> bool {
        !self.client.is_empty() || self.exception.is_empty()
    }

    /// The detail of its reason or exception, in one line.
    pub fn why(&self) -> Cow<'_, str> {
        match (self.line, self.attempts) {
            (Some(line), _) if self.reason == Some(Reason::RobotsDisallow) => {
                format!("line {line}: {}", self.rule).into()
            }
            (_, Some(count)) if self.detail.is_empty() => format!("sent {count} times").into(),
            _ => Cow::from(&*self.detail),
        }
    }

    fn after_scheme(&self) -> &str {
        let rest = self.url.strip_prefix("https://").or_else(|| self.url.strip_prefix("http://"));
        rest.unwrap_or(&self.url)
    }

    /// The host of the URL, which is canonical already.
    pub fn host(&self) -> &str {
        let rest = self.after_scheme();
        let end = match rest.starts_with('[') {
            true => rest.find(']').map(|at| at + 1),
            false => memchr::memchr2(b':', b'/', rest.as_bytes()),
        };
        &rest[..end.unwrap_or(rest.len())]
    }

    pub fn path_and_query(&self) -> &str {
        let rest = self.after_scheme();
        memchr::memchr(b'/', rest.as_bytes()).map_or("", |at| &rest[at..])
    }
}

/// RFC 3339 in UTC, always to the microsecond, so that times compare as text.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
pub struct Time(pub Timestamp);

impl Time {
    pub(super) const TEXT_LENGTH: usize = "2027-01-02T03:04:05.000006Z".len();

    pub(super) fn text(self) -> String {
        static PRINTER: DateTimePrinter = DateTimePrinter::new().precision(Some(6));
        PRINTER.timestamp_to_string(&self.0)
    }
}

impl Serialize for Time {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.serialize_str(&self.text())
    }
}

/// A microsecond and the number of a buffer. The record's time is that microsecond, or for a request
/// that was traced, a later one.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Id(u64);

impl Id {
    pub(super) fn new(microsecond: i64, buffer: u8) -> Self {
        Self((microsecond as u64) << 8 | u64::from(buffer))
    }

    pub fn time(self) -> Timestamp {
        Timestamp::from_microsecond((self.0 >> 8) as i64).unwrap_or(Timestamp::MAX)
    }
}

impl fmt::Display for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:015x}", self.0)
    }
}

impl FromStr for Id {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let number = u64::from_str_radix(text.trim(), 16);
        number.map(Self).map_err(|_| "a record's id looks like 647d5a1b2c3d401")
    }
}

impl Serialize for Id {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Id {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        <&str>::deserialize(from)?.parse().map_err(serde::de::Error::custom)
    }
}
