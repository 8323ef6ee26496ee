//! The way of a request, from top to bottom.

use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::Either;
use hyper::body::{Body, Incoming};
use hyper::http::request::Parts;
use hyper::{Method, Request, Response, StatusCode};

use super::admission::{Admitted, admit};
use super::client::Client;
use super::reply::Reply;
use super::visit::Visit;
use super::{fields, own_pages, relay, tunnel, withhold};
use crate::cache::{Concluded, Consult, Outcome};
use crate::refusal::Refusal;
use crate::target::Target;
use crate::upstream::{Fault, Upload};

pub fn answer(
    client: Arc<Client>,
    request: Request<Incoming>,
) -> impl Future<Output = Response<Reply>> {
    let (mut head, body) = request.into_parts();
    if head.method == Method::CONNECT {
        return tunnel::open(client, head).boxed().left_future();
    }
    if let Some(page) = own_pages::about_the_gate(&client, &head) {
        return page.left_future();
    }
    // Begun outside the future, which hyper never polls if the client has left already.
    let (mut visit, upload) = (Visit::begin(client, &head), Upload::new(body));
    let opened = visit.open(&head);
    Either::Right(async move {
        let answer = match opened {
            Ok(target) => forward(&mut visit, &head, &target, upload).await,
            Err(refusal) => Err(refusal),
        };
        match answer {
            Ok(response) if response.status() == StatusCode::SWITCHING_PROTOCOLS => {
                relay::upgrade(visit, &mut head, response)
            }
            Ok(response) => visit.deliver(response),
            Err(refusal) => visit.refuse(refusal, &head.headers),
        }
    })
}

async fn forward(
    visit: &mut Visit,
    head: &Parts,
    target: &Target,
    upload: Upload,
) -> Result<Response<Reply>, Refusal> {
    if let Some(page) = own_pages::as_last_hop(head) {
        return Ok(page);
    }
    if target.is_robots_txt()
        && let Some(copy) = Box::pin(own_pages::robots_txt(visit, head, target)).await?
    {
        return Ok(copy);
    }
    let mut response = fetch(visit, head, target, upload).await?;
    withhold::unless_reserved(visit, target, &mut response).await.map(|()| response)
}

async fn fetch(
    visit: &mut Visit,
    head: &Parts,
    target: &Target,
    mut upload: Upload,
) -> Result<Response<Reply>, Refusal> {
    let client = visit.client.clone();
    let mut cache = Consult::new(&client.gate().cache, head, target);
    let can_repeat = head.method.is_idempotent() && upload.is_end_stream();
    let mut is_repeat = false;
    loop {
        // Site policy, robots.txt, usage signals, the cache, the wait for a slot, and a guarded dial.
        let (identity, link) =
            match admit(&client, visit, head, target, &mut upload, &mut cache, is_repeat).await? {
                Admitted::Cached(hit) => return Ok(hit.map(Reply::from)),
                Admitted::Cleared(identity, link) => (identity, link),
            };
        let mut request =
            fields::for_site(head, target, &identity.caller, std::mem::take(&mut upload));
        cache.sending(request.headers_mut(), link.address);
        is_repeat = true;
        let response =
            match link.exchange(&client.worker.pool, target, request, || visit.sent()).await {
                // The site closed an idle connection just as it was used. Once more, at its pace.
                Err(failure) if failure.fault == Fault::Stale && can_repeat => continue,
                answer => answer?,
            };
        visit.answered(target, &response, cache.outcome());
        let response = fields::for_client(response, head, &identity.caller)?;
        if !head.method.is_safe() {
            Box::pin(cache.invalidate(response.status(), response.headers())).await;
        }
        match cache.conclude(response) {
            Concluded::Pass(response) => return Ok(response.map(Reply::from)),
            Concluded::Fill(response) => return Ok(response.map(Reply::from)),
            Concluded::Revalidated(response) => {
                visit.cache = Some(Outcome::Revalidated);
                visit.turn = None;
                return Ok(response.map(Reply::from));
            }
            Concluded::AskAgain => {}
        }
    }
}
