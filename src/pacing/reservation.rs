//! One request's place in one queue, and then its slot. Dropping it at any point frees what it holds.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use hyper::{HeaderMap, StatusCode};
use jiff::Timestamp;
use tokio::sync::watch;
use xxhash_rust::xxh3::xxh3_64;

use super::fleet::Leasing;
use super::pacer::{HostLimiter, InFlight, State};
use super::pause::{Pushback, is_pushback};
use super::queue::{Ticket, WaiterState};
use super::rate::{DayCount, LONG_DELAY};
use super::{Pace, Quota, now};
use crate::fleet::Lease;
use crate::http::headers::retry_after;
use crate::store::{Pending, StoreError};

/// How long before its slot the next waiter may dial.
const DIAL_AHEAD: Duration = Duration::from_millis(250);
/// How far ahead a stamp is stored, to cover the time from storing to sending.
const STORE_AHEAD: Duration = Duration::from_secs(2);
/// Between a regrouping and the new settings coming into force, a request can only try again.
const RETRY_WHEN_MOVED: Duration = Duration::from_millis(10);

pub struct Reservation {
    host: Arc<HostLimiter>,
    /// The name of the host that it is for, which is the key unless the pace is shared.
    member: Arc<str>,
    crawler: Arc<str>,
    pace: Pace,
    ticket: Ticket,
    stage: Stage,
    /// Set only in a fleet.
    lease: Option<Box<Lease>>,
}

enum Stage {
    /// In the queue, unless its state is `Granted`.
    Waiting(watch::Receiver<WaiterState>),
    Reserved,
    Sent(Instant),
}

#[derive(Debug, PartialEq)]
pub enum Progress {
    /// The slot is close: get a connection ready.
    Soon,
    Granted,
}

#[derive(Debug, PartialEq)]
pub enum CommitOutcome {
    Go,
    /// A pause began, another gate goes first, or its host has a new key, so it is waiting again.
    Later,
    DayUsedUp,
}

impl Reservation {
    pub(super) fn new(
        host: Arc<HostLimiter>,
        member: Arc<str>,
        crawler: &Arc<str>,
        pace: Pace,
    ) -> Self {
        let mut state = host.state.lock();
        let ticket = state.queue.ticket();
        let stage = enter(&mut state, ticket, crawler, pace, false);
        drop(state);
        Self { host, member, crawler: crawler.clone(), pace, ticket, stage, lease: None }
    }

    pub fn crawler(&self) -> &Arc<str> {
        &self.crawler
    }

    pub fn pace(&self) -> &Pace {
        &self.pace
    }

    pub fn is_at(&self, key: &str) -> bool {
        *self.host.key == *key
    }

    /// Follows a new verdict, keeping the place in the queue.
    pub fn set_pace(&mut self, pace: Pace) {
        if pace != self.pace {
            self.rejoin(pace);
        }
    }

    fn rejoin(&mut self, pace: Pace) {
        self.end_flight();
        let mut state = self.host.state.lock();
        self.withdraw(&mut state);
        self.pace = pace;
        let was_granted = self.is_granted();
        self.stage = enter(&mut state, self.ticket, &self.crawler, pace, was_granted);
        self.lease = None;
    }

    fn withdraw(&self, state: &mut State) {
        match self.stage {
            Stage::Waiting(_) if state.queue.leave(self.ticket).is_some() => {}
            Stage::Waiting(_) | Stage::Reserved => state.rate.release(&self.pace),
            Stage::Sent(_) => state.rate.finish(),
        }
    }

    pub fn is_granted(&self) -> bool {
        match &self.stage {
            Stage::Waiting(receiver) => *receiver.borrow() == WaiterState::Granted,
            _ => true,
        }
    }

    /// Waits for the slot, or with `warn_ahead` until shortly before it. Safe to cancel.
    pub async fn progress(&mut self, warn_ahead: bool) -> Progress {
        let Stage::Waiting(receiver) = &mut self.stage else { return Progress::Granted };
        loop {
            let due = match *receiver.borrow_and_update() {
                WaiterState::Granted => return Progress::Granted,
                WaiterState::Next(due) => Some(due),
                WaiterState::Behind => None,
            };
            let Some(due) = due else {
                // An error means that the sender is gone, which follows only a grant.
                _ = receiver.changed().await;
                continue;
            };
            let wake_at = if warn_ahead { due.checked_sub(DIAL_AHEAD).unwrap_or(due) } else { due };
            if wake_at > now()
                && tokio::time::timeout_at(wake_at.into(), receiver.changed()).await.is_ok()
            {
                continue;
            }
            if warn_ahead {
                return Progress::Soon;
            }
            self.host.state.lock().advance(now);
        }
    }

