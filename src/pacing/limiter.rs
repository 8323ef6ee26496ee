//! One rate state and its queue, behind one lock.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use arc_swap::ArcSwap;
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::sync::watch;

use super::answer::{Answer, Paused};
use super::queue::{Queue, Ticket, WaiterState};
use super::rate::{DayCount, RateState};
use super::saved::Saved;
use super::{Pace, now};
use crate::config::Settings;
use crate::fleet::Fleet;
use crate::store::{Pending, Store};

/// The keys of domains and of crawlers start with these, as no host's name does.
pub(super) const DOMAIN_MARK: &str = ".";
pub(super) const CRAWLER_MARK: &str = "@";

const SAVE_INTERVAL_PER_MEMBER: Duration = Duration::from_micros(100);

/// For a site, several that share a pace, a domain, or a crawler's daily count.
pub(super) struct Limiter {
    pub key: Arc<str>,
    pub state: Mutex<State>,
    pub fleet: Option<Arc<Fleet>>,
    pub settings: Arc<ArcSwap<Settings>>,
    pub store: Store,
}

/// A request that has been committed, and has not ended.
pub(super) struct InFlight {
    pub ticket: Ticket,
    pub member: Arc<str>,
    pub pace: Pace,
    pub is_sent: bool,
    /// The limiters that reloads have moved its host to since. It counts in those too.
    pub successors: Vec<Arc<Limiter>>,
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
    /// At a domain, the hash of the site whose robots.txt was the last thing sent.
    pub after_robots_txt: Option<u64>,
    /// When an answer last made it save.
    learned_at: Option<Instant>,
    /// Until when the site's bandwidth is booked.
    booked_until: Option<Instant>,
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

    pub fn saved(&self) -> Saved {
        Saved::of(&self.rate, &self.members, now(), Timestamp::now())
    }
}

impl Limiter {
    /// No host's name holds a space, and the key of a shared pace does.
    pub fn is_shared(&self) -> bool {
        self.key.contains(' ')
    }

    pub fn is_site(&self) -> bool {
        !self.is_domain() && !self.key.starts_with(CRAWLER_MARK)
    }

    pub fn is_domain(&self) -> bool {
        self.key.starts_with(DOMAIN_MARK)
    }

    /// False once new settings pace `member` under another key.
    pub fn paces(&self, member: &str) -> bool {
        !self.is_site() || self.settings.load().pace_key(member) == &*self.key
    }

    /// Acts on the answer to a request for `member`.
    pub fn learn(
        self: &Arc<Self>,
        state: &mut State,
        member: &str,
        answer: &Answer,
        sent_at: Instant,
    ) -> Option<Paused> {
        let (settings, now) = (self.settings.load(), now());
        let changes = state.rate.learn(answer, sent_at, &settings.pacing, now);
        let left = state.rate.pause.left(now).filter(|_| changes.cause.is_some());
        if left.is_some() || changes.has_new_backoff {
            self.publish_pause_of(member, state);
        }
        if changes.has_new_feedback {
            self.share_feedback(member, state);
        }
        // A row lists every member, so a large shared pace saves its feedback less often.
        let interval = SAVE_INTERVAL_PER_MEMBER * state.members.len() as u32;
        if left.is_some()
            || changes.has_new_feedback && state.learned_at.is_none_or(|at| at + interval <= now)
        {
            state.learned_at = Some(now);
            self.save(state).detach();
        }
        if left.is_some() || changes.has_new_feedback {
            state.advance(|| now);
        }
        Some(Paused { cause: changes.cause?, left: left.unwrap_or_default() })
    }

    /// Books `time` of the site's bandwidth, and returns when that time is over.
    pub async fn book(&self, member: &str, time: Duration) -> Instant {
        /// Timers fire late, and a transfer may make up for this much of that.
        const SLACK: Duration = Duration::from_millis(20);
        let now = now();
        let here = {
            let booked = &mut self.state.lock().booked_until;
            *booked.insert(booked.filter(|&until| until + SLACK > now).unwrap_or(now) + time)
        };
        let Some(fleet) = &self.fleet else { return here };
        let in_fleet = fleet.book(&self.names(member), time).await;
        in_fleet.map_or(here, |wait| here.max(now + wait))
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
