//! The journal summed up, in one pass.

use std::hash::BuildHasher;

use foldhash::HashMap;
use serde::Serialize;

use super::evidence::{Evidence, EvidenceBuilder};
use super::groups::{Groups, Tally};
use crate::http::refusal::Reason;
use crate::journal::{Decision, Filter, Reader, Record, Time};
use crate::store::History;

/// Past this many, a refused page that is fetched later still counts as lost.
const MAX_PAGES_WATCHED: usize = 900_000;

#[derive(Debug, Default, Serialize)]
pub struct Report {
    /// The first and last record.
    pub first: Option<Time>,
    pub last: Option<Time>,
    pub totals: Volume,
    pub refusals: Vec<Refused>,
    /// The sites' own refusals, which paused them.
    pub blocks: Vec<Blocked>,
    pub lost: Vec<Lost>,
    /// Permissions, and every other exception that was used.
    pub exceptions: Vec<Excepted>,
    pub hosts: Vec<Named>,
    pub crawlers: Vec<Named>,
    /// For a report on one host.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub evidence: Option<Evidence>,
}

#[derive(Debug, Default, Serialize)]
pub struct Volume {
    pub requests: u64,
    pub allowed: u64,
    pub denied: u64,
    pub would_deny: u64,
    pub errors: u64,
    /// Those that reached the site.
    pub sent: u64,
    /// What the site sent.
    pub bytes: u64,
    /// What the cache saved the site.
    pub spared_requests: u64,
    pub spared_bytes: u64,
}

#[derive(Debug, Default, Serialize)]
pub struct Named {
    pub name: String,
    #[serde(flatten)]
    pub volume: Volume,
}

#[derive(Debug, Default, Serialize)]
pub struct Refused {
    pub host: String,
    pub crawler: String,
    pub decision: String,
    pub reason: String,
    pub rule: String,
    /// The rule's line in the latest record.
    pub line: Option<u32>,
    #[serde(flatten)]
    pub tally: Tally,
}

#[derive(Debug, Default, Serialize)]
pub struct Blocked {
    pub host: String,
    pub crawler: String,
    pub blocked: String,
    #[serde(flatten)]
    pub tally: Tally,
}

/// Pages that were allowed, but that a crawler did not get.
#[derive(Debug, Default, Serialize)]
pub struct Lost {
    pub host: String,
    pub crawler: String,
    pub reason: String,
    /// Distinct URLs that this crawler did not fetch later either.
    pub pages: u64,
    #[serde(flatten)]
    pub tally: Tally,
}

#[derive(Debug, Default, Serialize)]
pub struct Excepted {
    pub host: String,
    pub crawler: String,
    pub exception: String,
    pub detail: String,
    #[serde(flatten)]
    pub tally: Tally,
}

impl Volume {
    fn add(&mut self, record: &Record) {
        self.requests += 1;
        *match record.decision {
            Decision::Allow => &mut self.allowed,
            Decision::Deny => &mut self.denied,
            Decision::WouldDeny => &mut self.would_deny,
            Decision::Error => &mut self.errors,
        } += 1;
        self.sent += u64::from(record.sent_at.is_some());
        self.bytes = self.bytes.saturating_add(record.site_bytes());
        self.spared_requests += u64::from(record.cache == "hit");
        let spared = record.bytes.filter(|_| record.is_from_cache()).unwrap_or_default();
        self.spared_bytes = self.spared_bytes.saturating_add(spared);
    }
}

#[derive(Default)]
pub(super) struct ReportBuilder {
    period: Tally,
    totals: Volume,
    refusals: Groups<Refused>,
    blocks: Groups<Blocked>,
    lost: Groups<Lost>,
    /// The hash of each crawler and URL that is still lost, and the row that counts it.
    lost_pages: HashMap<u64, u32>,
    exceptions: Groups<Excepted>,
    hosts: Groups<Named>,
    crawlers: Groups<Named>,
}

