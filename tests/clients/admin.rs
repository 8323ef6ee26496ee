//! The admin page in a real browser, and the metrics before Prometheus's own checker.

use std::process::Command;

use crate::support::*;
use crate::tools::*;

const ROBOTS: &str = "User-agent: *\nDisallow: /cart/\nDisallow: /*<img src=x onerror=alert(1)>\nDisallow: /trap # <script>alert(1)</script>\n";

#[test]
#[ignore = "needs real clients: tests/clients/run"]
fn the_page_works_in_chromium() {
    let gate = Gate::start("");
    let site = Site::answering("http", |seen| {
        if seen.path() == "/busy" {
            respond("429 Slow\r\nRetry-After: 600", "")
        } else {
            ok(ROBOTS)
        }
    });
    let mut script = node(&gate.home, "admin-page.js");
    script.args([
        format!("http://{}", gate.admin_address()),
        gate.address.port().to_string(),
        site.url(""),
    ]);
    Ran::of(&mut script).success();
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
