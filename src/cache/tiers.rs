//! Memory over disk, kept in step.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::SystemTime;

use moka::policy::EvictionPolicy;
use parking_lot::{Mutex, MutexGuard};

use super::body::Content;
use super::disk::{Disk, Usage};
use super::entry::{Entry, MAX_VARIANTS, Url};
use super::lock::CacheLock;
use super::sessions::Sessions;
use crate::config;
use crate::store::StoreError;
use crate::target::{Host, Target};

const STRIPES: usize = 64;
/// A fetch that has seen more invalidations than this is not stored, to be safe.
const REMEMBERED: u64 = 4096;

/// Oldest first.
pub(super) type Variants = Arc<[Arc<Entry>]>;

pub struct Cache {
    memory: moka::sync::Cache<u64, Variants, foldhash::fast::RandomState>,
    pub(super) disk: Arc<Disk>,
    pub(super) lock: CacheLock,
    pub(super) sessions: Sessions,
    /// Each counts and orders the changes to its share of the URLs, so that a slow read of the
    /// disk cannot bring back an entry that was replaced meanwhile.
    stripes: [Mutex<u64>; STRIPES],
    /// A ring of the hashes last invalidated. `None` matches every URL.
    invalidated: Mutex<[Option<u64>; REMEMBERED as usize]>,
    invalidations: AtomicU64,
}

/// How many invalidations there had been when a fetch began.
#[derive(Clone, Copy)]
pub(super) struct Epoch(u64);

pub enum Purge {
    Url(Target),
    Host(Host),
    All,
}

impl Cache {
    pub async fn open(folder: &Path, settings: &config::Cache) -> anyhow::Result<Arc<Self>> {
        let memory = moka::sync::Cache::builder()
            .max_capacity(settings.memory_size.0)
            .weigher(|_, variants: &Variants| {
                variants.iter().map(|entry| entry.weight() as u32).sum::<u32>().max(100)
            })
            .eviction_policy(EvictionPolicy::lru())
            .build_with_hasher(Default::default());
        let (disk, last_logins) = Disk::open(folder, settings.disk_size.0).await?;
        Ok(Arc::new(Self {
            memory,
            disk,
            sessions: Sessions::new(last_logins),
            lock: CacheLock::default(),
            stripes: std::array::from_fn(|_| Mutex::default()),
            invalidated: Mutex::new([None; _]),
            invalidations: AtomicU64::new(0),
        }))
    }

    pub(super) fn note_login(&self, key: u64) {
        let now = SystemTime::now();
        self.sessions.note_login(key, now);
        self.disk.save_login(key, now);
    }

    fn change(&self, hash: u64) -> MutexGuard<'_, u64> {
        let mut changes = self.stripes[hash as usize % STRIPES].lock();
        *changes += 1;
        changes
    }

    pub(super) fn epoch(&self) -> Epoch {
        Epoch(self.invalidations.load(Relaxed))
    }

    fn note_invalidation(&self, hash: Option<u64>) {
        let mut invalidated = self.invalidated.lock();
        invalidated[(self.invalidations.fetch_add(1, Relaxed) % REMEMBERED) as usize] = hash;
    }

    fn may_have_invalidated(&self, hash: u64, Epoch(since): Epoch) -> bool {
        // The caller holds the URL's stripe, as does whoever invalidates it.
        if self.epoch().0 == since {
            return false;
        }
        let invalidated = self.invalidated.lock();
        let Epoch(now) = self.epoch();
        let matches = |at| invalidated[(at % REMEMBERED) as usize].is_none_or(|it| it == hash);
        now - since > REMEMBERED || (since..now).any(matches)
    }

    pub(super) fn may_hold(&self, hash: u64) -> bool {
        self.disk.bloom.load().may_hold(hash)
    }

    pub(super) fn in_memory(&self, hash: u64) -> Option<Variants> {
        self.memory.get(&hash)
    }

    pub(super) async fn on_disk(&self, target: &Target) -> Variants {
        let url = Url::of(target);
        let hash = url.hash;
        let changes = &self.stripes[hash as usize % STRIPES];
        let before = *changes.lock();
        let variants: Variants = self.disk.load(url).await.unwrap_or_default().into();
        let changes = changes.lock();
        if *changes == before && !variants.is_empty() {
            // Memory may also have entries that the disk had no room for.
            let known = self.memory.get(&hash).unwrap_or_default();
            let is_new =
                |new: &&Arc<Entry>| known.iter().all(|it| it.head.slot() != new.head.slot());
            self.remember(hash, variants.iter().filter(is_new).chain(&*known).cloned().collect());
        }
        variants
    }

    fn remember(&self, hash: u64, variants: Vec<Arc<Entry>>) {
        self.memory.insert(hash, variants[variants.len().saturating_sub(MAX_VARIANTS)..].into());
    }

    pub(super) fn put(&self, entry: Entry, epoch: Epoch) {
        let hash = entry.head.url.hash;
        let entry = Arc::new(entry);
        let _change = self.change(hash);
        if self.may_have_invalidated(hash, epoch) {
            if let Content::File(file) = &entry.content {
                self.disk.release(0, Some(file.path.clone()));
            }
            return;
        }
        let mut variants = self.others_in_memory(&entry);
        variants.push(entry.clone());
        self.remember(hash, variants);
        self.disk.bloom.load().add(hash);
        self.disk.save(entry);
    }

    fn others_in_memory(&self, entry: &Entry) -> Vec<Arc<Entry>> {
        let known = self.memory.get(&entry.head.url.hash).unwrap_or_default();
        known.iter().filter(|it| it.head.slot() != entry.head.slot()).cloned().collect()
    }

    pub(super) fn discard(&self, entry: &Entry) {
        let _change = self.change(entry.head.url.hash);
        self.memory.insert(entry.head.url.hash, self.others_in_memory(entry).into());
        self.disk.delete_slot(&entry.head).detach();
    }

    /// Returns how many entries the disk had. They are gone for good when this returns.
    pub async fn purge(&self, what: &Purge) -> Result<u64, StoreError> {
        let deleted = match what {
            Purge::Url(target) => {
                let hash = Url::hash_of(target);
                let _change = self.change(hash);
                self.note_invalidation(Some(hash));
                self.memory.invalidate(&hash);
                if !self.disk.may_have_row(hash) {
                    return Ok(0);
                }
                self.disk.delete_url(hash)
            }
            Purge::Host(_) | Purge::All => {
                let host = if let Purge::Host(host) = what { Some(host) } else { None };
                let changes: Vec<_> = (0..STRIPES as u64).map(|at| self.change(at)).collect();
                self.note_invalidation(None);
                let deleted = self.disk.delete_host(host.map(Host::to_string));
                drop(changes);
                for (hash, variants) in &self.memory {
                    let mut hosts = variants.iter().map(|it| it.head.url.origin.host());
                    if hosts.any(|it| host.is_none_or(|host| it == host)) {
                        self.memory.invalidate(&*hash);
                    }
                }
                deleted
            }
        };
        deleted.await
    }

    /// What is on disk, once every queued write is done.
    pub async fn usage(&self) -> Result<Usage, StoreError> {
        self.disk.usage().await
    }

    /// The bytes held in memory and on disk, without waiting for the disk.
    pub fn sizes(&self) -> [u64; 2] {
        self.memory.run_pending_tasks();
        [self.memory.weighted_size(), self.disk.bytes()]
    }
}
