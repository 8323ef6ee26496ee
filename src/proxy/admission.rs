//! Judges a request, waits for its slot and gets it a connection.
//!
//! Every wait leads back to the top of one loop, so whatever is sent was judged after its last
//! wait, by the settings and the robots.txt in force at that moment.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use hyper::body::Body;
use hyper::header::{EXPECT, HeaderName};
use hyper::http::request::Parts;
use hyper::{Response, StatusCode, Version};

use super::client::{ClientConnection, Identity};
use super::visit::RequestContext;
use crate::cache::{CacheTransaction, Outcome, SessionOwner, Stored};
use crate::config::Mode;
use crate::http::headers;
use crate::http::refusal::{Reason, Refusal};
use crate::pacing::{CommitOutcome, Pace, Permit, Progress, Quota, now};
use crate::policy::{Exception, PolicyRequest};
use crate::target::Target;
use crate::upstream::{Pool, Upload, UpstreamConnection, UpstreamError};
use crate::util::text::format_duration;

const PREFER: HeaderName = HeaderName::from_static("prefer");
/// Reading a body tells its sender to go ahead, so one that asked first is left alone for as
/// long as clients wait for that word anyway.
const CONTINUE_AFTER: Duration = Duration::from_secs(1);
/// Hours and days pass on the wall clock, which can jump, so a long hold looks at it again.
const MAX_SLEEP: Duration = Duration::from_secs(60);
/// What a first fetch of robots.txt may add to `Prefer: wait`, so that `wait=0` is not always refused.
const TIME_TO_FETCH: Duration = Duration::from_secs(2);
const RETRY_SOON: Duration = Duration::from_secs(5);

pub enum Admitted {
    Cached(Response<Stored>),
    /// The visit holds a turn, which must be stamped.
    Cleared(Arc<Identity>, Box<UpstreamConnection>),
}

/// A repeat gets a new connection, as does a request that could not be repeated.
pub async fn admit(
    client: &ClientConnection,
    context: &mut RequestContext,
    head: &Parts,
    target: &Target,
    upload: &mut Upload,
    cache: &mut CacheTransaction<'_>,
    is_repeat: bool,
) -> Result<Admitted, Refusal> {
    let has_body = !upload.is_end_stream();
    let hung_up = async {
        if head.headers.contains_key(EXPECT) {
            Box::pin(tokio::time::sleep(CONTINUE_AFTER)).await;
        }
        upload.until_broken().await;
    };
    let patience = headers::seconds_in(&head.headers, PREFER, "wait").unwrap_or(Duration::MAX);
    let asked_at = if is_repeat { now() } else { context.began };
    context.permit = None;
    let mut admission = Admission {
        pool: &client.worker.pool,
        context,
        head,
        target,
        asked_at,
        patience,
        may_reuse: !is_repeat && !has_body && head.method.is_idempotent(),
        cache,
        has_body,
        link: None,
        bursts: None,
    };
    tokio::select! {
        biased;
        admitted = admission.run() => admitted,
        () = hung_up => Err(Refusal::new(Reason::Abandoned, "the request's body broke off")),
        () = client.closing.cancelled() => Err(Refusal::new(Reason::Overloaded, "the gate is stopping").retry_after(RETRY_SOON)),
    }
}

struct Admission<'a, 'c> {
    pool: &'a Arc<Pool>,
    cache: &'a mut CacheTransaction<'c>,
    has_body: bool,
    context: &'a mut RequestContext,
    head: &'a Parts,
    target: &'a Target,
    asked_at: Instant,
    /// `Prefer: wait`.
    patience: Duration,
    may_reuse: bool,
    /// Dialled before the last judgement.
    link: Option<Result<Box<UpstreamConnection>, UpstreamError>>,
    /// Decided once, as it uses up part of a page's allowance.
    bursts: Option<bool>,
}

