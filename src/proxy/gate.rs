//! What every connection shares.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Context, Result};
use arc_swap::ArcSwap;
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use super::refusal_log::RefusalLog;
use crate::cache::Cache;
use crate::fleet::Event;
use crate::journal::{CrawlerCounts, Decision, Journal, JournalBuffer, Record};
use crate::metrics::Metrics;
use crate::policy::{Bursts, Policy};
use crate::store::{Store, Traffic};
use crate::target::Host;
use crate::tls::CertCache;
use crate::util::descriptors;
use crate::util::text::format_duration;

const MAX_CONNECTIONS: usize = 100_000;

pub struct Gate {
    /// Empty unless it is one of a fleet.
    pub name: String,
    pub started_at: Timestamp,
    pub(super) policy: ArcSwap<Policy>,
    pub certificates: CertCache,
    pub journal: Arc<Journal>,
    pub store: Store,
    pub cache: Arc<Cache>,
    pub counts: CrawlerCounts,
    pub metrics: Metrics,
    pub refusal_log: RefusalLog,
    /// Why the last reload failed, if it did.
    pub settings_error: Mutex<Option<String>>,
    pub(super) bursts: Bursts,
    /// One for each client connection.
    pub(super) connection_permits: Arc<Semaphore>,
    /// For what the operator does.
    buffer: Arc<JournalBuffer>,
    traffic_stored: Mutex<Traffic>,
}

impl Gate {
    pub fn new(
        policy: Policy,
        certificates: CertCache,
        journal: Arc<Journal>,
        store: Store,
        cache: Arc<Cache>,
    ) -> Self {
        Self {
            name: policy.pacer.fleet.as_ref().map(|it| it.name.clone()).unwrap_or_default(),
            started_at: Timestamp::now(),
            policy: ArcSwap::from_pointee(policy),
            certificates,
            buffer: journal.buffer(),
            journal,
            store,
            cache,
            counts: CrawlerCounts::default(),
            metrics: Metrics::default(),
            refusal_log: RefusalLog::default(),
            settings_error: Mutex::default(),
            connection_permits: Semaphore::new(descriptors::share(10, MAX_CONNECTIONS)).into(),
            bursts: Bursts::default(),
            traffic_stored: Mutex::default(),
        }
    }

    pub fn policy(&self) -> Arc<Policy> {
        self.policy.load_full()
    }

    pub(super) fn is_in_force(&self, policy: &Arc<Policy>) -> bool {
        Arc::ptr_eq(policy, &self.policy.load())
    }

    /// Puts a policy in force, also for open tunnels and waiting requests.
    pub fn replace_policy(&self, next: impl Fn(&Policy) -> Policy) {
        self.policy.rcu(|old| next(old)).superseded.cancel();
    }

    /// Ends a host's pause and drops its robots.txt copies. Returns how much of the pause was left.
    pub async fn resume(&self, host: &Host) -> Result<Option<Duration>> {
        let policy = self.policy();
        let key = policy.settings.pace_key(host.as_str());
        let left = policy.pacer.pause_left(key);
        if let Some(fleet) = &policy.pacer.fleet {
            fleet.resume(host.as_str(), key).await?;
        }
        self.resume_here(Some(host), key).await?;

        let detail = left.map_or("there was no pause".into(), |left| {
            format!("ended a pause with {} left", format_duration(left))
        });
        tracing::info!("resumed {host}: {detail}");
        self.note(Record::of_action("RESUME", host.as_str(), detail));
        self.journal.flush().context("the host is resumed, but the journal cannot be written")?;
        Ok(left)
    }

    async fn resume_here(&self, refetched: Option<&Host>, key: &str) -> Result<()> {
        let policy = self.policy();
        if let Some(host) = refetched {
            policy.robots.expire(host).await?;
            policy.tdm_reps.expire(host).await?;
        }
        policy.pacer.resume(key);
        // The same settings as a new policy, so that requests which are being held look again.
        self.replace_policy(|old| old.with(old.settings.clone(), old.network.clone()));
        Ok(())
    }

    /// Acts on what other gates have done.
    pub async fn on_fleet_event(&self, event: Event) {
        match event {
            Event::Joined => self.policy().pacer.publish_all(),
            Event::Pause(key, pause) => self.policy().pacer.adopt_pause(&key, pause),
            Event::Resume(host, key) => {
                if let Err(error) = self.resume_here(host.parse().ok().as_ref(), &key).await {
                    tracing::error!("cannot resume {key}: {error:#}");
                }
            }
        }
    }

    /// Journals something that the operator did.
    pub fn note(&self, mut record: Record) {
        record.gate = self.name.clone().into();
        self.buffer.append(&mut record);
    }

    /// Adds the requests since the last call to this minute's row in the database.
    pub fn store_traffic(&self) {
        let mut stored = self.traffic_stored.lock();
        let summaries = self.counts.summaries();
        let [allowed, denied, would_deny, failed] =
            Decision::ALL.map(|decision| summaries.values().map(|it| it.total(decision)).sum());
        let [hits, revalidated, misses, _] =
            self.metrics.cache.each_ref().map(|count| count.load(Relaxed));
        let spared_bytes = self.metrics.spared_bytes.load(Relaxed);
        let totals = Traffic {
            allowed,
            refused: denied + would_deny,
            failed,
            hits,
            revalidated,
            misses,
            spared_bytes,
        };
        if totals != *stored {
            self.store.add_traffic(Timestamp::now(), totals.since(*stored)).detach();
            *stored = totals;
        }
    }
}
