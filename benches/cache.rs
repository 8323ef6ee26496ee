//! The cache at its extremes: one very large body, and very many small ones.

#[path = "../tests/support/mod.rs"]
mod support;

use std::io::{self, Read};
use std::time::Instant;

use support::{Gate, Home, Site, memory_kib, ok, respond};

const FRESH: &str = "200 OK\r\nCache-Control: max-age=86400";
const LARGE: u64 = 2 << 30;
const ENTRIES: usize = 1_000_000;
const CLIENTS: usize = 4;

fn main() {
    one_large_body();
    many_entries();
}

fn one_large_body() {
    let site = Site::start("127.0.0.1:0", None, |seen, wire| {
        if seen.path() == "/large" {
            wire.send(format!("HTTP/1.1 {FRESH}\r\nContent-Length: {LARGE}\r\n\r\n"));
            let block = vec![7; 1 << 20];
            (0..LARGE >> 20).for_each(|_| _ = wire.send(&block));
        } else {
            wire.send(ok(""));
        }
        true
    });
    let gate = Gate::start("");
    gate.get(&site.url("/warm"));
    let before = memory_kib(gate.process.id(), "VmRSS");
    for _ in 0..2 {
        let (began, mut wire) =
            (Instant::now(), gate.client().start("GET", &site.url("/large")).unwrap());
        let head = wire.read_head().unwrap();
        assert_eq!(io::copy(&mut wire.0.take(LARGE), &mut io::sink()).unwrap(), LARGE);
        let extra = (memory_kib(gate.process.id(), "VmHWM") - before) >> 10;
        println!(
            "2 GiB in {:.2?}, with {extra} MiB more memory ({})",
            began.elapsed(),
            head.header("cache-status").unwrap()
        );
    }
}

fn many_entries() {
    let (home, site) = (
        Home::new("pacing.max_in_flight = 100"),
        Site::with_pages("http", |_| respond(FRESH, [b'x'; 200])),
    );
    let crawl = |gate: &Gate, pages: &mut dyn Iterator<Item = usize>| {
        let mut wire = gate.client().connect();
        let answers = pages.map(|page| {
            wire.ask(format!("GET {} HTTP/1.1\r\n\r\n", site.url(&format!("/{page}"))))
        });
        answers.filter(|answer| answer.header("cache-status") == Some("crawlgate; hit")).count()
    };
    let (gate, began) = (home.serve(), Instant::now());
    std::thread::scope(|scope| {
        for first in 0..CLIENTS {
            let gate = &gate;
            scope.spawn(move || crawl(gate, &mut (first..ENTRIES).step_by(CLIENTS)));
        }
    });
    let entries = home.run(&["cache", "--json"]).success().json_lines()[0]["entries"].clone();
    println!("{entries} entries stored in {:.1?}", began.elapsed());
    assert!(gate.stop().success());

    let began = Instant::now();
    let gate = home.serve();
    let listening = began.elapsed();
    assert_eq!(crawl(&gate, &mut (0..1)), 1);
    println!("listening after {listening:.0?}, and the first hit after {:.0?}", began.elapsed());
    let began = Instant::now();
    let hits = crawl(&gate, &mut (1..ENTRIES).step_by(97));
    println!("{hits} hits from disk, one at a time: {:.0?} each", began.elapsed() / hits as u32);
}
