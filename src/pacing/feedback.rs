//! What a site's answers have shown of its load: its latency, its rate limit and its failures. Pure.

use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::{Clock, Pace};
use crate::http::rate_limit::RateLimit;

/// A site that answers within this time is healthy.
pub const SLOW: Duration = Duration::from_secs(1);
const MAX_SLOWDOWN: Duration = Duration::from_secs(30);
/// The share of a quicker answer in the smoothed latency.
const RECOVERY: f64 = 0.25;
/// This many in a row, on different URLs, pause a site.
pub const MAX_FAILURES: usize = 10;
/// Sites give a reset in whole seconds, and may round it down.
pub const RESET_MARGIN: Duration = Duration::from_secs(1);

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Feedback {
    /// Raised with each change, so that gates can tell whose is newer.
    pub version: u64,
    /// The smoothed time to first byte. Zero unless the site is slow.
    latency: Duration,
    /// The gap that follows from `latency`.
    slowdown: Duration,
    /// With the time when it ends.
    spread: Option<(Spread, Instant)>,
    /// A hash of each URL that has failed since the last good answer.
    failures: Vec<u64>,
}

/// What makes a rate limit last until its reset.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
struct Spread {
    gap: Duration,
    max_in_flight: u32,
}

/// `Feedback` as the database and Redis hold it.
#[derive(Debug, Serialize, Deserialize)]
pub struct SavedFeedback {
    version: u64,
    latency: Duration,
    slowdown: Duration,
    /// With the time that it had left.
    spread: Option<(Spread, Duration)>,
    failures: Vec<u64>,
}

/// Why a site's gaps are longer than its delay.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Slowdown {
    Latency,
    RateLimit,
}

impl Feedback {
    /// It rises at once and falls gently. An error is quick to make, so it never lowers it.
    pub fn observe_latency(&mut self, latency: Duration, is_error: bool, factor: f64) {
        if latency >= self.latency {
            self.latency = latency;
        } else if !is_error {
            self.latency -= (self.latency - latency).mul_f64(RECOVERY);
        }
        self.apply_factor(factor);
    }

    pub fn apply_factor(&mut self, factor: f64) {
        if self.latency <= SLOW || factor == 0.0 {
            self.latency = Duration::ZERO;
        }
        // Otherwise one timeout would keep the longest gap in force for many answers.
        self.latency = self.latency.min(MAX_SLOWDOWN.div_f64(factor.clamp(1.0, 2.0)));
        self.slowdown = self.latency.mul_f64(factor).min(MAX_SLOWDOWN);
    }

    /// Spreads what remains over the time that is left. `limit` is what the answer states, if anything.
    pub fn observe_limit(&mut self, limit: Option<RateLimit>, sent_at: Instant, now: Instant) {
        // Only now, so that the first request after a reset goes alone, and finds out the new limit.
        self.spread.take_if(|(_, ends)| *ends <= sent_at);
        if let Some(RateLimit { remaining, resets_in }) = limit {
            let gap = resets_in.checked_div(remaining).unwrap_or_default();
            // Half, because `remaining` may not count the other requests that are in flight.
            let max_in_flight = remaining.div_ceil(2).max(1);
            self.spread = Some((Spread { gap, max_in_flight }, now + resets_in + RESET_MARGIN));
        }
    }

    /// Returns whether the site must now be paused. After that, each failure pauses it until an answer is good.
    pub fn fail(&mut self, url_hash: u64) -> bool {
        if self.failures.len() < MAX_FAILURES && !self.failures.contains(&url_hash) {
            self.failures.push(url_hash);
        }
        self.failures.len() == MAX_FAILURES
    }

    pub fn clear_failures(&mut self) {
        self.failures.clear();
    }

    fn spread_gap(&self, now: Instant) -> Duration {
        self.spread.filter(|&(_, ends)| now < ends).map_or(Duration::ZERO, |(it, _)| it.gap)
    }

    /// A permission's agreed delay is left alone, unless the site's own limit rules it out.
    pub fn slow(&self, mut pace: Pace, now: Instant) -> Pace {
        if let Some((spread, _)) = self.spread {
            pace.max_in_flight = pace.max_in_flight.min(spread.max_in_flight);
        }
        pace.map(|clock, delay| match clock {
            Clock::OPERATOR => delay.max(self.slowdown).max(self.spread_gap(now)),
            Clock::MIXED => delay.max(self.spread_gap(now)),
            _ => delay,
        })
    }

