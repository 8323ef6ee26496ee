//! Ten minutes, or the seconds given, of mixed clients, hang-ups, reloads, restarts and a site that misbehaves.

#[path = "../tests/support/mod.rs"]
mod support;

use std::collections::HashMap;
use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use support::*;

const DELAY: Duration = Duration::from_millis(50);
const NOISE: Duration = Duration::from_millis(5);
const HOSTS: [&str; 3] = ["site.test", "www.site.test", "other.test"];
const CLIENTS: usize = 24;
/// kill -9 may lose the records of requests that ended this shortly before.
const LOSS_WINDOW: Duration = Duration::from_millis(200);

fn moody_site(scheme: &'static str) -> Site {
    let count = AtomicU64::new(0);
    Site::answering(scheme, move |seen| {
        match (seen.path(), chance(count.fetch_add(1, Relaxed), 0) % 200) {
            ("/robots.txt", 0..40) => respond("500 Oops", ""),
            ("/robots.txt", _) => ok(format!(
                "User-agent: *\nDisallow: /private/\nCrawl-delay: {}",
                DELAY.as_secs_f64()
            )),
            (_, 0) => respond("429 Slow\r\nRetry-After: 1", ""),
            (_, 1..4) => Vec::new(),
            (_, 4..8) => b"HTTP/1.0 200 OK\r\nContent-Length: 99\r\n\r\ncut".into(),
            (_, 8..10) => b"HTTP/1.0 garbage\r\n\r\n".into(),
            (_, 10..14) => (std::thread::sleep(Duration::from_millis(700)), ok("late")).1,
            (_, 14..18) => respond("200 OK\r\nCache-Control: max-age=5", vec![b'x'; 700_000]),
            _ => ok([b'x'; 2000]),
        }
    })
}

/// Returns when the answer came, unless the client hung up or the gate was away.
fn ask(client: &Client, url: &str, number: u64) -> Option<Instant> {
    let (method, length) =
        if chance(number, 1).is_multiple_of(5) { ("POST", 3000) } else { ("GET", 0) };
    let client = client
        .clone()
        .as_crawler(&format!("crawler-{}:x", number % 3))
        .with(&format!("Content-Length: {length}"));
    let mut wire = client.try_start(method, url).ok()?.ok()?;
    wire.send(vec![b'x'; length]);
    if chance(number, 2).is_multiple_of(10) {
        std::thread::sleep(Duration::from_millis(chance(number, 3) % 300));
        return None;
    }
    wire.read().ok().map(|_| Instant::now())
}

fn main() {
    let length =
        Duration::from_secs(std::env::args().nth(1).and_then(|it| it.parse().ok()).unwrap_or(600));
    let settings = |round: u64| {
        format!(
            "listen = '127.0.0.1:{{PORT}}'\nrobots.ttl = '20s'\ncache.memory_size = '8MiB'\npacing = {{ max_wait = '{}s', backoff = '200ms' }}",
            2 + round % 3
        )
    };
    let port = free_port().to_string();
    let (home, sites) =
        (Home::new(&settings(0).replace("{PORT}", &port)), ["http", "https"].map(moody_site));
    let mut gate = Some(home.serve());
    let (client, began, next) =
        (gate.as_ref().unwrap().client(), Instant::now(), AtomicU64::new(0));
    let (answered, mut kills, mut samples) = (Mutex::new(Vec::new()), Vec::new(), Vec::new());

    std::thread::scope(|scope| {
        for _ in 0..CLIENTS {
            scope.spawn(|| {
                while began.elapsed() < length {
                    let number = next.fetch_add(1, Relaxed);
                    let section =
                        if chance(number, 4).is_multiple_of(6) { "private" } else { "public" };
                    let url = sites[number as usize % 2].url_at(
                        HOSTS[chance(number, 5) as usize % 3],
                        &format!("/{section}/{number}"),
                    );
                    match ask(&client, &url, number) {
                        Some(at) => answered.lock().unwrap().push((url, at)),
                        None => std::thread::sleep(Duration::from_millis(10)),
                    }
                }
            });
        }
        // Restarts in the first third only, so that one process lives long enough to show a leak.
        for round in (1..).take_while(|_| began.elapsed() < length) {
            std::thread::sleep(length / 200);
            home.configure(&settings(round).replace("{PORT}", &port));
            if round % 4 == 0 && began.elapsed() < length / 3 {
                if round % 8 == 0 {
                    assert!(gate.take().unwrap().stop().success());
                } else {
                    drop(gate.take());
                    kills.push(Instant::now());
                }
                gate = Some(home.serve());
            }
            let process = gate.as_ref().unwrap().process.id();
            samples.push([
                memory_kib(process, "VmRSS") >> 10,
                std::fs::read_dir(format!("/proc/{process}/fd")).unwrap().count() as u64,
            ]);
        }
    });
    assert!(gate.unwrap().stop().success());

    let seen: Vec<_> = sites.iter().flat_map(Site::pages).collect();
    let of_host = |host: &str| {
        seen.iter()
            .filter(|it| it.request.header("host").unwrap().starts_with(host))
            .cloned()
            .collect::<Vec<_>>()
    };
    let shortest = HOSTS.iter().flat_map(|host| gaps(&of_host(host))).min().unwrap();
    let forbidden = seen.iter().filter(|it| it.path().starts_with("/private/")).count();

    let mut records = HashMap::<String, u32>::new();
    let mut log = home.command(&["log", "--json"]).stdout(Stdio::piped()).spawn().unwrap();
    for line in BufReader::new(log.stdout.take().unwrap()).lines() {
        let record: serde_json::Value = serde_json::from_str(&line.unwrap()).unwrap();
        *records.entry(record["url"].as_str().unwrap_or_default().into()).or_default() += 1;
    }
    assert!(log.wait().unwrap().success());
    let answered = answered.into_inner().unwrap();
    let may_be_lost =
        |at: Instant| kills.iter().any(|&kill| at + LOSS_WINDOW > kill && at < kill + LOSS_WINDOW);
    let missing =
        answered.iter().filter(|(url, at)| !records.contains_key(url) && !may_be_lost(*at)).count();
    let doubled =
        records.iter().filter(|&(url, &count)| count > 1 && url.matches('/').count() > 2).count();

    let median = |tenths: usize, figure: usize| {
        let part = &samples[samples.len() * tenths / 10..][..samples.len() / 10];
        support::median(part.iter().map(|it| it[figure]))
    };
    let [memory, descriptors] = [0, 1].map(|figure| [5, 7, 9].map(|tenths| median(tenths, figure)));
    println!(
        "{} requests, {} answered, {} seen by the site, {} times kill -9",
        next.into_inner(),
        answered.len(),
        seen.len(),
        kills.len()
    );
    println!(
        "{forbidden} forbidden paths, shortest gap {shortest:.2?} of {DELAY:?}, {missing} records missing, {doubled} doubled"
    );
    println!("through the second half: {memory:?} MiB, {descriptors:?} descriptors");
    assert!(forbidden == 0 && shortest + NOISE >= DELAY && missing == 0 && doubled == 0);
    assert!(memory[2] <= memory[1] * 11 / 10 + 4 && descriptors[2] <= descriptors[0] + 20);
}
