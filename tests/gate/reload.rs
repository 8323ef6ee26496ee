use std::sync::{Arc, Barrier};

use rustix::process::Signal;

use crate::support::*;

#[test]
fn new_settings_reach_open_tunnels_and_waiting_requests_and_keep_the_clocks() {
    let (gate, site) =
        (Gate::start("pacing.default_delay = '10m'"), Site::with_robots("https", ""));
    let start = |host| gate.client().start("GET", &site.url_at(host, "/")).unwrap();
    let hosts = ["site.test", "other.test", "xn--bcher-kva.test"];
    let [mut tunnel, ..] = hosts.map(start).map(|mut wire| wire.read().map(|_| wire).unwrap());
    let [mut to_deny, mut to_hurry] = ["site.test", "other.test"].map(start);
    gate.wait_for_queue(2);

    gate.reconfigure("pacing.default_delay = '10m'\nsite = [{ hosts = ['site.test'], deny = 'asked to stop' }, { hosts = ['other.test'], delay = '0s' }]");
    assert_eq!(to_deny.read().unwrap().outcome(), "403 site_denied");
    assert_eq!(to_hurry.read().unwrap().status(), 200);
    assert_eq!(tunnel.ask("GET / HTTP/1.1\r\n\r\n").outcome(), "403 site_denied");
    assert_eq!(gate.client().with("Prefer: wait=0").get(&site.url_at(hosts[2], "/")).status(), 429);
}

#[test]
fn a_changed_password_ends_an_open_tunnels_welcome() {
    let (home, site) = (
        Home::new("crawler = [{ name = 'a', password_file = 'secret' }]"),
        Site::with_robots("https", ""),
    );
    home.write("secret", "old\r\n");
    let gate = home.serve();
    let mut tunnel = gate.client().as_crawler("a:old").start("GET", &site.url("/")).unwrap();
    assert_eq!(tunnel.read().unwrap().status(), 200);
    home.write("secret", "new");
    gate.wait_for_log("reloaded");
    assert_eq!(tunnel.ask("GET / HTTP/1.1\r\n\r\n").outcome(), "407 auth_required");
}

#[test]
fn a_host_that_stops_passing_through_loses_its_blind_tunnels() {
    let (gate, site) = (
        Gate::start("site = [{ hosts = ['site.test'], pass_through = true }]"),
        Site::with_robots("http", ""),
    );
    let mut tunnel =
        Wire::new(gate.client().tunnel(&format!("site.test:{}", site.address.port())).unwrap());
    gate.reconfigure("site = [{ hosts = ['site.test', 'other.test'], pass_through = true }]");
    assert_eq!(tunnel.ask("GET /a HTTP/1.1\r\n\r\n").text(), "page /a");
    gate.reconfigure("");
    assert!(tunnel.is_closed());
}

#[test]
fn a_bad_file_is_reported_and_the_old_settings_stay() {
    let gate = Gate::start("site = [{ hosts = ['site.test'], deny = 'no' }]");
    gate.signal(Signal::HUP);
    gate.wait_for_log("reloaded");
    gate.home.write("gate.toml", "\nmoed = 'report'");
    assert!(gate.wait_for_log("old settings stay").contains("line 2: unknown key `moed`"));
    assert_eq!(gate.get("http://site.test:80/").outcome(), "403 site_denied");
}

#[test]
fn an_answer_that_comes_after_a_regrouping_pauses_the_new_group() {
    let (gate, reloaded) = (Gate::start(""), Arc::new(Barrier::new(2)));
    let may_answer = reloaded.clone();
    let site = Site::with_pages("http", move |seen| {
        if seen.path() == "/slow" {
            may_answer.wait();
        }
        respond("429 Slow\r\nRetry-After: 900", "")
    });
    let mut slow = gate.client().start("GET", &site.url("/slow")).unwrap();
    eventually("the slow request", || site.pages().pop());
    gate.reconfigure("site = [{ hosts = ['site.test', 'other.test'], shared_pace = true }]");
    reloaded.wait();
    assert_eq!(slow.read().unwrap().status(), 429);
    gate.client().with("Prefer: wait=0").get(&site.url("/next"));
    assert_eq!(site.pages().len(), 1);
}
