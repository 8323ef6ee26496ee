//! Keeps each host's pace across every crawler.
//!
//! `rate`, `pause` and `queue` are pure and take `now`: `rate` knows when a request may go, and
//! `queue` knows whose turn it is. `pacer` and `reservation` add the locks, the timers and the
//! database. A request holds a `Permit`.

mod fleet;
mod pace;
mod pacer;
mod pause;
mod permit;
mod queue;
mod rate;
mod reservation;
mod saved;
mod status;

pub use pace::{Clock, Pace, Quota};
pub use pacer::Pacer;
pub use permit::Permit;
pub use reservation::{CommitOutcome, Progress};
pub use status::{HostState, Load};

#[cfg(test)]
mod tests;

/// The monotonic clock, which tests can pause.
pub fn now() -> std::time::Instant {
    tokio::time::Instant::now().into_std()
}
