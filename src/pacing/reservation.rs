//! One request's place in one queue, and then its slot. Dropping it at any point frees what it holds.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use jiff::Timestamp;
use tokio::sync::watch;

use super::fleet::Leasing;
use super::limiter::{InFlight, Limiter, State};
use super::queue::{FAR_OFF, Ticket, WaiterState};
use super::rate::{DayCount, LONG_DELAY};
use super::{Answer, Flow, Pace, Paused, Quota, Slowdown, now};
use crate::fleet::{Lease, Pairing};
use crate::store::{Pending, StoreError};
use crate::upstream::Throttle;

/// How long before its slot the next waiter may dial.
pub const DIAL_AHEAD: Duration = Duration::from_millis(250);
/// How far ahead a stamp is stored, to cover the time from storing to sending.
const STORE_AHEAD: Duration = Duration::from_secs(2);
/// Between a regrouping and the new settings coming into force, a request can only try again.
const RETRY_WHEN_MOVED: Duration = Duration::from_millis(10);

pub struct Reservation {
    pub(super) host: Arc<Limiter>,
    /// The name of the site that it is for, which is the key unless the pace is shared.
    pub(super) member: Arc<str>,
    pub(super) flow: Flow,
    pub(super) pace: Pace,
    /// The longest gap in force when it was committed.
    gap: Duration,
    /// Set at a domain.
    pub(super) pairing: Option<Pairing>,
    pub(super) ticket: Ticket,
    stage: Stage,
    /// Whether its commit has added to the day's count.
    is_counted: bool,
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
    /// The slot has moved far off.
    Postponed,
}

#[derive(Debug, PartialEq)]
pub enum CommitOutcome {
    Go,
    /// The site has asked for a wait, another gate goes first, or its host has a new key, so it is waiting again.
    Later,
    DayUsedUp,
}

impl Reservation {
    /// With an `old_ticket`, it gets back a place at the front that it had given up.
    pub(super) fn new(
        host: Arc<Limiter>,
        member: Arc<str>,
        flow: &Flow,
        pace: Pace,
        pairing: Option<Pairing>,
        old_ticket: Option<Ticket>,
    ) -> Self {
        let mut state = host.state.lock();
        let ticket = old_ticket.unwrap_or_else(|| state.queue.ticket());
        let shares_slot =
            matches!(pairing, Some(Pairing::Page(own)) if state.after_robots_txt == Some(own));
        let stage = if shares_slot && !state.rate.is_reserved() {
            state.after_robots_txt = None;
            state.rate.reserve(&pace);
            Stage::Reserved
        } else {
            enter(&mut state, ticket, flow, pace, old_ticket.is_some())
        };
        drop(state);
        let (flow, gap) = (flow.clone(), Duration::ZERO);
        Self {
            host,
            member,
            flow,
            pace,
            gap,
            pairing,
            ticket,
            stage,
            is_counted: false,
            lease: None,
        }
    }

    pub fn gap(&self) -> Duration {
        self.gap
    }

