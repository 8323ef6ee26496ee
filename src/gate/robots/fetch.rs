//! Fetches a site's file through any redirects.
//!
//! A host's own /robots.txt needs a slot only at its domain. Every other hop is paced, and is judged by the
//! rules of its origin unless it is itself a robots.txt.

use std::collections::HashSet;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use hyper::StatusCode;
use hyper::header::{self, HeaderValue};
use jiff::Timestamp;

use super::answer::Answer;
use super::cookies::Cookies;
use super::own_request::{Hop, is_named_robots_txt};
use super::{Document, FetchContext};
use crate::gate::send::SendError;
use crate::http::refusal::{Reason, Refusal};
use crate::pacing::now;
use crate::policy::{
    CachedRobots, Freshness, Lookup, PolicyRequest, Unreachable, explain, lifetime,
};
use crate::store::StoredCopy;
use crate::target::{Origin, Target, site_name};
use crate::tls::sha256_hex;

const MAX_REDIRECTS: usize = 10;
/// How many origins' fetches may each be waiting for the next one's rules.
const MAX_DEPTH: usize = 4;

struct Chain<'a> {
    document: Document,
    origin: &'a Origin,
    context: &'a Arc<FetchContext>,
    known: Option<&'a CachedRobots>,
    /// `robots.timeout` counts from here. It moves on by the time that a domain's pace takes.
    began: Instant,
    target: Target,
    redirects: usize,
    cookies: Cookies,
    /// The origin's address, from the first hop.
    address: Option<IpAddr>,
}

pub async fn fetch(
    document: Document,
    origin: &Origin,
    context: &Arc<FetchContext>,
    known: Option<&CachedRobots>,
) -> Result<StoredCopy, Unreachable> {
    let mut chain = Chain {
        document,
        origin,
        context,
        known,
        began: now(),
        target: document.at(origin),
        redirects: 0,
        cookies: Cookies::default(),
        address: None,
    };
    let copy = chain.follow().await?;
    let sha256 = sha256_hex(&copy.body);
    Ok(StoredCopy { fetched_at: Timestamp::now(), sha256, address: chain.address, ..copy })
}

impl<'a> Chain<'a> {
    async fn follow(&mut self) -> Result<StoredCopy, Unreachable> {
        // A chain that cannot go on counts as a missing file.
        let mut copy =
            StoredCopy { status: StatusCode::NOT_FOUND.as_u16(), ..StoredCopy::default() };
        let mut seen = HashSet::new();
        while self.redirects <= MAX_REDIRECTS {
            let is_new = seen.insert((self.target.to_string(), self.cookies.header(&self.target)));
            if !is_new {
                break;
            }
            if self.needs_slot() {
                self.began += self.context.backlog_at_domain(&self.target);
            }
            if let Some(shared) = self.learn_rules().await? {
                return Ok(shared);
            }
            let known = self.revalidatable();
            let answer = match self.get(known).await {
                Ok(answer) => answer,
                Err(SendError::Refused(it)) if it.reason == Reason::RobotsDisallow => {
                    return Ok(StoredCopy { forbidden_hop: self.final_url(), ..copy });
                }
                Err(error) if self.is_held_back(&error) => {
                    return Err(Unreachable { is_unsent: true, ..self.blocked_by(error.into()) });
                }
                Err(SendError::Upstream(error)) if !error.is_guard() || self.redirects == 0 => {
                    return Err(error.into());
                }
                Err(error) => return Err(self.blocked_by(error.into())),
            };
            copy = answer.to_copy(known, self.context.requester(), SystemTime::now())?;
            copy.final_url = self.final_url();
            if self.may_wait_long() {
                self.began = now();
            } else if !self.needs_slot() {
                self.began += answer.waited;
            }
            if self.redirects == 0 {
                self.address = answer.peer.address;
            }
            let Some(location) = answer.location() else { break };
            self.cookies.keep(&self.target, &answer.headers);
            self.target = self.target.join_header(location).map_err(|why| {
                Unreachable::because(format!("it redirects to a URL that cannot be used: {why}"))
            })?;
            self.redirects += 1;
        }
        Ok(copy)
    }

    /// Whether the gate itself kept the file's own host from answering. That is no outage of the site.
    fn is_held_back(&self, error: &SendError) -> bool {
        let is_denied = self.context.route.network.denials.check(self.origin.host()).is_err();
        let has_no_slot =
            matches!(error, SendError::Refused(it) if it.reason == Reason::WaitExceeded);
        is_denied || has_no_slot && !self.needs_slot()
    }

    fn final_url(&self) -> Option<String> {
        (self.redirects > 0).then(|| self.target.masked())
    }

    fn needs_slot(&self) -> bool {
        let is_own_robots_txt =
            self.target.is_robots_txt() && self.target.origin.host() == self.origin.host();
        !is_own_robots_txt || self.document != Document::RobotsTxt
    }

    /// Only a first fetch that needs another site's slot gives up soon. Any other hop keeps its place
    /// in the queue, or a site with a long delay could never have its own file refreshed.
    fn may_wait_long(&self) -> bool {
        let [site, own] =
            [&self.target.origin, self.origin].map(|it| site_name(it.host().as_str()));
        self.needs_slot()
            && (site == own || self.known.is_some() || self.document == Document::TdmRep)
    }

