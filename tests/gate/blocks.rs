//! What a site's answers do to its pace: challenges, failures, rate limits and latency.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use crate::support::*;

pub const NO_WAITING: &str = "pacing = { max_wait = '0s', backoff = '10m' }\n";

/// Forbids every page but those under /open/.
pub fn blocking_site() -> Site {
    Site::with_pages("http", |seen| {
        if seen.path().starts_with("/open/") { ok("") } else { respond("403 Forbidden", "no") }
    })
}

#[test]
fn a_challenge_or_a_402_reaches_the_client_and_pauses_the_site() {
    let anubis = br#"<html><script id="anubis_challenge" type="application/json">{}</script>"#;
    let gzipped = gzip(anubis);
    for (status, body, blocked) in [
        ("403 No\r\ncf-mitigated: challenge", &b"wait"[..], "challenge: Cloudflare"),
        ("202 Accepted\r\nx-amzn-waf-action: challenge", b"", "challenge: AWS WAF"),
        ("200 OK\r\nContent-Type: text/html", anubis, "challenge: Anubis"),
        ("200 OK\r\nContent-Encoding: gzip", &gzipped, "challenge: Anubis"),
        ("402 Pay\r\ncrawler-price: USD 0.01", b"pay", "payment_required"),
    ] {
        let answer = respond(status, body);
        let (gate, site) =
            (Gate::start(NO_WAITING), Site::with_pages("http", move |_| answer.clone()));
        let got = gate.get(&site.url("/a"));
        assert_eq!((got.outcome().as_str(), &got.body[..]), (&status[..3], body));
        assert_eq!(gate.home.records(1)[0]["blocked"], blocked);
        assert_eq!(gate.get(&site.url_at("www.site.test", "/b")).outcome(), "429 wait_exceeded");
        assert_eq!(site.log().len(), 2);
    }
}

