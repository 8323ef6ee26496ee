use std::net::UdpSocket;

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

/// Answers each A query with the next of `answers`, as an address in 127.0.0.0/8 and a TTL.
fn name_server(answers: &'static [(u8, u8)]) -> String {
    let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    let settings = format!("network.nameservers = ['{}']\n", socket.local_addr().unwrap());
    std::thread::spawn(move || {
        let (mut query, mut answers) = ([0; 512], answers.iter());
        while let Ok((_, peer)) = socket.recv_from(&mut query) {
            let name_end = 12 + query[12..].iter().position(|&byte| byte == 0).unwrap();
            let answer = (query[name_end + 2] == 1).then(|| answers.next()).flatten();
            let record = answer.map(|&(last, ttl)| {
                vec![0xc0, 12, 0, 1, 0, 1, 0, 0, 0, ttl, 0, 4, 127, 0, 0, last]
            });
            let header = [0x81, 0x80, 0, 1, 0, u8::from(record.is_some()), 0, 0, 0, 0];
            socket
                .send_to(
                    &[&query[..2], &header, &query[12..name_end + 5], &record.unwrap_or_default()]
                        .concat(),
                    peer,
                )
                .unwrap();
        }
    });
    settings
}

#[test]
fn an_answer_is_kept_for_its_ttl_and_an_unknown_name_is_named() {
    let gate = Gate::start(&name_server(&[(1, 255)]));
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
        Gate::start(&(name_server(&[(1, 0), (2, 255)]) + "network.allow_private = ['127.0.0.1']"));
    let site = Site::answering("http", |_| respond("200 OK\r\nConnection: close", ""));
    assert_eq!(gate.get(&site.url_at("shifty.test", "/robots.txt")).status(), 200);
    std::thread::sleep(std::time::Duration::from_millis(10));
    assert_eq!(gate.get(&site.url_at("shifty.test", "/")).outcome(), "403 private_address");
}
