//! How much went where: the part of a report that needs only rollups.

use foldhash::HashMap;
use serde::Serialize;

use super::groups::Groups;
use crate::journal::{Decision, Rollup};

#[derive(Debug, Default, Serialize)]
pub struct Traffic {
    /// What the sites' own logs should show, with every repeat and the gate's own fetches.
    pub sent: u64,
    pub own_fetches: u64,
    pub totals: Volume,
    pub hosts: Vec<Named>,
    pub crawlers: Vec<Named>,
    pub crawlers_by_host: Vec<CrawlerAtHost>,
    pub statuses: Vec<Status>,
}

/// Of crawlers' requests.
#[derive(Debug, Default, Serialize)]
pub struct Volume {
    pub requests: u64,
    pub allowed: u64,
    pub denied: u64,
    pub would_deny: u64,
    pub errors: u64,
    /// Those that reached the site.
    pub sent: u64,
    /// What the site sent.
    pub bytes: u64,
    /// What the cache saved the site.
    pub spared_requests: u64,
    pub spared_bytes: u64,
    pub waited_ms: u64,
    pub longest_wait_ms: u64,
}

#[derive(Debug, Default, Serialize)]
pub struct Named {
    pub name: String,
    #[serde(flatten)]
    pub volume: Volume,
}

#[derive(Debug, Default, Serialize)]
pub struct CrawlerAtHost {
    pub host: String,
    pub crawler: String,
    #[serde(flatten)]
    pub volume: Volume,
}

/// What one host answered.
#[derive(Debug, Default, Serialize)]
pub struct Status {
    pub host: String,
    /// `None` if no answer came, or the gate withheld it.
    pub status: Option<u16>,
    pub count: u64,
}

impl Volume {
    pub fn add(&mut self, Rollup { key, sums }: &Rollup) {
        self.requests += sums.requests;
        *match key.decision {
            Decision::Allow => &mut self.allowed,
            Decision::Deny => &mut self.denied,
            Decision::WouldDeny => &mut self.would_deny,
            Decision::Error => &mut self.errors,
        } += sums.requests;
        self.sent += sums.sent;
        self.bytes = self.bytes.saturating_add(sums.site_bytes);
        self.spared_requests += sums.cache_hits;
        self.spared_bytes = self.spared_bytes.saturating_add(sums.spared_bytes);
        self.waited_ms = self.waited_ms.saturating_add(sums.waited_ms);
        self.longest_wait_ms = self.longest_wait_ms.max(sums.longest_wait_ms);
    }
}

#[derive(Default)]
pub(super) struct TrafficBuilder {
    traffic: Traffic,
    hosts: Groups<Named>,
    crawlers: Groups<Named>,
    crawlers_by_host: Groups<CrawlerAtHost>,
    statuses: Groups<Status>,
}

impl TrafficBuilder {
    pub fn add(&mut self, rollup: &Rollup) {
        let (host, crawler, status) =
            (&*rollup.key.host, &*rollup.key.crawler, rollup.key.site_status);
        self.traffic.sent += rollup.arrivals();
        if rollup.sums.sent > 0 {
            let code = status.and_then(|it| hyper::StatusCode::from_u16(it).ok());
            let new =
                |[host, code]: [String; 2]| Status { host, status: code.parse().ok(), count: 0 };
            self.statuses.row([host, code.as_ref().map_or("", |it| it.as_str())], new).count +=
                rollup.sums.sent;
        }
        if rollup.is_own_fetch() {
            self.traffic.own_fetches += rollup.arrivals();
            return;
        }
        self.traffic.totals.add(rollup);
        let named = |[name]: [String; 1]| Named { name, volume: Volume::default() };
        self.hosts.row([host], named).volume.add(rollup);
        self.crawlers.row([crawler], named).volume.add(rollup);
        let new =
            |[host, crawler]: [_; 2]| CrawlerAtHost { host, crawler, volume: Volume::default() };
        self.crawlers_by_host.row([host, crawler], new).volume.add(rollup);
    }

    pub fn finish(self) -> Traffic {
        let hosts = self.hosts.largest_first(|it| it.volume.requests);
        let places: HashMap<_, _> =
            hosts.iter().zip(0..).map(|(it, place)| (&it.name, place)).collect();
        let mut statuses = self.statuses.rows;
        statuses.sort_by_cached_key(|it| (*places.get(&it.host).unwrap_or(&u32::MAX), it.status));
        Traffic {
            hosts,
            crawlers: self.crawlers.largest_first(|it| it.volume.requests),
            crawlers_by_host: self.crawlers_by_host.largest_first(|it| it.volume.requests),
            statuses,
            ..self.traffic
        }
    }
}
