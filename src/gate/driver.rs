//! Runs the `Admission` state machine: does what each state asks, and tells it what happened.

use std::borrow::Borrow;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hyper::body::Body;
use hyper::header::EXPECT;
use hyper::http::request::Parts;
use hyper::{Response, StatusCode, Version};
use tokio::sync::watch;
use tokio::time::{sleep, sleep_until, timeout, timeout_at};
use tracing::{Level, debug};

use super::admission::{self, Admission, Fitness, State};
use super::send::SendError;
use super::{Client, Forecast, Gate, RecentSites, RequestContext, Wait, Waits, is_asset};
use crate::cache::{CacheTransaction, LockStatus, Outcome, Stored};
use crate::http::refusal::{Reason, Refusal};
use crate::pacing::{
    CommitOutcome, DIAL_AHEAD, FAR_OFF, HostState, Pace, Permit, Progress, Quotas, now,
};
use crate::policy::explain::{self, RETRY_SOON};
use crate::policy::{Exception, PolicyRequest, Verdict};
use crate::target::Target;
use crate::upstream::{Upload, UpstreamConnection, UpstreamError};

/// Reading a body answers `Expect: 100-continue`, so that is put off for as long as clients wait anyway.
const CONTINUE_AFTER: Duration = Duration::from_secs(1);
/// What a first fetch of robots.txt may add to `Prefer: wait`, so that `wait=0` is not always refused.
const TIME_TO_FETCH: Duration = Duration::from_secs(2);
/// Slow judging is waiting for a fetch, which may need the very slot that the request holds.
const MAX_JUDGING_WITH_PERMIT: Duration = Duration::from_secs(1);

type Connection = Box<UpstreamConnection>;
type Event = admission::Event<Connection, UpstreamError>;

pub enum Admitted<C: Client> {
    Cached(Response<Stored>),
    /// The request must be written at once. Its permit is in the context.
    Ready(Arc<C::Identity>, Connection),
}

pub struct Driver<'a, 'c, C: Client> {
    admission: Admission<Permit, Connection, UpstreamError>,
    client: &'a Arc<C>,
    gate: &'a Gate,
    context: &'a mut RequestContext<C>,
    head: &'a Parts,
    target: &'a Target,
    cache: &'a mut CacheTransaction<'c>,
    may_reuse: bool,
    has_body: bool,
    quotas: Quotas,
    /// The fetch that it is `Following`.
    leader: Option<watch::Receiver<LockStatus>>,
    /// Decided once, as it uses up part of a page's allowance.
    is_burst: Option<bool>,
}

impl<'a, 'c, C: Client> Driver<'a, 'c, C> {
    pub fn new(
        client: &'a Arc<C>,
        context: &'a mut RequestContext<C>,
        head: &'a Parts,
        target: &'a Target,
        cache: &'a mut CacheTransaction<'c>,
        may_reuse: bool,
    ) -> Self {
        // Free the permit of any earlier attempt.
        context.permit = None;
        Self {
            admission: Admission::new(context.began),
            client,
            gate: &client.worker().gate,
            context,
            head,
            target,
            cache,
            may_reuse,
            has_body: false,
            quotas: Quotas::default(),
            leader: None,
            is_burst: None,
        }
    }

    /// Gives up in any state if the request's body breaks off, or the gate stops.
    pub async fn admit(&mut self, upload: &mut Upload) -> Result<Admitted<C>, SendError> {
        self.has_body = !upload.is_end_stream();
        let closing = self.client.closing();
        let expects_continue = self.head.headers.contains_key(EXPECT);
        let hung_up = async {
            if expects_continue {
                sleep(CONTINUE_AFTER).await;
            }
            upload.until_broken().await;
        };
        let refusal = tokio::select! {
            biased;
            admitted = self.run() => return admitted,
            () = hung_up => Refusal::new(Reason::Abandoned, "the request's body broke off"),
            () = closing.cancelled() => Refusal::new(Reason::Overloaded, "the gate is stopping").retry_after(RETRY_SOON),
        };
        Err(refusal.into())
    }

