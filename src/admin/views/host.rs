//! One host: what holds for it now, and what it and the names under it have been sent.

use std::collections::BTreeMap;
use std::sync::Arc;

use askama::Template;
use serde::Serialize;

use super::period::Period;
use super::{Download, Problem, ROWS_SHOWN, blocking, menu_entry, seconds};
use crate::admin::Admin;
use crate::config::{HostName, Settings};
use crate::gate::{Held, OriginState, PaceInForce};
use crate::pacing::HostState;
use crate::policy::RunOptions;
use crate::review::{Format, Journals, Query, Report, Section, render};
use crate::target::{Target, is_under, site_name};
use crate::upstream::Denial;
use crate::util::text::{format_duration, grouped};

const MAX_CRAWLERS_SHOWN: usize = 20;

#[derive(Template, Serialize)]
#[template(path = "admin/host.html")]
pub struct HostPage {
    host: String,
    #[serde(flatten)]
    period: Period,
    #[serde(flatten)]
    pace: HostState,
    paces: Vec<PaceInForce>,
    /// What else the settings say of it, in words.
    limits: Vec<String>,
    denial: Option<Denial>,
    held: Vec<Held>,
    robots: Vec<OriginState>,
    report: Report,
}
menu_entry!(HostPage, "/hosts");

pub async fn host(admin: Arc<Admin>, host: String, period: Period) -> Result<HostPage, Problem> {
    let HostName(host) = host.parse().map_err(Problem::bad)?;
    let (gate, policy) = (&admin.gate, admin.gate.policy());
    let (state, domain) = (gate.state.clone(), host.clone());
    let report = blocking(move || Report::of_domain(&state, &domain, period.since())).await?;

    let changes = report.evidence.iter().flat_map(|it| &it.robots_changes);
    let mut roots: Vec<_> = changes.filter_map(|it| Target::parse(&it.origin).ok()).collect();
    roots.retain(|it| site_name(it.origin.host().as_str()) == site_name(&host));
    roots.dedup_by(|a, b| a.origin == b.origin);
    let has_rules = !roots.is_empty();
    for scheme in ["https", "http"] {
        let root = Target::parse(&format!("{scheme}://{host}/"))?;
        roots.extend(roots.iter().all(|it| it.origin != root.origin).then_some(root));
    }

    let visitors = report.evidence.iter().flat_map(|it| &it.visitors).take(MAX_CRAWLERS_SHOWN);
    let mut agents = BTreeMap::new();
    visitors.for_each(|it| _ = agents.entry(&*it.crawler).or_insert(&*it.agent));
    agents.extend(agents.is_empty().then_some(("", "")));
    let mut paces = Vec::<PaceInForce>::new();
    for (crawler, agent) in agents {
        let caller = admin.caller(crawler, agent, RunOptions::default())?;
        let Some(pace) = admin.worker.pace_in_force(&caller, &roots[0], has_rules).await else {
            continue;
        };
        let at = paces
            .iter()
            .position(|it| (it.delay, &it.why) == (pace.delay, &pace.why))
            .unwrap_or_else(|| {
                paces.push(pace);
                paces.len() - 1
            });
        paces[at].crawlers.extend(Some(crawler.to_owned()).filter(|it| !it.is_empty()));
    }
    let robots_of =
        |root: &Target| gate.robots.state_of(&root.origin, policy.settings.robots.ttl.0);
    let held: Vec<_> = gate.held().into_iter().filter(|it| is_under(&it.host, &host)).collect();
    let waiting = held.iter().map(|it| it.count).sum();
    Ok(HostPage {
        period,
        pace: HostState { waiting, ..gate.pacer.state_of(policy.settings.pace_key(&host)) },
        paces,
        limits: limits(&policy.settings, &host),
        denial: policy.network.denials.find(&host),
        held,
        robots: roots.iter().filter_map(robots_of).collect(),
        report,
        host,
    })
}

fn limits(settings: &Settings, host: &str) -> Vec<String> {
    let site = settings.site(host);
    let domain_delay = Some(settings.pacing.domain_delay()).filter(|it| {
        !it.is_zero() && !host.starts_with('[') && host.parse::<std::net::IpAddr>().is_err()
    });
    let limits = [
        site.and_then(|it| it.deny.as_ref()).map(|why| format!("The settings deny it: {why}")),
        site.filter(|it| it.pass_through)
            .map(|_| "It is passed through, with no rules and no pace.".into()),
        settings
            .shared_site(host)
            .map(|_| "It shares its pace with the other hosts of its [[site]] entry.".into()),
        site.and_then(|it| it.hours.as_ref())
            .map(|hours| format!("It is crawled only during {hours}.")),
        settings
            .limited_site(host)
            .and_then(|it| it.daily_limit)
            .map(|it| format!("Its daily limit is {}.", grouped(it.get().into()))),
        site.and_then(|it| it.bandwidth).map(|it| format!("Its bandwidth is limited to {it}.")),
        site.and_then(|it| it.permission.as_ref())
            .map(|it| format!("{} has given a permission, until {}.", it.by, it.until)),
        domain_delay.map(|it| {
            format!(
                "The names under its domain keep {} between them (pacing.domain_delay).",
                format_duration(it)
            )
        }),
    ];
    limits.into_iter().flatten().collect()
}

impl HostPage {
    fn sections(&self) -> Vec<Section> {
        let keys =
            ["crawlers_by_host", "statuses", "spacing", "gaps", "visitors", "robots_changes"];
        self.report.sections(&keys, ROWS_SHOWN)
    }
}

pub async fn owners_report(
    admin: Arc<Admin>,
    host: String,
    period: Period,
) -> Result<Download, Problem> {
    let HostName(host) = host.parse().map_err(Problem::bad)?;
    let name = format!("crawlgate-report-{host}.html");
    let query = Query { host: Some(host), since: period.since(), ..Query::default() };
    blocking(move || {
        let ((report, _), mut content) =
            (Journals::of(&admin.gate.state).report(query, |_| {})?, Vec::new());
        render(&report, Format::Html, &mut content)?;
        Ok(Download { name, content_type: "text/html; charset=utf-8", content })
    })
    .await
}
