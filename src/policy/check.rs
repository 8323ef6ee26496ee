//! A verdict on a URL that is not going to be fetched.

use std::sync::LazyLock;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Verdict, agent_name};
use crate::config::{self, Purposes, is_name_byte};
use crate::http::refusal::{Reason, Refusal};
use crate::robots::{Citation, Note, RobotsTxt};
use crate::signals::{Signal, in_robots_txt};
use crate::target::{Host, Target};
use crate::util::text::{format_duration, printable};

/// One line of `check --json`. Scripts rely on these names.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct CheckResult {
    pub url: String,
    pub allowed: bool,
    pub reason: Option<Reason>,
    pub rule: Option<String>,
    pub line: Option<u32>,
    pub group: Option<String>,
    /// The site's, in seconds.
    pub delay: Option<f64>,
    pub sitemaps: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub agent: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub detail: Option<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub signals: Vec<Signal>,
    /// What keeps the gate from sending it for now, such as a pause, whatever the rules say.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub held: Option<String>,
    /// Set if it is not allowed, but would be sent because the crawler is in report mode.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub report_mode: bool,
    /// Set if it is allowed for some purposes, which the page's own headers and meta tags could still reserve.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub page_not_seen: bool,
    /// Given once for each file.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub notes: Vec<Note>,
}

impl CheckResult {
    /// The name in what a person gave as `--agent`: a name, or a whole User-Agent.
    pub fn agent_in(given: &str) -> Option<&str> {
        let given = given.trim();
        let is_name = !given.is_empty() && given.bytes().all(is_name_byte);
        if is_name { Some(given) } else { agent_name(given) }
    }

    /// The reasons for the verdict, as lines for a person to read.
    pub fn in_words(&self) -> Vec<String> {
        let agent = self.agent.as_deref().unwrap_or("an agent with no name");
        let rule = match (&self.rule, self.line, &self.group) {
            _ if self.reason == Some(Reason::UsageReserved) => None,
            (Some(rule), Some(line), Some(group)) => {
                Some(format!("line {line}, in the group for {group}: {rule}"))
            }
            (.., Some(group)) => Some(format!("no rule in the group for {group} matches")),
            _ if self.detail.is_some() => None,
            _ => Some(format!("no group applies to {agent}")),
        };
        let with_reason = |it: &String| {
            self.reason.map_or(it.clone(), |reason| format!("{}: {it}", reason.name()))
        };
        let detail = self.detail.as_ref().map(with_reason);
        let flag = (self.reason == Some(Reason::PrivateAddress))
            .then(|| "--allow-private or network.allow_private would let it in".into());
        let delay = self.delay.filter(|_| self.allowed).map(Duration::from_secs_f64);
        let delay =
            delay.map(|it| format!("the site asks for {} between requests", format_duration(it)));
        let signal = |it: &Signal| {
            let effect = if it.reserves.is_empty() {
                String::new()
            } else {
                format!(", which reserves {}", it.reserves)
            };
            format!("{}: {}{effect}", it.whereabouts(), it.text)
        };
        let signals = self.signals.iter().map(signal);
        let notes = self.notes.iter().map(|note| format!("note: {note}"));
        let held = self.held.as_ref().map(|it| format!("it would not be sent now: {it}"));
        let mode =
            self.report_mode.then(|| "in report mode this is recorded, and not enforced".into());
        let unseen = self
            .page_not_seen
            .then(|| "its headers and meta tags were not seen, and may still reserve it".into());
        let lines = [rule, detail, flag, mode, held, delay, unseen]
            .into_iter()
            .flatten()
            .chain(signals)
            .chain(notes);
        lines.map(|line| printable(&line).into()).collect()
    }

    pub fn refused(url: String, refusal: Refusal) -> Self {
        Self { url, reason: Some(refusal.reason), detail: Some(refusal.cause), ..Self::default() }
    }

    /// A URL that starts with a host is taken for https.
    pub fn target(mut url: String) -> Result<(Target, String), Box<Self>> {
        let start = url.trim().split(['/', '?', '#']).next().unwrap_or_default();
        // A lone word, such as a column's heading, is no host.
        let is_host = start.contains(['.', ':']) && !start.ends_with(':') && !start.contains('@');
        if is_host && Host::with_port(start).is_ok() {
            url = format!("https://{}", url.trim());
        }
        match Target::parse(&url) {
            Ok(target) => Ok((target, url)),
            Err(fault) => {
                Err(Self::refused(url, Refusal::new(Reason::BadRequest, fault.to_string())).into())
            }
        }
    }

    fn citing(
        self,
        citation: Option<Citation>,
        group: Option<String>,
        delay: Option<Duration>,
    ) -> Self {
        let (rule, line) = citation.map(|it| (it.rule, it.line)).unzip();
        let line = line.filter(|&line| line > 0);
        Self { rule, line, group, delay: delay.map(|it| it.as_secs_f64()), ..self }
    }

    /// Judges by one file alone. The first of `names` is the agent, and the rest are its aliases.
    pub fn by_file(url: String, file: &RobotsTxt, names: &[&str], purposes: Purposes) -> Self {
        let agent = names.first().copied();
        let (target, url) = match Self::target(url) {
            Ok(parsed) => parsed,
            Err(refused) => return *refused,
        };
        static KNOWN: LazyLock<config::Signals> = LazyLock::new(Default::default);
        let path = target.path_and_query().as_str();
        let judgement = file.judge_with_aliases(agent, names, path);
        let signals = in_robots_txt(file, agent, path, &KNOWN);
        let (reason, citation) = match Signal::first_against(&signals, purposes) {
            _ if !judgement.allowed() => (Some(Reason::RobotsDisallow), judgement.citation()),
            Some(signal) => (Some(Reason::UsageReserved), Some(signal.citation())),
            None => (None, judgement.citation()),
        };
        let mut checked =
            Self { url, allowed: reason.is_none(), reason, signals, ..Self::default() };
        checked.page_not_seen = checked.allowed && !purposes.is_empty();
        checked.sitemaps = file.sitemaps().collect();
        checked.agent = agent.map(Into::into);
        checked.citing(citation, judgement.group(), judgement.crawl_delay().delay)
    }

    /// `is_new` says whether the notes on the file with that SHA-256 are still wanted.
    pub fn by_verdict(
        url: String,
        verdict: Verdict,
        agent: Option<&str>,
        is_new: impl Fn(&str) -> bool,
    ) -> Self {
        let mut checked = match verdict.objection {
            Some(it) if matches!(it.reason, Reason::RobotsDisallow | Reason::UsageReserved) => {
                Self { detail: None, ..Self::refused(url, it) }
            }
            Some(objection) => Self::refused(url, objection),
            None => Self { url, allowed: true, detail: verdict.permitted_by, ..Self::default() },
        };
        if let Some(copy) = &verdict.copy {
            checked.sitemaps = copy.file.sitemaps().collect();
            checked.notes =
                if is_new(&copy.answer.sha256) { copy.file.notes() } else { Vec::new() };
            checked.notes.extend(copy.stale_note());
            if !copy.has_file() {
                let status = copy.answer.status_in_words();
                let detail = format!("robots.txt answered {status}, so there are no rules");
                checked.detail.get_or_insert(detail);
            }
        }
        checked.signals = verdict.signals;
        checked.agent = agent.map(Into::into);
        checked.citing(verdict.citation, verdict.group, verdict.site_delay)
    }
}
