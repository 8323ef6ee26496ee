use std::io::{BufRead, BufReader};
use std::process::Stdio;

use serde_json::json;

use crate::robots::NO_CART;
use crate::support::*;

#[test]
fn a_record_says_who_asked_for_what_and_why_it_went_as_it_did() {
    let (gate, site) =
        (Gate::start("pacing.default_delay = '10ms'"), Site::with_robots("https", NO_CART));
    let client = gate.client().as_agent("AcmeBot/1").as_crawler("prices:x");
    client.get(&site.url("/a"));
    client.get(&site.url("/cart/1"));
    let records = gate.home.records(2);
    let common = json!({"crawler": "prices", "agent": "AcmeBot", "client": "127.0.0.1", "method": "GET", "group": "*",
        "robots_sha256": crawlgate::tls::sha256_hex(NO_CART.as_bytes())});
    let allowed = json!({"url": site.url("/a"), "decision": "allow", "status": 200, "bytes": 7, "delay_ms": 10, "reason": null});
    let denied = json!({"decision": "deny", "reason": "robots_disallow", "rule": "Disallow: /cart/", "line": 2, "status": 403, "sent_at": null});
    for (record, expected) in [(0, &common), (1, &common), (0, &allowed), (1, &denied)] {
        for (field, value) in expected.as_object().unwrap() {
            assert_eq!(&records[record][field], value, "{field}");
        }
    }
    assert!(
        records[0]["sent_at"].as_str() <= records[0]["time"].as_str()
            && records[0]["id"] != records[1]["id"]
    );
    assert!(gate.wait_for_log("robots_disallow").contains("line 2: Disallow: /cart/"));
}

#[test]
fn what_cannot_be_parsed_is_recorded_and_an_empty_connection_is_not() {
    let gate = Gate::start("");
    let client = gate.client();
    drop((client.connect(), client.tunnel("site.test:443")));
    assert_eq!(client.connect().ask("GET http://site.test/<a> HTTP/1.1\r\n\r\n").status(), 400);
    assert_eq!(
        client.get(&format!("http://site.test:80/{}", "a".repeat(40_000))).outcome(),
        "414 bad_request"
    );
    assert_eq!(
        client
            .clone()
            .with(&format!("Big: {}", "a".repeat(100_000)))
            .get("http://site.test:80/")
            .status(),
        431
    );
    assert!(Wire::new(client.tunnel("site.test:22").unwrap()).send([0, 1, 2]).is_closed());
    assert!(gate.home.records(4).iter().all(|record| record["reason"] == "bad_request"));
}

#[test]
fn no_credential_is_written() {
    let (gate, site) = (Gate::start(""), Site::with_robots("http", NO_CART));
    let client = gate
        .client()
        .as_crawler("name:hunter2")
        .with("Cookie: s=hunter2")
        .with("Authorization: hunter2");
    for path in ["/a", "/cart/"] {
        client.get(&site.url_at("user:hunter2@site.test", &format!("{path}?api_key=hunter2&q=1")));
    }
    assert_eq!(site.pages()[0].path(), "/a?api_key=hunter2&q=1");
    let written = format!("{:?}{}", gate.home.records(2), gate.wait_for_log("robots_disallow"));
    assert!(written.contains("/a?api_key=***&q=1") && !written.contains("hunter2"), "{written}");
}

#[test]
fn codes_and_ids_are_masked_only_if_they_look_like_secrets() {
    let (gate, site) = (Gate::start(""), Site::with_robots("http", NO_CART));
    let (secret, plain) = ("b6907d289e10d714a6e88b30761fae22", "code=US&sid=12&code=SKU-12345-XL");
    let query = |it, pin| format!("/cart/?appid={it}&code={it}&sid={it}&auth_code={pin}&{plain}");
    let url = site.url(&query(secret, "493817"));
    gate.get(&url);
    assert_eq!(gate.home.records(1)[0]["url"], site.url(&query("***", "***")));
    assert!(!gate.wait_for_log("robots_disallow").contains(secret));
}

#[test]
fn log_filters_with_no_gate_running_and_keeps_a_sites_text_harmless() {
    let (gate, site) = (Gate::start(""), Site::with_robots("http", NO_CART));
    gate.client().as_crawler("one\x1b[2J:x").get(&site.url("/cart/1"));
    gate.client().as_crawler("two:x").get(&site.url_at("www.site.test", "/a"));
    let home = gate.home.clone();
    gate.stop();
    for (filter, count) in [
        ("", 2),
        ("--denied", 1),
        ("--host SITE.test.", 1),
        ("--crawler two", 1),
        ("--crawler two --denied", 0),
        ("--reason robots_disallow", 1),
        ("--since 1h", 2),
        ("--until 1h", 0),
        ("--since 2999-01-01", 0),
    ] {
        let args: Vec<_> = ["log", "--json"].into_iter().chain(filter.split_whitespace()).collect();
        assert_eq!(home.run(&args).success().json_lines().len(), count, "{filter}");
    }
    let table = home.run(&["log"]).success().out;
    assert!(
        table.contains("robots_disallow line 2: Disallow: /cart/") && !table.contains('\x1b'),
        "{table}"
    );
}

#[test]
fn log_follows_over_a_restart_and_ends_quietly_in_a_closed_pipe() {
    let (home, site) = (Home::new(""), Site::with_robots("http", ""));
    let mut log = home
        .command(&["log", "--follow", "--json"])
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let mut lines = BufReader::new(log.stdout.take().unwrap()).lines();
    for path in ["/first", "/second"] {
        let gate = home.serve();
        gate.get(&site.url(path));
        assert!(lines.next().unwrap().unwrap().contains(path));
    }
    drop(lines);
    let gate = home.serve();
    gate.get(&site.url("/third"));
    let ended = log.wait_with_output().unwrap();
    let said = String::from_utf8(ended.stderr).unwrap();
    assert!(ended.status.success() && said.lines().all(|it| it.ends_with(" yet")), "{said}");
}

#[test]
fn every_refusal_of_a_flood_is_recorded_and_either_logged_or_counted() {
    const FLOOD: usize = 6000;
    let gate = Gate::start("site = [{ hosts = ['*'], deny = 'no' }]");
    let mut wire = gate.client().connect();
    for _ in 0..FLOOD / 100 {
        wire.send("GET http://site.test/ HTTP/1.1\r\n\r\n".repeat(100));
        (0..100).for_each(|_| assert_eq!(wire.read().unwrap().status(), 403));
    }
    gate.home.records(FLOOD);
    let home = gate.home.clone();
    assert!(gate.stop().success());
    let log = std::fs::read_to_string(home.path("serve.log")).unwrap();
    let count = |line: &str| match line.split_once(" more refusal") {
        Some((before, _)) => before.rsplit(' ').next().unwrap().replace(',', "").parse().unwrap(),
        None => usize::from(line.contains("site_denied")),
    };
    assert_eq!(log.lines().map(count).sum::<usize>(), FLOOD);
}

#[test]
fn a_request_whose_client_leaves_at_once_is_recorded() {
    let (gate, site) = (Gate::start(""), Site::with_robots("http", ""));
    // Stopped, so that each request and its hang-up are there together.
    gate.signal(rustix::process::Signal::STOP);
    for _ in 0..20 {
        drop(gate.client().start("GET", &site.url("/a")));
    }
    gate.signal(rustix::process::Signal::CONT);
    assert!(gate.home.records(20).iter().all(|record| record["url"] == site.url("/a")));
}
