//! Keeps each host's pace across every crawler.
//!
//! `ledger`, `pause` and `queue` are pure and take `now`. The ledger knows when a request may
//! go; the queue knows only whose turn it is, and asks the ledger the rest. `pacer` and `turn`
//! add the locks, the timers and the database.

mod fleet;
mod ledger;
mod pace;
mod pacer;
mod pause;
mod queue;
mod saved;
mod status;
mod turn;

pub use pace::{Clock, Pace, Quota};
pub use pacer::Pacer;
pub use status::{HostState, Load};
pub use turn::{Clearing, Progress, Turn};

#[cfg(test)]
mod tests;

/// The monotonic clock, which tests can pause.
pub fn now() -> std::time::Instant {
    tokio::time::Instant::now().into_std()
}
