//! The metrics that are updated on every request. The admin listener reads the rest when it is scraped.

use prometheus::{Histogram, HistogramOpts, IntCounter, IntCounterVec, Opts, Registry};

use crate::cache::Outcome;
use crate::pacing::CauseKind;

const BUCKET_SECONDS: [f64; 12] =
    [0.001, 0.01, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 15.0, 60.0, 300.0];

pub struct Metrics {
    pub registry: Registry,
    pub wait: Histogram,
    pub origin_latency: Histogram,
    /// In the order of `Outcome::ALL`.
    pub cache: [IntCounter; 4],
    pub spared_bytes: IntCounter,
    /// In the order of `CauseKind::ALL`.
    pub pauses: [IntCounter; CauseKind::ALL.len()],
}

impl Default for Metrics {
    fn default() -> Self {
        Self::register().expect("the names are valid and distinct")
    }
}

impl Metrics {
    fn register() -> prometheus::Result<Self> {
        let registry = Registry::new_custom(Some("crawlgate".into()), None)?;
        let histogram = |name, help| {
            let options = HistogramOpts::new(name, help).buckets(BUCKET_SECONDS.into());
            let histogram = Histogram::with_opts(options)?;
            registry.register(Box::new(histogram.clone())).map(|()| histogram)
        };
        let cache =
            Opts::new("cache_requests_total", "Requests by what the response cache did for them.");
        let cache = IntCounterVec::new(cache, &["outcome"])?;
        let spared_bytes =
            IntCounter::new("cache_spared_bytes_total", "Bodies served from the cache.")?;
        let pauses = Opts::new("pauses_total", "Answers that paused their site.");
        let pauses = IntCounterVec::new(pauses, &["cause"])?;
        registry.register(Box::new(pauses.clone()))?;
        registry.register(Box::new(cache.clone()))?;
        registry.register(Box::new(spared_bytes.clone()))?;
        Ok(Self {
            wait: histogram("wait_seconds", "How long requests waited for a slot.")?,
            origin_latency: histogram(
                "origin_latency_seconds",
                "From sending a request to the head of its answer.",
            )?,
            cache: Outcome::ALL.map(|outcome| cache.with_label_values(&[outcome.name()])),
            spared_bytes,
            pauses: CauseKind::ALL.map(|kind| pauses.with_label_values(&[kind.name()])),
            registry,
        })
    }
}
