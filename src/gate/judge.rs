//! Gets the files that a verdict needs, and asks policy for the verdict.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use tokio::sync::Semaphore;

use super::robots::{Document, FetchContext};
use super::{Gate, Worker};
use crate::config::{Mode, Purpose};
use crate::http::refusal::{Reason, Refusal};
use crate::pacing::{Quota, Quotas};
use crate::policy::explain;
use crate::policy::{CachedRobots, Caller, Lookup, PolicyRequest, Verdict};
use crate::signals::TdmRep;
use crate::target::Host;
use crate::upstream::UpstreamError;
use crate::util::blocking;

/// Even a request that will not wait gives a file this long to arrive.
const MIN_WAIT: Duration = Duration::from_secs(1);

type Result<T> = std::result::Result<T, Refusal>;

/// How long judging may wait for a site's files.
#[derive(Clone, Copy)]
pub struct Waits {
    /// For retries, once a fetch has failed.
    pub retries: Duration,
    /// For robots.txt, in all.
    pub robots_txt: Duration,
    /// For a fetch that needs a slot.
    pub slot: Duration,
}

impl Waits {
    /// For a verdict that no page is waiting on.
    pub fn without_retries(caller: &Caller) -> Self {
        Self { retries: Duration::ZERO, robots_txt: Duration::MAX, slot: caller.max_wait }
    }
}

impl Worker {
    /// The one verdict that the proxy, `check` and the admin page share. An `Err` is enforced even in report mode.
    pub async fn judge(
        self: &Arc<Self>,
        request: &PolicyRequest<'_>,
        mut waits: Waits,
    ) -> Result<Verdict> {
        if request.caller.mode == Mode::Report {
            waits.retries = Duration::ZERO;
        }
        let robots_txt = self.robots_txt_if_needed(request, waits).await?;
        let mut verdict = judge_without_blocking(request, robots_txt).await;
        if request.caller.purposes.has(Purpose::Tdm)
            && verdict.copy.is_some()
            && verdict.objection.is_none()
        {
            match self.tdm_rep(request, waits).await {
                Ok(copy) => {
                    let path = request.target.path_and_query().as_str();
                    let signals = copy.derived(TdmRep::parse).signal_for(path).into_iter();
                    verdict.apply_signals(signals.collect(), request.caller, request.target);
                }
                Err(refusal) if refusal.reason == Reason::RobotsUnreachable => {
                    verdict.objection = Some(refusal)
                }
                Err(refusal) => {
                    let delay = verdict.pace.map(|it| it.longest());
                    return Err(Refusal { retry_after: refusal.retry_after.max(delay), ..refusal });
                }
            }
        }
        Ok(verdict)
    }

    /// `None` if the settings alone decide.
    pub(super) async fn robots_txt_if_needed(
        self: &Arc<Self>,
        request: &PolicyRequest<'_>,
        waits: Waits,
    ) -> Result<Option<Lookup>> {
        request.check_denial()?;
        if !request.needs_robots_txt() {
            return Ok(None);
        }
        self.robots_txt(request, waits).await.map(Some)
    }

    /// The origin's robots.txt, unless the host is paused or the address guard refuses it.
    pub async fn robots_txt(
        self: &Arc<Self>,
        request: &PolicyRequest<'_>,
        waits: Waits,
    ) -> Result<Lookup> {
        // A fetch can wait long for a slot, and a request must not wait with it past its own limit.
        let time_to_fetch =
            request.caller.policy.settings.robots.timeout.0 + waits.retries + MIN_WAIT;
        let max_wait = waits.robots_txt.min(waits.slot.max(time_to_fetch));
        self.look_up(request, || FetchContext::new(self, request), waits.retries, max_wait).await
    }

