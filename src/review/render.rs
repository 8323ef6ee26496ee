//! Renders a report. Text from a site or a client is escaped in every format.

use std::io::{self, Write};
use std::time::Duration;

use askama::Template;
use comfy_table::{CellAlignment, presets};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::evidence::Evidence;
use super::spreadsheet::escape_formulas;
use super::tables::{Cell, Table};
use super::{Chart, Report, Section};
use crate::util::text::{counted, grouped, printable};

/// For the report and the admin page alike.
pub const STYLE: &str = include_str!("../../templates/style.css");
const ROWS_AS_TEXT: usize = 50;
const ROWS_AS_HTML: usize = 1000;
const MAX_BARS: u64 = 72;
const FIRST_CSV_COLUMNS: [&str; 7] =
    ["host", "crawler", "decision", "reason", "rule", "line", "count"];

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, clap::ValueEnum)]
pub enum Format {
    Text,
    Json,
    Csv,
    Html,
}

pub fn render(report: &Report, format: Format, out: &mut impl Write) -> io::Result<()> {
    match format {
        Format::Text => text(report, out),
        Format::Json => {
            serde_json::to_writer_pretty(&mut *out, report)?;
            writeln!(out)
        }
        Format::Csv => csv(&report.tables(), out),
        Format::Html => {
            let is_for_owner = report.evidence.is_some();
            let tables = if is_for_owner { report.tables_for_owner() } else { report.tables() };
            Page {
                report,
                introduction: report.introduction(is_for_owner),
                sections: Section::all(tables, ROWS_AS_HTML),
            }
            .write_into(out)
        }
    }
}

impl Report {
    fn title(&self) -> String {
        let host = self.evidence.as_ref().map(|it| format!(" for {}", it.host));
        format!("crawlgate report{}", host.unwrap_or_default())
    }

    /// Whose requests it counts, unless it counts all.
    fn sender(&self) -> String {
        let crawler = self.crawler.iter().map(|it| format!(" by the crawler {}", printable(it)));
        crawler.chain(self.run.iter().map(|it| format!(" in run {}", printable(it)))).collect()
    }

    /// What the sites' own logs should show.
    pub fn headline(&self) -> String {
        let who = if self.evidence.is_some() { "The site was" } else { "Sites were" };
        let sender = self.sender();
        let (all, own) = (counted(self.traffic.sent, "request"), grouped(self.traffic.own_fetches));
        let mut text = format!(
            "{who} sent {all}{sender}. Of those, the gate itself made {own}, for files such as robots.txt."
        );
        if let Some(gap) = self.evidence.as_ref().and_then(|it| it.shortest_gap_ms) {
            let gap = Cell::Millis(Some(gap)).shown();
            text += &format!(
                " Apart from robots.txt, no two of them were sent closer together than {gap}."
            );
        }
        text
    }

    fn introduction(&self, is_for_owner: bool) -> String {
        if self.first.is_none() {
            return format!("No records match{}.", self.sender());
        }
        let [first, last] = [self.first, self.last].map(|time| Cell::Time(time).shown());
        let mut text = format!(
            "{}\nThe records are from {first} to {last}. All times are UTC.",
            self.headline()
        );
        if !is_for_owner {
            let (requests, lost) = (
                counted(self.traffic.totals.requests, "request"),
                counted(self.pages_lost(), "page"),
            );
            text += &format!(" Crawlers made {requests}, and lost {lost}.");
        }
        text
    }

    /// What a domain was sent in each hour, up to the end of the period.
    pub fn chart(&self) -> Option<Chart> {
        let Evidence { hours, since, until, .. } = self.evidence.as_ref()?;
        let hour = |time: Timestamp| time.as_second().div_euclid(3600);
        let first = hours.first()?.start.0;
        let end = hour(*until).max(hour(hours.last()?.start.0)) + 1;
        let length = (end - hour(since.map_or(first, |it| it.min(first)))).max(24) as u64;
        let step = length.div_ceil(MAX_BARS);
        let bars = length.div_ceil(step);
        let start = Timestamp::from_second((end - (bars * step) as i64) * 3600).ok()?;
        let points = hours.iter().map(|it| (it.start.0, vec![it.requests]));
        Some(Chart::new(
            "Requests sent",
            &["sent"],
            start,
            Duration::from_hours(step),
            bars as usize,
            points,
        ))
    }
}

fn text(report: &Report, out: &mut impl Write) -> io::Result<()> {
    writeln!(out, "{}\n{}", report.title(), report.introduction(false))?;
    if report.first.is_none() && report.evidence.is_none() {
        return Ok(());
    }
    for section in Section::all(report.tables(), ROWS_AS_TEXT) {
        writeln!(out, "\n{}", section.title)?;
        if section.rows.is_empty() {
            writeln!(out, "  {}", section.when_empty)?;
            continue;
        }
        let mut table = comfy_table::Table::new();
        table.load_style(presets::NOTHING);
        table.set_header(section.columns.iter().map(|(name, _)| name.to_uppercase()));
        table.add_rows(section.rows.iter().map(|(cells, _)| cells));
        let numbers = table.column_iter_mut().zip(&section.columns).filter(|(_, it)| it.1);
        numbers.for_each(|(column, _)| column.set_cell_alignment(CellAlignment::Right));
        // Nothing goes below the header.
        let below = [&[][..]].into_iter().chain(section.rows.iter().map(|(_, below)| &below[..]));
        for (line, below) in table.lines().zip(below) {
            writeln!(out, " {}", line.trim_end())?;
            below.iter().try_for_each(|line| writeln!(out, "      {line}"))?;
        }
        if !section.left_out.is_empty() {
            writeln!(out, "  {}", section.left_out)?;
        }
    }
    if report.evidence.is_some() {
        writeln!(
            out,
            "\nThis has your own addresses and notes. For the site's owner, use --format html."
        )?;
    }
    Ok(())
}

/// One sheet, whose first column says which table each row is from.
fn csv(tables: &[Table], out: &mut impl Write) -> io::Result<()> {
    let mut columns = Vec::new();
    for (name, _) in tables.iter().filter(|it| it.len > 0).rev().flat_map(|it| (it.row)(0)) {
        if !columns.contains(&name) {
            columns.push(name);
        }
    }
    let rank = |name: &&str| FIRST_CSV_COLUMNS.iter().position(|it| it == name);
    columns.sort_by_key(|name| rank(name).unwrap_or(usize::MAX));
    let mut sheet = csv::Writer::from_writer(Vec::new());
    sheet.write_record(["section"].iter().chain(&columns))?;
    for table in tables {
        for row in (0..table.len).map(&table.row) {
            let cells = columns.iter().map(|column| row.iter().find(|(name, _)| name == column));
            let cells = cells
                .map(|it| it.map(|(_, cell)| escape_formulas(cell.exact())).unwrap_or_default());
            sheet.write_record([table.key.to_owned()].into_iter().chain(cells))?;
        }
    }
    out.write_all(&sheet.into_inner().map_err(|error| error.into_error())?)
}

#[derive(Template)]
#[template(path = "report.html")]
struct Page<'a> {
    report: &'a Report,
    sections: Vec<Section>,
    introduction: String,
}
