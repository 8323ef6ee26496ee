//! Whether a crawler has other sites to get on with while one is closed. Pure.

use std::time::{Duration, Instant};

use parking_lot::Mutex;
use xxhash_rust::xxh3::xxh3_64;

/// Longer than the default `max_wait`, for which a stalled crawler may have fetched nothing.
const LATELY: Duration = Duration::from_mins(5);

/// The last two sites that a crawler sent to, as hashes. One of them differs from any given site.
#[derive(Default)]
pub struct RecentSites(Mutex<[Option<(u64, Instant)>; 2]>);

impl RecentSites {
    pub fn add(&self, key: &str, now: Instant) {
        let (site, mut recent) = (xxh3_64(key.as_bytes()), self.0.lock());
        if recent[0].is_some_and(|(last, _)| last != site) {
            recent[1] = recent[0];
        }
        recent[0] = Some((site, now));
    }

    /// Forgets `closed`, so that two closed sites do not each count as other work.
    pub fn has_other_than(&self, closed: &str, now: Instant) -> bool {
        let (closed, mut recent) = (xxh3_64(closed.as_bytes()), self.0.lock());
        for entry in recent.iter_mut() {
            entry.take_if(|&mut (site, at)| site == closed || at + LATELY < now);
        }
        recent.iter().any(Option::is_some)
    }
}

#[cfg(test)]
#[test]
fn another_site_counts_for_five_minutes_and_only_while_it_is_open() {
    let (recent, now) = (RecentSites::default(), Instant::now());
    recent.add("a.test", now);
    assert!(!recent.has_other_than("a.test", now));
    ["b.test", "a.test", "a.test"].into_iter().for_each(|site| recent.add(site, now));
    assert!(recent.has_other_than("a.test", now + LATELY));
    assert!(!recent.has_other_than("b.test", now));
    recent.add("c.test", now);
    assert!(!recent.has_other_than("a.test", now + LATELY * 2));
}
