//! `log`, `report` and the admin page on a journal of 10 million records, 1% of them refusals, beside jq.
//!
//! One host has a tenth of them. The last million are shared with a run of 100,000, which loses a fiftieth.

#[path = "../tests/support/mod.rs"]
mod support;

use std::fs::File;
use std::io::{BufWriter, Write};
use std::process::Command;
use std::time::{Duration, Instant};

use crawlgate::http::refusal::Reason;
use crawlgate::journal::{Decision, Journal, Record, Retention, Time};
use crawlgate::review::StoredRun;
use crawlgate::store::Store;
use jiff::Timestamp;
use support::{Home, cpu_time, eventually, median_time, timed};

const RECORDS: u32 = 10_000_000;
const PER_FILE: u32 = 150_000;
const PERIOD: Duration = Duration::from_hours(7 * 24);
const RUN_FROM: u32 = RECORDS - 1_000_000;
const HOSTS: u32 = 2003;
/// The report's refusals by host, rule and crawler, which is the least of what it does.
const JQ: &str = r#"reduce (inputs | select(.decision != "allow")) as $r ({};
    .["\($r.url | split("/")[2]) \($r.rule) \($r.crawler)"] += 1) | length"#;

fn main() {
    let home = Home::new("");
    let start = Timestamp::now() - PERIOD;
    write_journal(&home, start, &store_run(&home, start + PERIOD / RECORDS * RUN_FROM));
    let plain = format!("cat state/journal/*.jsonl | jq -n '{JQ}'");
    let jq = timed(
        "jq, on the files before compression",
        0,
        Command::new("sh").args(["-c", &plain]).current_dir(home.path("")),
    );

    let keep = Retention { max_age: PERIOD * 2, max_size: u64::MAX };
    Journal::start(home.path("state/journal"), keep, false).unwrap().tidy(|| false).unwrap();
    let files = home.path("state/journal").read_dir().unwrap();
    println!(
        "{:>8} MiB on disk",
        files.map(|file| file.unwrap().metadata().unwrap().len()).sum::<u64>() >> 20
    );
    assert_eq!(home.run(&["log", "--run", "last", "--lost", "--urls"]).out.lines().count(), 2000);
    for args in [
        "log --denied --since 1h",
        "log --since 1h --json",
        "log --run last --lost",
        "report --run last",
        "report --host shop-7.example",
    ] {
        timed(args, 0, &mut home.command(&args.split(' ').collect::<Vec<_>>()));
    }
    println!("{:8.1}x jq", jq.div_duration_f64(timed("report", 0, &mut home.command(&["report"]))));
    time_pages(&home);
}

fn time_pages(home: &Home) {
    let (gate, began) = (home.serve(), Instant::now());
    let files = |folder| home.path(folder).read_dir().into_iter().flatten().flatten();
    eventually("the index", || {
        (files("state/journal-index").count() == files("state/journal").count()).then_some(())
    });
    let size =
        files("state/journal-index").map(|it| it.metadata().unwrap().len()).sum::<u64>() >> 20;
    println!(
        "indexed in {:.1?}, with {:.1?} of CPU: {size} MiB",
        began.elapsed(),
        cpu_time(gate.process.id())
    );
    for path in [
        "/hosts/shop-7.example",
        "/hosts/shop-7.example?hours=0",
        "/hosts/shop-0.example",
        "/hosts/shop-0.example?hours=0",
        "/crawlers?hours=0",
        "/check",
        "/refusals",
        "/refusals?url=nowhere",
        "/refusals?group=rule",
    ] {
        let took =
            median_time(5, || assert_eq!(gate.admin(&format!("GET {path}"), "").status(), 200));
        println!("{:8.3} s  {path}", took.as_secs_f64());
    }
}

fn store_run(home: &Home, started_at: Timestamp) -> String {
    std::fs::create_dir_all(home.path("state/journal")).unwrap();
    let id = format!("{:015x}", started_at.as_microsecond() << 8);
    let run = StoredRun {
        id: id.clone(),
        started_at,
        last_seen: Timestamp::now(),
        has_ended: true,
        ..StoredRun::default()
    };
    let saved =
        Store::open(&home.path("state/state.db")).unwrap().save_run(id.clone(), String::new(), run);
    tokio::runtime::Runtime::new().unwrap().block_on(saved).unwrap();
    id
}

fn write_journal(home: &Home, start: Timestamp, run: &str) {
    let mut files = [None, None];
    for number in 0..RECORDS {
        let (time, is_refused) = (start + PERIOD / RECORDS * number, number % 100 == 0);
        let host = if number % 10 == 5 { 0 } else { number % HOSTS };
        let mut record = Record {
            time: Time(time),
            id: format!("{:x}", time.as_microsecond() << 8).parse().unwrap(),
            crawler: ["prices", "news", "render"][number as usize % 3].into(),
            client: "10.1.0.7".into(),
            agent: "AcmeBot".into(),
            method: "GET".into(),
            url: format!(
                "https://shop-{}.example/products/{}?page=2",
                host,
                number.wrapping_mul(2_654_435_761)
            )
            .into(),
            group: "*".into(),
            robots_sha256: format!("{:016x}", u64::from(host).wrapping_mul(0x9E37_79B9_7F4A_7C15))
                .repeat(4)
                .into(),
            duration_ms: Some(u64::from(number % 977)),
            ..Record::default()
        };
        if is_refused {
            (record.decision, record.reason, record.status) =
                (Decision::Deny, Some(Reason::RobotsDisallow), Some(403));
            (record.rule, record.line) = ("Disallow: /*?page=".into(), Some(7));
        } else {
            (record.status, record.sent_at, record.bytes) =
                (Some(200), Some(Time(time)), Some(u64::from(number % 90_001)));
            (record.waited_ms, record.delay_ms) = (Some(u64::from(number % 1009)), Some(1000));
        }
        if number >= RUN_FROM && number % 10 == 3 {
            record.run = run.into();
            record.status = Some(if number % 500 == 3 { 503 } else { 200 });
        }
        if number % PER_FILE == 0 {
            files = [None, None];
        }
        let file = files[usize::from(is_refused)].get_or_insert_with(|| {
            let name = format!(
                "{}-{}.jsonl",
                if is_refused { "refused" } else { "allowed" },
                time.strftime("%Y%m%dT%H%M%S%.6fZ")
            );
            BufWriter::new(File::create(home.path("state/journal").join(name)).unwrap())
        });
        serde_json::to_writer(&mut *file, &record).unwrap();
        file.write_all(b"\n").unwrap();
    }
}
