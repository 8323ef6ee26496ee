//! CONNECT. It shows no path, so the gate accepts it at once and judges each request inside.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use hyper::header::{HeaderValue, PROXY_AUTHORIZATION};
use hyper::http::request::Parts;
use hyper::upgrade::OnUpgrade;
use hyper::{HeaderMap, Method, Response, Version};
use hyper_util::rt::TokioIo;
use rustls::AlertDescription;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::time::timeout;
use tracing::Instrument;

use super::client::{ClientConnection, ClientRequest, Tunnel, bad_request};
use super::connection::{IDLE_TIME, Io, serve_http1, serve_http2};
use super::relay;
use super::response::ResponseBody;
use super::run::HandshakeFailure;
use crate::gate::Client;
use crate::http::refusal::Refusal;
use crate::policy::PolicyRequest;
use crate::target::{BadTarget, Host, Origin, Scheme, Target};
use crate::upstream::check_tls_name;

pub const TLS_HANDSHAKE: u8 = 0x16;
/// Enough for a ClientHello. Larger reads go straight past it.
const PEEK_BUFFER: usize = 4096;
const HANDSHAKE_TIME: Duration = Duration::from_secs(60);
/// Node and wget check the certificate after the handshake, and hang up at once if they do not trust it.
const VERIFY_TIME: Duration = Duration::from_secs(1);

pub async fn open(client: Arc<ClientConnection>, mut head: Parts) -> Response<ResponseBody> {
    let mut context = ClientRequest::begin(client.clone(), &head);
    let target = destination(&client, &head);
    context
        .set_url(target.as_ref().map_or_else(|_| client.tunnel_url(), |it| it.origin.to_string()));
    let (identity, target) = match (context.identify(&head.headers).cloned(), target) {
        (Ok(identity), Ok(target)) => (identity, target),
        (Err(refusal), _) | (_, Err(refusal)) => return context.refuse(refusal, &head.headers),
    };
    if let Err(refusal) = context.ask_for_proxy_password(&head, &target).await {
        return context.refuse(refusal, &head.headers);
    }
    let request = PolicyRequest::new(&identity.caller, &target, false);
    if request.passes_through() {
        return relay::pass_through(context, &request, head).await;
    }
    // No handshake could get far enough for an answer inside the tunnel.
    if !matches!(target.origin.port(), 80 | 8080)
        && let Err(error) = check_tls_name(target.origin.host())
    {
        return context.refuse(error.into(), &head.headers);
    }
    // Each request inside the tunnel is recorded, so the CONNECT is not.
    context.is_recorded = true;
    if let Some(upgrade) = head.extensions.remove::<OnUpgrade>() {
        // Copy it, because the request's header would keep the whole read buffer alive.
        let sent = head.headers.get(PROXY_AUTHORIZATION);
        let authorization = sent.and_then(|it| HeaderValue::from_bytes(it.as_bytes()).ok());
        let tunnel = Tunnel { origin: target.origin.clone(), authorization };
        let listener = client.listener.clone();
        let serving = async move {
            if let Ok(upgraded) = upgrade.await {
                intercept(client, tunnel, TokioIo::new(upgraded)).await;
            }
        };
        listener.tasks.spawn(serving.in_current_span());
    }
    Response::new(ResponseBody::default())
}

/// As `open`, for a captured connection that has already named its host.
pub async fn serve_captured(client: ClientConnection, host: Host, port: u16, io: impl Io) {
    let (client, no_headers) = (Arc::new(client), HeaderMap::new());
    let target = Target::at(guess_origin(host, port), "/");
    // A client that is not admitted is told so inside the tunnel.
    if let Ok(identity) = client.identify(&no_headers)
        && let request = PolicyRequest::new(&identity.caller, &target, false)
        && request.passes_through()
    {
        let mut context =
            ClientRequest::new(client.clone(), Some(Method::CONNECT), Version::default());
        context.set_url(target.origin.to_string());
        context.identity = Some(identity.clone());
        match relay::dial(&mut context, &request).await {
            Ok(site) => {
                relay::copy(context, &no_headers, &target, io, site, |it| it.passes_through()).await
            }
            Err(refusal) => context.outcome = Some(Err(refusal.into())),
        }
        return;
    }
    intercept(client, Tunnel { origin: target.origin, authorization: None }, io).await;
}

/// The scheme is not known until the first byte has been seen.
fn guess_origin(host: Host, port: u16) -> Origin {
    Origin::new(if port == 80 { Scheme::Http } else { Scheme::Https }, host, port)
}

