//! The journal's files. Each holds one stream's records, in order of time.

use std::io;
use std::path::{Path, PathBuf};

use jiff::Timestamp;

use super::{Decision, Time};

const NAME_TIME: &str = "%Y%m%dT%H%M%S%.6fZ";

/// Refusals have files of their own, so that they are quick to find and outlast allowed traffic.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stream {
    Allowed,
    /// Every other decision.
    Refused,
}

impl Stream {
    pub const ALL: [Self; 2] = [Self::Allowed, Self::Refused];

    pub fn of(decision: Decision) -> Self {
        if decision == Decision::Allow { Self::Allowed } else { Self::Refused }
    }

    fn name(self) -> &'static str {
        ["allowed", "refused"][self as usize]
    }
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Segment {
    /// The time of its first record.
    pub first: Timestamp,
    pub first_text: String,
    pub stream: Stream,
    pub path: PathBuf,
}

impl Segment {
    pub fn new(folder: &Path, stream: Stream, first: Timestamp) -> Self {
        let path = folder.join(format!("{}-{}.jsonl", stream.name(), first.strftime(NAME_TIME)));
        Self { first, first_text: Time(first).text(), stream, path }
    }

    fn from_path(path: PathBuf) -> Option<Self> {
        let (stream, first) =
            path.file_name()?.to_str()?.strip_suffix(".jsonl")?.split_once('-')?;
        let stream = Stream::ALL.into_iter().find(|known| known.name() == stream)?;
        Some(Self::new(path.parent()?, stream, first.parse().ok()?))
    }

    /// Oldest first.
    pub fn list(folder: &Path) -> io::Result<Vec<Self>> {
        let entries = match std::fs::read_dir(folder) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
            entries => entries?.collect::<io::Result<Vec<_>>>()?,
        };
        let mut segments: Vec<_> =
            entries.iter().filter_map(|entry| Self::from_path(entry.path())).collect();
        segments.sort();
        Ok(segments)
    }
}

/// The text of a line's time, without parsing the line. Empty if the line is damaged.
pub fn time_text(line: &[u8]) -> &[u8] {
    line.strip_prefix(br#"{"time":""#)
        .and_then(|rest| rest.get(..Time::TEXT_LENGTH))
        .unwrap_or_default()
}

pub fn time_of(line: &[u8]) -> Option<Timestamp> {
    str::from_utf8(time_text(line)).ok()?.parse().ok()
}
