//! Reading a robots.txt and judging by it, beside the `robotxt` and `texting_robots` crates.

#[path = "../tests/support/mod.rs"]
mod support;

use std::hint::black_box;
use std::time::{Duration, Instant};

use bytes::Bytes;
use crawlgate::robots::RobotsTxt;

#[global_allocator]
static ALLOCATOR: tikv_jemallocator::Jemalloc = tikv_jemallocator::Jemalloc;

const AGENT: &str = "BenchBot";
const PATHS: usize = 2000;
const ROUNDS: usize = 9;
const SYLLABLES: [&str; 24] = [
    "ad", "min", "car", "t", "sho", "p", "ca", "te", "go", "ry", "u", "ser", "se", "arch", "lo",
    "gin", "fil", "ter", "pa", "ge", "wi", "ki", "new", "s",
];
const ENDINGS: [&str; 5] = ["html", "php", "pdf", "json", "aspx"];

/// Seeded, so that a run can be repeated. A number on the command line gives other files.
struct Dice {
    seed: u64,
    throws: u64,
}

impl Dice {
    fn below(&mut self, end: usize) -> usize {
        self.throws += 1;
        support::chance(self.throws, self.seed) as usize % end
    }

    fn word(&mut self) -> String {
        (0..2 + self.below(3)).map(|_| SYLLABLES[self.below(SYLLABLES.len())]).collect()
    }

    /// Of a hundred, `wild` have a wildcard, and a third of those begin with it.
    fn pattern(&mut self, wild: usize) -> String {
        let (first, second, ending) = (self.word(), self.word(), ENDINGS[self.below(5)]);
        match (self.below(100) < wild, self.below(6)) {
            (true, 0) => format!("/*?{first}="),
            (true, 1) => format!("/*/{first}/{second}"),
            (true, 2 | 3) => format!("/{first}/*/{second}"),
            (true, _) => format!("/{first}/*.{ending}$"),
            (false, 0) => format!("/{first}.{ending}"),
            (false, _) => format!("/{first}/{second}/"),
        }
    }

    /// One in four is made from a rule, and one in three of the others has a query.
    fn path(&mut self, patterns: &[String]) -> String {
        if self.below(4) == 0 {
            return patterns[self.below(patterns.len())]
                .replace('*', &self.word())
                .replace('$', "");
        }
        let page =
            format!("/{}/{}/{}-{}", self.word(), self.word(), self.word(), self.below(99_999));
        if self.below(3) == 0 { format!("{page}?{}={}", self.word(), self.word()) } else { page }
    }
}

struct Times {
    parse: Duration,
    check: Duration,
    verdicts: Vec<bool>,
}

/// A parse includes the first check, as crawlgate indexes a group only then.
fn measure<T>(paths: &[String], parse: impl Fn() -> T, allows: impl Fn(&T, &str) -> bool) -> Times {
    let (began, mut parses) = (Instant::now(), 0);
    while parses == 0 || began.elapsed() < Duration::from_millis(20) {
        black_box(allows(&parse(), "/"));
        parses += 1;
    }
    let (each, file) = (began.elapsed() / parses, parse());
    allows(&file, "/");
    let began = Instant::now();
    let verdicts = paths.iter().map(|path| allows(&file, black_box(path))).collect();
    Times { parse: each, check: began.elapsed() / paths.len() as u32, verdicts }
}

fn main() {
    let mut dice =
        Dice { seed: std::env::args().find_map(|it| it.parse().ok()).unwrap_or(1), throws: 0 };
    println!(
        "| Rules | Matcher | Parse | Against crawlgate | Check | Against crawlgate | Other verdicts |"
    );
    println!("|---|---|--:|--:|--:|--:|--:|");
    for (rules, wild) in [(40, 40), (1000, 50), (30_000, 10)] {
        let patterns: Vec<_> = (0..rules).map(|_| dice.pattern(wild)).collect();
        let paths: Vec<_> = (0..PATHS).map(|_| dice.path(&patterns)).collect();
        let line =
            |it| format!("{}: {it}\n", if dice.below(10) == 0 { "Allow" } else { "Disallow" });
        let text = Bytes::from(format!(
            "User-agent: *\n{}",
            patterns.iter().map(line).collect::<String>()
        ));
        let round = |_| {
            [
                measure(
                    &paths,
                    || RobotsTxt::parse(text.clone()),
                    |it, path| it.judge(Some(AGENT), path).allowed(),
                ),
                measure(
                    &paths,
                    || robotxt::Robots::parse(&text, AGENT),
                    robotxt::Robots::is_allowed,
                ),
                measure(
                    &paths,
                    || texting_robots::Robot::new(AGENT, &text).unwrap(),
                    texting_robots::Robot::allowed,
                ),
            ]
        };
        let rounds: Vec<_> = (0..ROUNDS).map(round).collect();
        let median = |matcher: usize, of: fn(&Times) -> Duration| {
            support::median(rounds.iter().map(|round| of(&round[matcher])))
        };
        for (matcher, name) in ["crawlgate", "robotxt", "texting_robots"].iter().enumerate() {
            let [parse, check] = [|it: &Times| it.parse, |it: &Times| it.check].map(|of| {
                let time = median(matcher, of);
                format!("{time:.1?} | {:.1}x", time.div_duration_f64(median(0, of)))
            });
            let verdicts = rounds[0][0].verdicts.iter().zip(&rounds[0][matcher].verdicts);
            let differing = verdicts.filter(|(ours, theirs)| ours != theirs).count();
            println!(
                "| {rules}, {} KiB | {name} | {parse} | {check} | {differing} |",
                text.len() >> 10
            );
        }
    }
}
