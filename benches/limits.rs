//! The gate at its limits. Name the parts to run: wildcards, pages, held, hosts, domain, crashes, growth.

#[path = "../tests/support/mod.rs"]
mod support;

use std::time::{Duration, Instant};

use crawlgate::robots::{MAX_BYTES, RobotsTxt};
use support::{
    Gate, Home, Site, chance, cpu_time, cpu_time_of_threads, free_port, gaps, gzip, median_time,
    memory_kib, ok, respond, while_crawling,
};

fn main() {
    crawlgate::util::descriptors::raise_limit();
    let parts: [(&str, fn()); 7] = [
        ("wildcards", wildcards),
        ("pages", worst_pages),
        ("held", || held(9000)),
        ("hosts", || hosts(1_000_000)),
        ("domain", one_domain),
        ("crashes", crashes),
        ("growth", growth),
    ];
    let wanted: Vec<_> = std::env::args().skip(1).filter(|it| !it.starts_with('-')).collect();
    parts
        .iter()
        .filter(|(name, _)| wanted.is_empty() || wanted.iter().any(|it| it == name))
        .for_each(|(_, run)| run());
}

/// Each at its usual size, and at ten times that.
fn growth() {
    [900, 9000].into_iter().for_each(held);
    [10_000, 100_000].into_iter().for_each(hosts);
    for rules in [3000, 30_000] {
        let text: String = (0..rules)
            .map(|number| format!("Disallow: /{}/*.x\n", chance(number, 0) >> 32))
            .collect();
        let text = bytes::Bytes::from(format!("User-agent: *\n{text}"));
        let time =
            median_time(9, || assert!(RobotsTxt::parse(text.clone()).judge(None, "/").allowed()));
        println!("{rules} rules: parsed and indexed in {time:.1?}");
    }
}

/// The slowest of 200 requests to a host that has nothing to wait for.
fn slowest_bystander(gate: &Gate) -> Duration {
    let site = Site::with_robots("http", "");
    let timed = |_| {
        let began = Instant::now();
        assert_eq!(gate.get(&site.url_at("other.test", "/")).status(), 200);
        began.elapsed()
    };
    (0..=200).map(timed).skip(1).max().unwrap()
}

fn wildcards() {
    let binary: String =
        (0..128).map(|number| format!("{:032b}", chance(number, 0) >> 32)).collect();
    let mostly_a = format!("{}b{}", "a".repeat(2000), "a".repeat(2090));
    type Rule = fn(u64) -> String;
    let cases: [(&str, &str, Rule); 4] = [
        ("near misses", &binary, |number| format!("*{:024b}", chance(number, 1) >> 40)),
        ("many pieces", &binary, |number| {
            format!("{}*{:032b}", "*0*1".repeat(20), chance(number, 1) >> 32)
        }),
        ("long runs", &mostly_a, |number| {
            format!("*{}bab", "a".repeat(10 + number as usize % 200))
        }),
        ("one letter", &mostly_a, |_| format!("{}*b*b", "*a".repeat(1000))),
    ];
    for (name, path, rule) in cases {
        let mut text = String::from("User-agent: *\n");
        (0..)
            .map(rule)
            .take_while(|rule| {
                (text.len() + rule.len() + 12 < MAX_BYTES)
                    .then(|| text += &format!("Disallow:/{rule}\n"))
                    .is_some()
            })
            .for_each(drop);
        let (file, path) = (RobotsTxt::parse(text.clone()), format!("/{path}"));
        file.judge(None, "/");
        let began = Instant::now();
        let (allowed, judged) = (file.judge(None, &path).allowed(), began.elapsed());

        let (gate, site) = (Gate::start(""), Site::with_robots("http", &text));
        gate.get(&site.url("/"));
        let bystander = std::thread::scope(|scope| {
            scope.spawn(|| gate.client().get_all(vec![site.url(&path); 20]));
            slowest_bystander(&gate)
        });
        println!(
            "1 MiB of {name}: a 4 KiB URL in {judged:.1?} (allowed: {allowed}); meanwhile another host in {bystander:.1?} at worst"
        );
    }
}

fn held(count: usize) {
    let (gate, site) = (Gate::start(""), Site::with_robots("http", "Crawl-delay: 3600"));
    gate.get(&site.url("/"));
    let (client, began) = (gate.client().as_agent("BenchBot/1.0"), Instant::now());
    let _waiting: Vec<_> = (0..count)
        .map(|page| client.start("GET", &site.url(&format!("/{page}"))).unwrap())
        .collect();
    support::eventually("all to wait", || {
        gate.admin("GET /metrics", "")
            .text()
            .contains(&format!("queue_depth {count}\n"))
            .then_some(())
    });
    let (took, mib) = (began.elapsed(), memory_kib(gate.process.id(), "VmRSS") >> 10);
    println!(
        "{count} held requests: {mib} MiB, queued in {took:.2?}; another host in {:.1?} at worst",
        slowest_bystander(&gate)
    );
}

