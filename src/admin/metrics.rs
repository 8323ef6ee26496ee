//! Prometheus's text format. The counts are kept where they arise, and only read here.
//! No label holds a host, and crawlers' names are bounded where they are counted.

use std::fmt::{Display, Write};
use std::sync::atomic::Ordering::Relaxed;

use super::Admin;
use crate::cache::Outcome;
use crate::metrics::{BUCKET_MILLIS, Histogram};
use crate::util::text::printable;

#[derive(Default)]
struct Exposition {
    text: String,
    family: &'static str,
}

impl Exposition {
    fn family(&mut self, kind: &str, name: &'static str, help: &str) -> &mut Self {
        self.family = name;
        _ = writeln!(self.text, "# HELP crawlgate_{name} {help}\n# TYPE crawlgate_{name} {kind}");
        self
    }

    fn sample(&mut self, suffix: &str, labels: &[(&str, &str)], value: impl Display) {
        let label = |(name, value): &(&str, &str)| {
            format!("{name}=\"{}\"", printable(value).replace('\\', r"\\").replace('"', "\\\""))
        };
        let labels = labels.iter().map(label).collect::<Vec<_>>().join(",");
        let labels = if labels.is_empty() { labels } else { format!("{{{labels}}}") };
        _ = writeln!(self.text, "crawlgate_{}{suffix}{labels} {value}", self.family);
    }

    fn gauge(&mut self, name: &'static str, help: &str, value: impl Display) {
        self.family("gauge", name, help).sample("", &[], value);
    }

    fn histogram(&mut self, name: &'static str, help: &str, histogram: &Histogram) {
        self.family("histogram", name, help);
        let ends = BUCKET_MILLIS
            .iter()
            .map(|&millis| (millis as f64 / 1000.0).to_string())
            .chain(["+Inf".into()]);
        let mut count = 0;
        for (end, so_far) in ends.zip(histogram.cumulative()) {
            self.sample("_bucket", &[("le", &end)], so_far);
            count = so_far;
        }
        self.sample("_sum", &[], histogram.total().as_secs_f64());
        self.sample("_count", &[], count);
    }
}

pub fn render(admin: &Admin) -> String {
    let (gate, policy, mut out) = (&admin.gate, admin.gate.policy(), Exposition::default());
    out.family("gauge", "build_info", "The version that is running.").sample(
        "",
        &[("version", env!("CARGO_PKG_VERSION"))],
        1,
    );
    out.family("counter", "requests_total", "Requests that have ended.");
    for (crawler, summary) in gate.counts.summaries() {
        for (decision, reason, count) in summary.0 {
            out.sample(
                "",
                &[
                    ("crawler", &crawler),
                    ("decision", decision.name()),
                    ("reason", reason.map_or("none", |it| it.name())),
                ],
                count,
            );
        }
    }
    out.histogram("wait_seconds", "How long requests waited for a slot.", &gate.metrics.wait);
    out.histogram(
        "origin_latency_seconds",
        "From sending a request to the head of its answer.",
        &gate.metrics.origin_latency,
    );

    let load = policy.pacer.load();
    out.gauge("queue_depth", "Requests waiting for a slot.", load.waiting);
    out.gauge("requests_in_flight", "Requests that hold a slot.", load.in_flight);
    out.gauge("hosts_tracked", "Hosts whose pace is remembered.", load.hosts);
    out.gauge("hosts_paused", "Hosts paused after a 429 or 503.", load.paused);

    out.family("counter", "robots_fetches_total", "Fetches of robots.txt.");
    for (outcome, count) in policy.robots.fetches() {
        out.sample("", &[("outcome", outcome)], count);
    }

    out.family(
        "counter",
        "cache_requests_total",
        "Requests by what the response cache did for them.",
    );
    for (outcome, count) in Outcome::ALL.iter().zip(&gate.metrics.cache) {
        out.sample("", &[("outcome", outcome.name())], count.load(Relaxed));
    }
    out.family("counter", "cache_spared_bytes_total", "Bodies served from the cache.").sample(
        "",
        &[],
        gate.metrics.spared_bytes.load(Relaxed),
    );
    out.family("gauge", "cache_size_bytes", "What the response cache holds.");
    for (tier, bytes) in ["memory", "disk"].into_iter().zip(gate.cache.sizes()) {
        out.sample("", &[("tier", tier)], bytes);
    }

    let fleet = policy.pacer.fleet.as_deref();
    out.gauge(
        "cluster_up",
        "Whether the cluster's server can be used. 1 with no cluster.",
        u8::from(policy.pacer.cut_off().is_none()),
    );
    out.gauge(
        "cluster_ca_mismatch",
        "Whether another gate has a different CA.",
        u8::from(fleet.is_some_and(|it| it.has_other_ca.load(Relaxed))),
    );
    out.family(
        "counter",
        "cluster_round_trips_total",
        "Calls to the cluster's server, but for heartbeats.",
    )
    .sample("", &[], fleet.map_or(0, |it| it.round_trips.load(Relaxed)));

    let health = &gate.journal.health;
    out.gauge(
        "journal_writable",
        "Whether the last write to the journal succeeded.",
        u8::from(!health.is_failing.load(Relaxed)),
    );
    out.gauge(
        "journal_backlog_bytes",
        "Records that could not be written yet.",
        health.backlog_bytes.load(Relaxed),
    );
    out.family(
        "counter",
        "journal_unrecorded_total",
        "Refusals that found the backlog overflowing.",
    )
    .sample("", &[], health.unrecorded.load(Relaxed));
    out.gauge(
        "settings_loaded",
        "Whether the last reload succeeded.",
        u8::from(gate.settings_error.lock().is_none()),
    );
    out.gauge(
        "ready",
        "Whether the gate can take requests.",
        u8::from(admin.obstacles().is_empty()),
    );
    out.text
}
