//! Each origin's robots.txt in memory, with one fetch for any number of waiters.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use futures_util::future::BoxFuture;
use jiff::Timestamp;
use moka::policy::EvictionPolicy;
use moka::sync::Cache;
use parking_lot::Mutex;
use serde::Serialize;
use tokio::sync::{Notify, OnceCell};
use tokio::time::{timeout, timeout_at};
use tracing::{Instrument, debug};

use super::fetch::fetch;
use super::replace::{in_place_of_file, kept};
use super::schedule::{Requester, Schedule};
use super::{Document, FetchContext};
use crate::fleet::{Claimed, Fleet};
use crate::http::refusal::Refusal;
use crate::policy::{
    CachedRobots, Freshness, Lookup, PolicyRequest, Unreachable, lifetime, refresh_after,
};
use crate::store::{Store, StoredCopy};
use crate::target::{Host, Origin};
use crate::util::text::printable;

/// A copy that is evicted comes back from the database, not from the site.
const MAX_BYTES_HELD: u64 = 256 << 20;
const TTL: Duration = Duration::from_hours(24);
/// How much longer than a fetch can take other gates wait for it.
const FLEET_GRACE: Duration = Duration::from_secs(1);

const OUTCOMES: [&str; 3] = ["rules", "none", "unreachable"];

pub struct RobotsCache {
    document: Document,
    fleet: Option<Arc<Fleet>>,
    entries: Cache<Origin, Arc<Entry>, foldhash::fast::RandomState>,
    store: Store,
    /// In the order of `OUTCOMES`.
    fetches: [AtomicU64; 3],
}

#[derive(Serialize)]
pub struct OriginState {
    pub origin: String,
    pub state: &'static str,
    pub detail: String,
}

#[derive(Default)]
struct Entry {
    schedule: Mutex<Schedule>,
    restored: OnceCell<()>,
    fetch_ended: Notify,
    /// Set by `resume`, so that a fetch which was under way does not put the entry back.
    is_expired: AtomicBool,
}

impl Entry {
    fn copy_for(&self, request: &PolicyRequest) -> Option<(Arc<CachedRobots>, Freshness)> {
        let ttl = request.caller.policy.settings.robots.ttl.0;
        let schedule = self.schedule.lock();
        let (copy, freshness) = schedule.copy_for(Requester::of(request), ttl, Timestamp::now())?;
        Some((copy.clone(), freshness))
    }
}

impl RobotsCache {
    pub fn new(document: Document, store: Store, fleet: Option<Arc<Fleet>>) -> Self {
        let entries = Cache::builder()
            .max_capacity(MAX_BYTES_HELD)
            .weigher(|_, entry: &Arc<Entry>| entry.schedule.lock().weight() as u32)
            .time_to_live(TTL)
            // The default policy would turn newcomers away when full.
            .eviction_policy(EvictionPolicy::lru())
            .build_with_hasher(Default::default());
        Self { document, fleet, entries, store, fetches: Default::default() }
    }

    /// The copy, if it needs no refresh. Otherwise, call `obtain`.
    pub fn fresh(&self, request: &PolicyRequest) -> Option<Arc<CachedRobots>> {
        let (copy, freshness) = self.entries.get(&request.target.origin)?.copy_for(request)?;
        (freshness == Freshness::Fresh).then_some(copy)
    }

    /// The copy however old it is, with no fetch.
    pub async fn held(&self, request: &PolicyRequest<'_>) -> Option<Arc<CachedRobots>> {
        Some(self.entry(&request.target.origin).await.copy_for(request)?.0)
    }

