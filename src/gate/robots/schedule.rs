//! When one origin's robots.txt is used, fetched and retried. Pure.

use std::sync::Arc;
use std::time::{Duration, Instant};

use jiff::Timestamp;

use crate::policy::{CachedRobots, Freshness, PolicyRequest, Unreachable};
use crate::upstream::RouteKey;
use crate::util::text::format_duration;

const MAX_RETRY_INTERVAL: Duration = Duration::from_mins(5);
/// Even a request that would not be held waits this long for a retry that is under way.
const MIN_WAIT_FOR_RETRY: Duration = Duration::from_secs(1);
/// How many agents' own 401 or 403 are remembered for one origin.
const MAX_REFUSED_AGENTS: usize = 64;

#[derive(Default)]
pub struct Schedule {
    copy: Option<Arc<CachedRobots>>,
    /// Sites refuse by User-Agent, so each of these counts for one agent alone.
    refusals: Vec<Arc<CachedRobots>>,
    /// By route, so that one crawler's dead upstream does not shut the site for the others.
    outages: Vec<(RouteKey, Outage)>,
    pub is_fetching: bool,
}

#[derive(Clone)]
pub struct Outage {
    pub cause: Arc<Unreachable>,
    pub retry_at: Instant,
    interval: Duration,
}

impl Outage {
    /// When a request that first met it at `since` should look again. `None` if it should give up.
    pub fn wait_until(
        &self,
        since: Instant,
        hold: Duration,
        is_fetching: bool,
        now: Instant,
    ) -> Option<Instant> {
        let hold = if self.cause.may_pass() { hold } else { Duration::ZERO };
        let gives_up = since + if is_fetching { hold.max(MIN_WAIT_FOR_RETRY) } else { hold };
        (now < gives_up).then(|| if is_fetching { gives_up } else { gives_up.min(self.retry_at) })
    }
}

/// Whom a 401, 402 or 403 counts for. Sites refuse by User-Agent and by address, and an upstream
/// proxy may refuse in a site's place.
#[derive(Clone, Copy)]
pub struct Requester<'a> {
    pub agent: Option<&'a str>,
    /// The digest of the upstream pool, or zero.
    pub exit: u64,
}

impl<'a> Requester<'a> {
    pub fn of(request: &PolicyRequest<'a>) -> Self {
        Self { agent: request.caller.agent.as_deref(), exit: request.route.exit() }
    }

    /// As in `StoredCopy::only_for`.
    pub(super) fn key(self) -> String {
        let agent = self.agent.unwrap_or("*").to_ascii_lowercase();
        if self.exit == 0 { agent } else { format!("{agent}@{:x}", self.exit) }
    }
}

impl Schedule {
    /// The best copy for a requester, expired or not. Rules that anyone was given beat a refusal.
    pub fn copy_for(
        &self,
        requester: Requester,
        ttl: Duration,
        now: Timestamp,
    ) -> Option<(&Arc<CachedRobots>, Freshness)> {
        let is_own = |it: &&Arc<CachedRobots>| {
            let shared = self.copy.as_ref();
            let is_outdated =
                shared.is_some_and(|shared| shared.last_served() > it.answer.fetched_at);
            !is_outdated && it.answer.only_for == Some(requester.key())
        };
        let rated = |copy| (copy, CachedRobots::freshness(Arc::as_ref(copy), ttl, now));
        let shared = self.copy.as_ref().map(rated);
        let own = self.refusals.iter().find(is_own).map(rated);
        match (shared, own) {
            (Some((_, Freshness::Expired)) | None, Some(own)) if own.1 != Freshness::Expired => {
                Some(own)
            }
            // The refresh was refused, so there is none to try again until this copy expires.
            (Some((copy, Freshness::Expiring)), Some((_, Freshness::Fresh))) => {
                Some((copy, Freshness::Fresh))
            }
            (shared, own) => shared.or(own),
        }
    }

    /// The newest answer that counts for a requester, even if older rules stay in force in its place.
    pub fn latest_for(&self, requester: Requester) -> Option<&Arc<CachedRobots>> {
        let own = self.refusals.iter().filter(|it| it.answer.only_for == Some(requester.key()));
        own.chain(&self.copy).max_by_key(|it| it.answer.fetched_at)
    }

    /// The last failure on a route, unless it is too old to say anything.
    pub fn outage(&self, route: RouteKey, now: Instant) -> Option<&Outage> {
        let outage = self.outages.iter().find(|(key, _)| *key == route).map(|(_, outage)| outage);
        outage.filter(|outage| now < outage.retry_at + MAX_RETRY_INTERVAL)
    }

    pub fn may_fetch(&self, route: RouteKey, now: Instant) -> bool {
        !self.is_fetching && self.outage(route, now).is_none_or(|outage| outage.retry_at <= now)
    }

    pub fn succeed(&mut self, copy: Arc<CachedRobots>) {
        self.outages.clear();
        if copy.answer.only_for.is_none() {
            self.copy = Some(copy);
            return;
        }
        self.refusals.retain(|old| old.answer.only_for != copy.answer.only_for);
        self.refusals.truncate(MAX_REFUSED_AGENTS - 1);
        self.refusals.insert(0, copy);
    }

