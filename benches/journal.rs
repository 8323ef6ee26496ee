//! `log` and `report` on a journal of 10 million records, 1% of them refusals, beside jq.

#[path = "../tests/support/mod.rs"]
mod support;

use std::fs::File;
use std::io::{BufWriter, Write};
use std::process::Command;
use std::time::Duration;

use crawlgate::http::refusal::Reason;
use crawlgate::journal::{Decision, Journal, Record, Retention, Time};
use jiff::Timestamp;
use support::{Home, timed};

const RECORDS: u32 = 10_000_000;
const PER_FILE: u32 = 150_000;
const PERIOD: Duration = Duration::from_hours(7 * 24);
const HOSTS: u32 = 2003;
/// The report's refusals by host, rule and crawler, which is the least of what it does.
const JQ: &str = r#"reduce (inputs | select(.decision != "allow")) as $r ({};
    .["\($r.url | split("/")[2]) \($r.rule) \($r.crawler)"] += 1) | length"#;

fn main() {
    let home = Home::new("");
    write_journal(&home);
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
    for args in ["log --denied --since 1h", "log --since 1h --json", "report --host shop-7.example"]
    {
        timed(args, 0, &mut home.command(&args.split(' ').collect::<Vec<_>>()));
    }
    println!("{:8.1}x jq", jq.div_duration_f64(timed("report", 0, &mut home.command(&["report"]))));
}

fn write_journal(home: &Home) {
    std::fs::create_dir_all(home.path("state/journal")).unwrap();
    let (start, mut files) = (Timestamp::now() - PERIOD, [None, None]);
    for number in 0..RECORDS {
        let (time, is_refused) = (start + PERIOD / RECORDS * number, number % 100 == 0);
        let mut record = Record {
            time: Time(time),
            id: format!("{:x}", time.as_microsecond() << 8).parse().unwrap(),
            crawler: ["prices", "news", "render"][number as usize % 3].into(),
            client: "10.1.0.7".into(),
            agent: "AcmeBot".into(),
            method: "GET".into(),
            url: format!(
                "https://shop-{}.example/products/{}?page=2",
                number % HOSTS,
                number.wrapping_mul(2_654_435_761)
            )
            .into(),
            group: "*".into(),
            robots_sha256: format!(
                "{:016x}",
                u64::from(number % HOSTS).wrapping_mul(0x9E37_79B9_7F4A_7C15)
            )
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
