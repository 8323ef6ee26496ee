use std::convert::Infallible;
use std::sync::Arc;

use bytes::Bytes;
use http_body_util::combinators::BoxBody;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::{Request, Response};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::net::{TcpListener, TcpStream};

use crate::robots::NO_CART;
use crate::support::*;

/// A site that speaks only HTTP/2, and answers with the connection's number and what it was asked.
/// It never answers `/stall`.
async fn http2_site(most_streams: u32) -> u16 {
    let mut tls = TestCa::shared().server();
    tls.alpn_protocols = vec![b"h2".into()];
    let (acceptor, listener) = (
        tokio_rustls::TlsAcceptor::from(Arc::new(tls)),
        TcpListener::bind("127.0.0.1:0").await.unwrap(),
    );
    let port = listener.local_addr().unwrap().port();
    tokio::spawn(async move {
        for number in 0.. {
            let stream = acceptor.accept(listener.accept().await.unwrap().0).await.unwrap();
            let answer = hyper::service::service_fn(move |request: Request<Incoming>| async move {
                let (head, body) = request.into_parts();
                if head.uri.path() == "/stall" {
                    std::future::pending::<()>().await;
                }
                let echo =
                    format!("{number} {} {:?}", head.uri, body.collect().await.unwrap().to_bytes());
                let text = if head.uri.path() == "/robots.txt" { NO_CART.into() } else { echo };
                Ok::<_, Infallible>(Response::new(Full::new(Bytes::from(text))))
            });
            tokio::spawn(
                hyper::server::conn::http2::Builder::new(TokioExecutor::new())
                    .max_concurrent_streams(most_streams)
                    .serve_connection(TokioIo::new(stream), answer),
            );
        }
    });
    port
}

pub async fn http2_sender(
    client: &Client,
    port: u16,
) -> hyper::client::conn::http2::SendRequest<BoxBody<Bytes, Infallible>> {
    let (socket, mut tls) = (client.tunnel(&format!("site.test:{port}")).unwrap(), client.tls());
    socket.set_nonblocking(true).unwrap();
    tls.alpn_protocols = vec![b"h2".into()];
    let connector = tokio_rustls::TlsConnector::from(Arc::new(tls));
    let stream = connector
        .connect("site.test".try_into().unwrap(), TcpStream::from_std(socket).unwrap())
        .await
        .unwrap();
    let (sender, connection) =
        hyper::client::conn::http2::handshake(TokioExecutor::new(), TokioIo::new(stream))
            .await
            .unwrap();
    tokio::spawn(connection);
    sender
}

fn of_no_stated_length(text: &'static str) -> BoxBody<Bytes, Infallible> {
    Full::from(text).map_frame(|frame| frame).boxed()
}

async fn http2_tunnel(
    client: &Client,
    port: u16,
) -> impl AsyncFnMut(&str, &'static str) -> (u16, String) + use<> {
    let mut sender = http2_sender(client, port).await;
    async move |url: &str, body: &'static str| {
        let request = Request::put(url)
            .header("cookie", "a=1")
            .header("cookie", "b=2")
            .body(Full::from(body).boxed());
        let (head, body) = sender.send_request(request.unwrap()).await.unwrap().into_parts();
        (
            head.status.as_u16(),
            String::from_utf8(body.collect().await.unwrap().to_bytes().into()).unwrap(),
        )
    }
}

#[tokio::test]
async fn http2_is_judged_and_goes_on_as_http2_over_one_connection() {
    let (gate, port) = (Gate::start(""), http2_site(100).await);
    let mut ask = http2_tunnel(&gate.client(), port).await;
    let url = |path| format!("https://site.test:{port}{path}");
    // It cannot be repeated, so it does not go on the connection that robots.txt left idle.
    assert_eq!(ask(&url("/a"), "sent").await, (200, format!("1 {} b\"sent\"", url("/a"))));
    assert_eq!(ask(&url("/cart/1"), "").await.0, 403);
    assert_eq!(ask("https://other.test/", "").await.0, 421);
    assert_eq!(ask(&url("/b"), "").await, (200, format!("1 {} b\"\"", url("/b"))));
}