    /// `retry` is the interval before the first retry. It doubles with each failure.
    pub fn fail(&mut self, route: RouteKey, cause: Unreachable, retry: Duration, now: Instant) {
        let doubled =
            self.outage(route, now).map(|outage| (outage.interval * 2).min(MAX_RETRY_INTERVAL));
        let interval = doubled.unwrap_or_default().max(retry);
        let retry_at = now + interval.max(cause.retry_after.unwrap_or_default());
        self.outages
            .retain(|(key, outage)| *key != route && now < outage.retry_at + MAX_RETRY_INTERVAL);
        self.outages.push((route, Outage { cause: Arc::new(cause), retry_at, interval }));
    }

    pub fn is_failing(&self) -> bool {
        !self.outages.is_empty()
    }

    /// One word for its state, and a few on why.
    pub fn describe(&self, ttl: Duration, now: Timestamp) -> (&'static str, String) {
        match (self.outages.last(), self.copy.as_ref().or(self.refusals.first())) {
            (Some((_, outage)), copy)
                if copy.is_none_or(|it| it.freshness(ttl, now) == Freshness::Expired) =>
            {
                ("unreachable", outage.cause.failure.to_string())
            }
            (_, Some(copy)) => {
                let state = match copy.freshness(ttl, now) {
                    Freshness::Expired => "expired",
                    _ if copy.has_file() => "rules",
                    _ => "none",
                };
                let age = Duration::from_secs(copy.age(now).unwrap_or_default().as_secs().max(1));
                let answered =
                    || format!("answered {}, {} ago", copy.answer.status, format_duration(age));
                (state, copy.stale_note().map_or_else(answered, |note| note.why))
            }
            (_, None) => ("pending", String::new()),
        }
    }

    pub fn weight(&self) -> usize {
        const PER_COPY: usize = 700;
        let copies = self.copy.iter().chain(&self.refusals);
        PER_COPY + copies.map(|copy| PER_COPY + copy.file.weight()).sum::<usize>()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::StoredCopy;
    use crate::upstream::{ErrorKind, UpstreamError};

    const DAY: Duration = Duration::from_hours(24);
    const ANYONE: Requester = Requester { agent: None, exit: 0 };

    fn copy(status: u16, only_for: Option<&str>) -> Arc<CachedRobots> {
        Arc::new(CachedRobots::new(StoredCopy {
            status,
            only_for: only_for.map(Into::into),
            ..StoredCopy::default()
        }))
    }

    #[test]
    fn a_copy_is_refreshed_shortly_before_its_day_ends() {
        let mut schedule = Schedule::default();
        schedule.succeed(copy(200, None));
        let at = |minutes: i64| {
            schedule.copy_for(ANYONE, DAY, Timestamp::from_second(minutes * 60).unwrap()).unwrap().1
        };
        assert_eq!(
            [at(0), at(1434), at(1436)],
            [Freshness::Fresh, Freshness::Fresh, Freshness::Expiring]
        );
        assert_eq!([at(1440), at(-1)], [Freshness::Expired, Freshness::Expired]);
    }

    #[test]
    fn a_403_counts_for_one_agent_and_yields_to_rules() {
        let mut schedule = Schedule::default();
        let status = |it: &Schedule, agent| {
            it.copy_for(Requester { agent, exit: 0 }, DAY, Timestamp::UNIX_EPOCH)
                .map(|it| it.0.answer.status)
        };
        schedule.succeed(copy(403, Some("blocked")));
        assert_eq!(
            [Some("Blocked"), Some("other"), None].map(|it| status(&schedule, it)),
            [Some(403), None, None]
        );
        schedule.succeed(copy(200, None));
        assert_eq!(status(&schedule, Some("Blocked")), Some(200));
    }

    #[test]
    fn an_earlier_403_does_not_lift_rules_that_have_expired() {
        let (mut schedule, at) = (Schedule::default(), |it| Timestamp::from_second(it).unwrap());
        schedule.succeed(copy(403, Some("*")));
        let max_age = Some(Duration::from_mins(5));
        let rules = StoredCopy { status: 200, fetched_at: at(1), max_age, ..StoredCopy::default() };
        schedule.succeed(CachedRobots::new(rules).into());
        let (copy, freshness) = schedule.copy_for(ANYONE, DAY, at(600)).unwrap();
        assert_eq!((copy.answer.status, freshness), (200, Freshness::Expired));
    }

    #[test]
    fn retries_double_to_five_minutes_and_respect_retry_after() {
        let (mut schedule, mut now, route) =
            (Schedule::default(), Instant::now(), RouteKey::default());
        let mut fail = |retry_after| {
            let cause =
                Unreachable { retry_after, ..UpstreamError::new(ErrorKind::Other, "down").into() };
            schedule.fail(route, cause, Duration::from_secs(1), now);
            let wait = schedule.outage(route, now).unwrap().retry_at - now;
            assert!(
                !schedule.may_fetch(route, now + wait / 2) && schedule.may_fetch(route, now + wait)
            );
            now += wait;
            wait.as_secs()
        };
        assert_eq!([None; 11].map(&mut fail), [1, 2, 4, 8, 16, 32, 64, 128, 256, 300, 300]);
        assert_eq!(fail(Some(Duration::from_secs(900))), 900);
    }
}
