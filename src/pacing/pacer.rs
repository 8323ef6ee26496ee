//! Every host's rate state and queue, and their place in the database.

use std::collections::BTreeSet;
use std::hash::BuildHasher;
use std::sync::Arc;
use std::time::{Duration, Instant};

use arc_swap::ArcSwap;
use foldhash::HashMap;
use foldhash::fast::RandomState;
use jiff::Timestamp;
use parking_lot::Mutex;

use super::limiter::{CRAWLER_MARK, DOMAIN_MARK, InFlight, Limiter};
use super::rate::DayCount;
use super::reservation::Reservation;
use super::saved::Saved;
use super::{Answer, Cause, Flow, Pace, Paused, Permit, Quota, now};
use crate::config::Settings;
use crate::fleet::Fleet;
use crate::store::{Store, StoreError};
use crate::target::site_name;

const SHARDS: usize = 64;
/// How long a host is kept after its delay has passed, in case that delay is raised.
const KEEP_IDLE: Duration = Duration::from_mins(10);

/// With more hosts than this, each is evicted as soon as its delay has passed.
const CROWDED: usize = 100_000;
/// Hosts with an active delay, pause or quota are never evicted, so past this many, new ones are refused.
const MAX_HOSTS: usize = 4_000_000;
/// One crawler fills only its own part of the queue, so that another can still join.
const MAX_WAITERS_PER_CRAWLER: usize = 10_000;
const MAX_WAITERS: usize = 50_000;

/// Not a cache: evicting a host with an active delay would give it a second set of clocks.
pub struct Pacer {
    shards: [Mutex<HashMap<Arc<str>, Arc<Limiter>>>; SHARDS],
    hasher: RandomState,
    store: Store,
    /// The settings of the last `regroup`. They give each host its key.
    settings: Arc<ArcSwap<Settings>>,
    /// Domains are stored only by a clean stop, so after a crash each waits one full delay.
    crashed_before: Option<Instant>,
    pub fleet: Option<Arc<Fleet>>,
}

impl Pacer {
    pub async fn restore(
        store: Store,
        fleet: Option<Arc<Fleet>>,
        settings: &Arc<Settings>,
    ) -> Result<Self, StoreError> {
        let (rows, crashed) = match store.begin_pacing::<Saved>().await {
            // The store has set it aside.
            Err(error) if error.is_damage => store.begin_pacing().await?,
            begun => begun?,
        };
        let pacer = Self {
            shards: std::array::from_fn(|_| Mutex::default()),
            hasher: RandomState::default(),
            settings: ArcSwap::new(settings.clone()).into(),
            crashed_before: crashed.then(now),
            fleet,
            store,
        };
        let (now, wall) = (now(), Timestamp::now());
        for (key, mut saved) in rows {
            let mut rate = saved.take_rate(now, wall);
            if crashed {
                rate.crashed_before = Some(now);
            }
            let limiter = pacer.host(&key);
            let mut state = limiter.state.lock();
            state.rate = rate;
            state.members = saved.members;
            state.is_stored = true;
        }
        pacer.regroup(settings);
        Ok(pacer)
    }

    fn shard(&self, key: &str) -> &Mutex<HashMap<Arc<str>, Arc<Limiter>>> {
        &self.shards[self.hasher.hash_one(key) as usize % SHARDS]
    }

    pub(super) fn host(&self, key: &str) -> Arc<Limiter> {
        let mut shard = self.shard(key).lock();
        shard.get(key).cloned().unwrap_or_else(|| {
            let host = Arc::new(Limiter {
                key: key.into(),
                state: Mutex::default(),
                store: self.store.clone(),
                fleet: self.fleet.clone(),
                settings: self.settings.clone(),
            });
            if host.is_domain() {
                host.state.lock().rate.crashed_before = self.crashed_before;
            }
            shard.insert(host.key.clone(), host.clone());
            host
        })
    }

    pub(super) fn domain(&self, name: &str) -> Arc<Limiter> {
        self.host(&[DOMAIN_MARK, name].concat())
    }

    pub(super) fn crawler(&self, name: &str) -> Arc<Limiter> {
        self.host(&[CRAWLER_MARK, name].concat())
    }

    /// The limiters of hosts and of shared paces.
    pub(super) fn sites(&self) -> impl Iterator<Item = Arc<Limiter>> {
        self.all().filter(|it| it.is_site())
    }

    pub(super) fn known(&self, key: &str) -> Option<Arc<Limiter>> {
        self.shard(key).lock().get(key).cloned()
    }

    pub(super) fn all(&self) -> impl Iterator<Item = Arc<Limiter>> {
        self.shards.iter().flat_map(|shard| shard.lock().values().cloned().collect::<Vec<_>>())
    }

    /// Asks for a slot at `host`, which is paced under `key`. `None` if there is no room.
    pub fn permit(&self, key: &str, host: &str, flow: &Flow, pace: Pace) -> Option<Permit> {
        let host = site_name(host);
        let has_room = || self.shard(key).lock().len() < MAX_HOSTS / SHARDS;
        let paced = self.known(key).or_else(|| has_room().then(|| self.host(key)))?;
        let mut state = paced.state.lock();
        let own_waiters = state.queue.waiting_for(&flow.name);
        if state.queue.len() >= MAX_WAITERS || own_waiters >= MAX_WAITERS_PER_CRAWLER {
            return None;
        }
        if key != host && !state.members.contains(host) {
            state.members.insert(host.into());
        }
        drop(state);
        let member = if key == host { paced.key.clone() } else { host.into() };
        Some(Permit::new(Reservation::new(paced, member, flow, pace, None, None)))
    }

