//! Requests that the gate answers from what it has.

use std::future::ready;

use futures_util::future::BoxFuture;
use hyper::header::{HeaderValue, ORIGIN, PROXY_AUTHORIZATION, RETRY_AFTER};
use hyper::http::request::Parts;
use hyper::{Method, Response, StatusCode, Version};

use super::client::{ClientConnection, ClientRequest};
use super::response::{PLAIN, ResponseBody};
use super::teammate::ASK_PATH;
use super::upgrade::{self, RUN_PATH};
use crate::config::Mode;
use crate::gate::{self, Client, Waits};
use crate::http::refusal::Refusal;
use crate::policy::{CachedRobots, Caller, Lookup, PolicyRequest};
use crate::target::Target;
use crate::tls::ClientFiles;

/// The CA certificate, for anyone.
pub const CA_PATH: &str = "/ca.pem";
/// What comes between a gate's URL and the fingerprint of its CA.
pub const FINGERPRINT_MARK: &str = "#sha256=";
/// The totals of the crawler that asks.
const COUNTS_PATH: &str = "/counts";

fn is_for_the_gate(client: &ClientConnection, head: &Parts) -> bool {
    let is_for_site =
        client.tunnel.is_some() || client.captured.is_some() || head.uri.authority().is_some();
    !is_for_site && client.host_from_node(head).is_none()
}

/// Who it is from, if this is a teammate's question. One that is not admitted is refused like any request.
pub fn asker(client: &ClientConnection, head: &Parts) -> Option<Caller> {
    let is_question =
        head.method == Method::POST && head.uri.path() == ASK_PATH && is_for_the_gate(client, head);
    let has = |name| head.headers.contains_key(name);
    // A browser's POST has an Origin. A run's port lends its crawler to any local user, but not that crawler's records.
    let is_from_command = || {
        !has(ORIGIN)
            && client.listener.run_options.is_none()
            && (client.run_authorization.is_none() || has(PROXY_AUTHORIZATION))
    };
    (is_question && is_from_command())
        .then(|| Some(client.identify(&head.headers).ok()?.caller.clone()))?
}

/// What a teammate's `run --gate` asks of the gate itself.
pub fn about_the_gate(
    client: &ClientConnection,
    head: &Parts,
) -> Option<BoxFuture<'static, Response<ResponseBody>>> {
    if !is_for_the_gate(client, head) || head.method != Method::GET {
        return None;
    }
    match head.uri.path() {
        CA_PATH => {
            let pem = ClientFiles::pem(&client.gate().certificates.authority.chain[..1]);
            let kind = HeaderValue::from_static("application/x-pem-file");
            Some(Box::pin(ready(ResponseBody::page(StatusCode::OK, kind, pem))))
        }
        COUNTS_PATH => {
            let summary = client.identify(&head.headers).ok()?.counts.summary();
            Some(Box::pin(ready(ResponseBody::json(&summary))))
        }
        RUN_PATH => upgrade::answer(client, head),
        _ => None,
    }
}

/// For an OPTIONS or TRACE that may go no further. A TRACE is not echoed, as it may hold credentials.
pub fn as_last_hop(head: &Parts) -> Option<Response<ResponseBody>> {
    gate::headers::forwards_left(head).filter(|&left| left == 0)?;
    let status =
        if head.method == Method::TRACE { StatusCode::NOT_IMPLEMENTED } else { StatusCode::OK };
    Some(ResponseBody::plain(status, ""))
}

/// The gate's copy of robots.txt, so that a crawler which checks for itself costs the site nothing.
/// `None` if this request is to be forwarded like any other.
pub async fn robots_txt(
    context: &mut ClientRequest,
    head: &Parts,
    target: &Target,
) -> Result<Option<Response<ResponseBody>>, Refusal> {
    let caller = &context.identify(&head.headers)?.clone().caller;
    let request = PolicyRequest::new(caller, target, head.version == Version::HTTP_2);
    if request.passes_through() || !matches!(head.method, Method::GET | Method::HEAD) {
        return Ok(None);
    }
    request.check_denial()?;
    if let Some(objection) = request.site_objection().filter(|_| caller.mode == Mode::Enforce) {
        return Err(objection);
    }
    let lookup = context.client.worker.robots_txt(&request, Waits::without_retries(caller)).await?;
    let copy = match lookup {
        Lookup::Copy(copy) | Lookup::LastCopy(copy) => copy,
        Lookup::Unreachable { cause, retry_in, .. } => {
            let status = cause.status.filter(|&it| it != StatusCode::PROXY_AUTHENTICATION_REQUIRED);
            let failure = || Refusal::from(cause.failure.clone()).retry_after(retry_in);
            let mut page = ResponseBody::plain(status.ok_or_else(failure)?, "");
            page.headers_mut().insert(RETRY_AFTER, (retry_in.as_secs() + 1).into());
            return Ok(Some(page));
        }
    };
    let page = page_of(&copy);
    context.verdict.copy = Some(copy);
    Ok(Some(page))
}

fn page_of(copy: &CachedRobots) -> Response<ResponseBody> {
    // Redirects that loop mean no rules, which is what a 404 says.
    let status = StatusCode::from_u16(copy.answer.status).ok().filter(|it| !it.is_redirection());
    let content_type = copy.answer.content_type.as_deref().and_then(|it| it.parse().ok());
    let status = status.unwrap_or(StatusCode::NOT_FOUND);
    ResponseBody::page(status, content_type.unwrap_or(PLAIN), copy.whole_lines())
}
