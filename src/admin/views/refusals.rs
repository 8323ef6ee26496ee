use std::sync::Arc;

use askama::Template;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::period::{PERIODS, Period};
use super::{NoParams, Problem, ROWS_SHOWN, blocking, menu_entry};
use crate::admin::Admin;
use crate::config::HostName;
use crate::journal::{Filter, Reader, Record, latest_refusals};
use crate::review::{Journals, RecordDetail, Refused, Report, Section};
use crate::store::History;
use crate::target::SearchText;

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Params {
    host: String,
    url: String,
    crawler: String,
    reason: String,
    hours: u32,
    /// `rule`, or empty for a list.
    group: String,
    until: Option<Timestamp>,
}

#[derive(Default, Serialize)]
pub struct Latest {
    /// Newest first.
    pub records: Vec<Box<RawValue>>,
    /// Whether older ones match too.
    pub is_partial: bool,
    /// The `until` of the next page.
    next: Option<Timestamp>,
}

impl Latest {
    pub async fn read(admin: &Admin, filter: Filter, limit: usize) -> Result<Self, Problem> {
        let folder = admin.gate.state.journal();
        let page = blocking(move || Ok(latest_refusals(&folder, &filter, limit)?)).await?;
        let records = page.lines.iter().map(|line| serde_json::from_slice(line));
        Ok(Self {
            records: records.collect::<Result<_, _>>()?,
            is_partial: page.next.is_some(),
            next: page.next,
        })
    }

    pub fn rows(&self) -> impl Iterator<Item = Record<'_>> {
        self.records.iter().filter_map(|line| Record::parse(line.get().as_bytes()))
    }
}

#[derive(Default, Template, Serialize)]
#[template(path = "admin/refusals.html")]
pub struct Refusals {
    #[serde(skip)]
    params: Params,
    #[serde(flatten)]
    refusals: Latest,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    rules: Vec<Refused>,
    #[serde(skip)]
    sections: Vec<Section>,
}
menu_entry!(Refusals, "/refusals");

impl Refusals {
    fn has_usual_period(&self) -> bool {
        PERIODS.iter().any(|it| it.0 == self.params.hours)
    }

    fn link(&self, until: Option<Timestamp>) -> String {
        let query = serde_urlencoded::to_string(Params { until, ..self.params.clone() });
        format!("/refusals?{}", query.expect("plain data"))
    }
}

pub async fn refusals(admin: Arc<Admin>, params: Params) -> Result<Refusals, Problem> {
    let [host, url, crawler, reason] = [&params.host, &params.url, &params.crawler, &params.reason]
        .map(|text| Some(text.trim()).filter(|it| !it.is_empty()));
    // As with `log --host`, this is one whole domain.
    let domain = host.and_then(|it| it.strip_prefix("*.")?.parse::<HostName>().ok());
    let filter = Filter {
        is_domain: true,
        host: domain.as_ref().map(|it| it.0.clone()),
        host_search: host.filter(|_| domain.is_none()).map(SearchText::for_hosts),
        url_search: url.map(SearchText::for_urls),
        crawler: crawler.map(Into::into),
        reason: reason.map(str::parse).transpose().map_err(Problem::bad)?,
        since: Period { hours: params.hours }.since(),
        until: params.until,
        only_refused_files: true,
        ..Filter::default()
    };
    if params.group.is_empty() {
        let refusals = Latest::read(&admin, filter, ROWS_SHOWN).await?;
        return Ok(Refusals { refusals, params, ..Refusals::default() });
    }
    let mut reader = Reader::new([admin.gate.state.journal()], filter.clone());
    let report = blocking(move || Report::of(&mut reader, &filter, &History::open(&[])?)).await?;
    let sections = report.sections(&["refusals"], ROWS_SHOWN);
    Ok(Refusals { params, sections, rules: report.refusals, ..Refusals::default() })
}

#[derive(Template, Serialize)]
#[template(path = "admin/record.html")]
pub struct Detail {
    #[serde(flatten)]
    decision: RecordDetail,
}
menu_entry!(Detail, "/refusals");

pub async fn record(admin: Arc<Admin>, id: String, _: NoParams) -> Result<Detail, Problem> {
    let id = id.parse().map_err(Problem::bad)?;
    let found = blocking(move || Journals::of(&admin.gate.state).record(id)).await?;
    let decision = found.ok_or(Problem::not_found("The journal has no record with this id."))?;
    Ok(Detail { decision })
}
