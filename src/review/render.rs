//! Renders a report. Text from a site or a client is escaped in every format.

use std::io::{self, Write};
use std::time::Duration;

use askama::Template;
use comfy_table::{CellAlignment, presets};

use super::tables::{Cell, Row, Table};
use super::{Chart, Report};
use crate::util::text::{counted, grouped};

/// For the report and the admin page alike.
pub const STYLE: &str = include_str!("../../templates/style.css");
const ROWS_AS_TEXT: usize = 50;
const ROWS_AS_HTML: usize = 1000;
/// These get a line of their own under their row, as they are too wide for a column.
const WIDE_COLUMNS: [&str; 2] = ["samples", "diff"];
const FIRST_CSV_COLUMNS: [&str; 7] =
    ["host", "crawler", "decision", "reason", "rule", "line", "count"];

#[derive(Debug, Clone, Copy, PartialEq, clap::ValueEnum)]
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
            Page { report, sections: sections(report, ROWS_AS_HTML), chart: chart(report) }
                .write_into(out)
        }
    }
}

/// A table with its cells formatted, for text and HTML.
struct Section {
    title: &'static str,
    when_empty: &'static str,
    /// Each with whether it holds numbers.
    columns: Vec<(String, bool)>,
    /// The cells, and the lines to put below them.
    rows: Vec<(Vec<String>, Vec<String>)>,
    left_out: String,
}

fn sections(report: &Report, limit: usize) -> Vec<Section> {
    let is_shown = |table: &Table| table.len > 0 || !table.when_empty.is_empty();
    report.tables().into_iter().filter(is_shown).map(|table| section(table, limit)).collect()
}

fn section(Table { key, title, when_empty, len, row }: Table, limit: usize) -> Section {
    // These are in time order, and the latest rows matter most.
    let keeps_last = matches!(key, "hours" | "robots_changes");
    let skipped = if keeps_last { len.saturating_sub(limit) } else { 0 };
    let rows: Vec<Row> = (skipped..len).take(limit).map(row).collect();
    let first = rows.first().map_or(&[][..], Vec::as_slice);
    let used = (0..first.len()).filter(|&at| rows.iter().any(|row| !row[at].1.shown().is_empty()));
    let (wide, narrow): (Vec<_>, Vec<_>) =
        used.partition(|&at| WIDE_COLUMNS.contains(&first[at].0));
    let column = |&at: &usize| {
        let (name, cell) = &first[at];
        (name.trim_end_matches("_ms").replace('_', " "), cell.is_number())
    };
    let format_row = |row: &Row| {
        let shown = |at: &[usize]| at.iter().map(|&at| row[at].1.shown()).collect::<Vec<_>>();
        (shown(&narrow), shown(&wide).iter().flat_map(|it| it.lines()).map(String::from).collect())
    };
    let left_out = match len - rows.len() {
        0 => String::new(),
        more => format!("And {} more, which the csv and json formats list.", grouped(more as u64)),
    };
    let columns = narrow.iter().map(column).collect();
    Section { title, when_empty, columns, rows: rows.iter().map(format_row).collect(), left_out }
}

impl Report {
    fn title(&self) -> String {
        let host = self.evidence.as_ref().map(|it| format!(" for {}", it.host));
        format!("crawlgate report{}", host.unwrap_or_default())
    }

    fn period(&self) -> String {
        if self.first.is_none() {
            return "No records match.".into();
        }
        let [first, last] = [self.first, self.last].map(|time| Cell::Time(time).shown());
        let requests = counted(self.totals.requests, "request");
        let mut text = format!("{requests} from {first} to {last}. All times are UTC.");
        let Some(evidence) = &self.evidence else { return text };
        let all = counted(evidence.sent, "request");
        let own = grouped(evidence.own_fetches);
        text +=
            &format!(" The site was sent {all}, counting {own} of the gate's own for its rules.");
        if evidence.shortest_gap_ms.is_some() {
            let gap = Cell::Millis(evidence.shortest_gap_ms).shown();
            text += &format!(
                " Apart from its robots.txt, no two were sent closer together than {gap}."
            );
        }
        text
    }
}

fn text(report: &Report, out: &mut impl Write) -> io::Result<()> {
    writeln!(out, "{}\n{}", report.title(), report.period())?;
    if report.first.is_none() && report.evidence.is_none() {
        return Ok(());
    }
    for section in sections(report, ROWS_AS_TEXT) {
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

/// Quotes text that a spreadsheet would run as a formula, even one that splits cells at `;`.
fn escape_formulas(text: String) -> String {
    let mut safe = String::with_capacity(text.len());
    let mut may_start_cell = true;
    for c in text.chars() {
        if may_start_cell && matches!(c, '=' | '+' | '-' | '@') {
            safe.push('\'');
        }
        safe.push(c);
        may_start_cell = c == ';' || may_start_cell && (c.is_whitespace() || c == '"');
    }
    safe
}

#[derive(Template)]
#[template(path = "report.html")]
struct Page<'a> {
    report: &'a Report,
    sections: Vec<Section>,
    chart: Option<Chart>,
}

fn chart(report: &Report) -> Option<Chart> {
    let hours = &report.evidence.as_ref()?.hours;
    let first = hours.first()?.start.0;
    let length = (hours.last()?.start.0.as_second() - first.as_second()) / 3600 + 1;
    let step = Duration::from_hours((length as u64).div_ceil(72));
    let bars = ((length as u64).div_ceil(step.as_secs() / 3600) as usize).max(24);
    let points = hours.iter().map(|it| (it.start.0, vec![it.requests]));
    Some(Chart::new("Requests sent", &["sent"], first, step, bars, points))
}
