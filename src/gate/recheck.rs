//! Verdicts on pages that were taken earlier, by files that are fetched afresh.

use std::sync::Arc;

use foldhash::HashMap;
use futures_util::StreamExt;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use tokio::task::coop::consume_budget;
use tokio::time::timeout;

use super::robots::FetchContext;
use super::{Waits, Worker};
use crate::config::Purpose;
use crate::http::refusal::{Reason, Refusal};
use crate::policy::{Caller, PolicyRequest};
use crate::target::{Origin, Target};

const MAX_SITES_AT_ONCE: usize = 64;

#[derive(Clone, Serialize, Deserialize)]
pub enum Finding {
    Drop { reason: Reason, why: String },
    Unknown(String),
}

/// One command's progress.
pub struct Recheck {
    began: Timestamp,
    /// Sites that have failed, by agent too, so that each is tried once.
    failures: HashMap<(Origin, Option<Arc<str>>), String>,
}

impl Default for Recheck {
    fn default() -> Self {
        Self { began: Timestamp::now(), failures: HashMap::default() }
    }
}

impl Recheck {
    /// `None` for each page that may be kept.
    pub async fn judge(
        &mut self,
        worker: &Arc<Worker>,
        caller: &Caller,
        urls: &[String],
    ) -> Vec<Option<Finding>> {
        let targets: Vec<_> = urls.iter().map(|it| Target::parse(it)).collect();
        let key = |target: &Target| (target.origin.clone(), caller.agent.clone());
        let mut sites: HashMap<_, _> =
            targets.iter().flatten().map(|it| (it.origin.clone(), it.clone())).collect();
        sites.retain(|_, it| !self.failures.contains_key(&key(it)));
        let began = self.began;
        let fetches = futures_util::stream::iter(sites.into_values()).map(|it| async move {
            Some((key(&it), refetch(worker, caller, &it, began).await.err()?))
        });
        let failures: Vec<_> = fetches.buffer_unordered(MAX_SITES_AT_ONCE).collect().await;
        self.failures.extend(failures.into_iter().flatten());

        let mut findings = Vec::with_capacity(urls.len());
        for target in &targets {
            findings.push(match target {
                Ok(target) => judge(worker, caller, target, self.failures.get(&key(target))).await,
                Err(fault) => Some(Finding::Unknown(fault.to_string())),
            });
            // Yield, so that heartbeats are sent and crawls go on.
            consume_budget().await;
        }
        findings
    }
}

/// The team's own objection to a site, which needs no file.
fn denial(request: &PolicyRequest) -> Option<Refusal> {
    request.check_denial().err().or_else(|| request.site_objection())
}

async fn refetch(
    worker: &Arc<Worker>,
    caller: &Caller,
    target: &Target,
    began: Timestamp,
) -> Result<(), String> {
    let (request, gate) = (PolicyRequest::new(caller, target, false), &worker.gate);
    if denial(&request).is_some() || request.passes_through() {
        return Ok(());
    }
    let mut context = FetchContext::new(worker, &request);
    context.not_before = Some(began);
    let context = Arc::new(context);
    let fetch = async {
        gate.robots.refetch(&target.origin, context.clone()).await?;
        if caller.purposes.has(Purpose::Tdm) {
            gate.closure(&request).map_or(Ok(()), |it| Err(it.cause))?;
            gate.tdm_reps.refetch(&target.origin, context).await?;
        }
        Ok(())
    };
    let settings = &caller.policy.settings;
    let patience = caller.max_wait + settings.robots.timeout.0 * 2;
    timeout(patience, fetch).await.unwrap_or_else(|_| {
        Err(format!("no slot came in time to fetch the rules of {}", target.origin))
    })
}

async fn judge(
    worker: &Arc<Worker>,
    caller: &Caller,
    target: &Target,
    failure: Option<&String>,
) -> Option<Finding> {
    let request = PolicyRequest::new(caller, target, false);
    let (refusal, citation) = match (denial(&request), failure) {
        (Some(denial), _) => (denial, None),
        (None, Some(why)) => return Some(Finding::Unknown(why.clone())),
        (None, None) => match worker.judge(&request, Waits::without_retries(caller)).await {
            Ok(verdict) => (verdict.objection?, verdict.citation),
            Err(refusal) => (refusal, None),
        },
    };
    let why = match (refusal.reason, citation) {
        (Reason::RobotsDisallow | Reason::UsageReserved, Some(it)) if it.line > 0 => {
            format!("robots.txt, line {}: {}", it.line, it.rule)
        }
        (Reason::UsageReserved, Some(it)) => format!("tdmrep.json: {}", it.rule),
        (Reason::RobotsDisallow | Reason::SiteDenied, _) => refusal.cause,
        _ => return Some(Finding::Unknown(refusal.cause)),
    };
    Some(Finding::Drop { reason: refusal.reason, why })
}