#[tokio::test]
async fn a_request_is_never_queued_behind_a_sites_limit_on_streams() {
    let (gate, port) = (Gate::start(""), http2_site(1).await);
    let mut sender = http2_sender(&gate.client(), port).await;
    let url = |path| format!("https://site.test:{port}{path}");
    let mut get =
        |path| sender.send_request(Request::get(url(path)).body(BoxBody::default()).unwrap());
    get("/warm").await.unwrap().collect().await.unwrap();
    let _stalled = get("/stall");
    let next = tokio::time::timeout(PATIENCE / 2, get("/next")).await.expect("it was queued");
    assert_eq!(next.unwrap().status(), 200);
}

#[tokio::test]
async fn what_http2_cannot_carry_is_mended_or_refused() {
    let site = Site::answering("https", |seen| match seen.path() {
        "/robots.txt" => ok(NO_CART),
        "/twice" => respond("200 OK\r\nContent-Length: 2, 2", "hi"),
        "/coded" => b"HTTP/1.1 200 OK\r\nTransfer-Encoding: gzip, chunked\r\n\r\n0\r\n\r\n".into(),
        _ => ok(&seen.request.body),
    });
    let gate = Gate::start("");
    let mut sender = http2_sender(&gate.client(), site.address.port()).await;
    for (method, path, sent, expected) in [
        ("HEAD", "/cart/1", "", (403, "")),
        ("HEAD", "/robots.txt", "", (200, "")),
        ("GET", "/twice", "", (200, "hi")),
        ("GET", "/echo", "a query", (200, "a query")),
    ] {
        let request = Request::builder().method(method).uri(site.url(path));
        let (head, body) = sender
            .send_request(request.body(of_no_stated_length(sent)).unwrap())
            .await
            .unwrap()
            .into_parts();
        let body = body.collect().await.unwrap().to_bytes();
        assert_eq!((head.status.as_u16(), str::from_utf8(&body).unwrap()), expected, "{path}");
        assert!(head.headers["content-length"].to_str().unwrap().parse::<u64>().is_ok());
    }
    let coded = Request::get(site.url("/coded")).body(BoxBody::default()).unwrap();
    assert_eq!(sender.send_request(coded).await.unwrap().status(), 502);
}

#[tokio::test]
async fn an_http2_client_reaches_an_http1_site() {
    let (gate, site) = (
        Gate::start(""),
        Site::with_pages("https", |_| {
            b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nhi\r\n0\r\n\r\n".into()
        }),
    );
    let mut ask = http2_tunnel(&gate.client(), site.address.port()).await;
    assert_eq!(ask(&site.url("/a"), "sent").await, (200, "hi".into()));
    let request = &site.pages()[0].request;
    assert_eq!((request.head[0].as_str(), request.text().as_str()), ("PUT /a HTTP/1.1", "sent"));
    assert!(
        request.head[1].starts_with("Host: site.test:")
            && request.header("cookie") == Some("a=1; b=2")
    );
}

#[test]
fn a_websocket_is_judged_then_relayed_and_frees_its_place_in_flight() {
    let gate = Gate::start("pacing.max_in_flight = 1");
    for tls in [None, Some(TestCa::shared().server())] {
        let site = Site::start("127.0.0.1:0", tls, |seen, wire| {
            if seen.request.header("upgrade").is_none() {
                wire.send(ok(NO_CART));
                return true;
            }
            wire.send(
                "HTTP/1.1 101 Switching\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\nearly",
            );
            let echo = wire.read_exactly(4).unwrap();
            !wire.send(echo).is_closed()
        });
        let client = gate.client().with("Connection: Upgrade").with("Upgrade: websocket");
        assert_eq!(client.get(&site.url("/cart/feed")).status(), 403);
        let mut socket = client.start("GET", &site.url("/feed")).unwrap();
        assert_eq!(socket.read_head().unwrap().header("upgrade"), Some("websocket"));
        assert_eq!(gate.get(&site.url("/page")).status(), 200);
        assert_eq!(socket.send("ping").read_exactly(9).unwrap(), b"earlyping");
    }
    assert_eq!(
        gate.home
            .records(6)
            .iter()
            .filter(|record| record["status"] == 101 && record["bytes"] == 9)
            .count(),
        2
    );
}

