use std::os::unix::fs::PermissionsExt;

use serde_json::json;

use crate::robots::NO_CART;
use crate::support::*;

#[test]
fn check_gives_the_gates_verdict_without_fetching_the_page() {
    let home = Home::new("");
    let site = Site::with_robots(
        "https",
        &format!("{NO_CART}Crawl-delay: 2.5\nSitemap: https://site.test/s.xml\nDisallow: x"),
    );
    let (allowed, denied) = (site.url("/a"), site.url("/cart/1"));
    let ran = home.run(&["check", "--json", "--agent", "AcmeBot/1.2", &denied, &allowed]);
    assert_eq!(ran.code, Some(1));
    let lines = ran.json_lines();
    let fields = |at: usize| {
        json!(
            ["url", "allowed", "reason", "rule", "line", "group", "delay", "sitemaps"]
                .map(|name| lines[at].get(name).unwrap())
        )
    };
    assert_eq!(
        fields(0),
        json!([
            denied,
            false,
            "robots_disallow",
            "Disallow: /cart/",
            2,
            "*",
            2.5,
            ["https://site.test/s.xml"]
        ])
    );
    assert_eq!(
        fields(1),
        json!([allowed, true, null, null, null, "*", 2.5, ["https://site.test/s.xml"]])
    );
    assert!(
        home.run(&["check", &allowed])
            .success()
            .out
            .contains("line 5 is ignored: a rule starts with / or *")
    );
    assert_eq!(site.paths(), ["/robots.txt"]);
    assert_eq!(site.log()[0].request.header("user-agent"), Some("AcmeBot/1.2"));
}

#[test]
fn check_reads_a_list_however_it_was_saved_and_goes_on_past_a_bad_line() {
    let home = Home::new("");
    home.write("robots.txt", NO_CART);
    let check = |list: &[u8]| {
        Ran::with_input(
            &mut home.command(&["check", "--json", "--robots", "robots.txt", "-"]),
            list,
        )
    };
    let clean = check(b"http://a.test/cart/1\nhttp://a.test/b\n");
    assert_eq!((clean.code, clean.json_lines().len()), (Some(1), 2));
    let sloppy = "\u{feff}http://a.test/cart/1 \r\n\r\n# next\r\n  http://a.test/b";
    assert_eq!(check(sloppy.as_bytes()).out, clean.out);
    assert_eq!(
        check(&sloppy.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>()).out,
        clean.out
    );
    let bad = check(b"ftp://a.test/b\nhttp://a.test/b\n");
    assert_eq!((bad.code, bad.json_lines().len()), (Some(2), 2));
    assert!(bad.out.contains("must start with http://"));
    assert!(!home.path("state").exists(), "no gate is needed");
}

#[test]
fn serve_needs_no_settings_and_keeps_its_state_private() {
    let home = Home::new("");
    let mut command = home.command(&["serve", "--listen", "127.0.0.1:0"]);
    command.env_remove("CRAWLGATE_CONFIG");
    let gate = Gate::spawn(&home, command);
    assert!(gate.greeting.contains("eval \"$(crawlgate env)\""));
    let mode = |name: &str| {
        home.path(".local/state/crawlgate").join(name).metadata().unwrap().permissions().mode()
            & 0o777
    };
    assert_eq!([mode(""), mode("ca-key.pem")], [0o700, 0o600]);
}

#[test]
fn serve_refuses_to_be_an_open_proxy_or_a_second_gate() {
    let home = Home::new("");
    let open = home.run(&["serve", "--listen", "0.0.0.0:0"]);
    assert!(open.code == Some(2) && open.err.contains("open proxy"), "{open:?}");
    let _first = home.serve();
    assert!(home.run(&["serve"]).err.contains("a gate already runs"));
}

#[test]
fn env_can_be_evaluated_by_a_shell_whatever_the_path_holds() {
    let home = Home::new(&format!("state_dir = \"it's $(a) {}\"", "long".repeat(30)));
    let gate = home.serve();
    let script = home.run(&["env"]).success().out
        + "echo $http_proxy $HTTPS_PROXY; cat \"$REQUESTS_CA_BUNDLE\"";
    let shell = Ran::of(std::process::Command::new("sh").args(["-c", &script])).success();
    assert!(shell.out.starts_with(&format!("http://{0} http://{0}\n", gate.address)));
    assert!(shell.out.contains(&home.run(&["ca", "--pem"]).success().out));
}

