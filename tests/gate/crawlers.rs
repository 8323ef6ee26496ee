use crate::pacing::HOURLY;
use crate::robots::NO_CART;
use crate::running::Run;
use crate::support::*;

const TEAM: &str = r#"
identity.user_agent = "TeamBot/1"
crawler = [
    { name = "prices", password = "one", user_agent = "PriceBot/2" },
    { name = "partner", password = "two", agent = "Partner" },
    { name = "trial", password = "three", mode = "report" },
    { name = "remote", password = "four", from = ["10.0.0.0/8"] },
]
"#;

#[test]
fn credentials_choose_the_crawler_reach_into_its_tunnel_and_go_no_further() {
    let gate = Gate::start(TEAM);
    for scheme in ["http", "https"] {
        let site = Site::with_robots(scheme, &format!("{NO_CART}User-agent: Partner\nAllow: /"));
        let get = |crawler, path| {
            gate.client().as_crawler(crawler).as_agent("Partner/9").get(&site.url(path))
        };
        assert_eq!(
            get("prices:one", "/cart/1").status(),
            403,
            "judged as the User-Agent that the site would see"
        );
        assert_eq!(
            [get("prices:one", "/a").status(), get("partner:two", "/cart/1").status()],
            [200, 200]
        );
        let seen = site.pages();
        assert_eq!(
            [0, 1].map(|at| seen[at].request.header("user-agent").unwrap()),
            ["PriceBot/2", "TeamBot/1"]
        );
        assert!(site.log().iter().all(|seen| seen.request.header("proxy-authorization").is_none()));

        for wrong in ["prices:two", "prices:", "nobody:one", "remote:four"] {
            assert_eq!(get(wrong, "/a").outcome(), "407 auth_required", "{wrong}");
        }
        assert_eq!(
            gate.get(&site.url("/a")).header("proxy-authenticate"),
            Some("Basic realm=\"crawlgate\"")
        );
    }
}

#[test]
fn the_narrowest_range_chooses_a_crawler_and_clients_allow_keeps_others_out() {
    let gate = Gate::start(
        "crawler = [{ name = 'wide', from = ['127.0.0.0/8'] }, { name = 'narrow', from = ['127.0.0.1'] }]",
    );
    let site = Site::with_robots("http", "");
    gate.get(&site.url("/"));
    assert_eq!(gate.home.records(1)[0]["crawler"], "narrow");
    gate.reconfigure("clients.allow = ['10.0.0.0/8']");
    for url in [site.url("/"), "https://site.test:443/".into()] {
        assert_eq!(gate.get(&url).outcome(), "403 client_not_allowed");
    }
}

#[test]
fn report_mode_forwards_and_journals_but_still_paces_and_guards() {
    let gate = Gate::start(&format!(
        "{TEAM}pacing.max_wait = '0s'\nnetwork.allow_private = ['127.0.0.1']"
    ));
    let site = Site::with_robots("http", &format!("{HOURLY}\nDisallow: /cart/"));
    let trial = gate.client().as_crawler("trial:three");
    assert_eq!(trial.get(&site.url("/cart/1")).text(), "page /cart/1");
    assert_eq!(trial.get(&site.url("/cart/2")).outcome(), "429 wait_exceeded");
    assert_eq!(trial.get(&site.url_at("127.0.0.2", "/")).outcome(), "403 private_address");
    let record = &gate.home.records(3)[0];
    assert_eq!(
        [&record["decision"], &record["reason"], &record["rule"]],
        ["would_deny", "robots_disallow", "Disallow: /cart/"]
    );

    gate.reconfigure("mode = 'report'\nsite = [{ hosts = ['other.test'], deny = 'terms' }]");
    assert_eq!(gate.get(&site.url_at("other.test", "/")).status(), 200);
    assert_eq!(gate.home.records(4)[3]["reason"], "site_denied");
}

#[test]
fn a_run_acts_as_a_crawler_with_no_password() {
    let (home, site) = (Home::new(TEAM), Site::with_robots("https", ""));
    assert!(home.run(&["run", "true"]).err.contains("--crawler: prices, partner"));
    assert!(
        home.run(&["run", "--crawler", "price", "true"]).err.contains("did you mean `prices`?")
    );
    let run = Run::start(&home, &["--crawler", "prices"]);
    run.client.get(&site.url("/"));
    assert_eq!(site.pages()[0].request.header("user-agent"), Some("PriceBot/2"));
    run.end();
}

#[test]
fn an_anonymous_crawler_is_told_once_how_to_name_itself() {
    let (gate, site) = (Gate::start(""), Site::with_robots("http", NO_CART));
    for agent in ["python-requests/2.34", "python-requests/2.34", "AcmeBot/1"] {
        gate.client().as_agent(agent).get(&site.url("/"));
    }
    gate.get(&site.url("/cart/"));
    assert_eq!(gate.wait_for_log("robots_disallow").matches("identity.user_agent").count(), 1);
}

#[test]
fn a_pages_assets_skip_the_delay_only_for_a_crawler_that_bursts() {
    let gate = Gate::start(
        "crawler = [{ name = 'browser', subresources = 'burst', max_wait = '0s' }, { name = 'plain', max_wait = '0s' }]",
    );
    let site = Site::with_robots("https", &format!("{HOURLY}\nDisallow: /cart/"));
    let get = |crawler, what, path| {
        gate.client()
            .as_crawler(crawler)
            .with(&format!("Sec-Fetch-Dest: {what}"))
            .get(&site.url(path))
            .status()
    };
    assert_eq!(get("browser:x", "document", "/"), 200);
    assert_eq!(
        [get("browser:x", "image", "/a.png"), get("browser:x", "image", "/cart/a.png")],
        [200, 403]
    );
    assert_eq!(
        [get("browser:x", "document", "/next"), get("plain:x", "image", "/a.png")],
        [429, 429]
    );
    assert_eq!(gate.home.records(5)[1]["exception"], "burst");
}
