//! `crawlgate deny`.

use crate::support::*;

pub const DENY: [&str; 4] = ["deny", "site.test", "--why", "the owner asked"];

#[test]
fn it_stops_every_name_in_every_mode_through_a_crash_until_it_is_lifted() {
    let names = ["site.test", "www.site.test", "a.site.test", "api.site.test"];
    let home = Home::new(&(pinned(&names) + "mode = 'report'
        site = [{ hosts = ['a.site.test'], delay = '0s' }, { hosts = ['api.site.test'], pass_through = true }]"));
    let (gate, sites) = (home.serve(), ["http", "https"].map(|it| Site::with_robots(it, "")));
    home.run(&["deny", "WWW.Site.test.", "--why", "the owner asked", "--for", "7d"]).success();
    drop(gate);
    let gate = home.serve();
    for (site, name) in sites.iter().flat_map(|site| names.map(|name| (site, name))) {
        for refusal in ["/", "/robots.txt"].map(|path| gate.get(&site.url_at(name, path))) {
            assert_eq!(refusal.outcome(), "403 site_denied");
            assert!(refusal.text().contains("the owner asked"));
        }
        assert!(site.log().is_empty());
    }
    assert_eq!(gate.get(&sites[0].url_at("other.test", "/")).status(), 200);
    assert!(home.run(&["deny"]).success().out.starts_with("site.test  since 2"));
    assert!(
        home.run(&["deny", "--lift", "a.site.test"]).err.contains("denied as part of site.test")
    );
    home.run(&["deny", "--lift", "site.test"]).success();
    assert_eq!(gate.get(&sites[0].url("/")).status(), 200);
    assert_eq!(home.run(&["deny"]).success().out, "");
    let log = home.run(&["log", "--host", "site.test"]).out;
    assert!(log.contains("DENY") && log.contains("LIFT"), "{log}");
}

#[test]
fn it_cuts_what_is_under_way_and_turns_waiters_away() {
    let settings = "site = [{ hosts = ['api.site.test'], pass_through = true }]";
    let gate = Gate::start(&(pinned(&["api.site.test", "new.site.test"]) + settings));
    let site = Site::start("127.0.0.1:0", None, |seen, wire| {
        match (seen.host(), seen.path()) {
            ("site.test", "/robots.txt") => _ = wire.send(ok("")),
            (_, "/endless") => _ = wire.send("HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nstart"),
            _ => {}
        }
        true
    });
    let start = |host, path| gate.client().start("GET", &site.url_at(host, path)).unwrap();
    let mut tunnel =
        Wire::new(gate.client().tunnel(&format!("api.site.test:{}", site.address.port())).unwrap());
    let mut download = start("site.test", "/endless");
    download.read_head().unwrap();
    let (unanswered, unjudged) = (start("site.test", "/silent"), start("new.site.test", "/"));
    eventually("the site's requests", || (site.log().len() == 4).then_some(()));
    let queued = start("site.test", "/queued");
    gate.wait_for_queue(1);

    gate.home.run(&DENY).success();
    for mut wire in [unanswered, unjudged, queued] {
        assert_eq!(wire.read().unwrap().outcome(), "403 site_denied");
    }
    assert_eq!(download.read_exactly(9).unwrap_err().kind(), std::io::ErrorKind::UnexpectedEof);
    assert!(tunnel.is_closed());
    assert_eq!(site.log().len(), 4);
}

#[test]
fn it_needs_no_running_gate_and_ends_by_itself() {
    let (home, site) = (Home::new(""), Site::with_robots("http", ""));
    let check = || home.run(&["check", &site.url("/")]).code;
    home.run(&DENY).success();
    assert_eq!(check(), Some(1));
    home.run(&[&DENY[..], &["--for", "1s"]].concat()).success();
    eventually("its end", || (check() == Some(0)).then_some(()));
}

#[test]
fn a_damaged_list_keeps_the_gate_from_starting() {
    let home = Home::new("");
    assert!(home.serve().stop().success());
    home.write("state/denials.json", "[{");
    assert!(home.run(&["serve"]).err.contains("cannot read the denied domains in"));
}
