//! The pages that were taken, and under which rules. It is kept with a dataset, so it needs nothing from the journal.

mod read;
mod summary;

use std::borrow::Cow;
use std::io;

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use foldhash::HashSet;
use serde::{Deserialize, Serialize};

pub use read::{TakenPage, read_manifest};

use self::summary::Summary;
use super::spreadsheet::escape_formulas;
use super::{Journals, Query};
use crate::config::Purposes;
use crate::http::refusal::Reason;
use crate::journal::{Decision, Id, Record, Time};
use crate::policy::Exception;
use crate::store::History;
use crate::util::text::{counted, printable};

const PIECE_BYTES: usize = 64 << 10;

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, clap::ValueEnum)]
pub enum ManifestFormat {
    Jsonl,
    Csv,
    Summary,
}

/// Scripts rely on these names. The journal has the same, but for the last two.
#[derive(Serialize)]
struct Row<'a> {
    time: Time,
    url: &'a str,
    method: &'a str,
    status: Option<u16>,
    bytes: Option<u64>,
    sha256: Option<&'a str>,
    crawler: &'a str,
    agent: &'a str,
    purposes: Purposes,
    signals: &'a [Cow<'a, str>],
    /// What report mode did not enforce.
    reason: Option<Reason>,
    exception: Option<&'a str>,
    group: Option<&'a str>,
    rule: Option<&'a str>,
    cache: Option<&'a str>,
    signed: Option<&'a str>,
    run: Option<&'a str>,
    id: Id,
    robots_sha256: Option<&'a str>,
    /// The file itself, in the first row that has its digest.
    #[serde(skip_serializing_if = "Option::is_none")]
    robots_txt: Option<String>,
    /// In its place, if text would not keep every byte.
    #[serde(skip_serializing_if = "Option::is_none")]
    robots_txt_base64: Option<String>,
}

const CSV_HEADING: &str = "time,url,method,status,bytes,sha256,crawler,agent,purposes,signals,reason,exception,group,rule,cache,signed,run,id,robots_sha256,robots_txt_base64\n";

/// Whether a crawler got all or part of a page's content. A body that was cut is no page.
fn is_taken(record: &Record) -> bool {
    let is_whole = match record.decision {
        Decision::Allow => record.reason.is_none(),
        Decision::WouldDeny => !record.cut,
        Decision::Deny | Decision::Error => false,
    };
    is_whole
        && matches!(record.status, Some(200..=203 | 206))
        && !matches!(&*record.method, "HEAD" | "CONNECT" | "OPTIONS")
        && record.blocked.is_empty()
        && !record.metadata_only
        && !matches!(
            record.path_and_query().split('?').next(),
            Some("/robots.txt" | "/.well-known/tdmrep.json")
        )
        && !record.exception.contains(Exception::PassThrough.name())
}

impl<'a> Row<'a> {
    fn of(record: &'a Record) -> Self {
        let some = |text: &'a str| Some(text).filter(|it| !it.is_empty());
        Self {
            time: record.time,
            url: &record.url,
            method: &record.method,
            status: record.status,
            bytes: record.bytes,
            sha256: some(&record.sha256),
            crawler: &record.crawler,
            agent: &record.agent,
            purposes: record.purposes,
            signals: &record.signals,
            reason: record.reason,
            exception: some(&record.exception),
            group: some(&record.group),
            rule: some(&record.rule),
            cache: some(&record.cache),
            signed: some(&record.signed),
            run: some(&record.run),
            id: record.id,
            robots_sha256: some(&record.robots_sha256),
            robots_txt: None,
            robots_txt_base64: None,
        }
    }

    /// In the order of `CSV_HEADING`.
    fn cells(self) -> [String; 20] {
        let text = |text: &str| escape_formulas(printable(text).into());
        let some = |cell: Option<&str>| cell.map(text).unwrap_or_default();
        let number = |number: Option<u64>| number.map(|it| it.to_string()).unwrap_or_default();
        [
            self.time.0.to_string(),
            text(self.url),
            text(self.method),
            number(self.status.map(u64::from)),
            number(self.bytes),
            some(self.sha256),
            text(self.crawler),
            text(self.agent),
            self.purposes.iter().map(|it| it.name()).collect::<Vec<_>>().join(" "),
            text(&self.signals.join(" | ")),
            some(self.reason.map(Reason::name)),
            some(self.exception),
            some(self.group),
            some(self.rule),
            some(self.cache),
            some(self.signed),
            some(self.run),
            self.id.to_string(),
            some(self.robots_sha256),
            some(self.robots_txt_base64.as_deref()),
        ]
    }
}

/// Writes rows, and keeps count of what they lack.
struct Rows {
    history: History,
    is_csv: bool,
    files_written: HashSet<String>,
    files_missing: u64,
}

impl Rows {
    fn write(&mut self, record: &Record, out: &mut Vec<u8>) -> io::Result<()> {
        let mut row = Row::of(record);
        if let Some(sha256) = row.robots_sha256.filter(|&it| !self.files_written.contains(it)) {
            self.files_written.insert(sha256.into());
            match self.history.robots_file(sha256).map_err(io::Error::other)? {
                Some(file) => match str::from_utf8(&file).ok().filter(|_| !self.is_csv) {
                    Some(text) => row.robots_txt = Some(text.into()),
                    None => row.robots_txt_base64 = Some(BASE64_STANDARD.encode(&file)),
                },
                None => self.files_missing += 1,
            }
        }
        if self.is_csv {
            let mut sheet = csv::WriterBuilder::new().buffer_capacity(1024).from_writer(out);
            sheet.write_record(row.cells())?;
            return sheet.flush();
        }
        serde_json::to_writer(&mut *out, &row)?;
        out.push(b'\n');
        Ok(())
    }
}

impl Journals {
    /// Hands the manifest to `out` in pieces of whole lines, and returns any warnings.
    pub fn manifest(
        &self,
        query: Query,
        format: ManifestFormat,
        mut out: impl FnMut(&str) -> io::Result<()>,
    ) -> Result<Vec<String>> {
        let is_csv = format == ManifestFormat::Csv;
        let mut rows = Rows {
            history: History::open(&self.states)?,
            is_csv,
            files_written: HashSet::default(),
            files_missing: 0,
        };
        let mut summary = (format == ManifestFormat::Summary).then(Summary::default);
        let (mut log, mut piece) =
            (self.log(query)?, Vec::from(if is_csv { CSV_HEADING } else { "" }));
        let (mut taken, mut without_purposes) = (0, 0);
        log.read(|record, _| {
            let is_taken = is_taken(record);
            taken += u64::from(is_taken);
            without_purposes += u64::from(is_taken && record.purposes.is_empty());
            match &mut summary {
                Some(summary) => summary.add(record, is_taken),
                None if is_taken => rows.write(record, &mut piece)?,
                None => {}
            }
            if piece.len() >= PIECE_BYTES {
                out(&String::from_utf8_lossy(&piece))?;
                piece.clear();
            }
            Ok(())
        })?;
        out(&summary.map_or_else(|| String::from_utf8_lossy(&piece).into(), Summary::finish))?;
        let warnings = [
            log.warning(),
            (taken == 0).then(|| "no page was downloaded in these records".into()),
            (without_purposes > 0).then(|| format!("{} came with no purposes declared, so the journal has no digest or meta tags for them", counted(without_purposes, "page"))),
            (rows.files_missing > 0).then(|| format!("the database no longer has {}, so only their digests are given", counted(rows.files_missing, "robots.txt file"))),
        ];
        Ok(warnings.into_iter().flatten().collect())
    }
}
