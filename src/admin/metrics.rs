//! `/metrics`. No label holds a host, and crawlers' names are bounded where they are counted.

use std::sync::atomic::Ordering::Relaxed;

use prometheus::{IntCounterVec, IntGaugeVec, Opts, Registry, Result, TextEncoder};

use super::Admin;
use crate::gate::Wait;
use crate::util::text::printable;

pub fn render(admin: &Admin) -> Result<String> {
    let snapshot = Snapshot(Registry::new_custom(Some("crawlgate".into()), None)?);
    snapshot.add_counts(admin)?;
    snapshot.add_gauges(admin)?;
    let families = [snapshot.0.gather(), admin.gate.metrics.registry.gather()].concat();
    TextEncoder::new().encode_to_string(&families)
}

/// The values that are kept elsewhere, and read for each scrape.
struct Snapshot(Registry);

impl Snapshot {
    fn counters(&self, name: &str, help: &str, labels: &[&str]) -> Result<IntCounterVec> {
        let family = IntCounterVec::new(Opts::new(name, help), labels)?;
        self.0.register(Box::new(family.clone())).map(|()| family)
    }

    fn counter(&self, name: &str, help: &str, count: u64) -> Result<()> {
        self.counters(name, help, &[])?.with_label_values::<&str>(&[]).inc_by(count);
        Ok(())
    }

    fn gauges(&self, name: &str, help: &str, labels: &[&str]) -> Result<IntGaugeVec> {
        let family = IntGaugeVec::new(Opts::new(name, help), labels)?;
        self.0.register(Box::new(family.clone())).map(|()| family)
    }

    fn add_counts(&self, admin: &Admin) -> Result<()> {
        let gate = &admin.gate;
        let labels = ["crawler", "decision", "reason"];
        let requests = self.counters("requests_total", "Requests that have ended.", &labels)?;
        for (crawler, summary) in gate.counts.summaries() {
            for (decision, reason, count) in summary.0 {
                let reason = reason.map_or("none", |it| it.name());
                let labels = [&*printable(&crawler), decision.name(), reason];
                requests.with_label_values(&labels).inc_by(count);
            }
        }
        let fetches =
            self.counters("robots_fetches_total", "Fetches of robots.txt.", &["outcome"])?;
        for (outcome, count) in gate.robots.fetches() {
            fetches.with_label_values(&[outcome]).inc_by(count);
        }
        let round_trips = gate.pacer.fleet.as_ref().map_or(0, |it| it.round_trips.load(Relaxed));
        let unrecorded = gate.journal.health.unrecorded.load(Relaxed) as u64;
        let help = "Calls to the cluster's server, but for heartbeats.";
        self.counter("cluster_round_trips_total", help, round_trips)?;
        let help = "Refusals that found the backlog overflowing.";
        self.counter("journal_unrecorded_total", help, unrecorded)
    }

    fn add_gauges(&self, admin: &Admin) -> Result<()> {
        let gate = &admin.gate;
        let build = self.gauges("build_info", "The version that is running.", &["version"])?;
        build.with_label_values(&[env!("CARGO_PKG_VERSION")]).set(1);
        let sizes = self.gauges("cache_size_bytes", "What the response cache holds.", &["tier"])?;
        for (tier, bytes) in ["memory", "disk"].into_iter().zip(gate.cache.sizes()) {
            sizes.with_label_values(&[tier]).set(bytes as i64);
        }
        let held =
            self.gauges("requests_held", "Clients' requests that are waiting.", &["cause"])?;
        Wait::ALL.iter().for_each(|it| held.with_label_values(&[it.name()]).set(0));
        gate.held()
            .iter()
            .for_each(|it| held.with_label_values(&[it.cause.name()]).add(it.count as i64));
        let load = gate.pacer.load();
        let health = &gate.journal.health;
        let has_other_ca =
            gate.pacer.fleet.as_ref().is_some_and(|it| it.has_other_ca.load(Relaxed));
        #[rustfmt::skip]
        let gauges = [
            ("queue_depth", "Requests waiting for a slot.", load.waiting),
            ("requests_in_flight", "Requests that hold a slot.", load.in_flight),
            ("hosts_tracked", "Hosts whose pace is remembered.", load.hosts),
            ("hosts_paused", "Sites that are paused.", load.paused),
            ("domains_denied", "Domains that `crawlgate deny` has stopped.", gate.denials().len() as u64),
            ("cluster_up", "Whether the cluster's server can be used. 1 with no cluster.", gate.pacer.cut_off().is_none().into()),
            ("cluster_ca_mismatch", "Whether another gate has a different CA.", has_other_ca.into()),
            ("journal_writable", "Whether the last write to the journal succeeded.", (!health.is_failing.load(Relaxed)).into()),
            ("journal_backlog_bytes", "Records that could not be written yet.", health.backlog_bytes.load(Relaxed) as u64),
            ("settings_loaded", "Whether the last reload succeeded.", gate.settings_error.lock().is_none().into()),
            ("ready", "Whether the gate can take requests.", admin.readiness_problems().is_empty().into()),
        ];
        for (name, help, value) in gauges {
            self.gauges(name, help, &[])?.with_label_values::<&str>(&[]).set(value as i64);
        }
        Ok(())
    }
}
