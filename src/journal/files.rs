//! The journal's files. Each holds one stream's records, in order of time.
//!
//! A file starts as `refused-FIRST.jsonl`, and is later sealed as `refused-FIRST-LAST.jsonl.zst`.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use jiff::Timestamp;

use super::{Decision, Record, Time};

const NAME_TIME: &str = "%Y%m%dT%H%M%S%.6fZ";
const READ_BUFFER: usize = 128 << 10;

/// Refusals have files of their own, so that they are quick to find and outlast allowed traffic.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stream {
    Allowed,
    /// Every other decision.
    Refused,
    /// The gate's own fetches, whatever their decision.
    Own,
}

impl Stream {
    pub const ALL: [Self; 3] = [Self::Allowed, Self::Refused, Self::Own];

    pub fn of(record: &Record) -> Self {
        match record.decision {
            _ if record.is_own_fetch() => Self::Own,
            Decision::Allow => Self::Allowed,
            _ => Self::Refused,
        }
    }

    fn name(self) -> &'static str {
        ["allowed", "refused", "own"][self as usize]
    }

    /// The gate's own fetches are beside the journal, so that it holds one record for each client request.
    pub fn folder(self, journal: &Path) -> PathBuf {
        match self {
            Self::Own => journal.with_file_name("journal-own"),
            _ => journal.into(),
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Segment {
    /// The time of its first record.
    pub first: Timestamp,
    pub stream: Stream,
    /// The time of its last record, once it is sealed.
    pub last: Option<Timestamp>,
    pub first_text: String,
    pub path: PathBuf,
}

/// Where in a file to start reading. A sealed one is always read from its beginning.
pub enum Start {
    Beginning,
    /// Shortly before this time.
    Time(Timestamp),
    /// About this many bytes from the end.
    Tail(u64),
}

pub struct Opened {
    pub lines: Box<dyn BufRead + Send>,
    /// Shares its position with `lines`.
    pub file: File,
}

impl Segment {
    pub fn new(folder: &Path, stream: Stream, first: Timestamp, last: Option<Timestamp>) -> Self {
        let end =
            last.map_or(".jsonl".into(), |last| format!("-{}.jsonl.zst", last.strftime(NAME_TIME)));
        let path = folder.join(format!("{}-{}{end}", stream.name(), first.strftime(NAME_TIME)));
        Self { first, stream, last, first_text: Time(first).text(), path }
    }

    fn from_path(path: &Path) -> Option<Self> {
        let mut parts = path.file_name()?.to_str()?.split_once(".jsonl")?.0.split('-');
        let name = parts.next()?;
        let stream = Stream::ALL.into_iter().find(|known| known.name() == name)?;
        let first = parts.next()?.parse().ok()?;
        let last = parts.next().and_then(|last| last.parse().ok());
        Some(Self::new(path.parent()?, stream, first, last)).filter(|segment| segment.path == path)
    }

    /// Oldest first. A file that is just being sealed is listed once.
    pub fn list(folder: &Path) -> io::Result<Vec<Self>> {
        let entries = match std::fs::read_dir(folder) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
            entries => entries?.collect::<io::Result<Vec<_>>>()?,
        };
        let mut segments: Vec<_> =
            entries.iter().filter_map(|entry| Self::from_path(&entry.path())).collect();
        segments.sort();
        segments.dedup_by_key(|segment| (segment.first, segment.stream));
        Ok(segments)
    }

    /// With the gate's own fetches.
    pub fn list_all(journal: &Path) -> io::Result<Vec<Self>> {
        let mut segments =
            [Self::list(journal)?, Self::list(&Stream::Own.folder(journal))?].concat();
        segments.sort();
        Ok(segments)
    }

    pub fn folder(&self) -> &Path {
        self.path.parent().unwrap_or(Path::new(""))
    }

    /// Follows a file that has been sealed since it was listed. `None` if it has been deleted.
    pub fn open(&self, start: Start) -> io::Result<Option<Opened>> {
        let file = match File::open(&self.path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                let mut later =
                    Self::list(self.folder())?.into_iter().filter(|it| it.last > self.last);
                let sealed = later.find(|it| it.first == self.first && it.stream == self.stream);
                return sealed.map_or(Ok(None), |sealed| sealed.open(start));
            }
            file => file?,
        };
        let mut plain = BufReader::with_capacity(READ_BUFFER, file.try_clone()?);
        if self.last.is_some() {
            let lines = BufReader::with_capacity(READ_BUFFER, zstd::Decoder::with_buffer(plain)?);
            return Ok(Some(Opened { lines: Box::new(lines), file }));
        }
        let length = file.metadata()?.len();
        match start {
            Start::Time(time) if time > self.first => {
                seek_to(&mut plain, length, Time(time).text().as_bytes())?
            }
            Start::Tail(bytes) if bytes < length => _ = seek_past_line(&mut plain, length - bytes)?,
            _ => {}
        }
        Ok(Some(Opened { lines: Box::new(plain), file }))
    }

    /// The time of its last whole record.
    pub fn last_time(&self) -> io::Result<Timestamp> {
        if let Some(last) = self.last {
            return Ok(last);
        }
        let mut tail = Vec::new();
        if let Some(mut opened) = self.open(Start::Tail(4 * READ_BUFFER as u64))? {
            opened.lines.read_to_end(&mut tail)?;
        }
        Ok(tail.rsplit(|&byte| byte == b'\n').find_map(time_of).unwrap_or(self.first))
    }
}

fn seek_past_line(file: &mut BufReader<File>, offset: u64) -> io::Result<u64> {
    Ok(file.seek(SeekFrom::Start(offset))? + file.skip_until(b'\n')? as u64)
}

/// Moves to the start of a line shortly before the first at `time`, by bisection.
fn seek_to(file: &mut BufReader<File>, length: u64, time: &[u8]) -> io::Result<()> {
    let mut low = 0;
    let mut high = length;
    let mut line = Vec::new();
    while high > low + READ_BUFFER as u64 {
        let middle = low.midpoint(high);
        let line_start = seek_past_line(file, middle)?;
        line.clear();
        file.read_until(b'\n', &mut line)?;
        match time_text(&line) {
            found if !found.is_empty() && found < time => low = line_start,
            _ => high = middle,
        }
    }
    file.seek(SeekFrom::Start(low)).map(drop)
}

/// The lines of a block, each with its newline.
pub fn lines(block: &[u8]) -> impl Iterator<Item = &[u8]> {
    let mut start = 0;
    memchr::memchr_iter(b'\n', block).map(move |end| {
        let line = &block[start..=end];
        start = end + 1;
        line
    })
}

/// The text of a line's time, without parsing the line. Empty if the line is damaged.
pub fn time_text(line: &[u8]) -> &[u8] {
    let rest = line.strip_prefix(br#"{"time":""#).unwrap_or_default();
    rest.get(..Time::TEXT_LENGTH).unwrap_or_default()
}

pub fn time_of(line: &[u8]) -> Option<Timestamp> {
    str::from_utf8(time_text(line)).ok()?.parse().ok()
}
