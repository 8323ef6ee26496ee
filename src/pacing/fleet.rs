//! Pacing in a fleet. A slot that this gate's own queue has granted must also get a lease from
//! Redis, and goes back to the front of the queue if it cannot yet.

use std::sync::Arc;
use std::time::{Duration, Instant};

use jiff::Timestamp;

use super::feedback::Feedback;
use super::limiter::{Limiter, State};
use super::rate::{DayCount, RateState};
use super::reservation::Reservation;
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

impl Limiter {
    /// The names that a request to `member` is booked under in Redis.
    ///
    /// Gates get new settings at different moments, so they may disagree on a host's key. They
    /// still agree on the host's own name, and on some pattern of a group whose key has changed.
    pub(super) fn names(&self, member: &str) -> Vec<String> {
        let mut names = vec![self.key.to_string()];
        if member != &*self.key {
            let settings = self.settings.load();
            let site = settings.shared_site(member).filter(|_| self.paces(member));
            let patterns = site.iter().flat_map(|site| &site.hosts).take(MAX_PATTERNS);
            names.push(member.into());
            names.extend(patterns.map(|it| it.0.clone()).filter(|it| it != member));
        }
        names
    }

    /// One host of this limiter. Any will do, since they share their records in Redis.
    pub(super) fn any_member<'a>(&'a self, state: &'a State) -> &'a str {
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

    pub(super) fn publish_pause_of(&self, member: &str, state: &State) {
        let pause = &state.rate.pause;
        if let Some(fleet) = &self.fleet {
            let left = pause.left(now()).unwrap_or_default();
            let cause = serde_json::to_string(&pause.cause).expect("plain data");
            let shared =
                SharedPause { left, backoff: pause.backoff, url_hash: pause.url_hash, cause };
            fleet.publish_pause(&self.key, &self.names(member), shared);
        }
    }

    /// If another gate has changed the site's feedback meanwhile, the two are merged and shared again.
    pub(super) fn share_feedback(self: &Arc<Self>, member: &str, state: &State) {
        let Some((fleet, feedback)) = self.fleet.as_ref().zip(state.rate.feedback.as_ref()) else {
            return;
        };
        let conflict =
            fleet.publish_feedback(&self.names(member), feedback.version, &feedback.to_json(now()));
        let (host, member) = (self.clone(), member.to_owned());
        tokio::spawn(async move {
            let Some(theirs) =
                conflict.await.and_then(|(text, age)| Feedback::from_json(&text, age, now()))
            else {
                return;
            };
            let mut state = host.state.lock();
            state.rate.feedback.get_or_insert_default().absorb(&theirs, now());
            host.share_feedback(&member, &state);
        });
    }

    /// Takes what other gates have learned of the site, if that is newer.
    fn adopt_feedback(&self, state: &mut State, text: &str, age: Duration) {
        let own_version = state.rate.feedback.as_ref().map_or(0, |it| it.version);
        if let Some(mut theirs) =
            Feedback::from_json(text, age, now()).filter(|it| it.version > own_version)
        {
            theirs.apply_factor(self.settings.load().pacing.latency_factor);
            state.rate.feedback = Some(theirs.into());
        }
    }
}

impl Feedback {
    fn to_json(&self, now: Instant) -> String {
        serde_json::to_string(&self.saved(now)).expect("plain data")
    }

    fn from_json(text: &str, age: Duration, now: Instant) -> Option<Self> {
        let saved =
            Some(text).filter(|it| !it.is_empty()).and_then(|it| serde_json::from_str(it).ok());
        Some(Self::restore(saved?, age, now))
    }
}

impl Reservation {
    /// Asks Redis for a lease. If one is granted, waits for its window to begin.
    pub(super) async fn lease(&self, fleet: &Arc<Fleet>, quota: Option<Quota>) -> Leasing {
        let (host, asked) = (&self.host, self.current_pace().0);
        let request = {
            let state = host.state.lock();
            let quota = quota.map(|it| {
                (it.limit, it.day_ends.as_second(), state.rate.count.on(Timestamp::now()))
            });
            LeaseRequest {
                names: host.names(&self.member),
                gaps: asked.numbered(),
                usual_gaps: self.pace.numbered(),
                max_in_flight: asked.max_in_flight,
                has_more: !state.queue.is_empty(),
                weight: state.queue.weight_with(&self.flow),
                pairing: self.pairing,
                quota,
            }
        };
        let offer = fleet.lease(request).await.unwrap_or(Offer::Wait(now() + RETRY_WHEN_AWAY));
        let (lease, count) = {
            let mut state = host.state.lock();
            match offer {
                Offer::Go { lease, ask_again, count, feedback: (text, age) } => {
                    host.adopt_feedback(&mut state, &text, age);
                    let slowed = state.rate.slowed(&self.pace, now());
                    // The lease is for a pace that another gate has found too quick.
                    if slowed.max_in_flight < asked.max_in_flight
                        || slowed.gaps().iter().zip(asked.gaps()).any(|(new, old)| new.1 > old.1)
                    {
                        return Leasing::Later;
                    }
                    state.rate.defer(&self.pace, ask_again);
                    (lease, count)
                }
                Offer::Wait(until) => {
                    state.rate.defer(&self.pace, until);
                    return Leasing::Later;
                }
                Offer::Spent(count) => {
                    state.adopt_count(quota, count);
                    return Leasing::DayUsedUp;
                }
            }
        };
        if lease.window.start > now() {
            tokio::time::sleep_until(lease.window.start.into()).await;
        }
        Leasing::Got(lease, count)
    }
}

impl Pacer {
    /// What is wrong, if there is a fleet and its server cannot be used.
    pub fn cut_off(&self) -> Option<Unavailable> {
        self.fleet.as_ref()?.check().err()
    }

    /// Sends this gate's pauses, feedback and counts to Redis, which may have lost them.
    pub fn publish_all(&self) {
        let Some(fleet) = &self.fleet else { return };
        for host in self.all() {
            let state = host.state.lock();
            if state.rate.pause.left(now()).is_some() {
                host.publish_pause_of(host.any_member(&state), &state);
            }
            // If Redis has its own, that is at least as new.
            if let Some(feedback) = &state.rate.feedback {
                let names = host.names(host.any_member(&state));
                fleet.offer_feedback(&names, feedback.version, &feedback.to_json(now()));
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
            if pause.extend(now + shared.left) {
                pause.cause = serde_json::from_str(&shared.cause).unwrap_or_default();
            }
            host.save(&mut state).detach();
            state.advance(|| now);
        }
    }
}
