//! Rules out a failover while Sentinel cannot be reached. Pure.
//!
//! A replica that is promoted stops following its primary. So a primary that all its replicas
//! still follow has not been replaced.

use std::time::{Duration, Instant};

use foldhash::HashMap;

/// In seconds. A replica reports to its primary once a second.
const MAX_LAG: u64 = 2;
/// Sentinel goes on naming the old primary for a moment after it has promoted a replica.
const FORGET_AFTER: Duration = Duration::from_secs(10);

/// When each was last seen following the primary.
#[derive(Default)]
pub struct Replicas(HashMap<String, Instant>);

impl Replicas {
    /// The latest time at which the server is known to have been the primary. `info` is its
    /// `INFO replication` as asked for at `now`, and Sentinel last named it at `named_at`.
    pub fn primary_at(&mut self, info: &str, named_at: Instant, now: Instant) -> Instant {
        self.0.extend(info.lines().filter_map(follower).map(|address| (address.into(), now)));
        self.0.retain(|_, seen_at| named_at < *seen_at + FORGET_AFTER);
        if self.0.values().all(|&seen_at| seen_at == now) { now } else { named_at.min(now) }
    }
}

/// From a line like `slave0:ip=10.0.0.2,port=6379,state=online,offset=14,lag=0`.
fn follower(line: &str) -> Option<&str> {
    let (address, rest) = line.split_once(":ip=")?.1.split_once(",state=")?;
    let lag: u64 = rest.split(',').find_map(|field| field.strip_prefix("lag="))?.parse().ok()?;
    (lag <= MAX_LAG).then_some(address)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_sentinel_can_vouch_for_a_primary_that_a_replica_has_left() {
        let start = Instant::now();
        let mut replicas = Replicas::default();
        let mut primary_at = |lag: Option<u64>, named_at, now| {
            let line = |lag| format!("slave0:ip=::1,port=1,state=online,offset=9,lag={lag}\r\n");
            let [named_at, now] = [named_at, now].map(|it| start + Duration::from_secs(it));
            (replicas.primary_at(&lag.map(line).unwrap_or_default(), named_at, now) - start)
                .as_secs()
        };
        assert_eq!(primary_at(Some(1), 0, 50), 50);
        assert_eq!(primary_at(Some(3), 0, 53), 0, "cut off");
        assert_eq!(primary_at(None, 55, 99), 55, "perhaps promoted");
        assert_eq!(primary_at(None, 100, 200), 200, "gone, and not promoted");
    }
}
