//! The gate's own fetches are judged, paced and recorded like any other.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::support::*;

const SUBDOMAINS: usize = 6;

fn redirect(url: &str) -> Vec<u8> {
    respond(&format!("302 Found\r\nLocation: {url}"), "")
}

/// A gate, the site `www.site.test` with these rules, and the outcome of one request to each of some
/// other hosts, which redirect their robots.txt to `path` there.
fn redirected_to(path: &str, rules: &str, settings: &str) -> (Gate, Site, Vec<String>) {
    let hosts: Vec<_> = (0..SUBDOMAINS).map(|number| format!("{number}.new.test")).collect();
    let pinned: String =
        hosts.iter().map(|it| format!("network.resolve.'{it}' = '127.0.0.1'\n")).collect();
    let (gate, www) = (Gate::start(&(pinned + settings)), Site::with_robots("http", rules));
    let url = www.url_at("www.site.test", path);
    let others =
        Site::answering(
            "http",
            move |seen| if seen.path() == "/robots.txt" { redirect(&url) } else { ok("") },
        );
    let answers = gate.client().get_all(hosts.iter().map(|host| others.url_at(host, "/page")));
    (gate, www, answers.iter().map(Message::outcome).collect())
}

fn evidence(gate: &Gate, host: &str, sent: usize) -> Value {
    eventually("the records", || {
        let report = gate.home.run(&["report", "--host", host, "--json"]).success().out;
        let report: Value = serde_json::from_str(&report).unwrap();
        (report["evidence"]["sent"] == sent).then(|| report["evidence"].clone())
    })
}

#[test]
fn a_hop_that_its_origin_forbids_is_never_sent_and_means_no_rules() {
    let (gate, www, outcomes) = redirected_to("/signup", "User-agent: *\nDisallow: /signup", "");
    assert_eq!(outcomes, ["200"; SUBDOMAINS]);
    assert_eq!(www.paths(), ["/robots.txt"]);
    gate.home.records(SUBDOMAINS);
    let refused = gate.home.run(&["log", "--all", "--denied", "--json"]).json_lines();
    assert!(refused.len() == SUBDOMAINS && refused.iter().all(|it| it["client"] == "gate"));
    gate.home.run(&["log", refused[0]["id"].as_str().unwrap()]).success();
}

#[test]
fn hops_keep_their_origins_pace_and_its_report_accounts_for_each() {
    // A file of that name is fetched even where it is disallowed.
    for (path, rule) in [("/signup", ""), ("/files/shop-robots.txt", "Disallow: /")] {
        let began = Instant::now();
        let (gate, www, outcomes) =
            redirected_to(path, &format!("User-agent: *\nCrawl-delay: 0.2\n{rule}"), "");
        assert_eq!(outcomes, ["200"; SUBDOMAINS]);
        assert_paced(&[&gate.home], began, &www.pages(), Duration::from_millis(200));
        let evidence = evidence(&gate, "www.site.test", SUBDOMAINS + 1);
        assert_eq!(www.log().len(), SUBDOMAINS + 1);
        assert_eq!(
            json!([evidence["gaps"][0]["requests"], evidence["gaps"][0]["too_short"]]),
            json!([SUBDOMAINS, 0])
        );
    }
}

#[test]
fn a_hop_that_gets_no_slot_in_time_leaves_the_rules_unknown() {
    let (_gate, www, mut outcomes) =
        redirected_to("/signup", crate::pacing::HOURLY, "robots = { timeout = '3s', hold = '0s' }");
    outcomes.sort();
    assert_eq!(outcomes[0], "200");
    assert_eq!(outcomes[1..], ["403 robots_unreachable"; SUBDOMAINS - 1]);
    assert_eq!(www.pages().len(), 1);
}

#[test]
fn hosts_that_redirect_to_one_robots_txt_share_one_fetch_of_it() {
    let (_gate, www, outcomes) =
        redirected_to("/robots.txt", "User-agent: *\nCrawl-delay: 3600\nDisallow: /page", "");
    assert_eq!(outcomes, ["403 robots_disallow"; SUBDOMAINS]);
    assert_eq!(www.paths(), ["/robots.txt"]);
}

