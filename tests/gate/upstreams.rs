//! Through other proxies. A second gate serves as one here; real Squid and SOCKS are in `clients`.

use std::net::TcpListener;
use std::time::{Duration, Instant};

use crate::robots::NO_CART;
use crate::running::Run;
use crate::support::*;

/// A proxy that relays every host, for one user.
pub fn exit() -> Gate {
    Gate::start(
        "crawler = [{ name = 'user', password = 'secret' }]\nsite = [{ hosts = ['*'], pass_through = true }]",
    )
}

pub fn url_of(exit: &Gate) -> String {
    format!("http://user:secret@{}", exit.address)
}

pub fn through(urls: &[String], more: &str) -> Gate {
    Gate::start(&format!(
        "{more}\nsite = [{{ hosts = ['*'], upstream = 'out' }}]\nupstream = [{{ name = 'out', urls = {urls:?} }}]"
    ))
}

#[test]
fn a_pool_shares_the_work_skips_the_dead_and_keeps_one_pace() {
    let exits = [exit(), exit()];
    let dead =
        format!("http://{}", TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap());
    let gate =
        through(&[dead, url_of(&exits[0]), url_of(&exits[1])], "pacing.default_delay = '100ms'");
    let (site, began) = (Site::with_robots("http", NO_CART), Instant::now());
    assert!(
        gate.client()
            .get_all((0..6).map(|page| site.url(&format!("/{page}"))))
            .iter()
            .all(|it| it.status() == 200)
    );
    assert_paced(&[&gate.home], began, &site.pages(), Duration::from_millis(100));
    assert!(site.log().iter().all(|seen| seen.request.header("proxy-authorization").is_none()));

    let relayed = exits.map(|exit| {
        let home = exit.home.clone();
        exit.stop();
        home.run(&["log", "--json"]).json_lines().len()
    });
    assert!(
        relayed[0] > 0 && relayed[1] > 0 && relayed[0] + relayed[1] == 7,
        "robots.txt goes the same way: {relayed:?}"
    );
    assert!(!gate.wait_for_log("failed").contains("secret"));
}

#[test]
fn https_goes_through_a_tunnel_and_is_still_judged() {
    let (exit, site) = (exit(), Site::with_robots("https", NO_CART));
    let gate = through(&[url_of(&exit)], "");
    assert_eq!(["/a", "/cart/1"].map(|path| gate.get(&site.url(path)).status()), [200, 403]);
    drop(gate);
    eventually("the tunnel's record", || {
        exit.home.run(&["log"]).out.contains("CONNECT").then_some(())
    });
}

#[test]
fn a_proxy_may_itself_be_reached_over_tls() {
    let proxy = Site::with_robots("https", "");
    let gate = through(&[proxy.url_at("user:secret@other.test", "")], "");
    assert_eq!(gate.get("http://site.test:81/a").text(), "page http://site.test:81/a");
    assert_eq!(
        proxy.log()[0].request.header("proxy-authorization"),
        Some("Basic dXNlcjpzZWNyZXQ=")
    );
}

#[test]
fn an_upstreams_own_refusal_is_reported_as_its_own_and_nothing_goes_direct() {
    let exit = exit();
    let gate = through(&[url_of(&exit).replace("secret", "wrong")], "robots.hold = '0s'");
    for scheme in ["http", "https"] {
        let site = Site::with_robots(scheme, "");
        let refusal = gate.get(&site.url("/"));
        assert_eq!(refusal.outcome(), "403 robots_unreachable");
        assert!(refusal.text().contains(&format!(
            "the upstream proxy http://{} failed: it answered 407",
            exit.address
        )));
        assert!(site.log().is_empty());
    }
    let squid_like = Site::answering("http", |seen| match seen.path().ends_with("/robots.txt") {
        true => ok(""),
        false => respond("503 Down\r\nX-Squid-Error: ERR_CONNECT_FAIL", ""),
    });
    let gate = through(&[squid_like.url("")], "pacing.max_wait = '0s'");
    assert_eq!(
        [(); 2].map(|()| gate.get("http://site.test:81/").outcome()),
        ["502 upstream_failed"; 2],
        "and it pauses nothing"
    );
}

#[test]
fn a_plea_to_slow_down_pauses_the_host_whoever_marked_it() {
    let proxy = Site::answering("http", |seen| match seen.path().ends_with("/robots.txt") {
        true => ok(""),
        false => respond("429 Slow\r\nProxy-Status: cdn; error=http_request_denied", ""),
    });
    let gate = through(&[proxy.url("")], "pacing.max_wait = '0s'");
    assert_eq!(
        [(); 2].map(|()| gate.get("http://site.test:81/").outcome()),
        ["429", "429 wait_exceeded"]
    );
}

#[test]
fn the_guard_still_sees_addresses_and_pinned_names() {
    let proxy = Site::with_robots("http", "");
    let gate = through(&[proxy.url("")], "network.allow_private = []");
    for host in ["127.0.0.1", "site.test", "localhost"] {
        assert_eq!(gate.get(&format!("http://{host}:81/")).outcome(), "403 private_address");
    }
    assert!(proxy.log().is_empty());
}

#[test]
fn a_crawler_has_its_own_way_out() {
    let (proxy, site) =
        (Site::answering("http", |_| ok("by proxy")), Site::with_robots("http", ""));
    let gate = Gate::start(&format!(
        "crawler = [{{ name = 'abroad', upstream = 'out' }}]\nupstream = [{{ name = 'out', urls = ['{}'] }}]",
        proxy.url("")
    ));
    assert_eq!(gate.get(&site.url("/")).text(), "page /");
    assert_eq!(gate.client().as_crawler("abroad:x").get(&site.url("/")).text(), "by proxy");
}

#[test]
fn a_proxy_in_a_runs_environment_becomes_its_upstream_unless_it_is_this_gate() {
    let (proxy, site) =
        (Site::answering("http", |_| ok("by proxy")), Site::with_robots("http", ""));
    let gate = Gate::start("");
    for (variable, text) in
        [(proxy.url(""), "by proxy"), (format!("http://{}", gate.address), "page /")]
    {
        let mut command = gate.home.command(&["run"]);
        command.env("HTTPS_PROXY", variable);
        let run = Run::of(&gate.home, command);
        assert_eq!(run.client.get(&site.url("/")).text(), text);
        run.end();
    }
}

#[test]
fn a_run_inside_a_run_keeps_the_way_out() {
    let (home, proxy) = (Home::new(""), Site::answering("http", |_| ok("by proxy")));
    let mut command = home.command(&["run", "--", env!("CARGO_BIN_EXE_crawlgate"), "run"]);
    command.env("http_proxy", proxy.url(""));
    let run = Run::of(&home, command);
    assert_eq!(run.client.get("http://site.test:81/").text(), "by proxy");
    run.end();
}
