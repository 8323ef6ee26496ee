//! Which records a reader wants.

use jiff::civil::{DateTime, Time};
use jiff::{Timestamp, ZonedDateTime};
use memchr::memmem::Finder;

use super::files::{Segment, Stream};
use super::{Decision, Id, Record};
use crate::config::ConfigDuration;
use crate::http::refusal::Reason;
use crate::target::{SearchText, is_under, site_name};

#[derive(Debug, Clone, Default)]
pub struct Filter {
    /// Refusals, and what report mode would have refused.
    pub denied: bool,
    /// In its canonical spelling.
    pub host: Option<String>,
    /// Whether `host` stands for its twin and the names under it too.
    pub is_domain: bool,
    pub host_search: Option<SearchText>,
    pub url_search: Option<SearchText>,
    pub crawler: Option<String>,
    /// The only crawler whose records the reader may see. Unlike `crawler`, its case counts.
    pub owner: Option<String>,
    pub run: Option<String>,
    pub reason: Option<Reason>,
    pub since: Option<Timestamp>,
    pub until: Option<Timestamp>,
    pub id: Option<Id>,
    /// Whether the gate's own fetches are read too.
    pub own_fetches: bool,
    /// Whether only records that were not plainly allowed are read.
    pub only_refused_files: bool,
}

impl Filter {
    pub(super) fn only_refusals(&self) -> bool {
        self.only_refused_files
            || self.denied
            || self.reason.is_some_and(|it| it != Reason::Abandoned)
    }

    /// A quick test that spares most lines from being parsed.
    pub(super) fn may_match(&self) -> impl Fn(&[u8]) -> bool + use<> {
        let id = self.id.map(|id| id.to_string());
        let reason = self.reason.map(Reason::name);
        let needles =
            [self.run.as_deref(), id.as_deref(), self.host.as_deref().map(site_name), reason];
        let finders: Vec<_> =
            needles.iter().flatten().map(|it| Finder::new(it).into_owned()).collect();
        move |line| finders.iter().all(|it| it.find(line).is_some())
    }

    pub(super) fn matches_host(&self, host: &str) -> bool {
        self.host.as_ref().is_none_or(|it| it == host || self.is_domain && is_under(host, it))
    }

    pub fn matches(&self, record: &Record) -> bool {
        (!self.denied || matches!(record.decision, Decision::Deny | Decision::WouldDeny))
            && (self.host.is_none() || self.matches_host(record.host()))
            && self.crawler.as_ref().is_none_or(|it| it.eq_ignore_ascii_case(&record.crawler))
            && self.owner.as_ref().is_none_or(|it| *it == record.crawler)
            && self.run.as_ref().is_none_or(|it| *it == record.run)
            && self.reason.is_none_or(|reason| record.reason == Some(reason))
            && self.since.is_none_or(|since| record.time.0 >= since)
            && self.until.is_none_or(|until| record.time.0 <= until)
            && self.id.is_none_or(|id| record.id == id)
            && self.host_search.as_ref().is_none_or(|it| it.is_in_authority_of(&record.url))
            && self.url_search.as_ref().is_none_or(|it| it.is_in(&record.url))
    }

    pub(super) fn wants(&self, segment: &Segment) -> bool {
        (segment.stream != Stream::Allowed || !self.only_refusals())
            && segment.last.is_none_or(|last| Some(last) >= self.since)
            && self.until.is_none_or(|until| segment.first <= until)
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
