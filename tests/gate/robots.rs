use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use serde_json::Value;

use crate::support::*;

pub const NO_CART: &str = "User-agent: *\nDisallow: /cart/\n";

#[test]
fn a_disallowed_page_never_reaches_the_site_and_the_refusal_says_why() {
    let gate = Gate::start("");
    for scheme in ["http", "https"] {
        let site = Site::with_robots(scheme, NO_CART);
        let client = gate.client().as_agent("Mozilla/5.0 (compatible; AcmeBot/1.2)");
        assert_eq!(client.get(&site.url("/a")).text(), "page /a");
        for path in ["/cart/17", "/a/../cart/", "/%63art/", "//cart/", "/a/%2E%2e/cart/"] {
            assert_eq!(client.get(&site.url(path)).outcome(), "403 robots_disallow", "{path}");
        }
        assert_eq!(site.paths(), ["/robots.txt", "/a"]);

        let url = site.url("/cart/17");
        let refusal = client.get(&url);
        assert_eq!(refusal.head[0], "HTTP/1.1 403 Disallowed by robots.txt");
        assert_eq!(refusal.header("cache-control"), Some("no-store"));
        assert!(
            refusal
                .header("proxy-status")
                .unwrap()
                .starts_with("crawlgate; error=http_request_denied")
        );
        for part in [
            format!("crawlgate did not send GET {url}\n"),
            format!(
                "{}, line 2, in the group for *:\n      Disallow: /cart/\n",
                site.url("/robots.txt")
            ),
            format!("crawlgate check --agent AcmeBot '{url}'"),
        ] {
            assert!(refusal.text().contains(&part), "{}", refusal.text());
        }

        let refusal = client.with("Accept: text/html, application/json;q=0.9").get(&url);
        assert_eq!(refusal.header("content-type"), Some("application/problem+json"));
        let problem: Value = serde_json::from_slice(&refusal.body).unwrap();
        assert_eq!(
            (&problem["status"], &problem["line"], &problem["url"]),
            (&403.into(), &2.into(), &url.into())
        );
    }
}

#[test]
fn a_subdomain_a_port_and_a_scheme_each_have_their_own_file() {
    let gate = Gate::start("");
    let strict = Site::answering("http", |seen| {
        let is_www = seen.request.header("host").unwrap().starts_with("www.");
        ok(if is_www { "" } else { NO_CART })
    });
    assert_eq!(gate.get(&strict.url("/cart/1")).status(), 403);
    assert_eq!(gate.get(&strict.url_at("www.site.test", "/cart/1")).status(), 200);
    assert_eq!(gate.get(&Site::with_robots("http", "").url("/cart/1")).status(), 200);
    // The same port as https has no file, since it speaks no TLS.
    let as_https = strict.url("/a").replace("http:", "https:");
    let impatient = Gate::start("robots = { hold = '0s', timeout = '1s' }");
    assert_eq!(impatient.get(&strict.url("/a")).status(), 200);
    assert_eq!(impatient.get(&as_https).outcome(), "403 robots_unreachable");
}

#[test]
fn many_waiters_cause_one_fetch_which_carries_only_the_user_agent() {
    let gate = Gate::start("");
    let site = Site::answering("https", |seen| {
        if seen.path() == "/robots.txt" {
            std::thread::sleep(std::time::Duration::from_millis(300));
        }
        ok(NO_CART)
    });
    let client =
        gate.client().as_agent("AcmeBot/1").with("Cookie: a=b").with("Authorization: Bearer c");
    let answers = client.get_all((0..30).map(|page| site.url(&format!("/{page}"))));
    assert!(answers.iter().all(|answer| answer.status() == 200));
    assert_eq!(client.get(&site.url("/robots.txt")).text(), NO_CART);
    assert_eq!(site.robots_fetches(), 1);
    let fetch = &site.log()[0].request;
    assert_eq!(
        ["user-agent", "cookie", "authorization"].map(|name| fetch.header(name)),
        [Some("AcmeBot/1"), None, None]
    );
}

