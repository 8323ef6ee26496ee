//! A site's twins keep one pace, and a domain's names keep a gap between them.

use std::time::{Duration, Instant};

use jiff::Timestamp;
use serde_json::{Value, json};

use crate::pacing::HOURLY;
use crate::robots::NO_CART;
use crate::support::*;

const TWINS: [&str; 2] = ["site.test", "www.site.test"];

pub fn blogs(count: usize) -> Vec<String> {
    (0..count).map(|number| format!("{number}.new.test")).collect()
}

/// By the journals. A page may come sooner only just after its own robots.txt.
#[track_caller]
pub fn assert_domain_paced(homes: &[&Home], count: usize, delay: Duration) {
    let mut records = eventually("each record", || {
        let logs = homes.iter().flat_map(|home| home.run(&["log", "--all", "--json"]).json_lines());
        Some(logs.collect::<Vec<_>>()).filter(|it| it.len() == count)
    });
    let text = |record: &Value, key: &str| record[key].as_str().unwrap().to_owned();
    records.sort_by_key(|it| text(it, "sent_at"));
    for pair in records.windows(2) {
        let origin = text(&pair[0], "url").strip_suffix("robots.txt").map(String::from);
        if origin.is_none_or(|origin| !text(&pair[1], "url").starts_with(&origin)) {
            assert_gaps(pair, delay);
        }
    }
}

#[test]
fn twins_keep_one_pace_and_each_its_own_robots_txt() {
    let gate = Gate::start("");
    let site = Site::answering("http", |seen| match (seen.path(), seen.host()) {
        ("/robots.txt", "site.test") => ok("User-agent: *\nCrawl-delay: 0.2\nDisallow: /x"),
        ("/robots.txt", _) => ok("User-agent: TestBot\nCrawl-delay: 0.2"),
        _ => ok(""),
    });
    let began = Instant::now();
    gate.client()
        .as_agent("TestBot")
        .get_all((0..6).map(|page| site.url_at(TWINS[page % 2], &format!("/{page}"))));
    assert_paced(&[&gate.home], began, &site.pages(), Duration::from_millis(200));
    assert!(gate.home.run(&["report", "--host", "site.test"]).out.contains("was sent 8 requests"));
    assert_eq!(TWINS.map(|it| gate.get(&site.url_at(it, "/x")).status()), [403, 200]);
}

#[test]
fn an_entry_covers_the_twin_except_for_what_loosens_a_rule() {
    let site = Site::with_robots("http", NO_CART);
    let permission = "permission = { paths = ['/'], by = 'a', reason = 'b', until = '2999-01-01' }";
    let closed = "{ hosts = ['*'], deny = 'no' }";
    for (entries, expected) in [
        ("{ hosts = ['site.test'], deny = 'no' }".into(), ["403 site_denied"; 2]),
        ("{ hosts = ['www.site.test'], deny = 'no' }".into(), ["403 site_denied"; 2]),
        (format!("{closed}, {{ hosts = ['site.test'] }}"), ["403 robots_disallow"; 2]),
        (
            "{ hosts = ['site.test'], deny = 'no' }, { hosts = ['www.site.test'] }".into(),
            ["403 site_denied", "403 robots_disallow"],
        ),
        (
            "{ hosts = ['site.test'] }, { hosts = ['*.site.test'], deny = 'no' }".into(),
            ["403 robots_disallow", "403 site_denied"],
        ),
        (format!("{{ hosts = ['site.test'], {permission} }}"), ["200", "403 robots_disallow"]),
        (
            format!("{closed}, {{ hosts = ['site.test'], pass_through = true }}"),
            ["200", "403 site_denied"],
        ),
    ] {
        let gate = Gate::start(&format!("site = [{entries}]"));
        assert_eq!(
            TWINS.map(|it| gate.get(&site.url_at(it, "/cart/1")).outcome()),
            expected,
            "{entries}"
        );
    }
}

#[test]
fn twins_have_one_daily_count() {
    let gate = Gate::start(
        "pacing.max_wait = '0s'\nsite = [{ hosts = ['site.test'], daily_limit = 2 }, { hosts = ['www.site.test'] }]",
    );
    let site = Site::with_robots("http", "");
    let outcomes = [0, 1, 1].map(|at| gate.get(&site.url_at(TWINS[at], "/")).outcome());
    assert_eq!(outcomes, ["200", "200", "429 daily_limit"]);
}

