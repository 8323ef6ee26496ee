//! Every host's rate state and queue, and their place in the database.

use std::collections::BTreeSet;
use std::hash::BuildHasher;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use arc_swap::ArcSwap;
use foldhash::HashMap;
use foldhash::fast::RandomState;
use hyper::{HeaderMap, StatusCode};
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::sync::watch;

use super::pause::is_pushback;
use super::queue::{Queue, Ticket, WaiterState};
use super::rate::{DayCount, RateState};
use super::reservation::Reservation;
use super::saved::Saved;
use super::{Pace, Permit, Quota, now};
use crate::config::Settings;
use crate::fleet::Fleet;
use crate::http::headers::retry_after;
use crate::store::{Pending, Store, StoreError};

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
    shards: [Mutex<HashMap<Arc<str>, Arc<HostLimiter>>>; SHARDS],
    hasher: RandomState,
    store: Store,
    /// The settings of the last `regroup`. They give each host its key.
    settings: Arc<ArcSwap<Settings>>,
    pub fleet: Option<Arc<Fleet>>,
}

/// One host, or several that share a pace.
pub(super) struct HostLimiter {
    pub key: Arc<str>,
    pub state: Mutex<State>,
    pub fleet: Option<Arc<Fleet>>,
    pub settings: Arc<ArcSwap<Settings>>,
    store: Store,
}

/// A request that has been committed, and has not ended.
pub(super) struct InFlight {
    pub ticket: Ticket,
    pub member: Arc<str>,
    pub pace: Pace,
    pub is_sent: bool,
    /// The limiters that reloads have moved its host to since. It counts in those too.
    pub successors: Vec<Arc<HostLimiter>>,
}

#[derive(Default)]
pub(super) struct State {
    pub rate: RateState,
    pub queue: Queue<watch::Sender<WaiterState>>,
    pub members: BTreeSet<String>,
    pub flights: Vec<InFlight>,
    /// Whether the database has a row for this host, from which a crash would be noticed.
    pub is_stored: bool,
    /// The count that the database is given, which runs ahead so that a crash never under-counts.
    pub reserved: DayCount,
    /// How much of that is known to have been written.
    pub reserved_on_disk: DayCount,
}

impl State {
    pub fn advance(&mut self, now: impl FnOnce() -> Instant) {
        if !self.queue.is_empty() {
            self.queue.advance(&mut self.rate, now(), |waiter, state| {
                waiter.send_replace(state);
            });
        }
    }

    pub fn flight(&mut self, ticket: Ticket) -> Option<&mut InFlight> {
        self.flights.iter_mut().find(|flight| flight.ticket == ticket)
    }

    pub fn end_flight(&mut self, ticket: Ticket) -> Option<InFlight> {
        let at = self.flights.iter().position(|flight| flight.ticket == ticket)?;
        let flight = self.flights.swap_remove(at);
        // Most hosts are idle, and there may be millions.
        if self.flights.is_empty() {
            self.flights = Vec::new();
        }
        Some(flight)
    }

    fn saved(&self) -> Saved {
        Saved::of(&self.rate, &self.members, now(), Timestamp::now())
    }
}

impl HostLimiter {
    /// No host's name holds a space, and the key of a shared pace does.
    pub fn is_shared(&self) -> bool {
        self.key.contains(' ')
    }

    /// No host's name starts with a dot, and the key of a domain does.
    pub fn is_domain(&self) -> bool {
        self.key.starts_with('.')
    }

    /// False once new settings pace `member` under another key.
    pub fn paces(&self, member: &str) -> bool {
        self.is_domain() || self.settings.load().pace_key(member) == &*self.key
    }

