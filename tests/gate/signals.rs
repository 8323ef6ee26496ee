//! Each signal end to end, on both sides of its verdict. The grammars are tested beside their parsers.

use std::time::{Duration, Instant};

use serde_json::json;

use crate::running::Run;
use crate::support::*;

const TDM_REP: &str = "/.well-known/tdmrep.json";
const TEAM: &str = "crawler = [
    { name = 'search', purposes = ['search'] }, { name = 'ai-input', purposes = ['ai-input'] },
    { name = 'ai-train', purposes = ['ai-train'] }, { name = 'tdm', purposes = ['tdm'] }, { name = 'none' },
]";

fn site_with(robots: &str, tdm_rep: &str, page: Vec<u8>) -> Site {
    let (robots, tdm_rep) = (format!("User-agent: *\n{robots}"), tdm_rep.to_owned());
    Site::answering("https", move |seen| match seen.path() {
        "/robots.txt" => ok(&robots),
        TDM_REP => ok(&tdm_rep),
        _ => page.clone(),
    })
}

/// Returns the crawlers that were refused, having checked that each refusal quotes the signal.
fn refused(gate: &Gate, site: &Site, quoted: &str) -> String {
    let is_refused = |crawler: &&str| {
        let answer = gate.client().as_crawler(&format!("{crawler}:x")).get(&site.url("/page"));
        let is_refused = answer.status() != 200;
        assert!(
            !is_refused
                || answer.outcome() == "403 usage_reserved" && answer.text().contains(quoted),
            "{}",
            answer.text()
        );
        is_refused
    };
    ["none", "search", "ai-input", "ai-train", "tdm"]
        .into_iter()
        .filter(is_refused)
        .collect::<Vec<_>>()
        .join(" ")
}