#[test]
fn what_version_0_1_stored_for_a_www_binds_its_twin() {
    let (now, site) = (Timestamp::now(), Site::with_robots("http", HOURLY));
    let (hour, later) = (json!({ "secs": 3600, "nanos": 0 }), now + Duration::from_hours(1));
    for (key, value, expected) in [
        ("clocks", json!([[1, now, hour]]), "no slot for site.test"),
        ("paused_until", json!(later), "site.test answered 429 or 503"),
        ("count", json!({ "sent": 5, "day_ends": later }), "today's limit of 5"),
    ] {
        let home = Home::new(
            "pacing.max_wait = '0s'\nsite = [{ hosts = ['www.site.test'], delay = '1h', daily_limit = 5 }]",
        );
        home.copy_state_of_format(1);
        let mut row = json!({
            "saved_at": now, "clocks": [], "paused_until": null, "backoff": hour, "crashed_before": null,
            "count": { "sent": 0, "day_ends": now }, "members": [],
        });
        row[key] = value;
        let database = rusqlite::Connection::open(home.path("state/state.db")).unwrap();
        database.execute("DELETE FROM pacing", ()).unwrap();
        database
            .execute("INSERT INTO pacing VALUES ('www.site.test', ?)", [row.to_string()])
            .unwrap();
        drop(database);
        for _ in 0..2 {
            let gate = home.serve();
            let text = gate.get(&site.url("/")).text();
            assert!(text.contains(expected), "{text}");
            assert!(gate.stop().success());
        }
        if key == "paused_until" {
            let gate = home.serve();
            home.run(&["resume", "site.test"]).success();
            assert!(gate.stop().success());
            assert_eq!(home.serve().get(&site.url("/")).status(), 200, "the pause came back");
        }
    }
}

#[test]
fn a_domains_names_keep_a_gap_that_robots_timeout_does_not_count() {
    let (names, site) = (blogs(12), Site::with_robots("https", ""));
    let gate =
        Gate::start(&(pinned(&names) + "pacing.domain_delay = '300ms'\nrobots.timeout = '2s'"));
    let answers = gate.client().get_all(names.iter().map(|name| site.url_at(name, "/")));
    assert!(answers.iter().all(|it| it.status() == 200));
    assert_eq!(site.robots_fetches(), 12);
    assert_domain_paced(&[&gate.home], 24, Duration::from_millis(300));
}

#[test]
fn a_first_page_a_shorter_delay_and_an_address_do_not_wait_for_the_domain() {
    let (names, site) = (blogs(3), Site::with_robots("http", ""));
    let settings = "pacing = { domain_delay = '10m', max_wait = '1s' }
        robots.timeout = '1s'
        site = [{ hosts = ['2.new.test'], delay = '1ms' }]";
    let gate = Gate::start(&(pinned(&names) + settings));
    let get = |host: &str| gate.get(&site.url_at(host, "/"));
    for host in ["0.new.test", "2.new.test", "2.new.test", "127.0.0.1", "127.0.0.1", "other.test"] {
        assert_eq!(get(host).status(), 200, "{host}");
    }
    for refusal in ["0.new.test", "1.new.test"].map(get) {
        assert_eq!(refusal.outcome(), "429 wait_exceeded");
        assert!(
            refusal
                .text()
                .contains("all names under new.test together take one request every 10 min")
        );
    }
    assert!(site.log().iter().all(|seen| seen.host() != "1.new.test"));
}

#[test]
fn a_name_whose_dial_hangs_does_not_hold_its_domain_up() {
    let (names, site) = (blogs(2), Site::with_robots("https", ""));
    let settings =
        "pacing.domain_delay = '50ms'\nnetwork.connect_timeout = '1h'\nrobots.timeout = '1h'";
    let gate = Gate::start(&(pinned(&names) + settings));
    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("https://0.new.test:{}/", silent.local_addr().unwrap().port());
    let _hanging = (gate.client().start("GET", &url), silent.accept().unwrap());
    assert_eq!(gate.get(&site.url_at("1.new.test", "/")).status(), 200);
}

#[test]
fn a_redirect_of_robots_txt_outlasts_a_domain_delay_that_is_longer_than_its_timeout() {
    let gate = Gate::start(
        &(pinned(&blogs(2))
            + "pacing.domain_delay = '1s'\nrobots = { timeout = '1s', hold = '0s' }"),
    );
    let site = Site::answering("http", |seen| match (seen.host(), seen.path()) {
        ("0.new.test", "/robots.txt") => {
            let port = seen.request.header("host").unwrap().split(':').nth(1).unwrap();
            respond(&format!("301 Moved\r\nLocation: http://1.new.test:{port}/rules"), "")
        }
        (_, "/rules") => ok(NO_CART),
        _ => ok(""),
    });
    assert_eq!(gate.get(&site.url_at("0.new.test", "/cart/1")).outcome(), "403 robots_disallow");
}
