//! One host: what holds for it now, and what it and the names under it have been sent.

use std::collections::BTreeSet;
use std::sync::Arc;

use askama::Template;
use serde::Serialize;

use super::period::Period;
use super::{Download, Problem, ROWS_SHOWN, blocking, menu_entry, seconds};
use crate::admin::Admin;
use crate::config::{HostName, Permission, Settings};
use crate::gate::{Held, OriginState, PaceInForce};
use crate::pacing::HostState;
use crate::policy::{PolicyRequest, RunOptions};
use crate::review::{Format, Journals, Query, Report, Section, render};
use crate::target::{Target, is_under, site_name};
use crate::upstream::Denial;
use crate::util::text::{format_duration, grouped};

/// Of its origins, and of its crawlers.
const MAX_SHOWN: usize = 20;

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
    /// Why its hours or its daily limit let nothing be sent now.
    closed: Option<String>,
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
    roots.truncate(MAX_SHOWN);
    let with_rules = roots.len();
    for scheme in ["https", "http"] {
        let root = Target::parse(&format!("{scheme}://{host}/"))?;
        roots.extend(roots.iter().all(|it| it.origin != root.origin).then_some(root));
    }
    let paces = paces(&admin, &report, &roots[..with_rules.max(1)], with_rules > 0).await?;
    let closed = admin.closure(&host);
    let robots_of =
        |root: &Target| gate.robots.state_of(&root.origin, policy.settings.robots.ttl.0);
    let held: Vec<_> = gate.held().into_iter().filter(|it| is_under(&it.host, &host)).collect();
    let waiting = held.iter().map(|it| it.count).sum();
    Ok(HostPage {
        period,
        pace: HostState { waiting, ..gate.pacer.state_of(policy.settings.pace_key(&host)) },
        paces,
        closed,
        limits: limits(&policy.settings, &host),
        denial: policy.network.denials.find(&host),
        held,
        robots: roots.iter().filter_map(robots_of).collect(),
        report,
        host,
    })
}

/// Each origin has its own robots.txt, and each crawler its own group there.
async fn paces(
    admin: &Admin,
    report: &Report,
    roots: &[Target],
    has_rules: bool,
) -> Result<Vec<PaceInForce>, Problem> {
    let visitors = report.evidence.iter().flat_map(|it| &it.visitors).take(MAX_SHOWN);
    let mut crawlers: BTreeSet<_> = visitors.map(|it| &*it.crawler).collect();
    crawlers.extend(crawlers.is_empty().then_some(""));
    let (user_agents, mut paces) =
        (admin.gate.last_user_agents().await?, Vec::<PaceInForce>::new());
    for crawler in crawlers {
        let caller = admin.caller(crawler, &user_agents, RunOptions::default())?;
        for root in roots {
            let Some(pace) = admin.worker.pace_in_force(&caller, root, has_rules).await else {
                continue;
            };
            let same = paces.iter().position(|it| (it.delay, &it.why) == (pace.delay, &pace.why));
            let at = same.unwrap_or(paces.len());
            paces.extend(same.is_none().then_some(pace));
            paces[at].origins.insert(root.origin.to_string());
            paces[at].crawlers.extend(Some(crawler.to_owned()).filter(|it| !it.is_empty()));
        }
    }
    Ok(paces)
}

impl Admin {
    /// Why a host's hours or its daily limit let nothing be sent now, and for how long.
    pub(super) fn closure(&self, host: &str) -> Option<String> {
        let caller = self.caller("", &Default::default(), RunOptions::default()).ok()?;
        let root = Target::parse(&format!("https://{host}/")).ok()?;
        let refusal = self.gate.closure(&PolicyRequest::new(&caller, &root, false))?;
        Some(format!(
            "Nothing is sent for another {}: {}.",
            format_duration(refusal.retry_after?),
            refusal.cause
        ))
    }
}

fn permission_in_words(Permission { paths, delay, by, until, .. }: &Permission) -> String {
    let paths: Vec<_> = paths.iter().map(ToString::to_string).collect();
    let delay = delay.map(|it| format!(", at one request every {}", format_duration(it.0)));
    format!("{by} has permitted {} until {until}{}.", paths.join(", "), delay.unwrap_or_default())
}

fn limits(settings: &Settings, host: &str) -> Vec<String> {
    let site = settings.site(host);
    if site.is_some_and(|it| it.pass_through) {
        return vec!["It is passed through, with no rules and no pace.".into()];
    }
    let domain_delay = Some(settings.pacing.domain_delay()).filter(|it| {
        !it.is_zero() && !host.starts_with('[') && host.parse::<std::net::IpAddr>().is_err()
    });
    let limits = [
        site.and_then(|it| it.deny.as_ref()).map(|why| format!("The settings deny it: {why}")),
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
        site.and_then(|it| it.permission.as_ref()).map(permission_in_words),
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
