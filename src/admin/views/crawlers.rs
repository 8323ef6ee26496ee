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
    user_agent: Option<String>,
    #[serde(flatten)]
    seen: Seen,
}

#[derive(Default, Serialize)]
pub struct Seen {
    /// The name that robots.txt was last asked about.
    pub agent: String,
    #[serde(skip)]
    last_hour: i64,
    #[serde(flatten)]
    volume: Volume,
}

impl Row {
    /// In the order of `COLUMNS`.
    fn cells(&self) -> Vec<String> {
        let it = &self.seen.volume;
        let counts = [it.allowed, it.denied, it.would_deny, it.errors, it.sent].map(grouped);
        [&counts[..], &[size(it.bytes), super::seconds(&(it.longest_wait_ms as f64 / 1000.0))]]
            .concat()
    }
}

/// The crawlers in the journal and in the settings.
pub(super) async fn seen(admin: &Admin, period: Period) -> Result<BTreeMap<String, Seen>, Problem> {
    let (gate, settings) = (admin.gate.clone(), &admin.gate.policy().settings);
    let mut all: BTreeMap<_, _> =
        settings.crawlers().map(|it| (it.name.clone(), Seen::default())).collect();
    blocking(move || {
        read_rollups(&gate.state.journal(), None, period.since(), |rollup| {
            let key = &rollup.key;
            if rollup.is_own_fetch() {
                return;
            }
            let has_room = all.len() < MAX_CRAWLERS || all.contains_key(&*key.crawler);
            let seen = all.entry(if has_room { &key.crawler } else { OTHERS }.into()).or_default();
            seen.volume.add(rollup);
            if key.hour >= seen.last_hour && !key.agent.is_empty() {
                seen.last_hour = key.hour;
                (*key.agent).clone_into(&mut seen.agent);
            }
        })?;
        Ok(all)
    })
    .await
}

pub async fn crawlers(admin: Arc<Admin>, period: Period) -> Result<Crawlers, Problem> {
    let settings = &admin.gate.policy().settings;
    let rows = seen(&admin, period).await?.into_iter().map(|(name, seen)| {
        let crawler = settings.crawlers().find(|it| it.name == name);
        let own = crawler.and_then(|it| it.user_agent.as_ref());
        let user_agent = own.or(settings.identity.user_agent.as_ref()).map(ToString::to_string);
        Row {
            mode: crawler.and_then(|it| it.mode).unwrap_or(settings.mode),
            name,
            user_agent,
            seen,
        }
    });
    Ok(Crawlers { period, crawlers: rows.collect() })
}
