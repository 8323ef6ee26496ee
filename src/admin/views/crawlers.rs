use std::collections::BTreeMap;
use std::sync::Arc;

use askama::Template;
use serde::Serialize;

use super::period::Period;
use super::{Problem, blocking, menu_entry};
use crate::admin::Admin;
use crate::config::Mode;
use crate::journal::read_rollups;
use crate::review::Volume;
use crate::util::text::{grouped, size};

/// Clients can make up names, so those past this many are counted together.
const MAX_CRAWLERS: usize = 500;
const OTHERS: &str = "(all others)";
const COLUMNS: [&str; 7] =
    ["Allowed", "Refused", "Would refuse", "Failed", "Sent", "Bytes", "Longest wait"];

#[derive(Template, Serialize)]
#[template(path = "admin/crawlers.html")]
pub struct Crawlers {
    #[serde(flatten)]
    period: Period,
    crawlers: Vec<Row>,
}
menu_entry!(Crawlers, "/crawlers");

#[derive(Serialize)]
struct Row {
    name: String,
    mode: Mode,
    /// The one in the settings.
    user_agent: Option<String>,
    last_user_agent: Option<String>,
    #[serde(flatten)]
    volume: Volume,
}

impl Row {
    /// In the order of `COLUMNS`.
    fn cells(&self) -> Vec<String> {
        let it = &self.volume;
        let counts = [it.allowed, it.denied, it.would_deny, it.errors, it.sent].map(grouped);
        [&counts[..], &[size(it.bytes), super::seconds(&(it.longest_wait_ms as f64 / 1000.0))]]
            .concat()
    }
}

pub async fn crawlers(admin: Arc<Admin>, period: Period) -> Result<Crawlers, Problem> {
    let (journal, settings) = (admin.gate.state.journal(), &admin.gate.policy().settings);
    let mut all: BTreeMap<_, _> =
        settings.crawlers().map(|it| (it.name.clone(), Volume::default())).collect();
    let count = move || {
        read_rollups(&journal, None, period.since(), |rollup| {
            let name = &*rollup.key.crawler;
            let has_room = all.len() < MAX_CRAWLERS || all.contains_key(name);
            if !rollup.is_own_fetch() {
                all.entry(if has_room { name } else { OTHERS }.into()).or_default().add(rollup);
            }
        })?;
        Ok(all)
    };
    let mut user_agents = admin.gate.last_user_agents().await?;
    let rows = blocking(count).await?.into_iter().map(|(name, volume)| {
        let crawler = settings.crawlers().find(|it| it.name == name);
        let own = crawler.and_then(|it| it.user_agent.as_ref());
        Row {
            mode: crawler.and_then(|it| it.mode).unwrap_or(settings.mode),
            user_agent: own.or(settings.identity.user_agent.as_ref()).map(ToString::to_string),
            last_user_agent: user_agents.remove(&name).filter(|it| !it.is_empty()),
            name,
            volume,
        }
    });
    Ok(Crawlers { period, crawlers: rows.collect() })
}
