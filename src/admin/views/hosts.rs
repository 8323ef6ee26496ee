use std::cmp::Reverse;
use std::sync::Arc;

use askama::Template;
use foldhash::{HashMap, HashSet};
use serde::{Deserialize, Serialize};

use super::{Problem, blocking, menu_entry, seconds};
use crate::admin::Admin;
use crate::gate::{OriginState, Wait};
use crate::pacing::HostState;
use crate::target::{Host, Origin, SearchText, Target, site_name};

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
    is_denied: bool,
    closed: Option<String>,
    /// What its oldest held request is waiting for.
    waiting_for: Option<Wait>,
    #[serde(flatten)]
    pace: HostState,
    robots: Vec<OriginState>,
}

impl Hosts {
    /// The host that the query names in full. The journal may know it although the list does not.
    fn named(&self) -> Option<String> {
        let text = self.query.trim();
        let in_url = || Some(Target::parse(text).ok()?.origin.host().clone());
        let host = in_url().or_else(|| Some(Host::with_port(text).ok()?.0))?.to_string();
        Some(host).filter(|it| {
            it.contains(['.', ':'])
                && text.contains(['.', ':'])
                && self.hosts.iter().all(|row| row.host != *it)
        })
    }
}

pub async fn hosts(admin: Arc<Admin>, params: Params) -> Result<Hosts, Problem> {
    blocking(move || Ok(gather(&admin, params.q))).await
}

fn gather(admin: &Admin, query: String) -> Hosts {
    let gate = &admin.gate;
    let policy = gate.policy();
    let wanted = SearchText::for_hosts(&query);
    let held = gate.held();
    let mut waiting = HashMap::<&str, (u64, Wait)>::default();
    held.iter().for_each(|it| waiting.entry(&it.host).or_insert((0, it.cause)).0 += it.count);
    let origins = gate.robots.origins();
    let paced = gate.pacer.hosts();
    let mut by_host = HashMap::<&str, bool>::default();
    by_host.reserve(origins.len().max(paced.len()));
    let failing = origins.iter().map(|(origin, is_failing)| {
        (origin.host().as_str(), wanted.is_in_authority_of(origin.as_str()), *is_failing)
    });
    // The pacer knows a site by its name without `www.`, which may never have been asked for.
    let known: HashSet<_> =
        origins.iter().map(|(origin, _)| site_name(origin.host().as_str())).collect();
    let paced = paced.iter().filter(|name| !known.contains(&name[..])).map(|name| &**name);
    let others =
        paced.chain(waiting.keys().copied()).map(|host| (host, wanted.is_in_host(host), false));
    for (host, is_wanted, is_failing) in others.chain(failing) {
        if is_wanted {
            *by_host.entry(host).or_default() |= is_failing;
        }
    }
    let pace_of = |host: &str| HostState {
        waiting: waiting.get(host).map_or(0, |it| it.0),
        ..gate.pacer.state_of(policy.settings.pace_key(host))
    };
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
        is_denied: policy.network.denials.find(host).is_some()
            || policy.settings.site(host).is_some_and(|it| it.deny.is_some()),
        closed: admin.closure(host),
        waiting_for: waiting.get(host).map(|it| it.1),
        pace: pace_of(host),
        robots: origins_of[host].iter().filter_map(robots_of).collect(),
    };
    Hosts { total, hosts: shown.into_iter().map(row).collect(), query }
}
