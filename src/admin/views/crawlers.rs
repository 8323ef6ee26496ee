use askama::Template;
use serde::Serialize;

use super::menu_entry;
use crate::admin::Admin;
use crate::config::Mode;
use crate::journal::Decision;

const COLUMNS: [&str; 4] = ["Allowed", "Refused", "Would refuse", "Failed"];

#[derive(Template, Serialize)]
#[template(path = "admin/crawlers.html")]
pub struct Crawlers {
    crawlers: Vec<Row>,
}
menu_entry!(Crawlers, "/crawlers");

#[derive(Serialize)]
struct Row {
    name: String,
    mode: Mode,
    user_agent: Option<String>,
    allowed: u64,
    denied: u64,
    would_deny: u64,
    errors: u64,
}

impl Row {
    /// In the order of `COLUMNS`.
    fn counts(&self) -> [u64; 4] {
        [self.allowed, self.denied, self.would_deny, self.errors]
    }
}

pub fn crawlers(admin: &Admin) -> Crawlers {
    let settings = &admin.gate.policy().settings;
    let mut seen = admin.gate.counts.summaries();
    seen.retain(|_, summary| !summary.0.is_empty());
    for crawler in settings.crawlers() {
        seen.entry(crawler.name.clone()).or_default();
    }
    let rows = seen.into_iter().map(|(name, summary)| {
        let crawler = settings.crawlers().find(|it| it.name == name);
        let own = crawler.and_then(|it| it.user_agent.as_ref());
        let user_agent = own.or(settings.identity.user_agent.as_ref()).map(ToString::to_string);
        let [allowed, denied, would_deny, errors] = Decision::ALL.map(|it| summary.total(it));
        let mode = crawler.and_then(|it| it.mode).unwrap_or(settings.mode);
        Row { name, mode, user_agent, allowed, denied, would_deny, errors }
    });
    Crawlers { crawlers: rows.collect() }
}
