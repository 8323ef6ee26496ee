use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use askama::Template;
use hyper::header::{HeaderMap, HeaderValue};
use serde::{Deserialize, Serialize};

use super::{Problem, menu_entry};
use crate::admin::{Admin, guard};
use crate::config::Purpose;
use crate::policy::{Caller, CheckResult, RunOptions};
use crate::target::Target;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Params {
    url: String,
    crawler: String,
    agent: String,
    purpose: String,
}

#[derive(Template, Serialize)]
#[template(path = "admin/check.html")]
pub struct Check {
    #[serde(skip)]
    params: Params,
    #[serde(skip)]
    crawlers: BTreeSet<String>,
    #[serde(flatten)]
    checked: Option<CheckResult>,
}
menu_entry!(Check, "/check");

impl Admin {
    /// A crawler as its next request would be judged, if it sends the User-Agent that it sent last.
    pub(super) fn caller(
        &self,
        crawler: &str,
        user_agents: &BTreeMap<String, String>,
        options: RunOptions,
    ) -> Result<Caller, Problem> {
        let policy = self.gate.policy();
        let entry = policy.settings.crawlers().find(|it| it.name == crawler);
        let options =
            RunOptions { crawler: entry.map(|it| it.name.clone()), is_internal: true, ..options };
        let sent = user_agents.get(crawler).filter(|it| !it.is_empty() && !crawler.is_empty());
        let sent = sent.and_then(|it| HeaderValue::from_bytes(it.as_bytes()).ok());
        policy.caller_sending(sent.as_ref(), &options).map_err(|it| Problem::bad(it.cause))
    }
}

pub async fn check(
    admin: Arc<Admin>,
    headers: HeaderMap,
    mut params: Params,
) -> Result<Check, Problem> {
    let (user_agents, policy) = (admin.gate.last_user_agents().await?, admin.gate.policy());
    let configured = || policy.settings.crawlers().map(|it| &it.name);
    let crawlers: BTreeSet<_> =
        configured().chain(user_agents.keys()).filter(|it| !it.is_empty()).cloned().collect();
    // People put a crawler's name in either box.
    if let Some(name) = configured()
        .find(|it| params.crawler.is_empty() && it.eq_ignore_ascii_case(params.agent.trim()))
    {
        (params.crawler, params.agent) = (name.clone(), String::new());
    }
    // A check may fetch a robots.txt, which another site's page must not be able to cause.
    if params.url.trim().is_empty() || guard::is_from_another_site(&headers) {
        return Ok(Check { params, crawlers, checked: None });
    }
    let unknown = |what, name: &str| Problem::bad(format!("No {what} is named {name}."));
    if !params.crawler.is_empty() && !crawlers.contains(&params.crawler) {
        return Err(unknown("crawler", &params.crawler));
    }
    let purposes: Vec<_> =
        Purpose::ALL.into_iter().filter(|it| it.name() == params.purpose).collect();
    if purposes.is_empty() && !params.purpose.is_empty() {
        return Err(unknown("purpose", &params.purpose));
    }
    let agent = Some(params.agent.trim().to_owned()).filter(|it| !it.is_empty());
    let caller = admin.caller(
        &params.crawler,
        &user_agents,
        RunOptions { agent, purposes, ..RunOptions::default() },
    )?;
    let checked = admin.worker.check(params.url.clone(), &caller, |_| true).await;
    Ok(Check { params, crawlers, checked: Some(checked) })
}

impl Check {
    fn host(&self) -> Option<String> {
        Some(Target::parse(&self.checked.as_ref()?.url).ok()?.origin.host().to_string())
    }
}
