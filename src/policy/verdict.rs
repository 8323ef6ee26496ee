//! Site policy, robots.txt, then usage signals: whether a request may be sent, and at what pace.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;

use super::{Caller, explain};
use crate::cache::{CacheScope, Replay, SessionOwner};
use crate::config::{Mode, Permission, Purpose, Site};
use crate::http::refusal::Refusal;
use crate::pacing::{Clock, Pace, Quota};
use crate::robots::{Asker, CachedRobots, Citation, CrawlDelay, Lookup, Requester};
use crate::signals::{Signal, in_robots_txt};
use crate::target::{Spelling, Target};
use crate::upstream::{Pool, Route, UpstreamError};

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
    /// `None` for a host that is passed through.
    pub pace: Option<Pace>,
    pub exceptions: Vec<Exception>,
    pub signals: Vec<Signal>,
    /// Who agreed to the permission that was used, and why.
    pub permitted_by: Option<String>,
}

/// One request's circumstances.
pub struct PolicyRequest<'a> {
    pub caller: &'a Caller,
    pub target: &'a Target,
    pub site: Option<&'a Site>,
    pub route: Route,
    pub(super) pool: &'a Arc<Pool>,
}

impl<'a> PolicyRequest<'a> {
    pub fn new(caller: &'a Caller, target: &'a Target, pool: &'a Arc<Pool>, http2: bool) -> Self {
        let policy = &caller.policy;
        let site = policy.settings.site(target.origin.host().as_str());
        let sites_own = site.and_then(|site| policy.network.proxies(site.upstream.as_ref()?));
        let proxies = sites_own.or(caller.proxies(target.origin.scheme())).cloned();
        let route = Route {
            network: policy.network.clone(),
            proxies,
            allow_private: caller.allow_private,
            http2,
        };
        Self { caller, target, site, route, pool }
    }

    pub fn passes_through(&self) -> bool {
        self.site.is_some_and(|site| site.pass_through)
    }

