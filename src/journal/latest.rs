//! Reads refusals from the newest back, a page at a time.

use std::collections::VecDeque;
use std::io::{self, BufRead};
use std::path::Path;

use super::files::{Segment, Start, Stream, time_of, time_text};
use super::{Filter, Record};

/// The end of a file that is still being written usually holds a whole page.
const TAIL_BYTES: u64 = 256 << 10;

pub struct Page {
    /// Newest first.
    pub lines: Vec<Vec<u8>>,
    /// The `until` that gives the next page, if there is one.
    pub next: Option<jiff::Timestamp>,
}

/// The newest matching records that were not plainly allowed.
pub fn latest_refusals(folder: &Path, filter: &Filter, limit: usize) -> io::Result<Page> {
    let mut lines = Vec::new();
    let is_wanted = |it: &&Segment| it.stream == Stream::Refused && filter.wants(it);
    for segment in Segment::list(folder)?.iter().rev().filter(is_wanted) {
        // One more than a page shows whether there is another.
        let wanted = limit.saturating_add(1) - lines.len();
        let mut newest = newest_in(segment, Start::Tail(TAIL_BYTES), filter, wanted)?;
        if newest.len() < wanted && segment.last.is_none() {
            newest = newest_in(
                segment,
                filter.since.map_or(Start::Beginning, Start::Time),
                filter,
                wanted,
            )?;
        }
        lines.extend(newest.into_iter().rev());
        if let Some(first_of_next) = lines.get(limit).cloned() {
            // Records of one instant stay together, or the next page would repeat some.
            lines.retain(|it| time_text(it) != time_text(&first_of_next));
            return Ok(Page { lines, next: time_of(&first_of_next) });
        }
    }
    Ok(Page { lines, next: None })
}

fn newest_in(
    segment: &Segment,
    start: Start,
    filter: &Filter,
    limit: usize,
) -> io::Result<VecDeque<Vec<u8>>> {
    let (mut newest, may_match) = (VecDeque::new(), filter.may_match());
    let Some(opened) = segment.open(start)? else { return Ok(newest) };
    for line in opened.lines.split(b'\n').map_while(Result::ok) {
        if may_match(&line) && Record::parse(&line).is_some_and(|it| filter.matches(&it)) {
            newest.push_back(line);
            newest.drain(..newest.len().saturating_sub(limit));
        }
    }
    Ok(newest)
}
