//! Measurements that are cheap enough to take on every request.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

/// The upper ends of the buckets. One more takes whatever is longer.
pub const BUCKET_MILLIS: [u64; 12] =
    [1, 10, 50, 100, 250, 500, 1000, 2500, 5000, 15_000, 60_000, 300_000];

#[derive(Default)]
pub struct Histogram {
    buckets: [AtomicU64; BUCKET_MILLIS.len() + 1],
    total_micros: AtomicU64,
}

impl Histogram {
    pub fn observe(&self, time: Duration) {
        let micros = time.as_micros() as u64;
        self.buckets[BUCKET_MILLIS.partition_point(|&end| end * 1000 < micros)]
            .fetch_add(1, Relaxed);
        self.total_micros.fetch_add(micros, Relaxed);
    }

    /// The count in each bucket and all those below it.
    pub fn cumulative(&self) -> impl Iterator<Item = u64> {
        self.buckets.iter().scan(0, |below, bucket| {
            *below += bucket.load(Relaxed);
            Some(*below)
        })
    }

    pub fn total(&self) -> Duration {
        Duration::from_micros(self.total_micros.load(Relaxed))
    }
}

#[derive(Default)]
pub struct Metrics {
    /// From a request's arrival in a queue to its end there.
    pub wait: Histogram,
    /// From sending a request to the head of its answer.
    pub origin_latency: Histogram,
    /// By the cache's outcome.
    pub cache: [AtomicU64; 4],
    /// Sent to clients from the cache, and so not by a site.
    pub spared_bytes: AtomicU64,
}
