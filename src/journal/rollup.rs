//! Requests that differ only in their URL and time, added up. Every count in a report is made from these.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};

use super::{Decision, OWN_CLIENT, Record};

pub(super) const HOUR_MICROS: i64 = 3_600_000_000;

#[derive(Default, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct Key<'a> {
    #[serde(borrow)]
    pub host: Cow<'a, str>,
    #[serde(borrow)]
    pub crawler: Cow<'a, str>,
    #[serde(borrow)]
    pub agent: Cow<'a, str>,
    #[serde(borrow)]
    pub client: Cow<'a, str>,
    #[serde(borrow)]
    pub group: Cow<'a, str>,
    #[serde(borrow)]
    pub exception: Cow<'a, str>,
    pub decision: Decision,
    pub site_status: Option<u16>,
    pub crawl_delay_ms: Option<u64>,
    /// False for the gate's fetch of a host's own /robots.txt.
    pub had_slot: bool,
    /// When they ended and when they were sent, in hours since the epoch.
    pub hour: i64,
    pub sent_hour: i64,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Sums {
    pub requests: u64,
    pub sent: u64,
    /// How many more times some were sent.
    pub repeats: u64,
    pub site_bytes: u64,
    pub cache_hits: u64,
    pub spared_bytes: u64,
    pub waited_ms: u64,
    pub longest_wait_ms: u64,
    /// Microseconds into `sent_hour`.
    sent_at: Vec<u32>,
}

#[derive(Serialize, Deserialize)]
pub struct Rollup<'a> {
    #[serde(borrow)]
    pub key: Key<'a>,
    pub sums: Sums,
}

impl<'a> Rollup<'a> {
    /// `None` for an operator's action.
    pub fn of(record: &'a Record) -> Option<Self> {
        let sent_at = record.sent_at.map(|it| it.0.as_microsecond());
        let waited_ms = record.waited_ms.unwrap_or_default();
        let key = Key {
            host: record.host().into(),
            crawler: Cow::from(&*record.crawler),
            agent: Cow::from(&*record.agent),
            client: Cow::from(&*record.client),
            group: Cow::from(&*record.group),
            exception: Cow::from(&*record.exception),
            decision: record.decision,
            site_status: record.site_status(),
            crawl_delay_ms: record.crawl_delay_ms,
            had_slot: !record.is_own_fetch() || record.delay_ms.is_some(),
            hour: record.time.0.as_microsecond().div_euclid(HOUR_MICROS),
            sent_hour: sent_at.unwrap_or_default().div_euclid(HOUR_MICROS),
        };
        let sums = Sums {
            requests: 1,
            sent: sent_at.is_some().into(),
            repeats: sent_at.and(record.attempts).map_or(0, |it| it.saturating_sub(1).into()),
            site_bytes: record.site_bytes(),
            cache_hits: (record.cache == "hit").into(),
            spared_bytes: record.bytes.filter(|_| record.is_from_cache()).unwrap_or_default(),
            waited_ms,
            longest_wait_ms: waited_ms,
            sent_at: sent_at.iter().map(|it| it.rem_euclid(HOUR_MICROS) as u32).collect(),
        };
        record.is_request().then_some(Self { key, sums })
    }

    pub fn is_own_fetch(&self) -> bool {
        self.key.client == OWN_CLIENT
    }

    /// The lines that they left in the site's log.
    pub fn arrivals(&self) -> u64 {
        self.sums.sent + self.sums.repeats
    }

    /// In microseconds since the epoch. Of a request that was repeated, only the last is known.
    pub fn times_sent(&self) -> impl Iterator<Item = i64> {
        self.sums.sent_at.iter().map(|&it| self.key.sent_hour * HOUR_MICROS + i64::from(it))
    }
}

impl Sums {
    /// Adds all but the times.
    pub fn add(&mut self, other: &Self) {
        self.requests += other.requests;
        self.sent += other.sent;
        self.repeats += other.repeats;
        self.site_bytes = self.site_bytes.saturating_add(other.site_bytes);
        self.cache_hits += other.cache_hits;
        self.spared_bytes = self.spared_bytes.saturating_add(other.spared_bytes);
        self.waited_ms = self.waited_ms.saturating_add(other.waited_ms);
        self.longest_wait_ms = self.longest_wait_ms.max(other.longest_wait_ms);
    }

    pub(super) fn add_times(&mut self, other: &Self) {
        self.sent_at.extend(&other.sent_at);
    }
}
