use std::cmp::Reverse;
use std::sync::Arc;
use std::time::Duration;

use askama::Template;
use foldhash::{HashMap, HashSet};
use serde::{Deserialize, Serialize};

use super::{Problem, menu_entry};
use crate::admin::Admin;
use crate::gate::{Gate, OriginState};
use crate::pacing::HostState;
use crate::target::{Origin, site_name};
use crate::util::text::format_duration;

const SHOWN: usize = 200;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Params {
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
menu_entry!(Hosts, "/hosts");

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
    seconds.map(|it| format_duration(Duration::from_secs_f64(rounded(it)))).unwrap_or_default()
}

pub async fn hosts(admin: Arc<Admin>, params: Params) -> Result<Hosts, Problem> {
    Ok(tokio::task::spawn_blocking(move || gather(&admin.gate, params.q)).await?)
}

fn gather(gate: &Gate, query: String) -> Hosts {
    let policy = gate.policy();
    let wanted = query.trim().to_lowercase();
    let origins = gate.robots.origins();
    let paced = gate.pacer.hosts();
    let mut by_host = HashMap::<&str, bool>::default();
    by_host.reserve(origins.len().max(paced.len()));
    let failing = origins.iter().map(|(origin, is_failing)| (origin.host().as_str(), *is_failing));
    // The pacer knows a site by its name without `www.`, which may never have been asked for.
    let known: HashSet<_> =
        origins.iter().map(|(origin, _)| site_name(origin.host().as_str())).collect();
    let paced = paced.iter().filter(|name| !known.contains(&name[..])).map(|name| (&**name, false));
    for (host, is_failing) in paced.chain(failing) {
        if host.contains(&wanted) {
            *by_host.entry(host).or_default() |= is_failing;
        }
    }
    let pace_of = |host: &str| gate.pacer.state_of(policy.settings.pace_key(host));
    let ranked = by_host.into_iter().map(|(host, is_unreachable)| {
        let pace = pace_of(host);
        // By the minute, so that busy rows do not keep changing places.
        let idle = pace.idle_for.map_or(u64::MAX, |idle| idle as u64 / 60);
        (Reverse((pace.paused_for.is_some(), pace.waiting, is_unreachable)), idle, host)
    });
    let mut shown: Vec<_> = ranked.collect();
    let total = shown.len();
    if total > SHOWN {
        shown.select_nth_unstable(SHOWN);
        shown.truncate(SHOWN);
    }
    shown.sort_unstable();
    let mut origins_of: HashMap<_, Vec<_>> = shown.iter().map(|it| (it.2, Vec::new())).collect();
    for (origin, _) in &origins {
        origins_of.get_mut(origin.host().as_str()).into_iter().for_each(|it| it.push(origin));
    }
    let robots_of = |origin: &&Origin| gate.robots.state_of(origin, policy.settings.robots.ttl.0);
    let row = |(.., host): (_, _, &str)| Row {
        host: host.into(),
        shares_pace: policy.settings.shared_site(host).is_some(),
        pace: pace_of(host),
        robots: origins_of[host].iter().filter_map(robots_of).collect(),
    };
    Hosts { total, hosts: shown.into_iter().map(row).collect(), query }
}