    /// The last third of `robots.timeout` is left for the answer.
    fn time_to_wait(&self) -> Duration {
        (self.began + self.context.settings().timeout.0 * 2 / 3).saturating_duration_since(now())
    }

    fn blocked_by(&self, refusal: Refusal) -> Unreachable {
        let redirect = self.final_url().map(|url| format!("it redirects to {url}, and "));
        let cause = Unreachable::because(redirect.unwrap_or_default() + &refusal.cause);
        Unreachable { retry_after: refusal.retry_after, ..cause }
    }

    /// Gets the rules of another origin that the chain has reached, so that the hop can be judged.
    /// If they are the very file that it leads to, this returns them, and the hop is not needed.
    async fn learn_rules(&self) -> Result<Option<StoredCopy>, Unreachable> {
        let context = self.context;
        let request = PolicyRequest::new(&context.caller, &self.target, context.route.http2);
        // In a ring of redirects, waiting for that origin's fetch would be waiting for this one.
        let is_ring = context.origins.contains(&self.target.origin);
        if is_ring || !self.needs_slot() || !request.needs_robots_txt() {
            return Ok(None);
        }
        if context.origins.len() > MAX_DEPTH {
            return Err(Unreachable::because(
                "its redirects lead through too many other sites".into(),
            ));
        }
        let may_share =
            self.document == Document::RobotsTxt && self.cookies.header(&self.target).is_none();
        let is_wanted = may_share && self.target.is_robots_txt();
        let inner = FetchContext::within(context, &request);
        let lookup =
            context.worker.look_up(&request, || inner, Duration::ZERO, self.time_to_wait());
        let refusal = match lookup.await {
            Ok(Lookup::Copy(copy)) if is_wanted || may_share && copy.came_from(&self.target) => {
                return Ok(self.adopt(&copy));
            }
            Ok(Lookup::Copy(_) | Lookup::LastCopy(_)) => return Ok(None),
            Ok(Lookup::Unreachable { cause, .. }) if is_wanted => {
                return Err(Unreachable::clone(&cause));
            }
            Ok(Lookup::Unreachable { cause, retry_in, .. }) => {
                explain::unreachable(&Document::RobotsTxt.at(&self.target.origin), &cause, retry_in)
            }
            Err(refusal) => refusal,
        };
        // Such a hop is not judged, so it can do without the rules.
        if is_named_robots_txt(&self.target) {
            return Ok(None);
        }
        Err(self.blocked_by(refusal))
    }

    /// Reuses another origin's copy until it expires. `None` after `resume`, which asks for a real fetch.
    fn adopt(&self, copy: &CachedRobots) -> Option<StoredCopy> {
        let (ttl, now) = (self.context.settings().ttl.0, Timestamp::now());
        let is_current =
            copy.freshness(ttl, now) == Freshness::Fresh && copy.answer.stale.is_none();
        (is_current && !self.known.is_some_and(CachedRobots::was_resumed)).then_some(StoredCopy {
            max_age: Some(lifetime(&copy.answer, ttl).checked_sub(copy.age(now)?)?),
            final_url: copy.answer.final_url.clone().or(self.final_url()),
            only_for: copy.answer.only_for.as_ref().map(|_| self.context.requester().key()),
            ..copy.answer.clone()
        })
    }

    /// The known copy, if it came from this URL and has a validator.
    fn revalidatable(&self) -> Option<&'a StoredCopy> {
        let known = &self.known?.answer;
        let has_validator = known.etag.is_some() || known.last_modified.is_some();
        (has_validator && known.final_url == self.final_url()).then_some(known)
    }

    async fn get(&self, known: Option<&StoredCopy>) -> Result<Answer, SendError> {
        let value = |text: &str| HeaderValue::from_str(text).ok();
        let headers = [
            (header::USER_AGENT, self.context.caller.user_agent.clone()),
            (header::ACCEPT, value("text/plain, */*")),
            (header::ACCEPT_ENCODING, value("gzip")),
            (header::COOKIE, self.cookies.header(&self.target)),
            (header::IF_NONE_MATCH, known.and_then(|it| value(it.etag.as_ref()?))),
            (header::IF_MODIFIED_SINCE, known.and_then(|it| value(it.last_modified.as_ref()?))),
        ];
        let deadline = Some(self.began + self.context.settings().timeout.0);
        let (max_wait, deadline) = match self.may_wait_long() {
            true => (Duration::MAX, None),
            false if self.needs_slot() => (self.time_to_wait(), deadline),
            false => (self.context.max_wait_at_domain(), deadline),
        };
        let headers =
            headers.into_iter().filter_map(|(name, value)| Some((name, value?))).collect();
        let needs_slot = self.needs_slot();
        let is_redirected = self.redirects > 0 || self.context.origins.len() > 1;
        self.context
            .get(Hop {
                target: &self.target,
                headers,
                needs_slot,
                is_redirected,
                max_wait,
                deadline,
            })
            .await
    }
}
