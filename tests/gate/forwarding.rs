use std::io::Write;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use crate::robots::NO_CART;
use crate::support::*;

#[test]
fn every_form_that_real_clients_send_is_judged() {
    let gate = Gate::start("");
    let (plain, secure) = (Site::with_robots("http", NO_CART), Site::with_robots("https", NO_CART));
    let (port, tls_port) = (plain.address.port(), secure.address.port());
    let client = gate.client();
    for (path, status) in [("/a", 200), ("/cart/1", 403)] {
        let inner = format!(
            "GET {path} HTTP/1.1\r\nHost: site.test\r\nProxy-Connection: Keep-Alive\r\n\r\n"
        );
        for connect in ["HTTP/1.0\r\n", "HTTP/1.1\r\nHost: site.test\r\nConnection: close\r\n"] {
            // Plain HTTP in a tunnel, sent without waiting for the tunnel.
            let mut wire = client.connect();
            assert_eq!(
                wire.send(format!("CONNECT site.test:{port} {connect}\r\n{inner}"))
                    .read_head()
                    .unwrap()
                    .status(),
                200
            );
            assert_eq!(wire.read().unwrap().status(), status);
        }
        assert_eq!(
            client.connect().ask(format!("GET {} HTTP/1.1\r\n\r\n", secure.url(path))).status(),
            status
        );
        assert_eq!(
            client.connect().ask(format!("GET {} HTTP/1.0\r\n\r\n", plain.url(path))).status(),
            status
        );
        assert_eq!(client.get(&secure.url_at("127.0.0.1", path)).status(), status);
    }
    let odd = client.connect().ask(format!(
        "GET http://SITE.test.:{port}/a/../%7Eb?q=%2f#frag HTTP/1.1\r\nHost: x\r\n\r\n"
    ));
    assert_eq!(odd.text(), "page /%7Eb?q=%2f");
    assert_eq!(
        plain.log().last().unwrap().request.header("host").unwrap(),
        format!("site.test:{port}")
    );

    let mut tunnel = client.tls_tunnel(&format!("site.test:{tls_port}")).unwrap();
    assert_eq!(
        tunnel.ask("GET /a HTTP/1.1\r\nHost: other.test\r\n\r\n").outcome(),
        "421 bad_request"
    );
    assert_eq!(
        client.connect().ask("GET /a HTTP/1.1\r\nHost: site.test\r\n\r\n").outcome(),
        "400 bad_request"
    );
}

#[test]
fn headers_keep_their_case_and_order_and_hop_by_hop_ones_stop() {
    let gate = Gate::start("");
    let site = Site::with_pages("http", |_| {
        respond(
            "200 Fine\r\nETag: \"1\"\r\nCrawlgate-Refusal: forged\r\nConnection: x-hop\r\nX-Hop: 1\r\nKeep-Alive: timeout=5",
            "",
        )
    });
    let client = gate
        .client()
        .as_crawler("name:secret")
        .with("Connection: x-mine")
        .with("zz-lower: 1")
        .with("X-Mine: 1");
    let answer =
        client.with("Upgrade: h2c").with("X-UPPER: 2").with("accept: */*").get(&site.url("/"));
    let host = format!("Host: site.test:{}", site.address.port());
    assert_eq!(
        site.pages()[0].request.head,
        ["GET / HTTP/1.1", &host, "zz-lower: 1", "X-UPPER: 2", "accept: */*"]
    );
    assert_eq!(answer.head[..2], ["HTTP/1.1 200 Fine", "ETag: \"1\""]);
    assert_eq!(
        ["crawlgate-refusal", "x-hop", "keep-alive"].map(|name| answer.header(name)),
        [None; 3]
    );

    Gate::start("network.via = true").get(&site.url("/"));
    assert_eq!(site.pages()[1].request.header("via"), Some("1.1 crawlgate"));
}

#[test]
fn bodies_cross_byte_for_byte_and_connections_are_reused() {
    let gate = Gate::start("pacing.default_delay = '50ms'");
    let body: Vec<u8> = (0..10_000_000u32).map(|at| (at % 251) as u8).collect();
    for scheme in ["http", "https"] {
        let site = Site::with_pages(scheme, |seen| ok(&seen.request.body));
        assert!(gate.client().request("POST", &site.url("/"), &body).body == body);
    }
    let site = Site::with_pages("http", |seen| ok(&seen.request.body));
    let mut wire = gate.client().connect();
    for _ in 0..3 {
        let chunked = format!(
            "PUT {} HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nab\r\n1\r\nc\r\n0\r\n\r\n",
            site.url("/")
        );
        assert_eq!(wire.ask(chunked).text(), "abc");
        assert_eq!(wire.ask(format!("GET {} HTTP/1.1\r\n\r\n", site.url("/"))).status(), 200);
    }
    assert!(site.pages().chunks(2).all(|pair| pair[0].connection == pair[1].connection));
}

