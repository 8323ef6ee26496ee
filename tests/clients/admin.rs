//! The admin page in a real browser, and the metrics before Prometheus's own checker.

use std::process::Command;

use crate::support::*;
use crate::tools::*;

const ROBOTS: &str = "User-agent: *\nDisallow: /cart/\nDisallow: /*<img src=x onerror=alert(1)>\nDisallow: /trap # <script>alert(1)</script>\n";

fn in_chromium(script: &str, gate: &Gate, site: &Site) -> Ran {
    let mut script = node(&gate.home, script);
    script.arg(format!("http://{}", gate.admin_address()));
    script.args(
        [gate.address.port().into(), site.address.port().into(), gate.process.id()]
            .map(|it| it.to_string()),
    );
    Ran::of(&mut script).success()
}

#[test]
#[ignore = "needs real clients: tests/clients/run"]
fn the_page_can_be_worked_in() {
    in_chromium("admin-page.js", &Gate::start(""), &Site::with_robots("http", ROBOTS));
}

#[test]
#[ignore = "needs real clients: tests/clients/run"]
fn the_page_says_what_the_gate_then_does() {
    let hour =
        |later| (jiff::Timestamp::now() + std::time::Duration::from_hours(later)).strftime("%R");
    let gate = Gate::start(&format!(
        "crawler = [{{ name = 'prices' }}, {{ name = 'partner' }}, {{ name = 'patient' }}, {{ name = 'trial', mode = 'report' }},
            {{ name = 'narrow', hosts = ['other.test'] }}, {{ name = 'trainer', purposes = ['ai-train'] }}]
        site = [{{ hosts = ['other.test'], daily_limit = 1 }}, {{ hosts = ['closed.test'], hours = '{}-{} UTC' }}]\n{}",
        hour(2),
        hour(3),
        pinned(&["closed.test"]),
    ));
    let site = Site::answering("http", |seen| match seen.path() {
        "/busy" => respond("429 Slow\r\nRetry-After: 600", ""),
        "/broken" => respond("500 Oops", ""),
        _ => ok(
            "User-agent: *\nDisallow: /cart/\nContent-Signal: ai-train=no\n\nUser-agent: PartnerBot\nAllow: /\n\nUser-agent: Scrapy\nDisallow: /",
        ),
    });
    gate.home
        .run(&["run", "--crawler", "prices", "curl", "-s", &site.url("/a"), &site.url("/broken")])
        .success();
    let said = in_chromium("admin-truth.js", &gate, &site).out;
    let received = site
        .log()
        .iter()
        .filter(|it| it.request.header("host").unwrap().starts_with("site"))
        .count();
    // One came after the page was read.
    assert_eq!(said, format!("The site was sent {} requests\n", received - 1));
}

#[test]
#[ignore = "needs real clients: tests/clients/run"]
fn each_block_of_set_up_reaches_this_gate_as_the_crawler() {
    let home =
        Home::new("crawler = [{ name = 'news' }, { name = 'our prices', password = 'PASSWORD' }]");
    let gate = Gate::spawn(&home, home.command(&["serve", "--state-dir", "own state"]));
    let site = Site::with_robots("https", "");
    let page = gate.admin("GET /setup?crawler=our+prices", "").text();
    let blocks = page
        .split("<pre>")
        .skip(1)
        .map(|it| it.split("</pre>").next().unwrap().replace("&#39;", "'"));
    let elsewhere = Home::new("");
    elsewhere.write("crawlgate-ca.pem", gate.admin("GET /ca.pem", "").body);
    let fetch = format!("sh -c 'wget -qO- {0} && curl -fs {0}'", site.url("/a"));
    for block in blocks {
        let line = if block.contains("scrapy") {
            block.replace("scrapy crawl shop", &fetch)
        } else {
            format!("{block}\n{fetch}")
        };
        let mut shell = elsewhere.shell(&format!("PATH=$(dirname \"$0\"):$PATH\n{line}"));
        assert_eq!(
            Ran::of(shell.env_remove("CRAWLGATE_CONFIG")).success().out,
            "page /apage /a",
            "{line}"
        );
    }
    eventually("the records", || {
        let log =
            home.run(&["log", "--state-dir", "own state", "--crawler", "our prices", "--json"]);
        (log.json_lines().iter().filter(|it| it["status"] == 200).count() == 8).then_some(())
    });
}

#[test]
#[ignore = "needs real clients: tests/clients/run"]
fn promtool_accepts_the_metrics() {
    let (gate, site) = (Gate::start(""), Site::with_robots("http", ROBOTS));
    gate.get(&site.url("/"));
    gate.client().as_crawler("odd \"\\\n}:x").get(&site.url("/cart/"));
    let metrics = gate.admin("GET /metrics", "");
    assert!(metrics.text().contains("robots_disallow"));
    Ran::with_input(Command::new("promtool").args(["check", "metrics"]), &metrics.body).success();
}
