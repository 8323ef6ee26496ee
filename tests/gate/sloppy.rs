//! Sites and clients that bend HTTP.

use std::io::{Read, Write};
use std::net::TcpListener;

use http_body_util::BodyExt;
use hyper::Request;

use crate::protocols::http2_sender;
use crate::support::*;

/// The status, the bytes that came, and whether the body ended whole.
async fn get_by_http2(gate: &Gate, site: &Site, path: &str) -> (u16, Vec<u8>, bool) {
    let mut sender = http2_sender(&gate.client(), site.address.port()).await;
    let request = Request::get(site.url(path)).body(Default::default()).unwrap();
    let (head, mut body) = sender.send_request(request).await.unwrap().into_parts();
    let mut bytes = Vec::new();
    loop {
        match body.frame().await {
            Some(Ok(frame)) => bytes.extend(frame.into_data().unwrap()),
            end => return (head.status.as_u16(), bytes, end.is_none()),
        }
    }
}

const SLOPPY_CHUNKED: [&str; 6] = [
    "chunked, chunked",
    "chunked\r\nTransfer-Encoding: Chunked",
    "identity, chunked",
    "chunked,",
    "chunked, identity",
    "chunked\r\nTransfer-Encoding: identity",
];

#[tokio::test]
async fn chunked_is_decoded_once_however_it_is_spelled() {
    let gate = Gate::start("");
    for coding in SLOPPY_CHUNKED {
        let site = Site::with_pages("https", move |seen| {
            let (close, chunks) = match seen.request.word(1) {
                "/long" => ("", "2\r\nhi\r\n".repeat(100_000) + "0\r\n\r\n"),
                "/cut" => ("Connection: close\r\n", "2\r\nhi\r\n".into()),
                _ => ("", "2\r\nhi\r\n0\r\n\r\n".into()),
            };
            format!("HTTP/1.1 200 OK\r\n{close}Transfer-Encoding: {coding}\r\n\r\n{chunks}").into()
        });
        assert_eq!(get_by_http2(&gate, &site, "/").await, (200, b"hi".into(), true), "{coding}");
        assert_eq!(
            get_by_http2(&gate, &site, "/cut").await,
            (200, b"hi".into(), false),
            "{coding}"
        );
        let long = gate.get(&site.url("/long"));
        assert_eq!(
            (long.header("transfer-encoding"), long.text().len()),
            (Some("chunked"), 200_000)
        );
    }
}

#[test]
fn chunk_sizes_are_never_read_as_part_of_robots_txt() {
    let gate = Gate::start("robots.hold = '0s'");
    for coding in SLOPPY_CHUNKED.into_iter().chain(["chunked, gzip", "chunked;", "chunked, \u{e9}"])
    {
        let site = Site::answering("http", move |_| {
            let head =
                format!("HTTP/1.1 200 OK\r\nConnection: close\r\nTransfer-Encoding: {coding}");
            format!("{head}\r\n\r\n12\r\nUser-agent: *\nDisa\r\n7\r\nllow: /\r\n0\r\n\r\n").into()
        });
        let text = gate.get(&site.url("/secret")).text();
        let cause = if SLOPPY_CHUNKED.contains(&coding) {
            "Disallow: /"
        } else {
            "its Transfer-Encoding has"
        };
        assert!(text.contains(cause), "{text}");
        assert!(site.paths().iter().all(|it| it == "/robots.txt"));
    }
}

#[tokio::test]
async fn http2_clients_get_no_framing_header_that_means_nothing() {
    let gate = Gate::start("");
    let site = Site::with_pages("https", |seen| match seen.request.word(1) {
        "/204" => "HTTP/1.1 204 No Content\r\nContent-Length: 5\r\n\r\n".into(),
        _ => "HTTP/1.1 200 OK\r\nConnection: close\r\nTransfer-Encoding: none\r\n\r\nhi".into(),
    });
    let mut sender = http2_sender(&gate.client(), site.address.port()).await;
    let request = Request::get(site.url("/204")).body(Default::default()).unwrap();
    let answer = sender.send_request(request).await.unwrap();
    assert_eq!((answer.status().as_u16(), answer.headers().get("content-length")), (204, None));
    assert_eq!(get_by_http2(&gate, &site, "/").await, (200, b"hi".into(), true));
}

#[tokio::test]
async fn a_site_whose_http2_answers_carry_upgrade_gets_http1_from_then_on() {
    let mut tls = TestCa::shared().server();
    tls.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
    let site = Site::start("127.0.0.1:0", Some(tls), |seen, wire| {
        if seen.request.word(0) != "PRI" {
            wire.send(ok(""));
            return true;
        }
        let frame = |kind, flags, stream, payload: &[u8]| {
            [&[0, 0, payload.len() as u8, kind, flags, 0, 0, 0, stream], payload].concat()
        };
        wire.read_exactly("SM\r\n\r\n".len()).unwrap();
        wire.send(frame(4, 0, 0, &[]));
        while let Ok(head) = wire.read_exactly(9) {
            wire.read_exactly(usize::from(head[1]) << 8 | usize::from(head[2])).unwrap();
            if head[3] == 1 {
                wire.send(frame(1, 5, head[8], b"\x88\x00\x07upgrade\x02h2"));
            }
        }
        false
    });
    let gate = Gate::start("");
    for path in ["/a", "/b"] {
        assert_eq!(get_by_http2(&gate, &site, path).await.0, 200);
    }
    assert_eq!(site.paths(), ["*", "/robots.txt", "/a", "/b"]);
}

