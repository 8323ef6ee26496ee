//! Verdicts on URLs that are not going to be fetched.

use std::collections::BTreeSet;
use std::sync::Arc;

use futures_util::StreamExt;
use jiff::Timestamp;
use serde::Serialize;

use super::{Waits, Worker};
use crate::config::Mode;
use crate::http::refusal::{Reason, Refusal};
use crate::pacing::Slowdown;
use crate::policy::{Caller, CheckResult, Exception, Lookup, PolicyRequest, Verdict, explain};
use crate::target::Target;

const MAX_CONCURRENT_CHECKS: usize = 64;

/// `None` for a URL that may be fetched, and otherwise the rule or the reason against it.
pub type BriefVerdict = Option<String>;

/// A pace at one site, and the origins and crawlers that it holds for.
#[derive(Serialize)]
pub struct PaceInForce {
    pub origins: BTreeSet<String>,
    pub crawlers: BTreeSet<String>,
    /// In seconds.
    pub delay: f64,
    pub max_in_flight: u32,
    /// What sets the delay.
    pub why: String,
}

impl Worker {
    async fn verdict(self: &Arc<Self>, caller: &Caller, url: &Target) -> Result<Verdict, Refusal> {
        self.judge(&PolicyRequest::new(caller, url, false), Waits::without_retries(caller)).await
    }

    /// `is_new` says whether the notes on the file with that SHA-256 are still wanted.
    pub async fn check(
        self: &Arc<Self>,
        url: String,
        caller: &Caller,
        is_new: impl Fn(&str) -> bool,
    ) -> CheckResult {
        let (target, url) = match CheckResult::target(url) {
            Ok(parsed) => parsed,
            Err(refused) => return *refused,
        };
        let (request, agent) =
            (PolicyRequest::new(caller, &target, false), caller.agent.as_deref());
        let verdict = async {
            // Any other host is vetted when its robots.txt is fetched.
            if request.passes_through()
                && let Err(failure) = request.route.vet(&target.origin).await
                && failure.is_local()
            {
                return Err(failure.into());
            }
            self.verdict(caller, &target).await
        };
        let verdict = match verdict.await {
            Ok(verdict) => verdict,
            Err(refusal) => {
                return CheckResult {
                    agent: agent.map(Into::into),
                    ..CheckResult::refused(url, refusal)
                };
            }
        };
        let report_mode = verdict.objection.is_some() && caller.crawler_mode() == Mode::Report;
        let hold = |pace| {
            let (pace, slot_in) = self.gate.pacer.next_slot(request.pace_key(), pace);
            let far_off = || {
                (slot_in > caller.max_wait)
                    .then(|| explain::far_off(target.origin.host(), slot_in, pace))
            };
            let refusal =
                self.gate.closure(&request).or_else(|| self.gate.obstacle(target.origin.host()));
            Some(refusal.or_else(far_off)?.cause)
        };
        let held =
            verdict.pace.filter(|_| verdict.objection.is_none() || report_mode).and_then(hold);
        let page_not_seen =
            verdict.objection.is_none() && verdict.pace.is_some() && !caller.purposes.is_empty();
        CheckResult {
            held,
            report_mode,
            page_not_seen,
            ..CheckResult::by_verdict(url, verdict, agent, is_new)
        }
    }

    /// Checks several at once, so that one slow site does not hold up the rest.
    pub async fn check_all(
        self: &Arc<Self>,
        urls: Vec<String>,
        caller: &Caller,
        is_new: impl Fn(&str) -> bool + Copy,
    ) -> Vec<CheckResult> {
        let checks = futures_util::stream::iter(urls).map(|url| self.check(url, caller, is_new));
        checks.buffered(MAX_CONCURRENT_CHECKS).collect().await
    }

    /// By the robots.txt that the gate holds, if `has_rules`. It fetches nothing.
    pub async fn pace_in_force(
        &self,
        caller: &Caller,
        root: &Target,
        has_rules: bool,
    ) -> Option<PaceInForce> {
        let request = PolicyRequest::new(caller, root, false);
        let held = if has_rules { self.gate.robots.held(&request).await } else { None };
        let verdict = request.judge(held.map(Lookup::Copy), Timestamp::now());
        let ((pace, slowdown), _) = self.gate.pacer.next_slot(request.pace_key(), verdict.pace?);
        let why = match (slowdown, &verdict.group) {
            (Some(Slowdown::Latency), _) => "the site is slow to answer".into(),
            (Some(Slowdown::RateLimit), _) => "the site's rate limit must last".into(),
            _ if verdict.exceptions.contains(&Exception::Permission) => {
                "the site's permission".into()
            }
            (_, Some(group)) if verdict.site_delay == Some(pace.longest()) => {
                format!("the Crawl-delay in robots.txt, for {group}")
            }
            _ if request.site.is_some_and(|it| it.delay.is_some()) => {
                "delay in its [[site]] entry".into()
            }
            _ => "pacing.default_delay".into(),
        };
        Some(PaceInForce {
            origins: BTreeSet::new(),
            crawlers: BTreeSet::new(),
            delay: pace.longest().as_secs_f64(),
            max_in_flight: pace.max_in_flight,
            why,
        })
    }

    /// The same verdict in brief, for a million URLs at a time.
    pub async fn check_brief(self: &Arc<Self>, url: &str, caller: &Caller) -> BriefVerdict {
        let Ok(target) = Target::parse(url) else { return Some("not a URL".into()) };
        match self.verdict(caller, &target).await {
            Ok(verdict) => {
                let reason = verdict.objection?.reason;
                let cited = verdict
                    .citation
                    .filter(|_| matches!(reason, Reason::RobotsDisallow | Reason::UsageReserved));
                Some(cited.map_or_else(|| reason.name().into(), |it| it.rule))
            }
            Err(refusal) => Some(refusal.reason.name().into()),
        }
    }
}
