//! Counts records by a key, in bounded memory.

use foldhash::HashMap;
use serde::Serialize;

use crate::journal::{Record, Time};

const SAMPLES: usize = 3;
const MAX_TEXT_BYTES: usize = 400;
/// Past this, records with a new key are counted together.
const MAX_GROUPS: usize = 30_000;
pub const OTHERS: &str = "(all others)";

#[derive(Debug, Clone, Default, Serialize)]
pub struct Tally {
    pub count: u64,
    pub first: Time,
    pub last: Time,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub samples: Vec<String>,
}

fn clipped(text: &str) -> &str {
    &text[..text.floor_char_boundary(MAX_TEXT_BYTES)]
}

impl Tally {
    pub fn add(&mut self, time: Time) {
        self.add_all(1, time, time);
    }

    pub fn add_all(&mut self, count: u64, first: Time, last: Time) {
        self.first = if self.count == 0 { first } else { self.first.min(first) };
        self.last = self.last.max(last);
        self.count += count;
    }

    pub fn add_sample(&mut self, record: &Record) {
        self.add(record.time);
        let url = clipped(&record.url);
        let has_room = self.samples.len() < SAMPLES;
        if has_room && !url.is_empty() && !self.samples.iter().any(|known| known == url) {
            self.samples.push(url.into());
        }
    }
}

#[derive(Default)]
pub struct Groups<T> {
    positions: HashMap<Box<str>, u32>,
    pub rows: Vec<T>,
    /// A reused buffer, so that finding a row does not allocate.
    key: String,
}

impl<T> Groups<T> {
    /// The position of the row for a key, which `new` makes if there is none.
    pub fn position<const N: usize>(
        &mut self,
        parts: [&str; N],
        new: impl FnOnce([String; N]) -> T,
    ) -> usize {
        self.key.clear();
        let parts = parts.map(clipped);
        parts.iter().for_each(|part| self.key.extend([part, "\0"]));
        if let Some(&at) = self.positions.get(self.key.as_str()) {
            return at as usize;
        }
        if self.rows.len() < MAX_GROUPS {
            self.positions.insert(self.key.as_str().into(), self.rows.len() as u32);
            self.rows.push(new(parts.map(String::from)));
        } else if self.rows.len() == MAX_GROUPS {
            self.rows.push(new([OTHERS; N].map(String::from)));
        }
        self.rows.len() - 1
    }

    pub fn row<const N: usize>(
        &mut self,
        parts: [&str; N],
        new: impl FnOnce([String; N]) -> T,
    ) -> &mut T {
        let at = self.position(parts, new);
        &mut self.rows[at]
    }

    pub fn largest_first(mut self, size: impl Fn(&T) -> u64) -> Vec<T> {
        self.rows.sort_by_key(|row| std::cmp::Reverse(size(row)));
        self.rows
    }
}
