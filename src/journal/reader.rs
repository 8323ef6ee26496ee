//! Reads records in order of time across files, whether or not a gate is writing them.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io::{self, BufRead, Seek};
use std::path::{Path, PathBuf};

use super::files::{Opened, Segment, Start, Stream, time_text};
use super::{Filter, Record, Time};

const LINES_PER_PROGRESS: u64 = 1 << 15;
/// How much of the journal `latest_refusals` looks through.
const LOOK_BACK_BYTES: u64 = 16 << 20;

#[derive(Default)]
pub struct Reader {
    folders: Vec<PathBuf>,
    filter: Filter,
    seen: BTreeSet<(PathBuf, Stream, jiff::Timestamp)>,
    /// Each is opened only when the others have reached its first record.
    unopened: VecDeque<Segment>,
    open: Vec<Cursor>,
    /// For each folder and stream, the newest file read to its end, which may yet grow.
    tails: BTreeMap<(PathBuf, Stream), Cursor>,
    /// Lines that are not records, and sealed files that break off. Both are skipped.
    pub damaged: u64,
    /// Called now and then with how many bytes are left to read.
    pub on_progress: Option<Box<dyn FnMut(u64)>>,
}

struct Cursor {
    segment: Segment,
    opened: Opened,
    /// The next line, or as much of it as has been written.
    line: Vec<u8>,
}

impl Reader {
    /// Several folders are the journals of several gates, read as one.
    pub fn new(folders: impl IntoIterator<Item = impl AsRef<Path>>, filter: Filter) -> Self {
        let folders = folders.into_iter().map(|folder| folder.as_ref().into()).collect();
        Self { folders, filter, ..Self::default() }
    }

    /// Passes each matching record, and its line, to `each`. Call it again for what has come since.
    pub fn read(
        &mut self,
        mut each: impl FnMut(&Record, &[u8]) -> io::Result<()>,
    ) -> io::Result<()> {
        self.look_for_more()?;
        let [since, until] = [self.filter.since, self.filter.until]
            .map(|time| time.map(|it| Time(it).text().into_bytes()));
        let id = self.filter.id.map(|id| id.to_string());
        for number in 0.. {
            let Some(at) = self.earliest()? else { break };
            if number % LINES_PER_PROGRESS == 0 {
                self.report_progress();
            }
            let line = &self.open[at].line;
            if until.as_ref().is_some_and(|until| time_text(line) > until.as_slice()) {
                break;
            }
            if since.as_ref().is_none_or(|since| time_text(line) >= since.as_slice())
                && self.filter.may_match(line)
                && id.as_ref().is_none_or(|id| memchr::memmem::find(line, id.as_bytes()).is_some())
            {
                match Record::parse(line) {
                    // No other record has that id.
                    Some(record) if self.filter.id == Some(record.id) => {
                        return each(&record, line);
                    }
                    Some(record) if self.filter.matches(&record) => each(&record, line)?,
                    Some(_) => {}
                    None => self.damaged += 1,
                }
            }
            self.open[at].line.clear();
            if !self.open[at].fill(&mut self.damaged)? {
                let ended = self.open.swap_remove(at);
                self.keep_tail(ended);
            }
        }
        Ok(())
    }

    fn look_for_more(&mut self) -> io::Result<()> {
        // Listed first: once a later file is seen, the earlier one is complete.
        let list = if self.filter.own_fetches { Segment::list_all } else { Segment::list };
        let mut segments = Vec::new();
        for folder in &self.folders {
            segments.extend(list(folder)?);
        }
        segments.sort();
        for tail in std::mem::take(&mut self.tails).into_values() {
            self.add_cursor(tail)?;
        }
        let Filter { since, until, .. } = self.filter;
        for it in segments {
            let is_wanted = (it.stream != Stream::Allowed || !self.filter.only_refusals())
                && it.last.is_none_or(|last| Some(last) >= since)
                && until.is_none_or(|until| it.first <= until);
            if is_wanted && self.seen.insert((it.folder().into(), it.stream, it.first)) {
                self.unopened.push_back(it);
            }
        }
        Ok(())
    }

