//! `--replay` at a site with sessions and logins.

use std::sync::Mutex;

use crate::running::Run;
use crate::support::*;

const REPLAY: [&str; 4] = ["--crawler", "dev", "--replay", "1h"];

/// Gives each visitor a session, which a login binds to an account. Each page names that account.
fn shop() -> Site {
    let accounts = Mutex::new(Vec::new());
    Site::with_pages("http", move |seen| {
        let accounts = &mut *accounts.lock().unwrap();
        let Some(cookie) = seen.request.header("cookie") else {
            accounts.push("nobody".to_owned());
            return respond(
                &format!("200 OK\r\nETag: \"1\"\r\nSet-Cookie: {}", accounts.len() - 1),
                "nobody",
            );
        };
        let account = &mut accounts[cookie.parse::<usize>().unwrap()];
        let in_url = seen.path().split_once("password=").map(|it| it.1.to_owned());
        let in_header = seen.request.header("authorization").map(String::from);
        let in_form = Some(seen.request.text()).filter(|it| !it.is_empty());
        if let Some(name) = in_url.or(in_header).or(in_form) {
            *account = name;
        }
        ok(&*account)
    })
}

/// A client that has been given a session by the login page.
fn visit(run: &Run, site: &Site) -> Client {
    let page = run.client.get(&site.url("/login"));
    run.client.clone().with(&format!("Cookie: {}", page.header("set-cookie").unwrap()))
}

fn account(client: &Client, site: &Site) -> String {
    client.get(&site.url("/account")).text()
}

#[test]
fn no_run_gets_the_pages_of_another_login() {
    let ways: [fn(Client, &Site, &str) -> Message; 3] = [
        |client, site, name| client.request("POST", &site.url("/login"), name.as_bytes()),
        |client, site, name| client.get(&site.url(&format!("/login?password={name}"))),
        |client, site, name| client.with(&format!("Authorization: {name}")).get(&site.url("/me")),
    ];
    for log_in in ways {
        let (home, site) = (Home::new(""), shop());
        let crawl = |name: &str| {
            // A gate for each run, since a login must be remembered from one to the next.
            let (gate, run) = (home.serve(), Run::start(&home, &REPLAY));
            let client = visit(&run, &site);
            if name != "nobody" {
                log_in(client.clone(), &site, name);
            }
            assert_eq!(account(&client, &site), name);
            run.end();
            gate.stop();
            site.log().len()
        };
        let requests = ["nobody", "alice", "bob", "nobody", "nobody"].map(crawl);
        assert_eq!(requests[3], requests[4], "a second run with no login touches nothing");
    }
}

#[test]
fn logins_side_by_side_do_not_share_a_session() {
    let (home, site) = (Home::new(""), shop());
    let runs = [(); 2].map(|()| Run::start(&home, &REPLAY));
    let clients = [("alice", 0), ("bob", 0), ("carol", 1)]
        .map(|(name, run)| (name, visit(&runs[run], &site)));
    for (name, client) in &clients {
        client.request("POST", &site.url("/login"), name.as_bytes());
    }
    for (name, client) in &clients {
        assert_eq!(account(client, &site), *name);
    }
    _ = runs.map(Run::end);
}

#[test]
fn a_run_with_several_sessions_is_replayed_whole() {
    let (home, site) = (Home::new(""), shop());
    let crawl = || {
        let run = Run::start(&home, &REPLAY);
        for item in 0..3 {
            assert_eq!(visit(&run, &site).get(&site.url(&format!("/{item}"))).status(), 200);
        }
        run.end();
        site.pages().len()
    };
    assert_eq!([crawl(), crawl()], [6, 6]);
}
