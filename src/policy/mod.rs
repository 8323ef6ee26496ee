//! Who is asking, and whether they may: the one verdict that the proxy and `check` both use.

mod agent;
mod burst;
mod caller;
mod check;
mod explain;
mod summary;
mod usage;
mod verdict;

use std::sync::Arc;

use foldhash::HashMap;
use tokio_util::sync::CancellationToken;

pub use agent::{agent_name, agent_names, is_anonymous};
pub use burst::Bursts;
pub use caller::{Caller, ClientInfo, RunOptions};
pub use check::{BriefVerdict, CheckResult, check_brief};
pub use explain::paused;
pub use summary::{PaceSummary, SiteSummary};
pub use verdict::{Exception, PolicyRequest, Verdict};

use crate::config::Settings;
use crate::journal::JournalBuffer;
use crate::pacing::Pacer;
use crate::robots::RobotsCache;
use crate::upstream::Network;

/// One version of the settings, with all that it takes to apply them.
pub struct Policy {
    pub settings: Arc<Settings>,
    pub network: Arc<Network>,
    pub robots: Arc<RobotsCache>,
    pub tdm_reps: Arc<RobotsCache>,
    pub pacer: Arc<Pacer>,
    /// For the gate's own fetches that take a slot.
    buffer: Arc<JournalBuffer>,
    /// Cancelled when another policy takes this one's place, so that waiters are judged again.
    pub superseded: CancellationToken,
    /// The position of each crawler, by name.
    crawlers: HashMap<String, usize>,
}

impl Policy {
    pub fn new(
        settings: Arc<Settings>,
        network: Arc<Network>,
        [robots, tdm_reps]: [Arc<RobotsCache>; 2],
        pacer: Arc<Pacer>,
        buffer: Arc<JournalBuffer>,
    ) -> Self {
        let crawlers = settings
            .crawlers()
            .enumerate()
            .map(|(at, crawler)| (crawler.name.clone(), at))
            .collect();
        Self {
            settings,
            network,
            robots,
            tdm_reps,
            pacer,
            buffer,
            superseded: CancellationToken::new(),
            crawlers,
        }
    }

    /// The policy that follows this one, with all that it has learned of sites.
    pub fn with(&self, settings: Arc<Settings>, network: Arc<Network>) -> Self {
        Self::new(
            settings,
            network,
            [self.robots.clone(), self.tdm_reps.clone()],
            self.pacer.clone(),
            self.buffer.clone(),
        )
    }
}
