//! The cache on disk: an SQLite index that also holds small bodies, and a file for each large one.
//! All of it runs on the index's own thread, or on a blocking one.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::time::{Duration, SystemTime};

use arc_swap::ArcSwap;
use rusqlite::{Connection, OpenFlags, OptionalExtension, Params};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::bloom::BloomFilter;
use super::body::{BodyFile, Content};
use super::entry::{Entry, Head, MAX_VARIANTS, Url};
use super::sessions::Logins;
use crate::store::{Pending, Store, WhenDamaged};

const SCHEMA: &str = "
    PRAGMA auto_vacuum = FULL;
    PRAGMA journal_mode = WAL;
    PRAGMA journal_size_limit = 4000000;
    PRAGMA synchronous = NORMAL;
    CREATE TABLE IF NOT EXISTS entries (
        url INTEGER NOT NULL,
        slot INTEGER NOT NULL,
        host TEXT NOT NULL,
        used INTEGER NOT NULL,
        size INTEGER NOT NULL,
        file TEXT,
        length INTEGER NOT NULL,
        checksum INTEGER NOT NULL,
        head BLOB NOT NULL,
        body BLOB NOT NULL
    );
    CREATE INDEX IF NOT EXISTS by_url ON entries (url, slot, size);
    CREATE INDEX IF NOT EXISTS by_use ON entries (used);
    CREATE INDEX IF NOT EXISTS by_host ON entries (host);
    CREATE INDEX IF NOT EXISTS by_file ON entries (file) WHERE file IS NOT NULL;
    CREATE TABLE IF NOT EXISTS logins (key INTEGER PRIMARY KEY, nanosecond INTEGER NOT NULL);
    PRAGMA user_version = 2;
";

/// What a row and its indexes take beyond its content.
const ROW_OVERHEAD: u64 = 300;
/// With more than this waiting to be written, new entries stay in memory alone.
const MAX_QUEUED_BYTES: u64 = 32 << 20;
/// Left free for the journal: this much, or a twentieth of the disk if that is less.
const KEEP_FREE: u64 = 1 << 30;
/// Updating `used` on every hit would cost more than exact LRU order is worth.
const TOUCH_AFTER_SECONDS: i64 = 600;
const SAVE_COUNTERS: usize = 1024;

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Usage {
    pub entries: u64,
    pub bytes: u64,
}

pub struct Disk {
    store: Store,
    bodies: PathBuf,
    pub limit: u64,
    pub bloom: ArcSwap<BloomFilter>,
    used: AtomicU64,
    queued: AtomicU64,
    /// How many saves are queued, by URL hash. A rescan drops their URLs from the Bloom filter.
    queued_saves: [AtomicU32; SAVE_COUNTERS],
    /// Bytes in body files that are still being written.
    reserved: AtomicU64,
    /// Body files are numbered upward from the start time, in microseconds.
    first_file: u64,
    next_file: AtomicU64,
    is_short_of_space: AtomicBool,
}

fn now() -> i64 {
    jiff::Timestamp::now().as_second()
}

/// The first release left most headers out of its keys, so none of its entries can be trusted.
/// Their body files are then deleted as orphans.
fn discard_if_unversioned(index: &Path) -> io::Result<()> {
    let version = Connection::open_with_flags(index, OpenFlags::SQLITE_OPEN_READ_WRITE)
        .and_then(|it| it.pragma_query_value(None, "user_version", |row| row.get::<_, u32>(0)));
    // Closing the connection has merged the write-ahead log, so only this file is left.
    if version == Ok(0) { fs::remove_file(index) } else { Ok(()) }
}

fn load_logins(database: &Connection) -> rusqlite::Result<Logins> {
    let login = |row: &rusqlite::Row| {
        let (key, nanosecond): (i64, i64) = row.try_into()?;
        Ok((key as u64, SystemTime::UNIX_EPOCH + Duration::from_nanos(nanosecond as u64)))
    };
    database.prepare("SELECT key, nanosecond FROM logins")?.query_map((), login)?.collect()
}

