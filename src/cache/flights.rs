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
const MOST_PASSES_PER_SHARD: usize = 256;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Landing {
    /// Not yet: its body is on its way.
    Arriving,
    Stored,
    NotStorable,
    /// No answer came, or its client left.
    Lost,
}

pub struct Flights([Arc<Mutex<Shard>>; SHARDS]);

#[derive(Default)]
struct Shard {
    /// The channel is made by the first follower, so most flights have none.
    flying: HashMap<u64, Option<watch::Sender<Landing>>>,
    passes: HashMap<u64, Instant>,
}

/// The duty to tell followers how a fetch ended. Dropping it says `Lost`.
pub struct Lead {
    shard: Arc<Mutex<Shard>>,
    key: u64,
    landing: Landing,
}

pub enum Role {
    Lead(Lead),
    Follow(watch::Receiver<Landing>),
    Alone,
}

impl Default for Flights {
    fn default() -> Self {
        Self(std::array::from_fn(|_| Arc::default()))
    }
}

impl Flights {
    /// Only a request that is about to be sent may lead: nobody waits for one that is itself waiting.
    pub fn join(&self, key: u64, may_lead: bool) -> Role {
        let shard = &self.0[key as usize % SHARDS];
        let Shard { flying, passes } = &mut *shard.lock();
        match flying.entry(key) {
            Entry::Vacant(place) if may_lead => {
                place.insert(None);
                Role::Lead(Lead { shard: shard.clone(), key, landing: Landing::Lost })
            }
            Entry::Occupied(flight)
                if passes.get(&key).is_none_or(|since| since.elapsed() > PASS_FOR) =>
            {
                Role::Follow(
                    flight
                        .into_mut()
                        .get_or_insert_with(|| watch::Sender::new(Landing::Lost))
                        .subscribe(),
                )
            }
            _ => Role::Alone,
        }
    }
}

impl Lead {
    pub fn progress(&self) {
        if let Some(followers) = self.shard.lock().flying.get_mut(&self.key) {
            followers
                .get_or_insert_with(|| watch::Sender::new(Landing::Lost))
                .send_replace(Landing::Arriving);
        }
    }

    pub fn land(mut self, landing: Landing) {
        self.landing = landing;
    }
}

impl Drop for Lead {
    fn drop(&mut self) {
        let mut shard = self.shard.lock();
        if let Some(Some(followers)) = shard.flying.remove(&self.key) {
            followers.send_replace(self.landing);
            if self.landing == Landing::NotStorable {
                if shard.passes.len() >= MOST_PASSES_PER_SHARD {
                    shard.passes.clear();
                }
                shard.passes.insert(self.key, Instant::now());
            }
        }
        if self.landing == Landing::Stored {
            shard.passes.remove(&self.key);
        }
    }
}
