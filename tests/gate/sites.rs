use std::time::{Duration, Instant};

use jiff::{SignedDuration, Timestamp};
use rcgen::{BasicConstraints, CertificateParams, IsCa, KeyPair, date_time_ymd};

use crate::pacing::HOURLY;
use crate::support::*;

fn gate_with(site: &str) -> Gate {
    Gate::start(&format!("pacing.max_wait = '0s'\n[[site]]\n{site}"))
}

#[test]
fn a_denied_or_unreviewed_site_is_not_touched() {
    let gate = Gate::start(
        "require_review = true
        site = [{ hosts = ['Bücher.test.'], deny = 'the terms forbid it' }, { hosts = ['*.site.test'], review = { by = 'legal', on = 2027-01-02 } }]",
    );
    let site = Site::with_robots("https", "");
    let refusal = gate.get(&site.url_at("xn--bcher-kva.test", "/robots.txt"));
    assert!(
        refusal.outcome() == "403 site_denied" && refusal.text().contains("the terms forbid it")
    );
    assert_eq!(gate.get(&site.url("/")).outcome(), "403 site_unreviewed");
    assert!(site.log().is_empty());
    assert_eq!(gate.get(&site.url_at("www.site.test", "/")).status(), 200);
}

#[test]
fn hosts_have_one_pace_only_if_they_share_it() {
    for (shared, second) in [(true, 429), (false, 200)] {
        let gate = gate_with(&format!(
            "hosts = ['site.test', 'other.test']\ndelay = '1h'\nshared_pace = {shared}"
        ));
        let site = Site::with_robots("http", "");
        assert_eq!(
            ["site.test", "other.test"].map(|host| gate.get(&site.url_at(host, "/")).status()),
            [200, second]
        );
    }
    let gate = gate_with("hosts = ['site.test', 'other.test']\nshared_pace = true");
    let sites = [Site::with_robots("http", ""), Site::with_robots("http", HOURLY)];
    let urls = [sites[0].url_at("other.test", "/"), sites[1].url("/")];
    assert_eq!(
        urls.map(|url| gate.get(&url).status()),
        [200, 200],
        "one host's Crawl-delay is its own"
    );
}

#[test]
fn outside_its_hours_a_site_is_held_and_then_refused() {
    let from_now = |hours| (Timestamp::now() + SignedDuration::from_hours(hours)).strftime("%H:%M");
    let (site, began) = (Site::with_robots("http", ""), Instant::now());
    let gate = Gate::start(&format!(
        "pacing.max_wait = '1s'\nsite = [{{ hosts = ['site.test'], hours = '{}-{} UTC' }}]",
        from_now(2),
        from_now(3)
    ));
    let refusal = gate.get(&site.url("/"));
    assert!(refusal.outcome() == "429 outside_hours" && began.elapsed() >= Duration::from_secs(1));
    assert!((7000..=7200).contains(&refusal.header("retry-after").unwrap().parse().unwrap()));
    gate.reconfigure(&format!(
        "site = [{{ hosts = ['site.test'], hours = '{}-{} UTC' }}]",
        from_now(-1),
        from_now(1)
    ));
    assert_eq!(gate.get(&site.url("/")).status(), 200);
}

#[test]
fn a_daily_limit_is_exact_under_load_and_over_a_crash() {
    // A zone where it is about noon, so that the day does not end during the test.
    let zone = format!("Etc/GMT{:+}", Timestamp::now().as_second() / 3600 % 24 - 12);
    let home = Home::new(&format!(
        "pacing = {{ max_wait = '2s', max_in_flight = 50 }}\nsite = [{{ hosts = ['site.test'], daily_limit = 7, hours = '00:00-24:00 {zone}' }}]"
    ));
    let site = Site::with_robots("http", "");
    let answers = home.serve().client().get_all((0..20).map(|page| site.url(&format!("/{page}"))));
    assert_eq!(answers.iter().filter(|answer| answer.outcome() == "429 daily_limit").count(), 13);
    assert_eq!(
        home.serve().client().with("Prefer: wait=0").get(&site.url("/")).outcome(),
        "429 daily_limit"
    );
    assert_eq!(site.pages().len(), 7);
}

