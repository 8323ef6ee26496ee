//! Each origin's robots.txt in memory, with one fetch for any number of waiters.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use futures_util::future::BoxFuture;
use hyper::header::{HeaderMap, HeaderValue};
use jiff::Timestamp;
use moka::policy::EvictionPolicy;
use moka::sync::Cache;
use parking_lot::Mutex;
use serde::Serialize;
use tokio::sync::{Notify, OnceCell};

use super::copy::{Freshness, lifetime, refresh_after};
use super::fetch::fetch;
use super::replace::kept;
use super::schedule::{Requester, Schedule};
use super::{CachedRobots, Document, Fetched, Unreachable};
use crate::config::Settings;
use crate::fleet::{Claimed, Fleet};
use crate::pacing::Pacer;
use crate::store::{Store, StoredCopy};
use crate::target::{Host, Origin, Target};
use crate::upstream::{Pool, Route, UpstreamError};
use crate::util::text::printable;

/// A copy that is evicted comes back from the database, not from the site.
const MAX_BYTES_HELD: u64 = 256 << 20;
const LIFE: Duration = Duration::from_hours(24);
/// How long a request that would not be held still waits for a retry that is under way.
const GRACE: Duration = Duration::from_secs(1);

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
    /// By `resume`, so a fetch that was under way must not put it back.
    is_expired: AtomicBool,
}

pub type PacedFetch = Box<
    dyn Fn(Target, HeaderMap) -> BoxFuture<'static, Result<Option<Fetched>, UpstreamError>>
        + Send
        + Sync,
>;

/// The request on whose behalf a fetch is made. None of its other headers are used.
pub struct Asker {
    pub agent: Option<Arc<str>>,
    pub user_agent: Option<HeaderValue>,
    pub route: Route,
    pub pool: Arc<Pool>,
    pub settings: Arc<Settings>,
    pub pacer: Arc<Pacer>,
    /// How to fetch a document that, unlike robots.txt, is judged and takes a slot.
    pub paced: Option<PacedFetch>,
}

impl Asker {
    pub(super) fn requester(&self) -> Requester<'_> {
        Requester { agent: self.agent.as_deref(), exit: self.route.exit() }
    }

    pub(super) fn pause_left(&self, origin: &Origin) -> Option<Duration> {
        self.pacer.pause_left(self.settings.pace_key(origin.host().as_str()))
    }
}

pub enum Lookup {
    Copy(Arc<CachedRobots>),
    /// A fetch is needed, and the host has asked to be left alone for this long.
    Paused(Duration),
    Unreachable {
        cause: Arc<Unreachable>,
        retry_in: Duration,
        expired: Option<Arc<CachedRobots>>,
    },
}

impl RobotsCache {
    pub fn new(document: Document, store: Store, fleet: Option<Arc<Fleet>>) -> Self {
        let entries = Cache::builder()
            .max_capacity(MAX_BYTES_HELD)
            .weigher(|_, entry: &Arc<Entry>| entry.schedule.lock().weight() as u32)
            .time_to_live(LIFE)
            // The default policy would turn newcomers away when full.
            .eviction_policy(EvictionPolicy::lru())
            .build_with_hasher(Default::default());
        Self { document, fleet, entries, store, fetches: Default::default() }
    }

    /// The copy, if nothing needs doing about it. Otherwise, call `obtain`.
    pub fn fresh(
        &self,
        origin: &Origin,
        requester: Requester,
        ttl: Duration,
        now: Timestamp,
    ) -> Option<Arc<CachedRobots>> {
        match self.entries.get(origin)?.schedule.lock().copy_for(requester, ttl, now)? {
            (copy, Freshness::Fresh) => Some(copy.clone()),
            _ => None,
        }
    }

