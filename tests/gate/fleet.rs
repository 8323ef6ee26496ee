//! Several gates and a real Redis. `tests/fleet` runs these, and then every other test on Redis too.

use std::time::{Duration, Instant};

use rustix::process::Signal;

use crate::pacing::HOURLY;
use crate::robots::NO_CART;
use crate::support::*;

const DELAY: Duration = Duration::from_millis(100);

pub fn fleet<const N: usize>(settings: &str) -> [Gate; N] {
    std::array::from_fn(|number| {
        Gate::start(&format!("cluster.name = 'gate-{number}'\n{settings}"))
    })
}

pub fn wait_until_ready(gate: &Gate) {
    eventually("the fleet", || (gate.admin("GET /readyz", "").status() == 200).then_some(()));
}

pub fn busy_site() -> Site {
    Site::with_pages("http", |seen| {
        if seen.path() == "/busy" { respond("429 Slow\r\nRetry-After: 900", "") } else { ok("") }
    })
}

/// By the gates' own times, which a slow machine cannot squeeze as it can the site's.
fn assert_no_short_gap(homes: &[Home]) {
    let others: Vec<_> =
        homes[1..].iter().map(|home| format!("--merge={}", home.path("state").display())).collect();
    let args: Vec<_> =
        ["log", "--json"].into_iter().chain(others.iter().map(String::as_str)).collect();
    let records = homes[0].run(&args).success().json_lines();
    assert!(
        records.is_sorted_by_key(|record| record["time"].to_string())
            && records.iter().any(|record| record["gate"] == "gate-1")
    );
    assert_gaps(&records, DELAY);
}

/// Crawls through three gates, with `trouble` in the middle. Those that it names must get their turns after it.
fn crawl_through(settings: &str, trouble: impl FnOnce(&[Gate; 3]) -> &'static [usize]) -> Site {
    let (gates, site) = (fleet::<3>(settings), Site::with_robots("http", "Crawl-delay: 0.1"));
    let until_served = |numbers: &[usize]| {
        let before = site.pages().len();
        let served = |gate: &usize| {
            site.pages()[before..]
                .iter()
                .filter(|seen| seen.path().starts_with(&format!("/{gate}/")))
                .count()
                >= 3
        };
        eventually("each gate's turns", || numbers.iter().all(served).then_some(()));
    };
    while_crawling(&gates.each_ref().map(|gate| gate.address), 9, &site, || {
        until_served(&[0, 1, 2]);
        until_served(trouble(&gates));
    });
    assert_no_short_gap(&gates.map(|gate| (gate.home.clone(), gate.stop()).0));
    site
}

#[test]
#[ignore = "needs Redis: tests/fleet"]
fn gates_keep_one_pace_with_one_fetch_of_robots_and_every_key_expires() {
    let redis = Redis::start(&[]);
    assert_eq!(crawl_through(&redis.settings(), |_| &[0, 1, 2]).robots_fetches(), 1);
    let keys = redis.ask("KEYS *");
    let keys: Vec<_> = keys.lines().filter(|line| line.starts_with("crawlgate")).collect();
    assert!(
        keys.len() >= 2
            && keys.iter().all(|key| !redis.ask(&format!("PTTL {key}")).starts_with(":-")),
        "{keys:?}"
    );
}

#[test]
#[ignore = "needs Redis: tests/fleet"]
fn a_gate_that_dies_or_freezes_harms_nobody() {
    let redis = Redis::start(&[]);
    crawl_through(&redis.settings(), |gates| {
        gates[0].signal(Signal::KILL);
        gates[1].signal(Signal::STOP);
        std::thread::sleep(Duration::from_secs(5));
        gates[1].signal(Signal::CONT);
        &[1, 2]
    });
}

#[test]
#[ignore = "needs Redis: tests/fleet"]
fn gates_recover_from_a_restart_and_from_a_flush() {
    for is_flush in [false, true] {
        let mut redis = Redis::start(&[]);
        crawl_through(&redis.settings(), |_| {
            if is_flush {
                drop(redis.ask("FLUSHALL"))
            } else {
                redis.restart()
            }
            std::thread::sleep(Duration::from_secs(1));
            &[0, 1, 2]
        });
    }
}

#[test]
#[ignore = "needs Redis: tests/fleet"]
fn gates_follow_a_sentinel_failover() {
    let [_primary, _replica, sentinel] = Redis::with_sentinel();
    let url = format!(
        "cluster.url = 'redis+sentinel://127.0.0.1:{},127.0.0.1:{}/gates'",
        free_port(),
        sentinel.port
    );
    crawl_through(&url, |gates| {
        assert!(sentinel.ask("SENTINEL failover gates").starts_with("+OK"));
        gates.iter().for_each(|gate| drop(gate.wait_for_log("has changed or lost its data")));
        &[0, 1, 2]
    });
}

