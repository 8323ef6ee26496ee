//! Every client request that is being held, and what for.

use std::time::{Duration, Instant};

use foldhash::HashMap;
use parking_lot::Mutex;
use serde::Serialize;

use super::Gate;
use crate::http::refusal::Reason;
use crate::pacing::now;
use crate::target::Origin;

const SHARDS: usize = 16;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Wait {
    RobotsTxt,
    SamePage,
    Slot,
    DomainSlot,
    Pause,
    Hours,
    DailyLimit,
    Cluster,
}

impl Wait {
    pub const ALL: [Self; 8] = [
        Self::RobotsTxt,
        Self::SamePage,
        Self::Slot,
        Self::DomainSlot,
        Self::Pause,
        Self::Hours,
        Self::DailyLimit,
        Self::Cluster,
    ];

    /// For a refusal that is waited out.
    pub(super) fn of(reason: Reason) -> Self {
        match reason {
            Reason::OutsideHours => Self::Hours,
            Reason::DailyLimit => Self::DailyLimit,
            Reason::ClusterUnavailable => Self::Cluster,
            _ => Self::Slot,
        }
    }

    pub fn name(self) -> &'static str {
        [
            "robots_txt",
            "same_page",
            "slot",
            "domain_slot",
            "pause",
            "hours",
            "daily_limit",
            "cluster",
        ][self as usize]
    }

    /// It follows "waiting for".
    pub fn in_words(self) -> &'static str {
        match self {
            Self::RobotsTxt => "the site's robots.txt or tdmrep.json",
            Self::SamePage => "another fetch of the same page",
            Self::Slot => "a slot at the site",
            Self::DomainSlot => "a slot at the site's domain",
            Self::Pause => "the site's pause to end",
            Self::Hours => "the site's hours",
            Self::DailyLimit => "a daily limit to reset",
            Self::Cluster => "the cluster's server",
        }
    }
}

/// With when it arrived.
type Waiter = (Origin, Wait, Instant);

/// By any number that is unique while the request lasts.
#[derive(Default)]
pub struct Waiting([Mutex<HashMap<usize, Waiter>>; SHARDS]);

impl Waiting {
    pub(super) fn set(&self, key: usize, entry: Option<Waiter>) {
        // Keys are addresses, whose low bits are all alike.
        let shard = &mut *self.0[(key >> 12) % SHARDS].lock();
        match entry {
            Some(entry) => shard.insert(key, entry),
            None => shard.remove(&key),
        };
    }
}

/// The requests that wait at one host for one cause.
#[derive(Serialize)]
pub struct Held {
    pub host: String,
    pub cause: Wait,
    pub count: u64,
    /// Since the oldest arrived, in seconds.
    pub oldest: f64,
}

impl Gate {
    /// Oldest first.
    pub fn held(&self) -> Vec<Held> {
        let mut all = Vec::new();
        self.waiting.0.iter().for_each(|shard| all.extend(shard.lock().values().cloned()));
        let (policy, now) = (self.policy(), now());
        let mut groups = HashMap::<_, (u64, Duration)>::default();
        for (origin, wait, began) in &all {
            let host = origin.host().as_str();
            let is_paused = || self.pacer.pause(policy.settings.pace_key(host)).is_some();
            let cause = if matches!(wait, Wait::Slot | Wait::RobotsTxt) && is_paused() {
                Wait::Pause
            } else {
                *wait
            };
            let (count, oldest) = groups.entry((host, cause)).or_default();
            (*count, *oldest) = (*count + 1, now.saturating_duration_since(*began).max(*oldest));
        }
        let row = |((host, cause), (count, oldest)): ((&str, _), (_, Duration))| Held {
            host: host.into(),
            cause,
            count,
            oldest: oldest.as_secs_f64(),
        };
        let mut held: Vec<_> = groups.into_iter().map(row).collect();
        held.sort_by(|a, b| b.oldest.total_cmp(&a.oldest));
        held
    }
}
