//! How true and how full a host's pace is when 200 clients compete for it.

#[path = "../tests/support/mod.rs"]
mod support;

use std::process::ExitCode;
use std::time::Duration;

use support::{Gate, Site};

const CLIENTS: usize = 200;
const DELAY: Duration = Duration::from_millis(100);
/// The site reads its clock when its thread wakes, which is a little after the request came.
const NOISE: Duration = Duration::from_millis(5);
const LEAST_USE: f64 = 0.98;

fn main() -> ExitCode {
    let mut all_met = true;
    for scheme in ["http", "https"] {
        let gate = Gate::start("");
        let site = Site::with_robots(
            scheme,
            &format!("User-agent: *\nCrawl-delay: {}", DELAY.as_secs_f64()),
        );
        let answers = gate
            .client()
            .as_agent("BenchBot")
            .get_all((0..CLIENTS).map(|page| site.url(&format!("/{page}"))));
        assert!(answers.iter().all(|answer| answer.status() == 200));

        let gaps: Vec<_> = site.pages().windows(2).map(|pair| pair[1].at - pair[0].at).collect();
        let shortest = *gaps.iter().min().unwrap();
        let used = (DELAY * gaps.len() as u32).div_duration_f64(gaps.iter().sum());
        println!(
            "{scheme:5}  {CLIENTS} clients at {DELAY:?}: shortest gap {shortest:.2?}, {:.1}% of slots used",
            used * 100.0
        );
        all_met &= shortest + NOISE >= DELAY && used >= LEAST_USE;
    }
    if all_met { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
