//! What one host has been sent, and so when it may be sent more.
//!
//! A request first reserves its clocks, then is written, then stamps them with the time. No other
//! request is due on a reserved clock. So the check comes before the write and the stamp after
//! it, and no stall in between can shorten the gap that the site sees.

use std::time::{Duration, Instant};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::feedback::{Feedback, Slowdown};
use super::pause::Pause;
use super::{Clock, Pace, Quota};

/// A longer delay is stored before its request is sent. A shorter one is waited out after a crash.
pub const LONG_DELAY: Duration = Duration::from_secs(10);

#[derive(Debug, Default, Clone)]
pub struct RateState {
    pub(super) clocks: Vec<LastSend>,
    pub(super) pause: Pause,
    pub(super) feedback: Option<Box<Feedback>>,
    pub(super) count: DayCount,
    /// After a crash, the latest that a request can have gone out unrecorded.
    pub(super) crashed_before: Option<Instant>,
    /// When Redis said to ask again, keyed by `Pace::clocks`.
    pub(super) deferred: Vec<(u64, Instant)>,
    pub(super) in_flight: u32,
}

#[derive(Debug, Default, Clone)]
pub struct LastSend {
    pub clock: Clock,
    pub at: Option<Instant>,
    /// The delay in force at that time, which says how long the stamp must be kept.
    pub delay: Duration,
    pub reservations: u32,
    /// What is stored in place of `at` while a request is about to be sent.
    pub promised: Option<Instant>,
}

#[derive(Debug, Default, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct DayCount {
    pub sent: u32,
    pub day_ends: Timestamp,
}

impl DayCount {
    pub fn on(&self, now: Timestamp) -> u32 {
        if now < self.day_ends { self.sent } else { 0 }
    }
}

impl RateState {
    /// When a request may go, and never before `now`. `None` until another request moves on.
    pub fn due(&self, pace: &Pace, now: Instant) -> Option<Instant> {
        let is_reserved = |&(clock, delay): &(Clock, Duration)| {
            !delay.is_zero() && self.find(clock).is_some_and(|stamp| stamp.reservations > 0)
        };
        let slowed = self.slowed(pace, now);
        let blocked =
            self.in_flight >= slowed.max_in_flight || slowed.gaps().iter().any(is_reserved);
        (!blocked).then(|| self.earliest(pace, now))
    }

    /// The pace with the longer gaps that the site's answers call for.
    pub fn slowed(&self, pace: &Pace, now: Instant) -> Pace {
        self.feedback.as_ref().map_or(*pace, |feedback| feedback.slow(*pace, now))
    }

    pub fn slowed_and_why(&self, pace: &Pace, now: Instant) -> (Pace, Option<Slowdown>) {
        let slowed = self.slowed(pace, now);
        let feedback = self.feedback.as_ref().filter(|_| slowed.longest() > pace.longest());
        (slowed, feedback.map(|it| it.slowdown(now)))
    }

    /// Whether an answer that came after a slot was granted has taken that slot back.
    pub fn is_held_back(&self, pace: &Pace, now: impl Fn() -> Instant) -> bool {
        self.pause.until.is_some_and(|until| until > now())
            || self.feedback.is_some()
                && (self.clocks_allow(pace, now()) > now()
                    || self.in_flight > self.slowed(pace, now()).max_in_flight)
    }

    /// When the clocks and the pause allow a request, whatever is in flight.
    pub fn earliest(&self, pace: &Pace, now: Instant) -> Instant {
        let due = self.clocks_allow(pace, now).max(self.pause.until.unwrap_or(now));
        let deferred = self.deferred.iter().filter(|(clocks, _)| *clocks == pace.clocks());
        deferred.fold(due, |due, &(_, until)| due.max(until))
    }

    fn clocks_allow(&self, pace: &Pace, now: Instant) -> Instant {
        let mut due = now;
        for &(clock, delay) in
            self.slowed(pace, now).gaps().iter().filter(|(_, delay)| !delay.is_zero())
        {
            let stamped = self.find(clock).and_then(|stamp| stamp.at).map(|at| at + delay);
            let assumed = self.crashed_before.map(|at| at + delay.min(LONG_DELAY));
            due = due.max(stamped.max(assumed).unwrap_or(now));
        }
        due
    }

