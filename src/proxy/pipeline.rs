//! The way of a client's request, from top to bottom.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use futures_util::FutureExt;
use hyper::body::{Body, Incoming};
use hyper::header::{CONNECTION, HeaderValue, LOCATION};
use hyper::http::request::Parts;
use hyper::{Method, Request, Response, StatusCode};
use tracing::Instrument;

use super::client::{ClientConnection, ClientRequest};
use super::response::ResponseBody;
use super::{final_url, local_responses, relay, response_signals, teammate, tunnel};
use crate::gate::is_asset;
use crate::http::refusal::Refusal;
use crate::target::Target;
use crate::upstream::Upload;

/// Not an `async fn`: hyper never polls the future if the client has left already, and the request
/// must be recorded all the same.
pub fn answer(
    client: Arc<ClientConnection>,
    request: Request<Incoming>,
) -> impl Future<Output = Response<ResponseBody>> {
    let (mut head, body) = request.into_parts();
    if head.method == Method::CONNECT {
        return tunnel::open(client, head).boxed().left_future();
    }
    if let Some(page) = local_responses::about_the_gate(&client, &head) {
        return page.left_future();
    }
    if let Some(caller) = local_responses::asker(&client, &head) {
        return std::future::ready(teammate::answer(client, caller, body)).boxed().left_future();
    }
    if !body.is_end_stream() {
        client.flags.has_uploaded.store(true, Relaxed);
    }
    let mut context = ClientRequest::begin(client, &head);
    let (target, span) = (context.open(&head), context.span.clone());
    let upload = Upload::new(body, head.version, &mut context.request_hash);
    let answer = async move {
        let answer = match &target {
            Ok(target) => forward(&mut context, &head, target, upload).await,
            Err(refusal) => Err(refusal.clone()),
        };
        match answer {
            Ok(response) if response.status() == StatusCode::SWITCHING_PROTOCOLS => {
                relay::upgrade(context, &mut head, response)
            }
            Ok(response) => context.deliver(response),
            Err(refusal) => context.refuse(refusal, &head.headers),
        }
    };
    answer.instrument(span).right_future()
}

async fn forward(
    context: &mut ClientRequest,
    head: &Parts,
    target: &Target,
    upload: Upload,
) -> Result<Response<ResponseBody>, Refusal> {
    context.ask_for_proxy_password(head, target).await?;
    if let Some(page) = local_responses::as_last_hop(head) {
        return Ok(page);
    }
    if target.is_robots_txt()
        && let Some(copy) = local_responses::robots_txt(context, head, target).await?
    {
        return Ok(copy);
    }
    let mut response = context.send(head, target, upload).await?.map(ResponseBody::from);
    if response.status().is_redirection() {
        let next = response.headers().get(LOCATION).and_then(|it| target.join_header(it).ok());
        context.location = next.map(|it| it.masked().into());
    }
    final_url::check(context, target, response.headers()).await?;
    response_signals::check(context, target, &mut response).await?;
    // Its browser may have closed meanwhile. Crawlee then keeps the socket, and cannot exit until the gate closes it.
    if context.client.tunnel.is_none()
        && !context.waited().is_zero()
        && is_asset(target, &head.headers)
    {
        response.headers_mut().entry(CONNECTION).or_insert(HeaderValue::from_static("close"));
    }
    Ok(response)
}