impl Admission<'_, '_> {
    async fn run(&mut self) -> Result<Admitted, Refusal> {
        let pool = self.pool;
        let mut has_redialled = false;
        loop {
            let identity = self.context.identify(&self.head.headers)?.clone();
            let policy_request = PolicyRequest::new(
                &identity.caller,
                self.target,
                pool,
                self.head.version == Version::HTTP_2,
            );
            let verdict = self.judge(&policy_request).await;
            if verdict.is_ok()
                && let Some(hit) = self.look_in_cache(&policy_request).await?
            {
                return Ok(Admitted::Cached(hit));
            }
            let quota = match verdict.and_then(|()| policy_request.quota()) {
                Ok(quota) => quota,
                Err(refusal)
                    if refusal.status == StatusCode::TOO_MANY_REQUESTS
                        || refusal.reason == Reason::ClusterUnavailable =>
                {
                    Box::pin(self.hold(&policy_request, refusal)).await?;
                    continue;
                }
                Err(refusal) => return Err(refusal),
            };
            let has_turn = self.queue(&policy_request)?;
            if let Some(flight) = self.cache.fetch_to_follow(has_turn) {
                (self.context.permit, self.link) = (None, None);
                self.context.start_waiting();
                Box::pin(self.cache.follow(flight, self.deadline(&policy_request))).await;
                self.context.stop_waiting();
                continue;
            }
            if !has_turn {
                if Box::pin(self.wait_for_turn(&policy_request)).await? == Some(Progress::Soon) {
                    self.link = Some(
                        pool.connect(&policy_request.route, &self.target.origin, self.may_reuse)
                            .await,
                    );
                }
                continue;
            }

            // One that was closed while it waited is replaced, but only once: a site may close them all.
            self.link.take_if(|link| {
                link.as_mut().is_ok_and(|it| {
                    !it.matches_route(&policy_request.route)
                        || !it.can_take(self.may_reuse)
                            && !std::mem::replace(&mut has_redialled, true)
                })
            });
            let link = match self.link.take() {
                Some(link) => link,
                None => {
                    let mut link = std::pin::pin!(pool.connect(
                        &policy_request.route,
                        &self.target.origin,
                        self.may_reuse
                    ));
                    let Some(idle) = link.as_mut().now_or_never() else {
                        self.link = Some(link.await);
                        continue;
                    };
                    idle
                }
            };
            let link = link.inspect_err(|failure| self.context.dial_failed(failure))?;
            if self.clear(&policy_request, quota).await? {
                return Ok(Admitted::Cleared(identity, link));
            }
            self.link = Some(Ok(link));
            has_redialled = false;
        }
    }

    fn deadline(&self, policy_request: &PolicyRequest) -> Instant {
        self.asked_at + policy_request.caller.max_wait.min(self.patience)
    }

    async fn judge(&mut self, policy_request: &PolicyRequest<'_>) -> Result<(), Refusal> {
        if self.context.client.worker.buffer.is_full() {
            return Err(cannot_record("the journal"));
        }
        let (caller, verdict) = (policy_request.caller, &mut self.context.verdict);
        let hold = caller.policy.settings.robots.hold.0.min(self.patience);
        let judging = policy_request.judge(hold, caller.max_wait.min(self.patience));
        *verdict = match self.patience {
            Duration::MAX => judging.await?,
            patience => {
                let late = |_| {
                    Refusal::new(
                        Reason::WaitExceeded,
                        "the site's robots.txt is still being fetched",
                    )
                    .retry_after(RETRY_SOON)
                };
                Box::pin(tokio::time::timeout(patience + TIME_TO_FETCH, judging))
                    .await
                    .map_err(late)??
            }
        };
        verdict
            .objection
            .take_if(|_| policy_request.caller.mode == Mode::Enforce)
            .map_or(Ok(()), Err)
    }

    async fn look_in_cache(
        &mut self,
        policy_request: &PolicyRequest<'_>,
    ) -> Result<Option<Response<Stored>>, Refusal> {
        let Some(viewer) = policy_request.viewer(|| session_holder(&self.context.client)) else {
            self.cache.release();
            return Ok(None);
        };
        let hit = self.cache.lookup(&viewer, self.has_body).await;
        if hit.is_some() {
            (self.context.permit, self.context.cache) = (None, Some(Outcome::Hit));
        } else if self.cache.is_only_if_cached() {
            return Err(Refusal::new(
                Reason::NotCached,
                "the request says only-if-cached, and the cache has nothing for it",
            ));
        }
        Ok(hit)
    }

    /// Joins the host's queue, or keeps the place already held. Returns whether its turn has come.
    fn queue(&mut self, policy_request: &PolicyRequest) -> Result<bool, Refusal> {
        let verdict = &mut self.context.verdict;
        let bursts = &self.context.client.listener.gate.bursts;
        let is_asset =
            || bursts.take(&policy_request.caller.crawler, self.target, &self.head.headers, now());
        if let Some(pace) = &mut verdict.pace
            && policy_request.caller.may_burst
            && *self.bursts.get_or_insert_with(is_asset)
        {
            *pace = Pace::new(pace.max_in_flight);
            verdict.exceptions.push(Exception::Burst);
        }
        let (key, host, crawler) =
            (policy_request.pace_key(), self.target.origin.host(), &policy_request.caller.crawler);
        match (&mut self.context.permit, verdict.pace) {
            (permit, None) => *permit = None,
            (Some(permit), Some(pace)) if permit.is_at(key) => permit.set_pace(crawler, pace),
            (permit, Some(pace)) => {
                let full = || {
                    Refusal::new(
                        Reason::Overloaded,
                        format!("too many requests are waiting for {host}, or too many hosts are being paced"),
                    )
                    .advise("Lower the crawler's concurrency.")
                    .retry_after(RETRY_SOON)
                };
                *permit = Some(
                    policy_request
                        .caller
                        .policy
                        .pacer
                        .permit(key, host.as_str(), crawler, pace)
                        .ok_or_else(full)?,
                );
            }
        }
        Ok(self.context.permit.as_ref().is_none_or(Permit::is_granted))
    }

