//! Connections whose bytes the gate copies without reading: WebSockets, and `pass_through` tunnels.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use hyper::http::request::Parts;
use hyper::upgrade::OnUpgrade;
use hyper::{HeaderMap, Response, StatusCode};
use hyper_util::rt::TokioIo;
use tokio_util::io::InspectReader;

use super::response::ResponseBody;
use super::visit::RequestContext;
use crate::config::Mode;
use crate::http::refusal::Refusal;
use crate::policy::{Exception, PolicyRequest};
use crate::target::Target;
use crate::upstream::Stream;

/// Nothing shows when such a connection is between messages, so a stop ends it once it has been still this long.
const CLOSING_TIME: Duration = Duration::from_secs(2);

pub async fn pass_through(
    mut context: Box<RequestContext>,
    policy_request: &PolicyRequest<'_>,
    mut head: Parts,
) -> Response<ResponseBody> {
    context.verdict.exceptions.push(Exception::PassThrough);
    let dialled = match context.client.worker.buffer.is_full() {
        true => Err(super::admission::cannot_record("the journal")),
        false => {
            policy_request.route.tunnel(&policy_request.target.origin).await.map_err(Refusal::from)
        }
    };
    match dialled {
        Ok(site) => {
            context.sent();
            context.status = Some(StatusCode::OK);
            let stays = |policy_request: &PolicyRequest| policy_request.passes_through();
            spawn(context, &mut head, policy_request.target.clone(), async { Some(site) }, stays);
            Response::new(ResponseBody::default())
        }
        Err(refusal) => context.refuse(refusal, &head.headers),
    }
}

pub fn upgrade(
    mut context: Box<RequestContext>,
    head: &mut Parts,
    mut response: Response<ResponseBody>,
) -> Response<ResponseBody> {
    // An upgraded connection no longer counts as in flight.
    (context.permit, context.status) = (None, Some(response.status()));
    let (upgrade, download) =
        (hyper::upgrade::on(&mut response), response.body_mut().take_download());
    let site = async { download?.upgraded(upgrade).await };
    if let Ok(target) = context.client.target(head) {
        let stays = |policy_request: &PolicyRequest| {
            policy_request.passes_through()
                || policy_request.caller.mode == Mode::Report
                || policy_request.site_objection().is_none()
        };
        spawn(context, head, target, site, stays);
    }
    response
}

/// Relays until either side is done, or new settings no longer let the connection `stay`.
fn spawn(
    mut context: Box<RequestContext>,
    head: &mut Parts,
    target: Target,
    site: impl Future<Output = Option<Stream>> + Send + 'static,
    stays: fn(&PolicyRequest) -> bool,
) {
    let (upgrade, headers): (Option<OnUpgrade>, HeaderMap) =
        (head.extensions.remove(), std::mem::take(&mut head.headers));
    let client = context.client.clone();
    client.listener.tasks.clone().spawn(async move {
        let (Some(upgrade), Some(site)) = (upgrade, site.await) else { return };
        let Ok(upgraded) = upgrade.await else { return };
        let [down, up] = [0, 0].map(AtomicU64::new);
        let is_revoked = async {
            while let Ok(identity) = client.identify(&headers)
                && stays(&PolicyRequest::new(&identity.caller, &target, &client.worker.pool, false))
            {
                identity.caller.policy.superseded.cancelled().await;
            }
        };
        let is_stopping = async {
            client.closing.cancelled().await;
            let (moved, mut last) = (|| Some(down.load(Relaxed) + up.load(Relaxed)), None);
            while std::mem::replace(&mut last, moved()) != last {
                tokio::time::sleep(CLOSING_TIME).await;
            }
        };
        let mut site = InspectReader::new(site, |read| {
            context.bytes = down.fetch_add(read.len() as u64, Relaxed) + read.len() as u64
        });
        let mut upgraded = InspectReader::new(TokioIo::new(upgraded), |read| {
            _ = up.fetch_add(read.len() as u64, Relaxed)
        });
        let has_ended = tokio::select! {
            _ = tokio::io::copy_bidirectional(&mut upgraded, &mut site) => true,
            () = is_revoked => false,
            () = is_stopping => false,
        };
        context.outcome = has_ended.then_some(Ok(()));
    });
}
