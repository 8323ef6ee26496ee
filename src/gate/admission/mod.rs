//! Admission as a state machine with no I/O: what a request must do next before it may be sent.
//!
//! ARCHITECTURE.md draws the states. The machine owns the request's permit `P` and its connection
//! `C`, and keeps three promises:
//!
//! - Every wait leads back to `Judging`, so what is sent was judged after its last wait.
//! - A request that is `Held` or `Following` has no permit and no connection.
//! - No wait outlasts the one deadline.

use std::time::{Duration, Instant};

#[cfg(test)]
mod tests;

/// Hours and days pass on the wall clock, which can jump, so a long hold is judged again this often.
const MAX_HOLD: Duration = Duration::from_secs(60);
const MIN_HOLD: Duration = Duration::from_millis(10);
/// A site may close every connection at once, so a replacement is not itself replaced sooner than this.
const MIN_REDIAL_INTERVAL: Duration = Duration::from_millis(500);
/// How long past its deadline a request that has its slot may still try to commit.
const COMMIT_GRACE: Duration = Duration::from_secs(1);

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum State {
    /// Ask policy and the cache, and join the host's queue.
    Judging,
    /// Wait out a refusal that will pass, such as the site's closed hours.
    Held {
        until: Instant,
    },
    /// Wait for another request's fetch of the same page.
    Following,
    /// Wait for the slot, or with `dial_ahead` until shortly before it.
    Queued {
        dial_ahead: bool,
    },
    /// Get a connection, from the pool or by dialling.
    Dialling {
        is_granted: bool,
    },
    /// Count the request, and make its slot final.
    Committing,
    /// Write the request now.
    Admitted,
    TimedOut,
    /// The slot has come, and the dial for it has failed.
    DialFailed,
}

pub enum Event<C, E> {
    Allowed {
        is_granted: bool,
        connection: Fitness,
    },
    /// It is refused for now. A client that obeys Retry-After `may_give_up` a hopeless wait at once.
    Deferred {
        retry_after: Duration,
        may_give_up: bool,
    },
    /// Another request is fetching the same page.
    Collapsed,
    /// The wait is over, or the settings have changed.
    Woke,
    SlotIsNear,
    DeadlinePassed,
    /// The pool had a connection, so no time has passed.
    Reused(C),
    Dialled(Result<C, E>),
    Committed,
    /// A pause began or another gate goes first, so the permit is back in the queue.
    Requeued,
}

/// Whether the request's connection, if it has one, can still be used.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Fitness {
    Fit,
    /// The site has closed it, or may be about to.
    Stale,
    /// New settings send the request by another route.
    Rerouted,
}

pub struct Admission<P, C, E> {
    state: State,
    /// A reload may move it, but it always counts from the request's arrival.
    pub deadline: Instant,
    pub permit: Option<P>,
    pub connection: Option<Result<C, E>>,
    has_redialled: bool,
    dialled_at: Instant,
}

impl<P, C, E> Admission<P, C, E> {
    pub fn new(now: Instant) -> Self {
        Self {
            state: State::Judging,
            deadline: now,
            permit: None,
            connection: None,
            has_redialled: false,
            dialled_at: now,
        }
    }

    pub fn state(&self) -> State {
        self.state
    }

    pub fn handle(&mut self, event: Event<C, E>, now: Instant) {
        self.state = match event {
            Event::Allowed { is_granted: true, connection } => self.use_slot(connection, now),
            Event::Allowed { is_granted: false, .. } => {
                State::Queued { dial_ahead: self.connection.is_none() && now < self.deadline }
            }
            Event::Deferred { retry_after, may_give_up } => {
                self.release();
                self.hold(retry_after, may_give_up, now)
            }
            Event::Collapsed => {
                self.release();
                State::Following
            }
            Event::Woke => State::Judging,
            Event::SlotIsNear => State::Dialling { is_granted: false },
            Event::DeadlinePassed => State::TimedOut,
            Event::Reused(connection) => {
                self.connection = Some(Ok(connection));
                match self.state {
                    State::Dialling { is_granted: true } => State::Committing,
                    _ => State::Judging,
                }
            }
            Event::Dialled(outcome) => {
                self.connection = Some(outcome);
                self.dialled_at = now;
                State::Judging
            }
            Event::Committed => State::Admitted,
            Event::Requeued if now > self.deadline + COMMIT_GRACE => State::TimedOut,
            Event::Requeued => State::Judging,
        };
    }

    pub fn release(&mut self) {
        self.permit = None;
        self.connection = None;
    }

    /// Other clients get their 429 only at the deadline. One that ignores Retry-After would
    /// otherwise run through its whole queue in moments.
    fn hold(&self, retry_after: Duration, may_give_up: bool, now: Instant) -> State {
        if now >= self.deadline || may_give_up && now + retry_after >= self.deadline {
            return State::TimedOut;
        }
        State::Held { until: self.deadline.min(now + retry_after.clamp(MIN_HOLD, MAX_HOLD)) }
    }

    fn use_slot(&mut self, fitness: Fitness, now: Instant) -> State {
        let may_redial = !self.has_redialled
            || now >= self.dialled_at + MIN_REDIAL_INTERVAL && now < self.deadline;
        match (&self.connection, fitness) {
            (Some(Err(_)), _) => return State::DialFailed,
            (Some(Ok(_)), Fitness::Fit) => return State::Committing,
            (Some(Ok(_)), Fitness::Stale) if !may_redial => return State::Committing,
            (Some(Ok(_)), Fitness::Stale) => self.has_redialled = true,
            (Some(Ok(_)), Fitness::Rerouted) | (None, _) => {}
        }
        self.connection = None;
        State::Dialling { is_granted: true }
    }
}