#[test]
fn a_team_can_bring_its_own_ca() {
    let (first, site) = (Home::new(""), Site::with_robots("https", ""));
    first.run(&["ca"]).success();
    let [cert, key] = ["state/ca.pem", "state/ca-key.pem"].map(|name| first.path(name));
    let gate = Gate::start(&format!("tls = {{ ca_cert = {cert:?}, ca_key = {key:?} }}"));
    assert_eq!(Client { ca: cert, ..gate.client() }.get(&site.url("/")).status(), 200);
    let wrong = Home::new(&format!("tls = {{ ca_cert = 'test-ca.pem', ca_key = {key:?} }}"));
    assert!(wrong.run(&["config", "--check"]).err.contains("is not the key of"));
}

#[test]
fn config_prints_settings_that_load_the_same_and_locates_a_mistake() {
    let home = Home::new("pacing.max_wait = '90s'");
    let printed = home.run(&["config"]).success().out;
    home.write("gate.toml", format!("\u{feff}{}", printed.replace('\n', "\r\n")));
    assert_eq!(home.run(&["config"]).success().out, printed);
    home.write("gate.toml", "[pacing]\nmax_wiat = '1s'");
    let ran = home.run(&["config", "--check"]);
    assert!(
        ran.code == Some(2)
            && ran
                .err
                .contains("gate.toml, line 2: unknown key `max_wiat`: did you mean `max_wait`?")
    );
}

fn example(name: &str) -> String {
    std::fs::read_to_string(format!("{}/config/{name}.toml", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

#[test]
fn the_examples_load() {
    let home = Home::new("");
    for name in ["minimal", "full", "team"] {
        home.write("gate.toml", example(name));
        let secrets = ["PRICES_PASSWORD", "NEWS_PASSWORD", "RENDER_PASSWORD", "DE_PROXIES"]
            .map(|name| (name, "proxy.example:8000"));
        Ran::of(home.command(&["config", "--check"]).envs(secrets)).success();
    }
}

#[test]
fn the_full_example_states_the_true_defaults_and_its_commented_lines_are_valid() {
    let home = Home::new("");
    let printed = |text: &str| {
        home.write("gate.toml", text);
        home.run(&["config"]).success().out
    };
    let (full, defaults) = (example("full"), printed(""));
    assert_eq!(printed(&full), defaults);
    for key in defaults.lines().filter_map(|line| Some(line.split_once(" = ")?.0)) {
        assert!(full.contains(&format!("{key} = ")), "{key} is not in the full example");
    }
    home.write("gate.toml", full.replace("\n#> ", "\n"));
    assert!(home.run(&["log"]).err.contains("no gate has kept a journal in /var/lib/crawlgate"));
}

#[test]
fn bash_completes_commands_and_flags() {
    let home = Home::new("");
    home.write("completions", home.run(&["completions", "bash"]).success().out);
    let offered = |words: &str| {
        let script = format!(
            "source completions; COMP_WORDS=(crawlgate {words}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))
             _crawlgate crawlgate \"${{COMP_WORDS[COMP_CWORD]}}\"; echo \"${{COMPREPLY[*]}}\""
        );
        let mut bash = std::process::Command::new("bash");
        Ran::of(bash.args(["-c", &script]).current_dir(home.path(""))).success().out
    };
    assert_eq!(
        ["re", "log --de", "log --st", "on"].map(offered),
        ["report recheck resume\n", "--denied\n", "--state-dir\n", "\n"]
    );
}

#[test]
fn check_assumes_https_and_resume_names_an_unknown_host() {
    let (home, site) =
        (Home::new(""), Site::with_robots("https", "User-agent: *\nDisallow: /cart"));
    let url = site.url("/cart");
    let checked = home.run(&["check", &url["https://".len()..]]);
    assert_eq!((checked.code, checked.out.contains(&url)), (Some(1), true), "{checked:?}");
    assert!(home.run(&["resume", "site.test"]).success().out.contains("was not paused"));
    assert!(home.run(&["resume", "stie.test"]).success().out.contains("stie.test is unknown"));
}

#[test]
fn each_command_that_is_shown_has_a_man_page_with_its_usage_and_variables() {
    let home = Home::new("");
    home.run(&["man-pages", "."]).success();
    let page = std::fs::read_to_string(home.path("crawlgate-run.1")).unwrap();
    assert!(page.contains("CRAWLGATE_GATE") && page.contains("[OPTIONS]"), "{page}");
    assert!(home.path("crawlgate-key-new.1").exists());
    assert!(!home.path("crawlgate-on-demand.1").exists());
}
