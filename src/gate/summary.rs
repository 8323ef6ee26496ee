//! What the gate knows of a site before anything is crawled, for `audit` and `sitemap`.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::judge::judge_without_blocking;
use super::{Waits, Worker};
use crate::config::{Purpose, Purposes};
use crate::http::refusal::{Reason, Refusal};
use crate::policy::{Caller, Lookup, PolicyRequest, explain, is_anonymous};
use crate::robots::{Citation, Note, RobotsTxt};
use crate::signals::{Signal, TdmRep, all_in_robots_txt};
use crate::signing::Form;
use crate::target::Target;

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct SiteSummary {
    pub robots: RobotsSummary,
    /// Why the site's root may not be fetched, if it may not.
    pub refusal: Option<(Reason, String)>,
    pub ai_crawlers: Vec<AiCrawler>,
    pub purposes: Purposes,
    pub signals: Vec<Signal>,
    pub identity: Identity,
    pub pace: PaceSummary,
    pub review: Option<ReviewSummary>,
    /// The settings that would record a review, if it has none.
    pub site_block: Option<String>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct RobotsSummary {
    /// `None` if it gave no usable answer.
    pub status: Option<u16>,
    pub redirected_to: Option<String>,
    pub group: Option<String>,
    pub rules: Vec<Citation>,
    /// The site's, in seconds.
    pub delay: Option<f64>,
    pub notes: Vec<Note>,
    pub sitemaps: Vec<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct AiCrawler {
    pub name: String,
    pub purpose: Purpose,
    /// Whether the site has a group for it.
    pub named: bool,
    /// `allowed`, `partly disallowed` or `disallowed`.
    pub treatment: String,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Identity {
    pub user_agent: String,
    pub agent: Option<String>,
    pub names_us: bool,
    pub gives_contact: bool,
    /// `None` if requests to this site are not signed.
    pub signature: Option<Signature>,
    pub has_signing_key: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Signature {
    pub agent: String,
    pub key_id: String,
    pub form: Form,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct PaceSummary {
    /// The one in force, in seconds.
    pub delay: f64,
    pub hours_per_day: f64,
    pub daily_limit: Option<u32>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ReviewSummary {
    pub by: String,
    pub on: String,
    pub note: Option<String>,
}

impl SiteSummary {
    /// The summary, and whether the site is silent: refused because robots.txt gave no status at all.
    /// The flag is not a field, because `audit --json` prints every field.
    /// With `is_thorough`, it fetches tdmrep.json too, whatever the purposes.
    pub async fn gather(
        caller: &Caller,
        root: &Target,
        worker: &Arc<Worker>,
        is_thorough: bool,
    ) -> Result<(Self, bool), Refusal> {
        let request = PolicyRequest::new(caller, root, false);
        let settings = &caller.policy.settings;
        let agent = caller.agent.as_deref();
        let waits = Waits::without_retries(caller);
        let lookup = worker.robots_txt_if_needed(&request, waits).await?;
        let has_status =
            matches!(&lookup, Some(Lookup::Unreachable { cause, .. }) if cause.status.is_some());
        let verdict = judge_without_blocking(&request, lookup).await;
        let reason = verdict.objection.as_ref().map(|it| it.reason);
        let is_silent = reason == Some(Reason::RobotsUnreachable) && !has_status;
        let user_agent = caller.user_agent.as_ref().map_or(&b""[..], |it| it.as_bytes());
        let user_agent = String::from_utf8_lossy(user_agent).into_owned();
        let objection = verdict.objection.filter(|it| it.reason != Reason::UsageReserved);
        let hours = request.site.and_then(|site| site.hours.as_ref());
        let review = request.site.and_then(|site| site.review.as_ref());
        let mut summary = Self {
            refusal: objection.map(|it| (it.reason, it.cause)),
            purposes: caller.purposes,
            identity: Identity {
                names_us: !is_anonymous(agent),
                gives_contact: user_agent.contains("://") || user_agent.contains('@'),
                agent: agent.map(Into::into),
                user_agent,
                signature: caller.signing(root).map(|(signer, form)| Signature {
                    agent: signer.agent.clone(),
                    key_id: signer.key_id().into(),
                    form,
                }),
                has_signing_key: caller.signer.is_some(),
            },
            pace: PaceSummary {
                delay: verdict.pace.map_or(0.0, |pace| pace.longest().as_secs_f64()),
                hours_per_day: hours.map_or(24.0, |hours| hours.length()),
                daily_limit: request.site.and_then(|site| site.daily_limit).map(u32::from),
            },
            site_block: review
                .is_none()
                .then(|| explain::review_block(root.origin.host(), request.site)),
            review: review.map(|it| ReviewSummary {
                by: it.by.clone(),
                on: it.on.to_string(),
                note: it.note.clone(),
            }),
            ..Self::default()
        };
        let Some(copy) = verdict.copy else { return Ok((summary, is_silent)) };
        summary.robots = RobotsSummary {
            status: Some(copy.answer.status),
            redirected_to: copy.answer.final_url.clone(),
            group: verdict.group,
            rules: copy.file.rules_for(agent.unwrap_or("*")),
            delay: verdict.site_delay.map(|it| it.as_secs_f64()),
            notes: copy.stale_note().into_iter().chain(copy.file.notes()).collect(),
            sitemaps: copy.file.sitemaps().collect(),
        };
        for (purpose, names) in settings.signals.lists() {
            let crawlers =
                names.iter().map(|name| AiCrawler::in_file(&copy.file, &name.0, purpose));
            summary.ai_crawlers.extend(crawlers);
        }
        summary.signals = all_in_robots_txt(&copy.file, agent, &settings.signals);
        if is_thorough {
            match worker.tdm_rep(&request, waits).await {
                Ok(copy) => summary.signals.extend(copy.derived(TdmRep::parse).signals()),
                Err(refusal) => summary.robots.notes.push(Note::about_file(refusal.cause)),
            }
        }
        Ok((summary, is_silent))
    }
}

impl AiCrawler {
    fn in_file(file: &RobotsTxt, name: &str, purpose: Purpose) -> Self {
        let has = |key: &str| file.rules_for(name).iter().any(|it| it.rule.starts_with(key));
        let treatment = match file.judge(Some(name), "/").allowed() {
            false if !has("Allow") => "disallowed",
            true if !has("Disallow") => "allowed",
            _ => "partly disallowed",
        };
        let named = file.has_group_for(name);
        Self { name: name.into(), purpose, named, treatment: treatment.into() }
    }
}
