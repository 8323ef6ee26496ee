//! What the gate keeps of one `crawlgate run`, for its summary and its advice.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use jiff::Timestamp;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::hints::Hints;
use crate::config::Range;
use crate::gate::RecentSites;
use crate::journal::{Counts, Record, Summary};
use crate::review::{LostPages, Outcome, StoredRun};
use crate::target::Host;
use crate::util::text::counted;

const STORE_EVERY: Duration = Duration::from_secs(5);
const MAX_HOSTS: usize = 256;
/// With fewer requests at once, a scraper has no concurrency to speak of.
const MIN_CONCURRENCY: usize = 4;
const MIN_STALL: Duration = Duration::from_secs(5);
const MIN_QUEUED_ASSETS: usize = 3;
const MIN_ASSET_WAIT: Duration = Duration::from_millis(300);

pub struct Run {
    started_at: Timestamp,
    /// `None` for the port of another command, such as `audit`, which is no run to its user.
    pub(super) id: Option<Arc<str>>,
    counts: Counts,
    pub(super) hints: Hints,
    pub(super) recent_sites: Arc<RecentSites>,
    activity: Mutex<Activity>,
}

#[derive(Default)]
struct Activity {
    stored: StoredRun,
    stored_at: Option<Instant>,
    /// Whether any page may have been lost.
    has_failure: bool,
    has_purposes: bool,
    /// By any number that is unique while the request lasts.
    requests: HashMap<usize, OpenRequest>,
    /// The most that have been open at once, which is the scraper's concurrency.
    peak: usize,
    hosts: HashSet<Host>,
    has_browser: bool,
    dropped_assets: u64,
    failed_handshakes: BTreeMap<HandshakeFailure, (u64, String)>,
}

