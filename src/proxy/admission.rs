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

use super::client::{Client, Identity};
use super::visit::Visit;
use crate::cache::{Consult, Holder, Outcome, Stored};
use crate::config::Mode;
use crate::headers;
use crate::pacing::{Clearing, Pace, Progress, Quota, Turn, now};
use crate::policy::{Errand, Exception};
use crate::refusal::{Reason, Refusal};
use crate::target::Target;
use crate::text::span;
use crate::upstream::{Failure, Link, Pool, Upload};

const PREFER: HeaderName = HeaderName::from_static("prefer");
/// Reading a body tells its sender to go ahead, so one that asked first is left alone for as
/// long as clients wait for that word anyway.
const CONTINUE_AFTER: Duration = Duration::from_secs(1);
/// Hours and days pass on the wall clock, which can jump, so a long hold looks at it again.
const LONGEST_NAP: Duration = Duration::from_secs(60);
/// What a first fetch of robots.txt may add to `Prefer: wait`, so that `wait=0` is not always refused.
const TIME_TO_FETCH: Duration = Duration::from_secs(2);
const RETRY_SOON: Duration = Duration::from_secs(5);

pub enum Admitted {
    Cached(Response<Stored>),
    /// The visit holds a turn, which must be stamped.
    Cleared(Arc<Identity>, Box<Link>),
}

