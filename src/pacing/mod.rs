//! Keeps each host's pace across every crawler.
//!
//! `rate`, `pause` and `queue` are pure and take `now`. The ledger knows when a request may
//! go; the queue knows only whose turn it is, and asks the ledger the rest. `pacer` and `turn`
//! add the locks, the timers and the database.

mod fleet;
mod pace;
mod pacer;
mod pause;
mod permit;
mod queue;
mod rate;
mod saved;
mod status;

pub use pace::{Clock, Pace, Quota};
pub use pacer::Pacer;
pub use permit::{CommitOutcome, Permit, Progress};
pub use status::{HostState, Load};

#[cfg(test)]
mod tests;

/// The monotonic clock, which tests can pause.
pub fn now() -> std::time::Instant {
    tokio::time::Instant::now().into_std()
}
