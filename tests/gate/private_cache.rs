//! `cache = "private"`.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use serde_json::Value;

use crate::support::*;

const CRAWLERS: &str = "crawler = [{ name = 'a', cache = 'private' }, { name = 'b', cache = 'private' }, { name = 'shared' }]";
const DATE: &str = "Last-Modified: Sat, 02 Jan 2027 00:00:00 GMT";

/// Every answer sets a new cookie. A page is that of the user in the request's cookie.
fn site() -> Site {
    let count = AtomicU32::new(0);
    Site::with_pages("https", move |seen| {
        let user = seen
            .request
            .header("cookie")
            .and_then(|it| it.strip_prefix("user="))
            .unwrap_or("nobody");
        let etag = match seen.path() {
            "/dated" => String::new(),
            "/template" => "\r\nETag: W/\"1\"\r\nVary: Cookie".into(),
            _ => format!("\r\nETag: \"{user}\""),
        };
        let cookie = if seen.path() == "/quiet" {
            String::new()
        } else {
            format!(
                "\r\nX-CSRF-Token: visit=secret\r\nSet-Cookie: visit=secret{}",
                count.fetch_add(1, Relaxed)
            )
        };
        let fields = format!("\r\nCache-Control: max-age=600\r\n{DATE}{etag}{cookie}");
        // Like some real sites, it goes by the date if it is given one.
        match seen.request.header("if-modified-since").is_some()
            || seen.request.header("if-none-match").is_some_and(|it| etag.contains(it))
        {
            true => format!("HTTP/1.1 304 Not Modified{fields}\r\n\r\n").into(),
            false => respond(&format!("200 OK{fields}"), user),
        }
    })
}

fn get(gate: &Gate, crawler: &str, cookie: &str, url: &str) -> Message {
    let client = gate.client().as_crawler(&format!("{crawler}:x"));
    if cookie.is_empty() { client } else { client.with(&format!("Cookie: {cookie}")) }.get(url)
}

fn revalidations(site: &Site) -> Vec<bool> {
    site.pages().iter().map(|it| it.request.head.iter().any(|it| it.starts_with("If-"))).collect()
}

#[test]
fn the_second_night_revalidates_with_its_own_cookies_and_gets_the_304s() {
    let (gate, site) = (Gate::start(CRAWLERS), site());
    let home = gate.home.clone();
    assert_eq!(
        get(&gate, "a", "visit=monday", &site.url("/")).header("set-cookie"),
        Some("visit=secret0")
    );
    home.records(1);
    gate.stop();
    let gate = home.serve();
    let page = get(&gate, "a", "visit=tuesday", &site.url("/"));
    assert_eq!((page.status(), page.text()), (200, "nobody".into()));
    assert_eq!(
        page.head.iter().filter(|it| it.contains("Cookie")).collect::<Vec<_>>(),
        ["Set-Cookie: visit=secret1"]
    );
    assert_eq!(site.pages()[1].request.header("cookie"), Some("visit=tuesday"));
    ["a", "b", "shared"].iter().for_each(|crawler| drop(get(&gate, crawler, "", &site.url("/"))));
    assert_eq!(revalidations(&site), [false, true, true, false, false]);
    gate.stop();
    assert_eq!(
        Ran::of(&mut home.shell("grep -r visit=secret state")).code,
        Some(1),
        "no cookie is stored"
    );
}

#[test]
fn one_users_page_never_goes_to_another() {
    let (gate, site) = (Gate::start(CRAWLERS), site());
    for path in ["/", "/dated", "/quiet", "/template"] {
        for user in ["nobody", "ann", "bob", "bob", "nobody"] {
            let cookie = if user == "nobody" { String::new() } else { format!("user={user}") };
            assert_eq!(get(&gate, "a", &cookie, &site.url(path)).text(), user, "{path}");
        }
    }
}

#[test]
fn the_report_says_what_a_private_cache_would_have_spared() {
    let (gate, site) = (Gate::start(CRAWLERS), site());
    for (crawler, cookie) in [
        ("shared", ""),
        ("shared", ""),
        ("shared", "visit=1"),
        ("shared", "user=ann"),
        ("a", ""),
        ("a", ""),
    ] {
        get(&gate, crawler, cookie, &site.url("/"));
    }
    gate.home.records(6);
    let report: Value = serde_json::from_str(&gate.home.run(&["report", "--json"]).out).unwrap();
    let [row] = &report["refetched"].as_array().unwrap()[..] else { panic!("{report}") };
    assert_eq!(
        (&row["crawler"], &row["count"], &row["bytes"]),
        (&"shared".into(), &2.into(), &12.into())
    );
}