/// Pages that are slow to read, for a crawler with a purpose. No pause of a worker is longer than its time for a whole request.
fn worst_pages() {
    const REQUESTS: u32 = 200;
    let signal = "<meta name=robots content=index>";
    let pages = [
        ("8 KiB of attributes", format!("<meta {}>", "a b ".repeat(2000)) + signal, false),
        ("8 KiB of meta tags", signal.repeat(255), false),
        ("256 KiB of tags", "<p a=b>".repeat(37_000) + signal, false),
        ("the same with gzip", "<p a=b>".repeat(37_000) + signal, true),
    ];
    let gate = Gate::start("identity.purposes = ['search']");
    let on_workers = || cpu_time_of_threads(gate.process.id(), "worker");
    for (what, page, is_gzip) in pages {
        let (coding, body) =
            if is_gzip { ("\r\nContent-Encoding: gzip", gzip(page)) } else { ("", page.into()) };
        let head = format!("200 OK\r\nContent-Type: text/html{coding}");
        let site = Site::with_pages("http", move |_| respond(&head, &body));
        let (before, all_before) = (on_workers(), cpu_time(gate.process.id()));
        (0..REQUESTS)
            .for_each(|it| assert_eq!(gate.get(&site.url(&format!("/{it}"))).status(), 200));
        let worker = (on_workers() - before) / REQUESTS;
        let all = (cpu_time(gate.process.id()) - all_before) / REQUESTS;
        println!("{what}: {worker:.0?} of CPU on a worker, and {all:.0?} in all");
    }
}

/// Through an upstream proxy that plays every site, since a million hosts cannot listen here.
fn hosts(count: usize) {
    after_a_broad_crawl(crawl_new_hosts(count, "test", ""));
}

/// The domain's delay is as short as can be, so that only the cost of its queue shows.
fn one_domain() {
    for count in [1000, 100_000] {
        crawl_new_hosts(count, "platform.test", "pacing.domain_delay = '1us'");
    }
}

fn crawl_new_hosts(count: usize, parent: &str, settings: &str) -> Gate {
    const CLIENTS: usize = 16;
    let web = Site::start("127.0.0.1:0", None, |seen, wire| {
        let host = seen.request.header("host").unwrap();
        let rules = || {
            (0..18).map(|number| format!("Disallow: /section-{number}/*.php\n")).collect::<String>()
        };
        let is_robots = seen.path().ends_with("/robots.txt");
        !wire
            .send(ok(if is_robots {
                format!("User-agent: *\n{}Sitemap: http://{host}/sitemap.xml\n", rules())
            } else {
                String::new()
            }))
            .is_closed()
    });
    let settings = format!(
        "{settings}\npacing.default_delay = '1s'\nsite = [{{ hosts = ['*'], upstream = 'web' }}]\nupstream = [{{ name = 'web', urls = ['{}'] }}]",
        web.url("")
    );
    let (gate, began) = (Gate::start(&settings), Instant::now());
    std::thread::scope(|scope| {
        for first in 0..CLIENTS {
            let (mut wire, web) = (gate.client().connect(), &web);
            scope.spawn(move || {
                for number in (first..count).step_by(CLIENTS) {
                    assert_eq!(
                        wire.ask(format!("GET http://shop-{number}.{parent}/ HTTP/1.1\r\n\r\n"))
                            .status(),
                        200
                    );
                    web.forget();
                }
            });
        }
    });
    let (cpu, mib) = (
        support::cpu_time(gate.process.id()) / count as u32,
        memory_kib(gate.process.id(), "VmHWM") >> 10,
    );
    println!(
        "{count} new hosts under {parent} in {:.1?}: {cpu:.0?} of CPU each, {mib} MiB at the peak",
        began.elapsed()
    );
    gate
}

/// What the operator then waits for.
fn after_a_broad_crawl(gate: Gate) {
    for page in ["/", "/hosts", "/hosts?q=shop-77", "/refusals", "/metrics"] {
        let began = Instant::now();
        assert_eq!(gate.admin(&format!("GET {page}"), "").status(), 200);
        println!("  the admin page {page} in {:.1?}", began.elapsed());
    }
    let home = gate.home.clone();
    let start = |after| {
        let (began, gate) = (Instant::now(), home.serve());
        println!("  a start after {after} in {:.1?}", began.elapsed());
        gate
    };
    drop(gate);
    let (gate, began) = (start("kill -9"), Instant::now());
    assert!(gate.stop().success());
    println!("  a stop in {:.1?}", began.elapsed());
    start("that");
}

fn crashes() {
    let address = ([127, 0, 0, 1], free_port()).into();
    let (home, site) = (
        Home::new(&format!("listen = '{address}'")),
        Site::with_robots("http", "Crawl-delay: 0.1"),
    );
    while_crawling(&[address], 20, &site, || {
        for round in 0..100 {
            let _gate = home.serve();
            let before = site.pages().len();
            // Killed within a few milliseconds of a send, or at any other moment.
            support::eventually("a request", || (site.pages().len() > before).then_some(()));
            std::thread::sleep(Duration::from_millis(chance(round, 0) % 120));
        }
    });
    let shortest = gaps(&site.pages()).into_iter().min().unwrap();
    println!(
        "100 times kill -9: {} requests, shortest gap {shortest:.2?} of 100ms, {} fetch of robots.txt",
        site.pages().len(),
        site.robots_fetches()
    );
    assert!(shortest >= Duration::from_millis(95));
}
