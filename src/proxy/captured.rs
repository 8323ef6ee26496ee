//! A connection that `run` has captured. Its client does not know of the gate, and speaks as it
//! would to the site, or to a proxy of its own.
//!
//! `run` puts a preamble with the real destination before the client's first byte.

use std::io;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use rustls::server::Acceptor;
use tokio::io::AsyncReadExt;
use tokio::time::timeout;

use super::client::{Captured, ClientConnection, is_for_proxy};
use super::connection::{IDLE_TIME, serve_http1};
use super::socket::Socket;
use super::socks;
use super::tunnel::{self, TLS_HANDSHAKE};
use crate::config::{ProxyKind, ProxyUrl};
use crate::target::Host;

/// No HTTP request starts with this.
const PREAMBLE_MARK: u8 = 0xC6;
const PREAMBLE_BYTES: usize = 19;
/// Past this, the destination's address stands in for the name.
const MAX_HELLO_BYTES: usize = 64 << 10;
/// Enough for a method and the start of its target.
const MAX_METHOD_BYTES: usize = 32;

pub fn preamble(destination: SocketAddr) -> Vec<u8> {
    let address = match destination.ip() {
        IpAddr::V4(address) => address.to_ipv6_mapped(),
        IpAddr::V6(address) => address,
    };
    [&[PREAMBLE_MARK][..], &address.octets(), &destination.port().to_be_bytes()].concat()
}

enum Protocol {
    Http(Option<Captured>),
    Tunnel(Captured, Host, u16),
}

/// Serves any connection of a run, captured or not.
pub async fn serve(mut client: ClientConnection, mut socket: Socket) {
    let detected =
        client.closing.run_until_cancelled(timeout(IDLE_TIME, detect(&mut socket))).await;
    match detected {
        Some(Ok(Ok(Protocol::Http(captured)))) => {
            client.captured = captured;
            serve_http1(client.into(), socket).await;
        }
        Some(Ok(Ok(Protocol::Tunnel(captured, host, port)))) => {
            client.captured = Some(captured);
            tunnel::serve_captured(client, host, port, socket).await;
        }
        _ => {}
    }
}

async fn detect(socket: &mut Socket) -> io::Result<Protocol> {
    if socket.peek(1).await?[0] != PREAMBLE_MARK {
        return Ok(Protocol::Http(None));
    }
    socket.peek(PREAMBLE_BYTES).await?;
    socket.read_u8().await?;
    let address = Ipv6Addr::from(socket.read_u128().await?).to_canonical();
    let port = socket.read_u16().await?;
    let site = Captured::Site(SocketAddr::new(address, port));
    let proxy = |kind, credentials| {
        Captured::Proxy(ProxyUrl { kind, host: address.into(), port, credentials })
    };
    Ok(match socket.peek(1).await?[0] {
        TLS_HANDSHAKE => {
            Protocol::Tunnel(site, server_name(socket).await?.unwrap_or(address.into()), port)
        }
        socks::VERSION => {
            let socks::Request { host, port, credentials } = socks::accept(socket).await?;
            // A client that has resolved the name itself gives it only to the site.
            let host = match host.address() {
                Some(_) if socket.peek(1).await?[0] == TLS_HANDSHAKE => {
                    server_name(socket).await?.unwrap_or(host)
                }
                Some(_) if request_start(socket).await?.is_some() => {
                    host_header(socket).await?.unwrap_or(host)
                }
                _ => host,
            };
            Protocol::Tunnel(proxy(ProxyKind::Socks5h, credentials), host, port)
        }
        b'A'..=b'Z' => match request_start(socket).await? {
            Some(start) if is_for_proxy(&start) => {
                Protocol::Http(Some(proxy(ProxyKind::Http, None)))
            }
            Some(_) => Protocol::Http(Some(site)),
            None => Protocol::Tunnel(site, address.into(), port),
        },
        _ => Protocol::Tunnel(site, address.into(), port),
    })
}

/// The method, a space, and the first byte of the target. `None` if it is not HTTP.
async fn request_start(socket: &mut Socket) -> io::Result<Option<Vec<u8>>> {
    for length in 2..MAX_METHOD_BYTES {
        let start = &socket.peek(length + 1).await?[..=length];
        match start[length - 1] {
            b' ' => return Ok(Some(start.into())),
            b'A'..=b'Z' | b'-' => {}
            _ => break,
        }
    }
    Ok(None)
}

/// The Host of an HTTP/1 request, which stays unread.
async fn host_header(socket: &mut Socket) -> io::Result<Option<Host>> {
    let mut seen = 0;
    while seen < MAX_HELLO_BYTES {
        let start = socket.peek(seen + 1).await?;
        if let Some(end) = memchr::memmem::find(start, b"\r\n\r\n") {
            let head = String::from_utf8_lossy(&start[..end]).to_lowercase();
            let value = head.lines().find_map(|line| line.strip_prefix("host:"));
            return Ok(value.and_then(|it| Some(Host::with_port(it.trim()).ok()?.0)));
        }
        seen = start.len();
    }
    Ok(None)
}

/// The SNI of a ClientHello, which stays unread.
async fn server_name(socket: &mut Socket) -> io::Result<Option<Host>> {
    let mut acceptor = Acceptor::default();
    let mut seen = 0;
    while seen < MAX_HELLO_BYTES {
        let mut unseen = &socket.peek(seen + 1).await?[seen..];
        seen += acceptor.read_tls(&mut unseen)?;
        match acceptor.accept() {
            Ok(Some(hello)) => {
                return Ok(hello.client_hello().server_name().and_then(|it| it.parse().ok()));
            }
            Ok(None) => {}
            // The real handshake will fail in the same way, and say so.
            Err(_) => break,
        }
    }
    Ok(None)
}