#[test]
#[ignore = "needs Redis: tests/fleet"]
fn without_redis_nothing_is_sent_but_refusals_and_hits_go_on() {
    let mut redis = Redis::start(&[]);
    let (gate, site) = (
        Gate::start(&redis.settings()),
        Site::answering("http", |_| respond("200 OK\r\nCache-Control: max-age=600", NO_CART)),
    );
    gate.get(&site.url("/kept"));
    redis.kill();
    eventually("not being ready", || {
        gate.admin("GET /readyz", "").text().contains("cluster").then_some(())
    });
    let began = Instant::now();
    let outcomes = ["/kept", "/cart/1", "/new"]
        .map(|path| gate.client().with("Prefer: wait=1").get(&site.url(path)).outcome());
    assert_eq!(outcomes, ["200", "403 robots_disallow", "503 cluster_unavailable"]);
    assert!(began.elapsed() >= Duration::from_secs(1));

    let mut waiter = gate.client().start("GET", &site.url("/new")).unwrap();
    redis.restart();
    assert_eq!(
        (waiter.read().unwrap().status(), gate.admin("GET /readyz", "").status()),
        (200, 200)
    );
}

#[test]
#[ignore = "needs Redis: tests/fleet"]
fn pauses_and_counts_are_shared_and_published_again_and_a_resume_reaches_all() {
    let mut redis = Redis::start(&[]);
    let settings = format!(
        "{}pacing.max_wait = '3s'\nsite = [{{ hosts = ['other.test'], daily_limit = 5 }}]",
        redis.settings()
    );
    let gates = fleet::<2>(&settings);
    let site = busy_site();
    let limited = site.url_at("other.test", "/");
    let answers = std::thread::scope(|scope| {
        gates
            .each_ref()
            .map(|gate| scope.spawn(|| gate.client().get_all(vec![limited.clone(); 6])))
            .map(|it| it.join().unwrap())
    });
    assert_eq!(answers.concat().iter().filter(|answer| answer.status() == 200).count(), 5);
    gates[0].get(&site.url("/busy"));
    assert_eq!(gates[1].get(&site.url("/a")).outcome(), "429 wait_exceeded");

    redis.restart();
    let newcomer = Gate::start(&settings);
    let outcomes = newcomer
        .client()
        .get_all([site.url("/a"), limited])
        .iter()
        .map(Message::outcome)
        .collect::<Vec<_>>();
    assert_eq!(outcomes, ["429 wait_exceeded", "429 daily_limit"]);
    newcomer.home.run(&["resume", "site.test"]).success();
    assert!(gates.iter().all(|gate| gate.get(&site.url("/a")).status() == 200));
}

#[test]
#[ignore = "needs Redis: tests/fleet"]
fn a_place_in_flight_is_shared_and_a_dead_gate_does_not_keep_it() {
    let redis = Redis::start(&[]);
    let [doomed, other] = fleet(&format!("{}pacing.max_in_flight = 1", redis.settings()));
    let site = Site::start("127.0.0.1:0", None, |seen, wire| {
        if seen.path() == "/slow" { !wire.is_closed() } else { !wire.send(ok("")).is_closed() }
    });
    let _slow = doomed.client().start("GET", &site.url("/slow"));
    eventually("the slow request", || site.pages().pop());
    assert_eq!(other.client().with("Prefer: wait=1").get(&site.url("/a")).status(), 429);
    drop(doomed);
    assert_eq!(other.get(&site.url("/a")).status(), 200);
}

#[test]
#[ignore = "needs Redis: tests/fleet"]
fn tls_and_a_password_work_and_another_ca_is_called_out() {
    let (files, (certificate, key), port) = (Home::new(""), TestCa::shared().issue(), free_port());
    let [certificate, key] = [("cert", certificate.pem()), ("key", key.serialize_pem())]
        .map(|(kind, pem)| format!("tls-{kind}-file {}", files.write(kind, pem).display()));
    let _redis = Redis::start(&[
        &format!("tls-port {port}"),
        &certificate,
        &key,
        "tls-auth-clients no",
        "requirepass hunter/2",
    ]);
    let settings = format!(
        "pacing.max_wait = '0s'\ncluster.url = 'rediss://:hunter/2@127.0.0.1:{port}/3'\ncluster.trust = 'test-ca.pem'"
    );
    let (gates, site) = (fleet::<2>(&settings), Site::with_robots("http", HOURLY));
    assert_eq!(gates.each_ref().map(|gate| gate.get(&site.url("/")).status()), [200, 429]);
    assert!(gates.iter().all(|gate| !gate.wait_for_log("DIFFERENT CA").contains("hunter")));
    assert!(!gates[0].home.run(&["config"]).success().out.contains("hunter"));
}

#[test]
#[ignore = "needs Valkey and libfaketime: tests/fleet"]
fn a_leap_of_the_servers_clock_shortens_no_gap() {
    let (mut server, clock) = (Redis::start(&[]), FakeClock::new());
    server.variables = clock.variables();
    server.restart();
    let (gates, site) =
        (fleet::<2>(&server.settings()), Site::with_robots("http", "Crawl-delay: 2"));
    gates.iter().for_each(wait_until_ready);
    let began = Instant::now();
    assert_eq!(gates[0].get(&site.url("/a")).outcome(), "200");
    clock.set_ahead(3);
    assert_eq!(gates[1].get(&site.url("/b")).outcome(), "200");
    assert_paced(&[&gates[0].home, &gates[1].home], began, &site.pages(), Duration::from_secs(2));
    gates[1].wait_for_log("its clock has leapt forward");
}

