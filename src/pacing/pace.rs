//! What a request must wait for.

use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

/// How many clocks one request can wait on. Raise it to give a request another.
const MAX_CLOCKS: usize = 4;

/// One of a host's clocks: the time of the last request of some kind. policy/pace.rs chooses
/// a request's clocks, and the pacer treats them all alike. The numbers are stored, so they never change.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Clock(u64);

impl Clock {
    pub fn number(self) -> u64 {
        self.0
    }

    /// For the operator's delay.
    pub const OPERATOR: Self = Self(1);
    /// For the delay that a permission sets. At a domain, for any delay that is shorter than the domain's.
    pub const PERMISSION: Self = Self(2);
    /// Keeps permitted requests and ordinary ones apart from each other.
    pub const MIXED: Self = Self(3);

    /// For a robots.txt group: FNV-1a of its name. A collision would only slow both groups.
    pub fn group(name: &[u8]) -> Self {
        let step = |hash: u64, byte: &u8| {
            (hash ^ u64::from(byte.to_ascii_lowercase())).wrapping_mul(0x100_0000_01b3)
        };
        Self(name.iter().fold(0xcbf2_9ce4_8422_2325, step))
    }
}

/// The clocks that a request stamps, the gap it keeps on each, and how many may be in flight.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Pace {
    gaps: [(Clock, Duration); MAX_CLOCKS],
    len: u8,
    pub max_in_flight: u32,
}

impl Pace {
    pub fn new(max_in_flight: u32) -> Self {
        Self { gaps: Default::default(), len: 0, max_in_flight }
    }

    pub fn with(mut self, clock: Clock, delay: Duration) -> Self {
        self.gaps[usize::from(self.len)] = (clock, delay);
        self.len += 1;
        self
    }

    pub fn gaps(&self) -> &[(Clock, Duration)] {
        &self.gaps[..usize::from(self.len)]
    }

    pub fn longest(&self) -> Duration {
        self.gaps().iter().map(|&(_, delay)| delay).max().unwrap_or_default()
    }

    /// Equal for paces with the same clocks.
    pub(super) fn clocks(&self) -> u64 {
        self.gaps().iter().fold(0, |all, (clock, _)| all.rotate_left(7) ^ clock.0)
    }

    /// The same clocks with other delays.
    pub(super) fn map(mut self, delay_for: impl Fn(Clock, Duration) -> Duration) -> Self {
        for (clock, delay) in &mut self.gaps[..usize::from(self.len)] {
            *delay = delay_for(*clock, *delay);
        }
        self
    }
}

/// Whom a request takes its turn as. Waiting flows share a site's slots by weight.
#[derive(Debug, Clone)]
pub struct Flow {
    pub name: Arc<str>,
    pub weight: NonZeroU32,
}

impl From<&str> for Flow {
    fn from(name: &str) -> Self {
        Self { name: name.into(), weight: NonZeroU32::MIN }
    }
}

/// A daily limit, and the end of the day that is running.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Quota {
    pub limit: u32,
    pub day_ends: Timestamp,
}

/// The limits that a request counts towards.
#[derive(Debug, Clone, Copy, Default)]
pub struct Quotas {
    pub site: Option<Quota>,
    pub crawler: Option<Quota>,
}
