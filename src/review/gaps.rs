//! The time between requests: as a domain's server saw them all, and against each site's Crawl-delay.

use serde::Serialize;

use super::evidence::time;
use super::groups::Groups;
use crate::journal::{Rollup, Time};
use crate::target::site_name;

/// In place of a row, for a request that needed no slot.
const NO_SLOT: u32 = u32::MAX;

/// Over every name of the domain, whoever sent the requests.
#[derive(Debug, Default, Serialize)]
pub struct Spacing {
    pub counting: &'static str,
    pub requests: u64,
    pub shortest_gap_ms: Option<f64>,
    pub median_gap_ms: Option<f64>,
    pub most_in_a_second: u64,
    pub most_in_a_minute: u64,
}

/// The requests of one site's robots.txt group under one Crawl-delay.
#[derive(Debug, Default, Serialize)]
pub struct Gaps {
    pub host: String,
    pub group: String,
    /// Requests that used an exception are measured separately.
    pub exception: String,
    pub asked_ms: Option<u64>,
    pub requests: u64,
    pub shortest_gap_ms: Option<f64>,
    pub shortest_at: Option<Time>,
    /// How many gaps were shorter than the site asked.
    pub too_short: u64,
    /// Its row in `GapsBuilder::last_sent`.
    #[serde(skip)]
    clock: usize,
}

#[derive(Default)]
pub(super) struct GapsBuilder {
    rows: Groups<Gaps>,
    /// When each group of each site last sent, whatever its delay was then.
    last_sent: Groups<Option<i64>>,
    /// Microseconds, and the row. Records come in the order that requests ended, so these are sorted last.
    sent: Vec<(i64, u32)>,
}

fn millis(microseconds: i64) -> f64 {
    microseconds as f64 / 1000.0
}

impl GapsBuilder {
    pub fn add(&mut self, rollup: &Rollup) {
        let key = &rollup.key;
        let row = key.had_slot.then(|| {
            let (site, asked_ms) = (site_name(&key.host), key.crawl_delay_ms);
            let clock = self.last_sent.position([site, &key.group, &key.exception], |_| None);
            let delay = asked_ms.map(|it| it.to_string()).unwrap_or_default();
            let new = |[host, group, exception, _]: [_; 4]| Gaps {
                host,
                group,
                exception,
                asked_ms,
                clock,
                ..Gaps::default()
            };
            self.rows.position([site, &key.group, &key.exception, &delay], new) as u32
        });
        self.sent.extend(rollup.times_sent().map(|at| (at, row.unwrap_or(NO_SLOT))));
    }

    /// The spacing with and without the hosts' own robots.txt, and the rows.
    pub fn finish(mut self) -> ([Spacing; 2], Vec<Gaps>) {
        self.sent.sort_unstable_by_key(|it| it.0);
        let all = Spacing::of("every request", &self.sent);
        self.sent.retain(|it| it.1 != NO_SLOT);
        for &(sent_at, row) in &self.sent {
            let row = &mut self.rows.rows[row as usize];
            row.requests += 1;
            let Some(last) = self.last_sent.rows[row.clock].replace(sent_at) else { continue };
            let gap = millis(sent_at - last);
            // The row for all others mixes sites.
            row.too_short += u64::from(
                row.asked_ms.is_some_and(|asked| gap < asked as f64)
                    && row.host != super::groups::OTHERS,
            );
            if row.shortest_gap_ms.is_none_or(|known| gap < known) {
                (row.shortest_gap_ms, row.shortest_at) = (Some(gap), Some(time(sent_at)));
            }
        }
        let with_slots = Spacing::of("all but robots.txt", &self.sent);
        ([all, with_slots], self.rows.largest_first(|it| it.requests))
    }
}

impl Spacing {
    fn of(counting: &'static str, sent: &[(i64, u32)]) -> Self {
        let mut gaps: Vec<_> = sent.windows(2).map(|pair| pair[1].0 - pair[0].0).collect();
        let most_within = |microseconds: i64| {
            let mut first = 0;
            let counts = sent.iter().enumerate().map(|(last, (at, _))| {
                while at - sent[first].0 >= microseconds {
                    first += 1;
                }
                (last + 1 - first) as u64
            });
            counts.max().unwrap_or_default()
        };
        let middle = gaps.len().checked_sub(1).map(|it| it / 2);
        Self {
            counting,
            requests: sent.len() as u64,
            shortest_gap_ms: gaps.iter().copied().min().map(millis),
            median_gap_ms: middle.map(|at| millis(*gaps.select_nth_unstable(at).1)),
            most_in_a_second: most_within(1_000_000),
            most_in_a_minute: most_within(60_000_000),
        }
    }
}
