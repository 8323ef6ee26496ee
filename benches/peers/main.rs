//! CPU time per request beside Squid, Traffic Server and bare hyper. docs/speed.md has the method.

#[path = "../../tests/support/mod.rs"]
mod support;

mod bare;
mod load;
mod rows;
mod servers;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use clap::Parser;

use rows::{Extra, ROWS, Row, Transport};
use servers::{Bench, Proxy, Server};

/// For bare hyper, which is quickest with this one.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[derive(Parser)]
struct Args {
    /// Only the rows with these names
    rows: Vec<String>,
    #[arg(long, default_value_t = 15)]
    rounds: usize,
    /// For each proxy in each round
    #[arg(long, default_value_t = 0.4)]
    seconds: f64,
    /// Only these proxies
    #[arg(long, value_delimiter = ',')]
    only: Vec<Proxy>,
    /// Other builds of crawlgate to measure in the same rounds, by absolute path
    #[arg(long, value_delimiter = ',')]
    against: Vec<PathBuf>,
    /// The HTML for the rows with a real page [default: the rustdoc book, from Rust's own documentation]
    #[arg(long)]
    page: Option<PathBuf>,
    /// Be the bare hyper proxy: its port, and the origin's two
    #[arg(long, hide = true, num_args = 3)]
    bare: Vec<u16>,
    #[arg(long, hide = true)]
    faithful: bool,
    /// Cargo passes this.
    #[arg(long, hide = true)]
    bench: bool,
}

struct Round {
    cpu_micros: f64,
    p50_ms: f64,
    p99_ms: f64,
}

fn main() {
    let args = Args::parse();
    if let [port, http, https] = args.bare[..] {
        return bare::serve(
            port,
            [http, https],
            std::env::var("SHARED").unwrap().as_ref(),
            args.faithful,
        );
    }
    let bench = Bench::start(&args.page.clone().unwrap_or_else(rustdoc_book));
    println!(
        "| Row | Proxy | CPU µs per request | Against crawlgate | p50 ms | p99 ms | Peak MiB |\n|---|---|--:|--:|--:|--:|--:|"
    );
    for row in ROWS
        .iter()
        .filter(|row| args.rows.is_empty() || args.rows.iter().any(|name| name == row.name))
    {
        let wanted =
            row.proxies.iter().filter(|proxy| args.only.is_empty() || args.only.contains(proxy));
        let peers = wanted.map(|&proxy| (format!("{proxy:?}"), proxy, bench.proxy(proxy, row)));
        let builds = args.against.iter().map(|path| {
            (path.display().to_string(), Proxy::Crawlgate, bench.other_build(path, row))
        });
        let mut runs: Vec<_> = peers.chain(builds).map(|run| (run, Vec::new())).collect();
        // The first round warms up.
        for round in 0..=args.rounds {
            for ((_, proxy, server), rounds) in &mut runs {
                let measured =
                    measure(&bench, *proxy, server, row, Duration::from_secs_f64(args.seconds));
                rounds.extend((round > 0).then_some(measured));
            }
        }
        let ours = median(&runs[0].1, |round| round.cpu_micros);
        for ((name, _, server), rounds) in &runs {
            let cpu = median(rounds, |round| round.cpu_micros);
            let (p50, p99) =
                (median(rounds, |round| round.p50_ms), median(rounds, |round| round.p99_ms));
            println!(
                "| {} | {name} | {cpu:.1} | {:.2}x | {p50:.1} | {p99:.1} | {} |",
                row.name,
                cpu / ours,
                server.peak_mib()
            );
        }
    }
}

fn rustdoc_book() -> PathBuf {
    let root = support::Ran::of(Command::new("rustc").args(["--print", "sysroot"])).success();
    Path::new(root.out.trim()).join("share/doc/rust/html/rustdoc/print.html")
}

fn measure(
    bench: &Bench,
    proxy: Proxy,
    server: &Server,
    row: &'static Row,
    time: Duration,
) -> Round {
    let mut before = Duration::ZERO;
    let on_start = || {
        before = server.cpu_time();
        if row.extra == Extra::AdminOpen && proxy == Proxy::Crawlgate {
            bench.look_at_admin_pages();
        }
    };
    let is_plain_http2 = proxy == Proxy::Plain && row.transport == Transport::Http2;
    let transport = if is_plain_http2 { Transport::Https } else { row.transport };
    let mut latencies = load::apply(bench, server.port, row, transport, time, on_start);
    // Long enough for a log that is written in batches.
    std::thread::sleep(Duration::from_millis(100));
    let cpu = server.cpu_time() - before;
    latencies.sort();
    let percentile = |share: usize| latencies[latencies.len() * share / 100].as_secs_f64() * 1e3;
    Round {
        cpu_micros: cpu.as_secs_f64() * 1e6 / latencies.len() as f64,
        p50_ms: percentile(50),
        p99_ms: percentile(99),
    }
}

fn median(rounds: &[Round], of: impl Fn(&Round) -> f64) -> f64 {
    support::median(rounds.iter().map(of))
}
