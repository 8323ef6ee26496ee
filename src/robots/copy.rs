//! A site's answer for robots.txt, parsed, and how long it counts.

use std::time::Duration;

use bytes::Bytes;
use jiff::Timestamp;

use super::{MAX_BYTES, RobotsTxt};
use crate::store::StoredCopy;

/// The most by which a refresh comes early.
const REFRESH_AHEAD: Duration = Duration::from_mins(5);

#[derive(Debug)]
pub struct RobotsCopy {
    pub answer: StoredCopy,
    pub file: RobotsTxt,
}

#[derive(Debug, PartialEq)]
pub enum Freshness {
    Fresh,
    Expiring,
    Expired,
}

impl RobotsCopy {
    pub fn new(answer: StoredCopy) -> Self {
        Self { file: RobotsTxt::parse(answer.body.clone()), answer }
    }

    /// Whether the site has a file, as opposed to a 404 or the like.
    pub fn has_file(&self) -> bool {
        (200..300).contains(&self.answer.status)
    }

    /// The body, less any line that the size limit cut.
    pub fn whole_lines(&self) -> Bytes {
        if self.answer.body.len() > MAX_BYTES {
            self.file.text().clone()
        } else {
            self.answer.body.clone()
        }
    }

    /// On the wall clock, which also runs while the gate is stopped or the machine sleeps.
    /// `None` if the clock has been set back to before the fetch.
    pub fn age(&self, now: Timestamp) -> Option<Duration> {
        // Another thread may have fetched it since `now` was read.
        let age = now.duration_since(self.answer.fetched_at);
        (age.as_secs() >= 0).then(|| age.try_into().unwrap_or_default())
    }

    pub fn freshness(&self, ttl: Duration, now: Timestamp) -> Freshness {
        let life = self.answer.max_age.map_or(ttl, |max_age| max_age.min(ttl));
        match self.age(now).map(|age| life.saturating_sub(age)) {
            None | Some(Duration::ZERO) => Freshness::Expired,
            Some(left) if left <= REFRESH_AHEAD && left <= life / 10 => Freshness::Expiring,
            Some(_) => Freshness::Fresh,
        }
    }
}