    pub(super) async fn look_up(
        &self,
        request: &PolicyRequest<'_>,
        context: impl FnOnce() -> FetchContext,
        hold: Duration,
        max_wait: Duration,
    ) -> Result<Lookup> {
        let (robots, origin) = (&self.gate.robots, &request.target.origin);
        let lookup = match robots.fresh(request) {
            Some(copy) => Lookup::Copy(copy),
            None => robots.obtain(origin, context().into(), hold, max_wait).await.unwrap_or_else(
                || {
                    self.gate.quotas(request)?;
                    let waiting =
                        || explain::still_fetching(origin.host(), request.domain_gap(None));
                    Err(self.gate.obstacle(origin.host()).unwrap_or_else(waiting))
                },
            )?,
        };
        let failure = match &lookup {
            Lookup::Unreachable { cause, .. } => Some(cause.failure.clone()),
            Lookup::Copy(copy) | Lookup::LastCopy(copy) => match copy.answer.address {
                // The copy was fetched for a caller that may reach private addresses.
                Some(address) if !request.route.may_reach(address) => {
                    request.route.vet(origin).await.err()
                }
                _ => None,
            },
        };
        failure.filter(UpstreamError::is_local).map_or(Ok(lookup), |failure| Err(failure.into()))
    }

    pub(super) async fn tdm_rep(
        self: &Arc<Self>,
        request: &PolicyRequest<'_>,
        waits: Waits,
    ) -> Result<Arc<CachedRobots>> {
        if let Some(copy) = self.gate.tdm_reps.fresh(request) {
            return Ok(copy);
        }
        self.gate.quotas(request)?;
        let (origin, context) = (&request.target.origin, FetchContext::new(self, request).into());
        let (file, max_wait) = (Document::TdmRep.at(origin), waits.slot.max(MIN_WAIT));
        let lookup = self.gate.tdm_reps.obtain(origin, context, waits.retries, max_wait).await;
        let Some(lookup) = lookup else {
            let cause = format!("no slot came in time to fetch {file}");
            return Err(Refusal::new(Reason::WaitExceeded, cause).retry_after(MIN_WAIT));
        };
        match lookup? {
            Lookup::Copy(copy) | Lookup::LastCopy(copy) => Ok(copy),
            Lookup::Unreachable { cause, retry_in, .. } => {
                Err(explain::unreachable(&file, &cause, retry_in))
            }
        }
    }
}

impl Gate {
    /// A request's daily limits, or a refusal while one of them, its site's hours or the fleet rule out sending.
    pub(super) fn quotas(&self, request: &PolicyRequest) -> Result<Quotas> {
        if let Some(cause) = self.pacer.cut_off() {
            return Err(explain::cut_off(cause));
        }
        let settings = &request.caller.policy.settings;
        if settings.sites.is_empty() && settings.crawlers.is_empty() {
            return Ok(Quotas::default());
        }
        let (crawler, now) = (self.crawler_quota(request)?, Timestamp::now());
        let is_used_up = |quota| self.pacer.is_used_up(request.pace_key(), quota, now);
        Ok(Quotas { site: request.site_quota(is_used_up, now)?, crawler })
    }

    /// Those refusals alone, for a request that is not going to be sent.
    pub fn closure(&self, request: &PolicyRequest) -> Option<Refusal> {
        self.quotas(request).err()
    }

    pub(super) fn crawler_quota(&self, request: &PolicyRequest) -> Result<Option<Quota>> {
        let now = Timestamp::now();
        request.crawler_quota(
            |it| self.pacer.crawler_has_used_up(&request.caller.crawler, it, now),
            now,
        )
    }

    /// What rules out even a fetch of a host's robots.txt: a denial or a pause.
    pub fn obstacle(&self, host: &Host) -> Option<Refusal> {
        let policy = self.policy();
        let pause = || self.pacer.pause(policy.settings.pace_key(host.as_str()));
        let denial = policy.network.denials.check(host).err().map(Refusal::from);
        denial.or_else(|| Some(explain::paused(host, pause()?)))
    }
}

/// A file with very many wildcards is matched on another thread, so that it holds up no other host.
pub(super) async fn judge_without_blocking(
    request: &PolicyRequest<'_>,
    robots_txt: Option<Lookup>,
) -> Verdict {
    static ONE_AT_A_TIME: Semaphore = Semaphore::const_new(1);
    let path = request.target.path_and_query().as_str();
    if !matches!(&robots_txt, Some(Lookup::Copy(it) | Lookup::LastCopy(it)) if it.file.is_slow_for(path))
    {
        return request.judge(robots_txt, Timestamp::now());
    }
    let (caller, target) = (request.caller.clone(), request.target.clone());
    let judge =
        move || PolicyRequest::new(&caller, &target, false).judge(robots_txt, Timestamp::now());
    blocking::compute(&ONE_AT_A_TIME, judge).await
}
