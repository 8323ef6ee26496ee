//! Connections whose bytes the gate copies without reading: WebSockets, and `pass_through` tunnels.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use hyper::http::request::Parts;
use hyper::upgrade::OnUpgrade;
use hyper::{HeaderMap, Response, StatusCode};
use hyper_util::rt::TokioIo;
use tokio_util::io::InspectReader;

use super::reply::Reply;
use super::visit::Visit;
use crate::config::Mode;
use crate::policy::{Errand, Exception};
use crate::refusal::Refusal;
use crate::target::Target;
use crate::upstream::Stream;

/// Nothing shows when such a connection is between messages, so a stop ends it once it has been still this long.
const CLOSING_TIME: Duration = Duration::from_secs(2);

pub async fn pass_through(
    mut visit: Box<Visit>,
    errand: &Errand<'_>,
    mut head: Parts,
) -> Response<Reply> {
    visit.verdict.exceptions.push(Exception::PassThrough);
    let dialled = match visit.client.worker.lane.is_full() {
        true => Err(super::admission::cannot_record("the journal")),
        false => errand.route.tunnel(&errand.target.origin).await.map_err(Refusal::from),
    };
    match dialled {
        Ok(site) => {
            visit.sent();
            visit.status = Some(StatusCode::OK);
            let stays = |errand: &Errand| errand.passes_through();
            spawn(visit, &mut head, errand.target.clone(), async { Some(site) }, stays);
            Response::new(Reply::default())
        }
        Err(refusal) => visit.refuse(refusal, &head.headers),
    }
}

pub fn upgrade(
    mut visit: Box<Visit>,
    head: &mut Parts,
    mut response: Response<Reply>,
) -> Response<Reply> {
    // An upgraded connection no longer counts as in flight.
    (visit.turn, visit.status) = (None, Some(response.status()));
    let (upgrade, download) =
        (hyper::upgrade::on(&mut response), response.body_mut().take_download());
    let site = async { download?.upgraded(upgrade).await };
    if let Ok(target) = visit.client.target(head) {
        let stays = |errand: &Errand| {
            errand.passes_through()
                || errand.caller.mode == Mode::Report
                || errand.site_objection().is_none()
        };
        spawn(visit, head, target, site, stays);
    }
    response
}

/// Relays until either side is done, or new settings no longer let the connection `stay`.
fn spawn(
    mut visit: Box<Visit>,
    head: &mut Parts,
    target: Target,
    site: impl Future<Output = Option<Stream>> + Send + 'static,
    stays: fn(&Errand) -> bool,
) {
    let (upgrade, headers): (Option<OnUpgrade>, HeaderMap) =
        (head.extensions.remove(), std::mem::take(&mut head.headers));
    let client = visit.client.clone();
    client.entrance.tasks.clone().spawn(async move {
        let (Some(upgrade), Some(site)) = (upgrade, site.await) else { return };
        let Ok(upgraded) = upgrade.await else { return };
        let [down, up] = [0, 0].map(AtomicU64::new);
        let is_revoked = async {
            while let Ok(identity) = client.identify(&headers)
                && stays(&Errand::new(&identity.caller, &target, &client.worker.pool, false))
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
            visit.bytes = down.fetch_add(read.len() as u64, Relaxed) + read.len() as u64
        });
        let mut upgraded = InspectReader::new(TokioIo::new(upgraded), |read| {
            _ = up.fetch_add(read.len() as u64, Relaxed)
        });
        let has_ended = tokio::select! {
            _ = tokio::io::copy_bidirectional(&mut upgraded, &mut site) => true,
            () = is_revoked => false,
            () = is_stopping => false,
        };
        visit.outcome = has_ended.then_some(Ok(()));
    });
}
