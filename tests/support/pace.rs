//! Checks of a pace that a slow machine can only help to pass.

use std::time::{Duration, Instant};

use jiff::Timestamp;
use serde_json::Value;

use super::{Home, Seen, eventually};

/// By the site's log and by the journals of the gates in `homes`. The site's own times can be
/// squeezed together, so each gap is measured from the journals.
#[track_caller]
pub fn assert_paced(homes: &[&Home], began: Instant, seen: &[Seen], delay: Duration) {
    assert_arrivals(began, seen, delay);
    let place = |it: &Seen| format!("//{}{}", it.request.header("host").unwrap(), it.path());
    let places: Vec<_> = seen.iter().map(place).collect();
    let is_seen = |record: &Value| {
        let url = record["url"].as_str().unwrap();
        record["sent_at"].is_string() && places.iter().any(|place| url.ends_with(place))
    };
    let records = eventually("a record of each request", || {
        let logs = homes.iter().flat_map(|home| home.run(&["log", "--all", "--json"]).json_lines());
        let records: Vec<_> = logs.filter(is_seen).collect();
        let sent: u64 = records.iter().map(|it| it["attempts"].as_u64().unwrap_or(1)).sum();
        (sent >= seen.len() as u64).then_some(records)
    });
    assert_gaps(&records, delay);
}

/// Counted from a moment before the first was sent, the nth request cannot arrive in less than n delays.
#[track_caller]
pub fn assert_arrivals(began: Instant, seen: &[Seen], delay: Duration) {
    assert!(seen.len() > 1, "too few requests to show a pace");
    let mut arrivals: Vec<_> = seen.iter().map(|request| request.at - began).collect();
    arrivals.sort();
    for (earlier, &arrival) in arrivals.iter().enumerate() {
        assert!(arrival >= delay * earlier as u32, "closer than {delay:?}: {arrivals:?}");
    }
}

/// Checks every gap between the records' `sent_at`.
#[track_caller]
pub fn assert_gaps(records: &[Value], delay: Duration) {
    let sent_at = |record: &Value| record["sent_at"].as_str()?.parse().ok();
    let mut times: Vec<Timestamp> = records.iter().filter_map(sent_at).collect();
    times.sort();
    assert!(times.len() > 1, "too few requests to show a gap");
    let gaps: Vec<_> =
        times.windows(2).map(|it| it[1].duration_since(it[0]).unsigned_abs()).collect();
    assert!(gaps.iter().all(|&gap| gap >= delay), "closer than {delay:?}: {gaps:?}");
}
