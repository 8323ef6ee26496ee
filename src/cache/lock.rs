//! The fetches under way, so that a second request for a page waits for the first.

use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::watch;

const SHARDS: usize = 64;
/// After a page proves not storable, requests for it skip the lock for this long.
const PASS_FOR: Duration = Duration::from_mins(5);
const MAX_PASSES_PER_SHARD: usize = 256;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum LockStatus {
    /// The body is still streaming in.
    Arriving,
    Stored,
    NotStorable,
    /// No answer came, or its client left.
    Lost,
}

pub struct CacheLock([Arc<Mutex<Shard>>; SHARDS]);

#[derive(Default)]
struct Shard {
    /// The channel is made by the first follower, so most locks have none.
    held: HashMap<u64, Option<watch::Sender<LockStatus>>>,
    hit_for_pass: HashMap<u64, Instant>,
}

/// Held by the request that fetches a page. Dropping it reports `Lost` to the followers.
pub struct WritePermit {
    shard: Arc<Mutex<Shard>>,
    key: u64,
    status: LockStatus,
}

pub enum Locked {
    Write(WritePermit),
    Follow(watch::Receiver<LockStatus>),
    Bypass,
}

impl Default for CacheLock {
    fn default() -> Self {
        Self(std::array::from_fn(|_| Arc::default()))
    }
}

impl CacheLock {
    /// Only a request that is about to be sent may write, so nobody waits for one that is queued.
    pub fn acquire(&self, key: u64, may_write: bool) -> Locked {
        let shard = &self.0[key as usize % SHARDS];
        let Shard { held, hit_for_pass } = &mut *shard.lock();
        let may_follow = || hit_for_pass.get(&key).is_none_or(|since| since.elapsed() > PASS_FOR);
        match held.entry(key) {
            Entry::Vacant(entry) if may_write => {
                entry.insert(None);
                Locked::Write(WritePermit { shard: shard.clone(), key, status: LockStatus::Lost })
            }
            Entry::Occupied(it) if may_follow() => {
                Locked::Follow(channel(it.into_mut()).subscribe())
            }
            _ => Locked::Bypass,
        }
    }
}

fn channel(followers: &mut Option<watch::Sender<LockStatus>>) -> &watch::Sender<LockStatus> {
    followers.get_or_insert_with(|| watch::Sender::new(LockStatus::Lost))
}

/// Ends the lock, if the request holds it, and reports `status` to the followers.
pub fn release(permit: Option<WritePermit>, status: LockStatus) {
    if let Some(mut permit) = permit {
        permit.status = status;
    }
}

impl WritePermit {
    pub fn progress(&self) {
        if let Some(followers) = self.shard.lock().held.get_mut(&self.key) {
            channel(followers).send_replace(LockStatus::Arriving);
        }
    }
}

impl Drop for WritePermit {
    fn drop(&mut self) {
        let mut shard = self.shard.lock();
        if let Some(Some(followers)) = shard.held.remove(&self.key) {
            followers.send_replace(self.status);
            if self.status == LockStatus::NotStorable {
                if shard.hit_for_pass.len() >= MAX_PASSES_PER_SHARD {
                    shard.hit_for_pass.clear();
                }
                shard.hit_for_pass.insert(self.key, Instant::now());
            }
        }
        if self.status == LockStatus::Stored {
            shard.hit_for_pass.remove(&self.key);
        }
    }
}
