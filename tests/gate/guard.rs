use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::support::*;

#[test]
fn a_private_address_is_refused_in_every_spelling_and_the_refusal_names_the_flag() {
    let (gate, site) = (Gate::start("network.allow_private = []"), Site::with_robots("http", ""));
    for host in
        ["site.test", "127.0.0.1", "0x7f.1", "2130706433", "[::ffff:127.0.0.1]", "localhost"]
    {
        for path in ["/", "/robots.txt"] {
            let refusal = gate.get(&site.url_at(host, path));
            assert_eq!(refusal.outcome(), "403 private_address", "{host}");
            assert!(refusal.text().contains("--allow-private"));
        }
    }
    assert!(site.log().is_empty());
}

#[test]
fn a_robots_redirect_cannot_lead_inside() {
    let gate = Gate::start("network.allow_private = ['127.0.0.1']\nrobots.hold = '0s'");
    let inside = Site::start("127.0.0.1:0", None, |_, _| false);
    let location = inside.url_at("127.0.0.2", "/");
    let site = Site::answering("http", move |_| {
        respond(&format!("302 Found\r\nLocation: {location}"), "")
    });
    let refusal = gate.get(&site.url("/"));
    assert_eq!(refusal.outcome(), "403 robots_unreachable");
    assert!(refusal.text().contains("127.0.0.2 is a loopback address"), "{}", refusal.text());
}

#[test]
fn a_copy_fetched_with_allow_private_is_no_way_in_without_it() {
    let (home, site) = (
        Home::new("network.allow_private = []"),
        Site::with_robots("http", "User-agent: *\nDisallow: /x"),
    );
    assert_eq!(
        Gate::spawn(&home, home.command(&["serve", "--allow-private"]))
            .get(&site.url("/"))
            .status(),
        200
    );
    let gate = home.serve();
    assert_eq!(
        ["/", "/x", "/robots.txt"].map(|path| gate.get(&site.url(path)).outcome()),
        ["403 private_address"; 3]
    );
}

#[test]
fn the_gate_never_dials_itself() {
    let gate = Gate::start("");
    assert_eq!(
        gate.get(&format!("http://{}/ca.pem", gate.address)).outcome(),
        "403 private_address"
    );
}

#[test]
fn an_answer_is_kept_for_its_ttl_and_an_unknown_name_is_named() {
    let gate = Gate::start(&name_server([(1, 255)]));
    let site = Site::answering("http", |_| respond("200 OK\r\nConnection: close", ""));
    assert_eq!([(); 3].map(|()| gate.get(&site.url_at("kept.test", "/")).status()), [200; 3]);
    assert!(
        gate.get(&site.url_at("unknown.test", "/"))
            .text()
            .contains("DNS has no address for unknown.test")
    );
}

#[test]
fn a_name_that_changes_its_answer_is_checked_again() {
    let gate =
        Gate::start(&(name_server([(1, 0), (2, 255)]) + "network.allow_private = ['127.0.0.1']"));
    let site = Site::answering("http", |_| respond("200 OK\r\nConnection: close", ""));
    assert_eq!(gate.get(&site.url_at("shifty.test", "/robots.txt")).status(), 200);
    std::thread::sleep(std::time::Duration::from_millis(10));
    assert_eq!(gate.get(&site.url_at("shifty.test", "/")).outcome(), "403 private_address");
}

#[test]
fn a_name_server_that_has_no_answers_for_a_while_is_recovered_from() {
    static IS_UP: AtomicBool = AtomicBool::new(false);
    let answers = std::iter::from_fn(|| IS_UP.load(Relaxed).then_some((1, 255)));
    let (gate, site) = (Gate::start(&name_server(answers)), Site::with_robots("http", ""));
    let url = site.url_at("late.test", "/");
    assert_eq!(gate.get(&url).outcome(), "403 robots_unreachable");
    IS_UP.store(true, Relaxed);
    eventually("recovery", || (gate.get(&url).status() == 200).then_some(()));
}