    /// The open file whose next line is the oldest.
    fn earliest(&mut self) -> io::Result<Option<usize>> {
        loop {
            let earliest = (0..self.open.len()).min_by_key(|&at| time_text(&self.open[at].line));
            let time = earliest.map(|at| time_text(&self.open[at].line));
            let is_reached =
                |it: &mut Segment| time.is_none_or(|at| it.first_text.as_bytes() <= at);
            let Some(segment) = self.unopened.pop_front_if(is_reached) else { return Ok(earliest) };
            let start = self.filter.since.map_or(Start::Beginning, Start::Time);
            if let Some(opened) = segment.open(start)? {
                self.add_cursor(Cursor { segment, opened, line: Vec::new() })?;
            }
        }
    }

    fn add_cursor(&mut self, mut cursor: Cursor) -> io::Result<()> {
        if cursor.fill(&mut self.damaged)? {
            self.open.push(cursor);
        } else {
            self.keep_tail(cursor);
        }
        Ok(())
    }

    fn keep_tail(&mut self, cursor: Cursor) {
        let place = (cursor.segment.folder().into(), cursor.segment.stream);
        // The mtime comes first, as it finds the open file even after the clock was set back.
        let age = |it: &Cursor| {
            (it.opened.file.metadata().and_then(|it| it.modified()).ok(), it.segment.first)
        };
        let is_newest = || self.tails.get(&place).is_none_or(|tail| age(tail) < age(&cursor));
        if cursor.segment.last.is_none() && is_newest() {
            self.tails.insert(place, cursor);
        }
    }

    fn report_progress(&mut self) {
        let Some(report) = &mut self.on_progress else { return };
        let unopened = self.unopened.iter().filter_map(|it| Some(it.path.metadata().ok()?.len()));
        let rest = |it: &Cursor| {
            let mut file = &it.opened.file;
            file.metadata().ok()?.len().checked_sub(file.stream_position().ok()?)
        };
        report(unopened.chain(self.open.iter().filter_map(rest)).sum());
    }
}

impl Cursor {
    /// Whether a whole line is now at hand.
    fn fill(&mut self, damaged: &mut u64) -> io::Result<bool> {
        match self.opened.lines.read_until(b'\n', &mut self.line) {
            Err(error) if self.segment.last.is_some() && error.raw_os_error().is_none() => {
                *damaged += 1
            }
            read => drop(read?),
        }
        Ok(self.line.ends_with(b"\n"))
    }
}

/// The lines of the newest matching records that were not plainly allowed, newest first,
/// and whether the search stopped short of the journal's beginning.
pub fn latest_refusals(
    folder: &Path,
    filter: &Filter,
    limit: usize,
) -> io::Result<(Vec<Vec<u8>>, bool)> {
    let mut found = Vec::new();
    let mut budget = LOOK_BACK_BYTES;
    for segment in Segment::list(folder)?.iter().rev().filter(|it| it.stream == Stream::Refused) {
        if found.len() >= limit || budget == 0 {
            return Ok((found, true));
        }
        let wanted = limit - found.len();
        let is_longer_than = |bytes| segment.path.metadata().is_ok_and(|it| it.len() > bytes);
        // Usually the very end is enough.
        let (mut newest, mut read) = newest_in(segment, budget / 64, filter, wanted)?;
        if newest.len() < wanted && segment.last.is_none() && is_longer_than(read) {
            (newest, read) = newest_in(segment, budget, filter, wanted)?;
        }
        found.extend(newest.into_iter().rev());
        budget = if is_longer_than(budget) { 0 } else { budget.saturating_sub(read) };
    }
    let is_partial = found.len() >= limit || budget == 0;
    Ok((found, is_partial))
}

fn newest_in(
    segment: &Segment,
    tail: u64,
    filter: &Filter,
    limit: usize,
) -> io::Result<(VecDeque<Vec<u8>>, u64)> {
    let mut newest = VecDeque::new();
    let mut read = 0;
    let Some(opened) = segment.open(Start::Tail(tail))? else { return Ok((newest, read)) };
    for line in opened.lines.split(b'\n').map_while(Result::ok) {
        read += line.len() as u64 + 1;
        if filter.may_match(&line) && Record::parse(&line).is_some_and(|it| filter.matches(&it)) {
            newest.push_back(line);
            newest.drain(..newest.len().saturating_sub(limit));
        }
    }
    Ok((newest, read))
}
