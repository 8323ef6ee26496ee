//! Sites that close an idle connection just as a request is on its way.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::Duration;

use crate::support::*;

const DELAY: &str = "pacing.default_delay = '200ms'";

/// Hangs up on a request that comes on a connection which has been idle for half the delay.
fn hasty(head: &'static str) -> Site {
    let last_used = Mutex::new(HashMap::new());
    Site::answering("http", move |seen| {
        match last_used.lock().unwrap().insert(seen.connection, seen.at) {
            Some(last) if seen.at - last > Duration::from_millis(100) => Vec::new(),
            _ if seen.path() == "/robots.txt" => respond("404 Not Found\r\nConnection: close", ""),
            _ => respond(head, "page"),
        }
    })
}

#[test]
fn a_request_that_cannot_be_repeated_is_never_lost_to_that() {
    let (gate, site) = (Gate::start(DELAY), hasty("200 OK"));
    let mut wire = gate.client().connect();
    for (method, body) in [("POST", "a"), ("POST", ""), ("PUT", "a"), ("PATCH", "a"), ("GET", "a")]
    {
        let request = format!(
            "{method} {} HTTP/1.1\r\nContent-Length: {}\r\n\r\n{body}",
            site.url("/"),
            body.len()
        );
        assert_eq!(wire.ask(request).outcome(), "200", "{method}");
    }
    assert_eq!(site.pages().len(), 5);
}

#[test]
fn a_get_is_sent_twice_only_until_the_timeout_is_known_and_its_record_says_so() {
    for (head, repeats) in [("200 OK", 1), ("200 OK\r\nKeep-Alive: timeout=0.1, max=100", 0)] {
        let (gate, site) = (Gate::start(DELAY), hasty(head));
        let mut wire = gate.client().connect();
        for _ in 0..6 {
            assert_eq!(wire.ask(format!("GET {} HTTP/1.1\r\n\r\n", site.url("/"))).status(), 200);
        }
        let twice = gate.home.records(6).iter().filter(|record| record["attempts"] == 2).count();
        assert_eq!((twice, site.pages().len()), (repeats, 6 + repeats));
        assert_eq!(gate.home.run(&["log"]).out.matches("sent 2 times").count(), repeats);
    }
}
