//! Limits, odd peers, and what is left of a crash.

use std::io::Write;
use std::process::Command;
use std::time::Duration;

use crate::protocols::http2_sender;
use crate::robots::NO_CART;
use crate::support::*;

/// `/endless` never ends.
fn firehose(tls: Option<rustls::ServerConfig>) -> Site {
    Site::start("127.0.0.1:0", tls, |seen, wire| {
        if seen.path() != "/endless" {
            return !wire.send(ok("")).is_closed();
        }
        wire.send("HTTP/1.1 200 OK\r\n\r\n");
        while wire.0.get_mut().write_all(&[b'x'; 1 << 16]).is_ok() {}
        false
    })
}

const ONE_AT_A_TIME: &str = "pacing.max_in_flight = 1\nnetwork.read_timeout = '1s'";

#[test]
fn a_client_that_stops_reading_or_sending_does_not_keep_the_slot() {
    let (gate, site) = (Gate::start(ONE_AT_A_TIME), firehose(None));
    let mut deaf = gate.client().start("GET", &site.url("/endless")).unwrap();
    deaf.read_head().unwrap();
    let _mute = gate.client().with("Content-Length: 9").start("POST", &site.url("/a"));
    assert_eq!(gate.get(&site.url("/next")).status(), 200);
}

#[tokio::test(flavor = "multi_thread")]
async fn nor_does_an_http2_stream_that_is_not_read() {
    let (gate, site) = (Gate::start(ONE_AT_A_TIME), firehose(Some(TestCa::shared().server())));
    let mut sender = http2_sender(&gate.client(), site.address.port()).await;
    let _unread = sender
        .send_request(hyper::Request::get(site.url("/endless")).body(Default::default()).unwrap())
        .await
        .unwrap();
    assert_eq!(gate.get(&site.url("/next")).status(), 200);
}

#[test]
fn past_its_connections_the_gate_says_so_and_recovers() {
    let (home, site) = (Home::new(""), Site::with_robots("http", ""));
    let mut command = Command::new("sh");
    command
        .args([
            "-c",
            "ulimit -n 256 && exec \"$0\" serve --config gate.toml",
            env!("CARGO_BIN_EXE_crawlgate"),
        ])
        .current_dir(home.path(""));
    let gate = Gate::spawn(&home, command);
    // More than it has descriptors, so that accepting fails too.
    let idle: Vec<_> = (0..300).map(|_| gate.client().socket()).collect();
    assert_eq!(gate.get(&site.url("/")).outcome(), "503 overloaded");
    drop(idle);
    eventually("recovery", || (gate.get(&site.url("/")).status() == 200).then_some(()));
}

#[test]
fn headers_are_taken_up_to_their_limit() {
    let (gate, site) = (Gate::start(""), Site::with_robots("http", ""));
    let with = |length| {
        gate.client()
            .with(&format!("Big: {}", "a".repeat(length)))
            .get(&site.url(&format!("/{}", "a".repeat(32_000))))
            .outcome()
    };
    assert_eq!([with(65_000), with(66_000)], ["200", "431 bad_request"]);
}

