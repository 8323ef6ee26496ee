use std::sync::Arc;

use askama::Template;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use tokio::task::spawn_blocking;

use super::{Problem, menu_entry};
use crate::admin::Admin;
use crate::config::HostName;
use crate::journal::{Filter, Record, latest_refusals};
use crate::review::RecordDetail;

const SHOWN: usize = 200;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Params {
    host: String,
    crawler: String,
    reason: String,
}

#[derive(Serialize)]
pub struct Latest {
    /// Newest first.
    pub records: Vec<Box<RawValue>>,
    /// Whether older ones may match too.
    pub is_partial: bool,
}

impl Latest {
    pub async fn read(admin: &Admin, filter: Filter, limit: usize) -> Result<Self, Problem> {
        let folder = admin.state.journal();
        let (lines, is_partial) =
            spawn_blocking(move || latest_refusals(&folder, &filter, limit)).await??;
        let records = lines.iter().map(|line| serde_json::from_slice(line));
        Ok(Self { records: records.collect::<Result<_, _>>()?, is_partial })
    }

    pub fn rows(&self) -> impl Iterator<Item = Record<'_>> {
        self.records.iter().filter_map(|line| Record::parse(line.get().as_bytes()))
    }
}

#[derive(Template, Serialize)]
#[template(path = "admin/refusals.html")]
pub struct Refusals {
    #[serde(skip)]
    params: Params,
    #[serde(flatten)]
    refusals: Latest,
}
menu_entry!(Refusals, "/refusals");

pub async fn refusals(admin: Arc<Admin>, params: Params) -> Result<Refusals, Problem> {
    let [host, crawler, reason] = [&params.host, &params.crawler, &params.reason]
        .map(|text| Some(text.trim()).filter(|it| !it.is_empty()));
    let host = host.map(str::parse::<HostName>).transpose().map_err(Problem::bad)?;
    let filter = Filter {
        host: host.map(|host| host.0.parse()).transpose()?,
        crawler: crawler.map(Into::into),
        reason: reason.map(str::parse).transpose().map_err(Problem::bad)?,
        ..Filter::default()
    };
    Ok(Refusals { refusals: Latest::read(&admin, filter, SHOWN).await?, params })
}

#[derive(Template, Serialize)]
#[template(path = "admin/record.html")]
pub struct Detail {
    #[serde(flatten)]
    decision: RecordDetail,
}
menu_entry!(Detail, "/refusals");

pub async fn record(admin: Arc<Admin>, id: String) -> Result<Detail, Problem> {
    let id = id.parse().map_err(Problem::bad)?;
    let find = move || RecordDetail::find(std::slice::from_ref(&admin.state), id);
    let found = spawn_blocking(find).await??;
    let decision = found.ok_or(Problem::not_found("The journal has no record with this id."))?;
    Ok(Detail { decision })
}
