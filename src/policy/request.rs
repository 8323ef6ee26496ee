//! One request as policy sees it: who asks for what, and by which route it would leave.

use super::{Caller, explain};
use crate::cache::{CacheScope, Replay, SessionOwner};
use crate::config::{Mode, Site};
use crate::http::refusal::Refusal;
use crate::target::Target;
use crate::upstream::Route;

pub struct PolicyRequest<'a> {
    pub caller: &'a Caller,
    pub target: &'a Target,
    pub site: Option<&'a Site>,
    pub route: Route,
}

impl<'a> PolicyRequest<'a> {
    pub fn new(caller: &'a Caller, target: &'a Target, http2: bool) -> Self {
        let policy = &caller.policy;
        let site = policy.settings.site(target.origin.host().as_str());
        let site_proxies = site.and_then(|site| policy.network.proxies(site.upstream.as_ref()?));
        let proxies = caller
            .client_proxy
            .as_ref()
            .or(site_proxies)
            .or(caller.proxies(target.origin.scheme()));
        let route = Route {
            network: policy.network.clone(),
            proxies: proxies.map(|it| it.for_session(caller.session.as_deref(), &caller.crawler)),
            allow_private: caller.allow_private,
            http2: http2 && policy.network.may_use_http2(&target.origin),
        };
        Self { caller, target, site, route }
    }

    /// A run cannot pass through a host that the settings deny, and nobody one that is denied or out of scope.
    pub fn passes_through(&self) -> bool {
        let host = self.target.origin.host().as_str();
        let is_named = self.site.is_some_and(|site| site.pass_through)
            || self.caller.pass_through.iter().any(|it| it.matches(host))
                && self.site.is_none_or(|site| site.deny.is_none());
        is_named && self.is_in_scope() && self.check_denial().is_ok()
    }

    pub fn pace_key(&self) -> &'a str {
        self.caller.policy.settings.pace_key(self.target.origin.host().as_str())
    }

    /// `crawlgate deny`, which holds in every mode.
    pub fn check_denial(&self) -> Result<(), Refusal> {
        Ok(self.route.network.denials.check(self.target.origin.host())?)
    }

    fn is_in_scope(&self) -> bool {
        self.caller.entry().is_none_or(|it| it.may_fetch(self.target.origin.host().as_str()))
    }

    /// What the team's settings hold against the host.
    pub fn site_objection(&self) -> Option<Refusal> {
        let host = self.target.origin.host();
        if let Some(why) = self.site.and_then(|site| site.deny.as_ref()) {
            return Some(explain::site_denied(host, why));
        }
        if !self.is_in_scope() {
            return Some(explain::out_of_scope(host, &self.caller.crawler));
        }
        let is_unreviewed = self.caller.policy.settings.require_review
            && !self.caller.is_reviewing
            && !self.passes_through()
            && self.site.is_none_or(|it| it.review.is_none());
        is_unreviewed.then(|| explain::unreviewed(host))
    }

    /// False if the settings alone decide, so that the site need not be asked.
    pub fn needs_robots_txt(&self) -> bool {
        !self.passes_through()
            && (self.caller.mode == Mode::Report || self.site_objection().is_none())
    }

    /// `None` if the request does not use the cache.
    pub fn cache_scope(&self, owner: impl FnOnce() -> SessionOwner) -> Option<CacheScope<'_>> {
        let caller = self.caller;
        let cache = &caller.policy.settings.cache;
        if !cache.enabled || self.passes_through() || caller.is_gate {
            return None;
        }
        let replay = |ttl| Replay::new(ttl, &caller.crawler, self.target, owner());
        Some(CacheScope {
            identity: caller.cache_digest,
            route: &self.route,
            replay: caller.min_ttl.map(replay),
            is_private: caller.has_private_cache,
            ignored_headers: &cache.ignore_headers,
            heuristic_freshness: cache.heuristic,
            reads_pages: !caller.purposes.is_empty(),
        })
    }
}
