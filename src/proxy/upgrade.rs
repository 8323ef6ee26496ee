//! How a teammate's run gives its options to the gate: an HTTP upgrade at the start of a connection.
//!
//! The connection then carries the scraper's own bytes. So the options bind any client, whatever
//! credentials it sends, and no other connection. Without the upgrade, the answer is the run's status.

use futures_util::future::BoxFuture;
use hyper::header::{CONNECTION, HeaderValue, PROXY_AUTHORIZATION, UPGRADE};
use hyper::http::request::Parts;
use hyper::upgrade::OnUpgrade;
use hyper::{Response, StatusCode};
use hyper_util::rt::TokioIo;
use tracing::Instrument;

use super::bad_url::ExplainBadUrl;
use super::captured;
use super::client::ClientConnection;
use super::heartbeat::WithHeartbeat;
use super::identity::RemoteRunOptions;
use super::response::ResponseBody;
use super::run::Run;
use super::run_outcome::new_run;
use super::socket::Socket;
use super::teammate::token_sha256;
use crate::gate::Client;
use crate::http::headers;
use crate::review::StoredRun;

pub const RUN_PATH: &str = "/run";
pub const RUN_PROTOCOL: &str = "crawlgate";
/// Holds `RemoteRunOptions` as JSON.
pub const RUN_HEADER: &str = "crawlgate-run";

/// `None` if the request has no options, or is not admitted.
pub fn answer(
    client: &ClientConnection,
    head: &Parts,
) -> Option<BoxFuture<'static, Response<ResponseBody>>> {
    let identity = client.identify(&head.headers).ok()?;
    let options: RemoteRunOptions =
        match serde_json::from_slice(head.headers.get(RUN_HEADER)?.as_bytes()) {
            Ok(options) => options,
            Err(error) => {
                return Some(Box::pin(async move {
                    ResponseBody::plain(StatusCode::BAD_REQUEST, error.to_string())
                }));
            }
        };
    let listener = client.listener.clone();
    let run = listener.remote_runs.get_with(options.token, || {
        let stored = new_run(client.gate(), options.command.as_deref(), &identity.caller.crawler);
        Run::start(StoredRun { token_sha256: Some(token_sha256(options.token)), ..stored }).into()
    });
    let upgrade = head.extensions.get::<OnUpgrade>();
    let Some(upgrade) =
        upgrade.filter(|_| headers::list_has(&head.headers, UPGRADE, RUN_PROTOCOL)).cloned()
    else {
        return Some(Box::pin(async move { ResponseBody::json(&listener.status_of(&run).await) }));
    };
    let mut client = client.upgraded(None);
    client.run = Some(run);
    // A run within a run keeps the outer one's purposes.
    client.purposes = client.purposes.iter().chain(options.purposes.iter()).collect();
    // Copy it, because the request's header would keep the whole read buffer alive.
    let sent = head
        .headers
        .get(PROXY_AUTHORIZATION)
        .and_then(|it| HeaderValue::from_bytes(it.as_bytes()).ok());
    client.run_authorization = sent.or(client.run_authorization);
    let serving = async move {
        // Back to the bare socket, so that repeated upgrades do not pile up.
        if let Ok(Ok(parts)) =
            upgrade.await.map(|it| it.downcast::<TokioIo<ExplainBadUrl<WithHeartbeat<Socket>>>>())
            && parts.read_buf.is_empty()
        {
            captured::serve(client, parts.io.into_inner().io.io).await;
        }
    };
    listener.tasks.spawn(serving.in_current_span());
    let mut response = Response::new(ResponseBody::default());
    *response.status_mut() = StatusCode::SWITCHING_PROTOCOLS;
    response.headers_mut().insert(CONNECTION, HeaderValue::from_static("Upgrade"));
    response.headers_mut().insert(UPGRADE, HeaderValue::from_static(RUN_PROTOCOL));
    Some(Box::pin(async { response }))
}