    /// Called with the state locked, so that rows reach the database in the order they were made.
    pub fn save(&self, state: &mut State) -> Pending<()> {
        let mut saved = state.saved();
        let wall = Timestamp::now();
        if state.reserved.on(wall) > saved.count.on(wall) {
            saved.count = state.reserved;
        }
        state.is_stored = true;
        self.store.save_pacing(vec![(self.key.clone(), saved)])
    }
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
            fleet,
            store,
        };
        let (now, wall) = (now(), Timestamp::now());
        for (key, saved) in rows {
            let mut rate = saved.rate(now, wall);
            if crashed {
                rate.crashed_before = Some(now);
            }
            *pacer.host(&key).state.lock() =
                State { rate, members: saved.members, is_stored: true, ..State::default() };
        }
        pacer.regroup(settings);
        Ok(pacer)
    }

    fn shard(&self, key: &str) -> &Mutex<HashMap<Arc<str>, Arc<HostLimiter>>> {
        &self.shards[self.hasher.hash_one(key) as usize % SHARDS]
    }

    pub(super) fn host(&self, key: &str) -> Arc<HostLimiter> {
        let mut shard = self.shard(key).lock();
        shard.get(key).cloned().unwrap_or_else(|| {
            let host = Arc::new(HostLimiter {
                key: key.into(),
                state: Mutex::default(),
                store: self.store.clone(),
                fleet: self.fleet.clone(),
                settings: self.settings.clone(),
            });
            shard.insert(host.key.clone(), host.clone());
            host
        })
    }

    pub(super) fn domain(&self, name: &str) -> Arc<HostLimiter> {
        self.host(&format!(".{name}"))
    }

    /// The limiters of hosts and of shared paces.
    pub(super) fn sites(&self) -> impl Iterator<Item = Arc<HostLimiter>> {
        self.all().filter(|it| !it.is_domain())
    }

    pub(super) fn known(&self, key: &str) -> Option<Arc<HostLimiter>> {
        self.shard(key).lock().get(key).cloned()
    }

    pub(super) fn all(&self) -> impl Iterator<Item = Arc<HostLimiter>> {
        self.shards.iter().flat_map(|shard| shard.lock().values().cloned().collect::<Vec<_>>())
    }

    /// Asks for a slot at `host`, which is paced under `key`. `None` if there is no room.
    pub fn permit(&self, key: &str, host: &str, crawler: &Arc<str>, pace: Pace) -> Option<Permit> {
        let has_room = || self.shard(key).lock().len() < MAX_HOSTS / SHARDS;
        let paced = self.known(key).or_else(|| has_room().then(|| self.host(key)))?;
        let mut state = paced.state.lock();
        let own_waiters = state.queue.waiting_for(crawler);
        if state.queue.len() >= MAX_WAITERS || own_waiters >= MAX_WAITERS_PER_CRAWLER {
            return None;
        }
        if key != host && !state.members.contains(host) {
            state.members.insert(host.into());
        }
        drop(state);
        let member = if key == host { paced.key.clone() } else { host.into() };
        Some(Permit::new(Reservation::new(paced, member, crawler, pace)))
    }

    pub fn pause_left(&self, key: &str) -> Option<Duration> {
        self.known(key)?.state.lock().rate.pause.left(now())
    }

    /// For a request that had no permit, which pauses the host only with `Retry-After`. Returns the pause.
    pub fn answered(
        &self,
        key: &str,
        name: &str,
        status: StatusCode,
        headers: &HeaderMap,
    ) -> Option<Duration> {
        let length = retry_after(headers, SystemTime::now()).filter(|_| is_pushback(status))?;
        let (host, now) = (self.host(key), now());
        let mut state = host.state.lock();
        state.members.extend((key != name).then(|| name.into()));
        let pause = &mut state.rate.pause;
        pause.until = pause.until.max(Some(now + length));
        host.publish_pause_of(name, &state);
        host.save(&mut state).detach();
        state.advance(|| now);
        Some(length)
    }

    pub fn is_used_up(&self, key: &str, quota: Quota, wall: Timestamp) -> bool {
        self.known(key).is_some_and(|host| host.state.lock().rate.count.on(wall) >= quota.limit)
    }

    /// Ends a pause, and returns how much of it was left.
    pub fn resume(&self, key: &str) -> Option<Duration> {
        let host = self.known(key)?;
        let mut state = host.state.lock();
        let left = std::mem::take(&mut state.rate.pause).left(now());
        state.rate.deferred.clear();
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
                // Stamps are copied, but the count is moved, so that it is not added twice.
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
                state.members.extend((key != host).then(|| host.clone()));
                if absorbed.insert(key) {
                    state.rate.absorb(&rate, Timestamp::now());
                    new.save(&mut state).detach();
                    new.publish_stamps(host, &rate);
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
