//! Ending a pause, and stopping or allowing a domain. A browser is asked to confirm each.

use std::sync::Arc;

use askama::Template;
use serde::{Deserialize, Serialize};

use super::{NoParams, Problem, menu_entry};
use crate::admin::Admin;
use crate::config::HostName;
use crate::gate::deny::{parse_domain, parse_length, parse_why};
use crate::pacing::HostState;
use crate::upstream::Denial;

#[derive(Template, Serialize)]
#[template(path = "admin/confirm.html")]
pub struct Confirm {
    host: String,
    action: String,
    /// What a new denial would cover.
    domain: String,
    pace: HostState,
    denial: Option<Denial>,
}
menu_entry!(Confirm, "/hosts");

pub async fn confirm(
    admin: Arc<Admin>,
    (host, action): (String, String),
    _: NoParams,
) -> Result<Confirm, Problem> {
    let (HostName(host), policy) = (host.parse().map_err(Problem::bad)?, admin.gate.policy());
    if !["resume", "deny", "lift"].contains(&&*action) {
        return Err(Problem::not_found("There is no such page."));
    }
    Ok(Confirm {
        domain: parse_domain(&host).map_err(Problem::bad)?,
        pace: admin.gate.pacer.state_of(policy.settings.pace_key(&host)),
        denial: policy.network.denials.find(&host),
        host,
        action,
    })
}

#[derive(Deserialize)]
pub struct Params {
    host: HostName,
    #[serde(default)]
    why: String,
    #[serde(default, rename = "for")]
    length: String,
}

#[derive(Serialize)]
pub struct Resumed {
    pub host: HostName,
    /// The seconds of the pause that were left.
    paused_for: Option<f64>,
}

pub async fn resume(admin: &Admin, Params { host, .. }: Params) -> Result<Resumed, Problem> {
    let left = admin.gate.resume(&host.0.parse()?).await?;
    Ok(Resumed { host, paused_for: left.map(|left| left.as_secs_f64()) })
}

#[derive(Serialize)]
pub struct Changed {
    pub host: HostName,
    /// The one that now covers the host.
    denial: Option<Denial>,
}

pub async fn deny(admin: &Admin, Params { host, why, length }: Params) -> Result<Changed, Problem> {
    let domain = parse_domain(&host.0).map_err(Problem::bad)?;
    let why = parse_why(&why).map_err(|it| Problem::bad(format!("why: {it}")))?;
    let length = (!length.trim().is_empty()).then(|| parse_length(&length)).transpose();
    let length = length.map_err(|it| Problem::bad(format!("for: {it}")))?;
    Ok(Changed { host, denial: Some(admin.gate.deny(domain, why, length.map(|it| it.0))?) })
}

/// It ends the denial that covers the host, which may be of a wider domain.
pub async fn lift(admin: &Admin, Params { host, .. }: Params) -> Result<Changed, Problem> {
    let denial = admin.gate.policy().network.denials.find(&host.0);
    let denial = denial.ok_or_else(|| Problem::bad(format!("{} is not denied.", host.0)))?;
    Ok(Changed { denial: admin.gate.lift(&denial.domain)?, host })
}