    /// How much of a pause is left, and its cause.
    pub fn pause(&self, key: &str) -> Option<(Duration, Option<Arc<Cause>>)> {
        let host = self.known(key)?;
        let pause = &host.state.lock().rate.pause;
        Some((pause.left(now())?, pause.cause.clone()))
    }

    /// For a request that had no slot at its site. Only a refusal with `Retry-After` then counts.
    pub fn answered(&self, key: &str, host: &str, answer: &Answer) -> Option<Paused> {
        let limiter = answer.asks_for_pause().then(|| self.host(key))?;
        let (mut state, member) = (limiter.state.lock(), site_name(host));
        state.members.extend(limiter.is_shared().then(|| member.into()));
        limiter.learn(&mut state, member, answer, now())
    }

    /// How many requests are waiting for a slot at a domain.
    pub fn waiting_at_domain(&self, name: &str) -> usize {
        self.domain(name).state.lock().queue.len()
    }

    pub fn is_used_up(&self, key: &str, quota: Quota, wall: Timestamp) -> bool {
        self.known(key).is_some_and(|host| host.state.lock().rate.count.on(wall) >= quota.limit)
    }

    pub fn crawler_has_used_up(&self, name: &str, quota: Quota, wall: Timestamp) -> bool {
        self.crawler(name).state.lock().rate.count.on(wall) >= quota.limit
    }

    /// Ends a pause and any slowdown, and returns how much of the pause was left.
    pub fn resume(&self, key: &str) -> Option<Duration> {
        let host = self.known(key)?;
        let mut state = host.state.lock();
        let left = std::mem::take(&mut state.rate.pause).left(now());
        state.rate.deferred.clear();
        state.rate.feedback = None;
        host.save(&mut state).detach();
        state.advance(now);
        left
    }

    /// Moves each rate state to the key that new settings give its hosts. From now on nothing is
    /// committed under an old key, and a request that was committed counts under the new one too.
    pub fn regroup(&self, settings: &Arc<Settings>) {
        self.settings.store(settings.clone());
        for old in self.sites().collect::<Vec<_>>() {
            let mut state = old.state.lock();
            // The waits that Redis gave were for the old delays.
            state.rate.deferred.clear();
            if let Some(feedback) = &mut state.rate.feedback {
                feedback.apply_factor(settings.pacing.latency_factor);
            }
            state.advance(now);
            for flight in &mut state.flights {
                self.follow_host(flight, &old.key, settings);
            }
            let hosts: Vec<String> = if old.is_shared() {
                state.members.extract_if(.., |host| settings.pace_key(host) != &*old.key).collect()
            } else if settings.pace_key(&old.key) != &*old.key {
                vec![old.key.to_string()]
            } else {
                continue;
            };
            let rate = state.rate.clone();
            if state.members.is_empty() {
                // Stamps are copied. The rest is moved, so that the next regrouping does not add it again.
                state.rate.pause = Default::default();
                state.rate.feedback = None;
                state.rate.count = DayCount::default();
                state.reserved = DayCount::default();
                state.reserved_on_disk = DayCount::default();
                old.save(&mut state).detach();
            }
            drop(state);
            let mut absorbed = BTreeSet::new();
            for host in &hosts {
                let key = settings.pace_key(host);
                let new = self.host(key);
                let mut state = new.state.lock();
                state.members.extend(new.is_shared().then(|| site_name(host).into()));
                if absorbed.insert(key) {
                    state.rate.absorb(&rate, now(), Timestamp::now());
                    new.save(&mut state).detach();
                    new.publish_stamps(site_name(host), &rate);
                }
            }
        }
    }

    /// Called with the old key's state locked, so that the request cannot move on meanwhile.
    fn follow_host(&self, flight: &mut InFlight, old_key: &str, settings: &Settings) {
        let key = settings.pace_key(&flight.member);
        if key == old_key || flight.successors.iter().any(|it| *it.key == *key) {
            return;
        }
        let new = self.host(key);
        if flight.is_sent {
            new.state.lock().rate.in_flight += 1;
        } else {
            new.state.lock().rate.reserve(&flight.pace);
        }
        flight.successors.push(new);
    }

    pub fn is_crowded(&self) -> bool {
        self.shards[0].lock().len() > CROWDED / SHARDS
    }

    /// Evicts the idle hosts that have no active delay, pause or quota.
    pub fn sweep(&self) {
        let (now, wall) = (now(), Timestamp::now());
        let idle_time = if self.is_crowded() { Duration::ZERO } else { KEEP_IDLE };
        for shard in &self.shards {
            let mut shard = shard.lock();
            let evicted = shard.extract_if(|_, host| {
                let idle_time = if host.is_domain() { Duration::ZERO } else { idle_time };
                Arc::strong_count(host) == 1
                    && host.state.lock().rate.is_idle_for(idle_time, now, wall)
            });
            let stored = evicted.filter(|(_, host)| host.state.lock().is_stored);
            let stored: Vec<_> = stored.map(|(key, _)| key).collect();
            if !stored.is_empty() {
                self.store.forget_pacing(stored).detach();
            }
        }
    }

    /// Stores every clock and count exactly. No request may be sent after this.
    pub async fn close(&self) -> Result<(), StoreError> {
        let rows = self.all().map(|host| (host.key.clone(), host.state.lock().saved()));
        self.store.save_pacing(rows.collect()).await?;
        self.store.end_pacing().await
    }
}
