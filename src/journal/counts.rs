//! Running totals of decisions, for summaries that should not have to read the journal.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::RwLock;
use serde::{Deserialize, Serialize};

use super::Decision;
use crate::http::refusal::Reason;

/// Clients can make up crawler names, so those past this many are counted together.
const MAX_CRAWLERS: usize = 200;
const OTHERS: &str = "(other)";

/// By decision, and then by reason, with the last place for none.
#[derive(Default)]
pub struct Counts([[AtomicU64; Reason::ALL.len() + 1]; Decision::ALL.len()]);

/// The totals that are not zero.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Summary(pub Vec<(Decision, Option<Reason>, u64)>);

impl Counts {
    pub fn add(&self, decision: Decision, reason: Option<Reason>) {
        self.0[decision as usize][reason.map_or(Reason::ALL.len(), |it| it as usize)]
            .fetch_add(1, Ordering::Relaxed);
    }

    pub fn summary(&self) -> Summary {
        let totals = Decision::ALL.into_iter().zip(&self.0).flat_map(|(decision, by_reason)| {
            let total = move |(at, count): (usize, &AtomicU64)| {
                (decision, Reason::ALL.get(at).copied(), count.load(Ordering::Relaxed))
            };
            by_reason.iter().enumerate().map(total)
        });
        Summary(totals.filter(|&(.., count)| count > 0).collect())
    }
}

impl Summary {
    pub fn total(&self, decision: Decision) -> u64 {
        self.0.iter().filter(|it| it.0 == decision).map(|it| it.2).sum()
    }
}

#[derive(Default)]
pub struct CrawlerCounts(RwLock<BTreeMap<String, Arc<Counts>>>);

impl CrawlerCounts {
    pub fn summaries(&self) -> BTreeMap<String, Summary> {
        self.0.read().iter().map(|(name, counts)| (name.clone(), counts.summary())).collect()
    }

    /// A crawler that the settings name always gets its own.
    pub fn of(&self, crawler: &str, is_configured: bool) -> Arc<Counts> {
        if let Some(counts) = self.0.read().get(crawler) {
            return counts.clone();
        }
        let mut all = self.0.write();
        let name = if is_configured || all.len() < MAX_CRAWLERS { crawler } else { OTHERS };
        all.entry(name.into()).or_default().clone()
    }
}