    /// How long until a request like this one could go. The queue adds `max_wait` at most,
    /// since by then everyone in it has been served or refused.
    pub fn retry_after(&self, max_wait: Duration) -> Duration {
        let (state, now) = (self.host.state.lock(), now());
        let first_slot = state.rate.earliest(&self.pace, now) - now;
        let others = state.queue.len().saturating_sub(1) as u32;
        first_slot
            + self.pace.longest().saturating_mul(others).min(max_wait.saturating_sub(first_slot))
    }

    /// The last step before sending: counts the request, and stores what a crash must not lose.
    pub async fn commit(&mut self, quota: Option<Quota>) -> Result<CommitOutcome, StoreError> {
        if !self.host.paces(&self.member) {
            tokio::time::sleep(RETRY_WHEN_MOVED).await;
        }
        let mut fleet_count = None;
        if let Some(fleet) = &self.host.fleet {
            // Boxed, so that a gate with no fleet does not carry its state in every request.
            match Box::pin(self.host.lease(fleet, &self.member, &self.pace, quota)).await {
                Leasing::Got(lease, count) => {
                    self.lease = Some(lease);
                    fleet_count = Some(count);
                }
                Leasing::DayUsedUp => return Ok(CommitOutcome::DayUsedUp),
                Leasing::Later => {}
            }
        }
        let mut stamp_is_stored = false;
        loop {
            let (write, reserved) = {
                let mut state = self.host.state.lock();
                let has_window = self.host.fleet.is_none()
                    || self.lease.as_ref().is_some_and(|it| now() < it.window.end);
                let is_paused = state.rate.pause.until.is_some_and(|until| until > now());
                if !has_window || is_paused || !self.host.paces(&self.member) {
                    drop(state);
                    self.rejoin(self.pace);
                    return Ok(CommitOutcome::Later);
                }
                if let Some(count) = fleet_count {
                    state.adopt_count(quota, count);
                }
                // In a fleet, the lease has counted it already.
                let quota = quota.filter(|_| fleet_count.is_none());
                let quota = quota.map(|quota| (quota, Timestamp::now()));
                match self.write_ahead(&mut state, quota, stamp_is_stored) {
                    Some(write) => (write, state.reserved),
                    None => {
                        if let Some((quota, wall)) = quota
                            && !state.rate.spend(quota, wall)
                        {
                            return Ok(CommitOutcome::DayUsedUp);
                        }
                        state.flights.push(InFlight {
                            ticket: self.ticket,
                            member: self.member.clone(),
                            pace: self.pace,
                            is_sent: false,
                            successors: Vec::new(),
                        });
                        return Ok(CommitOutcome::Go);
                    }
                }
            };
            match write.await {
                Ok(()) => self.host.state.lock().reserved_on_disk = reserved,
                Err(error) if quota.is_some() || self.pace.longest() > LONG_DELAY => {
                    return Err(error);
                }
                Err(error) => tracing::warn!("cannot store the pace of {}: {error}", self.host.key),
            }
            stamp_is_stored = true;
        }
    }

    /// Starts storing the stamp or a block of the daily count, if either must be on disk before sending.
    fn write_ahead(
        &self,
        state: &mut State,
        quota: Option<(Quota, Timestamp)>,
        stamp_is_stored: bool,
    ) -> Option<Pending<()>> {
        let longest = self.pace.longest();
        let needs_stamp =
            !stamp_is_stored && (longest > LONG_DELAY || !state.is_stored && !longest.is_zero());
        let reservation = quota.and_then(|(quota, wall)| {
            let sent = state.rate.count.on(wall);
            let block = (quota.limit / 100).clamp(1, 1000);
            let Quota { limit, day_ends } = quota;
            let needs_more =
                sent < limit && sent >= state.reserved_on_disk.on(wall) && wall < day_ends;
            needs_more.then_some(DayCount { sent: sent.saturating_add(block).min(limit), day_ends })
        });
        if !needs_stamp && reservation.is_none() {
            return None;
        }
        state.reserved = reservation.unwrap_or(state.reserved);
        for &(clock, delay) in self.pace.gaps().iter().filter(|(_, delay)| *delay > LONG_DELAY) {
            let stamp = state.rate.entry(clock);
            stamp.promised = Some(now() + STORE_AHEAD);
            stamp.delay = delay;
        }
        Some(self.host.save(state))
    }

