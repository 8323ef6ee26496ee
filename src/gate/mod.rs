//! The gate's shared state, and the one way out to a site.
//!
//! Every request leaves by `send`, whether a client made it or the gate itself. `admission` decides
//! what a request does next, and `driver` does it.

mod admission;
mod body_digest;
mod burst;
mod check;
mod context;
pub mod deny;
mod driver;
pub mod headers;
mod in_flight;
mod judge;
mod metrics;
mod recent_sites;
mod recheck;
mod refusal_log;
mod robots;
mod send;
mod summary;
mod user_agents;
mod waiting;
mod worker;

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use arc_swap::ArcSwap;
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::sync::Semaphore;

pub use body_digest::BodyDigest;
pub use burst::is_asset;
pub use check::{BriefVerdict, PaceInForce};
pub use context::{Client, Forecast, RequestContext};
pub use judge::Waits;
pub use recent_sites::RecentSites;
pub use recheck::{Finding, Recheck};
pub use robots::OriginState;
pub use send::Body;
pub use summary::{PaceSummary, SiteSummary};
pub use waiting::{Held, Wait};
pub use worker::{Worker, Workers};

use self::burst::Bursts;
use self::metrics::Metrics;
use self::refusal_log::RefusalLog;
use self::robots::{Document, RobotsCache};
use self::user_agents::UserAgents;
use self::waiting::Waiting;
use crate::cache::Cache;
use crate::fleet::Event;
use crate::journal::{CrawlerCounts, Decision, Id, Journal, JournalBuffer, Record};
use crate::pacing::Pacer;
use crate::policy::Policy;
use crate::store::{StateDir, Store, Traffic};
use crate::target::Host;
use crate::tls::CertCache;
use crate::util::descriptors;
use crate::util::text::format_duration;

const MAX_CONNECTIONS: usize = 100_000;
const MAX_CRAWLERS_TRACKED: u64 = 10_000;

pub struct Gate {
    /// Empty unless it is one of a fleet.
    pub name: String,
    pub current_policy: ArcSwap<Policy>,
    pub pacer: Pacer,
    pub robots: Arc<RobotsCache>,
    tdm_reps: Arc<RobotsCache>,
    pub certificates: CertCache,
    pub journal: Arc<Journal>,
    pub store: Store,
    pub cache: Arc<Cache>,
    pub counts: CrawlerCounts,
    pub metrics: Metrics,
    pub refusal_log: RefusalLog,
    /// Why the last reload failed, if it did.
    pub settings_error: Mutex<Option<String>>,
    bursts: Bursts,
    /// By crawler.
    pub recent_sites: moka::sync::Cache<Arc<str>, Arc<RecentSites>>,
    pub state: StateDir,
    /// Held while the file of denials is written.
    denials_lock: Mutex<()>,
    waiting: Waiting,
    pub user_agents: UserAgents,
    /// One for each client connection.
    pub connection_permits: Arc<Semaphore>,
    /// For records of what the operator does.
    buffer: Arc<JournalBuffer>,
    traffic_stored: Mutex<Traffic>,
}

impl Gate {
    pub fn new(
        policy: Policy,
        pacer: Pacer,
        certificates: CertCache,
        journal: Arc<Journal>,
        store: Store,
        cache: Arc<Cache>,
        state: StateDir,
    ) -> Self {
        let cache_of = |document| RobotsCache::new(document, store.clone(), pacer.fleet.clone());
        Self {
            name: pacer.fleet.as_ref().map(|it| it.name.clone()).unwrap_or_default(),
            current_policy: ArcSwap::from_pointee(policy),
            robots: cache_of(Document::RobotsTxt).into(),
            tdm_reps: cache_of(Document::TdmRep).into(),
            pacer,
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
            recent_sites: moka::sync::Cache::new(MAX_CRAWLERS_TRACKED),
            state,
            denials_lock: Mutex::default(),
            waiting: Waiting::default(),
            user_agents: UserAgents::default(),
            traffic_stored: Mutex::default(),
        }
    }

    pub fn policy(&self) -> Arc<Policy> {
        self.current_policy.load_full()
    }

    fn is_in_force(&self, policy: &Arc<Policy>) -> bool {
        Arc::ptr_eq(policy, &self.current_policy.load())
    }

    /// Puts a policy in force, also for open tunnels and waiting requests.
    pub fn replace_policy(&self, next: impl Fn(&Policy) -> Policy) {
        self.current_policy.rcu(|old| next(old)).superseded.cancel();
    }

    /// Whether this gate has a pace or a copy of robots.txt for a host.
    pub async fn knows(&self, host: &Host) -> Result<bool> {
        let is_paced = self.pacer.knows(self.policy().settings.pace_key(host.as_str()));
        let is_fetching = || self.robots.origins().iter().any(|(origin, _)| origin.host() == host);
        Ok(is_paced || self.store.has_robots_copy(host.to_string()).await? || is_fetching())
    }

    /// Ends a host's pause and drops its robots.txt copies. Returns how much of the pause was left.
    pub async fn resume(&self, host: &Host) -> Result<Option<Duration>> {
        let policy = self.policy();
        let key = policy.settings.pace_key(host.as_str());
        let left = self.pacer.pause(key).map(|(left, _)| left);
        if let Some(fleet) = &self.pacer.fleet {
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
        if let Some(host) = refetched {
            self.robots.expire(host).await?;
            self.tdm_reps.expire(host).await?;
        }
        self.pacer.resume(key);
        self.judge_all_again();
        Ok(())
    }

    /// A new policy with the same settings wakes waiting requests and open tunnels.
    fn judge_all_again(&self) {
        self.replace_policy(|old| Policy::new(old.settings.clone(), old.network.clone()));
    }

    /// Acts on what other gates have done.
    pub async fn on_fleet_event(&self, event: Event) {
        match event {
            Event::Joined => {
                self.policy().network.denials.all().iter().for_each(|it| self.publish_denial(it));
                self.pacer.publish_all();
            }
            Event::Denials(text) => {
                let denials = serde_json::from_str::<Vec<_>>(&text).map_err(Into::into);
                if let Err(error) = denials.and_then(|it| self.merge_denials(&it)) {
                    tracing::error!("cannot take in the fleet's denials: {error:#}");
                }
            }
            Event::Pause(key, pause) => self.pacer.adopt_pause(&key, pause),
            Event::Resume(host, key) => {
                if let Err(error) = self.resume_here(host.parse().ok().as_ref(), &key).await {
                    tracing::error!("cannot resume {key}: {error:#}");
                }
            }
        }
    }

    /// A name for a run, which no other run or record has.
    pub fn new_id(&self) -> Id {
        self.buffer.next_id()
    }

    /// Journals something that the operator did.
    pub fn note(&self, mut record: Record) {
        record.gate = self.name.clone().into();
        self.buffer.append(&mut record);
    }

    /// Adds the requests since the last call to this minute's row in the database.
    pub fn store_traffic(&self) {
        self.store_user_agents();
        let mut stored = self.traffic_stored.lock();
        let summaries = self.counts.summaries();
        let [allowed, denied, would_deny, failed] =
            Decision::ALL.map(|decision| summaries.values().map(|it| it.total(decision)).sum());
        let [hits, revalidated, misses, _] = self.metrics.cache.each_ref().map(|count| count.get());
        let spared_bytes = self.metrics.spared_bytes.get();
        let refused = denied + would_deny;
        let totals = Traffic { allowed, refused, failed, hits, revalidated, misses, spared_bytes };
        if totals != *stored {
            self.store.add_traffic(Timestamp::now(), totals.since(*stored)).detach();
            *stored = totals;
        }
    }
}
