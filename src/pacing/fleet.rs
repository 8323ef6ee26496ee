//! Pacing in a fleet. A turn that this gate's own queue has granted must also get a lease from
//! the cluster, and goes back to the front of the queue if it cannot yet.

use std::sync::Arc;
use std::time::{Duration, Instant};

use jiff::Timestamp;

use super::ledger::DayCount;
use super::pacer::{Host, State};
use super::{Pace, Pacer, Quota, now};
use crate::cluster::{Ask, Cluster, Lease, Offer, SharedPause};

const RETRY_WHEN_AWAY: Duration = Duration::from_millis(250);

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
            self.ledger.count =
                DayCount { sent: count.max(self.ledger.count.on(Timestamp::now())), day_ends };
        }
    }
}

impl Host {
    /// Returns when the lease's window has begun.
    pub(super) async fn lease(
        &self,
        cluster: &Arc<Cluster>,
        pace: &Pace,
        quota: Option<Quota>,
    ) -> Leasing {
        let ask = {
            let state = self.state.lock();
            let quota = quota.map(|it| {
                (it.limit, it.day_ends.as_second(), state.ledger.count.on(Timestamp::now()))
            });
            Ask {
                key: &self.key,
                gaps: pace.numbered(),
                max_in_flight: pace.max_in_flight,
                has_more: !state.queue.is_empty(),
                quota,
            }
        };
        let defer = |until: Instant| self.state.lock().ledger.defer(pace, until);
        match cluster.lease(ask).await.unwrap_or(Offer::Wait(now() + RETRY_WHEN_AWAY)) {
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

    pub(super) fn publish_pause(&self, state: &State) {
        let pause = &state.ledger.pause;
        if let Some(cluster) = &self.cluster {
            let left = pause.left(now()).unwrap_or_default();
            cluster.publish_pause(
                &self.key,
                SharedPause { left, backoff: pause.backoff, url_hash: pause.url_hash },
            );
        }
    }
}

impl Pacer {
    /// Whether there is a cluster, and it cannot be reached.
    pub fn is_cut_off(&self) -> bool {
        self.cluster.as_ref().is_some_and(|cluster| !cluster.is_up())
    }

    /// Tells a server that may have lost them this gate's pauses and counts.
    pub fn publish_all(&self) {
        let Some(cluster) = &self.cluster else { return };
        for host in self.all() {
            let state = host.state.lock();
            if state.ledger.pause.left(now()).is_some() {
                host.publish_pause(&state);
            }
            if let sent @ 1.. = state.ledger.count.on(Timestamp::now()) {
                cluster.publish_count(&host.key, state.ledger.count.day_ends.as_second(), sent);
            }
        }
    }

    /// Takes on what some gate has heard from a site, so that backoff goes on from there.
    pub fn adopt_pause(&self, key: &str, shared: SharedPause) {
        let (host, now) = (self.host(key), now());
        let mut state = host.state.lock();
        let pause = &mut state.ledger.pause;
        (pause.backoff, pause.url_hash) = (shared.backoff, shared.url_hash);
        if !shared.left.is_zero() {
            pause.began = if pause.left(now).is_some() { pause.began } else { Some(now) };
            pause.until = pause.until.max(Some(now + shared.left));
            host.save(&mut state).detach();
            state.advance(|| now);
        }
    }
}