fn group(hosts: &str) -> String {
    format!("site = [{{ hosts = [{hosts}], shared_pace = true }}]")
}

#[test]
#[ignore = "needs Redis: tests/fleet"]
fn gates_that_disagree_on_a_group_shorten_no_gap() {
    let (both, wild) = (group("'site.test', 'www.site.test'"), group("'*.site.test'"));
    let renamed = group("'other.test', 'www.site.test', 'site.test'");
    let cases = [
        ("", &*both, "www.site.test"),
        ("", &both, "site.test"),
        ("", &wild, "www.site.test"),
        (&both, "", "www.site.test"),
        (&wild, "", "www.site.test"),
        (&both, &renamed, "site.test"),
        (&renamed, &both, "site.test"),
    ];
    for (first, second, next_host) in cases {
        let (redis, site) = (Redis::start(&[]), Site::with_robots("http", HOURLY));
        let gates = [first, second].map(|sites| Gate::start(&(redis.settings() + sites)));
        assert_eq!(gates[0].get(&site.url_at("www.site.test", "/")).status(), 200);
        wait_until_ready(&gates[1]);
        gates[1].client().with("Prefer: wait=1").get(&site.url_at(next_host, "/"));
        assert_eq!(site.pages().len(), 1, "from `{first}` to `{second}`, for {next_host}");
    }
}

#[test]
#[ignore = "needs Redis: tests/fleet"]
fn a_reload_brings_a_hosts_clock_to_its_new_group() {
    let (redis, site) = (Redis::start(&[]), Site::with_robots("http", HOURLY));
    let gates = fleet::<2>(&redis.settings());
    assert_eq!(gates[0].get(&site.url("/")).status(), 200);
    gates.iter().for_each(|gate| gate.reconfigure(&(redis.settings() + &group("'*.test'"))));
    gates[1].client().with("Prefer: wait=1").get(&site.url_at("other.test", "/"));
    assert_eq!(site.pages().len(), 1);
}

#[test]
#[ignore = "needs Redis: tests/fleet"]
fn a_new_groups_longer_delay_counts_from_a_request_whose_own_had_passed() {
    let (redis, site) = (Redis::start(&[]), Site::with_robots("http", ""));
    let gates = fleet::<2>(&redis.settings());
    assert_eq!(gates[0].get(&site.url("/")).status(), 200);
    let slow = "site = [{ hosts = ['*.test'], shared_pace = true, delay = '1h' }]";
    gates.iter().for_each(|gate| gate.reconfigure(&(redis.settings() + slow)));
    gates[1].client().with("Prefer: wait=1").get(&site.url_at("other.test", "/"));
    assert_eq!(site.pages().len(), 1);
}

#[test]
#[ignore = "needs Redis: tests/fleet"]
fn a_groups_pause_binds_a_gate_without_the_group_and_ends_with_a_resume_of_any_member() {
    let redis = Redis::start(&[]);
    let gates = [&group("'*.test'"), ""].map(|sites| Gate::start(&(redis.settings() + sites)));
    let site = busy_site();
    gates[0].get(&site.url("/busy"));
    gates[1].client().with("Prefer: wait=1").get(&site.url("/"));
    assert_eq!(site.pages().len(), 1);
    gates[0].home.run(&["resume", "other.test"]).success();
    assert_eq!(gates[0].get(&site.url("/")).status(), 200);
}

#[test]
#[ignore = "needs Redis: tests/fleet"]
fn a_gate_that_is_new_to_a_site_keeps_the_rules_that_another_was_given() {
    let redis = Redis::start(&[]);
    let gates = fleet::<2>(&format!("{}robots.ttl = '200ms'", redis.settings()));
    let (site, answer_with) = crate::robots_answers::changing(ok(NO_CART));
    for gate in &gates {
        assert_eq!(gate.get(&site.url("/cart/1")).outcome(), "403 robots_disallow");
        answer_with(respond("403 Forbidden", ""));
        std::thread::sleep(Duration::from_millis(300));
    }
    assert_eq!(site.robots_fetches(), 2);
}

#[test]
#[ignore = "needs Redis: tests/fleet"]
fn one_failing_page_does_not_double_the_pause_from_gate_to_gate() {
    let redis = Redis::start(&[]);
    let gates = fleet::<2>(&(redis.settings() + "pacing.backoff = '400ms'"));
    let site = Site::with_pages("http", |_| respond("503 Broken", ""));
    for gate in gates.iter().cycle().take(4) {
        assert_eq!(gate.get(&site.url("/broken")).outcome(), "503");
    }
    for gate in &gates {
        let log = eventually("two pauses", || {
            Some(gate.log()).filter(|it| it.matches("paused for").count() == 2)
        });
        assert_eq!(log.matches("paused for 400 ms").count(), 2, "{log}");
    }
}
