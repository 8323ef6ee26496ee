//! The clients. Each asks again as soon as it has its answer.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::future::join_all;
use http_body_util::{BodyExt, Empty};
use hyper::Request;
use hyper::client::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

use crate::rows::{Extra, Row, Transport};
use crate::servers::Bench;

/// bench:secret
const CREDENTIALS: &str = "Basic YmVuY2g6c2VjcmV0";
/// What Chromium sends for a page, but for its User-Agent.
const BROWSER_HEADERS: [(&str, &str); 12] = [
    ("sec-ch-ua", r#""Chromium";v="156", "Not_A Brand";v="24""#),
    ("sec-ch-ua-mobile", "?0"),
    ("sec-ch-ua-platform", r#""Linux""#),
    ("upgrade-insecure-requests", "1"),
    (
        "accept",
        "text/html,application/xhtml+xml,application/xml;q=0.9,image/avif,image/webp,*/*;q=0.8",
    ),
    ("sec-fetch-site", "same-origin"),
    ("sec-fetch-mode", "navigate"),
    ("sec-fetch-user", "?1"),
    ("sec-fetch-dest", "document"),
    ("referer", "https://site.test/articles?page=2"),
    ("accept-encoding", "gzip, deflate, br, zstd"),
    ("accept-language", "en-US,en;q=0.9"),
];
static NEXT: AtomicUsize = AtomicUsize::new(0);
static NEXT_TUNNEL: AtomicUsize = AtomicUsize::new(0);

enum Sender {
    Http1(http1::SendRequest<Empty<Bytes>>),
    Http2(http2::SendRequest<Empty<Bytes>>),
}

/// With the host at the end of its tunnel, if it is one.
type Connection = (Sender, Option<String>);

#[derive(Clone)]
struct Load {
    row: &'static Row,
    transport: Transport,
    proxy: u16,
    origin: u16,
    tls: TlsConnector,
}

/// Returns every request's latency, from when it calls `on_start`. Panics at a wrong status.
pub fn apply(
    bench: &Bench,
    proxy: u16,
    row: &'static Row,
    transport: Transport,
    time: Duration,
    on_start: impl FnOnce(),
) -> Vec<Duration> {
    let mut tls = bench.client_tls();
    tls.resumption = rustls::client::Resumption::disabled();
    tls.alpn_protocols =
        vec![if transport == Transport::Http2 { b"h2".into() } else { b"http/1.1".into() }];
    let origin = if transport == Transport::Http { bench.http_port } else { bench.https_port };
    let load = Load { row, transport, proxy, origin, tls: Arc::new(tls).into() };
    let connections =
        if transport == Transport::Http2 { row.connections } else { row.connections * row.streams };
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
        let round = async {
            let opened = join_all((0..connections).map(|_| load.open())).await;
            on_start();
            let ends = Instant::now() + time;
            join_all(opened.into_iter().map(|it| tokio::spawn(load.clone().client(it, ends)))).await
        };
        let ended = tokio::time::timeout(time + crate::support::PATIENCE, round).await;
        ended.expect("a request hung").into_iter().flat_map(Result::unwrap).collect()
    })
}

impl Load {
    /// A connection that is kept makes one request first, so that no handshake is counted.
    async fn open(&self) -> Option<Connection> {
        if !self.row.keeps_alive {
            return None;
        }
        let mut connection = self.connect().await;
        self.ask(&mut connection).await;
        Some(connection)
    }

    async fn client(self, kept: Option<Connection>, ends: Instant) -> Vec<Duration> {
        match kept {
            Some((Sender::Http2(sender), host)) => {
                let stream = |_| Some((Sender::Http2(sender.clone()), host.clone()));
                let streams = (0..self.row.streams).map(stream);
                join_all(streams.map(|it| self.keep_asking(it, ends))).await.concat()
            }
            kept => self.keep_asking(kept, ends).await,
        }
    }

    async fn connect(&self) -> Connection {
        let stream = TcpStream::connect(("127.0.0.1", self.proxy)).await.unwrap();
        stream.set_nodelay(true).unwrap();
        let (mut sender, connection) = http1::handshake(TokioIo::new(stream)).await.unwrap();
        tokio::spawn(connection.with_upgrades());
        if self.transport == Transport::Http {
            return (Sender::Http1(sender), None);
        }
        let host = self.row.host(NEXT_TUNNEL.fetch_add(1, Ordering::Relaxed));
        let authority = format!("{host}:{}", self.origin);
        let connect =
            Request::connect(&authority).header("host", &authority).body(Empty::new()).unwrap();
        let tunnel = hyper::upgrade::on(sender.send_request(connect).await.unwrap()).await.unwrap();
        let io = TokioIo::new(
            self.tls.connect(host.clone().try_into().unwrap(), TokioIo::new(tunnel)).await.unwrap(),
        );
        if self.transport == Transport::Http2 {
            let (sender, connection) = http2::handshake(TokioExecutor::new(), io).await.unwrap();
            tokio::spawn(connection);
            return (Sender::Http2(sender), Some(host));
        }
        let (sender, connection) = http1::handshake(io).await.unwrap();
        tokio::spawn(connection);
        (Sender::Http1(sender), Some(host))
    }

    fn request(&self, tunnel: Option<String>) -> Request<Empty<Bytes>> {
        let number = NEXT.fetch_add(1, Ordering::Relaxed);
        let (authority, path) = (
            format!("{}:{}", tunnel.unwrap_or_else(|| self.row.host(number)), self.origin),
            format!("{}{}", self.row.path, number % self.row.pages),
        );
        let mut request = match self.transport {
            Transport::Http => {
                Request::get(format!("http://{authority}{path}")).header("host", authority)
            }
            Transport::Https => Request::get(path).header("host", authority),
            Transport::Http2 => Request::get(format!("https://{authority}{path}")),
        };
        if self.row.extra == Extra::Password {
            request = request.header("proxy-authorization", CREDENTIALS);
        }
        let others: &[_] =
            if self.row.has_browser_headers { &BROWSER_HEADERS } else { &[("accept", "*/*")] };
        request = request.header("user-agent", "BenchBot/1.0 (+https://bench.example)");
        let request = others.iter().fold(request, |it, &(name, value)| it.header(name, value));
        request.body(Empty::new()).unwrap()
    }

    async fn ask(&self, (sender, host): &mut Connection) {
        let response = match sender {
            Sender::Http1(sender) => {
                sender.ready().await.unwrap();
                sender.send_request(self.request(host.clone())).await
            }
            Sender::Http2(sender) => sender.send_request(self.request(host.clone())).await,
        };
        let (head, mut body) = response.unwrap().into_parts();
        assert_eq!(head.status, self.row.status, "{head:?}");
        while body.frame().await.transpose().unwrap().is_some() {}
    }

    async fn keep_asking(&self, mut kept: Option<Connection>, ends: Instant) -> Vec<Duration> {
        let mut latencies = Vec::new();
        let mut began = Instant::now();
        while began < ends {
            match &mut kept {
                Some(connection) => self.ask(connection).await,
                None => self.ask(&mut self.connect().await).await,
            }
            latencies.push(std::mem::replace(&mut began, Instant::now()).elapsed());
        }
        latencies
    }
}