    /// Uses the slot: the request has just been written, or its dial has failed.
    pub fn stamp(&mut self) {
        debug_assert!(self.is_granted());
        self.stage = Stage::Sent(now());
        match (&mut self.lease, &self.host.fleet) {
            (Some(lease), _) => lease.confirm(),
            (None, Some(fleet)) if fleet.is_up() => {
                fleet.stamp(&self.host.names(&self.member), &self.pace.numbered(), Duration::ZERO);
            }
            (None, _) => {}
        }
        self.in_each_limiter(|host, state| {
            let now = now();
            state.rate.stamp(&self.pace, now);
            if self.pace.longest() > LONG_DELAY {
                host.save(state).detach();
            }
            state.advance(|| now);
        });
    }

    /// Marks it as sent, and changes its own limiter and any that its host has moved to since the commit.
    fn in_each_limiter(&self, mut change: impl FnMut(&HostLimiter, &mut State)) {
        let mut state = self.host.state.lock();
        change(&self.host, &mut state);
        let Some(flight) = state.flight(self.ticket) else { return };
        flight.is_sent = true;
        let successors = flight.successors.clone();
        drop(state);
        successors.iter().for_each(|host| change(host, &mut host.state.lock()));
    }

    fn end_flight(&self) {
        let flight = self.host.state.lock().end_flight(self.ticket);
        for host in flight.iter().flat_map(|flight| &flight.successors) {
            let mut state = host.state.lock();
            match self.stage {
                Stage::Sent(_) => state.rate.finish(),
                _ => state.rate.release(&self.pace),
            }
            state.advance(now);
        }
    }

    /// Learns from the site's answer to `url`, an origin and a path. Returns the pause that it causes, if any.
    pub fn answered(
        &self,
        status: StatusCode,
        headers: &HeaderMap,
        url: (&str, &str),
        backoff: Duration,
    ) -> Option<Duration> {
        let Stage::Sent(sent_at) = self.stage else { return None };
        if !is_pushback(status) {
            self.in_each_limiter(|host, state| {
                if !status.is_server_error() && !state.rate.pause.backoff.is_zero() {
                    state.rate.pause.succeed(sent_at);
                    host.publish_pause_of(&self.member, state);
                }
            });
            return None;
        }
        let pushback = Pushback {
            sent_at,
            // Other gates compare it with theirs, so it has no seed.
            url_hash: xxh3_64(format!("{}{}", url.0, url.1).as_bytes()),
            retry_after: retry_after(headers, SystemTime::now()),
            first_backoff: backoff,
        };
        let now = now();
        let mut left = None;
        self.in_each_limiter(|host, state| {
            state.rate.pause.push_back(&pushback, now);
            left = state.rate.pause.left(now);
            if left.is_some() {
                host.publish_pause_of(&self.member, state);
                host.save(state).detach();
                state.advance(|| now);
            }
        });
        left
    }
}

/// Reserves a slot at once, or joins the queue. With `is_first`, its crawler goes to the front.
fn enter(
    state: &mut State,
    ticket: Ticket,
    crawler: &Arc<str>,
    pace: Pace,
    is_first: bool,
) -> Stage {
    let now = now();
    if state.queue.is_empty() && state.rate.due(&pace, now) == Some(now) {
        state.rate.reserve(&pace);
        return Stage::Reserved;
    }
    let (sender, receiver) = watch::channel(WaiterState::Behind);
    state.queue.join(ticket, crawler, pace, sender);
    if is_first {
        state.queue.set_rank(crawler, 0);
    }
    state.advance(|| now);
    Stage::Waiting(receiver)
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.end_flight();
        let mut state = self.host.state.lock();
        self.withdraw(&mut state);
        state.advance(now);
    }
}
