//! Reads records in order of time across files, whether or not a gate is writing them.

use std::collections::{BTreeSet, VecDeque};
use std::fs::File;
use std::io::{self, BufRead, BufReader, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use jiff::Timestamp;

use super::files::{Segment, Stream, time_text};
use super::{Filter, Record, Time};

const READ_BUFFER: usize = 128 << 10;

/// The lines of a block, each with its newline.
pub(super) fn lines(block: &[u8]) -> impl Iterator<Item = &[u8]> {
    let mut start = 0;
    memchr::memchr_iter(b'\n', block)
        .map(move |end| &block[std::mem::replace(&mut start, end + 1)..=end])
}

pub struct Reader {
    folder: PathBuf,
    filter: Filter,
    seen: BTreeSet<(Stream, Timestamp)>,
    /// Each is opened only when the others have reached its first record.
    unopened: VecDeque<Segment>,
    open: Vec<Cursor>,
    /// For each stream, the newest file read to its end, which may yet grow.
    tails: [Option<Cursor>; 2],
    /// Lines that are not records, which are passed over.
    pub damaged: u64,
}

struct Cursor {
    segment: Segment,
    file: BufReader<File>,
    /// The next line, or as much of it as has been written.
    line: Vec<u8>,
}

impl Reader {
    pub fn new(folder: &Path, filter: Filter) -> Self {
        let folder = folder.into();
        Self {
            folder,
            filter,
            seen: BTreeSet::new(),
            unopened: VecDeque::new(),
            open: Vec::new(),
            tails: [None, None],
            damaged: 0,
        }
    }

    /// Passes each matching record, and its line, to `each`. Call it again for what has come since.
    pub fn read(
        &mut self,
        mut each: impl FnMut(&Record, &[u8]) -> io::Result<()>,
    ) -> io::Result<()> {
        self.look_for_more()?;
        let until = self.filter.until.map(|until| Time(until).text());
        while let Some(at) = self.earliest()? {
            let line = &self.open[at].line;
            if until.as_ref().is_some_and(|until| time_text(line) > until.as_bytes()) {
                break;
            }
            if self.filter.may_match(line) {
                match str::from_utf8(line).ok().and_then(|line| serde_json::from_str(line).ok()) {
                    Some(record) if self.filter.matches(&record) => each(&record, line)?,
                    Some(_) => {}
                    None => self.damaged += 1,
                }
            }
            self.open[at].line.clear();
            if !self.open[at].fill()? {
                let ended = self.open.swap_remove(at);
                self.keep_tail(ended);
            }
        }
        Ok(())
    }

    fn look_for_more(&mut self) -> io::Result<()> {
        // Listed first: once a later file is seen, the earlier one is complete.
        let segments = Segment::list(&self.folder)?;
        for tail in std::mem::take(&mut self.tails).into_iter().flatten() {
            self.take_up(tail)?;
        }
        let wanted = segments
            .into_iter()
            .filter(|it| it.stream == Stream::Refused || !self.filter.only_refusals());
        self.unopened.extend(wanted.filter(|it| self.seen.insert((it.stream, it.first))));
        Ok(())
    }

    /// The open file whose next line is the oldest.
    fn earliest(&mut self) -> io::Result<Option<usize>> {
        loop {
            let earliest = (0..self.open.len()).min_by_key(|&at| time_text(&self.open[at].line));
            let is_reached = |next: &mut Segment| {
                earliest
                    .is_none_or(|at| next.first_text.as_bytes() <= time_text(&self.open[at].line))
            };
            let Some(segment) = self.unopened.pop_front_if(is_reached) else { return Ok(earliest) };
            let mut file = BufReader::with_capacity(READ_BUFFER, File::open(&segment.path)?);
            if let Some(since) = self.filter.since.filter(|&since| since > segment.first) {
                seek_to(&mut file, Time(since).text().as_bytes())?;
            }
            self.take_up(Cursor { segment, file, line: Vec::new() })?;
        }
    }

    fn take_up(&mut self, mut cursor: Cursor) -> io::Result<()> {
        if cursor.fill()? {
            self.open.push(cursor);
        } else {
            self.keep_tail(cursor);
        }
        Ok(())
    }

    fn keep_tail(&mut self, cursor: Cursor) {
        let tail = &mut self.tails[cursor.segment.stream as usize];
        let written =
            |cursor: &Cursor| cursor.file.get_ref().metadata().and_then(|it| it.modified()).ok();
        if tail.as_ref().is_none_or(|tail| {
            (written(tail), tail.segment.first) < (written(&cursor), cursor.segment.first)
        }) {
            *tail = Some(cursor);
        }
    }
}

impl Cursor {
    /// Whether a whole line is now at hand.
    fn fill(&mut self) -> io::Result<bool> {
        self.file.read_until(b'\n', &mut self.line)?;
        Ok(self.line.ends_with(b"\n"))
    }
}

/// Moves to the start of a line shortly before the first at `time`, by bisection.
fn seek_to(file: &mut BufReader<File>, time: &[u8]) -> io::Result<()> {
    let (mut low, mut high) = (0, file.get_ref().metadata()?.len());
    let mut line = Vec::new();
    while high > low + READ_BUFFER as u64 {
        let middle = file.seek(SeekFrom::Start(low.midpoint(high)))?;
        let line_start = middle + file.skip_until(b'\n')? as u64;
        line.clear();
        file.read_until(b'\n', &mut line)?;
        match time_text(&line) {
            found if !found.is_empty() && found < time => low = line_start,
            _ => high = middle,
        }
    }
    file.seek(SeekFrom::Start(low)).map(drop)
}
