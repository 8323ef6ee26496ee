//! How long each site leaves an idle connection open.
//!
//! A request that is written just as the site closes gets no answer. A crawl meets that often,
//! because a delay and a keep-alive timeout both tend to be round numbers.

use std::time::Duration;

use moka::sync::Cache;

use crate::target::Origin;

/// A connection that closes sooner than this has not timed out.
const MIN_TIMEOUT: Duration = Duration::from_millis(20);
/// Covers the round trip, and the time that a connection waits for its slot.
const MIN_MARGIN: Duration = Duration::from_millis(500);
const MAX_ORIGINS: u64 = 100_000;
/// A site may have closed for another reason, such as a restart.
const REMEMBER_FOR: Duration = Duration::from_hours(1);

/// The timeouts that have been observed. All workers share them.
pub struct IdleTimeouts(Cache<Origin, Duration, foldhash::fast::RandomState>);

impl Default for IdleTimeouts {
    fn default() -> Self {
        Self(
            Cache::builder()
                .max_capacity(MAX_ORIGINS)
                .time_to_live(REMEMBER_FOR)
                .build_with_hasher(Default::default()),
        )
    }
}

impl IdleTimeouts {
    /// Notes that a site closed a connection which had been idle this long.
    pub fn observe(&self, origin: &Origin, idle: Duration) {
        if idle >= MIN_TIMEOUT {
            self.0.insert(origin.clone(), idle);
        }
    }

    /// Whether the site may be about to close. `stated` is from its `Keep-Alive` header.
    pub fn is_near(&self, origin: &Origin, stated: Option<Duration>, idle: Duration) -> bool {
        let is_near = |timeout: Duration| idle + MIN_MARGIN.max(timeout / 4) >= timeout;
        idle >= MIN_TIMEOUT && stated.into_iter().chain(self.0.get(origin)).any(is_near)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::target::Target;

    #[test]
    fn a_connection_is_given_up_well_before_a_stated_or_observed_timeout() {
        let timeouts = IdleTimeouts::default();
        let ms = Duration::from_millis;
        let origin = Target::parse("http://a.test").unwrap().origin;
        let near = |stated| [5, 3000, 4000].map(|idle| timeouts.is_near(&origin, stated, ms(idle)));
        assert_eq!(near(Some(ms(5000))), [false, false, true]);
        timeouts.observe(&origin, ms(1));
        assert_eq!(near(None), [false; 3]);
        timeouts.observe(&origin, ms(960));
        assert_eq!(near(None), [false, true, true]);
    }
}
