//! The one way out to a site. A rule about sending belongs here, so that it binds every request.

use std::borrow::Borrow;

use hyper::Response;
use hyper::body::Body as _;
use hyper::http::request::Parts;
use jiff::Timestamp;

use super::driver::{Admitted, Driver};
use super::{Client, RequestContext, headers};
use crate::cache::{CacheTransaction, Filling, Outcome, ResponseAction, Stored};
use crate::http::refusal::Refusal;
use crate::pacing::Permit;
use crate::policy::Caller;
use crate::target::Target;
use crate::upstream::{Download, ErrorKind, Upload, UpstreamError};

const MAX_ATTEMPTS: u32 = 3;

pub enum Body {
    Site(Download),
    /// From the site, and into the cache as it is read.
    Filling(Filling),
    Cached(Stored),
}

#[derive(Clone)]
pub enum SendError {
    Refused(Refusal),
    Upstream(UpstreamError),
}

impl<C: Client> RequestContext<C> {
    /// Answers a request from the cache, or sends it once it is allowed and has its slot.
    pub async fn send(
        &mut self,
        head: &Parts,
        target: &Target,
        mut upload: Upload,
    ) -> Result<Response<Body>, SendError> {
        let client = self.client.clone();
        let worker = client.worker();
        let mut cache = CacheTransaction::new(&worker.gate.cache, head, target);
        let has_body = !upload.is_end_stream();
        let can_repeat = head.method.is_idempotent() && !has_body;
        loop {
            // A request that cannot be sent again never risks an idle connection.
            let may_reuse = can_repeat && self.attempts == 0;
            let admitted = Driver::new(&client, self, head, target, &mut cache, may_reuse)
                .admit(&mut upload)
                .await;
            self.end_wait();
            if matches!(&admitted, Err(SendError::Upstream(it)) if it.kind == ErrorKind::Timeout) {
                self.on_dial_timeout(target);
            }
            let (identity, connection) = match admitted? {
                Admitted::Cached(hit) => return Ok(hit.map(Body::Cached)),
                Admitted::Ready(identity, connection) => (identity, connection),
            };
            let caller: &Caller = (*identity).borrow();
            let mut request =
                headers::upstream_request(head, target, caller, std::mem::take(&mut upload));
            cache.on_request(request.headers_mut(), connection.peer.address);
            self.is_signed = caller.signing(target).is_some_and(|(signer, form)| {
                signer.sign(
                    request.headers_mut(),
                    target.origin.authority(),
                    form,
                    Timestamp::now(),
                )
            });
            self.peer = connection.peer.clone();

            let is_timed = self.permit.as_ref().is_some_and(Permit::keeps_a_gap);
            let exchange = connection.send(&worker.pool, target, request, is_timed)?;
            self.on_sent();
            let answer = self.await_answer(exchange, caller, target, has_body).await;
            let may_retry = can_repeat && self.attempts < MAX_ATTEMPTS;
            let response = match answer {
                // The site closed an idle connection just as it was used. The repeat needs a new slot.
                Err(error) if error.kind == ErrorKind::Stale && may_retry => continue,
                answer => answer?,
            };
            self.cache = cache.outcome();
            let response = headers::downstream_response(response, head, caller)?;
            cache.invalidate(response.status(), response.headers()).await;
            match cache.on_response(response) {
                ResponseAction::Pass(response) => {
                    self.validator_hash = cache.private_validator(&response);
                    return Ok(response.map(Body::Site));
                }
                ResponseAction::Fill(response) => return Ok(response.map(Body::Filling)),
                ResponseAction::Revalidated(response) => {
                    self.cache = Some(Outcome::Revalidated);
                    self.permit = None;
                    self.unread_page = None;
                    return Ok(response.map(Body::Cached));
                }
                ResponseAction::Retry => {}
            }
        }
    }
}

impl From<Refusal> for SendError {
    fn from(refusal: Refusal) -> Self {
        Self::Refused(refusal)
    }
}

impl From<UpstreamError> for SendError {
    fn from(error: UpstreamError) -> Self {
        Self::Upstream(error)
    }
}

impl From<SendError> for Refusal {
    fn from(error: SendError) -> Self {
        match error {
            SendError::Refused(refusal) => refusal,
            SendError::Upstream(error) => error.into(),
        }
    }
}