/// After a 304, only the head is new. If a row keeps its size, SQLite writes only the pages that changed.
/// Returns false if there is no row with the same body and a head of the same length.
fn update_head(
    database: &Connection,
    (url, slot): (i64, i64),
    head: &[u8],
    checksum_with: impl Fn(&[u8]) -> i64,
) -> rusqlite::Result<bool> {
    let select =
        "SELECT rowid, checksum, head FROM entries WHERE url = ? AND slot = ? AND file IS NULL";
    let row: Option<(i64, i64, Vec<u8>)> =
        database.prepare_cached(select)?.query_row((url, slot), |it| it.try_into()).optional()?;
    let fits =
        |(_, sum, old): &(_, i64, Vec<u8>)| old.len() == head.len() && checksum_with(old) == *sum;
    let Some((id, ..)) = row.filter(fits) else { return Ok(false) };
    let update = "UPDATE entries SET used = ?, checksum = ?, head = ? WHERE rowid = ?";
    database.prepare_cached(update)?.execute((now(), checksum_with(head), head, id)).map(|_| true)
}

impl Disk {
    /// Also returns the time of each login that was saved.
    pub async fn open(folder: &Path, limit: u64) -> anyhow::Result<(Arc<Self>, Logins)> {
        fs::create_dir_all(folder.join("bodies"))?;
        discard_if_unversioned(&folder.join("index.db"))?;
        let first_file = jiff::Timestamp::now().as_microsecond() as u64;
        let disk = Arc::new(Self {
            store: Store::with_schema(&folder.join("index.db"), SCHEMA, WhenDamaged::Discard)?,
            bodies: folder.join("bodies"),
            limit,
            bloom: ArcSwap::from_pointee(BloomFilter::unknown()),
            used: AtomicU64::new(0),
            queued: AtomicU64::new(0),
            queued_saves: [const { AtomicU32::new(0) }; _],
            reserved: AtomicU64::new(0),
            first_file,
            next_file: AtomicU64::new(first_file),
            is_short_of_space: AtomicBool::new(false),
        });
        let logins = match disk.run(|_, database| load_logins(database)).await {
            // The store has begun a new index, which has no pages for a login to affect.
            Err(error) if error.is_damage => Logins::default(),
            loaded => loaded?,
        };
        // In the background, so that the gate can start serving.
        disk.run(Self::rescan).detach();
        disk.run(Self::delete_orphans).detach();
        Ok((disk, logins))
    }

