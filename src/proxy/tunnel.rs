//! CONNECT. It shows no path, so the gate accepts it at once and judges each request inside.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use hyper::Response;
use hyper::header::{HeaderValue, PROXY_AUTHORIZATION};
use hyper::http::request::Parts;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::time::timeout;
use tracing::Instrument;

use super::client::{ClientConnection, ClientRequest, Tunnel, bad_request};
use super::connection::{IDLE_TIME, Io, serve_http1, serve_http2};
use super::relay;
use super::response::ResponseBody;
use crate::http::refusal::Refusal;
use crate::policy::PolicyRequest;
use crate::target::{BadTarget, Host, Origin, Scheme, Target};

const TLS_HANDSHAKE: u8 = 0x16;
/// Enough for a ClientHello. Larger reads go straight past it.
const PEEK_BUFFER: usize = 4096;
const HANDSHAKE_TIME: Duration = Duration::from_secs(60);

pub async fn open(client: Arc<ClientConnection>, mut head: Parts) -> Response<ResponseBody> {
    let mut context = ClientRequest::begin(client.clone(), &head);
    let target = destination(&client, &head);
    context
        .set_url(target.as_ref().map_or_else(|_| client.tunnel_url(), |it| it.origin.to_string()));
    let (identity, target) = match (context.identify(&head.headers).cloned(), target) {
        (Ok(identity), Ok(target)) => (identity, target),
        (Err(refusal), _) | (_, Err(refusal)) => return context.refuse(refusal, &head.headers),
    };
    let request = PolicyRequest::new(&identity.caller, &target, false);
    if request.passes_through() {
        return relay::pass_through(context, &request, head).await;
    }
    // Each request inside the tunnel is recorded, so the CONNECT is not.
    context.is_recorded = true;
    if let Some(upgrade) = head.extensions.remove() {
        // Copy it, because the request's header would keep the whole read buffer alive.
        let sent = head.headers.get(PROXY_AUTHORIZATION);
        let authorization = sent.and_then(|it| HeaderValue::from_bytes(it.as_bytes()).ok());
        let tunnel = Tunnel { origin: target.origin.clone(), authorization };
        client.listener.tasks.spawn(intercept(client.clone(), tunnel, upgrade).in_current_span());
    }
    Response::new(ResponseBody::default())
}

/// The scheme is a guess until the first byte has been seen.
fn destination(client: &ClientConnection, head: &Parts) -> Result<Target, Refusal> {
    if client.tunnel.is_some() {
        return Err(bad_request("a tunnel cannot hold another tunnel"));
    }
    let (host, port) = Host::with_port(head.uri.authority().ok_or(BadTarget::Host)?.as_str())?;
    let port = port.ok_or(BadTarget::Port)?;
    let scheme = if port == 80 { Scheme::Http } else { Scheme::Https };
    Ok(Target::new(Origin::new(scheme, host, port), None)?)
}

/// Boxed, since serving a tunnel leads back to the code that opens one.
fn intercept(
    outside: Arc<ClientConnection>,
    mut tunnel: Tunnel,
    upgrade: OnUpgrade,
) -> BoxFuture<'static, ()> {
    Box::pin(async move {
        let Ok(upgraded) = upgrade.await else { return };
        let mut io = BufReader::with_capacity(PEEK_BUFFER, TokioIo::new(upgraded));
        let peeked = outside.closing.run_until_cancelled(timeout(IDLE_TIME, io.fill_buf())).await;
        // Some clients open a tunnel and never use it.
        let Some(Ok(Ok(&[first, ..]))) = peeked else { return };

        let scheme = if first == TLS_HANDSHAKE { Scheme::Https } else { Scheme::Http };
        tunnel.origin = Origin::new(scheme, tunnel.origin.host().clone(), tunnel.origin.port());
        let host = tunnel.origin.host().clone();
        let client = outside.inside(tunnel);
        drop(outside);
        match first {
            TLS_HANDSHAKE => serve_tls(client, &host, io).await,
            b'A'..=b'Z' => serve_http1(client, io).await,
            _ => ClientRequest::unparsed(
                client.into(),
                bad_request("the tunnel carries neither TLS nor HTTP"),
            ),
        }
    })
}

async fn serve_tls(client: ClientConnection, host: &Host, io: impl Io) {
    let acceptor = match client.gate().certificates.acceptor(host) {
        Ok(acceptor) => acceptor,
        Err(error) => return tracing::error!("cannot make a certificate for {host}: {error}"),
    };
    match client.closing.run_until_cancelled(timeout(HANDSHAKE_TIME, acceptor.accept(io))).await {
        Some(Ok(Ok(tls))) if tls.get_ref().1.alpn_protocol() == Some(b"h2") => serve_http2(client, tls).await,
        Some(Ok(Ok(tls))) => serve_http1(client, tls).await,
        Some(Ok(Err(error))) => client.listener.hint(format!("untrusting {} {host}", client.address_text), || {
            format!(
                "the client at {} broke off the TLS handshake for {host} ({error}). It probably does not trust the gate's CA: \
                 start it with `crawlgate run`, or after `eval \"$(crawlgate env)\"`, or give it the ca.pem that `crawlgate ca` shows",
                client.address_text
            )
        }),
        _ => {}
    }
}