    /// Gives out a 429 only after the whole wait: clients that ignore Retry-After would otherwise
    /// run through their queues in moments.
    async fn hold(
        &mut self,
        policy_request: &PolicyRequest<'_>,
        refusal: Refusal,
    ) -> Result<(), Refusal> {
        (self.context.permit, self.link) = (None, None);
        self.cache.release();
        let deadline = self.deadline(policy_request);
        // The gate's own commands heed a refusal, so they need not sit out a hopeless wait.
        let is_internal =
            self.context.client.listener.run_options.as_ref().is_some_and(|it| it.is_internal);
        if now() + refusal.retry_after.filter(|_| is_internal).unwrap_or_default() >= deadline {
            return Err(refusal);
        }
        let wake_at = deadline.min(now() + refusal.retry_after.unwrap_or_default().min(MAX_SLEEP));
        self.context.held_by = Some(refusal.cause.into());
        self.context.start_waiting();
        _ = tokio::time::timeout_at(
            wake_at.into(),
            policy_request.caller.policy.superseded.cancelled(),
        )
        .await;
        self.context.stop_waiting();
        Ok(())
    }

    /// `None` if the settings changed first.
    async fn wait_for_turn(
        &mut self,
        policy_request: &PolicyRequest<'_>,
    ) -> Result<Option<Progress>, Refusal> {
        let deadline = self.deadline(policy_request);
        self.context.start_waiting();
        let Some(permit) = &mut self.context.permit else { return Ok(None) };
        let outcome = tokio::select! {
            biased;
            progress = permit.progress(self.link.is_none()) => Ok(Some(progress)),
            () = policy_request.caller.policy.superseded.cancelled() => Ok(None),
            () = tokio::time::sleep_until(deadline.into()) => Err(wait_exceeded(policy_request, permit, deadline - self.asked_at)),
        };
        self.context.stop_waiting();
        outcome
    }

    /// Whether the request may be written now.
    async fn clear(
        &mut self,
        policy_request: &PolicyRequest<'_>,
        quota: Option<Quota>,
    ) -> Result<bool, Refusal> {
        let Some(permit) = &mut self.context.permit else { return Ok(true) };
        let cleared = permit.commit(&policy_request.caller.crawler, quota).await;
        let goes = cleared
            .map_err(|error| cannot_record(&format!("the state database ({error})")))?
            == CommitOutcome::Go;
        if goes && policy_request.caller.may_burst {
            self.context.client.gate().bursts.sent(
                &policy_request.caller.crawler,
                self.target,
                &self.head.headers,
                now(),
            );
        }
        Ok(goes)
    }
}

/// A run keeps its cookies until it ends. Of other clients, only the connection is known.
fn session_holder(client: &Arc<ClientConnection>) -> SessionOwner {
    match client.listener.run_options {
        Some(_) => Arc::downgrade(&client.listener) as SessionOwner,
        None => Arc::downgrade(client) as SessionOwner,
    }
}

fn wait_exceeded(policy_request: &PolicyRequest, permit: &Permit, waited: Duration) -> Refusal {
    if let Err(refusal) = policy_request.quota() {
        return refusal;
    }
    let refusal = match policy_request.caller.policy.pacer.pause_left(policy_request.pace_key()) {
        Some(left) => crate::policy::paused(policy_request.target, left),
        None => Refusal::new(
            Reason::WaitExceeded,
            format!(
                "no slot for {} came within {}: it takes one request every {}, and {} at once",
                policy_request.target.origin.host(),
                format_duration(waited),
                format_duration(permit.pace().longest()),
                permit.pace().max_in_flight
            ),
        )
        .advise("Send this host fewer requests at once, or raise pacing.max_wait and the client's timeout."),
    };
    refusal.retry_after(permit.retry_after(policy_request.caller.max_wait))
}

pub fn cannot_record(what: &str) -> Refusal {
    Refusal::new(
        Reason::JournalUnavailable,
        format!("{what} cannot be written, and nothing is sent unrecorded"),
    )
    .advise("Free some space in the gate's state directory.")
    .retry_after(RETRY_SOON)
}
