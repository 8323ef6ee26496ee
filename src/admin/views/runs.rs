use std::sync::Arc;
use std::time::Duration;

use askama::Template;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Download, NoParams, Problem, ROWS_SHOWN, blocking, menu_entry};
use crate::admin::Admin;
use crate::journal::Decision;
use crate::review::{Journals, LostPages, Query, Report, Section, StoredRun, UrlList};
use crate::store::History;
use crate::util::text::counted;

const SHOWN: u32 = 100;
/// A run that is alive is stored every few seconds.
const MAX_SILENCE: Duration = Duration::from_secs(30);

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Params {
    crawler: String,
    /// The id of the newest run to show.
    from: Option<String>,
}

#[derive(Template, Serialize)]
#[template(path = "admin/runs.html")]
pub struct Runs {
    #[serde(skip)]
    crawler: String,
    /// Newest first.
    runs: Vec<Row>,
    /// The `from` of the next page.
    next: Option<String>,
}
menu_entry!(Runs, "/runs");

#[derive(Serialize)]
struct Row {
    id: String,
    crawler: String,
    command: String,
    started_at: Timestamp,
    /// In seconds.
    took: f64,
    /// `running`, `ended`, or `cut_off` if its gate or its machine went first.
    state: &'static str,
    exit_code: Option<u8>,
    allowed: u64,
    refused: u64,
    failed: u64,
    lost: Option<LostPages>,
}

impl From<StoredRun> for Row {
    fn from(run: StoredRun) -> Self {
        let StoredRun {
            id, crawler, command, started_at, last_seen, has_ended, summary, lost, ..
        } = run;
        let [allowed, denied, would_deny, failed] = Decision::ALL.map(|it| summary.total(it));
        let state = match has_ended {
            true if run.exit_code.is_some() => "ended",
            true => "cut_off",
            false if last_seen + MAX_SILENCE < Timestamp::now() => "cut_off",
            false => "running",
        };
        let took = started_at.duration_until(last_seen).unsigned_abs().as_secs_f64();
        Self {
            id,
            crawler,
            command,
            started_at,
            took,
            state,
            exit_code: run.exit_code,
            allowed,
            refused: denied + would_deny,
            failed,
            lost,
        }
    }
}

impl Row {
    /// The class of its tag, and its words.
    fn outcome(&self) -> (&str, String) {
        let count = self.lost.map(|it| it.count);
        let lost = count.filter(|&it| it > 0).map(|it| format!("lost {}", counted(it, "page")));
        let trouble = match (self.state, self.exit_code) {
            ("running", _) => return ("", "running".into()),
            ("cut_off", _) => Some("cut off".into()),
            (_, Some(code @ 1..)) => Some(format!("exited with {code}")),
            _ if count.is_none() => Some("losses not counted".into()),
            _ => (self.allowed + self.refused + self.failed == 0).then(|| "no requests".into()),
        };
        match (trouble, lost) {
            (None, None) => ("allow", "lost no page".into()),
            (Some(trouble), None) => ("paused", trouble),
            (None, Some(lost)) => ("deny", lost),
            (Some(trouble), Some(lost)) => ("deny", format!("{trouble}, {lost}")),
        }
    }
}

fn history(admin: &Admin) -> anyhow::Result<History> {
    Ok(History::open(std::slice::from_ref(&admin.gate.state))?)
}

pub async fn runs(admin: Arc<Admin>, Params { crawler, from }: Params) -> Result<Runs, Problem> {
    blocking(move || {
        let only = Some(&*crawler).filter(|it| !it.is_empty());
        let mut runs = StoredRun::latest(&history(&admin)?, from.as_deref(), only, SHOWN + 1)?;
        let next = runs.split_off(runs.len().min(SHOWN as usize)).pop().map(|it| it.id);
        Ok(Runs { runs: runs.into_iter().map(Row::from).collect(), next, crawler })
    })
    .await
}

#[derive(Template, Serialize)]
#[template(path = "admin/run.html")]
pub struct RunPage {
    #[serde(flatten)]
    run: Row,
    report: Report,
}
menu_entry!(RunPage, "/runs");

impl RunPage {
    fn sections(&self) -> Vec<Section> {
        self.report.sections(
            &["lost", "refusals", "blocks", "endless", "crawlers_by_host", "statuses"],
            ROWS_SHOWN,
        )
    }
}

async fn find(admin: &Arc<Admin>, id: String) -> Result<(StoredRun, Journals, Query), Problem> {
    let (journals, admin) = (Journals::of(&admin.gate.state), admin.clone());
    let run = blocking(move || StoredRun::find(&history(&admin)?, &id)).await?;
    let run = run.ok_or(Problem::not_found("No run with this id is on record."))?;
    let query = Query { run: Some(run.id.clone()), ..Query::default() };
    Ok((run, journals, query))
}

pub async fn run(admin: Arc<Admin>, id: String, _: NoParams) -> Result<RunPage, Problem> {
    let (run, journals, query) = find(&admin, id).await?;
    blocking(move || Ok(RunPage { run: run.into(), report: journals.report(query, |_| {})?.0 }))
        .await
}

pub async fn lost_urls(admin: Arc<Admin>, id: String, _: NoParams) -> Result<Download, Problem> {
    let (run, journals, query) = find(&admin, id).await?;
    blocking(move || {
        let (mut urls, mut content) = (UrlList::default(), Vec::new());
        journals
            .log(Query { lost: true, ..query })?
            .read(|record, _| urls.write(record, &mut content))?;
        Ok(Download {
            name: format!("lost-{}.txt", run.id),
            content_type: "text/plain; charset=utf-8",
            content,
        })
    })
    .await
}
