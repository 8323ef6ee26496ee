//! The way of a request, from top to bottom.

use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::Either;
use hyper::body::{Body, Incoming};
use hyper::http::request::Parts;
use hyper::{Method, Request, Response, StatusCode};

use super::admission::{Admitted, admit};
use super::client::ClientConnection;
use super::response::ResponseBody;
use super::visit::RequestContext;
use super::{fields, local_responses, relay, response_signals, tunnel};
use crate::cache::{CacheTransaction, Outcome, ResponseAction};
use crate::http::refusal::Refusal;
use crate::target::Target;
use crate::upstream::{ErrorKind, Upload};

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
    // Begun outside the future, which hyper never polls if the client has left already.
    let (mut context, upload) = (RequestContext::begin(client, &head), Upload::new(body));
    let opened = context.open(&head);
    Either::Right(async move {
        let answer = match opened {
            Ok(target) => forward(&mut context, &head, &target, upload).await,
            Err(refusal) => Err(refusal),
        };
        match answer {
            Ok(response) if response.status() == StatusCode::SWITCHING_PROTOCOLS => {
                relay::upgrade(context, &mut head, response)
            }
            Ok(response) => context.deliver(response),
            Err(refusal) => context.refuse(refusal, &head.headers),
        }
    })
}

async fn forward(
    context: &mut RequestContext,
    head: &Parts,
    target: &Target,
    upload: Upload,
) -> Result<Response<ResponseBody>, Refusal> {
    if let Some(page) = local_responses::as_last_hop(head) {
        return Ok(page);
    }
    if target.is_robots_txt()
        && let Some(copy) = Box::pin(local_responses::robots_txt(context, head, target)).await?
    {
        return Ok(copy);
    }
    let mut response = fetch(context, head, target, upload).await?;
    response_signals::unless_reserved(context, target, &mut response).await.map(|()| response)
}

async fn fetch(
    context: &mut RequestContext,
    head: &Parts,
    target: &Target,
    mut upload: Upload,
) -> Result<Response<ResponseBody>, Refusal> {
    let client = context.client.clone();
    let mut cache = CacheTransaction::new(&client.gate().cache, head, target);
    let can_repeat = head.method.is_idempotent() && upload.is_end_stream();
    let mut is_repeat = false;
    loop {
        // Site policy, robots.txt, usage signals, the cache, the wait for a slot, and a guarded dial.
        let (identity, link) = match admit(
            &client,
            context,
            head,
            target,
            &mut upload,
            &mut cache,
            is_repeat,
        )
        .await?
        {
            Admitted::Cached(hit) => return Ok(hit.map(ResponseBody::from)),
            Admitted::Cleared(identity, link) => (identity, link),
        };
        let mut request =
            fields::for_site(head, target, &identity.caller, std::mem::take(&mut upload));
        cache.on_request(request.headers_mut(), link.address);
        is_repeat = true;
        let response =
            match link.exchange(&client.worker.pool, target, request, || context.sent()).await {
                // The site closed an idle connection just as it was used. Once more, at its pace.
                Err(failure) if failure.kind == ErrorKind::Stale && can_repeat => continue,
                answer => answer?,
            };
        context.answered(target, &response, cache.outcome());
        let response = fields::for_client(response, head, &identity.caller)?;
        if !head.method.is_safe() {
            Box::pin(cache.invalidate(response.status(), response.headers())).await;
        }
        match cache.on_response(response) {
            ResponseAction::Pass(response) => return Ok(response.map(ResponseBody::from)),
            ResponseAction::Fill(response) => return Ok(response.map(ResponseBody::from)),
            ResponseAction::Revalidated(response) => {
                context.cache = Some(Outcome::Revalidated);
                context.permit = None;
                return Ok(response.map(ResponseBody::from));
            }
            ResponseAction::AskAgain => {}
        }
    }
}
