//! The journal summed up, in one pass.

use std::io;

use anyhow::Result;
use jiff::Timestamp;
use serde::Serialize;

use super::evidence::{Evidence, EvidenceBuilder};
use super::groups::{Groups, Tally};
use super::lost::{Losses, cause_of_loss};
use super::refetches::{Refetched, Refetches};
use super::traffic::{Traffic, TrafficBuilder};
use super::traps::{Trap, Traps};
use crate::http::refusal::Reason;
use crate::journal::{Decision, Filter, Reader, Record, Rollup, Time, read_rollups};
use crate::store::{History, StateDir};

#[derive(Debug, Default, Serialize)]
pub struct Report {
    /// The first and last record.
    pub first: Option<Time>,
    pub last: Option<Time>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub run: Option<String>,
    /// Set if the report leaves all others out.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub crawler: Option<String>,
    #[serde(flatten)]
    pub traffic: Traffic,
    pub refusals: Vec<Refused>,
    /// The sites' own refusals, which paused them.
    pub blocks: Vec<Blocked>,
    pub lost: Vec<Lost>,
    pub endless: Vec<Trap>,
    pub refetched: Vec<Refetched>,
    /// Permissions, and every other exception that was used.
    pub exceptions: Vec<Excepted>,
    /// For a report on one domain.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub evidence: Option<Evidence>,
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

#[derive(Debug, Default, Serialize)]
pub struct Lost {
    pub host: String,
    pub crawler: String,
    pub reason: String,
    /// The lost pages whose last failure this was. The tally is of all such failures.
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

pub(super) struct ReportBuilder {
    period: Tally,
    traffic: TrafficBuilder,
    evidence: Option<EvidenceBuilder>,
    refusals: Groups<Refused>,
    blocks: Groups<Blocked>,
    losses: Losses,
    traps: Traps,
    refetches: Refetches,
    exceptions: Groups<Excepted>,
}

impl Report {
    pub fn of(reader: &mut Reader, filter: &Filter, history: &History) -> Result<Self> {
        let mut builder = ReportBuilder::new(filter);
        reader.read(|record, line| builder.add(record, line))?;
        builder.finish(filter, history)
    }

    /// Only a domain's traffic and evidence, which the journal's index makes quick.
    pub fn of_domain(state: &StateDir, domain: &str, since: Option<Timestamp>) -> Result<Self> {
        let filter = Filter { host: Some(domain.into()), since, ..Filter::default() };
        let mut builder = ReportBuilder::new(&filter);
        read_rollups(&state.journal(), Some(domain), since, |it| builder.add_rollup(it))?;
        builder.finish(&filter, &History::open(std::slice::from_ref(state))?)
    }

    pub fn pages_lost(&self) -> u64 {
        self.lost.iter().map(|it| it.pages).sum()
    }
}

impl ReportBuilder {
    pub fn new(filter: &Filter) -> Self {
        Self {
            period: Tally::default(),
            traffic: TrafficBuilder::default(),
            evidence: filter.host.as_deref().map(EvidenceBuilder::new),
            refusals: Groups::default(),
            blocks: Groups::default(),
            losses: Losses::new(filter.run.is_some()),
            traps: Traps::default(),
            refetches: Refetches::default(),
            exceptions: Groups::default(),
        }
    }

    fn add_rollup(&mut self, rollup: &Rollup) {
        self.traffic.add(rollup);
        self.evidence.iter_mut().for_each(|it| it.add(rollup));
    }

    pub fn add(&mut self, record: &Record, line: &[u8]) -> io::Result<()> {
        let (host, crawler) = (record.host(), &*record.crawler);
        self.period.add(record.time);
        Rollup::of(record).iter().for_each(|it| self.add_rollup(it));
        self.evidence.iter_mut().for_each(|it| it.add_pushback(record));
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
            return Ok(());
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
        self.traps.add(record, host);
        self.refetches.add(record);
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
        self.losses.add(record, line)
    }

    pub fn finish(self, filter: &Filter, history: &History) -> Result<Report> {
        let mut lost = Groups::default();
        self.losses.finish(|record, _, is_lost| {
            let new =
                |[host, crawler, reason]: [_; 3]| Lost { host, crawler, reason, ..Lost::default() };
            let row = lost.row([record.host(), &record.crawler, &cause_of_loss(record)], new);
            row.pages += u64::from(is_lost);
            match is_lost {
                true => row.tally.add_sample(record),
                false => row.tally.add(record.time),
            }
            Ok(())
        })?;
        lost.rows.retain(|it| it.pages > 0);
        let has_records = self.period.count > 0;
        Ok(Report {
            first: has_records.then_some(self.period.first),
            last: has_records.then_some(self.period.last),
            run: filter.run.clone(),
            crawler: filter.owner.clone().or(filter.crawler.clone()),
            traffic: self.traffic.finish(),
            refusals: self.refusals.largest_first(|it| it.tally.count),
            blocks: self.blocks.largest_first(|it| it.tally.count),
            lost: lost.largest_first(|it| it.pages),
            endless: self.traps.finish(),
            refetched: self.refetches.finish(),
            exceptions: self.exceptions.largest_first(|it| it.tally.count),
            evidence: self.evidence.map(|it| it.finish(filter, history)).transpose()?,
        })
    }
}
