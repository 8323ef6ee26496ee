use std::cmp::Reverse;
use std::sync::Arc;
use std::time::Duration;

use askama::Template;
use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use super::{Problem, place};
use crate::admin::Admin;
use crate::pacing::HostState;
use crate::policy::Policy;
use crate::robots::OriginState;
use crate::target::Origin;
use crate::text::span;

const SHOWN: usize = 200;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Asked {
    q: String,
}

#[derive(Template, Serialize)]
#[template(path = "admin/hosts.html")]
pub struct Hosts {
    #[serde(skip)]
    query: String,
    total: usize,
    /// Those that need attention first, and then the busiest.
    hosts: Vec<Row>,
}
place!(Hosts, "/hosts");

#[derive(Serialize)]
struct Row {
    host: String,
    shares_pace: bool,
    #[serde(flatten)]
    pace: HostState,
    robots: Vec<OriginState>,
}

fn seconds(seconds: &Option<f64>) -> String {
    let rounded = |it: f64| if it < 10.0 { it } else { it.round() };
    seconds.map(|it| span(Duration::from_secs_f64(rounded(it)))).unwrap_or_default()
}

pub async fn hosts(admin: Arc<Admin>, asked: Asked) -> Result<Hosts, Problem> {
    Ok(tokio::task::spawn_blocking(move || gather(&admin.gate.policy(), asked.q)).await?)
}

fn gather(policy: &Policy, query: String) -> Hosts {
    let wanted = query.trim().to_lowercase();
    let (origins, paced) = (policy.robots.origins(), policy.pacer.hosts());
    let mut by_host: HashMap<&str, Vec<&(Origin, bool)>> =
        paced.iter().map(|host| (&**host, Vec::new())).collect();
    origins.iter().for_each(|it| by_host.entry(it.0.host().as_str()).or_default().push(it));
    let with_pace =
        |(host, origins)| (host, origins, policy.pacer.state_of(policy.settings.pace_key(host)));
    let mut found: Vec<(&str, Vec<_>, HostState)> =
        by_host.into_iter().filter(|(host, _)| host.contains(&wanted)).map(with_pace).collect();
    found.sort_by_cached_key(|(host, origins, pace)| {
        let is_unreachable = origins.iter().any(|(_, is_failing)| *is_failing);
        // By the minute, so that busy rows do not keep changing places.
        let idle = pace.idle_for.map_or(u64::MAX, |idle| idle as u64 / 60);
        (Reverse((pace.paused_for.is_some(), pace.waiting, is_unreachable)), idle, *host)
    });
    let row = |(host, origins, pace): (&str, Vec<&(Origin, bool)>, _)| Row {
        host: host.into(),
        shares_pace: policy.settings.pace_key(host) != host,
        pace,
        robots: origins
            .iter()
            .filter_map(|(origin, _)| policy.robots.state_of(origin, policy.settings.robots.ttl.0))
            .collect(),
    };
    Hosts { total: found.len(), hosts: found.into_iter().take(SHOWN).map(row).collect(), query }
}
