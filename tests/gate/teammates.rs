//! What a teammate brings to a team's gate.

use crate::running::Run;
use crate::support::*;

const NO_TRAINING: &str = "User-agent: *\nContent-Signal: ai-train=no";
const REFUSED: &str = "403 usage_reserved";

#[test]
fn purposes_from_any_source_bind_that_run_and_no_other_client() {
    let gate = Gate::start("");
    let url = gate.join_url(&["--crawler", "prices"]);
    let sites = ["http", "https"].map(|scheme| Site::with_robots(scheme, NO_TRAINING));
    let own_entry =
        "crawler = [{ name = 'prices', password_env = 'UNSET', purposes = ['ai-train'] }]";
    for (settings, variable, flags) in [
        ("", "", &["--purpose", "ai-train"][..]),
        ("identity.purposes = ['ai-train']", "", &["--purpose", "search"]),
        ("", "ai-train", &[]),
        (own_entry, "", &[]),
    ] {
        let teammate = Home::new(settings);
        let mut command = teammate.command(&[&["run", "--gate", &url], flags].concat());
        command.env("CRAWLGATE_IDENTITY_PURPOSES", variable);
        let run = Run::of(&teammate, command);
        let nameless = Client { proxy: run.client.proxy, ..gate.client() };
        for page in sites.each_ref().map(|site| site.url("/a")) {
            assert_eq!(nameless.get(&page).outcome(), REFUSED, "{settings}{variable}{flags:?}");
            assert_eq!(nameless.clone().as_crawler("prices:x").get(&page).outcome(), REFUSED);
            assert_eq!(gate.client().as_crawler("prices:x").get(&page).status(), 200);
        }
        assert!(run.finish().success().err.contains("4 usage_reserved"));
    }
}

#[test]
fn purposes_add_to_the_gates_own_and_the_run_gives_the_password_of_a_client_that_has_none() {
    let gate =
        Gate::start("crawler = [{ name = 'prices', password = 'pw', purposes = ['ai-train'] }]");
    let (teammate, url) = (Home::new(""), gate.join_url(&["--crawler", "prices"]));
    let run = Run::start(&teammate, &["--gate", &url, "--purpose", "search"]);
    let nameless = Client { proxy: run.client.proxy, ..gate.client() };
    for scheme in ["http", "https"] {
        for (robots, status) in
            [(NO_TRAINING, 403), ("User-agent: *\nContent-Signal: search=no", 403), ("", 200)]
        {
            let site = Site::with_robots(scheme, robots);
            assert_eq!(nameless.get(&site.url("/")).status(), status);
            assert_eq!(
                nameless.clone().as_crawler("prices:wrong").get(&site.url("/")).status(),
                407
            );
            assert_eq!(
                nameless.clone().as_crawler("prices:pw").get(&site.url("/")).status(),
                status
            );
            assert!(site.log().iter().all(|seen| seen.request.header("crawlgate-run").is_none()));
        }
    }
    run.finish().success();
}

#[test]
fn the_join_line_has_no_password_in_its_arguments_and_a_run_within_keeps_the_purposes() {
    let gate = Gate::start("crawler = [{ name = 'prices', password = 'hunter2' }]");
    let line = gate.home.run(&["ca", "--join", "127.0.0.1", "--crawler", "prices"]).success().out;
    let variable = line.strip_suffix(" crawlgate run --\n").expect(&line);
    assert!(gate.admin("GET /setup", "").text().contains("<pre>CRAWLGATE_GATE="));

    let (teammate, site) = (Home::new(""), Site::with_robots("http", NO_TRAINING));
    let line =
        format!(r#"{variable} "$0" run --purpose ai-train -- "$0" run --purpose search "$@""#);
    let run = Run::of(&teammate, teammate.shell(&line));
    assert_eq!(
        run.client.clone().as_crawler("prices:hunter2").get(&site.url("/")).outcome(),
        REFUSED
    );
    run.finish().success();
}

#[test]
fn env_says_that_it_cannot_carry_purposes() {
    let gate = Gate::start("");
    let env = |settings| Home::new(settings).run(&["env", "--gate", &gate.join_url(&[])]).success();
    let ran = env("identity.purposes = ['tdm']");
    assert!(ran.err.contains("(tdm) will NOT apply") && ran.out.contains("https_proxy"), "{ran:?}");
    assert_eq!(env("").err, "");
}

#[test]
fn a_gate_that_cannot_take_purposes_is_not_used_without_them() {
    let gate = Gate::start("");
    let ca = std::fs::read(gate.home.path("state/ca.pem")).unwrap();
    let old_gate = Site::answering("http", move |seen| match seen.path() {
        "/ca.pem" => ok(&ca),
        _ => respond("400 Bad Request", ""),
    });
    let url = gate.join_url(&[]).replace(&gate.address.to_string(), &old_gate.address.to_string());
    let run = |settings| Home::new(settings).run(&["run", "--gate", &url, "echo", "ran"]);
    let ran = run("identity.purposes = ['tdm']");
    assert!(ran.code == Some(2) && ran.err.contains("too old") && ran.out.is_empty(), "{ran:?}");

    let unknown = "GET /run HTTP/1.1\r\nConnection: upgrade\r\nUpgrade: crawlgate\r\nCrawlgate-Run: {\"later\":1}\r\n\r\n";
    assert!(gate.client().connect().ask(unknown).text().contains("unknown field `later`"));
}

#[test]
fn a_run_fails_if_the_teams_gate_restarts_under_it() {
    let home = Home::new(&format!("listen = '127.0.0.1:{}'", free_port()));
    let (gate, teammate) = (home.serve(), Home::new(""));
    let run = Run::start(&teammate, &["--gate", &gate.join_url(&["--crawler", "prices"])]);
    gate.stop();
    let _next = home.serve();
    let ran = run.finish();
    assert!(ran.code == Some(2) && ran.err.contains("restarted"), "{ran:?}");
}
