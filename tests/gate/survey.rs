//! `audit` and `sitemap`.

use std::time::{Duration, Instant};

use serde_json::json;

use crate::support::*;

const ROBOTS: &str = "Disallow: /early
User-agent: *
Content-Signal: /blog/ ai-train=no
Disallow: /cart/
Crawl-delay: 0.05
User-agent: GPTBot
Disallow: /
Sitemap: /index.xml
License: https://site.test/rsl.xml";

fn listing(kind: &str, urls: &[String]) -> String {
    let root = if kind == "url" { "urlset" } else { "sitemapindex" };
    format!(
        "<{root}>{}</{root}>",
        urls.iter().map(|url| format!("<{kind}><loc>{url}</loc></{kind}>")).collect::<String>()
    )
}

fn shop() -> Site {
    Site::answering("http", |seen| {
        let host = seen.request.header("host").unwrap();
        let urls = |paths: &[&str]| {
            paths.iter().map(|path| format!("http://{host}{path}")).collect::<Vec<_>>()
        };
        match seen.path() {
            "/robots.txt" if host.starts_with("other") => ok("User-agent: *\nDisallow: /no"),
            "/robots.txt" => ok(ROBOTS),
            "/" => respond("302 Found\r\nLocation: /home", ""),
            "/home" => respond(
                "200 OK\r\nX-Robots-Tag: noimageai",
                "<a href=/t>Terms <b>of use</b></a><a href='/legal/privacy'>Ours</a><a href=/capital>Capital</a>",
            ),
            "/index.xml" => ok(listing(
                "sitemap",
                &urls(&["/index.xml", "/a.xml.gz", "/gone.xml", "/cart/map.xml", "/b.txt"]),
            )),
            "/a.xml.gz" => respond(
                "200 OK\r\nContent-Type: text/html",
                gzip(listing(
                    "url",
                    &urls(&["/1", "/cart/1", "/cart/2", "/blog/1", "/2&#10;/cart/3"]),
                )),
            ),
            "/b.txt" => ok([
                urls(&["/1"]).join(""),
                urls(&["/yes", "/no"]).join("\r\n").replace("site.test", "other.test"),
            ]
            .join("\r\n")),
            _ => respond("404 Not Found", ""),
        }
    })
}

#[test]
fn sitemap_lists_what_may_be_fetched_and_names_what_is_broken() {
    let (home, site, began) = (Home::new("mode = 'report'"), shop(), Instant::now());
    let ran = home.run(&["sitemap", &site.url("")]).success();
    assert_eq!(
        ran.out.lines().collect::<Vec<_>>(),
        [site.url("/1"), site.url("/blog/1"), site.url_at("other.test", "/yes")]
    );
    assert!(
        ran.err.contains("/gone.xml: the site answered 404")
            && ran.err.contains("/cart/map.xml: robots_disallow"),
        "{}",
        ran.err
    );
    assert_eq!(
        site.pages().iter().map(Seen::path).collect::<Vec<_>>(),
        ["/index.xml", "/a.xml.gz", "/gone.xml", "/b.txt"]
    );
    assert_paced(&[&home], began, &site.pages(), Duration::from_millis(50));

    let limited = home
        .run(&["sitemap", "--purpose", "search", "--max-sitemaps", "2", &site.url("")])
        .success();
    assert!(
        limited.out.lines().count() == 2
            && limited.err.contains("the limit of 2 sitemaps was reached"),
        "{limited:?}"
    );
    assert_eq!(
        home.run(&["sitemap", &Site::with_pages("http", |_| respond("404 No", "")).url("")]).code,
        Some(1)
    );
}

#[test]
fn indexes_that_never_end_are_cut_off() {
    let site =
        Site::with_pages("http", |seen| ok(listing("sitemap", &[format!("{}x", seen.path())])));
    assert!(Home::new("").run(&["sitemap", &site.url("")]).err.contains("limit of 5 indexes"));
    assert_eq!(site.pages().len(), 6);
}

