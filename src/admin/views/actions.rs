//! Checking a URL, ending a pause, and setting a scraper up.

use std::sync::Arc;

use askama::Template;
use hyper::HeaderMap;
use serde::{Deserialize, Serialize};

use super::{Problem, place};
use crate::admin::Admin;
use crate::config::HostName;
use crate::policy::{CheckResult, RunOptions};
use crate::proxy::FINGERPRINT_MARK;
use crate::target::Host;

#[derive(Default, Deserialize)]
pub struct Asked {
    url: String,
    #[serde(default)]
    agent: String,
}

#[derive(Default, Template, Serialize)]
#[template(path = "admin/check.html")]
pub struct Check {
    #[serde(skip)]
    asked: Asked,
    #[serde(flatten)]
    checked: Option<CheckResult>,
}
place!(Check, "/check");

pub async fn check(admin: Arc<Admin>, asked: Asked) -> Result<Check, Problem> {
    let agent = Some(asked.agent.trim().to_owned()).filter(|it| !it.is_empty());
    let caller = admin
        .gate
        .policy()
        .caller_for(&RunOptions { agent, is_internal: true, ..RunOptions::default() })
        .map_err(|refusal| Problem::bad(refusal.cause))?;
    Ok(Check {
        checked: Some(admin.worker.check(asked.url.clone(), &caller, |_| true).await),
        asked,
    })
}

#[derive(Deserialize)]
pub struct ToResume {
    host: HostName,
}

#[derive(Serialize)]
pub struct Resumed {
    host: HostName,
    /// The seconds of the pause that were left.
    paused_for: Option<f64>,
}

pub async fn resume(admin: &Admin, ToResume { host }: ToResume) -> Result<Resumed, Problem> {
    Ok(Resumed {
        paused_for: admin.gate.resume(&host.0.parse()?).await?.map(|left| left.as_secs_f64()),
        host,
    })
}

#[derive(Template, Serialize)]
#[template(path = "admin/setup.html")]
pub struct Setup {
    proxy_url: String,
    join_url: String,
    fingerprint: String,
    is_loopback_only: bool,
}
place!(Setup, "/setup");

pub fn setup(admin: &Admin, fields: &HeaderMap) -> Setup {
    let address = admin.listener.address;
    // Whoever reached this page by a name can reach the proxy by it too.
    let reached_as = crate::http::headers::text(fields, "host")
        .and_then(|it| Host::with_port(it).ok())
        .filter(|_| address.ip().is_unspecified());
    let host = reached_as.map_or(address.ip().into(), |(host, _)| host);
    let credentials =
        if admin.gate.policy().settings.has_passwords() { "NAME:PASSWORD@" } else { "" };
    let proxy_url = format!("http://{credentials}{host}:{}", address.port());
    let fingerprint = crate::tls::fingerprint(&admin.gate.certificates.authority.chain[0]);
    Setup {
        join_url: format!("{proxy_url}{FINGERPRINT_MARK}{fingerprint}"),
        proxy_url,
        fingerprint,
        is_loopback_only: address.ip().is_loopback(),
    }
}
