//! Leaving a site alone after it has said no.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Cause;

const MAX_BACKOFF: Duration = Duration::from_hours(1);

#[derive(Debug, Default, Clone)]
pub struct Pause {
    pub until: Option<Instant>,
    /// When the last pause began. Answers to requests sent before that do not change the backoff.
    pub began: Option<Instant>,
    /// The backoff last used. Zero after a success.
    pub backoff: Duration,
    /// The URL that began the last pause. One page that always fails says little about the host.
    pub url_hash: u64,
    /// Version 0.1 stored none.
    pub cause: Option<Arc<Cause>>,
}

pub struct Pushback {
    pub sent_at: Instant,
    pub url_hash: u64,
    pub retry_after: Option<Duration>,
    /// `pacing.backoff`.
    pub first_backoff: Duration,
}

impl Pause {
    /// Returns whether the pause now ends later.
    pub fn push_back(&mut self, answer: &Pushback, now: Instant) -> bool {
        let is_since_pause = self.is_since_pause(answer.sent_at);
        if answer.retry_after.is_none() {
            if is_since_pause && answer.url_hash != self.url_hash {
                self.backoff = (self.backoff * 2).min(MAX_BACKOFF);
            }
            self.backoff = self.backoff.max(answer.first_backoff);
            if answer.first_backoff.is_zero() {
                self.backoff = Duration::ZERO;
            }
        }
        if is_since_pause {
            self.began = Some(now);
            self.url_hash = answer.url_hash;
        }
        self.extend(now + answer.retry_after.unwrap_or(self.backoff))
    }

    /// Returns whether the pause now ends later.
    pub fn extend(&mut self, until: Instant) -> bool {
        let is_later = self.until < Some(until);
        self.until = self.until.max(Some(until));
        is_later
    }

    /// Returns whether there was a backoff to reset.
    pub fn succeed(&mut self, sent_at: Instant) -> bool {
        self.is_since_pause(sent_at) && !std::mem::take(&mut self.backoff).is_zero()
    }

    pub fn left(&self, now: Instant) -> Option<Duration> {
        self.until.filter(|&until| until > now).map(|until| until - now)
    }

    fn is_since_pause(&self, sent_at: Instant) -> bool {
        self.began.is_none_or(|began| sent_at >= began)
    }
}