#[test]
fn a_client_that_asks_first_is_told_to_continue_only_if_allowed() {
    let gate = Gate::start("");
    let site = Site::answering("https", |seen| {
        if seen.path() == "/robots.txt" { ok(NO_CART) } else { ok(&seen.request.body) }
    });
    gate.get(&site.url("/robots.txt"));
    let client = gate.client().with("Expect: 100-continue").with("Content-Length: 4");
    assert_eq!(client.start("POST", &site.url("/cart/1")).unwrap().read().unwrap().status(), 403);
    let mut wire = client.start("POST", &site.url("/a")).unwrap();
    assert_eq!(wire.read().unwrap().status(), 100);
    assert_eq!(wire.ask("body").text(), "body");
}

#[test]
fn ranges_and_head_pass_unchanged() {
    let gate = Gate::start("");
    let site = Site::with_pages("http", |seen| match seen.request.header("range") {
        Some("bytes=2-3") => respond("206 Partial\r\nContent-Range: bytes 2-3/9", "cd"),
        _ => b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\n".into(),
    });
    let part = gate.client().with("Range: bytes=2-3").get(&site.url("/"));
    assert_eq!(
        (part.status(), part.header("content-range"), part.text().as_str()),
        (206, Some("bytes 2-3/9"), "cd")
    );
    assert_eq!(
        gate.client()
            .start("HEAD", &site.url("/"))
            .unwrap()
            .read_head()
            .unwrap()
            .header("content-length"),
        Some("9")
    );
    assert!(gate.home.records(2).iter().all(|record| record["reason"].is_null()));
}

#[test]
fn ipv6_works_on_both_sides() {
    if std::net::TcpListener::bind("[::1]:0").is_err() {
        return eprintln!("left out: this machine has no IPv6 loopback");
    }
    let gate = Gate::start("listen = '[::1]:0'");
    for tls in [None, Some(TestCa::shared().server())] {
        let site = Site::start("[::1]:0", tls, |_, wire| !wire.send(ok(NO_CART)).is_closed());
        assert_eq!(
            ["/a", "/cart/1"].map(|path| gate.get(&site.url_at("[::1]", path)).status()),
            [200, 403]
        );
    }
}

#[test]
fn sloppy_answers_get_through() {
    let gate = Gate::start("");
    for answer in [
        "HTTP/1.0 200 OK\r\n\r\nbody".into(),
        "HTTP/1.1 200\nContent-Length: 4\n\nbody".into(),
        "HTTP/1.1 200 OK\r\nSpace : 1\r\nFolded: a\r\n b\r\nno colon\r\nContent-Length: 4\r\n\r\nbody".into(),
        "HTTP/1.1 200 OK\r\nContent-Length: 4\r\nContent-Length: 4\r\n\r\nbody".into(),
        "HTTP/1.1 200 OK\r\nContent-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n4\r\nbody\r\n0\r\n\r\n".into(),
        "HTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\nHTTP/1.1 200 OK\r\nContent-Length: 4\r\n\r\nbody".into(),
        format!("HTTP/1.1 200 OK\r\n{}Content-Length: 4\r\n\r\nbody", "Set-Cookie: a=b\r\n".repeat(300)),
    ] {
        for scheme in ["http", "https"] {
            let sent: String = answer.clone();
            let got = gate.get(&Site::with_pages(scheme, move |_| sent.clone().into()).url("/"));
            assert_eq!((got.status(), got.text().as_str()), (200, "body"), "{answer}");
        }
    }
}

#[test]
fn max_forwards_counts_down_and_two_hosts_are_refused() {
    let (gate, site) = (Gate::start(""), Site::with_robots("http", ""));
    let with = |line: &str| gate.client().with(line).request("OPTIONS", &site.url("/a"), b"");
    assert_eq!(["Max-Forwards: 0", "Max-Forwards: 3"].map(|it| with(it).text()), ["", "page /a"]);
    assert_eq!(site.pages()[0].request.header("max-forwards"), Some("2"));
    assert_eq!(with("Host: other.test").outcome(), "400 bad_request");
}