/// A repeat gets a new connection, as does a request that could not be repeated.
pub async fn admit(
    client: &Client,
    visit: &mut Visit,
    head: &Parts,
    target: &Target,
    upload: &mut Upload,
    cache: &mut Consult<'_>,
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
    let asked_at = if is_repeat { now() } else { visit.began };
    visit.turn = None;
    let mut admission = Admission {
        pool: &client.worker.pool,
        visit,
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
    cache: &'a mut Consult<'c>,
    has_body: bool,
    visit: &'a mut Visit,
    head: &'a Parts,
    target: &'a Target,
    asked_at: Instant,
    /// `Prefer: wait`.
    patience: Duration,
    may_reuse: bool,
    /// Dialled before the last judgement.
    link: Option<Result<Box<Link>, Failure>>,
    /// Decided once, as it uses up part of a page's allowance.
    bursts: Option<bool>,
}

impl Admission<'_, '_> {
    async fn run(&mut self) -> Result<Admitted, Refusal> {
        let pool = self.pool;
        let mut has_redialled = false;
        loop {
            let identity = self.visit.identify(&self.head.headers)?.clone();
            let errand = Errand::new(
                &identity.caller,
                self.target,
                pool,
                self.head.version == Version::HTTP_2,
            );
            let verdict = self.judge(&errand).await;
            if verdict.is_ok()
                && let Some(hit) = self.look_in_cache(&errand).await?
            {
                return Ok(Admitted::Cached(hit));
            }
            let quota = match verdict.and_then(|()| errand.quota()) {
                Ok(quota) => quota,
                Err(refusal)
                    if refusal.status == StatusCode::TOO_MANY_REQUESTS
                        || refusal.reason == Reason::ClusterUnavailable =>
                {
                    Box::pin(self.hold(&errand, refusal)).await?;
                    continue;
                }
                Err(refusal) => return Err(refusal),
            };
            let has_turn = self.queue(&errand)?;
            if let Some(flight) = self.cache.flight_to_follow(has_turn) {
                (self.visit.turn, self.link) = (None, None);
                self.visit.start_waiting();
                Box::pin(self.cache.follow(flight, self.deadline(&errand))).await;
                self.visit.stop_waiting();
                continue;
            }
            if !has_turn {
                if Box::pin(self.wait_for_turn(&errand)).await? == Some(Progress::Soon) {
                    self.link =
                        Some(pool.link(&errand.route, &self.target.origin, self.may_reuse).await);
                }
                continue;
            }

            // One that was closed while it waited is replaced, but only once: a site may close them all.
            self.link.take_if(|link| {
                link.as_mut().is_ok_and(|it| {
                    !it.follows(&errand.route)
                        || !it.can_take(self.may_reuse)
                            && !std::mem::replace(&mut has_redialled, true)
                })
            });
            let link = match self.link.take() {
                Some(link) => link,
                None => {
                    let mut link = std::pin::pin!(pool.link(
                        &errand.route,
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
            let link = link.inspect_err(|failure| self.visit.dial_failed(failure))?;
            if self.clear(&errand, quota).await? {
                return Ok(Admitted::Cleared(identity, link));
            }
            self.link = Some(Ok(link));
            has_redialled = false;
        }
    }

    fn deadline(&self, errand: &Errand) -> Instant {
        self.asked_at + errand.caller.max_wait.min(self.patience)
    }

    async fn judge(&mut self, errand: &Errand<'_>) -> Result<(), Refusal> {
        if self.visit.client.worker.lane.is_full() {
            return Err(cannot_record("the journal"));
        }
        let (caller, verdict) = (errand.caller, &mut self.visit.verdict);
        let hold = caller.policy.settings.robots.hold.0.min(self.patience);
        let judging = errand.judge(hold, caller.max_wait.min(self.patience));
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
        verdict.objection.take_if(|_| errand.caller.mode == Mode::Enforce).map_or(Ok(()), Err)
    }

    async fn look_in_cache(
        &mut self,
        errand: &Errand<'_>,
    ) -> Result<Option<Response<Stored>>, Refusal> {
        let Some(viewer) = errand.viewer(|| session_holder(&self.visit.client)) else {
            self.cache.stand_down();
            return Ok(None);
        };
        let hit = self.cache.look(&viewer, self.has_body).await;
        if hit.is_some() {
            (self.visit.turn, self.visit.cache) = (None, Some(Outcome::Hit));
        } else if self.cache.is_only_if_cached() {
            return Err(Refusal::new(
                Reason::NotCached,
                "the request says only-if-cached, and the cache has nothing for it",
            ));
        }
        Ok(hit)
    }

    /// Joins the host's queue, or keeps the place already held. Returns whether its turn has come.
    fn queue(&mut self, errand: &Errand) -> Result<bool, Refusal> {
        let verdict = &mut self.visit.verdict;
        let bursts = &self.visit.client.entrance.gate.bursts;
        let is_asset =
            || bursts.take(&errand.caller.crawler, self.target, &self.head.headers, now());
        if let Some(pace) = &mut verdict.pace
            && errand.caller.may_burst
            && *self.bursts.get_or_insert_with(is_asset)
        {
            *pace = Pace::new(pace.max_in_flight);
            verdict.exceptions.push(Exception::Burst);
        }
        let (key, host, crawler) =
            (errand.pace_key(), self.target.origin.host(), &errand.caller.crawler);
        match (&mut self.visit.turn, verdict.pace) {
            (turn, None) => *turn = None,
            (Some(turn), Some(pace)) if turn.is_at(key) => turn.set_pace(crawler, pace),
            (turn, Some(pace)) => {
                let full = || {
                    Refusal::new(
                        Reason::Overloaded,
                        format!("too many requests are waiting for {host}, or too many hosts are being paced"),
                    )
                    .advise("Lower the crawler's concurrency.")
                    .retry_after(RETRY_SOON)
                };
                *turn = Some(
                    errand
                        .caller
                        .policy
                        .pacer
                        .turn(key, host.as_str(), crawler, pace)
                        .ok_or_else(full)?,
                );
            }
        }
        Ok(self.visit.turn.as_ref().is_none_or(Turn::is_granted))
    }

    /// Gives out a 429 only after the whole wait: clients that ignore Retry-After would otherwise
    /// run through their queues in moments.
    async fn hold(&mut self, errand: &Errand<'_>, refusal: Refusal) -> Result<(), Refusal> {
        (self.visit.turn, self.link) = (None, None);
        self.cache.stand_down();
        let deadline = self.deadline(errand);
        // The gate's own commands heed a refusal, so they need not sit out a hopeless wait.
        let is_own = self.visit.client.entrance.grant.as_ref().is_some_and(|it| it.is_own);
        if now() + refusal.retry_after.filter(|_| is_own).unwrap_or_default() >= deadline {
            return Err(refusal);
        }
        let wake_at =
            deadline.min(now() + refusal.retry_after.unwrap_or_default().min(LONGEST_NAP));
        self.visit.held_by = Some(refusal.cause.into());
        self.visit.start_waiting();
        _ = tokio::time::timeout_at(wake_at.into(), errand.caller.policy.superseded.cancelled())
            .await;
        self.visit.stop_waiting();
        Ok(())
    }

    /// `None` if the settings changed first.
    async fn wait_for_turn(&mut self, errand: &Errand<'_>) -> Result<Option<Progress>, Refusal> {
        let deadline = self.deadline(errand);
        self.visit.start_waiting();
        let Some(turn) = &mut self.visit.turn else { return Ok(None) };
        let outcome = tokio::select! {
            biased;
            progress = turn.progress(self.link.is_none()) => Ok(Some(progress)),
            () = errand.caller.policy.superseded.cancelled() => Ok(None),
            () = tokio::time::sleep_until(deadline.into()) => Err(wait_exceeded(errand, turn, deadline - self.asked_at)),
        };
        self.visit.stop_waiting();
        outcome
    }

    /// Whether the request may be written now.
    async fn clear(&mut self, errand: &Errand<'_>, quota: Option<Quota>) -> Result<bool, Refusal> {
        let Some(turn) = &mut self.visit.turn else { return Ok(true) };
        let cleared = turn.clear(&errand.caller.crawler, quota).await;
        let goes = cleared
            .map_err(|error| cannot_record(&format!("the state database ({error})")))?
            == Clearing::Go;
        if goes && errand.caller.may_burst {
            self.visit.client.gate().bursts.sent(
                &errand.caller.crawler,
                self.target,
                &self.head.headers,
                now(),
            );
        }
        Ok(goes)
    }
}

/// A run keeps its cookies until it ends. Of other clients, only the connection is known.
fn session_holder(client: &Arc<Client>) -> Holder {
    match client.entrance.grant {
        Some(_) => Arc::downgrade(&client.entrance) as Holder,
        None => Arc::downgrade(client) as Holder,
    }
}

fn wait_exceeded(errand: &Errand, turn: &Turn, waited: Duration) -> Refusal {
    if let Err(refusal) = errand.quota() {
        return refusal;
    }
    let refusal = match errand.caller.policy.pacer.pause_left(errand.pace_key()) {
        Some(left) => crate::policy::paused(errand.target, left),
        None => Refusal::new(
            Reason::WaitExceeded,
            format!(
                "no slot for {} came within {}: it takes one request every {}, and {} at once",
                errand.target.origin.host(),
                span(waited),
                span(turn.pace().longest()),
                turn.pace().max_in_flight
            ),
        )
        .advise("Send this host fewer requests at once, or raise pacing.max_wait and the client's timeout."),
    };
    refusal.retry_after(turn.retry_after(errand.caller.max_wait))
}

pub fn cannot_record(what: &str) -> Refusal {
    Refusal::new(
        Reason::JournalUnavailable,
        format!("{what} cannot be written, and nothing is sent unrecorded"),
    )
    .advise("Free some space in the gate's state directory.")
    .retry_after(RETRY_SOON)
}
