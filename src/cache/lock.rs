//! The fetches under way, so that a second request for a page waits for the first.

use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::watch;

const SHARDS: usize = 64;
/// How long a page that could not be stored is not waited for again.
const PASS_FOR: Duration = Duration::from_mins(5);
const MAX_PASSES_PER_SHARD: usize = 256;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum LockStatus {
    /// Not yet: its body is on its way.
    Arriving,
    Stored,
    NotStorable,
    /// No answer came, or its client left.
    Lost,
}

pub struct CacheLock([Arc<Mutex<Shard>>; SHARDS]);

#[derive(Default)]
struct Shard {
    /// The channel is made by the first follower, so most flights have none.
    held: HashMap<u64, Option<watch::Sender<LockStatus>>>,
    hit_for_pass: HashMap<u64, Instant>,
}

/// The duty to tell followers how a fetch ended. Dropping it says `Lost`.
pub struct WritePermit {
    shard: Arc<Mutex<Shard>>,
    key: u64,
    status: LockStatus,
}

pub enum Role {
    Lead(WritePermit),
    Follow(watch::Receiver<LockStatus>),
    Alone,
}

impl Default for CacheLock {
    fn default() -> Self {
        Self(std::array::from_fn(|_| Arc::default()))
    }
}

impl CacheLock {
    /// Only a request that is about to be sent may lead: nobody waits for one that is itself waiting.
    pub fn join(&self, key: u64, may_lead: bool) -> Role {
        let shard = &self.0[key as usize % SHARDS];
        let Shard { held, hit_for_pass } = &mut *shard.lock();
        match held.entry(key) {
            Entry::Vacant(place) if may_lead => {
                place.insert(None);
                Role::Lead(WritePermit { shard: shard.clone(), key, status: LockStatus::Lost })
            }
            Entry::Occupied(flight)
                if hit_for_pass.get(&key).is_none_or(|since| since.elapsed() > PASS_FOR) =>
            {
                Role::Follow(
                    flight
                        .into_mut()
                        .get_or_insert_with(|| watch::Sender::new(LockStatus::Lost))
                        .subscribe(),
                )
            }
            _ => Role::Alone,
        }
    }
}

impl WritePermit {
    pub fn progress(&self) {
        if let Some(followers) = self.shard.lock().held.get_mut(&self.key) {
            followers
                .get_or_insert_with(|| watch::Sender::new(LockStatus::Lost))
                .send_replace(LockStatus::Arriving);
        }
    }

    pub fn release(mut self, status: LockStatus) {
        self.status = status;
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