    pub fn run<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self, &Connection) -> rusqlite::Result<T> + Send + 'static,
    ) -> Pending<T> {
        let disk = self.clone();
        self.store.run(move |database| work(&disk, database))
    }

    /// Rebuilds the Bloom filter and the total size from the rows, and evicts what is over the limit.
    pub fn rescan(&self, database: &Connection) -> rusqlite::Result<()> {
        let mut select = database.prepare("SELECT url, size FROM entries INDEXED BY by_url")?;
        let rows: Vec<(i64, i64)> =
            select.query_map((), |row| row.try_into())?.collect::<Result<_, _>>()?;
        let bloom = BloomFilter::for_about(rows.len());
        rows.iter().for_each(|&(url, _)| bloom.add(url as u64));
        self.bloom.store(bloom.into());
        self.used.store(rows.iter().map(|&(_, size)| size as u64).sum(), Relaxed);
        self.evict(database)
    }

    /// A crash can leave a file that no row names.
    fn delete_orphans(&self, database: &Connection) -> rusqlite::Result<()> {
        let mut select = database.prepare("SELECT file FROM entries WHERE file IS NOT NULL")?;
        let named: HashSet<String> =
            select.query_map((), |row| row.get(0))?.collect::<Result<_, _>>()?;
        for file in fs::read_dir(&self.bodies).into_iter().flatten().flatten() {
            let name = file.file_name().to_string_lossy().into_owned();
            let of_this_run = self.first_file..self.next_file.load(Relaxed);
            let is_ours = name.parse().is_ok_and(|number| of_this_run.contains(&number));
            if !is_ours && !named.contains(&name) {
                _ = fs::remove_file(file.path());
            }
        }
        Ok(())
    }

    /// Oldest first. Rows that fail their checksum are left out.
    pub fn load(self: &Arc<Self>, url: Url) -> Pending<Vec<Arc<Entry>>> {
        self.run(move |disk, database| {
            let select = "SELECT file, length, checksum, head, body FROM entries WHERE url = ? ORDER BY rowid";
            let mut select = database.prepare_cached(select)?;
            let rows = select.query_map([url.hash as i64], |row| Ok(disk.entry_in(row, &url)))?;
            let entries = rows.filter_map(Result::transpose).collect();
            let touch = "UPDATE entries SET used = ?1 WHERE url = ?2 AND used < ?1 - ?3";
            database.prepare_cached(touch)?.execute((now(), url.hash as i64, TOUCH_AFTER_SECONDS))?;
            entries
        })
    }

    fn entry_in(&self, row: &rusqlite::Row, url: &Url) -> Option<Arc<Entry>> {
        type Columns = (Option<String>, i64, i64, Vec<u8>, Vec<u8>);
        let (file, length, checksum, head, body): Columns = row.try_into().ok()?;
        // The stored checksum is the head's XOR the body's, so it covers both.
        let checksum = checksum as u64 ^ xxh3_64_with_seed(&head, length as u64);
        let content = match file.map(|name| self.bodies.join(name)) {
            Some(path) => Content::File(BodyFile::new(path, length as u64, checksum).into()),
            None => (xxh3_64(&body) == checksum).then(|| Content::Memory(body.into()))?,
        };
        Some(Entry::new(Head::from_bytes(url, &head)?, content).into())
    }

    pub fn save(self: &Arc<Self>, entry: Arc<Entry>) {
        let weight = entry.weight() as u64;
        let is_backed_up = self.queued.load(Relaxed) > MAX_QUEUED_BYTES;
        if is_backed_up && matches!(entry.content, Content::Memory(_)) {
            // It is not saved, but the row that it replaces must still go.
            return self.delete_slot(&entry.head).detach();
        }
        self.queued.fetch_add(weight, Relaxed);
        self.queued_saves(entry.head.url.hash).fetch_add(1, Relaxed);
        let save = move |disk: &Self, database: &Connection| {
            disk.queued.fetch_sub(weight, Relaxed);
            let inserted = disk.insert(database, &entry);
            disk.queued_saves(entry.head.url.hash).fetch_sub(1, Release);
            inserted
        };
        self.run(save).detach();
    }

    fn queued_saves(&self, hash: u64) -> &AtomicU32 {
        &self.queued_saves[hash as usize % SAVE_COUNTERS]
    }

    /// Whether the URL may have a row, now or once the queued saves are written.
    pub fn may_have_row(&self, hash: u64) -> bool {
        // In this order, because a save adds its URL to the filter before it leaves the count.
        self.queued_saves(hash).load(Acquire) > 0 || self.bloom.load().may_hold(hash)
    }

    /// Marks an entry's row as used, so that hits in memory count against eviction too.
    pub fn touch(self: &Arc<Self>, entry: &Entry, now: SystemTime) {
        let now = now.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs() as i64;
        let if_due = |last| (now - last >= TOUCH_AFTER_SECONDS).then_some(now);
        let claimed = entry.touched_at.try_update(Relaxed, Relaxed, if_due);
        if claimed.is_ok() {
            let touch = "UPDATE entries SET used = ? WHERE url = ? AND slot = ?";
            let values = (now, entry.head.url.hash as i64, entry.head.slot() as i64);
            self.run(move |_, database| database.prepare_cached(touch)?.execute(values)).detach();
        }
    }

    fn insert(&self, database: &Connection, entry: &Entry) -> rusqlite::Result<()> {
        let Entry { head, content, .. } = entry;
        let url = head.url.hash as i64;
        let slot = head.slot() as i64;
        let (file, body_checksum) = match content {
            Content::Memory(body) => (None, xxh3_64(body)),
            Content::File(it) => (it.path.file_name().and_then(|name| name.to_str()), it.checksum),
        };
        let (host, head) = (head.url.origin.host().as_str(), head.to_bytes());
        let checksum_with =
            |head: &[u8]| (body_checksum ^ xxh3_64_with_seed(head, content.len())) as i64;
        if file.is_none() && update_head(database, (url, slot), &head, checksum_with)? {
            return Ok(());
        }
        let replaced = "url = ?1 AND (slot = ?2 OR rowid NOT IN (SELECT rowid FROM entries WHERE url = ?1 AND slot != ?2 ORDER BY rowid DESC LIMIT ?3))";
        self.delete(database, replaced, (url, slot, MAX_VARIANTS as i64 - 1), file)?;
        self.bloom.load().add(url as u64);
        if file.is_none() && self.check_space().is_err() {
            return Ok(());
        }
        let body = content.in_memory();
        let length = content.len() as i64;
        let checksum = checksum_with(&head);
        // SQLite's pages are never quite full.
        let slack = (body.len() as u64).min(4096) / 2;
        let size = content.len() + slack + head.len() as u64 + ROW_OVERHEAD;
        let row = (url, slot, host, now(), size as i64, file, length, checksum, head, body);
        let insert = "INSERT INTO entries VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)";
        database.prepare_cached(insert)?.execute(row)?;
        self.used.fetch_add(size, Relaxed);
        if self.bloom.load().is_crowded() { self.rescan(database) } else { self.evict(database) }
    }

    fn evict(&self, database: &Connection) -> rusqlite::Result<()> {
        let least_recent = "rowid = (SELECT rowid FROM entries ORDER BY used LIMIT 1)";
        while self.used.load(Relaxed) > self.limit {
            if self.delete(database, least_recent, (), None)? == 0 {
                self.used.store(0, Relaxed);
            }
        }
        Ok(())
    }

    /// Deletes rows and their files, except `kept_file`, which a new row is about to use.
    fn delete(
        &self,
        database: &Connection,
        condition: &str,
        values: impl Params,
        kept_file: Option<&str>,
    ) -> rusqlite::Result<u64> {
        let delete = format!("DELETE FROM entries WHERE {condition} RETURNING size, file");
        let mut delete = database.prepare_cached(&delete)?;
        let mut count = 0;
        for row in delete.query_map(values, |row| <(i64, Option<String>)>::try_from(row))? {
            let (size, file) = row?;
            self.used.store(self.used.load(Relaxed).saturating_sub(size as u64), Relaxed);
            let unwanted = file.filter(|name| Some(name.as_str()) != kept_file);
            if let Some(name) = unwanted.filter(|name| name.parse::<u64>().is_ok()) {
                _ = fs::remove_file(self.bodies.join(name));
            }
            count += 1;
        }
        Ok(count)
    }

    pub fn save_login(self: &Arc<Self>, key: u64, at: SystemTime) {
        let nanosecond = at.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_nanos();
        let row = (key as i64, nanosecond as i64);
        let save = "REPLACE INTO logins VALUES (?, ?)";
        self.run(move |_, database| database.execute(save, row)).detach();
    }

    pub fn delete_slot(self: &Arc<Self>, head: &Head) -> Pending<u64> {
        let values = (head.url.hash as i64, head.slot() as i64);
        self.run(move |disk, database| disk.delete(database, "url = ? AND slot = ?", values, None))
    }

    pub fn delete_url(self: &Arc<Self>, hash: u64) -> Pending<u64> {
        self.run(move |disk, database| disk.delete(database, "url = ?", [hash as i64], None))
    }

    /// With no host, everything.
    pub fn delete_host(self: &Arc<Self>, host: Option<String>) -> Pending<u64> {
        self.run(move |disk, database| match host {
            Some(host) => disk.delete(database, "host = ?", [host], None),
            None => disk.delete(database, "true", (), None),
        })
    }

    pub fn usage(self: &Arc<Self>) -> Pending<Usage> {
        self.run(|disk, database| {
            let entries: i64 =
                database.query_row("SELECT count(*) FROM entries", (), |row| row.get(0))?;
            Ok(Usage { entries: entries as u64, bytes: disk.used.load(Relaxed) })
        })
    }

    pub fn bytes(&self) -> u64 {
        self.used.load(Relaxed)
    }

    fn check_space(&self) -> io::Result<()> {
        let volume = rustix::fs::statvfs(&self.bodies)?;
        let free = volume.f_bavail.saturating_mul(volume.f_frsize);
        let all = volume.f_blocks.saturating_mul(volume.f_frsize);
        let is_short = free < KEEP_FREE.min(all / 20);
        let was_short = self.is_short_of_space.swap(is_short, Relaxed);
        if is_short && !was_short {
            tracing::warn!("the disk is nearly full, so responses are cached in memory alone");
        }
        if is_short { Err(io::ErrorKind::StorageFull.into()) } else { Ok(()) }
    }

    pub fn new_body_file(&self) -> io::Result<(PathBuf, File)> {
        let path = self.bodies.join(self.next_file.fetch_add(1, Relaxed).to_string());
        File::create_new(&path).map(|file| (path, file))
    }

    /// Files that are being written may take half of the limit. Call `release` even if this fails.
    pub fn reserve(&self, bytes: u64) -> io::Result<()> {
        if self.reserved.fetch_add(bytes, Relaxed) + bytes > self.limit / 2 {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        self.check_space()
    }

    pub fn release(self: &Arc<Self>, bytes: u64, unwanted: Option<PathBuf>) {
        self.reserved.fetch_sub(bytes, Relaxed);
        if let Some(path) = unwanted {
            self.run(|_, _| Ok(fs::remove_file(path).is_ok())).detach();
        }
    }
}
