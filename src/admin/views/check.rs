use std::sync::Arc;

use askama::Template;
use hyper::HeaderMap;
use serde::{Deserialize, Serialize};

use super::crawlers::{Seen, seen};
use super::period::Period;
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
    crawlers: Vec<String>,
    #[serde(flatten)]
    checked: Option<CheckResult>,
}
menu_entry!(Check, "/check");

impl Admin {
    /// A crawler as its requests are judged. `last_agent` counts only if the settings give it no name.
    pub(super) fn caller(
        &self,
        crawler: &str,
        last_agent: &str,
        options: RunOptions,
    ) -> Result<Caller, Problem> {
        let policy = self.gate.policy();
        let entry = policy.settings.crawlers().find(|it| it.name == crawler);
        let is_named = entry.is_some_and(|it| it.agent.is_some() || it.user_agent.is_some())
            || policy.settings.identity.user_agent.is_some();
        let agent = options
            .agent
            .or_else(|| (!is_named && !last_agent.is_empty()).then(|| last_agent.into()));
        let options = RunOptions {
            crawler: entry.map(|it| it.name.clone()),
            agent,
            is_internal: true,
            ..options
        };
        policy.caller_for(&options).map_err(|it| Problem::bad(it.cause))
    }
}

pub async fn check(
    admin: Arc<Admin>,
    headers: HeaderMap,
    mut params: Params,
) -> Result<Check, Problem> {
    let seen = seen(&admin, Period { hours: 0 }).await?;
    let crawlers: Vec<_> = seen.keys().filter(|it| !it.is_empty()).cloned().collect();
    let agent = params.agent.trim().to_owned();
    // People put a crawler's name in either box.
    if params.crawler.is_empty()
        && admin.gate.policy().settings.crawlers().any(|it| it.name == agent)
    {
        (params.crawler, params.agent) = (agent, String::new());
    }
    // A check may fetch a robots.txt, which another site's page must not be able to cause.
    if params.url.trim().is_empty() || guard::is_from_another_site(&headers) {
        return Ok(Check { params, crawlers, checked: None });
    }
    let unknown = |what, name: &str| Problem::bad(format!("No {what} is named {name}."));
    let last_agent = match seen.get(&params.crawler) {
        _ if params.crawler.is_empty() => "",
        Some(Seen { agent, .. }) => agent,
        None => return Err(unknown("crawler", &params.crawler)),
    };
    let purposes: Vec<_> =
        Purpose::ALL.into_iter().filter(|it| it.name() == params.purpose).collect();
    if purposes.is_empty() && !params.purpose.is_empty() {
        return Err(unknown("purpose", &params.purpose));
    }
    let agent = Some(params.agent.trim().to_owned()).filter(|it| !it.is_empty());
    let caller = admin.caller(
        &params.crawler,
        last_agent,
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
