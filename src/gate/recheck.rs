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
use crate::policy::{Caller, PolicyRequest, Verdict};
use crate::robots::RobotsTxt;
use crate::target::{Origin, Target, is_masked};

const MAX_SITES_AT_ONCE: usize = 64;

#[derive(Clone, Serialize, Deserialize)]
pub enum Finding {
    Drop { reason: Reason, why: String },
    Unknown(String),
}

/// One command's progress.
pub struct Recheck {
    began: Timestamp,
    /// By agent too, so that each site is tried once.
    troubles: HashMap<(Origin, Option<Arc<str>>), Trouble>,
}

enum Trouble {
    Unreachable(String),
    /// Its robots.txt is a 403 or a web page. Many sites have never had another.
    NoFile(String),
}

impl Default for Recheck {
    fn default() -> Self {
        Self { began: Timestamp::now(), troubles: HashMap::default() }
    }
}

impl Recheck {
    /// `None` for each page that may be kept. `had_rules` says whether they were taken under a real robots.txt.
    pub async fn judge(
        &mut self,
        worker: &Arc<Worker>,
        caller: &Caller,
        urls: &[String],
        had_rules: bool,
    ) -> Vec<Option<Finding>> {
        let targets: Vec<_> = urls.iter().map(|it| Target::parse(it)).collect();
        let key = |target: &Target| (target.origin.clone(), caller.agent.clone());
        let mut sites: HashMap<_, _> =
            targets.iter().flatten().map(|it| (it.origin.clone(), it.clone())).collect();
        sites.retain(|_, it| !self.troubles.contains_key(&key(it)));
        let began = self.began;
        let fetch = |it: Target| async move {
            let fetched = refetch(worker, caller, &it, began).await;
            Some((
                key(&it),
                fetched.map_or_else(
                    |why| Some(Trouble::Unreachable(why)),
                    |it| it.map(Trouble::NoFile),
                )?,
            ))
        };
        let fetches = futures_util::stream::iter(sites.into_values()).map(fetch);
        let troubles: Vec<_> = fetches.buffer_unordered(MAX_SITES_AT_ONCE).collect().await;
        self.troubles.extend(troubles.into_iter().flatten());
        let failure = |target| match self.troubles.get(&key(target))? {
            Trouble::Unreachable(why) => Some(why),
            Trouble::NoFile(why) => had_rules.then_some(why),
        };

        let mut findings = Vec::with_capacity(urls.len());
        for target in &targets {
            findings.push(match target {
                Ok(target) => judge(worker, caller, target, failure(target)).await,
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
) -> Result<Option<String>, String> {
    let (request, gate) = (PolicyRequest::new(caller, target, false), &worker.gate);
    if denial(&request).is_some() || request.passes_through() {
        return Ok(None);
    }
    let mut context = FetchContext::new(worker, &request);
    context.not_before = Some(began);
    let context = Arc::new(context);
    let fetch = async {
        let no_file = gate.robots.refetch(&target.origin, context.clone()).await?;
        if caller.purposes.has(Purpose::Tdm) {
            gate.closure(&request).map_or(Ok(()), |it| Err(it.cause))?;
            gate.tdm_reps.refetch(&target.origin, context).await?;
        }
        Ok(no_file)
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
            Ok(Verdict { objection: None, copy: Some(copy), .. })
                if turns_on_a_secret(&copy.file, target) =>
            {
                return Some(Finding::Unknown(
                    "a rule may match the part of its URL that is masked".into(),
                ));
            }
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

/// Whether any line goes on into the value of a key that is masked.
fn turns_on_a_secret(file: &RobotsTxt, target: &Target) -> bool {
    let url = target.path_and_query().as_str();
    let mut keys = url.split(['?', '&', ';']).filter_map(|it| it.strip_suffix("***"));
    let goes_on = |line: &str, key| {
        line.split(key).skip(1).any(|rest| !rest.trim().trim_matches('*').is_empty())
    };
    is_masked(url) && keys.any(|key| file.lines().any(|line| goes_on(&line, key)))
}
