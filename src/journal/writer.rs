//! Each worker formats records into its own lane. One thread moves the lanes to disk.

use std::fs::{File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use jiff::Timestamp;
use parking_lot::Mutex;

use super::files::{Segment, Stream, time_of, time_text};
use super::{Id, Record, Time};

const FLUSH_EVERY: Duration = Duration::from_millis(50);
/// With this much unwritten, requests are refused.
const FULL: usize = 32 << 20;
/// With this much, even the records of those refusals are only counted.
const OVERFLOWING: usize = 4 * FULL;
const LARGEST_FILE: u64 = 64 << 20;
/// Records of one microsecond are told apart by moving them on, but never further than this.
const MOST_NUDGED_MICROS: i64 = 1000;

pub struct Journal {
    lanes: Mutex<Vec<Arc<Lane>>>,
    sinks: Mutex<[Sink; 2]>,
    backlog: Arc<Backlog>,
}

#[derive(Default)]
struct Backlog {
    bytes: AtomicUsize,
    unrecorded: AtomicUsize,
}

pub struct Lane {
    number: u8,
    buffers: Mutex<Buffers>,
    backlog: Arc<Backlog>,
}

#[derive(Default)]
struct Buffers {
    lines: [Vec<u8>; 2],
    last_microsecond: i64,
    /// Whether the wall clock went back while these were filled.
    is_unordered: bool,
}

impl Lane {
    /// Gives the record its time and id, and queues it.
    pub fn append(&self, record: &mut Record) {
        // The time is read under the lock, so that no later batch holds an earlier record.
        let mut buffers = self.buffers.lock();
        let mut microsecond = Timestamp::now().as_microsecond();
        match buffers.last_microsecond - microsecond {
            0..MOST_NUDGED_MICROS => microsecond = buffers.last_microsecond + 1,
            MOST_NUDGED_MICROS.. => buffers.is_unordered = true,
            _ => {}
        }
        buffers.last_microsecond = microsecond;
        record.id = Id::new(microsecond, self.number);
        record.time = Time(record.id.time());
        if self.backlog.bytes.load(Ordering::Relaxed) >= OVERFLOWING {
            self.backlog.unrecorded.fetch_add(1, Ordering::Relaxed);
            return;
        }
        let lines = &mut buffers.lines[Stream::of(record.decision) as usize];
        serde_json::to_writer(&mut *lines, record).expect("a record is plain data");
        lines.push(b'\n');
    }

    /// Whether so much is unwritten that no more requests may be sent.
    pub fn is_full(&self) -> bool {
        self.backlog.bytes.load(Ordering::Relaxed) >= FULL
    }
}

impl Journal {
    pub fn start(folder: PathBuf) -> io::Result<Arc<Self>> {
        std::fs::create_dir_all(&folder)?;
        let sinks = Stream::ALL.map(|stream| Sink::new(folder.clone(), stream));
        let journal = Arc::new(Self {
            lanes: Mutex::default(),
            sinks: Mutex::new(sinks),
            backlog: Arc::default(),
        });
        let flushed = Arc::downgrade(&journal);
        std::thread::Builder::new()
            .name("journal".into())
            .spawn(move || keep_flushing(&flushed))?;
        Ok(journal)
    }

    pub fn lane(&self) -> Arc<Lane> {
        let mut lanes = self.lanes.lock();
        let lane = Arc::new(Lane {
            number: lanes.len() as u8,
            buffers: Mutex::default(),
            backlog: self.backlog.clone(),
        });
        lanes.push(lane.clone());
        lane
    }

    /// Writes all that is queued. What cannot be written is kept for the next try.
    pub fn flush(&self) -> io::Result<()> {
        let mut sinks = self.sinks.lock();
        let lanes = self.lanes.lock().clone();
        // All at once, so that the batch ends at one instant in every lane.
        let mut locked: Vec<_> = lanes.iter().map(|lane| lane.buffers.lock()).collect();
        let is_unordered =
            locked.iter_mut().fold(false, |any, it| std::mem::take(&mut it.is_unordered) | any);
        let batches = Stream::ALL.map(|stream| {
            let filled = locked
                .iter_mut()
                .map(|it| &mut it.lines[stream as usize])
                .filter(|it| !it.is_empty());
            filled
                .map(|lines| std::mem::replace(lines, Vec::with_capacity(lines.len() * 2)))
                .collect::<Vec<_>>()
        });
        drop(locked);

        let mut result = Ok(());
        for (sink, mut batch) in sinks.iter_mut().zip(batches) {
            if batch.len() > 1 || is_unordered {
                batch = vec![merged(&batch)];
            }
            sink.waiting.extend(batch.into_iter().filter(|lines| !lines.is_empty()));
            result = result.and(sink.drain());
        }
        let backlog = sinks.iter().flat_map(|sink| &sink.waiting).map(Vec::len).sum();
        self.backlog.bytes.store(backlog, Ordering::Relaxed);
        result
    }
}

fn merged(batches: &[Vec<u8>]) -> Vec<u8> {
    let mut lines: Vec<_> = batches.iter().flat_map(|batch| super::reader::lines(batch)).collect();
    lines.sort_by_key(|line| time_text(line));
    lines.concat()
}

fn keep_flushing(journal: &Weak<Journal>) {
    let mut was_failing = false;
    while let Some(journal) = journal.upgrade() {
        let result = journal.flush();
        match &result {
            Err(error) if !was_failing => {
                tracing::error!("cannot write the journal, so records wait in memory: {error}")
            }
            Ok(()) if was_failing => match journal.backlog.unrecorded.swap(0, Ordering::Relaxed) {
                0 => tracing::info!("the journal can be written again, and no record was lost"),
                lost => tracing::error!(
                    "the journal can be written again; {lost} refusals in between have no record"
                ),
            },
            _ => {}
        }
        was_failing = result.is_err();
        drop(journal);
        std::thread::sleep(FLUSH_EVERY);
    }
}

/// One stream's way to disk.
struct Sink {
    folder: PathBuf,
    stream: Stream,
    /// Batches of whole lines, each in order of time.
    waiting: std::collections::VecDeque<Vec<u8>>,
    /// How much of the first batch is in the file already.
    written: usize,
    open: Option<OpenFile>,
}

struct OpenFile {
    file: File,
    first: Timestamp,
    last: Timestamp,
}

impl OpenFile {
    fn can_take(&self, next: Timestamp) -> bool {
        let day = |time: Timestamp| time.as_second().div_euclid(86_400);
        let is_there_and_small =
            self.file.metadata().is_ok_and(|it| it.nlink() > 0 && it.len() < LARGEST_FILE);
        next >= self.last && day(next) == day(self.first) && is_there_and_small
    }
}

impl Sink {
    /// A start never appends to an old file, whose last line a crash may have torn.
    fn new(folder: PathBuf, stream: Stream) -> Self {
        Self { folder, stream, waiting: Default::default(), written: 0, open: None }
    }

    fn drain(&mut self) -> io::Result<()> {
        while let Some(batch) = self.waiting.front() {
            let first = time_of(batch).unwrap_or_default();
            let open =
                match self.open.take().filter(|open| self.written > 0 || open.can_take(first)) {
                    Some(open) => open,
                    None => {
                        std::fs::create_dir_all(&self.folder)?;
                        let path = Segment::new(&self.folder, self.stream, first).path;
                        OpenFile {
                            file: OpenOptions::new()
                                .create(true)
                                .append(true)
                                .mode(0o600)
                                .open(path)?,
                            first,
                            last: first,
                        }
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
        Ok(())
    }
}
