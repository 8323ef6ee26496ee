//! A gate whose wall clock is moved under it, by libfaketime.

use std::time::{Duration, Instant};

use jiff::Timestamp;

use crate::support::*;

#[test]
#[ignore = "needs libfaketime: tests/clients/run"]
fn a_jump_of_the_wall_clock_changes_no_gap() {
    let (home, site) = (Home::new(""), Site::with_robots("http", "Crawl-delay: 0.5"));
    let (clock, mut command) = (FakeClock::new(), home.command(&["serve"]));
    command.envs(clock.variables());
    let (gate, began) = (Gate::spawn(&home, command), Instant::now());

    let offsets = [0, 3, -3, 30, 0];
    for hours in offsets {
        clock.set_ahead(hours);
        assert_eq!(gate.get(&site.url(&format!("/{hours}"))).outcome(), "200");
    }
    assert_arrivals(began, &site.pages(), Duration::from_millis(500));
    for record in home.records(offsets.len()) {
        let sent_at: Timestamp = record["sent_at"].as_str().unwrap().parse().unwrap();
        let ahead = (sent_at.duration_since(Timestamp::now()).as_secs_f64() / 3600.0).round();
        assert_eq!(
            record["url"],
            site.url(&format!("/{}", ahead as i64)),
            "the clock did not move"
        );
    }
}