#[test]
fn no_framing_puts_a_second_request_where_one_was_judged() {
    let (gate, site) = (Gate::start(""), Site::with_robots("http", NO_CART));
    let hidden = "GET /cart/1 HTTP/1.1\r\nHost: site.test\r\n\r\n";
    let length = hidden.len();
    for framing in [
        format!("Content-Length: 0\r\nContent-Length: {length}\r\n\r\n{hidden}"),
        format!(
            "Content-Length: {}\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n{hidden}",
            length + 5
        ),
        format!(
            "Transfer-Encoding: chunked\r\nContent-Length: 4\r\n\r\n{length:x}\r\n{hidden}\r\n0\r\n\r\n"
        ),
        format!("Transfer-Encoding: chunked, identity\r\n\r\n0\r\n\r\n{hidden}"),
        format!("Transfer-Encoding : chunked\r\n\r\n0\r\n\r\n{hidden}"),
        format!("Transfer-Encoding: chunked\r\n\r\nzz\r\n{hidden}"),
        format!("Transfer-Encoding: chunked\r\n\r\n1;a\nX\r\n0\r\n\r\n{hidden}"),
        format!("Connection: content-length\r\nContent-Length: {length}\r\n\r\n{hidden}"),
        format!(
            "Connection: transfer-encoding\r\nTransfer-Encoding: chunked\r\n\r\n{length:x}\r\n{hidden}\r\n0\r\n\r\n"
        ),
    ] {
        for method in ["GET", "POST"] {
            _ = gate
                .client()
                .connect()
                .send(format!("{method} {} HTTP/1.1\r\n{framing}", site.url("/a")))
                .read();
        }
    }
    assert_eq!(gate.get(&site.url("/last")).text(), "page /last");
    assert!(site.paths().iter().all(|path| !path.contains("cart")), "{:?}", site.paths());
}

#[test]
fn a_robots_txt_that_is_endless_or_swollen_is_cut_and_one_that_drips_times_out() {
    let gate = Gate::start("robots = { timeout = '3s', hold = '0s' }");
    let swollen = [gzip(NO_CART), gzip([b'\n'; 1 << 20]).repeat(900)].concat();
    let site_that = |pause, start: Vec<u8>| {
        Site::start("127.0.0.1:0", None, move |_, wire| {
            wire.send(&start);
            while wire
                .0
                .get_mut()
                .write_all(&b"# more\n".repeat(if pause > 0 { 1 } else { 9000 }))
                .is_ok()
            {
                std::thread::sleep(Duration::from_millis(pause));
            }
            false
        })
    };
    let open_ended = format!("HTTP/1.1 200 OK\r\n\r\n{NO_CART}").into_bytes();
    for (site, outcome) in [
        (site_that(0, open_ended.clone()), "403 robots_disallow"),
        (site_that(9, respond("200 OK\r\nContent-Encoding: gzip", swollen)), "403 robots_disallow"),
        (site_that(9, open_ended), "403 robots_unreachable"),
    ] {
        assert_eq!(gate.get(&site.url("/cart/1")).outcome(), outcome);
    }
}

#[test]
fn a_file_of_wildcards_is_judged_rightly_off_the_request_threads() {
    let rules: String =
        (0..20_000u32).map(|number| format!("Disallow: /*{number:b}2*x\n")).collect();
    let (gate, site) =
        (Gate::start(""), Site::with_robots("http", &format!("User-agent: *\n{rules}")));
    let long = "01".repeat(2000);
    assert_eq!(
        ["x2", "2x"].map(|end| gate.get(&site.url(&format!("/{long}{end}"))).status()),
        [200, 403]
    );
}

#[test]
fn a_newer_state_directory_is_refused_untouched_and_a_damaged_database_is_set_aside() {
    let home = Home::new("");
    std::fs::create_dir(home.path("state")).unwrap();
    let names = || {
        home.path("state")
            .read_dir()
            .unwrap()
            .map(|it| it.unwrap().file_name().into_string().unwrap())
            .collect::<Vec<_>>()
    };
    home.write("state/format", "2\n");
    for command in [&["serve"][..], &["log"], &["run", "true"]] {
        assert!(home.run(command).err.contains("upgrade it"));
    }
    assert_eq!(names(), ["format"]);

    home.write("state/format", "1\n");
    home.write("state/state.db", "not a database, but somebody may want to know what it is");
    let gate = home.serve();
    gate.wait_for_log("is damaged");
    let aside = names().into_iter().find(|name| name.contains("damaged")).unwrap();
    assert!(
        std::fs::read_to_string(home.path("state").join(aside))
            .unwrap()
            .starts_with("not a database")
    );
    assert_eq!(gate.get(&Site::with_robots("http", "").url("/")).status(), 200);
}

