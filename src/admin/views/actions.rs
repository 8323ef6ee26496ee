//! Checking a URL, ending a pause, and setting a scraper up.

use std::sync::Arc;

use askama::Template;
use hyper::HeaderMap;
use serde::{Deserialize, Serialize};

use super::{Problem, menu_entry};
use crate::admin::Admin;
use crate::config::HostName;
use crate::policy::{CheckResult, RunOptions};
use crate::proxy::FINGERPRINT_MARK;
use crate::target::Host;

#[derive(Default, Deserialize)]
pub struct Params {
    url: String,
    #[serde(default)]
    agent: String,
}

#[derive(Default, Template, Serialize)]
#[template(path = "admin/check.html")]
pub struct Check {
    #[serde(skip)]
    params: Params,
    #[serde(flatten)]
    checked: Option<CheckResult>,
}
menu_entry!(Check, "/check");

pub async fn check(admin: Arc<Admin>, params: Params) -> Result<Check, Problem> {
    let agent = Some(params.agent.trim().to_owned()).filter(|it| !it.is_empty());
    let options = RunOptions { agent, is_internal: true, ..RunOptions::default() };
    let caller = admin.gate.policy().caller_for(&options).map_err(|it| Problem::bad(it.cause))?;
    let checked = admin.worker.check(params.url.clone(), &caller, |_| true).await;
    Ok(Check { params, checked: Some(checked) })
}

#[derive(Deserialize)]
pub struct ResumeParams {
    host: HostName,
}

#[derive(Serialize)]
pub struct Resumed {
    host: HostName,
    /// The seconds of the pause that were left.
    paused_for: Option<f64>,
}

pub async fn resume(admin: &Admin, params: ResumeParams) -> Result<Resumed, Problem> {
    let host = params.host;
    let left = admin.gate.resume(&host.0.parse()?).await?;
    Ok(Resumed { host, paused_for: left.map(|left| left.as_secs_f64()) })
}

#[derive(Template, Serialize)]
#[template(path = "admin/setup.html")]
pub struct Setup {
    proxy_url: String,
    join_url: String,
    fingerprint: String,
    is_loopback_only: bool,
}
menu_entry!(Setup, "/setup");

pub fn setup(admin: &Admin, headers: &HeaderMap) -> Setup {
    let address = admin.listener.address;
    // If the proxy listens on every address, the name that reached this page reaches it too.
    let reached_as = crate::http::headers::text(headers, "host")
        .and_then(|it| Host::with_port(it).ok())
        .filter(|_| address.ip().is_unspecified());
    let host = reached_as.map_or(address.ip().into(), |(host, _)| host);
    let credentials =
        if admin.gate.policy().settings.has_passwords() { "NAME:PASSWORD@" } else { "" };
    let proxy_url = format!("http://{credentials}{host}:{}", address.port());
    let fingerprint = crate::tls::fingerprint(&admin.gate.certificates.authority.chain[0]);
    let join_url = format!("{proxy_url}{FINGERPRINT_MARK}{fingerprint}");
    Setup { proxy_url, join_url, fingerprint, is_loopback_only: address.ip().is_loopback() }
}
