//! The rules themselves are tested beside the cache, on a fake clock.

use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use serde_json::Value;

use crate::pacing::HOURLY;
use crate::robots_answers::CHALLENGES;
use crate::running::Run;
use crate::support::*;

const FRESH: &str = "200 OK\r\nCache-Control: max-age=600";

/// Each page's body is the number of the request that fetched it.
fn counting(scheme: &'static str, robots: &str, head: &'static str) -> Site {
    let (robots, count) = (robots.to_owned(), AtomicUsize::new(0));
    Site::answering(scheme, move |seen| match seen.path() {
        "/robots.txt" => ok(&robots),
        _ => respond(head, (count.fetch_add(1, SeqCst) + 1).to_string()),
    })
}

fn status(answer: &Message) -> &str {
    answer.header("cache-status").unwrap().strip_prefix("crawlgate; ").unwrap()
}

#[test]
fn a_hit_uses_no_slot_and_is_still_judged() {
    for scheme in ["http", "https"] {
        let (gate, site) = (Gate::start("pacing.max_wait = '0s'"), counting(scheme, HOURLY, FRESH));
        let [first, second] = [(); 2].map(|()| gate.get(&site.url("/a")));
        assert_eq!([status(&first), status(&second)], ["fwd=uri-miss; stored", "hit"]);
        assert!(second.text() == "1" && second.header("age").is_some());
        assert_eq!(
            gate.client().with("Range: bytes=0-0").get(&site.url("/a")).header("content-range"),
            Some("bytes 0-0/1")
        );
        assert_eq!(
            gate.client().with("Cache-Control: only-if-cached").get(&site.url("/b")).outcome(),
            "504 not_cached"
        );
        let records = gate.home.records(4);
        assert!(
            records[0]["cache"] == "miss"
                && records[1]["cache"] == "hit"
                && records[1]["sent_at"].is_null()
        );
        let report: Value =
            serde_json::from_str(&gate.home.run(&["report", "--format", "json"]).out).unwrap();
        assert_eq!(
            [
                &report["totals"]["spared_requests"],
                &report["totals"]["spared_bytes"],
                &report["totals"]["bytes"]
            ],
            [2, 2, 1]
        );

        gate.reconfigure("site = [{ hosts = ['site.test'], deny = 'no more' }]");
        assert_eq!(gate.get(&site.url("/a")).outcome(), "403 site_denied");
    }
}

#[test]
fn nobody_gets_a_page_that_was_made_for_someone_else() {
    let (gate, site) =
        (Gate::start("cache.ignore_headers = ['x-our-trace']"), counting("http", "", FRESH));
    let get = |line: &str| gate.client().with(line).get(&site.url("/")).text();
    let lines = [
        "A: 1",
        "A: 1\r\nTraceparent: 00-1\r\nX-Our-Trace: 1",
        "User-Agent: Other",
        "Cookie: a",
        "Cookie: a",
        "X-Api-Key: a",
        "Accept-Language: de",
        "X-Requested-With: XMLHttpRequest",
        "Referer: /a",
        "X-Tenant-Id: 1",
        "X-Tenant-Id: 2",
        "X-Tenant-Id: 1",
    ];
    assert_eq!(lines.map(get), ["1", "1", "2", "3", "4", "5", "6", "7", "8", "9", "10", "9"]);

    for head in [
        "200 OK",
        "200 OK\r\nLast-Modified: Sun, 06 Nov 1994 08:49:37 GMT",
        "200 OK\r\nCache-Control: max-age=600\r\nSet-Cookie: a=b",
    ] {
        let site = counting("http", "", head);
        assert_eq!([(); 2].map(|()| gate.get(&site.url("/")).text()), ["1", "2"], "{head}");
    }
}

#[test]
fn an_etag_is_not_offered_for_a_request_with_other_headers() {
    let gate = Gate::start("");
    let site = Site::with_pages("http", |seen| match seen.request.header("if-none-match") {
        Some(_) => b"HTTP/1.1 304 Same\r\n\r\n".into(),
        None => respond("200 OK\r\nETag: \"1\"", seen.request.header("x-tenant-id").unwrap()),
    });
    let get = |id| gate.client().with(&format!("X-Tenant-Id: {id}")).get(&site.url("/")).text();
    assert_eq!(["a", "b", "a"].map(get), ["a", "b", "a"]);
}

#[test]
fn a_retry_after_an_error_or_a_challenge_reaches_the_site() {
    let gate =
        Gate::start("pacing.backoff = '0s'\ncrawler = [{ name = 'dev', cache_min_ttl = '1h' }]");
    let errors = ["500 No", "503 No", "401 No", "403 No", "408 No"].map(|head| (head, ""));
    for (head, body) in errors.into_iter().chain(CHALLENGES.map(|(_, head, body)| (head, body))) {
        let site = Site::with_pages("http", move |seen| match seen.path() {
            "/plain" => respond(&format!("{head}\r\nCache-Control: max-age=86400"), body),
            _ => respond(
                &format!("{head}\r\nCache-Control: max-age=86400\r\nContent-Encoding: gzip"),
                gzip(body),
            ),
        });
        for (crawler, path) in [("any:x", "/plain"), ("dev:x", "/gzip")].repeat(2) {
            gate.client().as_crawler(crawler).get(&site.url(path));
        }
        assert_eq!(site.pages().len(), 4, "{head}");
    }
}