#[tokio::test]
async fn a_short_body_arrives_as_its_head_its_bytes_and_then_the_cut() {
    let gate = Gate::start("");
    for (framing, body) in
        [("Content-Length: 9", "start"), ("Transfer-Encoding: chunked", "5\r\nstart\r\nzz\r\n")]
    {
        let answer = move |_: &Seen| {
            format!("HTTP/1.1 200 OK\r\nConnection: close\r\n{framing}\r\n\r\n{body}").into()
        };
        let [plain, secure] = ["http", "https"].map(|scheme| Site::with_pages(scheme, answer));
        for url in (0..10).flat_map(|_| [plain.url("/"), secure.url("/")]) {
            let mut wire = gate.client().start("GET", &url).unwrap();
            assert_eq!(wire.read_head().unwrap().status(), 200);
            let mut rest = Vec::new();
            _ = wire.0.read_to_end(&mut rest);
            assert!(rest.trim_ascii_end().ends_with(b"start"), "{rest:?}");
        }
        assert_eq!(get_by_http2(&gate, &secure, "/").await, (200, b"start".into(), false));
    }
}

#[test]
fn an_early_413_reaches_a_client_that_reads_only_after_its_upload() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://site.test:{}/", listener.local_addr().unwrap().port());
    std::thread::spawn(move || {
        for stream in listener.incoming().take(6) {
            let mut wire = Wire::new(stream.unwrap());
            let status = if wire.read_head().unwrap().word(0) == "GET" { 404 } else { 413 };
            wire.send(respond(&format!("{status} No\r\nConnection: close"), "too large"));
        }
    });
    let (gate, body) = (Gate::start(""), vec![b'x'; 32 << 20]);
    for _ in 0..5 {
        let mut socket = gate.client().socket();
        write!(socket, "POST {url} HTTP/1.1\r\nContent-Length: {}\r\n\r\n", body.len()).unwrap();
        socket.write_all(&body).unwrap();
        let answer = Wire::new(socket).read().unwrap();
        assert_eq!((answer.status(), answer.text().as_str()), (413, "too large"));
    }
}

#[test]
fn a_malformed_head_is_named() {
    let gate = Gate::start("");
    for (head, cause) in
        [("HTTP/1.1 2x0 OK", "status"), ("HTTP/1.1 200 OK\r\nContent-Length: 1x", "content-length")]
    {
        let site = Site::with_pages("http", move |_| format!("{head}\r\n\r\n").into());
        let text = gate.get(&site.url("/")).text();
        assert!(text.contains("is not valid HTTP") && text.contains(cause), "{text}");
    }
}

#[test]
fn a_url_with_raw_bytes_is_told_what_to_encode_and_is_recorded() {
    for (path, encoded, cause) in [
        (&b"/?a\"b"[..], "/?a%22b", "must be written as %22"),
        (b"/?q=<b>&token=secret", "/?q=%3Cb%3E&token=", "must be written as %3C"),
        (b"/a b", "/a%20b", "must be written as %20"),
        (b"/\xcf\xf0", "/%CF%F0", "not UTF-8"),
    ] {
        let (gate, site) = (Gate::start(""), Site::with_robots("https", ""));
        let mut tunnel = gate.client().start("GET", &site.url("/")).unwrap();
        assert_eq!(tunnel.read().unwrap().status(), 200);
        for (mut wire, origin) in [(tunnel, String::new()), (gate.client().connect(), site.url(""))]
        {
            let refusal =
                wire.ask([b"GET ", origin.as_bytes(), path, b" HTTP/1.1\r\n\r\n"].concat());
            assert_eq!(refusal.outcome(), "400 bad_request");
            assert!(refusal.text().contains(cause), "{}", refusal.text());
        }
        for record in &gate.home.records(3)[1..] {
            let url = record["url"].as_str().unwrap();
            assert!(url.starts_with(&site.url(encoded)) && !url.contains("secret"), "{url}");
        }
    }
}

#[test]
#[cfg(target_os = "linux")]
fn a_gate_that_is_out_of_descriptors_says_that_it_is_overloaded() {
    use rustix::process::{Pid, Resource, Rlimit, prlimit};
    let (gate, known) =
        (Gate::start(""), Site::with_pages("http", |_| respond("200 OK\r\nConnection: close", "")));
    let (mut wire, new) = (gate.client().connect(), Site::with_robots("http", ""));
    let mut get =
        |site: &Site| wire.ask(format!("GET {} HTTP/1.1\r\n\r\n", site.url("/"))).outcome();
    assert_eq!(get(&known), "200");
    let none = Rlimit { current: Some(0), maximum: Some(0) };
    prlimit(Some(Pid::from_child(&gate.process)), Resource::Nofile, none).unwrap();
    assert_eq!([get(&known), get(&new)], ["503 overloaded"; 2]);
}
