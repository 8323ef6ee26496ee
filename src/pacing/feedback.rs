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
    /// The gap that makes a rate limit last, and when the limit resets.
    spread: Option<(Duration, Instant)>,
    /// When the request was sent whose answer gave `spread`.
    spread_as_of: Option<Instant>,
    /// A hash of each URL that has failed since the last good answer.
    failures: Vec<u64>,
}

/// `Feedback` as the database and Redis hold it.
#[derive(Debug, Serialize, Deserialize)]
pub struct SavedFeedback {
    pub version: u64,
    latency: Duration,
    slowdown: Duration,
    /// The gap, and the time that was left to the reset.
    spread: Option<(Duration, Duration)>,
    failures: Vec<u64>,
}

/// Why a site's gaps are longer than its delay.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Slowdown {
    Latency(Duration),
    RateLimit,
}

impl Feedback {
    /// A blank one that replaces that version.
    pub fn after(version: u64) -> Self {
        Self { version: version + 1, ..Self::default() }
    }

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

    /// Spreads what remains over the time that is left. False if a later request has been answered already.
    pub fn observe_limit(
        &mut self,
        limit: RateLimit,
        max_in_flight: u32,
        sent_at: Instant,
        now: Instant,
    ) -> bool {
        if self.spread_as_of > Some(sent_at) {
            return false;
        }
        let ends_in = limit.resets_in + RESET_MARGIN;
        // With so few left, the requests in flight could pass the limit before an answer says so.
        let window = if limit.remaining < max_in_flight { ends_in } else { limit.resets_in };
        self.spread = window.checked_div(limit.remaining).map(|gap| (gap, now + ends_in));
        self.spread_as_of = Some(sent_at);
        true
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
        self.spread.filter(|&(_, ends)| now < ends).map_or(Duration::ZERO, |(gap, _)| gap)
    }

    /// A permission's agreed delay is left alone, unless the site's own limit rules it out.
    pub fn slow(&self, pace: Pace, now: Instant) -> Pace {
        pace.map(|clock, delay| match clock {
            Clock::OPERATOR => delay.max(self.slowdown).max(self.spread_gap(now)),
            Clock::MIXED => delay.max(self.spread_gap(now)),
            _ => delay,
        })
    }

    pub fn slowdown(&self, now: Instant) -> Slowdown {
        if self.spread_gap(now) > self.slowdown {
            Slowdown::RateLimit
        } else {
            Slowdown::Latency(self.latency)
        }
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
        if other.spread_gap(now) > self.spread_gap(now) {
            self.spread = other.spread;
        }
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
    pub fn restore(&mut self, saved: SavedFeedback, age: Duration, now: Instant) {
        let SavedFeedback { version, latency, slowdown, spread, failures } = saved;
        let spread = spread.map(|(gap, left)| (gap, now + left.saturating_sub(age)));
        *self =
            Self { version, latency, slowdown, spread, failures, spread_as_of: self.spread_as_of };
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
    fn what_remains_is_spread_until_the_reset_and_a_late_answer_is_ignored() {
        let (mut feedback, start) = (Feedback::default(), Instant::now());
        let at = |seconds| start + Duration::from_secs(seconds);
        let mut answer = |remaining, sent_at| {
            let limit = RateLimit { remaining, resets_in: Duration::from_secs(30) };
            feedback.observe_limit(limit, 2, at(sent_at), at(5));
            [5, 36].map(|now| gap(&feedback, Clock::OPERATOR, at(now)))
        };
        assert_eq!(answer(10, 2), [3.0, 0.1]);
        assert_eq!(answer(15, 1), [3.0, 0.1]);
        assert_eq!(answer(1, 3), [31.0, 0.1]);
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
