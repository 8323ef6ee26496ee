//! Who is asking, and whether they may. It decides from what it is given, and does no I/O.

mod agent;
mod caller;
mod check;
pub mod explain;
mod pace;
mod request;
mod robots;
mod verdict;

use std::sync::Arc;

use foldhash::HashMap;
use tokio_util::sync::CancellationToken;

pub use agent::{agent_name, agent_names, is_anonymous};
pub use caller::{Caller, ClientInfo, OWN_USER_AGENT, RunOptions};
pub use check::CheckResult;
pub use request::PolicyRequest;
pub use robots::{CachedRobots, Freshness, Lookup, Unreachable, lifetime, refresh_after};
pub use verdict::{Exception, Verdict};

use crate::config::Settings;
use crate::upstream::Network;

/// One version of the settings. It never changes: a reload makes a new one.
pub struct Policy {
    pub settings: Arc<Settings>,
    pub network: Arc<Network>,
    /// Cancelled when another policy replaces this one, so that waiting requests are judged again.
    pub superseded: CancellationToken,
    /// The position of each crawler, by name.
    crawlers: HashMap<String, usize>,
}

impl Policy {
    pub fn new(settings: Arc<Settings>, network: Arc<Network>) -> Self {
        let names = settings.crawlers().map(|crawler| crawler.name.clone());
        let crawlers = names.zip(0..).collect();
        Self { settings, network, superseded: CancellationToken::new(), crawlers }
    }
}
