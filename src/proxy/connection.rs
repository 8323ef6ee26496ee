//! Speaks HTTP on a client's connection, or inside its tunnel.

use std::convert::Infallible;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Poll;
use std::time::Duration;

use futures_util::FutureExt;
use hyper::body::{Body, Incoming};
use hyper::server::conn::{http1, http2};
use hyper::service::service_fn;
use hyper::{Request, StatusCode};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use tokio::io::{AsyncRead, AsyncWrite};

use super::bad_url::ExplainBadUrl;
use super::client::{ClientConnection, ClientRequest, bad_request};
use super::downgrade::Downgrade;
use super::heartbeat::{self, WithHeartbeat};
use super::pipeline;
use super::write_timeouts::StreamWriteTimeouts;

/// The request line and the headers together.
const MAX_HEAD_BYTES: usize = (32 + 64 + 2) << 10;
/// For a request's head to arrive, and so also for a connection to stay idle.
pub const IDLE_TIME: Duration = Duration::from_mins(5);
const IDLE_TIME_WHEN_FULL: Duration = Duration::from_secs(1);
const MAX_STREAMS: u32 = 1000;

pub trait Io: AsyncRead + AsyncWrite + Send + Unpin + 'static {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin + 'static> Io for T {}

pub async fn serve_http1(client: Arc<ClientConnection>, io: impl Io) {
    let has_permit = client.connection_permit.is_some();
    let service = service_fn(|request| {
        client.parsing.has_request.store(true, Relaxed);
        pipeline::answer(client.clone(), request).map(Ok::<_, Infallible>)
    });
    let io = ExplainBadUrl::new(WithHeartbeat::new(io, client.heartbeat.clone()), &client);
    let connection = http1::Builder::new()
        .preserve_header_case(true)
        .title_case_headers(true)
        .max_header_size(MAX_HEAD_BYTES)
        .timer(TokioTimer::new())
        .keep_alive(has_permit)
        .header_read_timeout(if has_permit { IDLE_TIME } else { IDLE_TIME_WHEN_FULL })
        .serve_connection(TokioIo::new(io), service)
        .with_upgrades();
    let ended = until_closed(&client, pin!(connection), |it| it.graceful_shutdown()).await;
    // hyper has answered by itself, before any request reached the pipeline.
    if let Some(error) =
        ended.err().filter(|it| it.is_parse() && !client.parsing.is_explained.load(Relaxed))
    {
        let status = match error.to_string() {
            text if text.contains("URI too long") => StatusCode::URI_TOO_LONG,
            _ if error.is_parse_too_large() => StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE,
            _ => StatusCode::BAD_REQUEST,
        };
        let refusal = bad_request(format!("the request cannot be parsed: {error}"));
        ClientRequest::unparsed(client.clone(), refusal.with_status(status));
    }
}

pub async fn serve_http2(client: Arc<ClientConnection>, io: impl Io) {
    let write_timeouts = Arc::new(StreamWriteTimeouts::default());
    let service = service_fn(|request: Request<Incoming>| {
        if !request.body().is_end_stream() {
            client.parsing.has_uploaded.store(true, Relaxed);
        }
        let write_timeouts = write_timeouts.clone();
        pipeline::answer(client.clone(), request).map(move |response| {
            Ok::<_, Infallible>(response.map(|body| write_timeouts.watch(body)))
        })
    });
    let connection = http2::Builder::new(TokioExecutor::new())
        .timer(TokioTimer::new())
        // PINGs also keep a waiting client from timing out.
        .keep_alive_interval(heartbeat::SHORT_GAP)
        .keep_alive_timeout(IDLE_TIME)
        .max_concurrent_streams(MAX_STREAMS)
        // Generous, as a head that hyper refuses leaves no record.
        .max_header_list_size(4 * MAX_HEAD_BYTES as u32)
        .serve_connection(TokioIo::new(Downgrade::new(io, client.clone())), service);
    // Each request that an error cuts off writes its own record.
    let connection = pin!(connection);
    tokio::select! {
    biased;
    _ = until_closed(&client, connection, |it| it.graceful_shutdown()) => {}
    () = write_timeouts.run(client.gate().policy().settings.network.read_timeout.0) => {}
    }
}

async fn until_closed<C: Future>(
    client: &ClientConnection,
    mut connection: Pin<&mut C>,
    wind_down: impl FnOnce(Pin<&mut C>),
) -> C::Output {
    // Register the waker once. Later polls check a flag, because polling the token takes two locks.
    let mut closing = pin!(client.closing.cancelled());
    let mut is_registered = false;
    let closing = poll_fn(|cx| {
        if is_registered && !client.listener.is_closing() {
            return Poll::Pending;
        }
        is_registered = true;
        closing.as_mut().poll(cx)
    });
    tokio::select! {
        biased;
        ended = &mut connection => return ended,
        () = closing => wind_down(connection.as_mut()),
    }
    connection.await
}
