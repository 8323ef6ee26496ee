//! The arithmetic is tested on a fake clock beside the pacer. These show that it is wired in.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

use crate::support::*;

pub const HOURLY: &str = "User-agent: *\nCrawl-delay: 3600";

#[test]
fn crawlers_schemes_and_ports_share_a_hosts_delay() {
    let gate = Gate::start("");
    let sites = ["http", "https"]
        .map(|scheme| Site::with_robots(scheme, "User-agent: *\nCrawl-delay: 0.2"));
    let began = Instant::now();
    std::thread::scope(|scope| {
        for (site, agent) in sites.iter().zip(["One", "Two"]) {
            let client = gate.client().as_agent(agent);
            scope.spawn(move || client.get_all((0..4).map(|page| site.url(&format!("/{page}")))));
        }
    });
    let pages = [sites[0].pages(), sites[1].pages()].concat();
    assert_eq!(pages.len(), 8);
    assert_paced(&[&gate.home], began, &pages, Duration::from_millis(200));
}

#[test]
fn another_host_and_another_group_are_not_held_up() {
    let gate = Gate::start("pacing.max_wait = '0s'");
    let site = Site::with_robots(
        "http",
        &format!("{HOURLY}\nDisallow: /x\nUser-agent: Partner\nAllow: /"),
    );
    assert_eq!(["/x", "/a", "/b"].map(|path| gate.get(&site.url(path)).status()), [403, 200, 429]);
    assert_eq!(gate.get(&site.url("/robots.txt")).status(), 200);
    assert_eq!(gate.client().as_agent("Partner").get(&site.url("/b")).status(), 200);
    assert_eq!(gate.get(&site.url_at("other.test", "/b")).status(), 200);
}

#[test]
fn a_hopeless_request_is_held_for_its_whole_wait_and_gets_a_true_retry_after() {
    let (gate, site) = (Gate::start("pacing.max_wait = '1h'"), Site::with_robots("http", HOURLY));
    gate.get(&site.url("/a"));
    let began = Instant::now();
    let refusal = gate.client().with("Prefer: wait=1").get(&site.url("/b"));
    assert!(began.elapsed() >= Duration::from_secs(1));
    assert_eq!(refusal.outcome(), "429 wait_exceeded");
    assert!((3500..3600).contains(&refusal.header("retry-after").unwrap().parse().unwrap()));
}

#[test]
fn a_client_that_hangs_up_is_never_forwarded_even_with_a_body() {
    let (gate, site) = (Gate::start(""), Site::with_robots("https", HOURLY));
    gate.get(&site.url("/a"));
    let body = vec![b'x'; 3 << 20];
    let mut post = gate
        .client()
        .with(&format!("Content-Length: {}", body.len()))
        .start("POST", &site.url("/b"))
        .unwrap();
    post.send(body);
    let get = gate.client().start("GET", &site.url("/c")).unwrap();
    gate.wait_for_queue(2);
    // A client that leaves sooner gets no advice.
    std::thread::sleep(Duration::from_millis(200));
    drop((post, get));
    assert!(
        gate.home.records(3)[1..]
            .iter()
            .all(|record| record["reason"] == "abandoned" && record["sent_at"].is_null())
    );
    assert_eq!(
        gate.wait_for_log("The host's delay is 60 min").matches("gave up on site.test").count(),
        1
    );
}

#[test]
fn as_many_are_in_flight_as_the_limit_and_no_more() {
    let (gate, most, now) = (Gate::start(""), Arc::new(AtomicUsize::new(0)), AtomicUsize::new(0));
    let seen_most = most.clone();
    let site = Site::with_pages("http", move |_| {
        seen_most.fetch_max(now.fetch_add(1, SeqCst) + 1, SeqCst);
        eventually("a second request", || (seen_most.load(SeqCst) > 1).then_some(()));
        std::thread::sleep(Duration::from_millis(100));
        now.fetch_sub(1, SeqCst);
        ok("")
    });
    gate.client().get_all((0..8).map(|page| site.url(&format!("/{page}"))));
    assert_eq!((most.load(SeqCst), site.pages().len()), (2, 8));
}

