//! The flags that tell the gate who is crawling, for `check`, `audit`, `sitemap` and `run`.

use std::time::Duration;

use anyhow::Result;
use indicatif::ProgressBar;

use super::local::attach;
use super::{GlobalArgs, variables};
use crate::config::Purpose;
use crate::policy::RunOptions;
use crate::survey::{GateClient, Progress};
use crate::util::text::printable;

#[derive(clap::Args)]
pub struct IdentityArgs {
    /// The name to look for in robots.txt, or a whole User-Agent. It is also sent as the User-Agent [default: identity.user_agent]
    #[arg(long, value_name = "NAME")]
    pub agent: Option<String>,
    #[command(flatten)]
    pub crawling: Crawling,
}

// `run` has these too.
#[derive(clap::Args)]
pub struct Crawling {
    /// The [[crawler]] to act as. If the settings have no crawlers, this is only a name in the journal
    #[arg(long, value_name = "NAME")]
    pub crawler: Option<String>,
    /// What the pages are for, beside any purposes in the settings. May be repeated
    #[arg(long, value_enum, value_delimiter = ',')]
    pub purpose: Vec<Purpose>,
    /// Let requests reach loopback and private addresses
    #[arg(long, env = "CRAWLGATE_ALLOW_PRIVATE", value_parser = clap::builder::FalseyValueParser::new())]
    pub allow_private: bool,
}

impl Crawling {
    pub fn options(&self) -> RunOptions {
        RunOptions {
            crawler: self.crawler.clone(),
            purposes: self.purpose.clone(),
            allow_private: self.allow_private,
            proxy_urls: variables::inherited_proxies(),
            ..RunOptions::default()
        }
    }
}

impl IdentityArgs {
    pub fn options(&self) -> RunOptions {
        RunOptions { agent: self.agent.clone(), is_internal: true, ..self.crawling.options() }
    }

    pub async fn client(&self, global: &GlobalArgs, is_reviewing: bool) -> Result<GateClient> {
        GateClient::new(attach(global).await?, RunOptions { is_reviewing, ..self.options() }).await
    }
}

/// Shows the current fetch on a terminal, since waiting for a slot can take long.
pub struct Spinner(pub ProgressBar);

impl Spinner {
    pub fn start() -> Self {
        let bar = ProgressBar::new_spinner();
        if !bar.is_hidden() {
            bar.enable_steady_tick(Duration::from_millis(120));
        }
        Self(bar)
    }

    pub fn show(&self, progress: &Progress) {
        if let Progress::Fetching(what, left) = progress {
            let more = if *left > 0 { format!(", and then {left} more") } else { String::new() };
            self.0.set_message(format!("Fetching {}{more}", printable(what)));
        }
    }
}

impl Drop for Spinner {
    fn drop(&mut self) {
        self.0.finish_and_clear();
    }
}
