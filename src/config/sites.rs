//! `[[site]]` entries, and finding the one for a host.

use std::num::NonZeroU32;
use std::path::PathBuf;

use jiff::Timestamp;
use jiff::tz::TimeZone;
use serde::{Deserialize, Serialize};

use super::hours::end_of_day;
use super::values::{Bandwidth, ConfigDuration, Day, HostPattern, PathPattern};
use super::{Hours, Settings};
use crate::target::site_name;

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
    pub bandwidth: Option<Bandwidth>,
    pub deny: Option<String>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub pass_through: bool,
    pub upstream: Option<String>,
    pub signature: Option<crate::signing::Form>,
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
    /// The zone in which this site's days begin and end.
    fn zone(&self) -> &TimeZone {
        static UTC: TimeZone = TimeZone::UTC;
        self.hours.as_ref().map_or(&UTC, |hours| &hours.zone)
    }

    pub fn end_of_day(&self, now: Timestamp) -> Timestamp {
        end_of_day(self.zone(), now)
    }

    /// The permission, through the whole of its last day.
    pub fn permission_at(&self, now: Timestamp) -> Option<&Permission> {
        self.permission.as_ref().filter(|it| self.zone().to_datetime(now).date() <= it.until.0)
    }
}

impl Settings {
    /// The entry that decides for a host: the one that fits it, or its twin, most closely.
    pub fn site(&self, host: &str) -> Option<&Site> {
        self.site_index.covering(host).map(|at| self.sites[at].get_ref())
    }

    /// The entry for the host's own name, for what a twin does not share.
    pub fn site_as_written(&self, host: &str) -> Option<&Site> {
        self.site_index.matching(host).map(|at| self.sites[at].get_ref())
    }

    /// The entry whose pace the host shares. Twins always get the same one.
    pub fn shared_site(&self, host: &str) -> Option<&Site> {
        self.has_shared_pace.then(|| self.of_either_twin(host, |site| site.shared_pace))?
    }

    /// The entry whose daily limit the host counts towards: its own, or else its twin's.
    pub fn limited_site(&self, host: &str) -> Option<&Site> {
        let has_limit = |site: &&Site| site.daily_limit.is_some();
        let own = || self.site(host).filter(has_limit);
        self.has_daily_limit.then(|| own().or_else(|| self.of_either_twin(host, has_limit)))?
    }

    fn of_either_twin(&self, host: &str, is_wanted: fn(&&Site) -> bool) -> Option<&Site> {
        let name = site_name(host);
        self.site(name)
            .filter(is_wanted)
            .or_else(|| self.site(&format!("www.{name}")).filter(is_wanted))
    }

    /// The name under which a host is paced: that of its site, unless it shares a pace.
    pub fn pace_key<'a>(&'a self, host: &'a str) -> &'a str {
        self.shared_site(host).and_then(|it| it.shared_key.as_deref()).unwrap_or(site_name(host))
    }
}
