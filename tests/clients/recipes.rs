//! The clients of docs/clients.md, with no code for the gate. Each script prints the body of every URL that it is given.

use std::time::{Duration, Instant};

use crate::support::*;
use crate::tools::*;

const ROBOTS: &str = "User-agent: *\nCrawl-delay: 0.2\nDisallow: /cart/\n";
const DELAY: Duration = Duration::from_millis(200);
const ALLOWED: [&str; 3] = ["/a", "/b?q=%C3%A9", "/c"];
const DISALLOWED: &str = "/cart/1";

/// Several TLS records long, and not ASCII.
fn page(url: &str) -> String {
    let lines: String = (0..3000).map(|line| format!("<p>{line} Grüße, 世界</p>\n")).collect();
    format!("<h1>{url}</h1>\n{lines}<p>the end</p>")
}

fn site(web: &Web, scheme: &'static str) -> Site {
    web.site(scheme, move |seen| {
        if seen.path() == "/robots.txt" {
            return ok(ROBOTS);
        }
        let page = page(&format!("{scheme} {}", seen.path()));
        if !seen.request.header("accept-encoding").is_some_and(|it| it.contains("gzip")) {
            return html(page);
        }
        respond(
            "200 OK\r\nContent-Type: text/html; charset=utf-8\r\nContent-Encoding: gzip",
            gzip(page),
        )
    })
}

/// Runs the script in `user`'s home, against the gate whose journal is in `gate`.
fn check(script: &str, web: &Web, user: &Home, flags: &[&str], gate: &Home) {
    let sites = ["http", "https"].map(|scheme| (scheme, site(web, scheme)));
    // A refusal in the middle shows that the client can go on after one.
    let paths = [ALLOWED[0], DISALLOWED, ALLOWED[1], ALLOWED[2]];
    let urls = sites.iter().flat_map(|(_, site)| paths.map(|path| site.url(path)));
    let began = Instant::now();
    let ran = Ran::of(run_script(user, flags, script).args(urls));
    let lines = ran.out.lines().filter(|line| !line.starts_with("<p>"));
    let said = format!("{}\n{}", lines.collect::<Vec<_>>().join("\n"), ran.err);
    assert_eq!(ran.code, Some(0), "{said}");

    for (scheme, site) in &sites {
        for path in ALLOWED {
            let page = page(&format!("{scheme} {path}"));
            assert!(ran.out.contains(&page), "{} did not arrive intact:\n{said}", site.url(path));
        }
        assert!(said.contains(&site.url(DISALLOWED)), "no refusal on {scheme}:\n{said}");
        // A browser may ask for an icon to go with the refusal.
        let mut pages = site.pages();
        pages.retain(|seen| seen.path() != "/favicon.ico");
        assert_eq!(sorted_paths(&pages), ALLOWED, "{said}");
        assert_eq!(site.robots_fetches(), 1);
        assert!(site.log().iter().all(|seen| seen.request.header("proxy-authorization").is_none()));
        assert_arrivals(began, &site.pages(), DELAY);
        assert_gaps(&sent_to(gate, site), DELAY);
    }
    let reasons = ran.out.lines().filter(|line| line.contains("Disallow: /cart/"));
    assert!(reasons.count() >= sites.len(), "a refusal did not show its rule:\n{said}");
}

fn check_own_gate(script: &str) {
    let web = Web::new();
    let home = Home::new(&web.settings());
    check(script, &web, &home, &[], &home);
}

fn check_team_gate(script: &str) {
    // A client has to undo the URL's escaping to get this password right.
    let web = Web::new();
    let gate = Gate::start(
        &(web.settings() + "crawler = [{ name = 'prices', password = 'p@ss:w/rd#+%41' }]"),
    );
    let url = gate.join_url(&["--crawler", "prices"]);
    let (teammate, flags) = (Home::new(""), ["--gate", &url]);
    check(script, &web, &teammate, &flags, &gate.home);
}