    /// `None` where the cache has no part.
    pub fn viewer(&self, holder: impl FnOnce() -> SessionOwner) -> Option<CacheScope<'_>> {
        let (Caller { digest, min_ttl, .. }, cache) =
            (self.caller, &self.caller.policy.settings.cache);
        let viewer = CacheScope {
            identity: *digest,
            route: &self.route,
            replay: min_ttl
                .map(|min_ttl| Replay::new(min_ttl, &self.caller.crawler, self.target, holder())),
            ignored_headers: &cache.ignore_headers,
            heuristic_freshness: cache.heuristic,
            reads_pages: !self.caller.purposes.is_empty(),
        };
        (cache.enabled && !self.passes_through()).then_some(viewer)
    }

    pub fn pace_key(&self) -> &'a str {
        self.site.and_then(Site::shared_key).unwrap_or(self.target.origin.host().as_str())
    }

    /// Waits up to `hold` for a file that is unreachable, and up to `patience` for a slot to fetch
    /// one in. An `Err` stands in report mode too.
    pub async fn judge(&self, hold: Duration, patience: Duration) -> Result<Verdict, Refusal> {
        let hold = if self.caller.mode == Mode::Enforce { hold } else { Duration::ZERO };
        let mut verdict = self.judge_rules(hold).await?;
        if self.caller.purposes.has(Purpose::Tdm)
            && verdict.copy.is_some()
            && verdict.objection.is_none()
        {
            Box::pin(self.apply_tdm_rep(&mut verdict, hold, patience)).await?;
        }
        Ok(verdict)
    }

    /// All but tdmrep.json.
    pub(super) async fn judge_rules(&self, hold: Duration) -> Result<Verdict, Refusal> {
        let mut verdict = Verdict::default();
        if self.passes_through() {
            verdict.exceptions.push(Exception::PassThrough);
            return Ok(verdict);
        }
        let is_enforced = self.caller.mode == Mode::Enforce;
        verdict.objection = self.site_objection();
        if verdict.objection.is_some() && is_enforced {
            return Ok(verdict);
        }

        let (settings, now) = (&self.caller.policy.settings, Timestamp::now());
        match self.robots_txt(hold, now).await? {
            Lookup::Copy(copy) => verdict.copy = Some(copy),
            Lookup::Paused(left) => return Err(explain::paused(self.target, left)),
            Lookup::Unreachable { expired: Some(copy), .. } if settings.robots.uses_last_copy() => {
                verdict.exceptions.push(Exception::LastCopy);
                verdict.copy = Some(copy);
            }
            Lookup::Unreachable { cause, retry_in, expired } => {
                verdict.objection.get_or_insert_with(|| {
                    explain::unreachable(
                        &Target::robots_txt(self.target.origin.clone()),
                        &cause,
                        retry_in,
                    )
                });
                // Report mode goes on, at the pace that the site last asked for.
                let judgement =
                    expired.as_ref().map(|it| it.file.judge(self.caller.agent.as_deref(), "/"));
                verdict.pace = Some(self.pace(judgement.map(|it| it.crawl_delay()), None, now));
            }
        }
        if verdict
            .copy
            .as_ref()
            .is_some_and(|copy| copy.file.is_slow_for(self.target.path_and_query().as_str()))
        {
            return Ok(Box::pin(self.apply_rules_aside(verdict, now)).await);
        }
        self.apply_rules(&mut verdict, now);
        Ok(verdict)
    }

    async fn apply_rules_aside(&self, mut verdict: Verdict, now: Timestamp) -> Verdict {
        static ONE_AT_A_TIME: tokio::sync::Semaphore = tokio::sync::Semaphore::const_new(1);
        let (caller, target, pool) = (self.caller.clone(), self.target.clone(), self.pool.clone());
        let permit = ONE_AT_A_TIME.acquire().await;
        let judged = tokio::task::spawn_blocking(move || {
            PolicyRequest::new(&caller, &target, &pool, false).apply_rules(&mut verdict, now);
            drop(permit);
            verdict
        });
        judged.await.expect("judging does not panic")
    }

    pub fn site_objection(&self) -> Option<Refusal> {
        let host = self.target.origin.host();
        if let Some(why) = self.site.and_then(|site| site.deny.as_ref()) {
            return Some(explain::site_denied(host, why));
        }
        let is_unreviewed = self.caller.policy.settings.require_review
            && !self.caller.is_reviewing
            && self.site.is_none_or(|it| it.review.is_none());
        is_unreviewed.then(|| explain::unreviewed(host))
    }

    /// The origin's robots.txt, unless the address guard refuses the origin.
    pub async fn robots_txt(&self, hold: Duration, now: Timestamp) -> Result<Lookup, Refusal> {
        let (policy, origin) = (&self.caller.policy, &self.target.origin);
        let ttl = policy.settings.robots.ttl.0;
        let lookup = match policy.robots.fresh(origin, self.requester(), ttl, now) {
            Some(copy) => Lookup::Copy(copy),
            None => Box::pin(policy.robots.obtain(origin, self.asker(), hold)).await,
        };
        let guarded: Option<UpstreamError> = match &lookup {
            Lookup::Unreachable { cause, .. } => Some(cause.failure.clone()),
            // The copy may have been fetched for a caller that is allowed further.
            Lookup::Copy(copy)
                if copy.answer.address.is_none_or(|address| self.route.may_reach(address)) =>
            {
                None
            }
            _ => Box::pin(self.route.vet(origin)).await.err(),
        };
        guarded.filter(UpstreamError::is_guard).map_or(Ok(lookup), |failure| Err(failure.into()))
    }

    pub(super) fn requester(&self) -> Requester<'a> {
        Requester { agent: self.caller.agent.as_deref(), exit: self.route.exit() }
    }

    pub(super) fn asker(&self) -> Asker {
        let policy = &self.caller.policy;
        Asker {
            agent: self.caller.agent.clone(),
            user_agent: self.caller.user_agent.clone(),
            route: self.route.clone(),
            pool: self.pool.clone(),
            settings: policy.settings.clone(),
            paced: None,
            pacer: policy.pacer.clone(),
        }
    }

    fn apply_rules(&self, verdict: &mut Verdict, now: Timestamp) {
        let Some(copy) = &verdict.copy else { return };
        let path = self.target.path_and_query().as_str();
        let judgement =
            copy.file.judge_with_aliases(self.caller.agent.as_deref(), &self.caller.aliases, path);
        (verdict.citation, verdict.group) = (judgement.citation(), judgement.group());
        verdict.site_delay = judgement.crawl_delay().delay;

        let permission = self.site.and_then(|site| site.permission_at(now)).filter(|permission| {
            let path = Spelling::of(path.as_bytes());
            // Some servers would read `/feed/..%2Fadmin` as a path outside the permission.
            let may_climb = path.exact().windows(3).any(|it| matches!(it, b"..%" | b"..;"));
            !may_climb && permission.paths.iter().any(|pattern| pattern.1.matches(&path))
        });
        match permission {
            Some(permission) if !judgement.allowed() || permission.delay.is_some() => {
                verdict.exceptions.push(Exception::Permission);
                verdict.permitted_by =
                    Some(format!("permitted by {}: {}", permission.by, permission.reason));
            }
            None if !judgement.allowed() && verdict.objection.is_none() => {
                verdict.objection =
                    Some(explain::disallowed(self.target, self.caller, copy, verdict, now));
            }
            _ => {}
        }
        verdict.pace = Some(self.pace(Some(judgement.crawl_delay()), permission, now));
        let signals = in_robots_txt(
            &copy.file,
            self.caller.agent.as_deref(),
            path,
            &self.caller.policy.settings.signals,
        );
        verdict.apply_signals(signals, self.caller, self.target);
    }

    fn pace(
        &self,
        asked: Option<CrawlDelay>,
        permission: Option<&Permission>,
        now: Timestamp,
    ) -> Pace {
        let pacing = &self.caller.policy.settings.pacing;
        let operators = self.site.and_then(|site| site.delay).unwrap_or(pacing.default_delay).0;
        let mut pace = Pace::new(
            self.site.and_then(|site| site.max_in_flight).unwrap_or(pacing.max_in_flight).get(),
        );
        // Permitted requests have a clock of their own, so that neither kind holds the other up.
        if let Some(permitted) = self.site.and_then(|site| site.permission_at(now)?.delay) {
            pace = pace.with(
                Clock::MIXED,
                permitted.0.min(operators.max(asked.and_then(|it| it.delay).unwrap_or_default())),
            );
            if permission.is_some() {
                return pace.with(Clock::PERMISSION, permitted.0);
            }
        }
        pace = pace.with(Clock::OPERATOR, operators);
        // A group with no delay is stamped all the same, in case the host adds one. Not so where
        // the clock is another host's too, whose delay would then hold this one up.
        match asked.unwrap_or(CrawlDelay { delay: None, owner: b"*" }) {
            CrawlDelay { delay: None, .. } if self.site.is_some_and(|site| site.shared_pace) => {
                pace
            }
            CrawlDelay { delay, owner } => {
                pace.with(Clock::group(owner), delay.unwrap_or_default())
            }
        }
    }

    /// The site's daily limit if it has one, or a refusal while its hours, that limit or a cluster
    /// that is away rule out sending.
    pub fn quota(&self) -> Result<Option<Quota>, Refusal> {
        if let Some(cause) = self.caller.policy.pacer.cut_off().filter(|_| !self.passes_through()) {
            return Err(explain::cut_off(cause));
        }
        let Some(site) =
            self.site.filter(|site| site.hours.is_some() || site.daily_limit.is_some())
        else {
            return Ok(None);
        };
        let (host, now) = (self.target.origin.host(), Timestamp::now());
        let opening = |from| site.hours.as_ref().and_then(|hours| hours.closed_until(from));
        let until = |at: Timestamp| now.duration_until(at).unsigned_abs();
        let quota = site
            .daily_limit
            .map(|limit| Quota { limit: limit.get(), day_ends: site.end_of_day(now) });
        if let Some(quota) =
            quota.filter(|&quota| self.caller.policy.pacer.is_used_up(self.pace_key(), quota, now))
        {
            return Err(explain::daily_limit(
                host,
                quota.limit,
                until(opening(quota.day_ends).unwrap_or(quota.day_ends)),
            ));
        }
        match (&site.hours, opening(now)) {
            (Some(hours), Some(opens)) => Err(explain::outside_hours(host, hours, until(opens))),
            _ => Ok(quota),
        }
    }
}