#[test]
fn another_way_out_has_its_own_pages() {
    let (site, proxy) =
        (counting("http", "", FRESH), Site::answering("http", |_| respond(FRESH, "abroad")));
    let gate = Gate::start(&format!(
        "crawler = [{{ name = 'far', upstream = 'out' }}]\nupstream = [{{ name = 'out', urls = ['{}'] }}]",
        proxy.url("")
    ));
    assert_eq!(
        ["near:x", "far:x", "near:x"].map(|crawler| gate
            .client()
            .as_crawler(crawler)
            .get(&site.url("/"))
            .text()),
        ["1", "abroad", "1"]
    );
}

#[test]
fn a_revalidation_is_paced_and_a_304_for_another_version_is_not_believed() {
    let gate = Gate::start("pacing.default_delay = '100ms'");
    let site = Site::with_pages("http", |seen| {
        match (seen.path(), seen.request.header("if-none-match")) {
            ("/same", Some("\"1\"")) => {
                b"HTTP/1.1 304 Same\r\nETag: \"1\"\r\nNote: new\r\n\r\n".into()
            }
            (_, Some(_)) => b"HTTP/1.1 304 Same\r\nETag: \"2\"\r\n\r\n".into(),
            _ => respond("200 OK\r\nETag: \"1\"\r\nNote: old", "body"),
        }
    });
    let began = std::time::Instant::now();
    let [_, same, _, other] =
        ["/same", "/same", "/other", "/other"].map(|path| gate.get(&site.url(path)));
    assert_eq!(
        (same.status(), same.text().as_str(), same.header("note"), status(&same)),
        (200, "body", Some("new"), "fwd=stale; fwd-status=304")
    );
    assert_eq!((other.status(), other.text().as_str(), site.pages().len()), (200, "body", 5));
    assert_paced(&[&gate.home], began, &site.pages(), Duration::from_millis(100));
    assert_eq!(gate.client().with("If-None-Match: \"1\"").get(&site.url("/same")).status(), 304);
}

#[test]
fn misses_collapse_into_one_fetch_and_uncacheable_ones_go_side_by_side() {
    let (gate, together) = (Gate::start("pacing.max_in_flight = 50"), AtomicUsize::new(0));
    let site = Site::with_pages("https", move |seen| {
        std::thread::sleep(Duration::from_millis(300));
        if seen.path() == "/shared" {
            return respond(FRESH, "page");
        }
        // After the first, none is answered until all the others have come.
        if together.fetch_add(1, SeqCst) > 0 {
            eventually("the others", || (together.load(SeqCst) == 10).then_some(()));
        }
        respond("200 OK\r\nCache-Control: no-store", "page")
    });
    for (path, fetches) in [("/shared", 1), ("/own", 11)] {
        assert!(
            gate.client()
                .get_all(vec![site.url(path); 10])
                .iter()
                .all(|answer| answer.text() == "page")
        );
        assert_eq!(site.pages().len(), fetches);
    }
}

#[test]
fn waiters_look_again_when_their_turn_comes() {
    let (gate, site) = (Gate::start("pacing.default_delay = '500ms'"), counting("http", "", FRESH));
    gate.get(&site.url("/first"));
    assert!(
        gate.client().get_all(vec![site.url("/a"); 8]).iter().all(|answer| answer.text() == "2")
    );
}

#[test]
fn an_unsafe_request_and_a_purge_each_make_the_next_one_fetch() {
    let (gate, site) = (Gate::start(""), counting("http", "", FRESH));
    let pages = || {
        [site.url("/a"), site.url("/b"), site.url_at("other.test", "/a")]
            .map(|url| gate.get(&url).text())
    };
    assert_eq!(pages(), ["1", "2", "3"]);
    gate.client().request("POST", &site.url("/a"), b"x");
    assert_eq!(pages(), ["5", "2", "3"]);
    for (what, expected) in [
        (site.url("/b"), ["5", "6", "3"]),
        ("Site.test".into(), ["7", "8", "3"]),
        ("--all".into(), ["9", "10", "11"]),
    ] {
        gate.home.run(&["cache", "purge", &what]).success();
        assert_eq!(pages(), expected);
    }
    gate.home.records(16);
    let figures = &gate.home.run(&["cache", "--json"]).success().json_lines()[0];
    assert_eq!([&figures["entries"], &figures["hits"], &figures["misses"]], [3, 5, 10]);
}

#[test]
fn a_body_that_may_be_cut_is_not_stored() {
    let gate = Gate::start("");
    for rest in [
        "Content-Length: 9\r\n\r\nhalf",
        "Transfer-Encoding: chunked\r\n\r\n4\r\nhalf\r\n",
        "\r\nwho knows",
    ] {
        let site = Site::with_pages("http", move |_| {
            format!("HTTP/1.1 {FRESH}\r\nConnection: close\r\n{rest}").into()
        });
        (0..2).for_each(|_| drop(gate.client().start("GET", &site.url("/")).unwrap().read()));
        assert_eq!(site.pages().len(), 2);
    }
}

