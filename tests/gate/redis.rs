//! A fleet on a Redis that evicts, fills up, refuses or loses its Sentinel. `tests/fleet` runs these.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

use rustix::process::Signal;

use crate::fleet::{busy_site, fleet, wait_until_ready};
use crate::pacing::HOURLY;
use crate::support::*;

const ONE_A_DAY: &str = "site = [{ hosts = ['other.test'], daily_limit = 1 }]\n";

fn at_once(gate: &Gate, url: &str) -> String {
    gate.client().with("Prefer: wait=1").get(url).outcome()
}

/// Leaves a clock, a count and a pause in Redis, and checks that a new gate keeps to them after `trouble`.
fn assert_nothing_is_forgotten(settings: &str, trouble: impl FnOnce(&Gate)) {
    let settings = format!("{settings}{ONE_A_DAY}");
    let (gate, slow, busy) =
        (Gate::start(&settings), Site::with_robots("http", HOURLY), busy_site());
    let urls =
        [slow.url("/"), busy.url_at("other.test", "/"), busy.url_at("www.site.test", "/busy")];
    assert_eq!(urls.each_ref().map(|url| gate.get(url).status()), [200, 200, 429]);
    trouble(&gate);
    wait_until_ready(&gate);
    let newcomer = Gate::start(&settings);
    wait_until_ready(&newcomer);
    // Longer than every host waits after a loss.
    newcomer.client().with("Prefer: wait=3").get_all(urls);
    assert_eq!([slow.pages().len(), busy.pages().len()], [1, 2]);
}

#[test]
#[ignore = "needs Redis: tests/fleet"]
fn evictions_for_another_application_shorten_no_gap_and_starve_no_host() {
    for policy in ["volatile-lru", "allkeys-lru", "allkeys-lfu"] {
        let policy_line = format!("maxmemory-policy {policy}");
        let redis = Redis::start(&["maxmemory 8mb", &policy_line, "rename-command CONFIG ''"]);
        assert_nothing_is_forgotten(&redis.settings(), |gate| {
            let site = Site::with_robots("http", "Crawl-delay: 5");
            let (began, url) = (Instant::now(), site.url_at("xn--bcher-kva.test", "/"));
            let mut keys = 0..;
            let mut fill = || {
                for key in keys.by_ref().take(5) {
                    redis.ask(&format!("SETRANGE k{key} 10000 x\r\nEXPIRE k{key} 9999"));
                }
            };
            std::thread::scope(|scope| {
                let crawler = scope.spawn(|| [(); 3].map(|()| gate.get(&url).status()));
                eventually("evictions", || {
                    fill();
                    (crawler.is_finished() && redis.figure("evicted_keys") > 1000).then_some(())
                });
                assert_eq!(crawler.join().unwrap(), [200; 3]);
            });
            assert_paced(&[&gate.home], began, &site.pages(), Duration::from_secs(5));
        });
    }
}

#[test]
#[ignore = "needs Redis: tests/fleet"]
fn a_volatile_policy_cannot_evict_the_clocks() {
    let redis = Redis::start(&["maxmemory 8mb", "maxmemory-policy volatile-lru"]);
    let (gate, site) = (Gate::start(&redis.settings()), Site::with_robots("http", HOURLY));
    assert_eq!(gate.get(&site.url("/")).status(), 200);
    redis.ask("CONFIG SET maxmemory 1");
    gate.wait_for_log("is out of memory");
    redis.ask("CONFIG SET maxmemory 8mb");
    assert_eq!(gate.get(&site.url_at("other.test", "/")).status(), 200, "nothing was lost");

    // Its name from before the outage must lapse first.
    std::thread::sleep(Duration::from_secs(6));
    gate.stop();
    redis.ask("CONFIG SET maxmemory 1\r\nPING\r\nCONFIG SET maxmemory 8mb");
    let next = Gate::start(&redis.settings());
    wait_until_ready(&next);
    assert_eq!(at_once(&next, &site.url("/")), "429 wait_exceeded");
    assert!(!next.log().contains("waits one full delay"));
}

#[test]
#[ignore = "needs Redis: tests/fleet"]
fn an_eviction_that_no_gate_saw_shortens_no_gap() {
    let redis = Redis::start(&["maxmemory 8mb", "maxmemory-policy allkeys-lru"]);
    let (gate, site) = (Gate::start(&redis.settings()), Site::with_robots("http", HOURLY));
    assert_eq!(gate.get(&site.url("/")).status(), 200);
    gate.stop();
    redis.ask("CONFIG SET maxmemory 1");
    eventually("evictions", || redis.ask("DBSIZE").starts_with(":0").then_some(()));
    redis.ask("CONFIG SET maxmemory 8mb");
    let next = Gate::start(&redis.settings());
    next.wait_for_log("has been evicting keys");
    next.client().with("Prefer: wait=3").get(&site.url("/"));
    assert_eq!(site.pages().len(), 1);
}

