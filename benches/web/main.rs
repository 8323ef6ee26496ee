//! Real Scrapy on a simulated web, alone and behind the gate, as the sites' own logs show it.
//! It needs what `tests/clients/run` installs.

#[path = "../../tests/support/mod.rs"]
mod support;
#[path = "../../tests/clients/tools.rs"]
#[allow(dead_code, reason = "only Scrapy is used here")]
mod tools;

mod sites;

use std::process::{Command, ExitCode, Stdio};
use std::sync::Mutex;
use std::time::Duration;

use sites::{Kind, Line, PAGES_BEFORE_BLOCK};
use support::{Home, pinned};

/// Long enough for every site that can be finished politely.
const CRAWL_SECONDS: &str = "70";
/// The site reads its clock when its thread wakes, which is a little after the request came.
const NOISE: Duration = Duration::from_millis(5);
/// The gate's defaults.
const DELAY: Duration = Duration::from_secs(1);
const DOMAIN_DELAY: Duration = Duration::from_millis(250);
const MIN_PAUSE: Duration = Duration::from_secs(9);

/// What `scrapy startproject` writes, with the same concurrency as behind the gate.
const ALONE: &[&str] = &[
    "ROBOTSTXT_OBEY=1",
    "DOWNLOAD_DELAY=1",
    "CONCURRENT_REQUESTS_PER_DOMAIN=1",
    "CONCURRENT_REQUESTS=1000",
];
/// As in docs/clients.md.
const BEHIND_GATE: &[&str] = &["CONCURRENT_REQUESTS=1000", "CONCURRENT_REQUESTS_PER_DOMAIN=2"];

fn main() -> ExitCode {
    if std::env::var_os("MORE_HOSTS").is_none() {
        let mut isolated = Command::new(tools::source("isolate"));
        isolated
            .arg(std::env::current_exe().unwrap())
            .env("MORE_HOSTS", sites::all_names().join(" "));
        return u8::from(!isolated.status().unwrap().success()).into();
    }
    let [alone, gated] = [false, true].map(|has_gate| judge(&crawl(has_gate)));
    println!("| What the sites' logs show | Scrapy alone | Behind the gate |\n|---|--:|--:|");
    for (alone, gated) in alone.iter().zip(&gated) {
        println!("| {} | {} | {} |", gated.what, alone.figure, gated.figure);
    }
    u8::from(gated.iter().any(|it| !it.is_met)).into()
}

