//! How a teammate's run gives its options to the gate: an HTTP upgrade at the start of a connection.
//!
//! The connection then carries the scraper's own proxy requests. So the options bind any client,
//! whatever credentials it sends, and no other connection.

use hyper::header::{CONNECTION, HeaderValue, UPGRADE};
use hyper::http::request::Parts;
use hyper::upgrade::OnUpgrade;
use hyper::{Response, StatusCode};
use hyper_util::rt::TokioIo;
use tracing::Instrument;

use super::client::ClientConnection;
use super::connection::serve_http1;
use super::response::ResponseBody;
use super::socket::Socket;
use crate::http::headers;

pub const RUN_PATH: &str = "/run";
pub const RUN_PROTOCOL: &str = "crawlgate";
/// Holds `RemoteRunOptions` as JSON.
pub const RUN_HEADER: &str = "crawlgate-run";

/// `None` if the request does not ask for this upgrade.
pub fn accept(client: &ClientConnection, head: &Parts) -> Option<Response<ResponseBody>> {
    let upgrade = head.extensions.get::<OnUpgrade>();
    let upgrade =
        upgrade.filter(|_| headers::list_has(&head.headers, UPGRADE, RUN_PROTOCOL))?.clone();
    let client = match serde_json::from_slice(head.headers.get(RUN_HEADER)?.as_bytes()) {
        Ok(options) => client.with_options(client.options.and(options)),
        Err(error) => return Some(ResponseBody::plain(StatusCode::BAD_REQUEST, error.to_string())),
    };
    let listener = client.listener.clone();
    let serving = async move {
        // Back to the bare socket, so that repeated upgrades do not pile up.
        if let Ok(Ok(parts)) = upgrade.await.map(|it| it.downcast::<TokioIo<Socket>>())
            && parts.read_buf.is_empty()
        {
            serve_http1(client, parts.io.into_inner()).await;
        }
    };
    listener.tasks.spawn(serving.in_current_span());
    let mut response = Response::new(ResponseBody::default());
    *response.status_mut() = StatusCode::SWITCHING_PROTOCOLS;
    response.headers_mut().insert(CONNECTION, HeaderValue::from_static("Upgrade"));
    response.headers_mut().insert(UPGRADE, HeaderValue::from_static(RUN_PROTOCOL));
    Some(response)
}
