//! Real parts for tests and benchmarks: the binary, sites and clients, all on loopback.
#![allow(dead_code, unused_imports, reason = "each test program uses its own share of this")]
#![allow(
    clippy::wrong_self_convention,
    reason = "`as_agent` reads as English, and converts nothing"
)]

mod client;
mod clock;
mod crowd;
mod dns;
mod gate;
mod pace;
mod redis;
mod site;
mod wire;

use std::path::PathBuf;
use std::time::{Duration, Instant};

pub use client::{Client, trusting};
pub use clock::FakeClock;
pub use crowd::{gaps, while_crawling};
pub use dns::{asks_for_ipv4, dns_answer, name_server};
pub use gate::{Gate, Home, Ran};
pub use pace::{assert_arrivals, assert_gaps, assert_paced};
pub use redis::{Redis, free_port};
pub use site::{Seen, Site, TestCa, gzip, ok, pinned, respond};
pub use wire::{Message, Wire};

/// Only a broken test waits this long.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// Cargo's build, or the one at the absolute path in TEST_PROGRAM, such as a packaged release.
pub fn program() -> PathBuf {
    std::env::var_os("TEST_PROGRAM").unwrap_or(env!("CARGO_BIN_EXE_crawlgate").into()).into()
}

/// Waits for something that is sure to happen.
pub fn eventually<T>(what: &str, mut look: impl FnMut() -> Option<T>) -> T {
    let began = Instant::now();
    loop {
        if let Some(found) = look() {
            return found;
        }
        assert!(began.elapsed() < PATIENCE, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

/// A figure such as `VmRSS` or `VmHWM` for a process. Linux only.
pub fn memory_kib(process: u32, figure: &str) -> u64 {
    // A process that has just ended has none.
    let status = std::fs::read_to_string(format!("/proc/{process}/status")).unwrap_or_default();
    status
        .lines()
        .find(|line| line.starts_with(figure))
        .map_or(0, |line| line.split_whitespace().nth(1).unwrap().parse().unwrap())
}

/// User and system, over all its threads. Linux only.
pub fn cpu_time(process: u32) -> Duration {
    cpu_time_of_threads(process, "")
}

/// Of the threads whose names start with `prefix`.
pub fn cpu_time_of_threads(process: u32, prefix: &str) -> Duration {
    let threads = std::fs::read_dir(format!("/proc/{process}/task")).unwrap().flatten();
    let stats = threads.filter_map(|thread| {
        let read = |name| std::fs::read_to_string(thread.path().join(name)).ok();
        read("comm").filter(|it| it.starts_with(prefix)).and_then(|_| read("schedstat"))
    });
    stats.map(|stat| Duration::from_nanos(stat.split(' ').next().unwrap().parse().unwrap())).sum()
}

/// Looks random, and is the same in every run.
pub fn chance(number: u64, salt: u64) -> u64 {
    xxhash_rust::xxh3::xxh3_64_with_seed(&number.to_le_bytes(), salt)
}

pub fn median<T: PartialOrd>(values: impl Iterator<Item = T>) -> T {
    let mut values: Vec<_> = values.collect();
    values.sort_by(|a, b| a.partial_cmp(b).unwrap());
    values.swap_remove(values.len() / 2)
}

pub fn median_time(runs: u32, mut work: impl FnMut()) -> Duration {
    let time = |_| {
        let began = Instant::now();
        work();
        began.elapsed()
    };
    median((0..runs).map(time))
}

/// Runs a command with its output thrown away, and prints what it took.
pub fn timed(what: &str, exit_code: i32, command: &mut std::process::Command) -> Duration {
    let (began, mut child) =
        (Instant::now(), command.stdout(std::process::Stdio::null()).spawn().unwrap());
    let (mut peak_kib, mut cpu) = (0, Duration::ZERO);
    while child.try_wait().unwrap().is_none() {
        (peak_kib, cpu) =
            (peak_kib.max(memory_kib(child.id(), "VmHWM")), cpu.max(cpu_time(child.id())));
        std::thread::sleep(began.elapsed() / 100);
    }
    assert_eq!(child.wait().unwrap().code(), Some(exit_code), "{what}");
    println!(
        "{:8.3} s {:4} MiB  {what} ({cpu:.2?} of CPU)",
        began.elapsed().as_secs_f64(),
        peak_kib >> 10
    );
    began.elapsed()
}