/// With no password, some clients never send what the proxy's URL holds.
fn check_purposes(script: &str) {
    let web = Web::new();
    let gate = Gate::start(&web.settings());
    let flags = ["--gate", &gate.join_url(&[]), "--purpose", "ai-train"];
    let sites = ["http", "https"]
        .map(|scheme| web.with_robots(scheme, "User-agent: *\nContent-Signal: ai-train=no"));
    let (teammate, urls) = (Home::new(""), sites.each_ref().map(|site| site.url("/a")));
    let ran = Ran::of(run_script(&teammate, &flags, script).args(&urls));
    let refused = gate.home.run(&["log", "--json", "--reason", "usage_reserved"]).json_lines();
    for (site, url) in sites.iter().zip(urls) {
        assert!(site.pages().is_empty() && refused.iter().any(|it| it["url"] == url), "{ran:?}");
    }
}

/// A recipe that turned checking off would pass the other tests. Here the gate passes the
/// connection through, so that the client itself meets a certificate from an unknown CA.
fn check_distrust(script: &str) {
    let web = Web::new();
    let site =
        Site::start(&format!("{}:443", web.address), Some(TestCa::new().server()), |_, wire| {
            wire.send(html("trusted"));
            true
        });
    let home = Home::new(&web.settings());
    let ran = Ran::of(
        run_script(&home, &["--pass-through", &web.name], script).arg(site.url_at(&web.name, "/")),
    );
    // trafilatura tries again without the check, by its own choice.
    if script.contains("trafilatura") {
        return assert_eq!(site.log()[0].connection, 1, "{ran:?}");
    }
    assert!(site.log().is_empty(), "{ran:?}");
    let said = format!("{}{}", ran.out, ran.err).to_lowercase();
    let complaints = ["certificate", "certification path", "err_cert_authority_invalid"];
    assert!(complaints.iter().any(|it| said.contains(it)), "{ran:?}");
    eventually("the tunnel's record", || {
        home.run(&["log"]).out.contains("pass_through").then_some(())
    });
}

macro_rules! clients {
    ($($name:ident $script:literal,)*) => {$(
        mod $name {
            #[test]
            #[ignore = "needs real clients: tests/clients/run"]
            fn under_run() {
                super::check_own_gate($script);
            }

            #[test]
            #[ignore = "needs real clients: tests/clients/run"]
            fn at_a_team_gate_with_a_password() {
                super::check_team_gate($script);
            }

            #[test]
            #[ignore = "needs real clients: tests/clients/run"]
            fn with_purposes_at_a_team_gate() {
                super::check_purposes($script);
            }

            #[test]
            #[ignore = "needs real clients: tests/clients/run"]
            fn still_checks_certificates() {
                super::check_distrust($script);
            }
        }
    )*};
}

clients! {
    curl "shell/curl.sh",
    wget "shell/wget.sh",
    urllib "python/with_urllib.py",
    requests "python/with_requests.py",
    httpx "python/with_httpx.py",
    aiohttp "python/with_aiohttp.py",
    scrapy "python/with_scrapy.py",
    fetch "node/fetch.js",
    axios "node/axios.js",
    crawlee "node/crawlee.js",
    playwright "node/playwright.js",
    go "go/fetch.go",
    java "java/Fetch.java",
    urllib3 "python/with_urllib3.py",
    trafilatura "python/with_trafilatura.py",
    fetch_on_node_20 "node/fetch.js on node20",
    php "php/fetch.php",
    perl "perl/fetch.pl",
    puppeteer "node/puppeteer.js",
    selenium "python/with_selenium.py",
    playwright_for_python "python/with_playwright.py on shell",
}

#[test]
#[ignore = "needs real clients: tests/clients/run"]
fn each_driver_works_with_the_other_browser_too() {
    let scripts = [
        "node/playwright.js on shell",
        "node/puppeteer.js on shell",
        "python/with_selenium.py on shell",
        "python/with_playwright.py",
        "node/crawlee-browser.js",
        "node/crawlee-browser.js on shell",
    ];
    scripts.into_iter().for_each(check_own_gate);
}
