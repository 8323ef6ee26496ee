//! Connections whose bytes the gate copies without reading: WebSockets, and `pass_through` tunnels.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use hyper::http::request::Parts;
use hyper::upgrade::OnUpgrade;
use hyper::{HeaderMap, Response, StatusCode};
use hyper_util::rt::TokioIo;
use tokio_util::io::InspectReader;

use super::client::ClientRequest;
use super::connection::Io;
use super::response::ResponseBody;
use crate::config::Mode;
use crate::gate::Client;
use crate::http::refusal::Refusal;
use crate::policy::{Exception, PolicyRequest, explain};
use crate::target::Target;
use crate::upstream::Stream;

/// The gate cannot see where messages end, so a stop closes the connection once it has been idle this long.
const CLOSING_TIME: Duration = Duration::from_secs(2);

/// Whether a connection may stay open under new settings.
type Stays = fn(&PolicyRequest) -> bool;

pub async fn dial(
    context: &mut ClientRequest,
    request: &PolicyRequest<'_>,
) -> Result<Stream, Refusal> {
    context.verdict.exceptions.push(Exception::PassThrough);
    if context.client.worker.buffer.is_full() {
        return Err(explain::cannot_record("the journal"));
    }
    let site = request.route.tunnel(&request.target.origin).await?;
    context.on_sent();
    context.status = Some(StatusCode::OK);
    Ok(site)
}

pub async fn pass_through(
    mut context: Box<ClientRequest>,
    request: &PolicyRequest<'_>,
    mut head: Parts,
) -> Response<ResponseBody> {
    match dial(&mut context, request).await {
        Ok(site) => {
            spawn(context, &mut head, request.target.clone(), async { Some(site) }, |it| {
                it.passes_through()
            });
            Response::new(ResponseBody::default())
        }
        Err(refusal) => context.refuse(refusal, &head.headers),
    }
}

pub fn upgrade(
    mut context: Box<ClientRequest>,
    head: &mut Parts,
    mut response: Response<ResponseBody>,
) -> Response<ResponseBody> {
    // An upgraded connection no longer counts as in flight.
    context.permit = None;
    context.status = Some(response.status());
    let upgrade = hyper::upgrade::on(&mut response);
    let download = response.body_mut().take_download();
    let site = async { download?.upgraded(upgrade).await };
    if let Ok(target) = context.client.target(head) {
        let stays = |request: &PolicyRequest| {
            let is_allowed =
                request.caller.mode == Mode::Report || request.site_objection().is_none();
            request.passes_through() || is_allowed && request.check_denial().is_ok()
        };
        spawn(context, head, target, site, stays);
    }
    response
}

fn spawn(
    context: Box<ClientRequest>,
    head: &mut Parts,
    target: Target,
    site: impl Future<Output = Option<Stream>> + Send + 'static,
    stays: Stays,
) {
    let upgrade = head.extensions.remove::<OnUpgrade>();
    let headers = std::mem::take(&mut head.headers);
    context.client.listener.tasks.clone().spawn(async move {
        let (Some(upgrade), Some(site)) = (upgrade, site.await) else { return };
        let Ok(upgraded) = upgrade.await else { return };
        copy(context, &headers, &target, TokioIo::new(upgraded), site, stays).await;
    });
}

/// Relays until either side is done, or new settings no longer let the connection stay.
pub async fn copy(
    mut context: Box<ClientRequest>,
    headers: &HeaderMap,
    target: &Target,
    io: impl Io,
    site: Stream,
    stays: Stays,
) {
    let client = context.client.clone();
    let [down, up] = [0, 0].map(AtomicU64::new);
    let is_revoked = async {
        while let Ok(identity) = client.identify(headers)
            && stays(&PolicyRequest::new(&identity.caller, target, false))
        {
            identity.caller.policy.superseded.cancelled().await;
        }
    };
    let is_stopping = async {
        client.closing.cancelled().await;
        let moved = || down.load(Relaxed) + up.load(Relaxed);
        loop {
            let before = moved();
            tokio::time::sleep(CLOSING_TIME).await;
            if moved() == before {
                break;
            }
        }
    };
    let mut site = InspectReader::new(site, |read| {
        context.bytes = down.fetch_add(read.len() as u64, Relaxed) + read.len() as u64
    });
    let mut upgraded = InspectReader::new(io, |read| _ = up.fetch_add(read.len() as u64, Relaxed));
    let has_ended = tokio::select! {
        _ = tokio::io::copy_bidirectional(&mut upgraded, &mut site) => true,
        () = is_revoked => false,
        () = is_stopping => false,
    };
    context.outcome = has_ended.then_some(Ok(()));
}