    async fn run(&mut self) -> Result<Admitted<C>, SendError> {
        // Each pass is one judgement, under the settings in force, and the steps that follow from it.
        loop {
            let identity = self.context.identify(&self.head.headers)?.clone();
            let http2 = self.context.version == Version::HTTP_2;
            let request = PolicyRequest::new((*identity).borrow(), self.target, http2);
            let verdict = self.judge(&request).await;
            if verdict.is_ok()
                && let Some(hit) = self.look_in_cache(&request).await?
            {
                return Ok(Admitted::Cached(hit));
            }
            let mut event = self.join_queue(&request, verdict)?;
            loop {
                self.admission.handle(event, now());
                self.enter();
                event = match self.admission.state() {
                    State::Judging => break,
                    State::Held { until } => hold(&request, until).await,
                    State::Following => self.follow().await,
                    State::Queued { dial_ahead } => self.wait_for_slot(&request, dial_ahead).await,
                    State::Dialling { .. } => self.connect(&request).await,
                    State::Committing => self.commit(&request).await?,
                    State::TimedOut => return Err(self.timed_out(&request).into()),
                    State::Admitted | State::DialFailed => {
                        return Ok(Admitted::Ready(identity.clone(), self.finish()?));
                    }
                };
            }
        }
    }

    fn enter(&mut self) {
        let state = self.admission.state();
        self.context.enter(state);
        let wait = match state {
            State::Held { .. } => self.context.held_by.as_ref().map(|it| Wait::of(it.reason)),
            State::Following => Some(Wait::SamePage),
            State::Queued { .. } => {
                let is_at_domain =
                    self.admission.permit.as_ref().and_then(Permit::domain).is_some();
                Some(if is_at_domain { Wait::DomainSlot } else { Wait::Slot })
            }
            State::Dialling { is_granted: true } => return self.context.end_wait(),
            _ => None,
        };
        if let Some(wait) = wait {
            self.context.wait_for(wait, self.target, &self.head.headers);
        }
    }

    async fn judge(&mut self, request: &PolicyRequest<'_>) -> Result<(), Refusal> {
        if self.client.worker().buffer.is_full() {
            return Err(explain::cannot_record("the journal"));
        }
        let (caller, context) = (request.caller, &mut *self.context);
        self.admission.deadline = context.began + caller.max_wait.min(context.max_wait);
        let now = now();
        let time_left = context.max_wait.saturating_sub(now - context.began);
        let waits = Waits {
            retries: caller.policy.settings.robots.hold.0.min(time_left),
            robots_txt: time_left.saturating_add(TIME_TO_FETCH),
            slot: self.admission.deadline.saturating_duration_since(now),
        };
        let has_permit = self.admission.permit.is_some();
        let release_if_slow = async {
            if request.needs_robots_txt() {
                context.wait_for(Wait::RobotsTxt, self.target, &self.head.headers);
            }
            if has_permit {
                sleep(MAX_JUDGING_WITH_PERMIT).await;
                self.admission.release();
            }
            std::future::pending::<Infallible>().await
        };
        context.verdict = tokio::select! {
            biased;
            // Boxed, so that a request does not carry this while it waits for its slot.
            verdict = Box::pin(self.client.judge(request, waits)) => verdict?,
            never = release_if_slow => match never {},
        };
        let Verdict { objection, citation, .. } = &context.verdict;
        debug!(
            crawler = &*caller.crawler,
            rule = citation.as_ref().map(|it| &it.rule),
            objection = objection.as_ref().map(|it| it.reason.name()),
            "judged"
        );
        context.verdict.enforce(caller.mode)
    }

    async fn look_in_cache(
        &mut self,
        request: &PolicyRequest<'_>,
    ) -> Result<Option<Response<Stored>>, Refusal> {
        let Some(scope) = request.cache_scope(|| self.client.session_owner()) else {
            self.cache.release();
            return Ok(None);
        };
        let hit = self.cache.lookup(&scope, self.has_body).await;
        if hit.is_some() {
            self.context.cache = Some(Outcome::Hit);
        } else if self.cache.is_only_if_cached() {
            let cause = "the request says only-if-cached, and the cache has nothing for it";
            return Err(Refusal::new(Reason::NotCached, cause));
        }
        Ok(hit)
    }

