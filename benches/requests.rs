//! What one scraper waits for: a first request to a host, and uploads.

#[path = "../tests/support/mod.rs"]
mod support;

use std::net::TcpStream;
use std::time::{Duration, Instant};

use support::{Gate, Site, Wire, cpu_time, median_time, memory_kib, name_server, ok};

const HOSTS: usize = 500;

fn main() {
    let gate = Gate::start(&name_server(std::iter::repeat((1, 255))));
    for scheme in ["http", "https"] {
        first_requests(&gate, scheme);
        for (size, count) in [(1 << 10, 5000), (1 << 20, 300), (256 << 20, 7)] {
            uploads(&gate, scheme, size, count);
        }
    }
}

/// The first needs DNS, robots.txt and for https a certificate. Each has a new client connection.
fn first_requests(gate: &Gate, scheme: &'static str) {
    let rules: String = (0..40).map(|number| format!("Disallow: /section-{number}/\n")).collect();
    let site = Site::with_robots(scheme, &format!("User-agent: *\n{rules}"));
    for visit in ["first", "second"] {
        let timed = |number| {
            let began = Instant::now();
            let url = site.url_at(&format!("{scheme}-{number}.new.test"), "/");
            assert_eq!(gate.get(&url).status(), 200);
            began.elapsed()
        };
        let mut times: Vec<_> = (0..HOSTS).map(timed).collect();
        times.sort();
        let [p50, p99] = [50, 99].map(|share| times[HOSTS * share / 100]);
        println!("{scheme}, a {visit} request to a host: p50 {p50:.2?}, p99 {p99:.2?}");
    }
}

fn uploads(gate: &Gate, scheme: &'static str, size: usize, count: u32) {
    let (site, body) = (Site::with_pages(scheme, |_| ok("")), vec![7; size]);
    let authority = format!("site.test:{}", site.address.port());
    let time = |mut wire: Wire, target: &str| {
        let head =
            format!("PUT {target} HTTP/1.1\r\nHost: {authority}\r\nContent-Length: {size}\r\n\r\n");
        let request = [head.as_bytes(), &body].concat();
        // A median, as the site's first large body is slowed by memory that it has never touched.
        median_time(count, || {
            assert_eq!(wire.ask(&request).status(), 200);
            site.forget();
        })
    };
    let before = cpu_time(gate.process.id());
    let (through, direct): (_, Option<Duration>) = match scheme {
        "https" => (time(gate.client().tls_tunnel(&authority).unwrap(), "/"), None),
        _ => (
            time(gate.client().connect(), &site.url("/")),
            Some(time(Wire::new(TcpStream::connect(site.address).unwrap()), "/")),
        ),
    };
    println!(
        "{scheme}, an upload of {} KiB: {through:.1?}{}, with {:.1?} of CPU and {} MiB at the peak",
        size >> 10,
        direct.map(|it| format!(" ({it:.1?} with no gate)")).unwrap_or_default(),
        (cpu_time(gate.process.id()) - before) / count,
        memory_kib(gate.process.id(), "VmHWM") >> 10
    );
}
