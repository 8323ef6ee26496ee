//! What real sites, their firewalls and upstream proxies send in place of a robots.txt.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use crate::robots::NO_CART;
use crate::support::*;

const ANUBIS: &str = r#"<html><script id="anubis_challenge" type="application/json">{}</script>"#;

/// Each vendor, with the head and the body of its challenge.
pub const CHALLENGES: [(&str, &str, &str); 9] = [
    ("Cloudflare", "403 No\r\nCf-Mitigated: challenge", ""),
    ("AWS WAF", "202 Accepted\r\nX-Amzn-Waf-Action: challenge", ""),
    ("AWS WAF", "405 No\r\nX-Amzn-Waf-Action: captcha", ""),
    ("Vercel", "429 No\r\nX-Vercel-Mitigated: challenge", ""),
    ("DataDome", "403 No\r\nX-DD-B: 1", ""),
    ("Shopify", "430 No", ""),
    ("Anubis", "200 OK", ANUBIS),
    ("Anubis", "401 No", ANUBIS),
    ("pay per crawl", "402 Pay\r\nCrawler-Price: USD 0.01", ""),
];

/// A site whose answer for robots.txt the test can change.
pub fn changing(first: Vec<u8>) -> (Site, impl Fn(Vec<u8>)) {
    let answer = Arc::new(Mutex::new(first));
    let current = answer.clone();
    let site = Site::answering("http", move |seen| match seen.path() {
        "/robots.txt" => current.lock().unwrap().clone(),
        _ => ok("<html>Log in</html>"),
    });
    (site, move |next| *answer.lock().unwrap() = next)
}

/// Copies last so short a time that each request to the gate makes it ask again.
const ALWAYS_ASK: &str = "robots = { ttl = '200ms', hold = '0s' }\n";

fn let_expire() {
    std::thread::sleep(Duration::from_millis(200));
}

#[test]
fn a_challenge_denies_and_names_its_vendor() {
    let gate = Gate::start("robots.hold = '0s'");
    for (vendor, head, body) in CHALLENGES {
        let (site, _) = changing(respond(head, body));
        let refusal = gate.get(&site.url("/a"));
        assert_eq!(refusal.outcome(), "403 robots_unreachable", "{head}");
        assert!(refusal.text().contains(vendor) && site.pages().is_empty(), "{}", refusal.text());
    }
    let (site, _) = changing(respond("403 No\r\nServer: cloudflare\r\nSet-Cookie: datadome=1", ""));
    assert_eq!(gate.get(&site.url("/a")).status(), 200, "a vendor that is merely there");
}

/// An upstream proxy that decrypts https, and answers everything itself.
fn decrypting_proxy(answer: Vec<u8>) -> Site {
    Site::start("127.0.0.1:0", None, move |seen, wire| {
        if seen.request.word(0) != "CONNECT" {
            return !wire.send(&answer).is_closed();
        }
        wire.send("HTTP/1.1 200 OK\r\n\r\n");
        let mut tls = rustls::ServerConnection::new(TestCa::shared().server().into()).unwrap();
        let mut inside = rustls::Stream::new(&mut tls, wire.0.get_mut());
        _ = std::io::Read::read(&mut inside, &mut [0; 4096]);
        _ = std::io::Write::write_all(&mut inside, &answer);
        false
    })
}

fn with_upstream(proxy: &Site) -> Gate {
    Gate::start(&format!(
        "robots.hold = '0s'\ncrawler = [{{ name = 'far', upstream = 'out' }}]\n\
         upstream = [{{ name = 'out', urls = ['{}'] }}]",
        proxy.url("")
    ))
}

#[test]
fn an_upstreams_own_refusal_is_not_the_sites_word() {
    for head in [
        "401 No\r\nZyte-Error-Type: /auth/key-not-found",
        "403 No\r\nX-Crawlera-Error: user_suspended",
        "402 No\r\nX-Brd-Err-Code: policy_20000",
        "403 No\r\nProxy-Status: brd; error=http_request_denied\r\nRetry-After: 1",
    ] {
        let proxy = decrypting_proxy(respond(head, ""));
        let client = with_upstream(&proxy);
        for url in ["http://site.test:81/a", "https://site.test:81/a"] {
            let refusal = client.client().as_crawler("far:x").get(url);
            assert_eq!(refusal.outcome(), "403 robots_unreachable", "{head} {url}");
            assert!(refusal.text().contains("the upstream proxy"), "{}", refusal.text());
        }
    }
}

