//! What `log` and `report` ask of the journal, at this machine or at a team's gate.

use std::io;

use anyhow::{Context, Result, bail};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::lost::Losses;
use super::{LostPages, RecordDetail, Report, StoredRun};
use crate::http::refusal::Reason;
use crate::journal::{Filter, Id, Reader, Record};
use crate::store::{History, StateDir};
use crate::target::is_masked;
use crate::util::text::{counted, printable};

pub const LAST_RUN: &str = "last";
/// How many later runs of a crawler whose name differs only in case are passed over.
const MAX_NAMESAKES: u32 = 100;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Query {
    pub host: Option<String>,
    pub is_domain: bool,
    pub crawler: Option<String>,
    /// An id, or `LAST_RUN`.
    pub run: Option<String>,
    pub since: Option<Timestamp>,
    pub until: Option<Timestamp>,
    pub denied: bool,
    pub reason: Option<Reason>,
    pub own_fetches: bool,
    /// Only the last record of each lost page.
    pub lost: bool,
}

/// Which records a reader may see.
#[derive(Clone)]
pub enum Access {
    All,
    Crawler(String),
    Run(String),
}

/// The journals of one gate or several, as one reader may see them.
#[derive(Clone)]
pub struct Journals {
    pub states: Vec<StateDir>,
    pub access: Access,
}

/// The records that answer a query.
pub struct Log {
    reader: Reader,
    /// With `lost`, what its records must match. Every record is needed to tell what is lost.
    lost: Option<Filter>,
    doubt: Option<Doubt>,
}

/// Why the records of the run that was asked for may not be all that it did.
enum Doubt {
    /// Nothing is stored of it. It counts as known once a record of it is found.
    Unknown(String),
    Unfinished(String),
}

impl Journals {
    pub fn of(state: &StateDir) -> Self {
        Self { states: vec![state.clone()], access: Access::All }
    }

    fn permitted(&self) -> Filter {
        match self.access.clone() {
            Access::All => Filter::default(),
            Access::Crawler(name) => Filter { owner: Some(name), ..Filter::default() },
            Access::Run(id) => Filter { run: Some(id), ..Filter::default() },
        }
    }

    fn filter(&self, query: Query, history: &History) -> Result<(Filter, Option<Doubt>)> {
        let Query { host, is_domain, crawler, since, until, denied, reason, own_fetches, .. } =
            query;
        let mut filter = Filter {
            host,
            is_domain,
            crawler,
            since,
            until,
            denied,
            reason,
            own_fetches,
            ..self.permitted()
        };
        let Some(id) = filter.run.take().or(query.run) else { return Ok((filter, None)) };
        let is_permitted =
            |run: &StoredRun| filter.owner.as_ref().is_none_or(|it| *it == run.crawler);
        let run = if id == LAST_RUN {
            let crawler = filter.owner.as_deref().or(filter.crawler.as_deref());
            let of =
                crawler.map(|it| format!(" of the crawler {}", printable(it))).unwrap_or_default();
            let latest = StoredRun::latest(history, None, crawler, MAX_NAMESAKES)?
                .into_iter()
                .find(is_permitted);
            Some(latest.with_context(|| format!("no run{of} is on record"))?)
        } else {
            StoredRun::find(history, &id)?.filter(is_permitted)
        };
        let Some(run) = run else {
            return Ok((Filter { run: Some(id.clone()), ..filter }, Some(Doubt::Unknown(id))));
        };
        filter.since = filter.since.max(Some(run.started_at));
        filter.until = filter.until.into_iter().chain(run.has_ended.then_some(run.last_seen)).min();
        let doubt = run.exit_code.is_none().then(|| Doubt::Unfinished(run.id.clone()));
        Ok((Filter { run: Some(run.id), ..filter }, doubt))
    }

    fn reader(&self, filter: Filter) -> Reader {
        Reader::new(self.states.iter().map(StateDir::journal), filter)
    }

    pub fn log(&self, query: Query) -> Result<Log> {
        // Only a run needs the database.
        let has_run = query.run.is_some() || matches!(self.access, Access::Run(_));
        let (is_lost, history) =
            (query.lost, History::open(if has_run { &self.states } else { &[] })?);
        let (filter, doubt) = self.filter(query, &history)?;
        let lost = is_lost.then(|| filter.clone());
        let filter =
            if is_lost { Filter { denied: false, reason: None, ..filter } } else { filter };
        Ok(Log { reader: self.reader(filter), lost, doubt })
    }

    /// The report, and a warning if there is one. `on_progress` is told how many bytes are left to read.
    pub fn report(
        &self,
        query: Query,
        on_progress: impl FnMut(u64) + Send + 'static,
    ) -> Result<(Report, Option<String>)> {
        let history = History::open(&self.states)?;
        let (filter, doubt) =
            self.filter(Query { is_domain: true, own_fetches: true, ..query }, &history)?;
        let mut reader = self.reader(filter.clone());
        reader.on_progress = Some(Box::new(on_progress));
        let report = Report::of(&mut reader, &filter, &history)?;
        check_run(doubt.as_ref().filter(|_| report.first.is_none()))?;
        Ok((report, warning(&reader, doubt.as_ref())))
    }

    pub fn record(&self, id: Id) -> Result<Option<RecordDetail>> {
        let filter =
            Filter { id: Some(id), since: Some(id.time()), own_fetches: true, ..self.permitted() };
        RecordDetail::find(self.reader(filter), &self.states)
    }

    pub fn lost_pages(&self, run: String) -> Result<LostPages> {
        let mut lost = LostPages::default();
        self.log(Query { run: Some(run), lost: true, ..Query::default() })?.read(|record, _| {
            lost.count += 1;
            lost.masked += u64::from(is_masked(&record.url));
            Ok(())
        })?;
        Ok(lost)
    }
}

impl Log {
    /// Passes each record and its line to `each`. Call it again for what has come since.
    pub fn read(&mut self, mut each: impl FnMut(&Record, &[u8]) -> io::Result<()>) -> Result<()> {
        let mut losses = self.lost.as_ref().map(|it| Losses::new(it.run.is_some()));
        self.reader.read(|record, line| {
            self.doubt.take_if(|it| matches!(it, Doubt::Unknown(_)));
            match &mut losses {
                Some(losses) => losses.add(record, line),
                None => each(record, line),
            }
        })?;
        if let Some((losses, filter)) = losses.zip(self.lost.as_ref()) {
            losses.finish(|record, line, is_lost| {
                if is_lost && filter.matches(record) { each(record, line) } else { Ok(()) }
            })?;
        }
        check_run(self.doubt.as_ref())
    }

    pub fn warning(&self) -> Option<String> {
        warning(&self.reader, self.doubt.as_ref())
    }
}

/// A mistyped id must not pass for a run that lost nothing.
fn check_run(doubt: Option<&Doubt>) -> Result<()> {
    match doubt {
        Some(Doubt::Unknown(id)) => bail!("no run with the id {} is on record", printable(id)),
        _ => Ok(()),
    }
}

fn warning(reader: &Reader, doubt: Option<&Doubt>) -> Option<String> {
    let damage = (reader.damaged > 0).then(|| {
        format!("passed over {} in the journal", counted(reader.damaged, "damaged place"))
    });
    let unfinished = match doubt {
        Some(Doubt::Unfinished(id)) => Some(format!(
            "run {id} is still going, or was cut off, so it may have lost pages that the journal does not show"
        )),
        _ => None,
    };
    damage.into_iter().chain(unfinished).reduce(|first, second| first + "; " + &second)
}
