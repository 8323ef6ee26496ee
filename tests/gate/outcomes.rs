//! What a run lost, its verdict, and what a teammate may read.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use serde_json::Value;

use crate::robots::NO_CART;
use crate::running::Run;
use crate::support::*;

const SETTINGS: &str = "pacing.backoff = '0s'\nrobots.hold = '0s'\n";

/// `/flaky` fails once. A path that is a number gets that status.
fn troubled_site() -> Site {
    let has_failed = AtomicBool::new(false);
    Site::answering("http", move |seen| match seen.path() {
        "/robots.txt" => ok(NO_CART),
        "/flaky" if !has_failed.swap(true, Relaxed) => respond("500 Oops", ""),
        "/cut" => "HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: 9\r\n\r\nhalf".into(),
        path if path.ends_with("=bad") => respond("500 Oops", ""),
        path => respond(&format!("{} X", path[1..].parse().unwrap_or(200)), ""),
    })
}

fn crawl(home: &Home, flags: &[&str], urls: impl IntoIterator<Item = String>) -> Ran {
    let run = Run::start(home, flags);
    for url in urls {
        _ = run.client.start("GET", &url).unwrap().read();
    }
    run.finish()
}

fn id_in(ran: &Ran) -> &str {
    ran.err.split("crawlgate: run ").nth(1).expect(&ran.err).split(' ').next().unwrap()
}

#[test]
fn the_summary_the_list_and_the_report_agree_on_what_was_lost() {
    let (home, site) = (Home::new(SETTINGS), troubled_site());
    let down = Site::answering("http", |_| respond("500 Oops", ""));
    let earlier = crawl(&home, &[], [site.url("/502")]);
    let paths = [
        "/a",
        "/flaky",
        "/flaky",
        "/403",
        "/429",
        "/429",
        "/404",
        "/410",
        "/cart/1",
        "/cut",
        "/p?token=good",
        "/p?token=bad",
    ];
    let ran = crawl(&home, &[], paths.map(|it| site.url(it)).into_iter().chain([down.url("/x")]))
        .success();
    assert!(ran.err.contains("lost 5 pages, 1 with a masked URL"), "{}", ran.err);

    let listed = home.run(&["log", "--run", "last", "--lost", "--urls"]).success();
    assert_eq!(
        listed.out.lines().collect::<Vec<_>>(),
        [site.url("/403"), site.url("/429"), site.url("/cut"), down.url("/x")]
    );
    assert!(listed.err.contains("left out 1 URL with a masked secret"), "{}", listed.err);
    let report = home.run(&["report", "--run", id_in(&ran)]).success().out;
    let sent = site.log().len() + down.log().len() - "robots.txt 502".split(' ').count();
    assert!(
        report.contains("lost 5 pages")
            && report.contains(&format!("\nSites were sent {sent} requests in run")),
        "{report}"
    );

    let records = home.run(&["log", "--json", "--run", id_in(&earlier)]).json_lines();
    assert_eq!((records.len(), &records[0]["run"]), (1, &id_in(&earlier).into()));
    crawl(&home, &[], []);
    assert_eq!(home.run(&["log", "--run", "last", "--lost", "--urls"]).success().out, "");
}