    pub fn defer(&mut self, pace: &Pace, until: Instant) {
        self.deferred.retain(|(clocks, _)| *clocks != pace.clocks());
        self.deferred.push((pace.clocks(), until));
    }

    pub fn reserve(&mut self, pace: &Pace) {
        self.in_flight += 1;
        for &(clock, _) in pace.gaps() {
            self.entry(clock).reservations += 1;
        }
    }

    /// Ends a reservation that was used. The request stays in flight until `finish`.
    pub fn stamp(&mut self, pace: &Pace, now: Instant) {
        for &(clock, delay) in pace.gaps() {
            let stamp = self.entry(clock);
            // A request with a shorter delay must not make the clock forget a longer one that is still running.
            let left = stamp.at.map(|at| (at + stamp.delay).saturating_duration_since(now));
            let delay = delay.max(left.unwrap_or_default());
            let reservations = stamp.reservations - 1;
            *stamp = LastSend { clock, at: Some(now), delay, reservations, promised: None };
        }
    }

    /// Ends a reservation that was not used, at no cost.
    pub fn release(&mut self, pace: &Pace) {
        self.finish();
        for &(clock, _) in pace.gaps() {
            let stamp = self.entry(clock);
            stamp.reservations -= 1;
            stamp.promised = None;
        }
    }

    pub fn finish(&mut self) {
        self.in_flight -= 1;
    }

    /// Counts a request, unless the day's limit is used up.
    pub fn spend(&mut self, quota: Quota, now: Timestamp) -> bool {
        let sent = self.count.on(now);
        if sent < quota.limit {
            self.count = DayCount { sent: sent + 1, day_ends: quota.day_ends };
        }
        sent < quota.limit
    }

    /// Whether no delay, pause or count has been active for `time`.
    pub fn is_idle_for(&self, time: Duration, now: Instant, wall: Timestamp) -> bool {
        let stamps = self.clocks.iter().filter_map(|stamp| Some(stamp.at? + stamp.delay));
        // The next backoff doubles this one, so that is remembered for as long again.
        let pause = self.pause.until.map(|until| until + self.pause.backoff);
        let last_sent = self.clocks.iter().filter_map(|stamp| stamp.at).max();
        let feedback = self.feedback.as_ref().zip(last_sent).map(|(it, at)| it.binds_until(at));
        let crash = self.crashed_before.map(|at| at + LONG_DELAY);
        let mut ends = stamps.chain(pause).chain(feedback).chain(crash);
        self.in_flight == 0 && self.count.on(wall) == 0 && ends.all(|end| end + time <= now)
    }

    /// Merges another state into this one, when hosts start or stop sharing a pace.
    pub fn absorb(&mut self, other: &Self, now: Instant, wall: Timestamp) {
        for theirs in &other.clocks {
            let ours = self.entry(theirs.clock);
            ours.at = ours.at.max(theirs.at);
            ours.delay = ours.delay.max(theirs.delay);
            ours.promised = ours.promised.max(theirs.promised);
        }
        if other.pause.until > self.pause.until {
            self.pause = other.pause.clone();
        }
        if let Some(theirs) = &other.feedback {
            self.feedback.get_or_insert_default().absorb(theirs, now);
        }
        self.crashed_before = self.crashed_before.max(other.crashed_before);
        self.count = DayCount {
            sent: self.count.on(wall).saturating_add(other.count.on(wall)),
            day_ends: self.count.day_ends.max(other.count.day_ends),
        };
    }

    pub fn is_reserved(&self) -> bool {
        self.clocks.iter().any(|stamp| stamp.reservations > 0)
    }

    fn find(&self, clock: Clock) -> Option<&LastSend> {
        self.clocks.iter().find(|stamp| stamp.clock == clock)
    }

    pub(super) fn entry(&mut self, clock: Clock) -> &mut LastSend {
        let at = self.clocks.iter().position(|stamp| stamp.clock == clock).unwrap_or_else(|| {
            self.clocks.reserve_exact(1);
            self.clocks.push(LastSend { clock, ..LastSend::default() });
            self.clocks.len() - 1
        });
        &mut self.clocks[at]
    }
}