fn destination(client: &ClientConnection, head: &Parts) -> Result<Target, Refusal> {
    if client.tunnel.is_some() {
        return Err(bad_request("a tunnel cannot hold another tunnel")
            .advise("If the scraper uses an https:// proxy of its own, make that an [[upstream]] in the gate's settings."));
    }
    let (host, port) = Host::with_port(head.uri.authority().ok_or(BadTarget::Host)?.as_str())?;
    Ok(Target::new(guess_origin(host, port.ok_or(BadTarget::Port)?), None)?)
}

/// Boxed, since serving a tunnel leads back to the code that opens one.
fn intercept(
    outside: Arc<ClientConnection>,
    mut tunnel: Tunnel,
    io: impl Io,
) -> BoxFuture<'static, ()> {
    Box::pin(async move {
        let mut io = BufReader::with_capacity(PEEK_BUFFER, io);
        let peeked = outside.closing.run_until_cancelled(timeout(IDLE_TIME, io.fill_buf())).await;
        // Some clients open a tunnel and never use it.
        let Some(Ok(Ok(&[first, ..]))) = peeked else { return };

        let scheme = if first == TLS_HANDSHAKE { Scheme::Https } else { Scheme::Http };
        tunnel.origin = Origin::new(scheme, tunnel.origin.host().clone(), tunnel.origin.port());
        let host = tunnel.origin.host().clone();
        let client = outside.upgraded(Some(tunnel));
        drop(outside);
        match first {
            TLS_HANDSHAKE => serve_tls(client, &host, io).await,
            b'A'..=b'Z' => serve_http1(client.into(), io).await,
            _ => ClientRequest::unparsed(
                client.into(),
                bad_request("the tunnel carries neither TLS nor HTTP"),
            ),
        }
    })
}

async fn serve_tls(client: ClientConnection, host: &Host, io: impl Io) {
    if let Err(error) = check_tls_name(host) {
        return ClientRequest::unparsed(client.into(), error.into());
    }
    let acceptor = match client.gate().certificates.acceptor(host) {
        Ok(acceptor) => acceptor,
        Err(error) => return tracing::error!("cannot make a certificate for {host}: {error}"),
    };
    let handshake = async {
        let mut tls = acceptor.accept(io).await?;
        // Clients that speak HTTP/2 send an alert, and a browser opens connections that it never uses.
        if tls.get_ref().1.alpn_protocol() == Some(b"h2") {
            return Ok(tls);
        }
        match timeout(VERIFY_TIME, tls.fill_buf()).await {
            Ok(Ok([])) => Err(io::ErrorKind::UnexpectedEof.into()),
            Ok(Err(error)) => Err(error),
            _ => Ok(tls),
        }
    };
    match client.closing.run_until_cancelled(timeout(HANDSHAKE_TIME, handshake)).await {
        Some(Ok(Ok(tls))) if tls.get_ref().1.alpn_protocol() == Some(b"h2") => {
            serve_http2(client.into(), tls).await
        }
        Some(Ok(Ok(tls))) => serve_http1(client.into(), tls).await,
        Some(Ok(Err(error))) => report_handshake(&client, host, &error),
        _ => {}
    }
}

fn report_handshake(client: &ClientConnection, host: &Host, error: &io::Error) {
    use AlertDescription::{BadCertificate, CertificateUnknown, UnknownCA};
    let failure = match error.get_ref().and_then(|it| it.downcast_ref()) {
        // OpenSSL can send its alert under the wrong keys.
        Some(
            rustls::Error::AlertReceived(UnknownCA | BadCertificate | CertificateUnknown)
            | rustls::Error::DecryptError,
        ) => HandshakeFailure::Rejected,
        Some(other) => HandshakeFailure::Other(other.to_string()),
        None => HandshakeFailure::Closed,
    };
    if let Some(run) = &client.run {
        return run.count_handshake(failure, host);
    }
    let address = &client.address_text;
    client.hints().give(format!("handshake {address} {host}"), || {
        let advice = match failure {
            HandshakeFailure::Other(_) => "",
            _ => ". It probably does not trust the gate's CA: start it with `crawlgate run`, or after \
                  `eval \"$(crawlgate env)\"`, or give it the ca.pem that `crawlgate ca` shows",
        };
        format!("the client at {address} broke off the TLS handshake for {host} ({error}){advice}")
    });
}