/// `/N` is N bytes long.
fn sized() -> Site {
    Site::with_pages("http", |seen| respond(FRESH, pattern(seen.path()[1..].parse().unwrap())))
}

fn pattern(length: usize) -> Vec<u8> {
    (0..length).map(|at| (at % 251) as u8).collect()
}

#[test]
fn the_disk_outlives_a_crash_and_damage_to_it_is_a_miss() {
    let (home, site) = (Home::new(""), sized());
    let crawl = || {
        let gate = home.serve();
        // Twice, since the second waits for the first to be stored.
        for length in [0, 5000, 3_000_000].repeat(2) {
            assert!(gate.get(&site.url(&format!("/{length}"))).body == pattern(length));
        }
        assert_eq!(
            gate.client().with("Range: bytes=2000000-2000001").get(&site.url("/3000000")).body,
            pattern(2_000_002)[2_000_000..]
        );
        home.run(&["cache"]).success();
        site.pages().len()
    };
    assert_eq!([crawl(), crawl()], [3, 3]);
    let damage = |path, offset| {
        std::fs::OpenOptions::new()
            .write(true)
            .open(path)
            .unwrap()
            .write_all_at(&[0xff; 200], offset)
            .unwrap()
    };
    damage(
        home.path("state/cache/bodies").read_dir().unwrap().next().unwrap().unwrap().path(),
        2_500_000,
    );
    assert_eq!([crawl(), crawl()], [4, 4]);
    std::fs::remove_file(home.path("state/cache/index.db-wal")).unwrap();
    damage(home.path("state/cache/index.db"), 0);
    assert_eq!([crawl(), crawl()], [7, 7]);
    assert_eq!(home.path("state/cache/bodies").read_dir().unwrap().count(), 1);
}

#[test]
fn the_disk_keeps_to_its_size_and_losing_it_only_stops_the_caching() {
    let (gate, site) = (Gate::start("cache.disk_size = '4MiB'"), sized());
    let bodies = gate.home.path("state/cache/bodies");
    for length in (1_000_000..1_000_010).chain([3_000_000]).flat_map(|length| [length; 2]) {
        assert_eq!(gate.get(&site.url(&format!("/{length}"))).body.len(), length);
    }
    assert_eq!(gate.home.run(&["cache", "--json"]).json_lines()[0]["entries"], 4);
    assert_eq!((bodies.read_dir().unwrap().count(), site.pages().len()), (4, 12));
    std::fs::remove_dir_all(bodies).unwrap();
    assert!([(); 2].iter().all(|()| gate.get(&site.url("/1000009")).body == pattern(1_000_009)));
}

#[test]
fn a_replayed_run_touches_nothing_and_its_pages_are_its_own() {
    let (home, site) = (
        Home::new(""),
        counting("https", "", "200 OK\r\nCache-Control: no-store\r\nSet-Cookie: s=1"),
    );
    let crawl = |flags: &[&str]| {
        let run = Run::start(&home, flags);
        let texts = ["A: 1", "Cookie: s=1"]
            .map(|line| run.client.clone().with(line).get(&site.url("/")).text());
        run.end();
        texts
    };
    let replay = ["--crawler", "dev", "--replay", "1h"];
    assert_eq!([crawl(&replay), crawl(&replay)], [["1", "2"]; 2]);
    assert_eq!(site.log().len(), 3);
    assert_eq!(crawl(&["--crawler", "other", "--replay", "1h"]), ["3", "4"]);
    assert_eq!(crawl(&["--crawler", "dev"]), ["5", "6"]);

    home.configure("crawler = [{ name = 'dev', cache_min_ttl = '1h' }]");
    assert_eq!(crawl(&["--crawler", "dev"]), ["1", "2"]);
}

#[test]
fn a_newer_answer_ends_the_old_page_even_if_it_cannot_be_stored() {
    let (gate, count) = (Gate::start(""), AtomicUsize::new(0));
    let site = Site::with_pages("http", move |_| {
        respond(if count.fetch_add(1, SeqCst) == 0 { FRESH } else { "410 Gone" }, "")
    });
    assert_eq!(
        ["B3: 1", "Cache-Control: no-cache", "B3: 1"].map(|line| gate
            .client()
            .with(line)
            .get(&site.url("/"))
            .status()),
        [200, 410, 410]
    );
}

#[test]
fn a_leader_whose_client_stops_reading_does_not_hold_its_followers() {
    let (gate, site) =
        (Gate::start("pacing.max_wait = '1h'\nnetwork.read_timeout = '1h'"), sized());
    let mut deaf = gate.client().start("GET", &site.url("/30000000")).unwrap();
    deaf.read_head().unwrap();
    assert_eq!(gate.get(&site.url("/30000000")).body.len(), 30_000_000);
}
