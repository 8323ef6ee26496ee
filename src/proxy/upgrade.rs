//! How a teammate's run gives its options to the gate: an HTTP upgrade at the start of a connection.
//!
//! The connection then carries the scraper's own proxy requests. So the options bind any client,
//! whatever credentials it sends, and no other connection.

use hyper::header::{CONNECTION, HeaderValue, UPGRADE};
use hyper::http::request::Parts;
use hyper::upgrade::OnUpgrade;
use hyper::{Response, StatusCode};
use hyper_util::rt::TokioIo;
use serde::{Deserialize, Serialize};
use tracing::Instrument;

use super::client::ClientConnection;
use super::connection::serve_http1;
use super::local_responses::PLAIN;
use super::response::ResponseBody;
use super::socket::Socket;
use crate::config::Purposes;
use crate::http::headers;

pub const RUN_PATH: &str = "/run";
pub const RUN_PROTOCOL: &str = "crawlgate";
/// Holds `RemoteRunOptions` as JSON.
pub const RUN_HEADER: &str = "crawlgate-run";

/// Any client may send these, so none of them may loosen a rule.
/// A gate refuses one that it does not know, rather than drop it.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct RemoteRunOptions {
    /// Beside those in the gate's settings.
    pub purposes: Purposes,
}

impl RemoteRunOptions {
    /// For a run within a run.
    fn and(&self, more: Self) -> Self {
        Self { purposes: self.purposes.iter().chain(more.purposes.iter()).collect() }
    }
}

/// `None` if the request does not ask for this upgrade.
pub fn accept(client: &ClientConnection, head: &Parts) -> Option<Response<ResponseBody>> {
    let upgrade = head.extensions.get::<OnUpgrade>();
    let upgrade =
        upgrade.filter(|_| headers::list_has(&head.headers, UPGRADE, RUN_PROTOCOL))?.clone();
    let client = match serde_json::from_slice(head.headers.get(RUN_HEADER)?.as_bytes()) {
        Ok(options) => client.with_options(client.options.and(options)),
        Err(error) => {
            return Some(ResponseBody::page(StatusCode::BAD_REQUEST, PLAIN, error.to_string()));
        }
    };
    client.listener.clone().tasks.spawn(
        async move {
            // Back to the bare socket, so that repeated upgrades do not pile up.
            if let Ok(Ok(parts)) = upgrade.await.map(|it| it.downcast::<TokioIo<Socket>>())
                && parts.read_buf.is_empty()
            {
                serve_http1(client, parts.io.into_inner()).await;
            }
        }
        .in_current_span(),
    );
    let mut response = Response::new(ResponseBody::default());
    *response.status_mut() = StatusCode::SWITCHING_PROTOCOLS;
    response.headers_mut().insert(CONNECTION, HeaderValue::from_static("Upgrade"));
    response.headers_mut().insert(UPGRADE, HeaderValue::from_static(RUN_PROTOCOL));
    Some(response)
}