#[test]
fn audit_goes_through_the_running_gate_and_covers_the_checklist() {
    let (gate, site) = (Gate::start("require_review = true\nrobots.timeout = '2s'"), shop());
    let args = ["audit", "--agent", "AcmeBot/1 (+https://acme.example)", "--purpose", "ai-train"];
    let audit =
        &gate.home.run(&[&args[..], &["--json", &site.url("")]].concat()).success().json_lines()[0];
    let at = |paths: &[&str]| {
        json!(paths.iter().map(|path| audit.pointer(path).unwrap()).collect::<Vec<_>>())
    };
    assert_eq!(
        at(&[
            "/robots/status",
            "/robots/group",
            "/robots/rules/0/line",
            "/robots/delay",
            "/robots/notes/0/line"
        ]),
        json!([200, "*", 4, 0.05, 1])
    );
    assert_eq!(
        at(&["/ai_crawlers/0/treatment", "/ai_crawlers/1/treatment"]),
        json!(["disallowed", "partly disallowed"])
    );
    assert_eq!(at(&["/identity/names_us", "/identity/gives_contact"]), json!([true, true]));
    assert_eq!(at(&["/links/0/url", "/links/1/kind"]), json!([site.url("/t"), "privacy"]));
    assert_eq!(at(&["/sitemaps/urls", "/sitemaps/excluded_by/Disallow: ~1cart~1"]), json!([7, 2]));
    assert_eq!(
        audit["sitemaps"]["other_hosts"][site.url_at("other.test", "")],
        json!({"urls": 2, "allowed": 1})
    );

    let text =
        gate.home.run(&[&args[..], &[&site.url("").replace("http://", "")]].concat()).success().out;
    for part in [
        "Content-Signal: /blog/ ai-train=no (robots.txt, line 3) reserves ai-train: REFUSES US",
        "X-Robots-Tag: noimageai",
        "rsl.xml",
        "[[site]]",
        "personal data",
    ] {
        assert!(text.contains(part), "{text}");
    }
    assert!(gate.home.run(&["log"]).out.contains("AUDIT"));
    assert_eq!(site.log()[0].request.header("user-agent"), Some(args[2]));
    assert!(
        Home::new("network.allow_private = []")
            .run(&["audit", &site.url("")])
            .err
            .contains("--allow-private")
    );
}

#[test]
fn the_block_that_audit_suggests_keeps_the_hosts_limits_and_a_spent_limit_is_not_sat_out() {
    let wildcard = "[[site]]\nhosts = ['*.test']\ndaily_limit = 1\nhours = '00:00-24:00 UTC'\n";
    let (home, site) = (Home::new(wildcard), Site::with_robots("http", ""));
    let audit = home.run(&["audit", "--json", &site.url("")]).success().json_lines().remove(0);
    assert!(audit.to_string().contains("daily_limit: today's limit"), "{audit}");
    home.configure(&format!("{wildcard}{}", audit["site_block"].as_str().unwrap()));
    let settings: toml::Table = home.run(&["config"]).success().out.parse().unwrap();
    let added = &settings["site"][1];
    assert_eq!(
        (added["hosts"][0].as_str(), added["daily_limit"].as_integer()),
        (Some("site.test"), Some(1))
    );
    assert!(added.get("hours").is_some() && added.get("review").is_some());
}

#[test]
fn audit_reads_the_home_page_in_its_declared_charset() {
    let latin1 = &b"<a href=/p>Confidentialit\xe9</a>"[..];
    let utf8 = "<a href=/p>Confidentialité</a>".as_bytes();
    let home = Home::new("");
    for (parameter, meta, link) in [
        ("; Charset=\"ISO-8859-1\"", "", latin1),
        ("", "<meta charset=iso-8859-1>", latin1),
        ("; charset=unknown", "<meta name=a><meta charset=latin1>", latin1),
        ("; charset=utf-8", "<meta charset=iso-8859-1>", utf8),
        ("", "<meta charset=utf-16>", utf8),
        ("", "", utf8),
    ] {
        let status = format!("200 OK\r\nContent-Type: text/html{parameter}");
        let page = respond(&status, [meta.as_bytes(), link].concat());
        let site = Site::with_pages("http", move |_| page.clone());
        let audit = home.run(&["audit", "--json", &site.url("")]).success().json_lines().remove(0);
        let expected = json!([{"kind": "privacy", "url": site.url("/p")}]);
        assert_eq!(audit["links"], expected, "{parameter} {meta}");
    }
}

#[test]
fn a_bare_host_stays_on_https_if_its_robots_txt_answers_with_an_error() {
    let site = Site::answering("https", |_| respond("500 Oops", ""));
    let host = site.url("").replace("https://", "");
    let home = Home::new("");
    let audit = home.run(&["audit", "--json", &host]).success().json_lines().remove(0);
    assert_eq!(audit["site"], site.url(""));
    assert!(audit["refusal"][1].as_str().unwrap().contains("answered 500"), "{audit}");
    assert_eq!(home.run(&["log"]).out.matches("AUDIT").count(), 1);
}
