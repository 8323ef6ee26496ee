//! Names and time zones on systems that are set up in other ways. Each gate gets files of its own.

use std::net::UdpSocket;
use std::process::Command;
use std::sync::{Arc, Mutex};

use crate::support::*;

#[derive(Clone, Copy, PartialEq)]
enum Server {
    /// Every name has 127.0.0.1, and no IPv6 address.
    Good,
    Refusing,
    DroppingAaaa,
    /// Every name has ::1 alone.
    Production,
}

/// Starts one on port 53 of 127.0.53.`number`. Returns its line for resolv.conf, and how many queries it has had.
fn serve_names(number: u8, server: Server) -> (String, Arc<Mutex<usize>>) {
    let socket = UdpSocket::bind(format!("127.0.53.{number}:53")).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    let count = Arc::new(Mutex::new(0));
    let queries = count.clone();
    std::thread::spawn(move || {
        let mut query = [0; 512];
        while let Ok((_, peer)) = socket.recv_from(&mut query) {
            *count.lock().unwrap() += 1;
            let (code, address) = match (server, asks_for_ipv4(&query)) {
                (Server::Refusing, _) => (5, None),
                (Server::DroppingAaaa, false) => continue,
                (Server::Production, false) => (0, Some("::1".parse().unwrap())),
                (Server::Production, true) | (_, false) => (0, None),
                (_, true) => {
                    // Later than a refusal.
                    std::thread::sleep(std::time::Duration::from_millis(50));
                    (0, Some([127, 0, 0, 1].into()))
                }
            };
            socket.send_to(&dns_answer(&query, code, address.map(|it| (it, 60))), peer).unwrap();
        }
    });
    (format!("nameserver 127.0.53.{number}\n"), queries)
}

/// `crawlgate` with each of the home's files or folders mounted over a path of the system's.
fn with_mounts(home: &Home, mounts: &[(&str, &str)], arguments: &str) -> Command {
    let mounts: String =
        mounts.iter().map(|(own, path)| format!("mount --bind {own} {path} && ")).collect();
    home.shell(&format!(
        r#"exec unshare --map-root-user --mount sh -c '{mounts}exec "$0" {arguments}' "$0""#
    ))
}

fn gate_with(settings: &str, resolv_conf: &str, hosts: &str) -> Gate {
    let home = Home::new(settings);
    // The system would wait longer for a dropped query than any test.
    home.write("resolv.conf", format!("{resolv_conf}options timeout:30 attempts:5\n"));
    home.write("hosts", hosts);
    Gate::spawn(
        &home,
        with_mounts(
            &home,
            &[("resolv.conf", "/etc/resolv.conf"), ("hosts", "/etc/hosts")],
            "serve",
        ),
    )
}

/// The settings for the system's resolver, and for asking the same servers directly.
fn both_ways(numbers: &[u8]) -> [String; 2] {
    let servers: Vec<_> = numbers.iter().map(|it| format!("127.0.53.{it}:53")).collect();
    ["network.nameservers = []".into(), format!("network.nameservers = {servers:?}")]
}

#[test]
#[ignore = "needs a namespace: tests/clients/run"]
fn a_name_resolves_with_an_underscore_past_a_refusal_and_with_no_answer_for_ipv6() {
    let site = Site::with_robots("http", "");
    let servers = [(1, Server::Refusing), (2, Server::Good), (3, Server::DroppingAaaa)];
    let lines = servers.map(|(number, server)| serve_names(number, server).0);
    for (numbers, resolv_conf) in [(&[1, 2][..], lines[..2].concat()), (&[3], lines[2].clone())] {
        for settings in both_ways(numbers) {
            let answer = gate_with(&settings, &resolv_conf, "")
                .get(&site.url_at("my_shop.example.test", "/"));
            assert_eq!(answer.status(), 200, "{settings} {resolv_conf}: {}", answer.text());
        }
    }
}

#[test]
#[ignore = "needs a namespace: tests/clients/run"]
fn a_name_in_the_hosts_file_is_never_asked_of_dns() {
    let (site, (line, queries)) =
        (Site::with_robots("http", ""), serve_names(4, Server::Production));
    for settings in both_ways(&[4]) {
        let gate = gate_with(&settings, &line, "127.0.0.1 shop.example.test\n");
        assert_eq!(gate.get(&site.url_at("shop.example.test", "/")).status(), 200);
    }
    assert_eq!(*queries.lock().unwrap(), 0);
}

#[test]
#[ignore = "needs a namespace: tests/clients/run"]
fn a_new_resolv_conf_is_noticed_and_an_answer_is_kept() {
    let site = Site::answering("http", |_| respond("200 OK\r\nConnection: close", ""));
    let gate = gate_with(
        "network.nameservers = []\nrobots.hold = '0s'",
        &serve_names(5, Server::Refusing).0,
        "",
    );
    assert!(
        gate.get(&site.url_at("a.example.test", "/"))
            .text()
            .contains("cannot look up a.example.test")
    );
    let (line, queries) = serve_names(6, Server::Good);
    gate.home.write("resolv.conf", line);
    assert_eq!(gate.get(&site.url_at("b.example.test", "/")).status(), 200);
    assert_eq!(*queries.lock().unwrap(), 2, "one of each kind, for two connections");
}

#[test]
#[ignore = "needs a namespace: tests/clients/run"]
fn a_time_zone_is_known_with_no_tzdata() {
    let home = Home::new("site = [{ hosts = ['site.test'], hours = '22:00-06:00 Europe/Berlin' }]");
    std::fs::create_dir(home.path("empty")).unwrap();
    let config = Ran::of(&mut with_mounts(&home, &[("empty", "/usr/share")], "config")).success();
    assert!(config.out.contains("Europe/Berlin"));
}
