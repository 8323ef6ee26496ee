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

use crate::rows::{Extra, Row, Transport, host};
use crate::servers::Bench;

/// bench:secret
const CREDENTIALS: &str = "Basic YmVuY2g6c2VjcmV0";
static NEXT: AtomicUsize = AtomicUsize::new(0);

enum Sender {
    Http1(http1::SendRequest<Empty<Bytes>>),
    Http2(http2::SendRequest<Empty<Bytes>>),
}

#[derive(Clone)]
struct Load {
    row: &'static Row,
    transport: Transport,
    proxy: u16,
    origin: u16,
    tls: TlsConnector,
    ends: Instant,
}

/// Returns every request's latency. Panics at a wrong status.
pub fn apply(
    bench: &Bench,
    proxy: u16,
    row: &'static Row,
    transport: Transport,
    time: Duration,
) -> Vec<Duration> {
    let mut tls = bench.client_tls();
    tls.resumption = rustls::client::Resumption::disabled();
    tls.alpn_protocols =
        vec![if transport == Transport::Http2 { b"h2".into() } else { b"http/1.1".into() }];
    let origin = if transport == Transport::Http { bench.http_port } else { bench.https_port };
    let load = Load {
        row,
        transport,
        proxy,
        origin,
        tls: Arc::new(tls).into(),
        ends: Instant::now() + time,
    };
    let connections =
        if transport == Transport::Http2 { row.connections } else { row.connections * row.streams };
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
        let clients = join_all((0..connections).map(|_| tokio::spawn(load.clone().client())));
        let ended = tokio::time::timeout(time + crate::support::PATIENCE, clients)
            .await
            .expect("a request hung");
        ended.into_iter().flat_map(Result::unwrap).collect()
    })
}

impl Load {
    async fn client(self) -> Vec<Duration> {
        match self.connect().await {
            Sender::Http2(sender) => join_all(
                (0..self.row.streams).map(|_| self.keep_asking(Sender::Http2(sender.clone()))),
            )
            .await
            .concat(),
            sender => self.keep_asking(sender).await,
        }
    }

    async fn connect(&self) -> Sender {
        let stream = TcpStream::connect(("127.0.0.1", self.proxy)).await.unwrap();
        stream.set_nodelay(true).unwrap();
        let (mut sender, connection) = http1::handshake(TokioIo::new(stream)).await.unwrap();
        tokio::spawn(connection.with_upgrades());
        if self.transport == Transport::Http {
            return Sender::Http1(sender);
        }
        let authority = format!("{}:{}", host(0), self.origin);
        let connect =
            Request::connect(&authority).header("host", &authority).body(Empty::new()).unwrap();
        let tunnel = hyper::upgrade::on(sender.send_request(connect).await.unwrap()).await.unwrap();
        let io = TokioIo::new(
            self.tls.connect(host(0).try_into().unwrap(), TokioIo::new(tunnel)).await.unwrap(),
        );
        if self.transport == Transport::Http2 {
            let (sender, connection) = http2::handshake(TokioExecutor::new(), io).await.unwrap();
            tokio::spawn(connection);
            return Sender::Http2(sender);
        }
        let (sender, connection) = http1::handshake(io).await.unwrap();
        tokio::spawn(connection);
        Sender::Http1(sender)
    }

    fn request(&self) -> Request<Empty<Bytes>> {
        let number = NEXT.fetch_add(1, Ordering::Relaxed);
        let (authority, path) = (
            format!("{}:{}", host(number % self.row.hosts), self.origin),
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
        request
            .header("user-agent", "BenchBot/1.0 (+https://bench.example)")
            .header("accept", "*/*")
            .body(Empty::new())
            .unwrap()
    }

    async fn keep_asking(&self, mut sender: Sender) -> Vec<Duration> {
        let mut latencies = Vec::new();
        let mut began = Instant::now();
        while began < self.ends {
            if !self.row.keeps_alive && !latencies.is_empty() {
                sender = self.connect().await;
            }
            let response = match &mut sender {
                Sender::Http1(sender) => {
                    sender.ready().await.unwrap();
                    sender.send_request(self.request()).await
                }
                Sender::Http2(sender) => sender.send_request(self.request()).await,
            };
            let (head, mut body) = response.unwrap().into_parts();
            assert_eq!(head.status, self.row.status, "{head:?}");
            while body.frame().await.transpose().unwrap().is_some() {}
            latencies.push(std::mem::replace(&mut began, Instant::now()).elapsed());
        }
        latencies
    }
}