fn crawl(has_gate: bool) -> Vec<Line> {
    let log = &*Box::leak(Box::new(Mutex::default()));
    let (web, names) = (sites::serve(log), sites::all_names());
    let home = Home::new(&(pinned(&names) + "pacing.default_delay = '1s'"));
    let urls = home.write("urls", names.iter().map(|it| web.url_at(it, "/\n")).collect::<String>());
    let mut command =
        home.shell(if has_gate { r#"exec "$0" run -- "$@""# } else { r#"exec "$@""# });
    command
        .args(["timeout", "--foreground", "--signal=KILL", CRAWL_SECONDS])
        .arg(tools::installed("python/bin/scrapy"));
    command
        .arg("runspider")
        .arg(tools::source("python/broad.py"))
        .arg("-a")
        .arg(format!("urls={}", urls.display()));
    let settings = if has_gate { BEHIND_GATE } else { ALONE };
    command.args(settings.iter().flat_map(|it| ["-s", it])).env("PYTHONDONTWRITEBYTECODE", "1");
    command.stderr(Stdio::null()).status().unwrap();
    let mut log = log.lock().unwrap().clone();
    log.sort_by_key(|line: &Line| line.at);
    log
}

struct Finding {
    what: &'static str,
    figure: String,
    is_met: bool,
}

fn judge(log: &[Line]) -> Vec<Finding> {
    let pages = |kind| log.iter().filter(move |it| it.kind == kind && it.is_page);
    let gaps = |what, are_short: Vec<bool>| {
        let short = are_short.iter().filter(|&&it| it).count();
        Finding {
            what,
            figure: format!("{short} of {}", are_short.len()),
            is_met: short == 0 && !are_short.is_empty(),
        }
    };
    let shorter_than = |delay, lines: Vec<&Line>| -> Vec<bool> {
        lines.windows(2).map(|it| it[1].at - it[0].at + NOISE < delay).collect()
    };
    let by_host = |kinds: &[Kind]| -> Vec<bool> {
        let hosts =
            kinds.iter().flat_map(|&kind| kind.names().into_iter().map(move |name| (kind, name)));
        let of = |(kind, name): (Kind, String)| {
            shorter_than(
                kind.crawl_delay().unwrap(),
                pages(kind).filter(|it| it.host == name).collect(),
            )
        };
        hosts.flat_map(of).collect()
    };
    // A blog's first page may follow its own robots.txt at once.
    let platform: Vec<_> = log.iter().filter(|it| it.kind == Kind::Blog).collect();
    let pairs = platform.windows(2).filter(|it| it[0].is_page || it[0].host != it[1].host);
    let platform = pairs.flat_map(|pair| shorter_than(DOMAIN_DELAY, pair.into())).collect();

    let too_many = pages(Kind::Api).filter(|it| it.status == 429).count();
    let api_pages = pages(Kind::Api).count() - too_many;
    let slow: Vec<_> = pages(Kind::Slow).collect();
    let after_slow_answer =
        slow.windows(2).filter(|it| it[0].latency > DELAY && it[1].at > it[0].at + it[0].latency);
    let hurried =
        after_slow_answer.flat_map(|pair| shorter_than(pair[0].latency * 2, pair.into())).collect();
    let refused: Vec<_> = pages(Kind::Blocking).skip(PAGES_BEFORE_BLOCK).collect();
    let until_pause = refused
        .windows(2)
        .position(|it| it[1].at - it[0].at >= MIN_PAUSE)
        .map_or(refused.len(), |at| at + 1);
    let finish = |what, kind: Kind, ideal: Duration| {
        let (got, wanted) = (pages(kind).count(), kind.names().len() * kind.pages());
        let time = pages(kind).next_back().map(|it| it.at - log[0].at).unwrap_or_default();
        let ratio = time.div_duration_f64(ideal);
        let figure = if got == wanted {
            format!("{time:.1?} ({ratio:.2}x)")
        } else {
            format!("{got} of {wanted} pages")
        };
        Finding { what, figure, is_met: got == wanted && ratio <= 1.1 }
    };
    let gaps_of = |kind: Kind, names: usize| (kind.pages() * names - 1) as u32;
    vec![
        gaps(
            "Short gaps at a site and its `www.`, with `Crawl-delay: 5`",
            shorter_than(Kind::Twin.crawl_delay().unwrap(), pages(Kind::Twin).collect()),
        ),
        gaps(
            "Short gaps at six sites with a Crawl-delay of 30 s or an hour",
            by_host(&[Kind::LongDelay, Kind::Closed]),
        ),
        gaps("Gaps under 250 ms at a platform with 30 blogs", platform),
        Finding {
            what: "429s from an API with a rate limit, and pages got",
            figure: format!("{too_many}, {api_pages}"),
            is_met: too_many == 0 && api_pages == Kind::Api.pages(),
        },
        gaps("Gaps under twice its last answer's time, at a site that slows under load", hurried),
        Finding {
            what: "Requests to a site that has begun to block, before a pause and in all",
            figure: format!("{until_pause}, {}", refused.len()),
            is_met: (1..=12).contains(&until_pause),
        },
        finish(
            "Time for 20 healthy sites, against the ideal 39 s",
            Kind::Healthy,
            DELAY * gaps_of(Kind::Healthy, 1),
        ),
        finish(
            "Time for the blogs, against the ideal 37.25 s",
            Kind::Blog,
            DOMAIN_DELAY * gaps_of(Kind::Blog, Kind::Blog.names().len()),
        ),
    ]
}