/// tests/formats/README.md says what is in it.
#[test]
fn a_state_directory_of_format_1_opens_whole() {
    let home = Home::new(
        "pacing.max_wait = '0s'\nrobots = { when_unreachable = 'last-copy', hold = '0s' }\njournal.max_age = '36500d'",
    );
    home.copy_state_of_format(1);
    let records = home.records(3);
    assert!(
        home.run(&["log", records[1]["id"].as_str().unwrap()])
            .success()
            .out
            .contains(">     2  Disallow: /cart/")
    );

    let ca = std::fs::read(home.path("state/ca.pem")).unwrap();
    let gate = home.serve();
    assert_eq!(gate.admin("GET /ca.pem", "").body, ca);
    // Its cache had keys that cannot be trusted, so the page has to wait for the site's delay.
    assert_eq!(gate.get("http://site.test:9/kept").outcome(), "429 wait_exceeded");
    assert_eq!(home.run(&["cache", "--json"]).success().json_lines()[0]["entries"], 0);
    assert_eq!(
        ["/cart/1", "/new"].map(|path| gate.get(&format!("http://site.test:9{path}")).outcome()),
        ["403 robots_disallow", "429 wait_exceeded"]
    );
}

#[test]
fn a_hang_up_is_seen_behind_stray_bytes() {
    let (gate, site) = (Gate::start(""), Site::with_robots("http", crate::pacing::HOURLY));
    gate.get(&site.url("/a"));
    let mut wire = gate.client().connect();
    wire.send(format!("POST {} HTTP/1.1\r\nContent-Length: 1\r\n\r\nx\r\n", site.url("/b")));
    gate.wait_for_queue(1);
    drop(wire);
    assert_eq!(gate.home.records(2)[1]["reason"], "abandoned");
}

#[test]
fn a_client_that_knows_no_chunks_can_still_tell_a_cut_body() {
    let site = Site::with_pages("http", |_| {
        b"HTTP/1.1 200 OK\r\nConnection: close\r\nTransfer-Encoding: chunked\r\n\r\n4\r\nhalf\r\n"
            .into()
    });
    assert!(
        Gate::start("")
            .client()
            .connect()
            .send(format!("GET {} HTTP/1.0\r\n\r\n", site.url("/")))
            .read()
            .is_err()
    );
}

#[test]
fn a_robots_redirect_does_not_reach_a_denied_site() {
    let (gate, denied) = (
        Gate::start("robots.hold = '0s'\nsite = [{ hosts = ['other.test'], deny = 'no' }]"),
        Site::with_robots("http", ""),
    );
    let redirect = format!("302 Found\r\nLocation: {}", denied.url_at("other.test", "/"));
    assert_eq!(
        gate.get(&Site::answering("http", move |_| respond(&redirect, "")).url("/")).outcome(),
        "403 robots_unreachable"
    );
    assert!(denied.log().is_empty());
}

#[test]
fn a_robots_txt_that_tls_shows_to_be_cut_is_not_believed() {
    let gate = Gate::start("robots.hold = '0s'");
    for (rest, outcome) in
        [("Disal", "403 robots_unreachable"), ("Disallow: /a\n", "403 robots_disallow")]
    {
        let site = Site::answering("https", move |_| {
            format!("HTTP/1.0 200 OK\r\n\r\nUser-agent: *\n{rest}").into()
        });
        assert_eq!(gate.get(&site.url("/a")).outcome(), outcome);
    }
}

#[test]
fn a_response_head_is_taken_up_to_its_limit() {
    let site = Site::with_pages("http", |seen| {
        respond(&format!("200 OK\r\nBig: {}", "a".repeat(seen.path()[1..].parse().unwrap())), "")
    });
    let gate = Gate::start("");
    assert_eq!(["/260000", "/263000"].map(|path| gate.get(&site.url(path)).status()), [200, 502]);
}
