//! A signature beside the bare Ed25519 operation, and a manifest of a million pages at 1,000 sites.

#[path = "../tests/support/mod.rs"]
mod support;

use std::hint::black_box;
use std::io::{BufWriter, Write};
use std::time::Duration;

use aws_lc_rs::signature::Ed25519KeyPair;
use crawlgate::config::{Purpose, Purposes};
use crawlgate::journal::{Record, Time};
use crawlgate::signing::{Form, Key, Signer};
use crawlgate::tls::sha256_hex;
use hyper::HeaderMap;
use jiff::Timestamp;
use support::{Home, Site, chance, cpu_time, median_time, memory_kib, ok, pinned, timed};

const PAGES: u32 = 1_000_000;
const SITES: u64 = 1000;

fn main() {
    time_signing();
    let names: Vec<_> = (0..SITES).map(|it| format!("shop-{it}.test")).collect();
    let home = Home::new(&pinned(&names));
    let rules: String = (0..100).map(|it| format!("Disallow: /section-{it}/*colour=3\n")).collect();
    let robots = format!("User-agent: *\n{rules}");
    let site = Site::answering("http", move |seen| match seen.path() {
        "/robots.txt" => ok(&robots),
        _ => ok(r#"[{"location": "/section-7/", "tdm-reservation": 1}]"#),
    });
    write_journal(&home, |number| {
        let path = format!("/section-{}/item-{number}?colour={}", number % 200, number % 7);
        site.url_at(&names[(chance(number.into(), 1) % SITES) as usize], &path)
    });
    for format in ["summary", "csv", "jsonl"] {
        let line = format!(r#"exec "$0" manifest --format {format} > manifest.{format}"#);
        timed(&format!("manifest --format {format}"), 0, &mut home.shell(&line));
    }
    let gate = home.serve();
    for file in ["manifest.jsonl", "manifest.csv"] {
        let before = cpu_time(gate.process.id());
        timed(&format!("recheck {file}"), 1, &mut home.command(&["recheck", file]));
        let (cpu, peak) =
            (cpu_time(gate.process.id()) - before, memory_kib(gate.process.id(), "VmHWM") >> 10);
        println!("{:20} and the gate: {cpu:.2?} of CPU, {peak} MiB at its peak", "");
    }
}

fn time_signing() {
    let key = Key::from_pem(&Key::generate_pem().unwrap()).unwrap();
    let (signer, pair) = (
        Signer { agent: "https://acme.example".into(), keys: vec![key] },
        Ed25519KeyPair::generate().unwrap(),
    );
    let bare = median_time(50_000, || _ = black_box(pair.sign(&[b'a'; 330])));
    let whole = median_time(50_000, || {
        assert!(signer.sign(
            &mut HeaderMap::with_capacity(24),
            "shop.example",
            Form::Cloudflare,
            Timestamp::now()
        ))
    });
    println!("a signature takes {whole:.1?}, and Ed25519 alone {bare:.1?}");
}

fn write_journal(home: &Home, url: impl Fn(u32) -> String) {
    let start = Timestamp::now() - Duration::from_hours(24);
    std::fs::create_dir_all(home.path("state/journal")).unwrap();
    let name = start.strftime("state/journal/allowed-%Y%m%dT%H%M%S%.6fZ.jsonl").to_string();
    let mut file = BufWriter::new(std::fs::File::create(home.path(&name)).unwrap());
    for number in 0..PAGES {
        let (time, mut line) = (Time(start + Duration::from_millis(number.into())), Vec::new());
        let record = Record {
            time,
            sent_at: Some(time),
            crawler: "corpus".into(),
            client: "10.1.0.7".into(),
            agent: "AcmeBot".into(),
            method: "GET".into(),
            url: url(number).into(),
            group: "*".into(),
            status: Some(200),
            bytes: Some(chance(number.into(), 2) % 90_000),
            sha256: sha256_hex(&number.to_le_bytes()).into(),
            robots_sha256: sha256_hex(b"an old file").into(),
            purposes: Purposes::declared([Purpose::AiTrain]),
            signals: vec![r#"<meta name="robots" content="index, follow">"#.into()],
            ..Record::default()
        };
        record.write_line(&mut line);
        file.write_all(&line).unwrap();
    }
}
