//! What one gate learns of a site, or is told of it, binds the others.

use std::time::{Duration, Instant};

use crate::blocks::{NO_WAITING, blocking_site, limited_site, slow_site};
use crate::deny::DENY;
use crate::domains::{assert_domain_paced, blogs};
use crate::fleet::{fleet, wait_until_ready};
use crate::steering::{LIMITED, NARROW, WEIGHTS, assert_throttled, urgent_share};
use crate::support::*;

fn two_gates(settings: &str) -> (Redis, [Gate; 2]) {
    let redis = Redis::start(&[]);
    let gates = fleet(&format!("{}\n{settings}", redis.settings()));
    gates.iter().for_each(wait_until_ready);
    (redis, gates)
}

#[test]
#[ignore = "needs Redis: tests/fleet"]
fn a_domain_keeps_its_gap() {
    let (names, site) = (blogs(8), Site::with_robots("http", ""));
    let (_redis, gates) = two_gates(&(pinned(&names) + "pacing.domain_delay = '200ms'"));
    std::thread::scope(|scope| {
        for (gate, names) in gates.iter().zip(names.chunks(4)) {
            let urls =
                names.iter().flat_map(|name| ["/a", "/b"].map(|path| site.url_at(name, path)));
            scope.spawn(|| gate.client().get_all(urls));
        }
    });
    assert_domain_paced(&[&gates[0].home, &gates[1].home], 24, Duration::from_millis(200));
}

#[test]
#[ignore = "needs Redis: tests/fleet"]
fn failures_add_up_and_the_cause_reaches_every_gate() {
    let ((_redis, gates), site) = (two_gates(NO_WAITING), blocking_site());
    for page in 0..10 {
        assert_eq!(gates[page % 2].get(&site.url(&format!("/{page}"))).outcome(), "403");
        // The next lease comes by another connection, and could pass this news on its way.
        gates[page % 2].home.records(page / 2 + 1);
    }
    let names_cause =
        || gates[0].get(&site.url("/open/")).text().contains("failed 10 different URLs");
    eventually("the cause", || names_cause().then_some(()));
    assert_eq!(site.pages().len(), 10);
}

#[test]
#[ignore = "needs Redis: tests/fleet"]
fn a_rate_limit_and_a_slow_answer_bind_the_other_gate() {
    let ((_redis, gates), site) = (two_gates(NO_WAITING), limited_site());
    gates[0].get(&site.url("/10"));
    gates[0].home.records(1);
    assert!(gates[1].get(&site.url("/9")).text().contains("so that its rate limit lasts"));

    let ((_redis, gates), site, began) = (two_gates(""), slow_site(), Instant::now());
    gates[0].get(&site.url("/a"));
    gates[0].home.records(1);
    gates[1].get(&site.url("/b"));
    assert_paced(
        &[&gates[0].home, &gates[1].home],
        began,
        &site.pages(),
        Duration::from_millis(2200),
    );
}

#[test]
#[ignore = "needs Redis: tests/fleet"]
fn weights_daily_limits_and_bandwidth_hold_across_gates() {
    let (_redis, gates) = two_gates(&format!("pacing.default_delay = '400ms'\n{WEIGHTS}"));
    assert!(urgent_share(gates.each_ref()) >= 7);

    let (_redis, gates) = two_gates(NARROW);
    assert_throttled(gates.each_ref());

    let ((_redis, gates), site) =
        (two_gates(&format!("{NO_WAITING}{LIMITED}")), Site::with_robots("http", ""));
    let outcomes =
        [0, 1, 0, 1].map(|at| gates[at].client().as_crawler("a:x").get(&site.url("/")).outcome());
    assert_eq!(outcomes, ["200", "200", "200", "429 daily_limit"]);
}

#[test]
#[ignore = "needs Redis: tests/fleet"]
fn a_denial_reaches_every_gate_outlives_redis_and_stays_lifted() {
    let ((mut redis, [first, second]), site) = (two_gates(""), Site::with_robots("http", ""));
    let wait_for = |gate: &Gate, outcome| {
        eventually(outcome, || (gate.get(&site.url("/")).outcome() == outcome).then_some(()));
    };
    first.home.run(&DENY).success();
    wait_for(&second, "403 site_denied");
    let away = second.home.clone();
    drop(second);
    redis.restart();
    let newcomer = Gate::start(&redis.settings());
    wait_for(&newcomer, "403 site_denied");

    newcomer.home.run(&["deny", "--lift", "site.test"]).success();
    wait_for(&first, "200");
    wait_for(&away.serve(), "200");
    assert_eq!(first.get(&site.url("/")).status(), 200);
}

#[test]
#[ignore = "needs Redis: tests/fleet"]
fn failures_that_two_gates_see_at_once_both_count() {
    let ((_redis, gates), both) = (two_gates(NO_WAITING), std::sync::Barrier::new(2));
    let site = Site::with_pages("http", move |seen| {
        if seen.path().starts_with("/pair") {
            both.wait();
        }
        respond("403 Forbidden", "")
    });
    for round in 0..5 {
        std::thread::scope(|scope| {
            for (number, gate) in gates.iter().enumerate() {
                let url = site.url(&format!("/pair/{round}/{number}"));
                scope.spawn(move || (gate.get(&url), gate.home.records(round + 1)));
            }
        });
    }
    gates[0].get(&site.url("/last"));
    assert_eq!(gates[0].get(&site.url("/more")).outcome(), "429 wait_exceeded");
}
