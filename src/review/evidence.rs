//! The requests that one site received, to answer its owner's complaint.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};
use std::time::Duration;

use anyhow::Result;
use jiff::Timestamp;
use serde::Serialize;

use super::groups::{Groups, Tally};
use crate::http::refusal::Reason;
use crate::journal::{Filter, Record, Time};
use crate::robots::RobotsTxt;
use crate::store::{History, Version};
use crate::target::Host;

/// Records are in the order that requests ended. This many are held back to put them in the
/// order that they were sent.
const REORDER_WINDOW: usize = 1 << 19;
const DIFF_TIME: Duration = Duration::from_secs(2);

#[derive(Debug, Default, Serialize)]
pub struct Evidence {
    pub host: String,
    /// The number of requests sent, which should match the site's own log.
    pub sent: u64,
    /// How many of those were the gate's own fetches, such as those of robots.txt.
    pub own_fetches: u64,
    pub visitors: Vec<Visitor>,
    /// Each hour in which anything was sent.
    pub hours: Vec<Hour>,
    /// Between any two requests, whoever sent them. A host's own /robots.txt needs no slot, and is left out.
    pub shortest_gap_ms: Option<f64>,
    pub gaps: Vec<Gaps>,
    /// The site's own 429s and 503s.
    pub pushback: Vec<Pushback>,
    pub robots_changes: Vec<RobotsChange>,
}

#[derive(Debug, Default, Serialize)]
pub struct Visitor {
    pub crawler: String,
    pub agent: String,
    pub client: String,
    pub bytes: u64,
    #[serde(flatten)]
    pub tally: Tally,
}

#[derive(Debug, Default, Serialize)]
pub struct Hour {
    pub start: Time,
    pub requests: u64,
    pub bytes: u64,
}

/// The requests of one robots.txt group under one Crawl-delay.
#[derive(Debug, Default, Serialize)]
pub struct Gaps {
    pub group: String,
    /// Requests that used an exception are measured separately.
    pub exception: String,
    pub asked_ms: Option<u64>,
    pub requests: u64,
    pub shortest_gap_ms: Option<f64>,
    pub shortest_at: Option<Time>,
    /// How many gaps were shorter than the site asked.
    pub too_short: u64,
    /// The group's row in `EvidenceBuilder::last_sent_by_group`.
    #[serde(skip)]
    group_row: usize,
}

#[derive(Debug, Default, Serialize)]
pub struct Pushback {
    pub status: u16,
    pub crawler: String,
    #[serde(flatten)]
    pub tally: Tally,
}

#[derive(Debug, Serialize)]
pub struct RobotsChange {
    pub origin: String,
    pub first_seen: Time,
    pub status: u16,
    pub sha256: String,
    /// Unified, against the version before. The first is against an empty file.
    pub diff: String,
}

#[derive(Default)]
pub(super) struct EvidenceBuilder {
    evidence: Evidence,
    visitors: Groups<Visitor>,
    hours: BTreeMap<i64, Hour>,
    pushback: Groups<Pushback>,
    gaps: Groups<Gaps>,
    /// When each group last sent, whatever its delay was then.
    last_sent_by_group: Groups<Option<i64>>,
    last_sent: Option<i64>,
    /// Microseconds, and the row in `gaps`.
    unsorted: BinaryHeap<Reverse<(i64, usize)>>,
}

fn time(microsecond: i64) -> Time {
    Time(Timestamp::from_microsecond(microsecond).unwrap_or_default())
}

impl EvidenceBuilder {
    pub fn new(host: &Host) -> Self {
        let evidence = Evidence { host: host.to_string(), ..Evidence::default() };
        Self { evidence, ..Self::default() }
    }

