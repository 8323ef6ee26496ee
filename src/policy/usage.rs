//! Usage signals that are known before a page is fetched.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use hyper::HeaderMap;
use jiff::Timestamp;

use super::{Caller, PolicyRequest, Verdict, explain};
use crate::config::{Mode, Purposes};
use crate::http::refusal::{Reason, Refusal};
use crate::journal::{Record, Time};
use crate::pacing::CommitOutcome;
use crate::robots::{Asker, CachedRobots, Document, Fetched, Lookup, send};
use crate::signals::{Signal, TdmRep};
use crate::target::Target;
use crate::upstream::{ErrorKind, Pool, UpstreamError};

/// Even a request that will not wait gives a fetch that needs no waiting this long.
const GRACE: Duration = Duration::from_secs(1);

impl Verdict {
    /// Notes signals, and objects to the first that stands against the caller's purposes.
    pub fn apply_signals(&mut self, signals: Vec<Signal>, caller: &Caller, target: &Target) {
        if let Some(signal) =
            Signal::first_against(&signals, caller.purposes).filter(|_| self.objection.is_none())
        {
            self.objection = Some(explain::reserved(target, signal, caller.purposes));
            self.citation = Some(signal.citation());
        }
        self.signals.extend(signals);
    }
}

impl PolicyRequest<'_> {
    pub(super) async fn apply_tdm_rep(
        &self,
        verdict: &mut Verdict,
        hold: Duration,
        patience: Duration,
    ) -> Result<(), Refusal> {
        let delay = verdict.pace.map(|it| it.longest()).unwrap_or_default();
        let at_least_a_delay =
            |it: Refusal| Refusal { retry_after: it.retry_after.max(Some(delay)), ..it };
        match self.tdm_rep(hold, patience).await.map_err(at_least_a_delay)? {
            Ok(copy) => {
                let signal =
                    copy.derived(TdmRep::parse).signal_for(self.target.path_and_query().as_str());
                verdict.apply_signals(signal.into_iter().collect(), self.caller, self.target);
            }
            Err(unreachable) => verdict.objection = Some(unreachable),
        }
        Ok(())
    }

    /// The origin's tdmrep.json, or the objection that not knowing it makes. An outer `Err` is a wait.
    pub(super) async fn tdm_rep(
        &self,
        hold: Duration,
        patience: Duration,
    ) -> Result<Result<Arc<CachedRobots>, Refusal>, Refusal> {
        let (policy, origin) = (&self.caller.policy, &self.target.origin);
        if let Some(copy) = policy.tdm_reps.fresh(
            origin,
            self.requester(),
            policy.settings.robots.ttl.0,
            Timestamp::now(),
        ) {
            return Ok(Ok(copy));
        }
        self.quota()?;
        // The file itself is no use of the site's pages.
        let caller = Arc::new(Caller {
            purposes: Purposes::default(),
            mode: Mode::Enforce,
            ..self.caller.clone()
        });
        let (pool, http2) = (self.pool.clone(), self.route.http2);
        let paced = move |target, fields| {
            paced_fetch(caller.clone(), pool.clone(), http2, target, fields).boxed()
        };
        let asker = Asker { paced: Some(Box::new(paced)), ..self.asker() };
        let late = |_| {
            Refusal::new(
                Reason::WaitExceeded,
                format!("no slot came in time to fetch {origin}/.well-known/tdmrep.json"),
            )
            .retry_after(GRACE)
        };
        Ok(
            match tokio::time::timeout(
                patience.max(GRACE),
                policy.tdm_reps.obtain(origin, asker, hold),
            )
            .await
            .map_err(late)?
            {
                Lookup::Copy(copy) => Ok(copy),
                Lookup::Paused(left) => return Err(explain::paused(self.target, left)),
                Lookup::Unreachable { expired: Some(copy), .. }
                    if policy.settings.robots.uses_last_copy() =>
                {
                    Ok(copy)
                }
                Lookup::Unreachable { cause, retry_in, .. } => {
                    Err(explain::unreachable(&Document::TdmRep.at(origin), &cause, retry_in))
                }
            },
        )
    }
}

/// A fetch of the gate's own that is judged and takes a slot. `None` if the site disallows it.
async fn paced_fetch(
    caller: Arc<Caller>,
    pool: Arc<Pool>,
    http2: bool,
    target: Target,
    fields: HeaderMap,
) -> Result<Option<Fetched>, UpstreamError> {
    let refused = |refusal: Refusal| UpstreamError::new(ErrorKind::Other, refusal.cause);
    let policy_request = PolicyRequest::new(&caller, &target, &pool, http2);
    let verdict = policy_request.judge_rules(Duration::ZERO).await.map_err(refused)?;
    let pace = match (verdict.objection, verdict.pace) {
        (Some(objection), _) if objection.reason == Reason::RobotsUnreachable => {
            return Err(refused(objection));
        }
        (None, Some(pace)) => pace,
        _ => return Ok(None),
    };
    let (pacer, host) = (&caller.policy.pacer, target.origin.host().as_str());
    let mut turn = pacer
        .permit(policy_request.pace_key(), host, &caller.crawler, pace)
        .ok_or(UpstreamError::new(ErrorKind::Other, "too many requests are waiting"))?;
    loop {
        let granted = caller.policy.superseded.run_until_cancelled(turn.progress(false)).await;
        granted
            .ok_or(UpstreamError::new(ErrorKind::Other, "the settings changed while it waited"))?;
        // A new connection, since a reused one that turned out to be closed would cost another slot.
        let link = pool
            .connect(&policy_request.route, &target.origin, false)
            .await
            .inspect_err(|_| turn.stamp())?;
        let cleared = turn.commit(&caller.crawler, policy_request.quota().map_err(refused)?).await;
        if cleared.map_err(|error| UpstreamError::new(ErrorKind::Other, error))?
            == CommitOutcome::Go
        {
            let sent_at = Some(Time(Timestamp::now()));
            let fetched = send(link, &pool, &target, fields, || turn.stamp()).await;
            caller.policy.buffer.append(&mut Record {
                crawler: (*caller.crawler).into(),
                agent: caller.agent.as_deref().unwrap_or_default().into(),
                method: "GET".into(),
                url: target.masked().into(),
                group: verdict.group.unwrap_or_default().into(),
                status: fetched.as_ref().ok().map(|it| it.response.status().as_u16()),
                sent_at,
                crawl_delay_ms: verdict.site_delay.map(|it| it.as_millis() as u64),
                detail: "the gate's own fetch".into(),
                ..Record::default()
            });
            let fetched = fetched?;
            let (response, backoff) = (&fetched.response, caller.policy.settings.pacing.backoff.0);
            turn.answered(response.status(), response.headers(), target.to_string(), backoff);
            return Ok(Some(fetched));
        }
    }
}
