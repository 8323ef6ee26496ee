//! Each worker formats records into its own buffer. One thread moves the buffers to disk.

use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Weak, mpsc};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail};
use jiff::Timestamp;
use parking_lot::Mutex;

use super::files::{Segment, Stream, lines, time_text};
use super::sink::Sink;
use super::{Id, Record, Retention, Time, spill};
use crate::util::text::counted;

const FLUSH_EVERY: Duration = Duration::from_millis(50);
/// How long a command waits for a flush.
const MAX_FLUSH_TIME: Duration = Duration::from_secs(8);
/// With this much unwritten, requests are refused.
const FULL: usize = 32 << 20;
/// With this much, even the records of those refusals are only counted.
const OVERFLOWING: usize = 4 * FULL;
/// Records made in the same microsecond get later times, but at most this much later.
const MAX_NUDGED_MICROS: i64 = 1000;
/// How many flushes stdout may fall behind by.
const STDOUT_BATCHES: usize = 200;
const MAX_STDOUT_WAIT: Duration = Duration::from_secs(2);

pub struct Journal {
    folder: PathBuf,
    buffers: Mutex<Vec<Arc<JournalBuffer>>>,
    output: Mutex<Output>,
    pub health: Arc<Health>,
}

struct Output {
    sinks: [Sink; Stream::ALL.len()],
    retention: Retention,
    stdout: Option<(mpsc::SyncSender<Vec<u8>>, std::thread::JoinHandle<()>)>,
    is_stdout_behind: bool,
}

#[derive(Default)]
pub struct Health {
    pub is_failing: AtomicBool,
    pub backlog_bytes: AtomicUsize,
    /// Refusals that came while the backlog was overflowing.
    pub unrecorded: AtomicUsize,
}

impl Health {
    /// Whether so much is unwritten that no more requests may be sent.
    pub fn is_full(&self) -> bool {
        self.backlog_bytes.load(Relaxed) >= FULL
    }
}

pub struct JournalBuffer {
    number: u8,
    pending: Mutex<Pending>,
    health: Arc<Health>,
}

#[derive(Default)]
struct Pending {
    lines: [Vec<u8>; Stream::ALL.len()],
    last_microsecond: i64,
    /// Whether the wall clock went back while these were filled.
    is_unordered: bool,
}

impl Pending {
    /// The time, moved on if need be so that no two ids are the same.
    fn next_microsecond(&mut self) -> i64 {
        let now = Timestamp::now().as_microsecond();
        let behind = self.last_microsecond - now;
        self.is_unordered |= behind >= MAX_NUDGED_MICROS;
        self.last_microsecond =
            if (0..MAX_NUDGED_MICROS).contains(&behind) { self.last_microsecond + 1 } else { now };
        self.last_microsecond
    }
}

impl JournalBuffer {
    /// For a record that must be named before it is written.
    pub fn next_id(&self) -> Id {
        Id::new(self.pending.lock().next_microsecond(), self.number)
    }

    /// Gives the record its time and id, and queues it.
    pub fn append(&self, record: &mut Record) {
        self.append_as(None, record);
    }

    pub fn append_as(&self, id: Option<Id>, record: &mut Record) {
        // The time is read under the lock, so that no later batch holds an earlier record.
        let mut pending = self.pending.lock();
        let now = Id::new(pending.next_microsecond(), self.number);
        record.id = id.unwrap_or(now);
        record.time = Time(now.time());
        if self.health.backlog_bytes.load(Relaxed) >= OVERFLOWING {
            self.health.unrecorded.fetch_add(1, Relaxed);
            return;
        }
        record.write_line(&mut pending.lines[Stream::of(record) as usize]);
    }

    pub fn is_full(&self) -> bool {
        self.health.is_full()
    }
}