#[test]
fn what_each_answer_means() {
    let gzip = gzip(NO_CART);
    let gate = Gate::start("robots.hold = '0s'");
    for (answer, outcome) in [
        (respond("200 OK\r\nContent-Type: image/png", NO_CART), "403 robots_disallow"),
        (ok(&gzip), "403 robots_disallow"),
        (respond("200 OK\r\nContent-Encoding: gzip", &gzip), "403 robots_disallow"),
        (
            respond(
                "200 OK\r\nContent-Encoding: zstd",
                zstd::encode_all(NO_CART.as_bytes(), 1).unwrap(),
            ),
            "403 robots_disallow",
        ),
        (respond("200 OK\r\nContent-Encoding: gzip", &gzip[..20]), "403 robots_unreachable"),
        (
            b"HTTP/1.0 200 OK\r\nContent-Length: 99\r\n\r\nUser-agent: *".into(),
            "403 robots_unreachable",
        ),
        (respond("302 Found\r\nLocation: /rules", ""), "403 robots_disallow"),
        (respond("302 Found\r\nLocation: /robots.txt", ""), "200"),
        (respond("404 Not Found", NO_CART), "200"),
        (respond("403 Forbidden", NO_CART), "200"),
        (respond("408 Request Timeout", ""), "403 robots_unreachable"),
        (respond("429 Too Many Requests", ""), "403 robots_unreachable"),
        (respond("500 Oops", ""), "403 robots_unreachable"),
        (Vec::new(), "403 robots_unreachable"),
    ] {
        let shown = String::from_utf8_lossy(&answer).into_owned();
        let site = Site::answering("http", move |seen| {
            if seen.path() == "/robots.txt" { answer.clone() } else { ok(NO_CART) }
        });
        assert_eq!(gate.get(&site.url("/cart/1")).outcome(), outcome, "{shown}");
    }
}

#[test]
fn a_403_counts_only_for_the_agent_that_received_it() {
    let gate = Gate::start("");
    let site =
        Site::answering("http", |seen| match (seen.path(), seen.request.header("user-agent")) {
            ("/robots.txt", Some("Blocked")) => respond("403 Forbidden", ""),
            _ => ok(NO_CART),
        });
    assert_eq!(gate.client().as_agent("Blocked").get(&site.url("/cart/1")).status(), 200);
    assert_eq!(gate.client().as_agent("Welcome").get(&site.url("/cart/1")).status(), 403);
}

#[test]
fn a_blip_is_waited_out() {
    let gate = Gate::start("robots = { retry = '20ms', hold = '1m' }");
    let fetches = AtomicUsize::new(0);
    let site = Site::answering("http", move |_| {
        if fetches.fetch_add(1, Relaxed) < 2 { respond("503 Busy", "") } else { ok("") }
    });
    assert_eq!(gate.get(&site.url("/a")).status(), 200);
    assert_eq!(site.robots_fetches(), 3);
}

fn site_that_can_fail() -> (Site, Arc<AtomicBool>) {
    let is_down = Arc::new(AtomicBool::new(false));
    let switch = is_down.clone();
    let site = Site::answering("http", move |seen| match seen.path() {
        "/robots.txt" if is_down.load(Relaxed) => respond("500 Oops", ""),
        "/robots.txt" if seen.request.header("if-none-match") == Some("\"v1\"") => {
            b"HTTP/1.1 304 Same\r\n\r\n".into()
        }
        _ => respond("200 OK\r\nETag: \"v1\"", NO_CART),
    });
    (site, switch)
}

#[test]
fn after_expiry_a_5xx_denies_everything_until_a_fetch_succeeds() {
    let gate = Gate::start("robots = { ttl = '300ms', hold = '0s', retry = '20ms' }");
    let (site, is_down) = site_that_can_fail();
    assert_eq!(gate.get(&site.url("/a")).status(), 200);
    is_down.store(true, Relaxed);
    let refusal = eventually("expiry", || {
        Some(gate.get(&site.url("/a"))).filter(|answer| answer.status() != 200)
    });
    assert_eq!(refusal.outcome(), "403 robots_unreachable");
    assert!(refusal.header("retry-after").is_some() && refusal.text().contains("answered 500"));
    assert_eq!(gate.get(&site.url("/robots.txt")).outcome(), "500");

    is_down.store(false, Relaxed);
    eventually("recovery", || (gate.get(&site.url("/a")).status() == 200).then_some(()));
    assert_eq!(
        gate.get(&site.url("/cart/1")).outcome(),
        "403 robots_disallow",
        "a 304 keeps the rules"
    );
}

#[test]
fn last_copy_goes_on_with_the_expired_rules_and_says_so() {
    let gate = Gate::start("robots = { ttl = '300ms', when_unreachable = 'last-copy' }");
    let (site, is_down) = site_that_can_fail();
    gate.get(&site.url("/a"));
    is_down.store(true, Relaxed);
    std::thread::sleep(std::time::Duration::from_millis(300));
    assert_eq!(
        ["/a", "/cart/1"].map(|path| gate.get(&site.url(path)).outcome()),
        ["200", "403 robots_disallow"]
    );
    assert_eq!(gate.home.records(3)[1]["exception"], "last_copy");
}

#[test]
fn a_copy_outlives_a_crash() {
    let (home, site) = (Home::new(""), Site::with_robots("https", NO_CART));
    let ca = || std::fs::read(home.path("state/ca.pem")).unwrap();
    assert_eq!(home.serve().get(&site.url("/cart/1")).status(), 403);
    let first_ca = ca();
    assert_eq!(home.serve().get(&site.url("/cart/1")).status(), 403);
    assert_eq!((site.robots_fetches(), ca()), (1, first_ca));
}
