//! A `RateState` as the database holds it, on the wall clock.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::feedback::{Feedback, SavedFeedback};
use super::pause::Pause;
use super::rate::{DayCount, LastSend, RateState};
use super::{Cause, Clock};

#[derive(Debug, Serialize, Deserialize)]
pub struct Saved {
    saved_at: Timestamp,
    /// Each clock, its stamp, and its delay.
    clocks: Vec<(Clock, Timestamp, Duration)>,
    paused_until: Option<Timestamp>,
    backoff: Duration,
    #[serde(skip_serializing_if = "Option::is_none")]
    cause: Option<Arc<Cause>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    feedback: Option<Box<SavedFeedback>>,
    crashed_before: Option<Timestamp>,
    pub count: DayCount,
    /// The hosts that have used a shared pace.
    pub members: BTreeSet<String>,
}

impl Saved {
    pub fn of(rate: &RateState, members: &BTreeSet<String>, now: Instant, wall: Timestamp) -> Self {
        let on_wall = |at: Instant| {
            let moved =
                if at > now { wall.checked_add(at - now) } else { wall.checked_sub(now - at) };
            moved.unwrap_or(wall)
        };
        let stamp = |it: &LastSend| Some((it.clock, on_wall(it.at.max(it.promised)?), it.delay));
        Self {
            saved_at: wall,
            clocks: rate.clocks.iter().filter_map(stamp).collect(),
            paused_until: rate.pause.until.map(on_wall),
            backoff: rate.pause.backoff,
            cause: rate.pause.cause.clone(),
            feedback: rate.feedback.as_ref().map(|it| it.saved(now).into()),
            crashed_before: rate.crashed_before.map(on_wall),
            count: rate.count,
            members: members.clone(),
        }
    }

    pub fn take_rate(&mut self, now: Instant, wall: Timestamp) -> RateState {
        // If the wall clock has been set back, no time is known to have passed.
        let wall = wall.max(self.saved_at);
        let instant = |at: Timestamp| {
            let distance = at.duration_since(wall).unsigned_abs();
            let moved =
                if at < wall { now.checked_sub(distance) } else { now.checked_add(distance) };
            moved.unwrap_or(now)
        };
        let stamp = |&(clock, at, delay): &(_, _, _)| LastSend {
            clock,
            at: Some(instant(at)),
            delay,
            ..LastSend::default()
        };
        let until = self.paused_until.map(instant);
        let age = wall.duration_since(self.saved_at).unsigned_abs();
        RateState {
            feedback: self.feedback.take().map(|it| Feedback::restore(*it, age, now).into()),
            clocks: self.clocks.iter().map(stamp).collect(),
            pause: Pause {
                until,
                backoff: self.backoff,
                cause: self.cause.take(),
                ..Pause::default()
            },
            crashed_before: self.crashed_before.map(instant),
            count: self.count,
            ..RateState::default()
        }
    }
}
