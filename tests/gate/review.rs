//! `log ID`, `report`, and what is kept.

use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use serde_json::{Value, json};

use crate::robots::NO_CART;
use crate::support::*;

/// A crawl in which the site pushes back once, and then changes its robots.txt.
fn eventful_crawl() -> (Home, Site) {
    let (gate, fetches) = (Gate::start("pacing.backoff = '0s'"), AtomicUsize::new(0));
    let site = Site::answering("http", move |seen| match seen.path() {
        "/robots.txt" if fetches.fetch_add(1, Relaxed) == 0 => {
            ok(format!("{NO_CART}Crawl-delay: 0.1\n"))
        }
        "/robots.txt" => ok("User-agent: *\nCrawl-delay: 3600\n"),
        "/busy" => respond("429 Slow", ""),
        _ => ok("12345"),
    });
    let client = gate.client().as_agent("AcmeBot/1").as_crawler("prices:x");
    client.get_all(["/a", "/b", "/busy", "/cart/1", "/cart/2"].map(|path| site.url(path)));
    gate.home.run(&["resume", "site.test"]).success();
    assert_eq!(client.with("Prefer: wait=0").get(&site.url("/late")).status(), 429);
    let home = gate.home.clone();
    gate.stop();
    (home, site)
}

#[test]
fn a_record_is_shown_with_the_robots_txt_of_its_time() {
    let (home, _) = eventful_crawl();
    let refusal = &home.run(&["log", "--json", "--reason", "robots_disallow"]).json_lines()[0];
    let shown = home.run(&["log", refusal["id"].as_str().unwrap()]).success().out;
    assert!(shown.contains(">     2  Disallow: /cart/\n      3  Crawl-delay: 0.1"), "{shown}");
    assert!(home.run(&["log", "abc"]).err.contains("no record"));
}

#[test]
fn a_report_on_a_host_answers_a_complaint() {
    let (home, site) = eventful_crawl();
    let format =
        |format| home.run(&["report", "--host", "site.test", "--format", format]).success().out;
    let report: Value = serde_json::from_str(&format("json")).unwrap();
    let short = home.run(&["report", "--host", "site.test", "--json"]).success().out;
    assert_eq!(serde_json::from_str::<Value>(&short).unwrap()["totals"], report["totals"]);
    let pick =
        |row: &Value, names: &str| Value::from_iter(names.split(' ').map(|name| row[name].clone()));
    assert_eq!(
        pick(&report["totals"], "requests allowed denied sent bytes"),
        json!([6, 3, 3, 3, 10])
    );
    assert_eq!(
        pick(&report["refusals"][0], "host crawler rule line count"),
        json!(["site.test", "prices", "Disallow: /cart/", 2, 2])
    );
    let lost = [0, 1].map(|at| pick(&report["lost"][at], "reason pages"));
    assert_eq!(lost, [json!(["site_429", 1]), json!(["wait_exceeded", 1])]);

    let evidence = &report["evidence"];
    assert_eq!(
        pick(&evidence["visitors"][0], "crawler agent count"),
        json!(["prices", "AcmeBot", 3])
    );
    assert_eq!(pick(&evidence["gaps"][0], "asked_ms too_short"), json!([100, 0]));
    assert!(evidence["gaps"][0]["shortest_gap_ms"].as_f64().unwrap() >= 100.0);
    assert_eq!(
        pick(&evidence["pushback"][0], "status count samples"),
        json!([429, 1, [site.url("/busy")]])
    );
    for format in ["text", "csv", "html"].map(format) {
        assert!(
            ["-Disallow: /cart/", "+Crawl-delay: 3600", &site.url("/cart/1")]
                .iter()
                .all(|part| format.contains(part)),
            "{format}"
        );
    }
    assert!(home.run(&["report", "--until", "1h"]).success().out.contains("No records match"));
}

#[test]
fn files_are_compressed_and_deleted_by_size_with_refusals_kept() {
    let (gate, site) =
        (Gate::start("journal.max_size = '64KiB'"), Site::with_robots("http", NO_CART));
    gate.get(&site.url("/cart/first"));
    let mut wire = gate.client().connect();
    eventually("a deletion", || {
        let noise: String = (0..20)
            .map(|_| {
                crawlgate::tls::sha256_hex(format!("{:?}", std::time::Instant::now()).as_bytes())
            })
            .collect();
        wire.ask(format!("GET {} HTTP/1.1\r\n\r\n", site.url(&format!("/{noise}"))));
        gate.log().contains(".jsonl.zst, which was past journal.max_size").then_some(())
    });
    assert!(gate.home.run(&["log", "--denied"]).success().out.contains("/cart/first"));
}

#[test]
fn files_are_deleted_by_age_even_when_nothing_is_written() {
    let (gate, site) = (Gate::start("journal.max_age = '1s'"), Site::with_robots("http", ""));
    gate.get(&site.url("/"));
    let is_deleted =
        |line: &str| line.contains("allowed-") && line.contains("past journal.max_age");
    eventually("the deletion", || gate.log().lines().any(is_deleted).then_some(()));
    assert_eq!(gate.home.run(&["log", "--json"]).success().out, "");
}

#[test]
fn stdout_can_carry_the_records_and_then_carries_nothing_else() {
    let (home, site) = (Home::new("journal.stdout = true"), Site::with_robots("http", ""));
    let mut process =
        home.command(&["serve"]).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let mut said = BufReader::new(process.stderr.take().unwrap()).lines().map(Result::unwrap);
    let address =
        said.find_map(|line| line.split_once("listening on http://")?.1.parse().ok()).unwrap();
    let mut records = BufReader::new(process.stdout.take().unwrap()).lines();
    let gate = Gate { home, address, process, greeting: String::new() };
    gate.get(&site.url("/a"));
    assert_eq!(
        serde_json::from_str::<Value>(&records.next().unwrap().unwrap()).unwrap(),
        gate.home.records(1)[0]
    );
}