#[test]
#[ignore = "needs Redis: tests/fleet"]
fn an_eviction_of_everything_is_a_loss_of_data_that_is_logged_once() {
    let redis = Redis::start(&["maxmemory 8mb", "maxmemory-policy allkeys-random"]);
    assert_nothing_is_forgotten(&redis.settings(), |gate| {
        for _ in 0..3 {
            redis.ask("CONFIG SET maxmemory 1");
            eventually("evictions", || redis.ask("DBSIZE").starts_with(":0").then_some(()));
            redis.ask("CONFIG SET maxmemory 8mb");
            eventually("the pause", || {
                redis.ask("EXISTS crawlgate:news").starts_with(":1").then_some(())
            });
        }
        assert_eq!(gate.log().matches("allkeys-random has evicted").count(), 1, "{}", gate.log());
    });
}

#[test]
#[ignore = "needs Redis: tests/fleet"]
fn copies_leave_room_for_clocks_and_no_gate_waits_for_one_that_is_not_shared() {
    let redis = Redis::start(&["maxmemory 8mb"]);
    let hosts: Vec<_> = (0..30).map(|number| format!("{number}.new.test")).collect();
    let pinned = hosts.iter().map(|host| format!("network.resolve.'{host}' = '127.0.0.1'\n"));
    let gates = fleet::<3>(&(redis.settings() + &pinned.collect::<String>()));
    let large = format!("#{}\n", "x".repeat(400_000));
    let site = Site::with_robots("http", &large);
    for host in &hosts {
        assert_eq!(gates[0].get(&site.url_at(host, "/")).outcome(), "200");
    }
    assert!(redis.figure("used_memory") < 5 << 20);
    gates[0].wait_for_log("no room for more copies");
    assert_eq!(gates[1].get(&site.url_at(&hosts[0], "/")).status(), 200);
    assert_eq!(site.robots_fetches(), hosts.len(), "the first is shared");

    // The second fetch is answered only once the third has begun.
    let fetches = AtomicUsize::new(0);
    let site = Site::answering("http", move |seen| {
        if seen.path() == "/robots.txt" && fetches.fetch_add(1, SeqCst) == 1 {
            eventually("the third fetch", || (fetches.load(SeqCst) > 2).then_some(()));
        }
        ok(&large)
    });
    std::thread::scope(|scope| {
        for gate in &gates {
            scope.spawn(|| assert_eq!(gate.get(&site.url("/")).status(), 200));
        }
    });
    assert_eq!(site.robots_fetches(), 3);
}

#[test]
#[ignore = "needs Redis: tests/fleet"]
fn the_client_readyz_and_the_log_name_why_redis_refuses() {
    let troubles = [
        ("CONFIG SET maxmemory 1", "is out of memory"),
        ("ACL SETUSER default -hset", "the ACL of"),
        ("ACL SETUSER default resetkeys", "the ACL of"),
        ("CONFIG SET requirepass new\r\nAUTH new\r\nCLIENT KILL TYPE normal", "or password"),
        ("REPLICAOF 127.0.0.1 9", "read-only"),
        ("CONFIG SET min-replicas-to-write 1", "too few replicas"),
        ("CONFIG SET save '900 1'\r\nBGSAVE", "its disk"),
    ];
    for (trouble, cause) in troubles {
        let (redis, site) = (Redis::start(&[]), Site::with_robots("http", ""));
        let gate = Gate::start(&redis.settings());
        wait_until_ready(&gate);
        // Not sooner: the server listens before it loads this file, and would stop at a folder.
        std::fs::create_dir(redis.folder.path().join("dump.rdb")).unwrap();
        redis.ask(trouble);
        gate.wait_for_log(cause);
        let refusal = gate.client().with("Prefer: wait=0").get(&site.url("/"));
        assert_eq!(refusal.outcome(), "503 cluster_unavailable");
        for text in [refusal.text(), gate.admin("GET /readyz", "").text()] {
            assert!(text.contains(cause), "{text}");
        }
        assert!(site.pages().is_empty() && !gate.log().contains("used again"), "{}", gate.log());
    }
}