    /// Waits for a first fetch, and once that has failed, for retries for up to `hold`.
    /// `None` if `max_wait` passes first, and an `Err` if a fetch is needed while the host is paused or denied.
    ///
    /// It is boxed because it is recursive: a fetch may need the rules of an origin that it is redirected to.
    pub fn obtain<'a>(
        self: &'a Arc<Self>,
        origin: &'a Origin,
        context: Arc<FetchContext>,
        hold: Duration,
        max_wait: Duration,
    ) -> BoxFuture<'a, Option<Result<Lookup, Refusal>>> {
        Box::pin(
            async move { timeout(max_wait, self.wait_for_copy(origin, context, hold)).await.ok() },
        )
    }

    async fn wait_for_copy(
        self: &Arc<Self>,
        origin: &Origin,
        context: Arc<FetchContext>,
        hold: Duration,
    ) -> Result<Lookup, Refusal> {
        let entry = self.entry(origin).await;
        let (route, settings) = (context.route.key(), context.settings());
        let mut failing_since = None;
        loop {
            let fetch_ended = entry.fetch_ended.notified();
            let look_again_at = {
                let mut schedule = entry.schedule.lock();
                let now = Instant::now();
                let best = schedule.copy_for(context.requester(), settings.ttl.0, Timestamp::now());
                let (copy, freshness) =
                    best.map_or((None, Freshness::Expired), |(it, is)| (Some(it.clone()), is));
                let mut obstacle = None;
                if freshness != Freshness::Fresh && schedule.may_fetch(route, now) {
                    obstacle = context.worker.gate.obstacle(origin.host());
                    if obstacle.is_none() {
                        self.start_refresh(origin, &entry, &mut schedule, &context, copy.clone());
                    }
                }
                match (copy, obstacle, schedule.outage(route, now)) {
                    (Some(copy), ..) if freshness != Freshness::Expired => {
                        return Ok(Lookup::Copy(copy));
                    }
                    (_, Some(refusal), _) => return Err(refusal),
                    (_, None, None) => None,
                    (Some(copy), ..) if settings.uses_last_copy() => {
                        return Ok(Lookup::LastCopy(copy));
                    }
                    (expired, None, Some(outage)) => {
                        let since = *failing_since.get_or_insert(now);
                        let Some(at) = outage.wait_until(since, hold, schedule.is_fetching, now)
                        else {
                            let retry_in = outage.retry_at.saturating_duration_since(now);
                            let cause = outage.cause.clone();
                            return Ok(Lookup::Unreachable { cause, retry_in, expired });
                        };
                        Some(at)
                    }
                }
            };
            let has_failed = look_again_at.is_some();
            debug!(has_failed, "waiting for {}", self.document.at(origin));
            match look_again_at {
                Some(at) => drop(timeout_at(at.into(), fetch_ended).await),
                None => fetch_ended.await,
            }
        }
    }

    /// In a task of its own, so that it carries on when its waiters hang up.
    fn start_refresh(
        self: &Arc<Self>,
        origin: &Origin,
        entry: &Arc<Entry>,
        schedule: &mut Schedule,
        context: &Arc<FetchContext>,
        known: Option<Arc<CachedRobots>>,
    ) {
        schedule.is_fetching = true;
        let refresh = self.clone().refresh(origin.clone(), entry.clone(), context.clone(), known);
        context.worker.runtime.spawn(refresh.in_current_span());
    }

    /// Makes sure that the copy is not from before `context.not_before`, or says why it cannot.
    /// If the site has sent something else in the file's place, and no earlier file is known, that is returned.
    /// After a failure the old copy stays, so crawls go on as before.
    pub async fn refetch(
        self: &Arc<Self>,
        origin: &Origin,
        context: Arc<FetchContext>,
    ) -> Result<Option<String>, String> {
        let (entry, route, file) =
            (self.entry(origin).await, context.route.key(), self.document.at(origin));
        let mut has_tried = false;
        loop {
            let fetch_ended = entry.fetch_ended.notified();
            {
                let (mut schedule, now) = (entry.schedule.lock(), Instant::now());
                let copy = schedule
                    .copy_for(context.requester(), context.settings().ttl.0, Timestamp::now())
                    .map(|it| it.0.clone());
                let latest = schedule.latest_for(context.requester());
                if let Some(latest) =
                    latest.filter(|it| Some(it.answer.fetched_at) >= context.not_before)
                {
                    let other = in_place_of_file(self.document, latest)
                        .map(|it| format!("{file} now answers {it}"));
                    return if latest.answer.stale.is_some() {
                        other.map_or(Ok(None), Err)
                    } else {
                        Ok(other)
                    };
                }
                if !schedule.is_fetching {
                    let obstacle = context.worker.gate.obstacle(origin.host());
                    if has_tried || obstacle.is_some() || !schedule.may_fetch(route, now) {
                        let failure =
                            schedule.outage(route, now).map(|it| it.cause.failure.to_string());
                        let why = failure
                            .or(obstacle.map(|it| it.cause))
                            .unwrap_or_else(|| "it did not come in time".into());
                        return Err(format!("cannot fetch {file}: {why}"));
                    }
                    has_tried = true;
                    self.start_refresh(origin, &entry, &mut schedule, &context, copy);
                }
            }
            fetch_ended.await;
        }
    }

    async fn entry(&self, origin: &Origin) -> Arc<Entry> {
        let entry = self.entries.get_with_by_ref(origin, Arc::default);
        entry.restored.get_or_init(|| self.restore(origin, &entry)).await;
        entry
    }

    /// Makes the next request to any of a host's origins fetch its robots.txt.
    pub async fn expire(&self, host: &Host) -> Result<(), crate::store::StoreError> {
        self.store.expire_robots_copies(host.to_string()).await?;
        for (origin, entry) in self.entries.iter().filter(|(origin, _)| origin.host() == host) {
            entry.is_expired.store(true, Ordering::SeqCst);
            self.entries.invalidate(&*origin);
        }
        Ok(())
    }

    pub fn fetches(&self) -> impl Iterator<Item = (&str, u64)> {
        OUTCOMES.into_iter().zip(self.fetches.iter().map(|count| count.load(Ordering::Relaxed)))
    }

    /// The origins in memory, each with whether its last fetch failed.
    pub fn origins(&self) -> Vec<(Origin, bool)> {
        let entries = self.entries.iter();
        entries
            .map(|(origin, it)| (Origin::clone(&origin), it.schedule.lock().is_failing()))
            .collect()
    }

    pub fn state_of(&self, origin: &Origin, ttl: Duration) -> Option<OriginState> {
        let (state, detail) =
            self.entries.get(origin)?.schedule.lock().describe(ttl, Timestamp::now());
        Some(OriginState { origin: origin.to_string(), state, detail })
    }

    async fn restore(&self, origin: &Origin, entry: &Arc<Entry>) {
        match self.store.robots_copies(self.document.at(origin)).await {
            Ok(copies) if copies.is_empty() => {}
            Ok(copies) => {
                for copy in copies {
                    let copy = parse(copy, None).await;
                    entry.schedule.lock().succeed(copy.into());
                }
                self.reweigh(origin, entry);
            }
            Err(error) => tracing::warn!("cannot read the stored robots.txt of {origin}: {error}"),
        }
    }

    async fn refresh(
        self: Arc<Self>,
        origin: Origin,
        entry: Arc<Entry>,
        context: Arc<FetchContext>,
        known: Option<Arc<CachedRobots>>,
    ) {
        let url = self.document.at(&origin);
        let fetched = self.fetch_once(&origin, &context, known.clone()).await;
        match &fetched {
            // Stored before it is used, so that every file which the journal names is kept.
            Ok(copy) => {
                let saved = self.store.save_robots_copy(url.clone(), copy.answer.clone()).await;
                if let Err(error) = saved {
                    tracing::error!("cannot store {url}: {error}");
                }
                if let Some(note) = copy.stale_note() {
                    tracing::warn!("{url}: {}", printable(&note.why));
                }
            }
            Err(cause) if cause.failure.is_guard() || cause.is_unsent => {}
            Err(cause) => {
                tracing::warn!("cannot fetch {url}: {}", printable(&cause.failure.to_string()))
            }
        }
        if let Some(known) = known.filter(|_| fetched.is_err()) {
            self.store.touch_robots_file(url, known.answer.sha256.clone()).detach();
        }
        let first_retry = context.settings().retry.0;
        let mut schedule = entry.schedule.lock();
        match fetched {
            Ok(copy) => schedule.succeed(copy.into()),
            // Whoever still waits for the file asks again.
            Err(cause) if cause.is_unsent => {}
            Err(cause) => schedule.fail(context.route.key(), cause, first_retry, Instant::now()),
        }
        schedule.is_fetching = false;
        drop(schedule);
        self.reweigh(&origin, &entry);
        entry.fetch_ended.notify_waiters();
    }

    /// Fetches the file, or takes it from another gate that has it or is fetching it.
    async fn fetch_once(
        &self,
        origin: &Origin,
        context: &Arc<FetchContext>,
        mut known: Option<Arc<CachedRobots>>,
    ) -> Result<CachedRobots, Unreachable> {
        let (url, robots) = (&self.document.at(origin), context.settings());
        let in_force = async |answer, known: Option<Arc<CachedRobots>>| {
            let mut new = parse(answer, context.caller.agent.clone()).await;
            // A redirect takes a slot, so the copy must outlast the wait for the next one.
            if new.answer.final_url.is_some()
                && let Some(max_age) = &mut new.answer.max_age
            {
                let delay =
                    new.file.judge(context.caller.agent.as_deref(), "/").crawl_delay().delay;
                *max_age = (*max_age).max(delay.unwrap_or_default() * 3);
            }
            known.and_then(|known| kept(self.document, &known, &new)).map_or(new, CachedRobots::new)
        };
        if let Some(fleet) = &self.fleet {
            let agent = context.requester().key();
            let time_to_fetch = robots.timeout.0
                + match self.document {
                    Document::RobotsTxt
                        if context.caller.policy.settings.pacing.domain_delay().is_zero() =>
                    {
                        FLEET_GRACE
                    }
                    Document::RobotsTxt => context.max_wait_at_domain(),
                    Document::TdmRep => context.caller.policy.settings.pacing.max_wait.0,
                };
            let known_at = known.as_ref().map(|own| own.answer.fetched_at);
            let allowed = context
                .not_before
                .map_or(Duration::MAX, |it| it.duration_until(Timestamp::now()).unsigned_abs());
            match fleet
                .claim_copy(url, &agent, refresh_after(robots.ttl.0).min(allowed), time_to_fetch)
                .await
            {
                Claimed::Copy(copy) => return Ok(in_force(*copy, known).await),
                Claimed::Ours(Some(expired))
                    if known_at.is_none_or(|at| at < expired.fetched_at) =>
                {
                    known = Some(parse(*expired, None).await.into());
                }
                Claimed::Ours(_) => {}
            }
        }
        let fetched = fetch(self.document, origin, context, known.as_deref()).await;
        let was_sent = !fetched.as_ref().is_err_and(|it| it.is_unsent);
        self.fetches[fetched.as_ref().map_or(2, |copy| usize::from(copy.status >= 300))]
            .fetch_add(was_sent.into(), Ordering::Relaxed);
        let fetched = match fetched {
            Ok(answer) => Ok(in_force(answer, known).await),
            Err(cause) => Err(cause),
        };
        if let Some(fleet) = &self.fleet {
            let answer = fetched.as_ref().ok().map(|copy| &copy.answer);
            let shared = answer.map(|it| (it, refresh_after(lifetime(it, robots.ttl.0))));
            fleet.publish_copy(url, shared);
        }
        fetched
    }

    /// moka weighs an entry, and starts its time to live, only when it is inserted.
    fn reweigh(&self, origin: &Origin, entry: &Arc<Entry>) {
        if !entry.is_expired.load(Ordering::SeqCst) {
            self.entries.insert(origin.clone(), entry.clone());
        }
    }
}

/// A large file is read and indexed off the request threads.
async fn parse(answer: StoredCopy, agent: Option<Arc<str>>) -> CachedRobots {
    if answer.body.len() < 64 << 10 {
        return CachedRobots::new(answer);
    }
    let parse = move || {
        let copy = CachedRobots::new(answer);
        copy.file.judge(agent.as_deref(), "/");
        copy
    };
    tokio::task::spawn_blocking(parse).await.expect("parsing does not panic")
}