#[test]
fn a_429_for_robots_txt_is_in_the_hosts_report_and_not_in_the_plain_log() {
    let gate = Gate::start("robots = { hold = '0s', retry = '1h' }");
    let site = Site::answering("http", |_| respond("429 Slow", ""));
    assert_eq!(gate.get(&site.url("/a")).outcome(), "403 robots_unreachable");
    let evidence = evidence(&gate, "site.test", 1);
    assert_eq!(
        json!([evidence["own_fetches"], evidence["pushback"][0]["status"]]),
        json!([1, 429])
    );
    gate.home.records(1);
    for file in std::fs::read_dir(gate.home.path("state/journal")).unwrap() {
        assert!(
            !std::fs::read_to_string(file.unwrap().path()).unwrap().contains(r#""client":"gate""#)
        );
    }
}

#[test]
fn a_queued_fetch_of_tdm_rep_outlives_a_reload_and_a_resume() {
    let settings = |delay| {
        format!(
            "crawler = [{{ name = 'miner', purposes = ['tdm'] }}]\npacing.default_delay = '{delay}'"
        )
    };
    let (gate, site) = (Gate::start(&settings("1h")), Site::with_robots("http", ""));
    assert_eq!(gate.get(&site.url("/a")).status(), 200);
    let mut waiter = gate.client().as_crawler("miner:x").start("GET", &site.url("/b")).unwrap();
    gate.wait_for_queue(1);
    gate.home.run(&["resume", "site.test"]).success();
    gate.reconfigure(&settings("0s"));
    assert_eq!(waiter.read().unwrap().outcome(), "200");
}

/// Serves a file that can be changed at `/static/rules`, to which each host's robots.txt redirects.
fn with_rules_elsewhere(rules: &str) -> (Site, Arc<Mutex<String>>) {
    let rules = Arc::new(Mutex::new(rules.to_owned()));
    let served = rules.clone();
    let site = Site::answering("http", move |seen| match seen.path() {
        "/robots.txt" => {
            let port = seen.request.header("host").unwrap().rsplit(':').next().unwrap();
            redirect(&format!("http://site.test:{port}/static/rules"))
        }
        "/static/rules" => ok(&*served.lock().unwrap()),
        _ => ok(""),
    });
    (site, rules)
}

#[test]
fn rules_that_cover_their_own_address_are_obeyed_and_can_be_replaced() {
    let gate = Gate::start("robots.ttl = '500ms'");
    let (site, rules) = with_rules_elsewhere("User-agent: *\nDisallow: /");
    for host in ["www.site.test", "site.test"] {
        assert_eq!(gate.get(&site.url_at(host, "/a")).outcome(), "403 robots_disallow");
    }
    *rules.lock().unwrap() = "User-agent: *\nDisallow: /static".into();
    eventually("the new rules", || (gate.get(&site.url("/a")).status() == 200).then_some(()));
}

#[test]
fn a_refresh_gets_its_slot_from_a_request_that_is_waiting_for_it() {
    // The third request's slot comes after the copy has expired, and the delay is past the timeout.
    let gate = Gate::start("robots = { ttl = '5s', timeout = '1s' }");
    let (site, _) = with_rules_elsewhere("User-agent: *\nCrawl-delay: 2");
    assert_eq!(["/a", "/b", "/c"].map(|path| gate.get(&site.url(path)).status()), [200; 3]);
}

#[test]
fn a_fetch_of_rules_for_a_hop_has_its_own_hops_judged() {
    let (gate, last) = (Gate::start(""), Site::with_robots("http", "User-agent: *\nDisallow: /"));
    let leading_to = |url: String| {
        Site::answering(
            "http",
            move |seen| if seen.path() == "/robots.txt" { redirect(&url) } else { ok("") },
        )
    };
    let second = leading_to(last.url_at("other.test", "/signup"));
    let first = leading_to(second.url_at("www.site.test", "/home"));
    assert_eq!(gate.get(&first.url("/")).status(), 200);
    assert_eq!(last.paths(), ["/robots.txt"]);
    let checked = gate.home.run(&["check", &second.url_at("www.site.test", "/")]).out;
    assert!(checked.contains("/signup, which is disallowed"), "{checked}");
}
