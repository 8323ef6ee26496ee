use serde_json::{Value, json};

use crate::robots::NO_CART;
use crate::support::*;

fn api(gate: &Gate, line: &str) -> Value {
    let answer = gate.admin(line, "");
    assert_eq!(answer.status(), 200, "{}", answer.text());
    serde_json::from_slice(&answer.body).unwrap()
}

#[test]
fn the_api_shows_what_happened_and_ends_a_pause() {
    let gate = Gate::start("pacing.max_wait = '0s'");
    let site = Site::answering("https", |seen| {
        if seen.path() == "/busy" {
            respond("503 Busy\r\nRetry-After: 600", "")
        } else {
            ok(NO_CART)
        }
    });
    for path in ["/cart/1", "/busy", "/a"] {
        gate.client().as_crawler("prices:x").get(&site.url(path));
    }
    gate.home.records(3);

    let overview = api(&gate, "GET /api/overview");
    assert_eq!([&overview["allowed"], &overview["refused"], &overview["paused"]], [1, 2, 1]);
    assert_eq!(api(&gate, "GET /api/crawlers")["crawlers"][0]["denied"], 2);
    let host = &api(&gate, "GET /api/hosts?q=SITE")["hosts"][0];
    assert!(host["paused_for"].as_f64().unwrap() > 500.0 && host["robots"][0]["state"] == "rules");

    let refusals =
        &api(&gate, "GET /api/refusals?host=site.test&reason=robots_disallow&crawler=")["records"];
    assert_eq!(refusals.as_array().unwrap().len(), 1);
    let record = api(&gate, &format!("GET /api/records/{}", refusals[0]["id"].as_str().unwrap()));
    assert_eq!(
        record["robots_txt"][1],
        json!({"number": 2, "text": "Disallow: /cart/", "decided": true, "follows_gap": false})
    );
    assert_eq!(api(&gate, &format!("POST /api/check?url={}", site.url("/cart/2")))["line"], 2);
    assert_eq!(gate.admin("GET /api/refusals?reason=typo", "").status(), 400);

    assert!(api(&gate, "POST /api/resume?host=site.test")["paused_for"].is_f64());
    assert_eq!(gate.get(&site.url("/a")).status(), 200);
    assert_eq!(
        gate.admin("GET /ca.pem", "").body,
        std::fs::read(gate.home.path("state/ca.pem")).unwrap()
    );
}

#[test]
fn metrics_count_decisions_and_their_labels_are_bounded() {
    let (gate, site) = (Gate::start(""), Site::with_robots("http", NO_CART));
    gate.client().as_crawler("a\"b\\:x").get(&site.url("/cart/1"));
    for number in 0..250 {
        gate.client().as_agent(&format!("Bot{number}")).get(&site.url("/"));
    }
    gate.home.records(251);
    let metrics = gate.admin("GET /metrics", "").text();
    for line in [
        r#"crawlgate_requests_total{crawler="a\"b\\",decision="deny",reason="robots_disallow"} 1"#,
        r#"crawlgate_requests_total{crawler="(other)",decision="allow",reason="none"} 51"#,
        r#"crawlgate_robots_fetches_total{outcome="rules"} 1"#,
        "crawlgate_origin_latency_seconds_count 250",
        "crawlgate_wait_seconds_count 250",
        "crawlgate_journal_writable 1",
    ] {
        assert!(metrics.lines().any(|found| found == line), "{line}");
    }
}

#[test]
fn another_name_another_site_and_the_proxy_are_all_turned_away() {
    let gate = Gate::start("admin.hosts = ['gate.test']");
    let hosts = [
        "evil.test",
        "localhost.evil.test",
        "evil.test@localhost",
        "localhost:1",
        "Gate.test",
        "[::1]",
    ];
    assert_eq!(
        hosts.map(|host| gate.admin("GET /", &format!("Host: {host}\r\n")).status()),
        [403, 403, 403, 200, 200, 200]
    );
    let sources = [
        "Origin: http://evil.test",
        "Origin: null",
        "Sec-Fetch-Site: same-site",
        "Origin: http://localhost",
        "Sec-Fetch-Site: same-origin",
    ];
    let statuses = sources
        .map(|line| gate.admin("POST /api/resume?host=a.test", &format!("{line}\r\n")).status());
    assert_eq!(statuses, [403, 403, 403, 200, 200]);
    assert_eq!(gate.admin("GET /api/resume?host=a.test", "").status(), 405);

    for settings in ["", "site = [{ hosts = ['*'], pass_through = true }]"] {
        gate.reconfigure(settings);
        for origin in
            ["http://127.0.0.1", "http://site.test", "https://site.test", "http://[::ffff:7f00:1]"]
        {
            assert_eq!(
                gate.get(&format!("{origin}:{}/metrics", gate.admin_address().port())).outcome(),
                "403 private_address"
            );
        }
    }
}

#[test]
fn a_token_is_needed_off_loopback_and_guards_all_but_health() {
    assert!(
        Home::new("admin.listen = '0.0.0.0:0'").run(&["serve"]).err.contains("needs admin.token")
    );
    let gate = Gate::start("admin.token = 'secret'");
    assert_eq!(
        ["/", "/metrics", "/api/hosts", "/healthz", "/readyz"]
            .map(|path| gate.admin(&format!("GET {path}"), "").status()),
        [401, 401, 401, 200, 200]
    );
    let offers = ["Bearer wrong", "Bearer secret", "Basic YW55OnNlY3JldA=="];
    assert_eq!(
        offers.map(|it| gate.admin("GET /metrics", &format!("Authorization: {it}\r\n")).status()),
        [401, 200, 200]
    );
}

#[test]
fn a_hosts_page_gives_each_origins_pace_and_check_knows_of_a_slot_that_is_far_off() {
    let gate = Gate::start("");
    let [quick, slow] =
        ["", "User-agent: *\nCrawl-delay: 3600"].map(|it| Site::with_robots("http", it));
    gate.home.run(&["check", &quick.url("/")]).success();
    gate.get(&slow.url("/"));
    gate.home.records(1);
    let page = api(&gate, "GET /api/hosts/site.test");
    let pace_at = |site: &Site| {
        let mut paces = page["paces"].as_array().unwrap().iter();
        paces.find(|it| it["origins"] == json!([site.url("")])).unwrap()["delay"].clone()
    };
    assert_eq!([pace_at(&quick), pace_at(&slow)], [0.0, 3600.0]);
    assert!(api(&gate, &format!("GET /api/check?url={}", slow.url("/a")))["held"].is_string());
}

#[test]
fn crawlers_and_runs_outlast_a_stop_and_a_run_that_it_cut_off_says_so() {
    let (gate, site) = (Gate::start(""), Site::with_robots("http", ""));
    let home = gate.home.clone();
    home.run(&["run", "sh", "-c", "exit 7"]);
    let run = crate::running::Run::start(&home, &["--crawler", "prices"]);
    run.client.clone().as_agent("AcmeBot/1").get(&site.url("/"));
    gate.stop();
    run.finish();
    assert!(home.run(&["log", "--run", "last", "--lost"]).err.contains("was cut off"));
    let gate = home.serve();
    let runs = &api(&gate, "GET /api/runs")["runs"];
    assert_eq!([&runs[0]["state"], &runs[1]["exit_code"]], [&json!("cut_off"), &json!(7)]);
    let crawler = &api(&gate, "GET /api/crawlers?hours=1")["crawlers"][0];
    assert_eq!(
        [&crawler["allowed"], &crawler["last_user_agent"]],
        [&json!(1), &json!("AcmeBot/1")]
    );
}
