//! `[[site]]` entries, and finding the one for a host.

use std::num::NonZeroU32;
use std::path::PathBuf;

use foldhash::HashMap;
use jiff::Timestamp;
use jiff::tz::TimeZone;
use serde::{Deserialize, Serialize};

use super::Hours;
use super::values::{ConfigDuration, Day, HostPattern, PathPattern};

#[derive(Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields, expecting = "a [[site]] entry")]
pub struct Site {
    pub hosts: Vec<HostPattern>,
    pub delay: Option<ConfigDuration>,
    pub max_in_flight: Option<NonZeroU32>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub shared_pace: bool,
    pub hours: Option<Hours>,
    pub daily_limit: Option<NonZeroU32>,
    pub deny: Option<String>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub pass_through: bool,
    pub upstream: Option<String>,
    pub trust: Option<PathBuf>,
    pub review: Option<Review>,
    pub permission: Option<Permission>,
    /// With `shared_pace`, the key that its hosts are paced under. It has a space, unlike any host.
    #[serde(skip)]
    pub(super) shared_key: Option<String>,
}

#[derive(Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields, expecting = "{ by = \"who\", on = \"2027-01-02\", note = \"why\" }")]
pub struct Review {
    pub by: String,
    pub on: Day,
    pub note: Option<String>,
}

#[derive(Debug, Deserialize, Serialize)]
#[serde(
    deny_unknown_fields,
    expecting = "{ paths = [\"/feed/\"], by = \"who\", reason = \"why\", until = \"2027-06-30\" }"
)]
pub struct Permission {
    pub paths: Vec<PathPattern>,
    pub delay: Option<ConfigDuration>,
    pub by: String,
    pub reason: String,
    pub until: Day,
}

impl Site {
    /// The name under which its hosts are paced together, if they are.
    pub fn shared_key(&self) -> Option<&str> {
        self.shared_key.as_deref()
    }

    /// The zone in which this site's days begin and end.
    fn zone(&self) -> &TimeZone {
        static UTC: TimeZone = TimeZone::UTC;
        self.hours.as_ref().map_or(&UTC, |hours| &hours.zone)
    }

    pub fn end_of_day(&self, now: Timestamp) -> Timestamp {
        let tomorrow = self.zone().to_datetime(now).date().tomorrow();
        tomorrow.and_then(|day| self.zone().to_timestamp(day.into())).unwrap_or(Timestamp::MAX)
    }

    /// The permission, through the whole of its last day.
    pub fn permission_at(&self, now: Timestamp) -> Option<&Permission> {
        self.permission.as_ref().filter(|it| self.zone().to_datetime(now).date() <= it.until.0)
    }
}

/// Finds an entry with one look-up per label of the host, however many entries there are.
#[derive(Debug, Default)]
pub struct SiteIndex {
    exact: HashMap<String, usize>,
    /// Keyed by what follows the `*`: `.example.com`, or nothing for `*` alone.
    by_suffix: HashMap<String, usize>,
}

impl SiteIndex {
    /// Returns the entry that already had this pattern, if one did.
    pub(super) fn insert(&mut self, pattern: &HostPattern, entry: usize) -> Option<usize> {
        match pattern.0.strip_prefix('*') {
            Some(suffix) => self.by_suffix.insert(suffix.into(), entry),
            None => self.exact.insert(pattern.0.clone(), entry),
        }
    }

    pub(super) fn find(&self, host: &str) -> Option<usize> {
        let exact = self.exact.get(host);
        if exact.is_some() || self.by_suffix.is_empty() {
            return exact.copied();
        }
        let suffixes = host.match_indices('.').map(|(at, _)| &host[at..]);
        suffixes.chain([""]).find_map(|suffix| self.by_suffix.get(suffix)).copied()
    }
}