#[test]
#[ignore = "needs Redis: tests/fleet"]
fn a_full_redis_is_rid_of_expired_records() {
    let redis = Redis::start(&[]);
    assert_nothing_is_forgotten(&redis.settings(), |_| {
        let record = "cmsgpack.pack({ expires = 1, padding = string.rep('x', 50000) })";
        let fill =
            format!("for i = 1, 100 do redis.call('HSET', KEYS[1], 'pace ' .. i, {record}) end");
        redis.ask(&format!("EVAL \"{fill}\" 1 crawlgate:state\r\nCONFIG SET maxmemory 4mb"));
        eventually("a sweep", || (redis.figure("used_memory") < 3 << 20).then_some(()));
    });
}

#[test]
#[ignore = "needs Redis: tests/fleet"]
fn a_flood_of_news_is_cut_short_and_loses_no_pause() {
    let redis = Redis::start(&[]);
    assert_nothing_is_forgotten(&redis.settings(), |_| {
        let news = "redis.call('ZADD', KEYS[1], now .. '000000', 'other pause 1 0 0 ' .. i)";
        let fill = format!("local now = redis.call('TIME')[1] + 1 for i = 1, 20000 do {news} end");
        assert!(redis.ask(&format!("EVAL \"{fill}\" 1 crawlgate:news")).starts_with("$-1"));
        eventually("less news", || {
            redis.ask("ZCARD crawlgate:news").starts_with(":2000\n").then_some(())
        });
    });
}

#[test]
#[ignore = "needs Redis: tests/fleet"]
fn a_fleet_runs_under_the_acl_in_the_manual() {
    let manual = include_str!("../../docs/fleet.md");
    let acl = manual.lines().find_map(|line| line.strip_prefix("ACL SETUSER ")).unwrap();
    for call in include_str!("../../src/fleet/fleet.lua").split("call(\"").skip(1) {
        let command = format!("+{}", call.split('"').next().unwrap().to_lowercase());
        assert!(acl.split(' ').any(|rule| rule == command), "{command}");
    }
    let redis = Redis::start(&[&format!("user {acl}"), "user default off"]);
    let url = format!("cluster.url = 'redis://crawlgate:PASSWORD@127.0.0.1:{}/1'\n", redis.port);
    assert_nothing_is_forgotten(&url, |gate| {
        let (other, site) = (Gate::start(&url), busy_site());
        let url = |path| site.url_at("xn--bcher-kva.test", path);
        assert_eq!([gate.get(&url("/")).status(), other.get(&url("/busy")).status()], [200, 429]);
        assert_eq!(site.robots_fetches(), 1);
        other.home.run(&["resume", "xn--bcher-kva.test"]).success();
        assert_eq!(gate.get(&url("/")).status(), 200);
        assert!(!(gate.log() + &other.log()).contains("ACL"));
    });
}

#[test]
#[ignore = "needs Redis: tests/fleet"]
fn a_lost_sentinel_stops_nothing_until_a_replica_may_have_been_promoted() {
    for signal in [Signal::STOP, Signal::KILL] {
        let [primary, replica, sentinel] = Redis::with_sentinel();
        let gate = Gate::start(&format!(
            "cluster.url = 'redis+sentinel://127.0.0.1:{}/gates'",
            sentinel.port
        ));
        let site = Site::with_robots("http", "");
        wait_until_ready(&gate);
        sentinel.signal(signal);
        std::thread::sleep(Duration::from_secs(2));
        assert_eq!(gate.get(&site.url("/a")).outcome(), "200");
        gate.wait_for_log("cannot use the Sentinel");
        primary.ask("CLIENT KILL TYPE normal");
        assert_eq!(gate.get(&site.url("/b")).outcome(), "200");

        replica.ask("REPLICAOF NO ONE");
        gate.wait_for_log("no Sentinel says");
        assert_eq!(at_once(&gate, &site.url("/c")), "503 cluster_unavailable");
        assert_eq!(site.pages().len(), 2);
    }
}

#[test]
#[ignore = "needs Redis: tests/fleet"]
fn nothing_is_sent_beside_a_gate_that_keeps_its_clocks_elsewhere() {
    let (redis, site) = (Redis::start(&[]), Site::with_robots("http", ""));
    // The heartbeat of version 0.1.
    redis.ask("ZADD crawlgate:gates 9000000000000000 old");
    let gate = Gate::start(&redis.settings());
    wait_until_ready(&gate);
    assert_eq!(at_once(&gate, &site.url("/")), "429 wait_exceeded");
    gate.wait_for_log("version 0.1");
    redis.ask("DEL crawlgate:gates");
    assert_eq!((gate.get(&site.url("/")).status(), site.pages().len()), (200, 1));
}
