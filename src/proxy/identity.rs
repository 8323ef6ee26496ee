//! Who a connection's requests are from, and the options that their run has set.

use std::borrow::Borrow;
use std::sync::{Arc, Once};

use serde::{Deserialize, Serialize};

use crate::config::Purposes;
use crate::gate::RecentSites;
use crate::journal::Counts;
use crate::policy::Caller;

/// A caller, with the headers that it was worked out from.
pub struct Identity {
    pub caller: Caller,
    pub counts: Arc<Counts>,
    pub recent_sites: Arc<RecentSites>,
    pub user_agent_checked: Once,
    pub claimed: [Option<Box<[u8]>>; 2],
}

impl Borrow<Caller> for Identity {
    fn borrow(&self) -> &Caller {
        &self.caller
    }
}

/// Any client may send these, so none of them may loosen a rule.
/// A gate refuses one that it does not know, rather than drop it.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct RemoteRunOptions {
    /// Added to the purposes in the gate's settings.
    pub purposes: Purposes,
    /// Random, and known only to the run, so that it alone can read its status.
    pub token: u128,
    /// The name of the program that the run starts.
    pub command: Option<String>,
}