#[test]
fn a_permission_lifts_rules_and_delay_on_its_paths_until_its_day() {
    let site = Site::with_robots("http", &format!("{HOURLY}\nDisallow: /feed/\nDisallow: /cart/"));
    let with_permission = |until| {
        gate_with(&format!(
            "hosts = ['site.test']\npermission = {{ paths = ['/feed/'], delay = '0s', by = 'legal', reason = 'contract 12', until = '{until}' }}"
        ))
    };
    let gate = with_permission("2999-01-01");
    let statuses = ["/a", "/feed/1", "/feed/2", "/feed/../cart/", "/b"]
        .map(|path| gate.get(&site.url(path)).status());
    assert_eq!(statuses, [200, 200, 200, 403, 429]);
    let records = gate.home.records(5);
    assert!(records[0]["exception"].is_null() && records[1]["exception"] == "permission");
    assert_eq!(records[1]["detail"], "permitted by legal: contract 12");
    assert_eq!(with_permission("2020-01-01").get(&site.url("/feed/1")).status(), 403);
}

#[test]
fn pass_through_is_not_intercepted_judged_or_paced_but_is_journalled_and_guarded() {
    let gate = Gate::start(
        "pacing.default_delay = '1h'\nnetwork.allow_private = ['127.0.0.1']\nsite = [{ hosts = ['site.test', '127.0.0.2'], pass_through = true }]",
    );
    let client = Client { ca: gate.home.path("test-ca.pem"), ..gate.client() };
    for scheme in ["http", "https"] {
        let site = Site::with_robots(scheme, "User-agent: *\nDisallow: /");
        assert_eq!(["/a", "/b"].map(|path| client.get(&site.url(path)).status()), [200, 200]);
        assert_eq!(site.paths(), ["/a", "/b"]);
        assert_eq!(client.get(&site.url_at("127.0.0.2", "/")).outcome(), "403 private_address");
    }
    assert!(gate.home.records(6).iter().all(|record| record["exception"] == "pass_through"));
}

#[test]
fn trust_covers_a_private_or_self_signed_certificate_for_its_own_hosts_alone() {
    let self_signed = |name: &str, last_year| {
        let (mut params, key) = (
            CertificateParams::new([name.into(), "other.test".into()]).unwrap(),
            KeyPair::generate().unwrap(),
        );
        (params.is_ca, params.not_after) =
            (IsCa::Ca(BasicConstraints::Unconstrained), date_time_ymd(last_year, 1, 1));
        let certificate = params.self_signed(&key).unwrap();
        (certificate.pem(), TestCa::server_with(certificate.der().clone(), &key))
    };
    let private = TestCa::new();
    for ((pem, tls), status) in [
        ((private.pem(), private.server()), 200),
        (self_signed("site.test", 2999), 200),
        (self_signed("site.test", 2020), 403),
        (self_signed("wrong.test", 2999), 403),
    ] {
        let home = Home::new(
            "tls.extra_roots = []\nsite = [{ hosts = ['site.test'], trust = 'site.pem' }]",
        );
        home.write("site.pem", pem);
        let site = Site::start("127.0.0.1:0", Some(tls), |_, wire| !wire.send(ok("")).is_closed());
        let gate = home.serve();
        assert_eq!(
            ["site.test", "other.test"].map(|host| gate.get(&site.url_at(host, "/")).status()),
            [status, 403]
        );
    }
}

#[test]
fn a_missing_file_of_certificates_is_named_with_the_setting_that_wants_it() {
    for (settings, setting) in [
        ("tls.extra_roots = ['gone.pem']", "tls.extra_roots"),
        (
            "site = [{ hosts = ['a.test'] }, { hosts = ['b.test'], trust = 'gone.pem' }]",
            "`trust` in the [[site]] for b.test",
        ),
    ] {
        let error = Home::new(settings).run(&["serve"]).err;
        assert!(
            error.contains(&format!("{setting}: cannot read")) && error.contains("gone.pem"),
            "{error}"
        );
    }
}
