//! Writes one stream's records to its files.

use std::collections::VecDeque;
use std::fs::{File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use jiff::Timestamp;

use super::Retention;
use super::files::{Segment, Stream, time_of};

pub struct Sink {
    folder: PathBuf,
    stream: Stream,
    /// Batches of whole lines, each in order of time.
    pub waiting: VecDeque<Vec<u8>>,
    /// How much of the first batch is in the file already.
    written: usize,
    open: Option<OpenFile>,
    /// How many files it has begun or ended, so that a change shows.
    pub rotations: u64,
}

struct OpenFile {
    file: File,
    segment: Segment,
    last: Timestamp,
}

impl OpenFile {
    fn create(folder: &Path, stream: Stream, first: Timestamp) -> io::Result<Self> {
        std::fs::create_dir_all(folder)?;
        let segment = Segment::new(folder, stream, first, None);
        let file = OpenOptions::new().create(true).append(true).mode(0o600).open(&segment.path)?;
        Ok(Self { file, segment, last: first })
    }

    fn is_due_to_end(&self, now: Timestamp, retention: &Retention) -> bool {
        let day = |time: Timestamp| time.as_second().div_euclid(86_400);
        let age = now.duration_since(self.segment.first).unsigned_abs();
        day(now) != day(self.segment.first) || age > retention.file_age()
    }

    fn can_take(&self, next: Timestamp, retention: &Retention) -> bool {
        let is_there_and_small =
            self.file.metadata().is_ok_and(|it| it.nlink() > 0 && it.len() < retention.file_size());
        next >= self.last && !self.is_due_to_end(next, retention) && is_there_and_small
    }
}

impl Sink {
    /// A start never appends to an old file, whose last line a crash may have torn.
    pub fn new(folder: PathBuf, stream: Stream) -> Self {
        Self { folder, stream, waiting: VecDeque::new(), written: 0, open: None, rotations: 0 }
    }

    pub fn open_segment(&self) -> Option<&Segment> {
        self.open.as_ref().map(|open| &open.segment)
    }

    /// The lines that are not in a file, or only in part, batch by batch.
    pub fn unwritten(&self) -> impl Iterator<Item = &[u8]> {
        self.waiting.iter().enumerate().map(|(at, batch)| {
            let written = &batch[..if at == 0 { self.written } else { 0 }];
            &batch[memchr::memrchr(b'\n', written).map_or(0, |end| end + 1)..]
        })
    }

    pub fn drain(&mut self, retention: &Retention) -> io::Result<()> {
        while let Some(batch) = self.waiting.front() {
            let first = time_of(batch).unwrap_or_default();
            let open = match self.open.take() {
                Some(open) if self.written > 0 || open.can_take(first, retention) => open,
                _ => {
                    let open = OpenFile::create(&self.folder, self.stream, first)?;
                    self.rotations += 1;
                    open
                }
            };
            let open = self.open.insert(open);
            while self.written < batch.len() {
                self.written += open.file.write(&batch[self.written..])?;
            }
            let last_line =
                memchr::memrchr(b'\n', &batch[..batch.len() - 1]).map_or(0, |at| at + 1);
            open.last = time_of(&batch[last_line..]).unwrap_or(first);
            self.written = 0;
            self.waiting.pop_front();
        }
        if self.open.as_ref().is_some_and(|open| open.is_due_to_end(Timestamp::now(), retention)) {
            self.open = None;
            self.rotations += 1;
        }
        Ok(())
    }
}