    /// Its pace as things stand, and why that is slower than its own, if it is.
    pub fn current_pace(&self) -> (Pace, Option<Slowdown>) {
        self.host.state.lock().rate.slowed_and_why(&self.pace, now())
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

    /// False if it has a lease from Redis, and is too late for that lease's window.
    pub(super) fn is_in_time(&self) -> bool {
        self.lease.as_ref().is_none_or(|it| now() < it.window.end)
    }

    /// Takes back a commit.
    pub(super) fn roll_back(&mut self) {
        self.rejoin(self.pace);
    }

    fn rejoin(&mut self, pace: Pace) {
        self.end_flight();
        let mut state = self.host.state.lock();
        self.withdraw(&mut state);
        self.is_counted = false;
        self.pace = pace;
        let was_granted = self.is_granted();
        self.stage = enter(&mut state, self.ticket, &self.flow, pace, was_granted);
        self.lease = None;
    }

    fn withdraw(&self, state: &mut State) {
        match self.stage {
            Stage::Waiting(_) if state.queue.leave(self.ticket).is_some() => {}
            Stage::Waiting(_) | Stage::Reserved => state.rate.release(&self.pace),
            Stage::Sent(_) => return state.rate.finish(),
        }
        state.rate.count.sent = state.rate.count.sent.saturating_sub(self.is_counted.into());
    }

    pub fn is_granted(&self) -> bool {
        match &self.stage {
            Stage::Waiting(receiver) => *receiver.borrow() == WaiterState::Granted,
            _ => true,
        }
    }

    /// Waits for the slot, or with `warn_ahead` until shortly before it. Safe to cancel.
    pub async fn progress(&mut self, warn_ahead: bool) -> Progress {
        let mut has_news = false;
        loop {
            if has_news && !self.is_granted() && self.time_to_slot() > FAR_OFF {
                return Progress::Postponed;
            }
            has_news = true;
            let Stage::Waiting(receiver) = &mut self.stage else { return Progress::Granted };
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

    /// How long until the next slot, whoever gets it.
    pub fn time_to_slot(&self) -> Duration {
        let now = now();
        self.host.state.lock().rate.earliest(&self.pace, now) - now
    }

    /// How long until a request like this one could go. The queue adds `max_wait` at most,
    /// since by then everyone in it has been served or refused.
    pub fn retry_after(&self, max_wait: Duration) -> Duration {
        let (first_slot, gap) = (self.time_to_slot(), self.current_pace().0.longest());
        let others = self.host.state.lock().queue.len().saturating_sub(1) as u32;
        first_slot + gap.saturating_mul(others).min(max_wait.saturating_sub(first_slot))
    }

    /// The last step before sending: counts the request, and stores what a crash must not lose.
    pub async fn commit(&mut self, quota: Option<Quota>) -> Result<CommitOutcome, StoreError> {
        if !self.host.paces(&self.member) {
            tokio::time::sleep(RETRY_WHEN_MOVED).await;
        }
        let mut fleet_count = None;
        // While Redis is away only robots.txt is fetched, and each gate paces that by itself.
        let fleet = self.host.fleet.as_ref().filter(|it| !self.host.is_domain() || it.is_up());
        let needs_lease = fleet.is_some();
        if let Some(fleet) = fleet {
            // Boxed, so that a gate with no fleet does not carry its state in every request.
            match Box::pin(self.lease(fleet, quota)).await {
                Leasing::Got(lease, count) => {
                    self.lease = Some(lease);
                    fleet_count = Some(count);
                }
                Leasing::DayUsedUp => return Ok(CommitOutcome::DayUsedUp),
                Leasing::Later => {}
            }
        }
        let (has_quota, mut stamp_is_stored) = (quota.is_some(), false);
        loop {
            let (write, reserved) = {
                let mut state = self.host.state.lock();
                let has_window = !needs_lease || self.lease.is_some() && self.is_in_time();
                if !has_window
                    || state.rate.is_held_back(&self.pace, now)
                    || !self.host.paces(&self.member)
                {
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
                        self.is_counted = has_quota;
                        self.gap = match &state.rate.feedback {
                            Some(feedback) => feedback.slow(self.pace, now()).longest(),
                            None => self.pace.longest(),
                        };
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

    /// For a count, which has a queue only while Redis has said to wait.
    pub async fn commit_when_granted(
        &mut self,
        quota: Option<Quota>,
    ) -> Result<CommitOutcome, StoreError> {
        if self.is_granted() {
            return self.commit(quota).await;
        }
        self.progress(false).await;
        Ok(CommitOutcome::Later)
    }

    /// Starts storing the stamp or a block of the daily count, if either must be on disk before sending.
    fn write_ahead(
        &self,
        state: &mut State,
        quota: Option<(Quota, Timestamp)>,
        stamp_is_stored: bool,
    ) -> Option<Pending<()>> {
        let longest = self.pace.longest();
        let needs_row = !state.is_stored && !longest.is_zero() && self.host.is_site();
        let needs_stamp = !stamp_is_stored && (longest > LONG_DELAY || needs_row);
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
        let robots_txt_of = self.pairing.and_then(Pairing::robots_txt);
        match (&mut self.lease, &self.host.fleet) {
            (Some(lease), _) => lease.confirm(robots_txt_of, self.host.is_site()),
            (None, Some(fleet)) if fleet.is_up() => {
                fleet.stamp(&self.host.names(&self.member), &self.pace.numbered(), Duration::ZERO);
            }
            (None, _) => {}
        }
        self.in_each_limiter(|host, state| {
            let now = now();
            state.rate.stamp(&self.pace, now);
            state.after_robots_txt = robots_txt_of;
            if self.pace.longest() > LONG_DELAY {
                host.save(state).detach();
            }
            state.advance(|| now);
        });
    }

    /// Marks it as sent, and changes its own limiter and any that its host has moved to since the commit.
    fn in_each_limiter(&self, mut change: impl FnMut(&Arc<Limiter>, &mut State)) {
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

    pub fn sent_at(&self) -> Option<Instant> {
        if let Stage::Sent(at) = self.stage { Some(at) } else { None }
    }

    /// Learns from the site's answer.
    pub fn answered(&self, answer: &Answer) -> Option<Paused> {
        let (sent_at, mut paused) = (self.sent_at()?, None);
        self.in_each_limiter(|host, state| {
            paused = host.learn(state, &self.member, answer, sent_at);
        });
        paused
    }

    /// For the answer's body. All of a site's transfers share its bandwidth.
    pub fn throttle(&self, bytes_per_second: u64) -> Throttle {
        let (host, member) = (self.host.clone(), self.member.clone());
        let book = move |time| {
            let (host, member) = (host.clone(), member.clone());
            async move { tokio::time::sleep_until(host.book(&member, time).await.into()).await }
                .boxed()
        };
        Throttle::new(bytes_per_second, Box::new(book))
    }
}

/// Reserves a slot at once, or joins the queue. With `is_first`, its crawler goes to the front.
fn enter(state: &mut State, ticket: Ticket, flow: &Flow, pace: Pace, is_first: bool) -> Stage {
    let now = now();
    if state.queue.is_empty() && state.rate.due(&pace, now) == Some(now) {
        state.rate.reserve(&pace);
        return Stage::Reserved;
    }
    let (sender, receiver) = watch::channel(WaiterState::Behind);
    state.queue.join(ticket, flow, pace, sender);
    if is_first {
        state.queue.put_first(flow);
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
