//! The User-Agent that each crawler sent last, so that the admin page can judge a URL as that crawler would be judged.

use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::HashMap;
use hyper::header::HeaderValue;
use parking_lot::RwLock;

use super::Gate;
use crate::policy::Caller;
use crate::store::StoreError;

/// Clients can make up names. One in the settings is always kept.
const MAX_CRAWLERS: usize = 1000;

/// A User-Agent, and whether it has been stored.
type Last = (Option<HeaderValue>, bool);

#[derive(Default)]
pub struct UserAgents(RwLock<HashMap<Arc<str>, Last>>);

impl UserAgents {
    pub fn note(&self, caller: &Caller) {
        let is_news = |all: &HashMap<_, Last>| match all.get(&caller.crawler) {
            Some((last, _)) => *last != caller.user_agent,
            None => all.len() < MAX_CRAWLERS || caller.entry().is_some(),
        };
        if !caller.is_internal && is_news(&self.0.read()) {
            self.0.write().insert(caller.crawler.clone(), (caller.user_agent.clone(), false));
        }
    }
}

impl Gate {
    pub(super) fn store_user_agents(&self) {
        for (crawler, (user_agent, is_stored)) in self.user_agents.0.write().iter_mut() {
            if !std::mem::replace(is_stored, true) {
                let text =
                    user_agent.iter().map(|it| String::from_utf8_lossy(it.as_bytes())).collect();
                self.store.save_user_agent(crawler.to_string(), text).detach();
            }
        }
    }

    /// By crawler. It is empty for one that sent none.
    pub async fn last_user_agents(&self) -> Result<BTreeMap<String, String>, StoreError> {
        self.store_user_agents();
        self.store.user_agents().await
    }
}