    /// Joins the host's queue, or keeps the place already held, unless the request is refused.
    fn join_queue(
        &mut self,
        request: &PolicyRequest,
        verdict: Result<(), Refusal>,
    ) -> Result<Event, Refusal> {
        let quotas = verdict.and_then(|()| match self.context.verdict.pace {
            Some(_) => self.gate.quotas(request),
            None => Ok(Quotas::default()),
        });
        self.quotas = match quotas {
            Ok(quotas) => quotas,
            Err(refusal) => return self.defer(request, refusal),
        };
        let is_new = self.admission.permit.is_none();
        self.update_permit(request)?;
        let is_granted = self.admission.permit.as_mut().is_none_or(Permit::poll_granted);
        if let Some(permit) = self.admission.permit.as_ref().filter(|_| !is_granted) {
            if let Some(site) = permit.site()
                && let slot_in = site.time_to_slot()
                && self.has_better_to_do(request, slot_in)
            {
                let far_off =
                    || explain::far_off(self.target.origin.host(), slot_in, site.current_pace());
                return Err(self.paused(request).unwrap_or_else(far_off).retry_after(slot_in));
            }
            if is_new {
                self.forecast(permit.retry_after(request.caller.max_wait));
            }
        }
        self.leader = self.cache.fetch_to_follow(is_granted);
        if self.leader.is_some() {
            return Ok(Event::Collapsed);
        }
        let connection = match &mut self.admission.connection {
            Some(Ok(it)) if !it.matches_route(&request.route) => Fitness::Rerouted,
            Some(Ok(it)) => {
                if it.can_take(self.may_reuse) {
                    Fitness::Fit
                } else {
                    Fitness::Stale
                }
            }
            _ => Fitness::Fit,
        };
        Ok(Event::Allowed { is_granted, connection })
    }

    /// Brings the permit in line with the verdict.
    fn update_permit(&mut self, request: &PolicyRequest) -> Result<(), Refusal> {
        let (pacer, caller) = (&self.gate.pacer, request.caller);
        let (key, host) = (request.pace_key(), self.target.origin.host());
        let pace = self.pace(request);
        let domain_gap = self.context.verdict.domain_gap;
        match (&mut self.admission.permit, pace) {
            (Some(permit), Some(pace)) if permit.is_at(key) => permit.set_pace(pace),
            (permit, Some(pace)) => {
                let joined = pacer.permit(key, host.as_str(), &caller.flow, pace);
                *permit = Some(joined.ok_or_else(|| explain::queue_full(host))?);
            }
            (Some(permit), None) if permit.site().is_none() && domain_gap.is_some() => {}
            (permit, None) => *permit = domain_gap.map(|_| Permit::default()),
        }
        if let Some(permit) = &mut self.admission.permit {
            let pace = domain_gap.map(|(clock, gap)| Pace::new(u32::MAX).with(clock, gap));
            permit.set_domain_pace(pacer, self.target, caller.flow_at_domain(), pace);
        }
        Ok(())
    }

    fn paused(&self, request: &PolicyRequest) -> Option<Refusal> {
        Some(explain::paused(self.target.origin.host(), self.gate.pacer.pause(request.pace_key())?))
    }

    fn forecast(&self, wait: Duration) {
        let at_most = self.admission.deadline - self.context.began;
        let likely = (now() - self.context.began).saturating_add(wait).min(at_most);
        self.client.on_forecast(Forecast { likely, at_most });
    }

    /// A refusal that time will lift is waited out. Any other is final.
    fn defer(&mut self, request: &PolicyRequest, refusal: Refusal) -> Result<Event, Refusal> {
        let will_pass = refusal.status == StatusCode::TOO_MANY_REQUESTS
            || refusal.reason == Reason::ClusterUnavailable;
        if !will_pass {
            return Err(refusal);
        }
        let retry_after = refusal.retry_after.unwrap_or_default();
        if self.has_better_to_do(request, retry_after) {
            return Err(refusal);
        }
        self.cache.release();
        self.context.held_by = Some(refusal.into());
        self.forecast(retry_after);
        Ok(Event::Deferred { retry_after, may_give_up: request.caller.is_internal })
    }

    fn recent_sites(&self) -> Option<&RecentSites> {
        C::recent_sites(self.context.identity.as_ref()?)
    }

    /// Whether a wait this long would keep the crawler from other sites that it could be fetching.
    fn has_better_to_do(&self, request: &PolicyRequest, wait: Duration) -> bool {
        wait > FAR_OFF
            && self.gate.crawler_quota(request).is_ok()
            && self.recent_sites().is_some_and(|it| it.has_other_than(request.pace_key(), now()))
    }

    /// The verdict's pace, without its delays for an asset of a page that has just had its slot.
    fn pace(&mut self, request: &PolicyRequest) -> Option<Pace> {
        let (caller, verdict) = (request.caller, &mut self.context.verdict);
        let is_in_burst =
            || self.gate.bursts.take(&caller.crawler, self.target, &self.head.headers, now());
        if let Some(pace) = &mut verdict.pace
            && caller.may_burst
            && *self.is_burst.get_or_insert_with(is_in_burst)
        {
            *pace = Pace::new(pace.max_in_flight);
            verdict.domain_gap = None;
            verdict.exceptions.push(Exception::Burst);
        }
        verdict.pace
    }

