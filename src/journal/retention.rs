//! Seals files that are no longer written, and deletes those past the limits.

use std::fs::{self, OpenOptions};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::time::Duration;

use jiff::Timestamp;

use super::files::{Segment, Stream};
use crate::config;

const MAX_AGE: &str = "journal.max_age";
const MAX_NOTICE: Duration = Duration::from_hours(7 * 24);
const MAX_FILE_SIZE: u64 = 64 << 20;
/// zstd's quickest ordinary level, since this shares the CPU with requests.
const COMPRESSION_LEVEL: i32 = 1;

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Retention {
    pub max_age: Duration,
    pub max_size: u64,
}

impl From<&config::Journal> for Retention {
    fn from(settings: &config::Journal) -> Self {
        Self { max_age: settings.max_age.0, max_size: settings.max_size.0 }
    }
}

#[derive(Debug)]
pub(super) struct Kept {
    pub segment: Segment,
    pub bytes: u64,
    /// Still being written, or not yet sealed.
    pub is_busy: bool,
}

impl Retention {
    /// Files are deleted whole, so each must be small compared to the limits.
    pub(super) fn file_size(&self) -> u64 {
        (self.max_size / 8).min(MAX_FILE_SIZE)
    }

    pub(super) fn file_age(&self) -> Duration {
        self.max_age / 4
    }

    /// The files to delete, each with the limit that it is past. `files` is oldest first.
    pub(super) fn past_limits<'a>(
        &self,
        files: &'a [Kept],
        now: Timestamp,
    ) -> Vec<(&'a Kept, &str)> {
        let is_old = |it: &&Kept| {
            let last = it.segment.last.unwrap_or(it.segment.first);
            !it.is_busy && last.checked_add(self.max_age).is_ok_and(|end| end < now)
        };
        let (old, young): (Vec<_>, Vec<_>) = files.iter().partition(is_old);
        let mut expired: Vec<_> = old.into_iter().map(|it| (it, MAX_AGE)).collect();
        let mut size = 0;
        // Refusals claim their room first, so no amount of allowed traffic can take it.
        for is_refused in [true, false] {
            let mut is_full = false;
            let in_group = |it: &&&Kept| (it.segment.stream == Stream::Refused) == is_refused;
            for &file in young.iter().rev().filter(in_group) {
                is_full |= size + file.bytes > self.max_size;
                if is_full && !file.is_busy {
                    expired.push((file, "journal.max_size"));
                } else {
                    size += file.bytes;
                }
            }
        }
        expired
    }

    /// `closed` are the files that will not be written again, and `open` the others.
    pub(super) fn enforce(
        &self,
        closed: Vec<Segment>,
        open: Vec<Segment>,
        is_stopping: impl Fn() -> bool,
    ) -> io::Result<()> {
        let mut files = Vec::new();
        let closed = closed.into_iter().map(|it| (it, false));
        for (mut segment, is_busy) in closed.chain(open.into_iter().map(|it| (it, true))) {
            if is_stopping() {
                return Ok(());
            }
            if !is_busy && segment.last.is_none() {
                segment.last = Some(segment.last_time()?);
                // Sealing fails on a full disk, and old files must still be deleted then.
                match seal(&segment) {
                    Ok(sealed) => segment = sealed,
                    Err(error) => {
                        tracing::warn!("cannot compress {}: {error}", segment.path.display())
                    }
                }
            }
            let index_bytes = segment.index_path().metadata().map_or(0, |it| it.len());
            files.push(Kept {
                bytes: segment.path.metadata()?.len() + index_bytes,
                segment,
                is_busy,
            });
        }
        files.sort_by(|a, b| a.segment.cmp(&b.segment));
        let (now, notice) = (Timestamp::now(), (self.max_age / 10).min(MAX_NOTICE));
        let near = Self { max_age: self.max_age - notice, max_size: self.max_size / 10 * 9 };
        let mut under_notice = Vec::new();
        for (file, _) in near.past_limits(&files, now).into_iter().take_while(|_| !is_stopping()) {
            // On a full disk the notice cannot be stored, and files must still be deleted.
            let given = file.segment.give_notice().unwrap_or_default();
            under_notice.extend(given.filter(|&ago| ago < notice).map(|_| &file.segment));
        }
        // A gate that has been off for months has given no notice yet, so those files stay a little longer.
        let may_go = |(file, limit): &(&Kept, &str)| {
            *limit != MAX_AGE || !under_notice.contains(&&file.segment)
        };
        for (file, limit) in
            self.past_limits(&files, now).into_iter().filter(may_go).take_while(|_| !is_stopping())
        {
            fs::remove_file(&file.segment.path)?;
            _ = [file.segment.index_path(), file.segment.notice_path()].map(fs::remove_file);
            tracing::warn!("deleted {}, which was past {limit}", file.segment.path.display());
        }
        Ok(())
    }
}

/// The sealed file is whole and on disk before the plain one goes.
fn seal(plain: &Segment) -> io::Result<Segment> {
    let sealed = Segment::new(plain.folder(), plain.stream, plain.first, plain.last);
    let draft = plain.folder().join("sealing.draft");
    let compress = || {
        let file =
            OpenOptions::new().write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
        let mut encoder = zstd::Encoder::new(file, COMPRESSION_LEVEL)?;
        encoder.include_checksum(true)?;
        let mut lines = io::BufReader::with_capacity(1 << 20, fs::File::open(&plain.path)?);
        io::copy(&mut lines, &mut encoder)?;
        encoder.finish()?.sync_all()?;
        fs::rename(&draft, &sealed.path)
    };
    compress().inspect_err(|_| drop(fs::remove_file(&draft)))?;
    fs::remove_file(&plain.path).map(|()| sealed)
}