    /// Waits for a first fetch, and once that has failed, for retries for up to `hold`.
    pub async fn obtain(self: &Arc<Self>, origin: &Origin, asker: Asker, hold: Duration) -> Lookup {
        let entry = self.entries.get_with_by_ref(origin, Arc::default);
        entry.restored.get_or_init(|| self.restore(origin, &entry)).await;
        let (asker, mut failing_since) = (Arc::new(asker), None);
        let (route, robots) = (asker.route.key(), &asker.settings.robots);
        loop {
            let fetch_ended = entry.fetch_ended.notified();
            let look_again_at = {
                let (mut schedule, now) = (entry.schedule.lock(), Instant::now());
                let best = schedule.copy_for(asker.requester(), robots.ttl.0, Timestamp::now());
                let (copy, freshness) =
                    best.map_or((None, Freshness::Expired), |(it, is)| (Some(it.clone()), is));
                let mut pause = None;
                if freshness != Freshness::Fresh && schedule.may_fetch(route, now) {
                    pause = asker.pause_left(origin);
                    if pause.is_none() {
                        schedule.is_fetching = true;
                        // Its own task, so that it carries on when its waiters hang up.
                        tokio::spawn(self.clone().refresh(
                            origin.clone(),
                            entry.clone(),
                            asker.clone(),
                            copy.clone(),
                        ));
                    }
                }
                match (copy, pause, schedule.outage(route, now)) {
                    (Some(copy), ..) if freshness != Freshness::Expired => {
                        return Lookup::Copy(copy);
                    }
                    (_, Some(left), _) => return Lookup::Paused(left),
                    (_, None, None) => None,
                    (expired, None, Some(outage)) => {
                        let goes_on = expired.is_some() && robots.uses_last_copy();
                        let hold =
                            if outage.cause.may_pass() && !goes_on { hold } else { Duration::ZERO };
                        let patience =
                            if schedule.is_fetching && !goes_on { hold.max(GRACE) } else { hold };
                        let gives_up = *failing_since.get_or_insert(now) + patience;
                        if now >= gives_up {
                            let retry_in = outage.retry_at.saturating_duration_since(now);
                            return Lookup::Unreachable {
                                cause: outage.cause.clone(),
                                retry_in,
                                expired,
                            };
                        }
                        Some(if schedule.is_fetching {
                            gives_up
                        } else {
                            gives_up.min(outage.retry_at)
                        })
                    }
                }
            };
            match look_again_at {
                Some(at) => drop(tokio::time::timeout_at(at.into(), fetch_ended).await),
                None => fetch_ended.await,
            }
        }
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

    /// Those in memory, each with whether its last fetch failed.
    pub fn origins(&self) -> Vec<(Origin, bool)> {
        self.entries
            .iter()
            .map(|(origin, entry)| (Origin::clone(&origin), entry.schedule.lock().is_failing()))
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
        asker: Arc<Asker>,
        known: Option<Arc<CachedRobots>>,
    ) {
        let url = self.document.at(&origin);
        let fetched = self.fetch_once(&url, &asker, known.clone()).await;
        match &fetched {
            // Stored before it is used, so that every file which the journal names is kept.
            Ok(copy) => {
                if let Err(error) =
                    self.store.save_robots_copy(url.clone(), copy.answer.clone()).await
                {
                    tracing::error!("cannot store {url}: {error}");
                }
                if let Some(note) = copy.stale_note() {
                    tracing::warn!("{url}: {}", printable(&note.why));
                }
            }
            Err(cause) if cause.failure.is_guard() => {}
            Err(cause) => {
                tracing::warn!("cannot fetch {url}: {}", printable(&cause.failure.to_string()))
            }
        }
        if let Some(known) = known.filter(|_| fetched.is_err()) {
            self.store.touch_robots_file(url, known.answer.sha256.clone()).detach();
        }
        let mut schedule = entry.schedule.lock();
        match fetched {
            Ok(copy) => schedule.succeed(copy.into()),
            Err(cause) => schedule.fail(
                asker.route.key(),
                cause,
                asker.settings.robots.retry.0,
                Instant::now(),
            ),
        }
        schedule.is_fetching = false;
        drop(schedule);
        self.reweigh(&origin, &entry);
        entry.fetch_ended.notify_waiters();
    }

    /// From another gate, if one has it or is fetching it.
    async fn fetch_once(
        &self,
        url: &Target,
        asker: &Asker,
        mut known: Option<Arc<CachedRobots>>,
    ) -> Result<CachedRobots, Unreachable> {
        let robots = &asker.settings.robots;
        let in_force = async |answer, known: Option<Arc<CachedRobots>>| {
            let new = parse(answer, asker.agent.clone()).await;
            known.and_then(|known| kept(self.document, &known, &new)).map_or(new, CachedRobots::new)
        };
        if let Some(fleet) = &self.fleet {
            let agent = asker.requester().key();
            let time_to_fetch = robots.timeout.0
                + if asker.paced.is_some() { asker.settings.pacing.max_wait.0 } else { GRACE };
            match fleet.claim_copy(url, &agent, refresh_after(robots.ttl.0), time_to_fetch).await {
                Claimed::Copy(copy) => return Ok(in_force(*copy, known).await),
                Claimed::Ours(Some(expired))
                    if known
                        .as_ref()
                        .is_none_or(|own| own.answer.fetched_at < expired.fetched_at) =>
                {
                    known = Some(parse(*expired, None).await.into());
                }
                Claimed::Ours(_) => {}
            }
        }
        let fetched = fetch(url.clone(), asker, known.as_ref().map(|it| &it.answer)).await;
        self.fetches[fetched.as_ref().map_or(2, |copy| usize::from(copy.status >= 300))]
            .fetch_add(1, Ordering::Relaxed);
        let fetched = match fetched {
            Ok(answer) => Ok(in_force(answer, known).await),
            Err(cause) => Err(cause),
        };
        if let Some(fleet) = &self.fleet {
            let answer = fetched.as_ref().ok().map(|copy| &copy.answer);
            fleet.publish_copy(
                url,
                answer.map(|it| (it, refresh_after(lifetime(it, robots.ttl.0)))),
            );
        }
        fetched
    }

    /// moka weighs an entry, and starts its life, only when it is inserted.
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