#[test]
fn nothing_that_one_site_says_carries_over_to_the_next_exchange() {
    let gate = Gate::start("");
    let odd = Site::start("127.0.0.1:0", None, |seen, wire| {
        wire.send(match seen.path() {
            "/twice" => [ok("first"), ok("unasked")].concat(),
            "/old" => {
                b"HTTP/1.0 200 OK\r\nConnection: keep-alive\r\nContent-Length: 0\r\n\r\n".into()
            }
            _ => ok(""),
        });
        true
    });
    let plain = Site::with_robots("http", "");
    // One connection, and so one worker.
    let mut wire = gate.client().connect();
    let mut get = |url: String| wire.ask(format!("GET {url} HTTP/1.1\r\n\r\n")).text();
    for (path, text) in [("/", ""), ("/twice", "first"), ("/old", ""), ("/", "")] {
        assert_eq!(get(odd.url(path)), text);
        assert_eq!(get(plain.url_at("other.test", "/a")), "page /a");
    }
    assert!(plain.log().iter().all(|it| it.connection == 0 && it.request.word(2) == "HTTP/1.1"));
    let connections: Vec<_> = odd.pages().iter().map(|seen| seen.connection).collect();
    assert_eq!(connections, [0, 0, 1, 1]);
}

#[test]
fn a_body_streams_and_only_as_fast_as_the_client_reads() {
    const CHUNK: usize = 1 << 20;
    let (gate, written) = (Gate::start(""), Arc::new(AtomicUsize::new(0)));
    let counter = written.clone();
    let site = Site::start("127.0.0.1:0", None, move |seen, wire| {
        if seen.path() == "/robots.txt" {
            wire.send(ok(""));
            return true;
        }
        wire.send("HTTP/1.1 200 OK\r\n\r\n");
        while counter.fetch_add(1, Relaxed) < 1000
            && wire.0.get_mut().write_all(&[b'x'; CHUNK]).is_ok()
        {}
        false
    });
    let mut wire = gate.client().start("GET", &site.url("/big")).unwrap();
    assert_eq!(wire.read_head().unwrap().status(), 200);
    std::thread::sleep(Duration::from_secs(1));
    assert!(written.load(Relaxed) < 100, "{} MiB were taken from the site", written.load(Relaxed));
}

#[test]
fn a_body_cut_short_is_not_passed_off_as_whole() {
    let gate = Gate::start("");
    let answers =
        ["Content-Length: 9\r\n\r\nhalf", "Transfer-Encoding: chunked\r\n\r\n4\r\nhalf\r\n"];
    for (scheme, rest) in
        ["http", "https"].into_iter().flat_map(|scheme| answers.map(|it| (scheme, it)))
    {
        let site = Site::with_pages(scheme, move |_| {
            format!("HTTP/1.1 200 OK\r\nConnection: close\r\n{rest}").into()
        });
        assert!(gate.client().start("GET", &site.url("/")).unwrap().read().is_err());
    }
    assert!(gate.home.records(4).iter().all(|record| record["reason"] == "upstream_failed"));
}

#[test]
fn only_a_safe_request_is_repeated_when_a_reused_connection_dies() {
    let gate = Gate::start("");
    for (method, outcome, tries) in [("GET", "200", 2), ("POST", "502 upstream_failed", 1)] {
        let has_died = std::sync::atomic::AtomicBool::new(false);
        let site = Site::answering("http", move |seen| {
            let dies =
                seen.path() == "/a" && !has_died.swap(true, std::sync::atomic::Ordering::Relaxed);
            if dies { Vec::new() } else { ok("") }
        });
        assert_eq!(gate.client().request(method, &site.url("/a"), b"").outcome(), outcome);
        assert_eq!(site.pages().len(), tries);
    }
}

#[test]
fn a_silent_site_times_out() {
    let gate = Gate::start("network.read_timeout = '1s'");
    let (_keep_silent, released) = mpsc::channel::<()>();
    let released = Mutex::new(released);
    let site = Site::with_pages("http", move |_| {
        released.lock().unwrap().recv().map(|()| ok("")).unwrap_or_default()
    });
    assert_eq!(gate.get(&site.url("/")).outcome(), "504 upstream_timeout");
}

#[test]
fn a_site_with_an_untrusted_certificate_gets_nothing() {
    let gate = Gate::start("tls.extra_roots = []");
    let site = Site::with_robots("https", "");
    let refusal = gate.get(&site.url("/"));
    assert_eq!(refusal.outcome(), "403 robots_unreachable");
    assert!(refusal.text().contains("certificate") && refusal.text().contains("tls.extra_roots"));
    assert!(site.log().is_empty());
}

#[test]
fn a_client_that_rejects_the_ca_is_told_how_to_trust_it() {
    let gate = Gate::start("");
    let client = Client { ca: gate.home.path("test-ca.pem"), ..gate.client() };
    assert!(client.start("GET", "https://site.test:443/").unwrap().read().is_err());
    assert!(gate.wait_for_log("does not trust the gate's CA").contains("crawlgate env"));
}