#[test]
fn a_page_about_a_challenge_is_not_one() {
    let site =
        Site::with_pages("http", |_| ok(r#"<p>Look for <code>id="anubis_challenge"</code>"#));
    let gate = Gate::start(NO_WAITING);
    assert_eq!(["/a", "/b"].map(|path| gate.get(&site.url(path)).status()), [200; 2]);
}

#[test]
fn ten_failures_in_a_row_pause_a_site_and_everything_names_the_cause() {
    let (gate, site) = (Gate::start(NO_WAITING), blocking_site());
    let get = |gate: &Gate, path: &str| gate.client().as_crawler("prices:x").get(&site.url(path));
    let nine = || (0..9).map(|page| format!("/{page}"));
    for path in nine().chain(["/open/".into()]).chain(nine()).chain(nine()) {
        assert!(get(&gate, &path).header("crawlgate-refusal").is_none(), "{path}");
    }
    assert_eq!(get(&gate, "/9?token=secret").outcome(), "403");
    let blocked: Vec<_> =
        gate.home.records(29).into_iter().filter(|it| it["blocked"] == "failures").collect();
    assert_eq!(blocked.len(), 1);
    let url = blocked[0]["url"].as_str().unwrap();
    let cause =
        format!("failed 10 different URLs in a row, the last with 403 ({url}, for prices, at 2");
    assert!(!url.contains("secret"));
    gate.wait_for_log(&cause);
    assert!(gate.has_metric("pauses_total{cause=\"failures\"} 1"));
    assert!(gate.admin("GET /hosts", "").text().contains("failed 10 different URLs"));
    let report = gate.home.run(&["report"]).success().out;
    assert!(
        report.contains("Refusals by sites") && !report.contains("Nothing was refused"),
        "{report}"
    );

    let home = gate.home.clone();
    drop(gate);
    let gate = home.serve();
    assert!(get(&gate, "/open/").text().contains(&cause));
    home.run(&["resume", "site.test"]).success();
    assert_eq!(["/10", "/11"].map(|path| get(&gate, path).outcome()), ["403"; 2]);
}

#[test]
fn timeouts_count_as_failures() {
    let gate = Gate::start(&format!("{NO_WAITING}network.read_timeout = '100ms'"));
    let site = Site::start("127.0.0.1:0", None, |seen, wire| {
        if seen.path() == "/robots.txt" {
            wire.send(ok(""));
        }
        true
    });
    eventually("robots.txt", || (gate.get(&site.url("/robots.txt")).status() == 200).then_some(()));
    let outcomes: Vec<_> =
        (0..11).map(|page| gate.get(&site.url(&format!("/{page}"))).status()).collect();
    assert_eq!(outcomes, [[504; 10].as_slice(), &[429]].concat());
}

/// Each path is the number of requests that it says are left for ten minutes.
pub fn limited_site() -> Site {
    Site::with_pages("http", |seen| {
        respond(&format!("200 OK\r\nRateLimit: \"api\";r={};t=600", &seen.path()[1..]), "")
    })
}

#[test]
fn a_rate_limit_is_spread_or_waited_out_even_over_a_restart() {
    for (path, expected) in
        [("/10", "every 60 s so that its rate limit lasts"), ("/0", "its rate limit is used up")]
    {
        let (home, site) = (Home::new(NO_WAITING), limited_site());
        let gate = home.serve();
        assert_eq!(gate.get(&site.url(path)).status(), 200);
        assert!(home.records(1)[0]["blocked"].is_null());
        assert!(gate.stop().success());
        let text = home.serve().get(&site.url("/9")).text();
        assert!(text.contains(expected), "{text}");
    }
}

pub fn slow_site() -> Site {
    Site::with_pages("http", |_| {
        std::thread::sleep(Duration::from_millis(1100));
        ok("")
    })
}

#[test]
fn a_slow_site_gets_longer_gaps() {
    let (gate, site, began) = (Gate::start(""), slow_site(), Instant::now());
    assert_eq!(["/a", "/b"].map(|path| gate.get(&site.url(path)).status()), [200; 2]);
    assert_paced(&[&gate.home], began, &site.pages(), Duration::from_millis(2200));
    assert!(gate.home.records(2)[1]["delay_ms"].as_u64().unwrap() >= 2200);
}

#[test]
fn a_request_is_in_flight_until_its_answer_even_if_its_client_has_left() {
    let (gate, may_answer) =
        (Gate::start("pacing.latency_factor = 0"), Arc::new(AtomicBool::new(false)));
    let is_ready = may_answer.clone();
    let site = Site::with_pages("http", move |_| {
        eventually("leave to answer", || is_ready.load(SeqCst).then_some(()));
        ok("")
    });
    let left = ["/a", "/b"].map(|path| gate.client().start("GET", &site.url(path)).unwrap());
    eventually("both", || (site.pages().len() == 2).then_some(()));
    drop(left);
    gate.home.records(2);
    let mut third = gate.client().start("GET", &site.url("/c")).unwrap();
    gate.wait_for_queue(1);
    assert_eq!(site.pages().len(), 2);
    may_answer.store(true, SeqCst);
    assert_eq!(third.read().unwrap().status(), 200);
}

#[test]
fn event_streams_do_not_shut_a_site() {
    let gate = Gate::start(NO_WAITING);
    let site = Site::with_pages("http", |_| {
        b"HTTP/1.1 200 OK\r\nContent-Type: Text/Event-Stream\r\n\r\ndata: 1\n\n".into()
    });
    let mut streams = Vec::new();
    for number in 0..4 {
        let mut stream = gate.client().start("GET", &site.url(&format!("/{number}"))).unwrap();
        assert_eq!(stream.read_head().unwrap().status(), 200);
        streams.push(stream);
    }
}

#[test]
fn a_closed_site_refuses_a_broad_crawler_at_once_and_holds_one_that_has_no_other() {
    let settings =
        "pacing.max_wait = '2h'\nsite = [{ hosts = ['xn--bcher-kva.test'], daily_limit = 1 }]";
    let site = Site::answering("http", |seen| match (seen.host(), seen.path()) {
        ("1.new.test", "/robots.txt") => ok("Crawl-delay: 3600"),
        ("site.test", "/") => respond("429 Slow\r\nRetry-After: 3600", ""),
        _ => ok(""),
    });
    for (closed, outcome) in [
        ("1.new.test", "429 wait_exceeded"),
        ("site.test", "429 wait_exceeded"),
        ("xn--bcher-kva.test", "429 daily_limit"),
    ] {
        let gate = Gate::start(&(pinned(&["1.new.test"]) + settings));
        let [broad, narrow] = ["broad:x", "narrow:x"].map(|it| gate.client().as_crawler(it));
        broad.get(&site.url_at("other.test", "/"));
        narrow.get(&site.url_at(closed, "/"));
        let refusal = broad.get(&site.url_at(closed, "/a"));
        assert_eq!(refusal.outcome(), outcome);
        assert!(refusal.header("retry-after").unwrap().parse::<u32>().unwrap() > 800);
        let began = Instant::now();
        assert_eq!(
            narrow.with("Prefer: wait=1").get(&site.url_at(closed, "/a")).outcome(),
            outcome
        );
        assert!(began.elapsed() >= Duration::from_secs(1));
    }
}