#[test]
fn fail_on_turns_a_success_into_3() {
    let (home, site) = (Home::new(SETTINGS), troubled_site());
    for (path, what, code) in [
        ("/a", "denied,lost", 0),
        ("/cart/1", "lost", 0),
        ("/cart/1", "denied", 3),
        ("/cart/1", "robots_disallow", 3),
        ("/cart/1", "site_denied", 0),
        ("/503", "denied", 0),
        ("/503", "lost", 3),
    ] {
        let ran = crawl(&home, &["--fail-on", what], [site.url(path)]);
        assert_eq!(ran.code, Some(code), "{path} {what}: {}", ran.err);
    }
    let run = Run::of(&home, home.shell(r#""$0" run --fail-on lost -- sh -c '"$@"; exit 7' "$@""#));
    run.client.get(&site.url("/503"));
    assert_eq!(run.finish().code, Some(7), "the command's own failure comes first");
}

#[test]
fn nothing_that_is_mistyped_passes_for_a_clean_result() {
    let home = Home::new("");
    for command in ["log", "report"] {
        let ran = home.run(&[command, "--state-dir", "nowhere"]);
        assert!(ran.code == Some(2) && ran.err.contains("no gate has kept a journal"), "{ran:?}");
    }
    home.copy_state_of_format(1);
    for (run, error) in [("last", "no run is on record"), ("abc", "no run with the id abc")] {
        for command in [&["log", "--lost"][..], &["report"]] {
            let ran = home.run(&[command, &["--run", run]].concat());
            assert!(ran.code == Some(2) && ran.err.contains(error), "{ran:?}");
        }
    }
}

#[test]
fn a_teammate_reads_their_own_crawlers_records_and_no_others() {
    let crawlers = "crawler = [{ name = 'prices', password = 'a', hosts = ['site.test'] }, { name = 'Prices', password = 'b' }]";
    let (gate, site) = (Gate::start(&[SETTINGS, crawlers].concat()), troubled_site());
    let (teammate, url) = (Home::new(""), gate.join_url(&["--crawler", "prices"]));
    let run = Run::start(&teammate, &["--gate", &url, "--fail-on", "lost"]);
    gate.client().as_crawler("Prices:b").get(&site.url("/500"));
    Client { proxy: run.client.proxy, ..gate.client() }
        .get_all(["/a", "/503"].map(|it| site.url(it)));
    let ran = run.finish();
    assert!(
        ran.code == Some(3) && ran.err.contains("lost 1 page.") && !ran.err.contains(":a@"),
        "{ran:?}"
    );

    let ask = |args: &[&str]| Home::new("").run(&[args, &["--gate", &url]].concat());
    assert_eq!(
        ask(&["log", "--run", "last", "--lost", "--urls"]).success().out,
        site.url("/503\n")
    );
    assert_eq!(ask(&["log", "--json", "--crawler", "Prices"]).json_lines().len(), 2);
    let report: Value = serde_json::from_str(&ask(&["report", "--json"]).success().out).unwrap();
    assert_eq!(report["totals"]["requests"], 2);
    let others = &gate.home.records(3)[0];
    assert_eq!(ask(&["log", others["id"].as_str().unwrap()]).code, Some(2));

    let checked =
        ask(&["check", "--json", &site.url("/a"), &site.url("/cart/1"), "https://other.test/"]);
    let reasons = Value::from_iter(checked.json_lines().iter().map(|it| it["reason"].clone()));
    assert_eq!(
        (checked.code, reasons),
        (Some(1), serde_json::json!([null, "robots_disallow", "out_of_scope"]))
    );
    let wrong = teammate.run(&["log", "--gate", &url.replace(":a@", ":b@")]);
    assert!(wrong.code == Some(2) && wrong.err.contains("password is wrong"), "{wrong:?}");
}

#[test]
fn a_client_that_names_itself_reads_only_its_own_run() {
    let (gate, site) = (Gate::start(SETTINGS), troubled_site());
    let (url, [ann, bob]) =
        (gate.join_url(&["--crawler", "prices"]), [Home::new(""), Home::new("")]);
    let crawl = |home, path| {
        let run = Run::start(home, &["--gate", &url]);
        Client { proxy: run.client.proxy, ..gate.client() }.get(&site.url(path));
        run.finish()
    };
    let anns = crawl(&ann, "/500");
    let stranger = bob.run(&["log", "--gate", &url]);
    assert!(
        stranger.code == Some(2) && stranger.err.contains("password or `from`"),
        "{stranger:?}"
    );
    crawl(&bob, "/503");
    for flags in [&[][..], &["--run", "last", "--lost"], &["--run", id_in(&anns)]] {
        assert_eq!(
            ann.run(&[&["log", "--gate", &url, "--urls"], flags].concat()).success().out,
            site.url("/500\n")
        );
    }
    assert_eq!(bob.run(&["log", "--gate", &url, "--run", id_in(&anns)]).code, Some(2));

    let question = format!(
        r#"{{"question":{{"Log":{{"query":{{}},"follow":false}}}},"own_run":["{}",1]}}"#,
        id_in(&anns)
    );
    let forged =
        format!("POST /ask HTTP/1.1\r\nContent-Length: {}\r\n\r\n{question}", question.len());
    assert_eq!(
        gate.client().connect().ask(forged).text().trim(),
        r#"{"Error":"the gate has no such run on record"}"#
    );
}

#[test]
fn the_owners_file_covers_the_domain_and_holds_nothing_internal() {
    let permission = "permission = { paths = ['/cart/'], by = 'Their counsel', reason = 'Contract 77', until = '2999-01-01' }";
    let names = ["a.shop.test", "shop.test", "myshop.test"];
    let gate =
        Gate::start(&format!("{}\n[[site]]\nhosts = ['shop.test']\n{permission}", pinned(&names)));
    let site = Site::with_robots("http", NO_CART);
    gate.client().get_all(names.map(|name| site.url("/cart/1").replace("site.test", name)));
    gate.home.records(3);
    let report = |format| {
        gate.home.run(&["report", "--host", "shop.test", "--format", format]).success().out
    };
    let (text, html) = (report("text"), report("html"));
    let received = site
        .log()
        .iter()
        .filter(|it| !it.request.header("host").unwrap().starts_with("my"))
        .count();
    assert!(
        text.lines().nth(1).unwrap().starts_with(&format!("The site was sent {received} requests")),
        "{text}"
    );
    for secret in ["127.0.0.1", "Contract 77", "Their counsel"] {
        assert!(text.contains(secret) && !html.contains(secret), "{secret}");
    }
    assert!(html.contains("a.shop.test") && !html.contains("myshop.test"));
    let label = |ago| {
        (jiff::Timestamp::now() - PATIENCE * ago).strftime("%b %-d %R</span></div>").to_string()
    };
    assert!((0..3).any(|ago| html.contains(&label(ago))), "the chart ends at now");
}

#[test]
fn posts_to_one_url_are_told_apart_by_their_bodies() {
    let home = Home::new(SETTINGS);
    let has_failed = AtomicBool::new(false);
    let site = Site::with_pages("http", move |seen| match &seen.request.body[..] {
        b"page=2" => respond("500 Oops", ""),
        b"page=3" if !has_failed.swap(true, Relaxed) => respond("500 Oops", ""),
        _ => ok(""),
    });
    let run = Run::start(&home, &[]);
    for (agent, page) in [("A", 1), ("A", 2), ("A", 3), ("Fallback", 3)] {
        run.client.clone().as_agent(agent).request(
            "POST",
            &site.url("/graphql"),
            format!("page={page}").as_bytes(),
        );
    }
    let said = run.end();
    assert!(said.contains("lost 1 page."), "{said}");
}

#[test]
fn a_user_agent_cannot_put_records_among_those_of_a_proven_crawler() {
    let (gate, site) =
        (Gate::start("crawler = [{ name = 'office', from = ['127.0.0.9/32'] }]"), troubled_site());
    gate.client().as_agent("office/1.0").get(&site.url("/a"));
    assert_eq!(gate.home.records(1)[0]["crawler"], "(unproven) office");
}

#[test]
fn a_redirect_loop_is_one_lost_page_unless_the_client_gets_out_of_it() {
    // Each request, and where the site sends it. The consent page leads back to whoever came.
    let answers = [
        "/a b /b /a#top /a b /b /a",
        "/shop /consent /consent /shop /shop -",
        "/shop /consent /consent /shop /shop -",
        "/wall/1 /consent /consent /wall/1 /wall/1 /consent /consent /wall/1",
        "/wall/2 /consent /consent /wall/2 /wall/2 /consent",
        "/wall/3 /consent /consent /wall/3 /wall/3 -",
        "/login /cookie /cookie /login /login /home /home -",
        "/self /self",
        "/old /never-asked?token=s3cr3t-s3cr3t-s3cr3t",
    ];
    let words: Vec<_> = answers.iter().flat_map(|it| it.split(' ')).collect();
    let locations = Mutex::new(words.clone().into_iter().skip(1).step_by(2));
    let site = Site::with_pages("http", move |_| match locations.lock().unwrap().next().unwrap() {
        "-" => ok(""),
        next => respond(&format!("302 Found\r\nLocation: {next}"), ""),
    });
    let home = Home::new(SETTINGS);
    let ran = crawl(&home, &["--fail-on", "lost"], words.iter().step_by(2).map(|it| site.url(it)));
    assert!(ran.code == Some(3) && ran.err.contains("lost 4 pages"), "{ran:?}");
    let lost = ["/a\n", "/wall/1\n", "/wall/2\n", "/self\n"].map(|it| site.url(it));
    assert_eq!(home.run(&["log", "--lost", "--urls"]).success().out, lost.concat());
    assert_eq!(home.run(&["log", "--lost"]).out.matches("redirect_loop").count(), 4);
    assert!(home.run(&["report"]).out.contains("redirect_loop"));
    assert!(!home.run(&["log", "--json"]).out.contains("s3cr3t"));
}
