//! Verdicts on URLs that are not going to be fetched.

use std::sync::Arc;

use super::{Waits, Worker};
use crate::http::refusal::{Reason, Refusal};
use crate::policy::{Caller, CheckResult, PolicyRequest, Verdict};
use crate::target::Target;

/// `None` for a URL that may be fetched, and otherwise the rule or the reason against it.
pub type BriefVerdict = Option<String>;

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
        match self.verdict(caller, &target).await {
            Ok(verdict) => CheckResult::by_verdict(url, verdict, caller.agent.as_deref(), is_new),
            Err(refusal) => CheckResult::refused(url, refusal),
        }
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
