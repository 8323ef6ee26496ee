//! Site policy, robots.txt, then usage signals: whether a request may be sent, and at what pace.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;

use super::{CachedRobots, Caller, Lookup, PolicyRequest, explain};
use crate::config::{Mode, Permission};
use crate::http::refusal::Refusal;
use crate::pacing::{Clock, Pace};
use crate::robots::Citation;
use crate::signals::{Signal, in_robots_txt};
use crate::target::{Spelling, Target};

/// Something that the operator wrote into the settings, and that this request relied on.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Exception {
    Permission,
    PassThrough,
    Burst,
    LastCopy,
}

impl Exception {
    pub fn name(self) -> &'static str {
        ["permission", "pass_through", "burst", "last_copy"][self as usize]
    }
}

#[derive(Default)]
pub struct Verdict {
    /// What policy holds against the request. Report mode sends it all the same.
    pub objection: Option<Refusal>,
    pub copy: Option<Arc<CachedRobots>>,
    pub citation: Option<Citation>,
    pub group: Option<String>,
    /// What the site asks for, whatever the operator adds to it.
    pub site_delay: Option<Duration>,
    /// `None` if it needs no slot at its site: the host is passed through, or it is the gate's fetch of robots.txt.
    pub pace: Option<Pace>,
    /// The clock and the gap that it keeps at its domain, if any.
    pub domain_gap: Option<(Clock, Duration)>,
    pub exceptions: Vec<Exception>,
    pub signals: Vec<Signal>,
    /// Who agreed to the permission that was used, and why.
    pub permitted_by: Option<String>,
}

impl Verdict {
    /// Notes signals, and objects to the first that stands against the caller's purposes.
    pub fn apply_signals(&mut self, signals: Vec<Signal>, caller: &Caller, target: &Target) {
        if self.objection.is_none()
            && let Some(signal) = Signal::first_against(&signals, caller.purposes)
        {
            self.objection = Some(explain::reserved(target, signal, caller.purposes));
            self.citation = Some(signal.citation());
        }
        self.signals.extend(signals);
    }

    /// Turns the objection into a refusal. In report mode it stays, to be recorded.
    pub fn enforce(&mut self, mode: Mode) -> Result<(), Refusal> {
        if mode == Mode::Enforce { self.objection.take().map_or(Ok(()), Err) } else { Ok(()) }
    }
}

impl PolicyRequest<'_> {
    /// `robots_txt` is what is known of the origin's file. With `None`, the settings alone decide.
    pub fn judge(&self, robots_txt: Option<Lookup>, now: Timestamp) -> Verdict {
        let mut verdict = Verdict::default();
        if self.passes_through() {
            verdict.exceptions.push(Exception::PassThrough);
            return verdict;
        }
        verdict.objection = self.site_objection();
        verdict.domain_gap = self.domain_gap(None);
        match robots_txt {
            None => verdict.pace = Some(self.pace(None, None, now)),
            Some(Lookup::Copy(copy)) => self.apply_rules(&mut verdict, copy, now),
            Some(Lookup::LastCopy(copy)) => {
                verdict.exceptions.push(Exception::LastCopy);
                self.apply_rules(&mut verdict, copy, now);
            }
            Some(Lookup::Unreachable { cause, retry_in, expired }) => {
                let file = Target::robots_txt(self.target.origin.clone());
                let unreachable = || explain::unreachable(&file, &cause, retry_in);
                verdict.objection.get_or_insert_with(unreachable);
                // Report mode goes on, at the pace that the site last asked for.
                let agent = self.caller.agent.as_deref();
                let asked = expired.as_ref().map(|it| it.file.judge(agent, "/").crawl_delay());
                verdict.pace = Some(self.pace(asked, None, now));
            }
        }
        verdict
    }

    fn apply_rules(&self, verdict: &mut Verdict, copy: Arc<CachedRobots>, now: Timestamp) {
        let (caller, path) = (self.caller, self.target.path_and_query().as_str());
        let agent = caller.agent.as_deref();
        let judgement = copy.file.judge_with_aliases(agent, &caller.aliases, path);
        verdict.citation = judgement.citation();
        verdict.group = judgement.group();
        verdict.site_delay = judgement.crawl_delay().delay;

        let permission = self.permission(now);
        match permission {
            Some(permission) if !judgement.allowed() || permission.delay.is_some() => {
                verdict.exceptions.push(Exception::Permission);
                verdict.permitted_by =
                    Some(format!("permitted by {}: {}", permission.by, permission.reason));
            }
            None if !judgement.allowed() && verdict.objection.is_none() => {
                verdict.objection =
                    Some(explain::disallowed(self.target, caller, &copy, verdict, now));
            }
            _ => {}
        }
        verdict.pace = Some(self.pace(Some(judgement.crawl_delay()), permission, now));
        if permission.is_some() {
            verdict.domain_gap = self.domain_gap(permission);
        }
        let signals = in_robots_txt(&copy.file, agent, path, &caller.policy.settings.signals);
        verdict.apply_signals(signals, caller, self.target);
        verdict.copy = Some(copy);
    }

    /// The site's permission, if it covers this path. One for a twin does not.
    fn permission(&self, now: Timestamp) -> Option<&Permission> {
        let permission = self.site?.permission_at(now)?;
        let written =
            self.caller.policy.settings.site_as_written(self.target.origin.host().as_str())?;
        if !std::ptr::eq(written, self.site?) {
            return None;
        }
        let path = Spelling::of(self.target.path_and_query().as_str().as_bytes());
        // Some servers would read `/feed/..%2Fadmin` as a path outside the permission.
        let may_climb = path.exact().windows(3).any(|it| matches!(it, b"..%" | b"..;"));
        let is_covered = permission.paths.iter().any(|pattern| pattern.1.matches(&path));
        (is_covered && !may_climb).then_some(permission)
    }
}