#[test]
fn an_unmarked_refusal_through_an_upstream_counts_for_that_way_out_and_for_minutes() {
    for status in ["400 No", "401 No", "402 No", "403 No"] {
        let proxy = decrypting_proxy(respond(status, ""));
        let (gate, site) = (with_upstream(&proxy), Site::with_robots("https", NO_CART));
        gate.client().as_crawler("far:x").get(&site.url("/a"));
        let database = rusqlite::Connection::open(gate.home.path("state/state.db")).unwrap();
        let life = "SELECT details ->> '$.max_age.secs' FROM robots_copies";
        assert_eq!(database.query_row(life, (), |row| row.get(0)), Ok(300));
        assert_eq!(gate.get(&site.url("/cart/1")).outcome(), "403 robots_disallow");
    }
}

#[test]
fn rules_and_their_delay_outlast_an_answer_that_is_no_file() {
    let home = Home::new(&format!("{ALWAYS_ASK}pacing.max_wait = '0s'"));
    for (answer, words) in [
        (respond("404 Not Found", ""), "404"),
        (respond("403 Forbidden", ""), "403"),
        (ok(""), "200 with an empty body"),
        (ok("<!doctype html><title>Shop</title>"), "200 with some other page"),
        (respond("202 Accepted", ""), "202 with an empty body"),
        (respond("302 Found\r\nLocation: /login", ""), "200 with some other page after a redirect"),
    ] {
        let (gate, rules) = (home.serve(), format!("{NO_CART}Crawl-delay: 5"));
        let (site, answer_with) = changing(ok(&rules));
        assert_eq!(gate.get(&site.url("/cart/1")).outcome(), "403 robots_disallow");
        answer_with(answer);
        let_expire();
        assert_eq!(gate.get(&site.url("/cart/1")).outcome(), "403 robots_disallow", "{words}");
        gate.wait_for_log(&format!("the site now answers {words}"));

        drop(gate);
        let gate = home.serve();
        let checked = home.run(&["check", "--agent", "AcmeBot", &site.url("/a")]).success().out;
        assert!(checked.contains("asks for 5 s") && checked.contains(words), "{checked}");
        assert_eq!(gate.get(&site.url("/robots.txt")).text(), rules);

        answer_with(ok("User-agent: *\nDisallow: /b"));
        let_expire();
        home.run(&["check", &site.url("/cart/1")]).success();
    }
}

#[test]
fn resume_accepts_a_removal_at_once_and_nothing_else() {
    let gate = Gate::start("");
    let (site, answer_with) = changing(ok(NO_CART));
    assert_eq!(gate.get(&site.url("/cart/1")).status(), 403);
    for (answer, status) in [("403 Forbidden", 403), ("202 Accepted", 403), ("404 Not Found", 200)]
    {
        answer_with(respond(answer, ""));
        gate.home.run(&["resume", "site.test"]).success();
        assert_eq!(gate.get(&site.url("/cart/1")).status(), status, "{answer}");
    }
}

#[test]
fn a_403_for_one_agent_does_not_keep_the_new_file_from_another() {
    let gate = Gate::start("");
    let (site, answer_with) = changing(ok(NO_CART));
    let get = |agent, path| gate.client().as_agent(agent).get(&site.url(path)).status();
    assert_eq!(get("Blocked", "/cart/1"), 403);
    answer_with(respond("403 Forbidden", ""));
    gate.home.run(&["resume", "site.test"]).success();
    assert_eq!(get("Blocked", "/cart/1"), 403);
    answer_with(ok("User-agent: *\nDisallow: /new"));
    assert_eq!([get("Welcome", "/new"), get("Blocked", "/new")], [403, 403]);
}

#[test]
fn retry_after_on_robots_txt_pauses_the_host() {
    for status in ["429 Slow", "503 Busy"] {
        let gate = Gate::start("robots.hold = '0s'\npacing.max_wait = '0s'");
        let other_port = Site::with_robots("http", "");
        assert_eq!(gate.get(&other_port.url("/a")).status(), 200);
        let (site, _) = changing(respond(&format!("{status}\r\nRetry-After: 600"), ""));
        assert_eq!(gate.get(&site.url("/a")).outcome(), "403 robots_unreachable");
        assert_eq!(gate.get(&other_port.url("/b")).outcome(), "429 wait_exceeded");
    }
    let (gate, began) = (Gate::start("robots = { retry = '10ms', hold = '1m' }"), Instant::now());
    let site = Site::answering("http", move |_| match began.elapsed().as_secs() {
        0 => respond("429 Slow\r\nRetry-After: 1", ""),
        _ => ok(""),
    });
    assert_eq!(gate.get(&site.url("/a")).status(), 200, "a short pause is waited out");
}

