//! Which records a reader wants.

use jiff::civil::{DateTime, Time};
use jiff::{Timestamp, ZonedDateTime};
use memchr::memmem;

use super::{Decision, Id, Record};
use crate::config::ConfigDuration;
use crate::http::refusal::Reason;
use crate::target::{Host, site_name};

#[derive(Debug, Clone, Default)]
pub struct Filter {
    /// Refusals, and what report mode would have refused.
    pub denied: bool,
    pub host: Option<Host>,
    /// Whether `host` stands for its twin too.
    pub with_twin: bool,
    pub crawler: Option<String>,
    pub reason: Option<Reason>,
    pub since: Option<Timestamp>,
    pub until: Option<Timestamp>,
    pub id: Option<Id>,
    /// Whether the gate's own fetches are read too.
    pub own_fetches: bool,
}

impl Filter {
    pub(super) fn only_refusals(&self) -> bool {
        self.denied || self.reason.is_some_and(|reason| reason != Reason::Abandoned)
    }

    /// A quick test that spares most lines from being parsed.
    pub(super) fn may_match(&self, line: &[u8]) -> bool {
        self.host
            .as_ref()
            .is_none_or(|it| memmem::find(line, site_name(it.as_str()).as_bytes()).is_some())
    }

    fn is_host(&self, wanted: &str, found: &str) -> bool {
        wanted == found || self.with_twin && site_name(wanted) == site_name(found)
    }

    pub fn matches(&self, record: &Record) -> bool {
        (!self.denied || matches!(record.decision, Decision::Deny | Decision::WouldDeny))
            && self.host.as_ref().is_none_or(|host| self.is_host(host.as_str(), record.host()))
            && self.crawler.as_ref().is_none_or(|it| it.eq_ignore_ascii_case(&record.crawler))
            && self.reason.is_none_or(|reason| record.reason == Some(reason))
            && self.since.is_none_or(|since| record.time.0 >= since)
            && self.until.is_none_or(|until| record.time.0 <= until)
            && self.id.is_none_or(|id| record.id == id)
    }
}

/// A time as people type it. One with no offset is in the zone of `now`.
pub fn parse_time(text: &str, now: &ZonedDateTime) -> Result<Timestamp, String> {
    let text = text.trim();
    let local = |time: DateTime| now.time_zone().to_timestamp(time).ok();
    let found = match text.to_lowercase().as_str() {
        "now" => Some(now.timestamp()),
        "today" => local(now.date().into()),
        "yesterday" => now.date().yesterday().ok().and_then(|day| local(day.into())),
        lower => {
            let time_of_day = text.parse::<Time>().ok().filter(|_| text.contains(':'));
            let ago = lower.trim_end_matches("ago").parse::<ConfigDuration>().ok();
            (text.parse().ok())
                .or_else(|| local(text.parse().ok()?))
                .or_else(|| local(now.date().to_datetime(time_of_day?)))
                .or_else(|| now.timestamp().checked_sub(ago?.0).ok())
        }
    };
    found.ok_or_else(|| {
        format!("`{text}` is not a time: write it like 2h, yesterday, 14:30, 2027-01-02 or 2027-01-02T14:30:00Z")
    })
}
