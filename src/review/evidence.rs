//! The requests that one domain received, to answer its owner's complaint.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::Result;
use jiff::Timestamp;
use serde::Serialize;

use super::gaps::{Gaps, GapsBuilder, Spacing};
use super::groups::{Groups, Tally};
use crate::journal::{Filter, Record, Rollup, Time};
use crate::robots::RobotsTxt;
use crate::store::{History, Version};

/// Under a platform's domain, the history of robots.txt is given for this many names.
const MAX_HOSTS_WITH_HISTORY: usize = 100;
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
    pub spacing: Vec<Spacing>,
    pub gaps: Vec<Gaps>,
    /// The site's own 429s and 503s.
    pub pushback: Vec<Pushback>,
    pub robots_changes: Vec<RobotsChange>,
    /// The period that was asked for.
    #[serde(skip)]
    pub since: Option<Timestamp>,
    #[serde(skip)]
    pub until: Timestamp,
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
    gaps: GapsBuilder,
    hosts: BTreeSet<String>,
}

pub(super) fn time(microsecond: i64) -> Time {
    Time(Timestamp::from_microsecond(microsecond).unwrap_or_default())
}

impl EvidenceBuilder {
    pub fn new(host: &str) -> Self {
        Self { evidence: Evidence { host: host.into(), ..Evidence::default() }, ..Self::default() }
    }

    pub fn add(&mut self, rollup: &Rollup) {
        let Rollup { key, sums } = rollup;
        if self.hosts.len() < MAX_HOSTS_WITH_HISTORY && !self.hosts.contains(&*key.host) {
            self.hosts.insert(key.host.to_string());
        }
        let (Some(first), Some(last)) = (rollup.times_sent().min(), rollup.times_sent().max())
        else {
            return;
        };
        self.evidence.sent += rollup.arrivals();
        self.evidence.own_fetches += if rollup.is_own_fetch() { rollup.arrivals() } else { 0 };
        let new = |[crawler, agent, client]: [_; 3]| Visitor {
            crawler,
            agent,
            client,
            ..Visitor::default()
        };
        let visitor = self.visitors.row([&key.crawler, &key.agent, &key.client], new);
        visitor.bytes = visitor.bytes.saturating_add(sums.site_bytes);
        visitor.tally.add_all(rollup.arrivals(), time(first), time(last));

        let start = Time(Timestamp::from_second(key.sent_hour * 3600).unwrap_or_default());
        let hour = self.hours.entry(key.sent_hour).or_insert(Hour { start, ..Hour::default() });
        hour.requests += rollup.arrivals();
        hour.bytes = hour.bytes.saturating_add(sums.site_bytes);
        self.gaps.add(rollup);
    }

    pub fn add_pushback(&mut self, record: &Record) {
        if let Some(status @ (429 | 503)) = record.site_status() {
            let new =
                |[_, crawler]: [String; 2]| Pushback { status, crawler, tally: Tally::default() };
            self.pushback.row([&status.to_string(), &record.crawler], new).tally.add_sample(record);
        }
    }

    pub fn finish(mut self, filter: &Filter, history: &History) -> Result<Evidence> {
        // A teammate may not learn which hosts others have visited.
        if filter.owner.is_none() && filter.run.is_none() {
            self.hosts.insert(self.evidence.host.clone());
        }
        let changes = self.hosts.iter().map(|host| robots_changes(host, filter, history));
        let ([all, with_slots], gaps) = self.gaps.finish();
        Ok(Evidence {
            visitors: self.visitors.largest_first(|it| it.tally.count),
            hours: self.hours.into_values().collect(),
            shortest_gap_ms: with_slots.shortest_gap_ms,
            spacing: [all, with_slots].into_iter().filter(|it| it.requests > 0).collect(),
            gaps,
            pushback: self.pushback.largest_first(|it| it.tally.count),
            robots_changes: changes.collect::<Result<Vec<_>>>()?.into_iter().flatten().collect(),
            since: filter.since,
            until: filter.until.unwrap_or(Timestamp::MAX).min(Timestamp::now()),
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