#[test]
fn the_file_is_read_behind_a_cookie_which_goes_no_further() {
    let gate = Gate::start(ALWAYS_ASK);
    let elsewhere = Site::with_robots("http", NO_CART);
    let onwards =
        format!("302 Found\r\nLocation: {}", elsewhere.url_at("other.test", "/robots.txt"));
    let site = Site::answering("http", move |seen| match seen.request.header("cookie") {
        Some("seen=café") => respond(&onwards, ""),
        _ => respond("302 Found\r\nSet-Cookie: seen=café; Path=/\r\nLocation: /robots.txt", ""),
    });
    for _ in 0..2 {
        let_expire();
        assert_eq!(gate.get(&site.url("/cart/1")).outcome(), "403 robots_disallow");
    }
    let has_cookie = |seen: &Seen| seen.request.header("cookie").is_some();
    assert_eq!(site.log().iter().map(has_cookie).collect::<Vec<_>>(), [false, true, false, true]);
    assert!(!elsewhere.log().iter().any(has_cookie));
}

#[test]
fn the_file_is_read_at_a_latin_1_location() {
    let site = Site::answering("http", |seen| match seen.path() {
        "/robots.txt" => {
            b"HTTP/1.1 301 Moved\r\nLocation: /r\xe8gles\r\nContent-Length: 0\r\n\r\n".into()
        }
        "/r%E8gles" => ok(NO_CART),
        _ => respond("404 Not Found", ""),
    });
    assert_eq!(Gate::start("").get(&site.url("/cart/1")).outcome(), "403 robots_disallow");
}

#[test]
fn the_file_is_read_whatever_follows_its_compressed_data() {
    let gate = Gate::start("robots.hold = '0s'");
    let two_members = [gzip("User-agent: *\n"), gzip("Disallow: /cart/\n")].concat();
    let mut zlib = flate2::write::ZlibEncoder::new(Vec::new(), Default::default());
    std::io::Write::write_all(&mut zlib, NO_CART.as_bytes()).unwrap();
    // One block that is stored as it is, and an empty last one.
    let header = ((NO_CART.len() as u32 - 1) << 4 | 1 << 20).to_le_bytes();
    let brotli = [&header[..3], NO_CART.as_bytes(), &[3]].concat();
    for (coding, data) in [
        ("gzip", gzip(NO_CART)),
        ("identity", two_members),
        ("deflate", zlib.finish().unwrap()),
        ("br", brotli),
    ] {
        for tail in ["\n", "<!-- cached in 0.02 s -->", "\0\0\0\0"] {
            let head = format!("200 OK\r\nContent-Encoding: {coding}");
            let (site, _) = changing(respond(&head, [&data, tail.as_bytes()].concat()));
            assert_eq!(
                gate.get(&site.url("/cart/1")).outcome(),
                "403 robots_disallow",
                "{coding} {tail}"
            );
        }
    }
}

#[test]
fn a_librarys_token_does_not_hide_a_bots_name() {
    let (gate, site) =
        (Gate::start(""), Site::with_robots("http", "User-agent: AcmeBot\nDisallow: /"));
    for agent in [
        "python-requests/2.32 AcmeBot/1.0",
        "Scrapy/2.11 (compatible; AcmeBot/1.0)",
        "some-new-library/0.1 ACMEBOT",
        "Mozilla/5.0 (X11) Chrome/156 SomeNewBrowser/3 AcmeBot/1.0",
        "python-requests/2.32 (acmebot-news; ACMEBOT; +https://acme.example)",
    ] {
        assert_eq!(gate.client().as_agent(agent).get(&site.url("/a")).status(), 403, "{agent}");
    }
}

#[test]
fn a_name_that_is_only_mentioned_gains_nothing() {
    let site =
        Site::with_robots("http", "User-agent: *\nDisallow: /\nUser-agent: Googlebot\nAllow: /");
    let client = Gate::start("");
    let answer =
        client.client().as_agent("Acme/1.0 (compatible; Googlebot/2.1)").get(&site.url("/a"));
    assert_eq!(answer.status(), 403);
}

#[test]
fn what_a_partner_is_allowed_is_not_allowed_to_all() {
    let gate = Gate::start("identity.purposes = ['ai-train']");
    for robots in [
        "User-agent: *\nContent-Usage: train-ai=n\nUser-agent: PartnerBot\nContent-Usage: / train-ai=y",
        "User-agent: *\nContent-Signal: ai-train=no\nUser-agent: PartnerBot\nContent-Signal: / ai-train=yes",
    ] {
        let site = Site::with_robots("http", robots);
        let outcome = |agent| gate.client().as_agent(agent).get(&site.url("/a")).outcome();
        assert_eq!(
            ["AcmeBot", "PartnerBot"].map(outcome),
            ["403 usage_reserved", "200"],
            "{robots}"
        );
    }
    let site = Site::with_robots(
        "http",
        "User-agent: *\nContent-Usage: search=n\nUser-agent: B\nDisallow: /",
    );
    assert_eq!(gate.get(&site.url("/a")).status(), 200);
}