    pub fn slowdown(&self, now: Instant) -> Slowdown {
        if self.spread_gap(now) > self.slowdown { Slowdown::RateLimit } else { Slowdown::Latency }
    }

    /// Until when it may matter, if nothing is sent after `last_sent`.
    pub fn binds_until(&self, last_sent: Instant) -> Instant {
        (last_sent + MAX_SLOWDOWN).max(self.spread.map_or(last_sent, |(_, ends)| ends))
    }

    /// Keeps the stricter of each.
    pub fn absorb(&mut self, other: &Self, now: Instant) {
        self.version = self.version.max(other.version) + 1;
        self.latency = self.latency.max(other.latency);
        self.slowdown = self.slowdown.max(other.slowdown);
        if self.spread.is_none() || other.spread_gap(now) > self.spread_gap(now) {
            self.spread = other.spread;
        }
        other.failures.iter().for_each(|&url_hash| _ = self.fail(url_hash));
    }

    pub fn saved(&self, now: Instant) -> SavedFeedback {
        SavedFeedback {
            version: self.version,
            latency: self.latency,
            slowdown: self.slowdown,
            spread: self.spread.map(|(gap, ends)| (gap, ends.saturating_duration_since(now))),
            failures: self.failures.clone(),
        }
    }

    /// `age` is how long ago it was saved.
    pub fn restore(saved: SavedFeedback, age: Duration, now: Instant) -> Self {
        let SavedFeedback { version, latency, slowdown, spread, failures } = saved;
        let spread = spread.map(|(gap, left)| (gap, now + left.saturating_sub(age)));
        Self { version, latency, slowdown, spread, failures }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn gap(feedback: &Feedback, clock: Clock, now: Instant) -> f64 {
        feedback
            .slow(Pace::new(2).with(clock, Duration::from_millis(100)), now)
            .longest()
            .as_secs_f64()
    }

    #[test]
    fn latency_rises_at_once_and_falls_gently_but_not_for_an_error() {
        let (mut feedback, now) = (Feedback::default(), Instant::now());
        let mut answer = |seconds, is_error| {
            feedback.observe_latency(Duration::from_secs_f64(seconds), is_error, 2.0);
            assert_eq!(gap(&feedback, Clock::PERMISSION, now), 0.1);
            gap(&feedback, Clock::OPERATOR, now)
        };
        assert_eq!([answer(1.0, false), answer(2.0, false), answer(0.0, true)], [0.1, 4.0, 4.0]);
        assert_eq!([0.0; 3].map(|it| answer(it, false)), [3.0, 2.25, 0.1]);
        assert_eq!(answer(60.0, true), 30.0);
        feedback.apply_factor(0.0);
        assert_eq!(gap(&feedback, Clock::OPERATOR, now), 0.1);
    }

    #[test]
    fn what_remains_is_spread_until_the_reset() {
        let (mut feedback, now) = (Feedback::default(), Instant::now());
        let later = now + Duration::from_secs(31);
        let mut answer = |remaining: Option<u32>, sent_at| {
            let limit = remaining
                .map(|remaining| RateLimit { remaining, resets_in: Duration::from_secs(30) });
            feedback.observe_limit(limit, sent_at, now);
            let at_once = feedback.slow(Pace::new(2), later).max_in_flight;
            ([now, later].map(|at| gap(&feedback, Clock::OPERATOR, at)), at_once)
        };
        assert_eq!(answer(Some(10), now), ([3.0, 0.1], 2));
        assert_eq!(answer(Some(2), now), ([15.0, 0.1], 1));
        assert_eq!(answer(None, now), ([15.0, 0.1], 1));
        assert_eq!(answer(None, later), ([0.1, 0.1], 2));
    }

    #[test]
    fn only_ten_different_urls_in_a_row_are_a_block() {
        let mut feedback = Feedback::default();
        assert!(!(0..50).any(|url| feedback.fail(url % 9)));
        feedback.clear_failures();
        assert_eq!((0..20).position(|url| feedback.fail(url)), Some(9));
        assert!(feedback.fail(99));
    }
}
