//! Pages that were fetched whole again although they had not changed, and that a private cache would have revalidated.

use std::hash::BuildHasher;

use foldhash::HashSet;
use serde::Serialize;

use super::groups::{Groups, Tally};
use crate::journal::Record;

/// Past this, only the pages that are known already count.
const MAX_PAGES: usize = 3_000_000;

#[derive(Debug, Default, Serialize)]
pub struct Refetched {
    pub host: String,
    pub crawler: String,
    pub bytes: u64,
    #[serde(flatten)]
    pub tally: Tally,
}

#[derive(Default)]
pub(super) struct Refetches {
    seen: HashSet<u64>,
    rows: Groups<Refetched>,
}

impl Refetches {
    pub fn add(&mut self, record: &Record) {
        let Some(validator) = record.validator_hash.filter(|_| record.reason.is_none()) else {
            return;
        };
        let page = foldhash::quality::FixedState::default().hash_one((
            &record.crawler,
            &record.url,
            record.url_hash,
            validator,
        ));
        if self.seen.contains(&page) {
            let new = |[host, crawler]: [_; 2]| Refetched { host, crawler, ..Refetched::default() };
            let row = self.rows.row([record.host(), &record.crawler], new);
            row.bytes = row.bytes.saturating_add(record.site_bytes());
            row.tally.add(record.time);
        } else if self.seen.len() < MAX_PAGES {
            self.seen.insert(page);
        }
    }

    pub fn finish(self) -> Vec<Refetched> {
        self.rows.largest_first(|it| it.bytes)
    }
}