impl Journal {
    pub fn start(folder: PathBuf, retention: Retention, to_stdout: bool) -> io::Result<Arc<Self>> {
        std::fs::create_dir_all(&folder)?;
        spill::restore(&folder);
        let sinks = Stream::ALL.map(|stream| Sink::new(stream.folder(&folder), stream));
        let stdout = to_stdout.then(copy_to_stdout).transpose()?;
        let output = Mutex::new(Output { sinks, retention, stdout, is_stdout_behind: false });
        let journal =
            Arc::new(Self { folder, buffers: Mutex::default(), output, health: Arc::default() });
        let weak = Arc::downgrade(&journal);
        std::thread::Builder::new().name("journal".into()).spawn(move || keep_flushing(&weak))?;
        Ok(journal)
    }

    pub fn buffer(&self) -> Arc<JournalBuffer> {
        let mut buffers = self.buffers.lock();
        let number = buffers.len() as u8;
        let health = self.health.clone();
        let buffer = Arc::new(JournalBuffer { number, pending: Mutex::default(), health });
        buffers.push(buffer.clone());
        buffer
    }

    /// Writes all that is queued. What cannot be written is kept for the next try.
    pub fn flush(&self) -> io::Result<()> {
        let output = &mut *self.output.lock();
        let buffers = self.buffers.lock().clone();
        // All at once, so that the batch ends at one instant in every buffer.
        let mut locked: Vec<_> = buffers.iter().map(|buffer| buffer.pending.lock()).collect();
        let is_unordered = locked.iter().any(|it| it.is_unordered);
        locked.iter_mut().for_each(|it| it.is_unordered = false);
        let take =
            |lines: &mut Vec<u8>| std::mem::replace(lines, Vec::with_capacity(lines.len() * 5 / 4));
        let batches = Stream::ALL.map(|stream| {
            let all = locked.iter_mut().map(|it| &mut it.lines[stream as usize]);
            all.filter(|lines| !lines.is_empty()).map(take).collect::<Vec<_>>()
        });
        drop(locked);

        let [allowed, refused, _own] = &batches;
        if let Some((stdout, _)) = &output.stdout
            && allowed.len() + refused.len() > 0
        {
            let is_behind = stdout.try_send(merged(allowed.iter().chain(refused))).is_err();
            if is_behind && !output.is_stdout_behind {
                tracing::warn!(
                    "stdout is not being read, so for now records go to the journal's files alone"
                );
            }
            output.is_stdout_behind = is_behind;
        }
        let mut result = Ok(());
        for (sink, mut batch) in output.sinks.iter_mut().zip(batches) {
            if batch.len() > 1 || is_unordered {
                batch = vec![merged(&batch)];
            }
            sink.waiting.extend(batch.into_iter().filter(|lines| !lines.is_empty()));
            result = result.and(sink.drain(&output.retention));
        }
        let backlog = output.sinks.iter().flat_map(|sink| &sink.waiting).map(Vec::len).sum();
        self.health.backlog_bytes.store(backlog, Relaxed);
        result
    }

    /// A flush whose error is for a person to read.
    pub fn check(&self) -> Result<()> {
        self.flush().map_err(|error| {
            let output = self.output.lock();
            let count = output.sinks.iter().flat_map(Sink::unwritten).flat_map(lines).count();
            let records = counted(count as u64, "record");
            anyhow!("the gate cannot write its journal, and has {records} only in memory: {error}")
        })
    }

    /// What `check` finds wrong, for a caller that must not block on the disk.
    pub async fn problem(self: Arc<Self>) -> Option<String> {
        let checking = tokio::task::spawn_blocking(move || self.check());
        match tokio::time::timeout(MAX_FLUSH_TIME, checking).await {
            Ok(Ok(checked)) => checked.err().map(|error| error.to_string()),
            _ => Some("the gate cannot write its journal: the disk does not answer".into()),
        }
    }

