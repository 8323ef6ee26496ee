//! Three gates and 60 clients on one host, through every kind of trouble; and what Redis is asked to do.

#[path = "../tests/support/mod.rs"]
mod support;

use std::time::Duration;

use rustix::process::Signal;
use support::{Gate, Redis, Site, cpu_time, gaps, while_crawling};

const DELAY: Duration = Duration::from_millis(100);
const NOISE: Duration = Duration::from_millis(5);

fn round_trips(gate: &Gate) -> f64 {
    let metrics = gate.admin("GET /metrics", "").text();
    metrics
        .lines()
        .find_map(|line| line.strip_prefix("crawlgate_cluster_round_trips_total ")?.parse().ok())
        .unwrap()
}

fn pause(seconds: u64) {
    std::thread::sleep(Duration::from_secs(seconds));
}

fn crawl(what: &str, settings: &str, during: impl FnOnce(&[Gate; 3])) {
    let (gates, site) =
        ([(); 3].map(|()| Gate::start(settings)), Site::with_robots("http", "Crawl-delay: 0.1"));
    let pages = while_crawling(&gates.each_ref().map(|gate| gate.address), 60, &site, || {
        pause(3);
        during(&gates);
        site.pages()
    });
    let (gaps, shares) = (
        gaps(&pages),
        [0, 1, 2].map(|gate| {
            pages.iter().filter(|it| it.path().starts_with(&format!("/{gate}/"))).count()
        }),
    );
    let (shortest, used) = (
        *gaps.iter().min().unwrap(),
        (DELAY * gaps.len() as u32).div_duration_f64(gaps.iter().sum()),
    );
    let trips = round_trips(&gates[2])
        / site.pages().iter().filter(|it| it.path().starts_with("/2/")).count() as f64;
    println!(
        "{what}: shortest gap {shortest:.2?}, {:.1}% of slots used, shares {shares:?}, {} fetch of robots.txt, {trips:.2} round trips a request",
        used * 100.0,
        site.robots_fetches()
    );
    assert!(shortest + NOISE >= DELAY);
}

fn main() {
    let mut redis = Redis::start(&[]);
    crawl("calm", &redis.settings(), |_| pause(12));
    redis.restart();
    crawl("kill -9, and a gate stopped for 5 s", &redis.settings(), |gates| {
        gates[0].signal(Signal::KILL);
        gates[1].signal(Signal::STOP);
        pause(5);
        gates[1].signal(Signal::CONT);
        pause(4);
    });
    redis.restart();
    crawl("Redis restarts", &redis.settings(), |_| {
        redis.restart();
        pause(6);
    });
    let [_primary, _replica, sentinel] = Redis::with_sentinel();
    crawl(
        "Sentinel fails over",
        &format!("cluster.url = 'redis+sentinel://127.0.0.1:{}/gates'", sentinel.port),
        |_| {
            sentinel.ask("SENTINEL failover gates");
            pause(8);
        },
    );

    redis.restart();
    let site = Site::with_robots("http", "User-agent: *\nDisallow: /no");
    for (path, domain_delay) in [("/yes", "1ms"), ("/yes", "0s"), ("/no", "0s")] {
        let gate =
            Gate::start(&format!("pacing.domain_delay = '{domain_delay}'\n{}", redis.settings()));
        let processes = [gate.process.id(), redis.process.as_ref().unwrap().id()];
        let mut wire = gate.client().connect();
        const REQUESTS: u32 = 5000;
        let (before, trips) = (processes.map(cpu_time), round_trips(&gate));
        (0..REQUESTS)
            .for_each(|_| drop(wire.ask(format!("GET {} HTTP/1.1\r\n\r\n", site.url(path)))));
        let [in_gate, in_redis] =
            [0, 1].map(|at| (cpu_time(processes[at]) - before[at]) / REQUESTS);
        let trips = (round_trips(&gate) - trips) / f64::from(REQUESTS);
        println!(
            "{path}, one at a time, domain_delay {domain_delay}: {trips:.2} round trips, {in_redis:.1?} of Redis's CPU and {in_gate:.1?} of the gate's"
        );
    }
}