    pub fn add(&mut self, record: &Record) {
        let Some(sent_at) = record.sent_at else { return };
        let bytes = record.site_bytes();
        let attempts = u64::from(record.attempts.unwrap_or(1));
        self.evidence.sent += attempts;
        self.evidence.own_fetches += if record.is_own_fetch() { attempts } else { 0 };
        let new = |[crawler, agent, client]: [_; 3]| Visitor {
            crawler,
            agent,
            client,
            ..Visitor::default()
        };
        let visitor = self.visitors.row([&record.crawler, &record.agent, &record.client], new);
        visitor.bytes = visitor.bytes.saturating_add(bytes);
        visitor.tally.add(sent_at);
        visitor.tally.count += attempts.saturating_sub(1);

        let start = sent_at.0.as_second().div_euclid(3600) * 3_600_000_000;
        let hour =
            self.hours.entry(start).or_insert(Hour { start: time(start), ..Hour::default() });
        hour.requests += attempts;
        hour.bytes = hour.bytes.saturating_add(bytes);

        if let Some(status @ (429 | 503)) =
            record.status.filter(|_| record.reason != Some(Reason::Overloaded))
        {
            let new =
                |[_, crawler]: [String; 2]| Pushback { status, crawler, tally: Tally::default() };
            self.pushback.row([&status.to_string(), &record.crawler], new).tally.add_sample(record);
        }

        if record.is_own_fetch() && record.delay_ms.is_none() {
            return;
        }
        let group_row =
            self.last_sent_by_group.position([&record.group, &record.exception], |_| None);
        let asked_ms = record.crawl_delay_ms;
        let delay = asked_ms.map(|it| it.to_string()).unwrap_or_default();
        let new = |[group, exception, _]: [_; 3]| Gaps {
            group,
            exception,
            asked_ms,
            group_row,
            ..Gaps::default()
        };
        let row = self.gaps.position([&record.group, &record.exception, &delay], new);
        self.unsorted.push(Reverse((sent_at.0.as_microsecond(), row)));
        if self.unsorted.len() > REORDER_WINDOW {
            self.measure_oldest();
        }
    }

    fn measure_oldest(&mut self) {
        let Some(Reverse((sent_at, row))) = self.unsorted.pop() else { return };
        let gap_since = |last: &mut Option<i64>| {
            let gap = last.map(|last| sent_at - last).filter(|&gap| gap >= 0);
            *last = (*last).max(Some(sent_at));
            gap.map(|micros| micros as f64 / 1000.0)
        };
        let is_shortest = |gap: f64, known: Option<f64>| known.is_none_or(|known| gap < known);
        let gap = gap_since(&mut self.last_sent);
        if let Some(gap) = gap
            && is_shortest(gap, self.evidence.shortest_gap_ms)
        {
            self.evidence.shortest_gap_ms = Some(gap);
        }
        let row = &mut self.gaps.rows[row];
        row.requests += 1;
        if let Some(gap) = gap_since(&mut self.last_sent_by_group.rows[row.group_row]) {
            row.too_short += u64::from(row.asked_ms.is_some_and(|asked| gap < asked as f64));
            if is_shortest(gap, row.shortest_gap_ms) {
                row.shortest_gap_ms = Some(gap);
                row.shortest_at = Some(time(sent_at));
            }
        }
    }

    pub fn finish(mut self, filter: &Filter, history: &History) -> Result<Evidence> {
        while !self.unsorted.is_empty() {
            self.measure_oldest();
        }
        Ok(Evidence {
            visitors: self.visitors.largest_first(|it| it.tally.count),
            hours: self.hours.into_values().collect(),
            gaps: self.gaps.largest_first(|it| it.requests),
            pushback: self.pushback.largest_first(|it| it.tally.count),
            robots_changes: robots_changes(&self.evidence.host, filter, history)?,
            ..self.evidence
        })
    }
}

/// For each origin, the version in force when the period began, and every later one.
fn robots_changes(host: &str, filter: &Filter, history: &History) -> Result<Vec<RobotsChange>> {
    let mut changes = Vec::new();
    for versions in history.robots_versions(host)?.chunk_by(|a, b| a.origin == b.origin) {
        let before =
            versions.partition_point(|it| Some(it.first_seen) <= filter.since).saturating_sub(1);
        let mut old = String::new();
        let is_in_period = |it: &&Version| filter.until.is_none_or(|until| it.first_seen <= until);
        for version in versions[before..].iter().filter(is_in_period) {
            let file = RobotsTxt::parse(history.robots_file(&version.sha256)?.unwrap_or_default());
            let new: String = file.lines().map(|line| line + "\n").collect();
            let diff = similar::TextDiff::configure().timeout(DIFF_TIME).diff_lines(&old, &new);
            changes.push(RobotsChange {
                origin: version.origin.clone(),
                first_seen: Time(version.first_seen),
                status: version.status,
                sha256: version.sha256.clone(),
                diff: diff.unified_diff().to_string(),
            });
            old = new;
        }
    }
    Ok(changes)
}
