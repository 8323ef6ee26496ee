//! Keeps each site's pace across every crawler.
//!
//! The pure part takes `now`. `rate` knows when a request may go, and `queue` knows whose turn it
//! is. `answer` turns what a site says into a `pause` or into `feedback`. `pacer`, `limiter` and
//! `reservation` add the locks, the timers and the database. A request holds a `Permit`.

mod answer;
mod cause;
mod feedback;
mod fleet;
mod limiter;
mod pace;
mod pacer;
mod pause;
mod permit;
mod queue;
mod rate;
mod reservation;
mod saved;
mod status;

pub use answer::{Answer, Paused};
pub use cause::{Cause, CauseKind};
pub use feedback::Slowdown;
pub use pace::{Clock, Flow, Pace, Quota, Quotas};
pub use pacer::Pacer;
pub use permit::Permit;
pub use queue::FAR_OFF;
pub use reservation::{CommitOutcome, DIAL_AHEAD, Progress, Reservation};
pub use status::{HostState, Load};

#[cfg(test)]
mod tests;

/// The monotonic clock, which tests can pause.
pub fn now() -> std::time::Instant {
    tokio::time::Instant::now().into_std()
}
