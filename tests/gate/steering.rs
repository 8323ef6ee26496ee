//! A crawler's `weight`, `daily_limit` and `hosts`, and a site's `bandwidth`.

use std::time::{Duration, Instant};

use crate::blocks::NO_WAITING;
use crate::support::*;

pub const WEIGHTS: &str = "crawler = [{ name = 'urgent', weight = 4 }, { name = 'bulk' }]\n";
pub const LIMITED: &str = "crawler = [{ name = 'a', daily_limit = 3 }, { name = 'b' }]\n";
pub const NARROW: &str = "site = [{ hosts = ['site.test'], bandwidth = '400KiB/s' }]\n";

/// Queues eight pages for each of `WEIGHTS` while the site is paused. Returns how many of the first ten were urgent.
pub fn urgent_share([bulk, urgent]: [&Gate; 2]) -> usize {
    let site = crate::fleet::busy_site();
    for gate in [bulk, urgent] {
        gate.get(&site.url("/robots.txt"));
    }
    bulk.get(&site.url("/busy"));
    let queue = |gate: &Gate, name: &str| {
        let client = gate.client().as_crawler(&format!("{name}:x"));
        let start = |page| client.start("GET", &site.url(&format!("/{name}/{page}"))).unwrap();
        (0..8).map(start).collect::<Vec<_>>()
    };
    let waiting = [queue(bulk, "bulk"), queue(urgent, "urgent")];
    let depth = if bulk.address == urgent.address { 16 } else { 8 };
    [bulk, urgent].into_iter().for_each(|gate| gate.wait_for_queue(depth));
    bulk.home.run(&["resume", "site.test"]).success();
    waiting
        .into_iter()
        .flatten()
        .for_each(|mut wire| assert_eq!(wire.read().unwrap().status(), 200));
    site.pages()[1..11].iter().filter(|seen| seen.path().starts_with("/urgent")).count()
}

/// Fetches 200 KiB through each gate at once, which takes a second at the bandwidth of `NARROW`.
pub fn assert_throttled(gates: [&Gate; 2]) {
    let page: Vec<u8> = (0..200 << 10).map(|at| (at % 251) as u8).collect();
    let answer = ok(&page);
    let (site, began) = (Site::with_pages("http", move |_| answer.clone()), Instant::now());
    let urls = [site.url("/a"), site.url_at("www.site.test", "/b")];
    std::thread::scope(|scope| {
        for (gate, url) in gates.iter().zip(&urls) {
            scope.spawn(|| assert!(gate.get(url).body == page));
        }
    });
    assert!(began.elapsed() >= Duration::from_secs(1));
}

#[test]
fn weight_sets_a_crawlers_share() {
    let gate = Gate::start(&format!(
        "pacing.default_delay = '200ms'\npacing.domain_delay = '0s'\n{WEIGHTS}"
    ));
    assert!(urgent_share([&gate, &gate]) >= 7);
}

#[test]
fn transfers_share_a_sites_bandwidth() {
    let gate = Gate::start(NARROW);
    assert_throttled([&gate, &gate]);
}

#[test]
fn a_crawlers_daily_limit_counts_every_site_and_survives_a_stop() {
    let (home, site) =
        (Home::new(&format!("{NO_WAITING}{LIMITED}")), Site::with_robots("http", ""));
    let get =
        |gate: &Gate, crawler, host| gate.client().as_crawler(crawler).get(&site.url_at(host, "/"));
    let gate = home.serve();
    assert_eq!(["site.test", "other.test"].map(|host| get(&gate, "a:x", host).status()), [200; 2]);
    assert!(gate.stop().success());
    let gate = home.serve();
    assert_eq!(get(&gate, "a:x", "site.test").status(), 200);
    let refusal = get(&gate, "a:x", "other.test");
    assert_eq!(refusal.outcome(), "429 daily_limit");
    assert!(refusal.text().contains("the crawler a has used up today's limit of 3"));
    assert_eq!(get(&gate, "b:x", "other.test").status(), 200);
}

#[test]
fn a_crawler_reaches_only_its_hosts_even_by_passing_through() {
    let gate = Gate::start(
        "crawler = [{ name = 'a', hosts = ['Site.test'] }]
        site = [{ hosts = ['other.test'], pass_through = true }]",
    );
    let (client, site) = (gate.client().as_crawler("a:x"), Site::with_robots("https", ""));
    let outcomes = ["site.test", "www.site.test", "other.test", "127.0.0.1"]
        .map(|host| client.get(&site.url_at(host, "/")).outcome());
    assert_eq!(outcomes, ["200", "200", "403 out_of_scope", "403 out_of_scope"]);
    assert_eq!(client.get(&site.url_at("other.test", "/robots.txt")).outcome(), "403 out_of_scope");
    assert!(site.log().iter().all(|seen| seen.host().ends_with("site.test")));
}
