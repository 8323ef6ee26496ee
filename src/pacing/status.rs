//! What the pacer can show of itself.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use serde::Serialize;

use super::limiter::State;
use super::{Cause, Clock, Pace, Pacer, Slowdown, now};
use crate::target::site_name;

const MAX_PAUSES_LISTED: usize = 50;

/// Times are in seconds.
#[derive(Debug, Default, Serialize)]
pub struct HostState {
    /// The longest that was in force for any of its clocks.
    pub delay: Option<f64>,
    pub waiting: u64,
    pub in_flight: u64,
    pub paused_for: Option<f64>,
    pub paused_until: Option<Timestamp>,
    pub paused_by: Option<Arc<Cause>>,
    pub idle_for: Option<f64>,
}

/// Over all hosts.
#[derive(Debug, Default, Serialize)]
pub struct Load {
    pub hosts: u64,
    pub paused: u64,
    /// The first few of those, each by the name of one of its hosts.
    #[serde(skip)]
    pub pauses: Vec<(String, HostState)>,
    pub waiting: u64,
    pub in_flight: u64,
}

impl State {
    fn status(&self, now: std::time::Instant) -> HostState {
        let stamps = || self.rate.clocks.iter().filter_map(|stamp| Some((stamp.at?, stamp.delay)));
        let slowed =
            |delay| self.rate.slowed(&Pace::new(1).with(Clock::OPERATOR, delay), now).longest();
        let pause = &self.rate.pause;
        HostState {
            delay: stamps().map(|(_, delay)| delay).max().map(|it| slowed(it).as_secs_f64()),
            waiting: self.queue.len() as u64,
            in_flight: self.rate.in_flight.into(),
            paused_for: pause.left(now).map(|it| it.as_secs_f64()),
            paused_until: pause.left(now).and_then(|it| Timestamp::now().checked_add(it).ok()),
            paused_by: pause.left(now).and_then(|_| pause.cause.clone()),
            idle_for: stamps().max().map(|(at, _)| now.saturating_duration_since(at).as_secs_f64()),
        }
    }
}

impl Pacer {
    pub fn knows(&self, key: &str) -> bool {
        self.known(key).is_some()
    }

    pub fn state_of(&self, key: &str) -> HostState {
        self.known(key).map(|host| host.state.lock().status(now())).unwrap_or_default()
    }

    /// A pace as the site's answers have slowed it, and how long its clocks rule a request out.
    pub fn next_slot(&self, key: &str, pace: Pace) -> ((Pace, Option<Slowdown>), Duration) {
        let Some(host) = self.known(key) else { return ((pace, None), Duration::ZERO) };
        let (rate, now) = (&host.state.lock().rate, now());
        (rate.slowed_and_why(&pace, now), rate.earliest(&pace, now).saturating_duration_since(now))
    }

    /// Every site that it remembers, with those that share a pace listed one by one.
    pub fn hosts(&self) -> Vec<Arc<str>> {
        let mut names = Vec::new();
        for host in self.sites() {
            names.extend(host.state.lock().members.iter().map(|name| Arc::from(name.as_str())));
            // Version 0.1 paced a `www.` under its own name.
            let is_current = !host.is_shared() && site_name(&host.key) == &*host.key;
            names.extend(is_current.then(|| host.key.clone()));
        }
        names
    }

    pub fn load(&self) -> Load {
        let now = now();
        let mut load = Load::default();
        for host in self.sites() {
            let status = host.state.lock().status(now);
            load.hosts += 1;
            load.paused += u64::from(status.paused_for.is_some());
            load.waiting += status.waiting;
            load.in_flight += status.in_flight;
            if status.paused_for.is_some() && load.pauses.len() < MAX_PAUSES_LISTED {
                let member = host.state.lock().members.iter().next().map(ToString::to_string);
                load.pauses.push((member.unwrap_or_else(|| host.key.to_string()), status));
            }
        }
        load
    }
}