    async fn follow(&mut self) -> Event {
        if let Some(leader) = self.leader.take() {
            self.cache.follow(leader, self.admission.deadline).await;
        }
        Event::Woke
    }

    async fn wait_for_slot(&mut self, request: &PolicyRequest<'_>, dial_ahead: bool) -> Event {
        let Some(permit) = &mut self.admission.permit else { return Event::Woke };
        if tracing::enabled!(Level::DEBUG) {
            let HostState { waiting, in_flight, paused_for, .. } =
                self.gate.pacer.state_of(request.pace_key());
            let delay = permit.domain().or(permit.site()).map(|it| it.current_pace().0.longest());
            let domain = self.target.origin.host().domain().filter(|_| permit.domain().is_some());
            debug!(delay = ?delay.unwrap_or_default(), domain, waiting, in_flight, paused_for, "queued for a slot");
        }
        tokio::select! {
            biased;
            progress = permit.progress(dial_ahead) => match progress {
                Progress::Soon => Event::SlotIsNear,
                Progress::Granted | Progress::Postponed => Event::Woke,
            },
            () = request.caller.policy.superseded.cancelled() => Event::Woke,
            () = sleep_until(self.admission.deadline.into()) => Event::DeadlinePassed,
        }
    }

    async fn connect(&mut self, request: &PolicyRequest<'_>) -> Event {
        let pool = &self.client.worker().pool;
        let (route, origin) = (&request.route, &self.target.origin);
        let proxy = route.pick_proxy();
        if let Some(idle) = pool.take(route, origin, proxy, self.may_reuse) {
            return Event::Reused(idle);
        }
        let mut dial = pool.dial(route, origin, proxy);
        if let Some(permit) = self.admission.permit.as_mut().filter(|it| it.domain().is_some()) {
            match timeout(DIAL_AHEAD, &mut dial).await {
                Ok(outcome) => return Event::Dialled(outcome),
                Err(_) => permit.step_aside(),
            }
        }
        Event::Dialled(dial.await)
    }

    async fn commit(&mut self, request: &PolicyRequest<'_>) -> Result<Event, Refusal> {
        let Some(permit) = &mut self.admission.permit else { return Ok(Event::Committed) };
        match permit.commit(&self.gate.pacer, self.quotas).await {
            Ok(CommitOutcome::Go) => {
                let caller = request.caller;
                if caller.may_burst {
                    self.gate.bursts.sent(&caller.crawler, self.target, &self.head.headers, now());
                }
                if let Some(recent) =
                    self.recent_sites().filter(|_| !is_asset(self.target, &self.head.headers))
                {
                    recent.add(request.pace_key(), now());
                }
                Ok(Event::Committed)
            }
            Ok(CommitOutcome::Later | CommitOutcome::DayUsedUp) => Ok(Event::Requeued),
            Err(error) => Err(explain::cannot_record(&format!("the state database ({error})"))),
        }
    }

    /// Hands the permit to the context, which holds it until the answer has been delivered.
    fn finish(&mut self) -> Result<Connection, UpstreamError> {
        self.context.permit = self.admission.permit.take();
        let connection =
            self.admission.connection.take().expect("both end states have a dial's outcome");
        // The site may have seen a dial that failed, so that uses the slot too.
        if let (Err(error), Some(permit)) = (&connection, &mut self.context.permit)
            && !error.is_local()
        {
            permit.stamp();
        }
        connection
    }

    /// Names what the request was waiting for.
    fn timed_out(&mut self, request: &PolicyRequest) -> Refusal {
        let Some(permit) = &self.admission.permit else {
            return *self.context.held_by.take().expect("a request with no permit was deferred");
        };
        if let Some(refusal) = permit.site().and_then(|_| self.gate.quotas(request).err()) {
            return refusal;
        }
        let host = self.target.origin.host();
        let waited = self.admission.deadline - self.context.began;
        let refusal =
            self.paused(request).unwrap_or_else(|| match (permit.domain(), permit.site()) {
                (None, Some(site)) => explain::no_slot(host, waited, site.current_pace()),
                _ => explain::no_slot_at_domain(
                    host,
                    waited,
                    self.context.verdict.domain_gap.unwrap_or_default().1,
                ),
            });
        refusal.retry_after(permit.retry_after(request.caller.max_wait))
    }
}

async fn hold(request: &PolicyRequest<'_>, until: Instant) -> Event {
    _ = timeout_at(until.into(), request.caller.policy.superseded.cancelled()).await;
    Event::Woke
}
