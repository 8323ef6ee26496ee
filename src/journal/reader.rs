//! Reads records in order of time across files, whether or not a gate is writing them.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io::{self, BufRead, Seek};
use std::path::{Path, PathBuf};

use super::files::{Opened, Segment, Start, Stream, time_text};
use super::{Filter, Record, Time};

const LINES_PER_PROGRESS: u64 = 1 << 15;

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
    pub on_progress: Option<Box<dyn FnMut(u64) + Send>>,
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
        let may_match = self.filter.may_match();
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
                && may_match(line)
            {
                match Record::parse(line) {
                    // No other record has that id.
                    Some(record) if self.filter.id == Some(record.id) => {
                        return if self.filter.matches(&record) {
                            each(&record, line)
                        } else {
                            Ok(())
                        };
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
        for it in segments {
            if self.filter.wants(&it) && self.seen.insert((it.folder().into(), it.stream, it.first))
            {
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
