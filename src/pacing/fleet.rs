//! Pacing in a fleet. A slot that this gate's own queue has granted must also get a lease from
//! Redis, and goes back to the front of the queue if it cannot yet.

use std::sync::Arc;
use std::time::{Duration, Instant};

use jiff::Timestamp;

use super::pacer::{HostLimiter, State};
use super::rate::{DayCount, RateState};
use super::{Pace, Pacer, Quota, now};
use crate::fleet::{Fleet, Lease, LeaseRequest, Offer, SharedPause, Unavailable};

const RETRY_WHEN_AWAY: Duration = Duration::from_millis(250);
/// How many of a group's patterns its requests are booked under. One in common is enough.
const MAX_PATTERNS: usize = 16;

pub(super) enum Leasing {
    Got(Box<Lease>, u32),
    Later,
    DayUsedUp,
}

impl Pace {
    pub(super) fn numbered(&self) -> Vec<(u64, Duration)> {
        self.gaps().iter().map(|&(clock, delay)| (clock.number(), delay)).collect()
    }
}

impl State {
    pub(super) fn adopt_count(&mut self, quota: Option<Quota>, count: u32) {
        if let Some(Quota { day_ends, .. }) = quota {
            self.rate.count =
                DayCount { sent: count.max(self.rate.count.on(Timestamp::now())), day_ends };
        }
    }
}

impl HostLimiter {
    /// The names that a request to `member` is booked under in Redis.
    ///
    /// Gates get new settings at different moments, so they may disagree on a host's key. They
    /// still agree on the host's own name, and on some pattern of a group whose key has changed.
    pub(super) fn names(&self, member: &str) -> Vec<String> {
        let mut names = vec![self.key.to_string()];
        if member != &*self.key {
            let settings = self.settings.load();
            let site = settings.site(member).filter(|site| site.shared_key() == Some(&self.key));
            let patterns = site.iter().flat_map(|site| &site.hosts).take(MAX_PATTERNS);
            names.push(member.into());
            names.extend(patterns.map(|it| it.0.clone()).filter(|it| it != member));
        }
        names
    }

    /// One host of this limiter. Any will do, since they share their records in Redis.
    fn any_member<'a>(&'a self, state: &'a State) -> &'a str {
        state.members.first().map_or(&self.key, String::as_str)
    }

    /// Tells the fleet of the stamps that `member` brings from another key.
    pub(super) fn publish_stamps(&self, member: &str, rate: &RateState) {
        let Some(fleet) = &self.fleet else { return };
        for stamp in &rate.clocks {
            // Even one whose delay has passed, since the new key may have a longer delay.
            if let Some(at) = stamp.at {
                let ago = now().saturating_duration_since(at);
                fleet.stamp(&self.names(member), &[(stamp.clock.number(), stamp.delay)], ago);
            }
        }
    }

    /// Asks Redis for a lease. If one is granted, waits for its window to begin.
    pub(super) async fn lease(
        &self,
        fleet: &Arc<Fleet>,
        member: &str,
        pace: &Pace,
        quota: Option<Quota>,
    ) -> Leasing {
        let ask = {
            let state = self.state.lock();
            let quota = quota.map(|it| {
                (it.limit, it.day_ends.as_second(), state.rate.count.on(Timestamp::now()))
            });
            LeaseRequest {
                names: self.names(member),
                gaps: pace.numbered(),
                max_in_flight: pace.max_in_flight,
                has_more: !state.queue.is_empty(),
                quota,
            }
        };
        let defer = |until: Instant| self.state.lock().rate.defer(pace, until);
        match fleet.lease(ask).await.unwrap_or(Offer::Wait(now() + RETRY_WHEN_AWAY)) {
            Offer::Go(lease, ask_again, count) => {
                defer(ask_again);
                if lease.window.start > now() {
                    tokio::time::sleep_until(lease.window.start.into()).await;
                }
                Leasing::Got(lease.into(), count)
            }
            Offer::Wait(until) => {
                defer(until);
                Leasing::Later
            }
            Offer::Spent(count) => {
                self.state.lock().adopt_count(quota, count);
                Leasing::DayUsedUp
            }
        }
    }

    pub(super) fn publish_pause_of(&self, member: &str, state: &State) {
        let pause = &state.rate.pause;
        if let Some(fleet) = &self.fleet {
            let left = pause.left(now()).unwrap_or_default();
            let shared = SharedPause { left, backoff: pause.backoff, url_hash: pause.url_hash };
            fleet.publish_pause(&self.key, &self.names(member), shared);
        }
    }
}

impl Pacer {
    /// What is wrong, if there is a fleet and its server cannot be used.
    pub fn cut_off(&self) -> Option<Unavailable> {
        self.fleet.as_ref()?.check().err()
    }

    /// Sends this gate's pauses and counts to Redis, which may have lost them.
    pub fn publish_all(&self) {
        let Some(fleet) = &self.fleet else { return };
        for host in self.all() {
            let state = host.state.lock();
            if state.rate.pause.left(now()).is_some() {
                host.publish_pause_of(host.any_member(&state), &state);
            }
            if let sent @ 1.. = state.rate.count.on(Timestamp::now()) {
                let names = host.names(host.any_member(&state));
                fleet.publish_count(&names, state.rate.count.day_ends.as_second(), sent);
            }
        }
    }

    /// Applies another gate's pause, so that the backoff goes on from there.
    pub fn adopt_pause(&self, key: &str, shared: SharedPause) {
        let (host, now) = (self.host(key), now());
        let mut state = host.state.lock();
        let pause = &mut state.rate.pause;
        pause.backoff = shared.backoff;
        pause.url_hash = shared.url_hash;
        if !shared.left.is_zero() {
            pause.began = if pause.left(now).is_some() { pause.began } else { Some(now) };
            pause.until = pause.until.max(Some(now + shared.left));
            host.save(&mut state).detach();
            state.advance(|| now);
        }
    }
}
