//! Keeps the records that a stopping gate could not write, in a temporary folder, for the next gate.

use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use jiff::SignedDuration;
use xxhash_rust::xxh3::xxh3_64;

use super::files::{Segment, Stream, time_of};
use crate::store::write_atomically;

/// Several, since any of them may be on the disk that is full. The first outlasts a reboot.
const TEMPORARY: [&str; 3] = ["/var/tmp", "/tmp", "/dev/shm"];

/// Where this journal's records may be put, best first.
fn places(journal: &Path) -> impl Iterator<Item = PathBuf> {
    let state = journal.parent().and_then(|it| it.canonicalize().ok()).unwrap_or(journal.into());
    let name = format!("crawlgate-journal-{:016x}", xxh3_64(state.as_os_str().as_bytes()));
    let chosen = std::env::var_os("TMPDIR").map(PathBuf::from).filter(|it| it.is_absolute());
    // $TMPDIR comes last, because the next gate may have another.
    TEMPORARY.map(PathBuf::from).into_iter().chain(chosen).map(move |it| it.join(&name))
}

/// Anyone can make a folder of that name, to read records or to plant some.
fn is_private(folder: &Path) -> bool {
    let user = rustix::process::geteuid().as_raw();
    let Ok(metadata) = folder.symlink_metadata() else { return false };
    metadata.is_dir() && metadata.uid() == user && metadata.mode() & 0o077 == 0
}

/// The folders in which records of this journal are waiting.
pub fn spilled(journal: &Path) -> impl Iterator<Item = PathBuf> {
    places(journal).filter(|it| is_private(it) && Segment::list(it).is_ok_and(|it| !it.is_empty()))
}

/// Returns the file, unless no place would take it.
pub(super) fn save(journal: &Path, stream: Stream, lines: &[u8]) -> Option<PathBuf> {
    places(journal).find_map(|folder| {
        _ = DirBuilder::new().mode(0o700).create(&folder);
        let saved = is_private(&folder).then(|| add_file(&folder, stream, lines))?;
        saved.inspect_err(|_| drop(fs::remove_dir(&folder))).ok()
    })
}

/// Moves what earlier gates saved into the journal. What cannot be moved stays for the next start.
pub(super) fn restore(journal: &Path) {
    for folder in spilled(journal) {
        let move_files = || {
            for saved in Segment::list(&folder)? {
                fs::create_dir_all(saved.stream.folder(journal))?;
                add_file(&saved.stream.folder(journal), saved.stream, &fs::read(&saved.path)?)?;
                fs::remove_file(&saved.path)?;
            }
            fs::remove_dir(&folder)
        };
        if let Err(error) = move_files() {
            tracing::error!("cannot move {} into the journal: {error}", folder.display());
        }
    }
}

fn add_file(folder: &Path, stream: Stream, lines: &[u8]) -> io::Result<PathBuf> {
    let taken = Segment::list(folder)?;
    let mut first = time_of(lines).unwrap_or_default();
    // The write that failed may have left a file under this very time.
    while taken.iter().any(|it| (it.first, it.stream) == (first, stream)) {
        first -= SignedDuration::from_micros(1);
    }
    let path = Segment::new(folder, stream, first, None).path;
    write_atomically(&path, lines, 0o600).map(|()| path)
}
