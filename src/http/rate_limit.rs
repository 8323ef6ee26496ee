//! What a response says of its site's rate limit, in each spelling that is in use.

use std::time::{Duration, SystemTime};

use hyper::HeaderMap;
use hyper::header::AGE;

use super::headers::{self, number, wait_until};

const PAIRS: [[&str; 2]; 3] = [
    ["ratelimit-remaining", "ratelimit-reset"],
    ["x-ratelimit-remaining", "x-ratelimit-reset"],
    ["x-rate-limit-remaining", "x-rate-limit-reset"],
];

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct RateLimit {
    pub remaining: u32,
    pub resets_in: Duration,
}

impl RateLimit {
    /// The strictest limit that the response states. A malformed one, or one from a cache, means nothing.
    pub fn of(fields: &HeaderMap, now: impl FnOnce() -> SystemTime) -> Option<Self> {
        let is_about_limits =
            |name: &str| name.starts_with("ratelimit") || name.starts_with("x-rate");
        if !fields.keys().any(|name| is_about_limits(name.as_str())) || is_from_cache(fields) {
            return None;
        }
        let now = now();
        let pairs = PAIRS.map(|pair| pair.map(|name| headers::text(fields, name)));
        let dictionary =
            ["remaining", "reset"].map(|key| headers::value_in(fields, "ratelimit", key));
        let policies = headers::list(fields, "ratelimit")
            .map(|member| [["r", "a"], ["t", "w"]].map(|keys| parameter(member, keys)));
        let retry_after = headers::retry_after(fields, now);
        let read = |[remaining, reset]: [Option<&str>; 2]| {
            let resets_in = retry_after.or_else(|| wait_until(reset?, fields, now))?;
            Some(Self { remaining: number(remaining?)? as u32, resets_in })
        };
        let limits = pairs.into_iter().chain([dictionary]).chain(policies).filter_map(read);
        limits.max_by_key(|it| (it.remaining == 0, it.resets_in / it.remaining.max(1)))
    }
}

/// The value of either parameter in a member such as `"name";r=50;t=30`.
fn parameter<'a>(member: &'a str, keys: [&str; 2]) -> Option<&'a str> {
    // From the end, because the name may hold anything.
    let mut pairs = member.rsplit(';').filter_map(|it| it.split_once('='));
    pairs.find(|(key, _)| keys.contains(&key.trim())).map(|(_, value)| value.trim())
}

fn is_from_cache(fields: &HeaderMap) -> bool {
    let says_hit =
        |name| headers::list(fields, name).any(|it| it.to_ascii_lowercase().starts_with("hit"));
    headers::text(fields, AGE).and_then(number).is_some_and(|age| age > 0.0)
        || says_hit("x-cache")
        || says_hit("cf-cache-status")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_is_read_and_nothing_else() {
        for (lines, expected) in [
            (r#"RateLimit: "default";r=50;t=30"#, Some((50, 30.0))),
            ("RateLimit: default; a=50; w=30", Some((50, 30.0))),
            (r#"RateLimit: "a;r=1,b";r=50;t=30, "day";r=10;t=60"#, Some((10, 60.0))),
            (r#"RateLimit: "day";r=1;t=600|RateLimit: "burst";r=0;t=2"#, Some((0, 2.0))),
            ("RateLimit: limit=100, remaining=50, reset=30", Some((50, 30.0))),
            ("RateLimit-Remaining: 50|RateLimit-Reset: 30", Some((50, 30.0))),
            ("X-RateLimit-Remaining: 596.0|X-RateLimit-Reset: 1.5", Some((596, 1.5))),
            ("X-RateLimit-Remaining: 5|X-RateLimit-Reset: 1798761640", Some((5, 40.0))),
            ("X-RateLimit-Remaining: 5|X-RateLimit-Reset: 1798761640500", Some((5, 40.5))),
            ("X-RateLimit-Remaining: 5|X-RateLimit-Reset: 2027-01-01T00:01:00Z", Some((5, 60.0))),
            ("X-Rate-Limit-Remaining: 5|X-Rate-Limit-Reset: 1798761599", Some((5, 0.0))),
            ("RateLimit-Remaining: 0|RateLimit-Reset: 999999999", Some((0, 86_400.0))),
            ("RateLimit-Remaining: 0|RateLimit-Reset: 30|Retry-After: 7", Some((0, 7.0))),
            ("RateLimit-Remaining: 0|RateLimit-Reset: 30|Age: 0", Some((0, 30.0))),
            ("RateLimit-Remaining: 0|RateLimit-Reset: 30|Age: 12", None),
            ("RateLimit-Remaining: 0|RateLimit-Reset: 30|X-Cache: Hit from edge", None),
            ("RateLimit-Remaining: -1|RateLimit-Reset: 30", None),
            ("RateLimit-Remaining: 0|RateLimit-Reset: soon", None),
            ("RateLimit-Remaining: 0", None),
            (r#"RateLimit-Policy: "default";q=100;w=60"#, None),
        ] {
            let lines = lines.split('|').chain(["Date: Fri, 01 Jan 2027 00:00:00 GMT"]);
            let fields: HeaderMap = lines
                .map(|line| line.split_once(": ").unwrap())
                .map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap()))
                .collect();
            let found = RateLimit::of(&fields, SystemTime::now);
            assert_eq!(
                found.map(|it| (it.remaining, it.resets_in.as_secs_f64())),
                expected,
                "{fields:?}"
            );
        }
    }
}