#[test]
fn a_signal_in_a_file_refuses_its_purposes_before_the_page_is_fetched() {
    let gate = Gate::start(TEAM);
    for (robots, tdm_rep, quoted, expected) in [
        (
            "Content-Signal: search=yes, ai-input=no",
            "",
            "robots.txt, line 2: Content-Signal",
            "ai-input",
        ),
        ("Content-Usage: search=n", "", "Content-Usage: search=n", "search"),
        (
            "Allow: /\nUser-agent: __usage_ai-training\nDisallow: /page",
            "",
            "__usage_ai-training",
            "ai-train",
        ),
        (
            "Allow: /\nUser-agent: CCBot\nUser-agent: ChatGPT-User\nDisallow: /",
            "",
            "line 5",
            "ai-input ai-train",
        ),
        (
            "",
            r#"[{"location": "/p*", "tdm-reservation": 1}]"#,
            "tdmrep.json",
            "ai-input ai-train tdm",
        ),
        ("", r#"[{"location": "/p*", "tdm-reservation": 0}]"#, "", ""),
        ("License: https://site.test/rsl.xml", "<html>", "", ""),
    ] {
        let site = site_with(robots, tdm_rep, ok("page"));
        assert_eq!(refused(&gate, &site, quoted), expected, "{robots}{tdm_rep}");
        let count = |path| site.paths().iter().filter(|it| *it == path).count();
        assert_eq!((count("/page"), count(TDM_REP)), (5 - expected.split_whitespace().count(), 1));
    }
}

#[test]
fn a_signal_in_a_response_withholds_its_body_also_from_the_cache() {
    let gate = Gate::start(TEAM);
    let long_head =
        format!("<script>{}</script><meta name=robots content=noindex>", "x".repeat(100_000));
    for (field, body, quoted, expected) in [
        ("X-Robots-Tag: noai", Vec::new(), "header: X-Robots-Tag: noai", "ai-train"),
        ("X-Robots-Tag: otherbot: noai", Vec::new(), "", ""),
        ("Content-Usage: ai-use=n", Vec::new(), "ai-use=n", "ai-input"),
        ("TDM-Reservation: 1", Vec::new(), "tdm-reservation: 1", "ai-input ai-train tdm"),
        (
            "Content-Type: text/html",
            b"<meta name=tdm-reservation content=1>".into(),
            "meta tag",
            "ai-input ai-train tdm",
        ),
        ("Content-Type: text/html\r\nContent-Encoding: gzip", gzip(long_head), "noindex", "search"),
        ("Content-Type: text/plain", b"<meta name=robots content=none>".into(), "", ""),
    ] {
        let site = site_with(
            "",
            "",
            respond(&format!("200 OK\r\nCache-Control: max-age=600\r\n{field}"), body),
        );
        assert_eq!(refused(&gate, &site, quoted), expected, "{field}");
        assert_eq!(site.paths().iter().filter(|it| *it == "/page").count(), 1);
    }
}

#[test]
fn a_page_that_was_looked_into_arrives_byte_for_byte() {
    let gate = Gate::start("identity.purposes = ['search']");
    let noise: String =
        (0..30_000u32).map(|it| crawlgate::tls::sha256_hex(&it.to_le_bytes())).collect();
    for body in [gzip(&noise), gzip("<p>short")] {
        let site = site_with(
            "",
            "",
            respond("200 OK\r\nContent-Type: text/html\r\nContent-Encoding: gzip", &body),
        );
        assert!(gate.get(&site.url("/page")).body == body);
    }
}

#[test]
fn with_no_purposes_signals_are_journalled_and_cause_no_fetch() {
    let gate = Gate::start("");
    let site = site_with(
        "Content-Signal: ai-train=no\nLicense: /rsl.xml",
        "",
        respond("200 OK\r\nX-Robots-Tag: noai", ""),
    );
    assert_eq!(gate.get(&site.url("/page")).status(), 200);
    assert_eq!(
        gate.home.records(1)[0]["signals"],
        json!(["Content-Signal: ai-train=no", "License: /rsl.xml", "X-Robots-Tag: noai"])
    );
    assert_eq!(site.paths(), ["/robots.txt", "/page"]);

    gate.reconfigure("mode = 'report'\nidentity.purposes = ['ai-train']");
    assert_eq!(gate.get(&site.url("/page")).status(), 200);
    let record = &gate.home.records(2)[1];
    assert_eq!(
        json!([record["decision"], record["reason"], record["line"]]),
        json!(["would_deny", "usage_reserved", 2])
    );
}

#[test]
fn tdm_rep_takes_a_slot_obeys_robots_outlives_a_restart_and_denies_when_it_fails() {
    let home = Home::new("identity.purposes = ['tdm']\nrobots.hold = '0s'");
    let (site, gate, began) =
        (site_with("Crawl-delay: 0.3", "[]", ok("")), home.serve(), Instant::now());
    gate.get(&site.url("/page"));
    assert_paced(&[&home], began, &site.pages(), Duration::from_millis(300));
    drop(gate);
    let gate = home.serve();
    gate.get(&site.url("/page"));
    assert_eq!(site.paths(), ["/robots.txt", TDM_REP, "/page", "/page"]);

    let closed = site_with("Disallow: /.well-known/", "", ok(""));
    assert_eq!(gate.get(&closed.url("/page")).status(), 200);
    assert_eq!(closed.paths(), ["/robots.txt", "/page"]);
    let refusal = gate.get(&Site::with_pages("http", |_| respond("500 Oops", "")).url("/page"));
    assert!(
        refusal.outcome() == "403 robots_unreachable"
            && refusal.text().contains("tdmrep.json cannot be fetched")
    );
}

#[test]
fn purposes_can_be_flags_and_the_list_of_crawlers_can_be_replaced() {
    let (home, robots) = (
        Home::new("signals.training_crawlers = ['NewBot']"),
        "Allow: /\nUser-agent: NewBot\nDisallow: /a\nUser-agent: GPTBot\nDisallow: /b",
    );
    let site = site_with(robots, "", ok(""));
    let run = Run::start(&home, &["--purpose", "search,ai-train"]);
    assert_eq!(["/a", "/b"].map(|path| run.client.get(&site.url(path)).status()), [403, 200]);
    run.end();
    let checked = |flags: &[&str], path| {
        home.run(&[&["check", "--json"], flags, &[&site.url(path)]].concat()).json_lines()[0]["reason"].clone()
    };
    assert_eq!(
        [checked(&["--purpose", "ai-train"], "/a"), checked(&[], "/a")],
        [json!("usage_reserved"), json!(null)]
    );
    home.write("robots.txt", format!("User-agent: *\n{robots}"));
    assert_eq!(
        checked(&["--purpose", "ai-train", "--robots", "robots.txt"], "/b"),
        "usage_reserved"
    );
}