    /// The last flush. It gives stdout a moment to catch up.
    pub fn close(&self) -> Result<()> {
        let flushed = self.flush().or_else(|error| self.give_up(&error));
        if let Some((batches, thread)) = self.output.lock().stdout.take() {
            drop(batches);
            let deadline = Instant::now() + MAX_STDOUT_WAIT;
            while !thread.is_finished() && Instant::now() < deadline {
                std::thread::sleep(Duration::from_millis(20));
            }
        }
        flushed
    }

    /// Prints the unwritten records, and saves them too, as stderr may lead to the same disk.
    fn give_up(&self, error: &io::Error) -> Result<()> {
        let mut fates = Vec::new();
        for (sink, stream) in self.output.lock().sinks.iter_mut().zip(Stream::ALL) {
            let records = merged(sink.unwritten());
            // Or a late flush could write them a second time.
            sink.waiting.clear();
            if records.is_empty() {
                continue;
            }
            let saved = spill::save(&self.folder, stream, &records);
            _ = io::stderr().write_all(&records);
            let count = counted(lines(&records).count() as u64, "record");
            fates.push(match saved {
                Some(file) => {
                    format!("Printed {count}, with a copy for the next gate in {}", file.display())
                }
                None => format!("Printed {count}, and found no place for a copy"),
            });
        }
        let folder = self.folder.display();
        bail!("cannot write the journal in {folder}: {error}. {}", fates.join(". "))
    }

    pub fn set_retention(&self, retention: Retention) {
        self.output.lock().retention = retention;
    }

    /// Changes whenever there may be something new for `tidy` to do.
    pub fn state_of_files(&self) -> (u64, Retention) {
        let output = self.output.lock();
        (output.sinks.iter().map(|sink| sink.rotations).sum(), output.retention)
    }

    /// Compresses and deletes files, which takes a while. Returns the time of the oldest record kept.
    pub fn tidy(&self, is_stopping: impl Fn() -> bool) -> io::Result<Option<Timestamp>> {
        let output = self.output.lock();
        let is_open =
            |it: &Segment| output.sinks.iter().any(|sink| sink.open_segment() == Some(it));
        let (open, closed) = Segment::list_all(&self.folder)?.into_iter().partition(is_open);
        let retention = output.retention;
        drop(output);
        retention.enforce(closed, open, is_stopping)?;
        Ok(Segment::list_all(&self.folder)?.first().map(|oldest| oldest.first))
    }
}

fn merged<'a, B: AsRef<[u8]> + ?Sized + 'a>(batches: impl IntoIterator<Item = &'a B>) -> Vec<u8> {
    let mut lines: Vec<_> = batches.into_iter().flat_map(|batch| lines(batch.as_ref())).collect();
    lines.sort_by_key(|line| time_text(line));
    lines.concat()
}

/// On its own thread, so that a stalled reader cannot hold the files up.
fn copy_to_stdout() -> io::Result<(mpsc::SyncSender<Vec<u8>>, std::thread::JoinHandle<()>)> {
    let (sender, batches) = mpsc::sync_channel::<Vec<u8>>(STDOUT_BATCHES);
    let copy = move || drop(batches.iter().try_for_each(|batch| io::stdout().write_all(&batch)));
    Ok((sender, std::thread::Builder::new().name("stdout".into()).spawn(copy)?))
}

fn keep_flushing(journal: &Weak<Journal>) {
    while let Some(journal) = journal.upgrade() {
        let result = journal.flush();
        let was_failing = journal.health.is_failing.swap(result.is_err(), Relaxed);
        match (&result, was_failing) {
            (Err(error), false) => {
                tracing::error!("cannot write the journal, so records wait in memory: {error}")
            }
            (Ok(()), true) => match journal.health.unrecorded.load(Relaxed) {
                0 => tracing::warn!("the journal can be written again, and no record was lost"),
                lost => tracing::error!(
                    "the journal can be written again; since the start, {lost} refusals have no record"
                ),
            },
            _ => {}
        }
        drop(journal);
        std::thread::sleep(FLUSH_EVERY);
    }
}
