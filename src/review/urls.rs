//! The URLs of some records, as a list to fetch again.

use std::io::{self, Write};

use foldhash::HashSet;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::journal::Record;
use crate::target::is_masked;
use crate::util::text::printable;

#[derive(Default)]
pub struct UrlList {
    seen: HashSet<u64>,
    /// How many were left out because they are masked.
    pub masked: u64,
}

impl UrlList {
    /// Writes the record's URL on a line, unless it has been written already.
    pub fn write(&mut self, record: &Record, out: &mut impl Write) -> io::Result<()> {
        let hash =
            xxh3_64_with_seed(record.url.as_bytes(), record.url_hash.unwrap_or_default().into());
        if !record.is_request()
            || record.method.is_empty()
            || record.url.is_empty()
            || !self.seen.insert(hash)
        {
            return Ok(());
        }
        if is_masked(&record.url) {
            self.masked += 1;
            return Ok(());
        }
        writeln!(out, "{}", printable(&record.url))
    }
}
