//! `manifest` and `recheck`.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crawlgate::tls::sha256_hex;
use serde_json::{Value, json};

use crate::support::*;

const TRAINS: &str =
    "identity.purposes = ['ai-train']\nrobots.hold = '0s'\npacing.backoff = '0s'\n";
const ROBOTS: &str = "User-agent: *\nDisallow: /cart/\n";
const PAGE: &str = "<meta name=robots content=index><p>A page";

fn html(fields: &str, body: &str) -> Vec<u8> {
    respond(
        &format!("200 OK\r\nContent-Type: text/html\r\nCache-Control: max-age=9999{fields}"),
        body,
    )
}

/// Once the flag is set, each path's name says how the site has opted it out.
fn changing_site() -> (Site, Arc<AtomicBool>) {
    let has_changed = Arc::new(AtomicBool::new(false));
    let flag = has_changed.clone();
    let site = Site::answering("http", move |seen| match (seen.path(), flag.load(Relaxed)) {
        ("/robots.txt", false) => ok(ROBOTS),
        ("/robots.txt", true) => {
            ok(format!("{ROBOTS}Disallow: /rule\n\nUser-agent: Amazonbot\nDisallow: /bots"))
        }
        ("/.well-known/tdmrep.json", true) => ok(r#"[{"location": "/tdm", "tdm-reservation": 1}]"#),
        ("/.well-known/tdmrep.json" | "/404", _) | ("/gone", true) => respond("404 No", ""),
        ("/header", true) => html("\r\nX-Robots-Tag: noarchive", PAGE),
        ("/meta", true) | ("/noai", _) => html("", "<meta name=robots content=noai>"),
        ("/cut", _) => {
            "HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: 9\r\n\r\nhalf".into()
        }
        _ => html("", PAGE),
    });
    (site, has_changed)
}

fn crawl(gate: &Gate, site: &Site, paths: &[&str]) {
    for path in paths {
        _ = gate.client().as_agent("AcmeBot/1").start("GET", &site.url(path)).unwrap().read();
    }
}

#[test]
fn a_manifest_lists_what_was_taken_and_needs_nothing_else() {
    let (gate, (site, _)) = (Gate::start(TRAINS), changing_site());
    crawl(&gate, &site, &["/a", "/a", "/cart/1", "/noai", "/404", "/cut", "/robots.txt"]);
    gate.home.records(7);
    gate.home.run(&["audit", &site.url("")]);
    let rows = gate.home.run(&["manifest"]).success().json_lines();
    let pick = |row: &Value| {
        json!([
            row["url"],
            row["bytes"],
            row["sha256"],
            row["purposes"],
            row["signals"],
            row["robots_sha256"]
        ])
    };
    let meta = r#"<meta name="robots" content="index">"#;
    let expected = json!([
        site.url("/a"),
        PAGE.len(),
        sha256_hex(PAGE.as_bytes()),
        ["ai-train", "tdm"],
        [meta],
        sha256_hex(ROBOTS.as_bytes())
    ]);
    assert_eq!(rows.iter().map(pick).collect::<Vec<_>>(), [expected.clone(), expected]);
    assert_eq!(
        [&rows[0]["robots_txt"], &rows[1]["robots_txt"], &rows[1]["cache"]],
        [&json!(ROBOTS), &Value::Null, &json!("hit")]
    );

    let summary = gate.home.run(&["manifest", "--format", "summary"]).success().out;
    for line in [
        "AcmeBot, known to sites as AcmeBot, for ai-train, tdm: 1 page",
        "Disallow in robots.txt: 1 URL",
        "a robots meta tag: 1 URL",
        "site.test: 1 page",
        "does not say that any law",
    ] {
        assert!(summary.contains(line), "{line}\n{summary}");
    }
    let checked = gate.home.run(&["check", &site.url("/noai")]).success().out;
    assert!(checked.contains("meta tags were not seen"), "{checked}");
}

#[test]
fn a_teammate_gets_the_same_manifest() {
    let gate = Gate::start(
        &[TRAINS, "crawler = [{ name = 'a', password = 'x' }, { name = 'b', password = 'x' }]"]
            .concat(),
    );
    let site = Site::with_robots("http", ROBOTS);
    ["a:x", "b:x"].iter().for_each(|it| drop(gate.client().as_crawler(it).get(&site.url("/"))));
    gate.home.records(2);
    let remote =
        Home::new("").run(&["manifest", "--gate", &gate.join_url(&["--crawler", "a"])]).success();
    assert_eq!(
        (remote.json_lines().len(), remote.out),
        (1, gate.home.run(&["manifest", "--crawler", "a"]).out)
    );
}

#[test]
fn recheck_goes_by_todays_files_and_with_fetch_by_the_pages_too() {
    let (gate, (site, has_changed)) = (Gate::start(TRAINS), changing_site());
    crawl(
        &gate,
        &site,
        &["/kept", "/rule;-1", "/rule;-1", "/bots", "/tdm", "/header", "/meta", "/gone"],
    );
    gate.home.records(8);
    for format in ["jsonl", "csv"] {
        gate.home.write(format, gate.home.run(&["manifest", "--format", format]).success().out);
    }
    assert_eq!(gate.home.run(&["recheck", "jsonl"]).success().out, "");
    has_changed.store(true, Relaxed);
    let recheck = |home: &Home, flags: &[&str]| {
        site.forget();
        let ran = home.run(&[&["recheck", "--json"], flags].concat());
        assert_eq!(
            (ran.code, ran.err.contains("were not seen")),
            (Some(1), flags.len() == 1),
            "{ran:?}"
        );
        ran.json_lines()
            .iter()
            .map(|it| it["url"].as_str().unwrap().replace(&site.url(""), ""))
            .collect::<Vec<_>>()
    };
    // The second has none of the first's settings or state.
    for (home, file) in
        [(&gate.home, "jsonl"), (&Home::new(""), gate.home.path("csv").to_str().unwrap())]
    {
        assert_eq!(recheck(home, &[file]), ["/rule;-1", "/bots", "/tdm"]);
        assert_eq!(site.paths(), ["/robots.txt", "/.well-known/tdmrep.json"]);
    }
    assert_eq!(recheck(&gate.home, &["--fetch", "jsonl"])[3..], ["/header", "/meta"]);
    assert_eq!(site.paths()[2..], ["/kept", "/header", "/meta", "/gone"]);
    assert_eq!(gate.home.run(&["manifest"]).json_lines().len(), 8, "a recheck takes no page");
}

#[test]
fn a_site_that_cannot_be_reached_is_unknown_although_the_gate_has_a_fresh_copy() {
    for failure in ["503 Down", "403 No", "200 OK"] {
        let is_down = AtomicBool::new(false);
        let site = Site::answering("http", move |seen| match seen.path() {
            "/robots.txt" if is_down.swap(true, Relaxed) => respond(failure, "<html>Wait"),
            _ => ok(ROBOTS),
        });
        let gate = Gate::start("pacing.backoff = '0s'");
        crawl(&gate, &site, &["/a"]);
        gate.home.records(1);
        gate.home.write("manifest", gate.home.run(&["manifest"]).out);
        for home in [&gate.home, &Home::new("")] {
            let ran = home.run(&["recheck", gate.home.path("manifest").to_str().unwrap()]);
            assert!(
                ran.code == Some(2) && ran.out.is_empty() && ran.err.contains(&failure[..3]),
                "{ran:?}"
            );
        }
        assert_eq!(gate.get(&site.url("/b")).status(), 200, "crawls go on by the old copy");
    }
}

#[test]
fn a_file_that_is_no_manifest_is_an_error() {
    let home = Home::new("");
    for (text, cause) in [
        ("Summary of the pages", "`url` column"),
        ("url,agent\n", "no rows"),
        ("\n{\"url\": \"x\"}\n{\"url\": \"ht", "line 3 is not"),
    ] {
        home.write("file", text);
        let ran = home.run(&["recheck", "file"]);
        assert!(ran.code == Some(2) && ran.err.contains(cause), "{ran:?}");
    }
}

#[test]
fn old_records_with_purposes_outlast_the_first_start_that_finds_them_and_it_says_so() {
    let home = Home::new("");
    std::fs::create_dir_all(home.path("state/journal")).unwrap();
    for (day, more) in [(1, ""), (2, r#","purposes":["tdm"]"#)] {
        let record = format!(
            r#"{{"time":"2020-01-0{day}T00:00:00.000000Z","id":"1","url":"http://a.test/{day}","decision":"allow"{more}}}"#
        );
        home.write(
            &format!("state/journal/allowed-2020010{day}T000000.000000Z.jsonl"),
            record + "\n",
        );
    }
    let gate = home.serve();
    assert!(
        gate.wait_for_log("which was past journal.max_age").contains("run `crawlgate manifest`")
    );
    assert_eq!(home.records(1)[0]["url"], "http://a.test/2");
    assert!(home.run(&["status"]).err.contains("will soon delete"));
    gate.stop();

    let notice = home
        .path("state/journal-index")
        .read_dir()
        .unwrap()
        .flatten()
        .find(|it| it.path().extension().unwrap() == "notice");
    let week_ago = std::time::SystemTime::now() - std::time::Duration::from_hours(7 * 24);
    std::fs::File::open(notice.unwrap().path()).unwrap().set_modified(week_ago).unwrap();
    home.serve().wait_for_log("which was past journal.max_age");
    home.records(0);
}

#[test]
fn recheck_keeps_no_page_that_it_has_not_seen() {
    let site = Site::answering("http", |seen| match seen.path() {
        "/robots.txt" => ok("User-agent: *\nDisallow: /*token=abc"),
        "/moved" => respond("302 Found\r\nLocation: /login", ""),
        "/garbled" => html("\r\nContent-Encoding: br", "not brotli"),
        "/challenge" => respond("202 Accepted\r\nx-amzn-waf-action: challenge", ""),
        _ => html("", PAGE),
    });
    let home = Home::new("pacing.backoff = '0s'");
    for (path, flag) in [
        ("/?token=***", "--json"),
        ("/moved", "--fetch"),
        ("/garbled", "--fetch"),
        ("/challenge", "--fetch"),
    ] {
        home.write(
            "file",
            [b"url;purposes;note\r\n", site.url(path).as_bytes(), b";search;gepr\xfcft\r\n"]
                .concat(),
        );
        let ran = home.run(&["recheck", "--unknown", flag, "file"]);
        assert!(ran.code == Some(2) && ran.out.contains("unknown"), "{path}: {ran:?}");
    }
}

#[test]
fn a_stored_page_keeps_its_digest_and_has_each_agents_own_meta_tags() {
    let page = format!("<p>{}<meta name=picky content=noai>", "filler ".repeat(9000));
    let packed = gzip(&page);
    let head = "200 OK\r\nContent-Type: text/html\r\nContent-Encoding: gzip\r\nCache-Control: max-age=9999";
    let answer = respond(head, &packed);
    let site = Site::with_pages("http", move |_| answer.clone());
    let crawler = |name| {
        format!("{{ name = '{name}', agent = '{name}', password = 'x', user_agent = 'Bot/1' }}")
    };
    let gate =
        Gate::start(&format!("{TRAINS}crawler = [{}, {}]", crawler("easy"), crawler("picky")));
    let ask = |name: &str, method| {
        let client = gate.client().as_crawler(&format!("{name}:x"));
        let mut wire = client.start(method, &site.url("/a")).unwrap();
        if method == "HEAD" { wire.read_head() } else { wire.read() }.unwrap().status()
    };
    let turns = [("easy", "GET"), ("easy", "HEAD"), ("picky", "GET"), ("easy", "GET")];
    assert_eq!(turns.map(|(name, method)| ask(name, method)), [200, 200, 403, 200]);
    assert_eq!(site.paths(), ["/robots.txt", "/.well-known/tdmrep.json", "/a"]);
    let digests: Vec<_> = gate.home.records(4).iter().map(|it| it["sha256"].clone()).collect();
    let whole = json!(sha256_hex(&packed));
    assert_eq!(digests, [whole.clone(), Value::Null, Value::Null, whole]);
}