#[test]
fn a_429_pauses_the_host_for_everyone_through_a_crash_until_it_is_resumed() {
    let home = Home::new("pacing.max_wait = '0s'");
    let site = Site::with_pages("http", |seen| {
        if seen.path() == "/busy" { respond("429 Slow\r\nRetry-After: 900", "no") } else { ok("") }
    });
    let gate = home.serve();
    let answer = gate.get(&site.url("/busy"));
    assert_eq!((answer.outcome().as_str(), answer.text().as_str()), ("429", "no"));
    home.records(1);
    drop(gate);

    let (gate, other_port) = (home.serve(), Site::with_robots("https", ""));
    for url in [site.url("/a"), other_port.url("/a")] {
        let refusal = gate.client().as_agent("Another").get(&url);
        assert_eq!(refusal.outcome(), "429 wait_exceeded");
        assert!(refusal.text().contains("crawlgate resume 'site.test'"));
    }
    assert!(other_port.log().is_empty(), "robots.txt respects a pause");

    assert!(home.run(&["resume", "SITE.test"]).success().out.contains("is resumed"));
    assert_eq!(gate.get(&site.url("/a")).status(), 200);
    assert_eq!(site.robots_fetches(), 2);
    assert!(home.run(&["log", "--host", "site.test"]).out.contains("RESUME"));
}

#[test]
fn a_resume_ends_a_copy_of_robots_txt_that_a_download_still_holds() {
    let (gate, has_changed) = (Gate::start(""), Arc::new(AtomicBool::new(false)));
    let is_strict = has_changed.clone();
    let site = Site::answering("http", move |seen| match seen.path() {
        "/robots.txt" if is_strict.load(SeqCst) => ok("User-agent: *\nDisallow: /"),
        "/endless" => b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nstart".into(),
        _ => ok(""),
    });
    let mut download = gate.client().start("GET", &site.url("/endless")).unwrap();
    assert_eq!(download.read_head().unwrap().status(), 200);
    let (mut wire, request) =
        (gate.client().connect(), format!("GET {} HTTP/1.1\r\n\r\n", site.url("/a")));
    assert_eq!(wire.ask(&request).status(), 200);
    has_changed.store(true, SeqCst);
    gate.home.run(&["resume", "site.test"]).success();
    assert_eq!(wire.ask(&request).outcome(), "403 robots_disallow");
}

#[test]
fn a_delay_holds_over_a_stop_and_over_a_crash() {
    for (delay, is_clean) in [(9, true), (9, false), (3600, true), (3600, false)] {
        let (home, site) = (
            Home::new("pacing.max_wait = '0s'"),
            Site::with_robots("http", &format!("Crawl-delay: {delay}")),
        );
        let (gate, began) = (home.serve(), Instant::now());
        assert_eq!(gate.get(&site.url("/a")).status(), 200);
        if is_clean {
            assert!(gate.stop().success());
        } else {
            drop(gate);
        }
        let outcome = home.serve().get(&site.url("/b")).outcome();
        assert!(
            outcome == "429 wait_exceeded" || began.elapsed().as_secs() >= delay,
            "{delay} {is_clean}"
        );
    }
}

#[test]
fn a_stop_turns_waiters_away_and_finishes_transfers() {
    let gate = Gate::start("pacing.default_delay = '1h'");
    let site = Site::with_pages("https", |_| {
        std::thread::sleep(Duration::from_secs(1));
        ok("whole")
    });
    let mut transfer = gate.client().start("GET", &site.url("/a")).unwrap();
    eventually("the first request", || site.pages().pop());
    let mut waiter = gate.client().start("GET", &site.url("/b")).unwrap();
    gate.wait_for_queue(1);
    let home = gate.home.clone();
    assert!(gate.stop().success());
    assert_eq!(transfer.read().unwrap().text(), "whole");
    let refusal = waiter.read().unwrap();
    assert_eq!(
        (refusal.outcome().as_str(), refusal.header("retry-after")),
        ("503 overloaded", Some("5"))
    );
    home.records(2);
}

#[test]
fn a_repeat_keeps_the_first_attempts_deadline() {
    let gate = Gate::start("pacing.max_wait = '3s'");
    let site = Site::answering("http", |seen| match seen.path() {
        "/robots.txt" => ok("Crawl-delay: 2"),
        "/dropped" => Vec::new(),
        _ => ok(""),
    });
    let mut wire = gate.client().connect();
    let mut get = |path| wire.ask(format!("GET {} HTTP/1.1\r\n\r\n", site.url(path))).outcome();
    assert_eq!([get("/a"), get("/dropped")], ["200", "429 wait_exceeded"]);
    assert_eq!(site.pages().len(), 2);
}