impl Report {
    pub fn of(reader: &mut Reader, filter: &Filter, history: &History) -> anyhow::Result<Self> {
        let mut builder = ReportBuilder::default();
        let mut evidence = filter.host.as_ref().map(EvidenceBuilder::new);
        reader.read(|record, _| {
            builder.add(record);
            evidence.iter_mut().for_each(|evidence| evidence.add(record));
            Ok(())
        })?;
        let evidence = evidence.map(|it| it.finish(filter, history)).transpose()?;
        Ok(Self { evidence, ..builder.finish() })
    }
}

impl ReportBuilder {
    pub fn add(&mut self, record: &Record) {
        let host = record.host();
        let crawler = &*record.crawler;
        self.period.add(record.time);
        if !record.blocked.is_empty() {
            let new = |[host, crawler, blocked]: [_; 3]| Blocked {
                host,
                crawler,
                blocked,
                tally: Tally::default(),
            };
            self.blocks.row([host, crawler, &record.blocked], new).tally.add_sample(record);
        }
        if record.is_own_fetch() {
            return;
        }
        if !record.exception.is_empty() && record.decision != Decision::Deny {
            let detail = if record.reason.is_none() { &*record.detail } else { "" };
            let key = [host, crawler, &record.exception, detail];
            let row = self.exceptions.row(key, |[host, crawler, exception, detail]| Excepted {
                host,
                crawler,
                exception,
                detail,
                tally: Tally::default(),
            });
            row.tally.add_sample(record);
        }
        if !record.is_request() {
            return;
        }
        self.totals.add(record);
        let named = |[name]: [String; 1]| Named { name, volume: Volume::default() };
        self.hosts.row([host], named).volume.add(record);
        self.crawlers.row([crawler], named).volume.add(record);
        if let Some(reason) = record.reason.filter(|_| record.decision != Decision::Allow) {
            let has_rule = matches!(reason, Reason::RobotsDisallow | Reason::UsageReserved);
            let rule = if has_rule { &*record.rule } else { "" };
            let key = [host, crawler, record.decision.name(), reason.name(), rule];
            let row = self.refusals.row(key, |[host, crawler, decision, reason, rule]| Refused {
                host,
                crawler,
                decision,
                reason,
                rule,
                ..Refused::default()
            });
            row.tally.add_sample(record);
            row.line = record.line.filter(|_| row.rule == rule && !rule.is_empty());
        }
        self.watch_for_loss(record, host);
    }

    fn watch_for_loss(&mut self, record: &Record, host: &str) {
        use Reason::*;
        let was_served = matches!(record.decision, Decision::Allow | Decision::WouldDeny);
        let losses = [WaitExceeded, OutsideHours, DailyLimit, RobotsUnreachable, Abandoned];
        let loss = record.reason.filter(|it| !was_served && losses.contains(it));
        if loss.is_none() && (!was_served || self.lost_pages.is_empty()) {
            return;
        }
        let page =
            foldhash::quality::FixedState::default().hash_one((&*record.crawler, &*record.url));
        if let Some(at) = self.lost_pages.remove(&page) {
            self.lost.rows[at as usize].pages -= 1;
        }
        if let Some(reason) = loss {
            let new =
                |[host, crawler, reason]: [_; 3]| Lost { host, crawler, reason, ..Lost::default() };
            let at = self.lost.position([host, &record.crawler, reason.name()], new);
            self.lost.rows[at].pages += 1;
            self.lost.rows[at].tally.add(record.time);
            if self.lost_pages.len() < MAX_PAGES_WATCHED {
                self.lost_pages.insert(page, at as u32);
            }
        }
    }

    pub fn finish(self) -> Report {
        let has_records = self.period.count > 0;
        Report {
            first: has_records.then_some(self.period.first),
            last: has_records.then_some(self.period.last),
            totals: self.totals,
            refusals: self.refusals.largest_first(|it| it.tally.count),
            blocks: self.blocks.largest_first(|it| it.tally.count),
            lost: self.lost.largest_first(|it| it.pages),
            exceptions: self.exceptions.largest_first(|it| it.tally.count),
            hosts: self.hosts.largest_first(|it| it.volume.requests),
            crawlers: self.crawlers.largest_first(|it| it.volume.requests),
            evidence: None,
        }
    }
}
