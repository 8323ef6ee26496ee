//! The flags that choose a journal and a part of it, for `log` and `report`.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use jiff::{Timestamp, ZonedDateTime};

use super::remote::{GateArg, Line, Remote};
use super::{GlobalArgs, output, own_runs};
use crate::config::HostName;
use crate::journal::parse_time;
use crate::proxy::{Ask, Question};
use crate::review::{Access, Journals, Query};
use crate::store::StateDir;

#[derive(clap::Args)]
pub struct Scope {
    /// Only this run: its id, or `last` for the one that started last
    #[arg(long, value_name = "ID", value_parser = run)]
    run: Option<String>,
    /// Only requests to this host. `*.shop.example` selects the whole domain. `report` always includes subdomains
    #[arg(long, value_parser = host, value_hint = clap::ValueHint::Hostname)]
    host: Option<(String, bool)>,
    /// Only requests from this crawler
    #[arg(long, value_name = "NAME")]
    crawler: Option<String>,
    /// From this time: 2h, yesterday, 14:30, 2027-01-02, or RFC 3339
    #[arg(long, value_name = "TIME", value_parser = time)]
    since: Option<Timestamp>,
    /// Up to this time
    #[arg(long, value_name = "TIME", value_parser = time)]
    until: Option<Timestamp>,
    /// Also read the journal in this state directory of another gate. May be repeated
    #[arg(long, value_name = "DIR")]
    merge: Vec<PathBuf>,
    #[command(flatten)]
    gate: GateArg,
}

fn run(text: &str) -> Result<String, &'static str> {
    Some(text.trim().to_lowercase()).filter(|it| !it.is_empty()).ok_or("give a run's id, or `last`")
}

/// With whether it stands for a whole domain.
fn host(text: &str) -> Result<(String, bool), String> {
    let domain = text.trim().strip_prefix("*.");
    Ok((domain.unwrap_or(text).parse::<HostName>()?.0, domain.is_some()))
}

fn time(text: &str) -> Result<Timestamp, String> {
    parse_time(text, &ZonedDateTime::now())
}

impl Scope {
    pub fn query(&self) -> Result<Query> {
        let Self { since, until, .. } = *self;
        ensure!(until.is_none() || since <= until, "--since is later than --until");
        let (host, is_domain) = self.host.clone().unzip();
        let (run, crawler) = (self.run.clone(), self.crawler.clone());
        Ok(Query {
            host,
            is_domain: is_domain == Some(true),
            crawler,
            run,
            since,
            until,
            ..Query::default()
        })
    }

    pub fn remote(&self, global: &GlobalArgs) -> Result<Option<Remote>> {
        self.gate.remote(&[
            ("--state-dir", global.state_dir.is_some()),
            ("--merge", !self.merge.is_empty()),
        ])
    }

    pub async fn ask(
        &self,
        remote: &Remote,
        question: Question,
        each: impl FnMut(Line) -> Result<()>,
    ) -> Result<()> {
        let record = if let Question::Record { id, .. } = question { Some(id) } else { None };
        let own_run = own_runs::find(remote, self.run.as_deref(), record)?;
        remote.ask(&Ask { question, own_run }, "", each).await
    }

    /// With `may_wait`, the gate need not have started yet.
    pub async fn journals(&self, global: &GlobalArgs, may_wait: bool) -> Result<Journals> {
        let own = global.state_to_read()?;
        // A mistyped path must not pass for a crawl with no refusals.
        if !own.exists() && (self.merge.is_empty() || global.state_dir.is_some()) {
            let missing = format!("no gate has kept a journal in {}", own.path().display());
            ensure!(
                may_wait,
                "{missing}. Give the gate's own --state-dir or --config, or for a team's gate, --gate"
            );
            output::eprint(format_args!("{missing} yet"));
        }
        let mut states = vec![own];
        for state in self.merge.iter().map(|path| StateDir::new(path)) {
            let path = state.path().display();
            ensure!(
                state.journal().is_dir(),
                "{path} is not a gate's state directory: it has no journal"
            );
            state.check_format()?;
            let real = |it: &StateDir| it.path().canonicalize().ok();
            if states.iter().all(|known| real(known) != real(&state)) {
                states.push(state);
            }
        }
        for state in &states {
            super::status::warn_if_journal_is_incomplete(state).await;
        }
        Ok(Journals { states, access: Access::All })
    }
}
