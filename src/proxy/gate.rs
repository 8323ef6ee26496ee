//! What every connection shares.

use std::sync::Arc;

use arc_swap::ArcSwap;

use crate::journal::{CrawlerCounts, Journal};
use crate::policy::{Bursts, Policy};
use crate::tls::Leaves;

pub struct Gate {
    pub(super) policy: ArcSwap<Policy>,
    pub leaves: Leaves,
    pub journal: Arc<Journal>,
    pub counts: CrawlerCounts,
    pub(super) bursts: Bursts,
}

impl Gate {
    pub fn new(policy: Policy, leaves: Leaves, journal: Arc<Journal>) -> Self {
        let policy = ArcSwap::from_pointee(policy);
        Self {
            policy,
            leaves,
            journal,
            counts: CrawlerCounts::default(),
            bursts: Bursts::default(),
        }
    }

    pub fn policy(&self) -> Arc<Policy> {
        self.policy.load_full()
    }

    /// Puts a policy in force, also for open tunnels and waiting requests.
    pub fn replace_policy(&self, policy: Policy) {
        self.policy.swap(policy.into()).superseded.cancel();
    }
}