pub(super) struct OpenRequest {
    pub host: Host,
    pub began: Instant,
    pub is_waiting: bool,
    pub is_asset: bool,
    pub may_burst: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum HandshakeFailure {
    /// The client said that it does not trust the certificate.
    Rejected,
    /// It hung up without a word, during the handshake or just after it.
    Closed,
    /// Anything else, in rustls's words.
    Other(String),
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct RunStatus {
    /// Changes if a team's gate has restarted, and so has lost the run's counts.
    pub started_at: Timestamp,
    pub id: Option<String>,
    pub summary: Summary,
    /// Known once it has ended.
    pub lost: Option<LostPages>,
    /// Whether it has taken a page for a declared purpose.
    pub has_purposes: bool,
    pub waiting: u64,
    /// Assets that a browser left while they were queued. They are not in `summary`.
    pub dropped_assets: u64,
    /// Each with its count and its first host.
    pub failed_handshakes: Vec<(HandshakeFailure, (u64, String))>,
    pub hints: Vec<String>,
    /// The private addresses that the gate would dial for this run.
    pub allowed_private: Vec<Range>,
    /// Set unless the journal has every request.
    pub journal_problem: Option<String>,
}

impl RunStatus {
    /// Whether a client never got to name the pages that it wanted. Browsers close spare connections too.
    pub fn has_lost_handshakes(&self) -> bool {
        self.failed_handshakes
            .iter()
            .any(|it| it.0 != HandshakeFailure::Closed || self.summary.0.is_empty())
    }
}

impl Run {
    /// With an empty id, it is not stored.
    pub(super) fn start(stored: StoredRun) -> Self {
        Self {
            started_at: Timestamp::now(),
            id: Some(stored.id.as_str().into()).filter(|_| !stored.id.is_empty()),
            counts: Counts::default(),
            hints: Hints::default(),
            recent_sites: Arc::default(),
            activity: Activity { stored, ..Activity::default() }.into(),
        }
    }

    pub(super) fn open(&self, key: usize, request: OpenRequest) {
        let activity = &mut *self.activity.lock();
        if activity.hosts.len() < MAX_HOSTS && !activity.hosts.contains(&request.host) {
            activity.hosts.insert(request.host.clone());
        }
        activity.has_browser |= request.is_asset;
        activity.requests.insert(key, request);
        activity.peak = activity.peak.max(activity.requests.len());
    }

    pub(super) fn is_busy(&self) -> bool {
        self.activity.lock().waiting().next().is_some()
    }

    pub(super) fn is_idle(&self) -> bool {
        self.activity.lock().requests.is_empty()
    }

    pub(super) fn set_waiting(&self, key: usize, is_waiting: bool) {
        if let Some(request) = self.activity.lock().requests.get_mut(&key) {
            request.is_waiting = is_waiting;
        }
    }

    /// Ends a request, and counts its record. Returns whether the run has ended already.
    pub(super) fn close(&self, key: usize, record: Option<&Record>) -> bool {
        let activity = &mut *self.activity.lock();
        activity.requests.remove(&key);
        let Some(record) = record else { return false };
        match record.dropped_asset {
            true => activity.dropped_assets += 1,
            false => self.counts.add(record.decision, record.reason),
        }
        activity.has_failure = activity.has_failure
            || matches!(Outcome::of(record), Outcome::Failed | Outcome::Redirected);
        activity.has_purposes |= !record.sha256.is_empty();
        let stored = &mut activity.stored;
        if stored.crawler.is_empty() {
            stored.crawler = record.crawler.to_string();
        }
        // The clock may have been set back.
        stored.started_at = stored.started_at.min(record.time.0);
        stored.last_seen = stored.last_seen.max(record.time.0);
        stored.has_ended
    }

    pub(super) fn may_have_lost_pages(&self) -> bool {
        self.activity.lock().has_failure
    }

    pub(super) fn is_due_to_be_stored(&self, now: Instant) -> bool {
        self.activity.lock().stored_at.is_none_or(|at| at + STORE_EVERY <= now)
    }

    /// Applies a change, and returns what is to be stored.
    pub(super) fn to_store(&self, now: Instant, change: impl FnOnce(&mut StoredRun)) -> StoredRun {
        let Activity { stored, stored_at, .. } = &mut *self.activity.lock();
        *stored_at = Some(now);
        stored.summary = self.counts.summary();
        stored.last_seen = stored.last_seen.max(Timestamp::now());
        change(stored);
        stored.clone()
    }

    pub(super) fn count_handshake(&self, failure: HandshakeFailure, host: &Host) {
        let activity = &mut *self.activity.lock();
        // A browser that has loaded a page trusts the gate, and drops handshakes that it no longer needs.
        if failure == HandshakeFailure::Closed && activity.has_browser {
            return;
        }
        let failures = &mut activity.failed_handshakes;
        if failures.len() < MAX_HOSTS || failures.contains_key(&failure) {
            failures.entry(failure).or_insert_with(|| (0, host.to_string())).0 += 1;
        }
    }

    /// Also gives any advice that is due. The caller fills in what only the gate knows.
    pub(super) fn status(&self, now: Instant) -> RunStatus {
        let activity = self.activity.lock();
        for (topic, advice) in
            [("assets", activity.queued_assets(now)), ("stall", activity.stall(now))]
        {
            if let Some(advice) = advice {
                self.hints.give(topic.into(), || advice);
            }
        }
        RunStatus {
            started_at: self.started_at,
            id: self.id.as_deref().map(Into::into),
            summary: self.counts.summary(),
            lost: activity.stored.lost,
            has_purposes: activity.has_purposes,
            waiting: activity.waiting().count() as u64,
            dropped_assets: activity.dropped_assets,
            failed_handshakes: activity.failed_handshakes.clone().into_iter().collect(),
            hints: self.hints.first(),
            ..RunStatus::default()
        }
    }
}

impl Activity {
    fn waiting(&self) -> impl Iterator<Item = &OpenRequest> {
        self.requests.values().filter(|it| it.is_waiting)
    }

    fn queued_assets(&self, now: Instant) -> Option<String> {
        let mut assets = self
            .waiting()
            .filter(|it| it.is_asset && !it.may_burst && it.began + MIN_ASSET_WAIT <= now);
        Some(format!(
            "a browser's images and scripts are each waiting for a slot at {}, so its pages may time out. To let them follow \
             their page at once, use `crawlgate run --subresources burst`, or at a team's gate, `subresources = \"burst\"` in its [[crawler]]",
            assets.nth(MIN_QUEUED_ASSETS - 1)?.host
        ))
    }

    /// Whether held requests fill the scraper's concurrency, while hosts that it has used get nothing.
    fn stall(&self, now: Instant) -> Option<String> {
        let held: Vec<_> = self.waiting().filter(|it| !it.is_asset).collect();
        let long = held.iter().filter(|it| it.began + MIN_STALL <= now).count();
        if self.peak < MIN_CONCURRENCY || held.len() * 4 < self.peak * 3 || long * 2 < self.peak {
            return None;
        }
        let busy: HashSet<_> = self.requests.values().map(|it| &it.host).collect();
        let idle = self.hosts.iter().filter(|it| !busy.contains(it)).count();
        let mut by_host = BTreeMap::<&str, u64>::new();
        held.iter().for_each(|it| *by_host.entry(it.host.as_str()).or_default() += 1);
        let mut worst: Vec<_> = by_host.into_iter().collect();
        worst.sort_by_key(|&(_, count)| std::cmp::Reverse(count));
        let mut named: Vec<_> =
            worst.iter().take(3).map(|(host, count)| format!("{host} ({count})")).collect();
        named.extend((worst.len() > 3).then(|| format!("and {} more", worst.len() - 3)));
        (idle > 0).then(|| {
            format!(
                "{} of the scraper's {} requests at once are waiting for {}, while it sends nothing to {} that it has used. \
                 If those have pages left, raise its concurrency. In Scrapy, set CONCURRENT_REQUESTS = 1000 and CONCURRENT_REQUESTS_PER_DOMAIN = 2, and on 2.13 also \
                 SCHEDULER_PRIORITY_QUEUE = \"scrapy.pqueues.DownloaderAwarePriorityQueue\"",
                held.len(),
                self.peak,
                named.join(", "),
                counted(idle as u64, "other host"),
            )
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stall_needs_long_waits_that_fill_the_concurrency_and_an_idle_host() {
        let began = Instant::now();
        let is_stalled = |held: usize, other_host: &str, seconds| {
            let run = Run::start(StoredRun::default());
            for key in 0..16 {
                let host = if key == 0 { other_host } else { "slow.test" }.parse().unwrap();
                run.open(
                    key,
                    OpenRequest {
                        host,
                        began,
                        is_waiting: true,
                        is_asset: false,
                        may_burst: false,
                    },
                );
            }
            (0..16 - held).for_each(|key| _ = run.close(key, None));
            run.status(began + Duration::from_secs(seconds))
                .hints
                .iter()
                .any(|it| it.contains("slow.test"))
        };
        assert!(is_stalled(15, "quick.test", 5));
        assert!(!is_stalled(15, "quick.test", 4), "an ordinary wait");
        assert!(!is_stalled(8, "quick.test", 60), "it has room for more");
        assert!(!is_stalled(15, "slow.test", 60), "it has only that host");
    }
}
