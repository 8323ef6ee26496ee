//! Draws a report. Whatever a site or a client wrote stays text in each format.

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
        Format::Json => serde_json::to_writer_pretty(&mut *out, report)
            .map_err(io::Error::from)
            .and_then(|()| writeln!(out)),
        Format::Csv => csv(&report.tables(), out),
        Format::Html => {
            Page { report, sections: sections(report, ROWS_AS_HTML), chart: chart(report) }
                .write_into(out)
        }
    }
}

/// A table, ready for a person.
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
    let section = |table: Table| {
        // The latest hours and changes matter most, and they come last.
        let skipped = if matches!(table.key, "hours" | "robots_changes") {
            table.len.saturating_sub(limit)
        } else {
            0
        };
        let rows: Vec<Row> = (skipped..table.len).take(limit).map(table.row).collect();
        let is_used = |at: usize| rows.iter().any(|row| !row[at].1.shown().is_empty());
        let first = rows.first().map_or(&[][..], Vec::as_slice);
        let (wide, narrow): (Vec<_>, Vec<_>) = (0..first.len())
            .filter(|&at| is_used(at))
            .partition(|&at| WIDE_COLUMNS.contains(&first[at].0));
        let lines = |row: &Row| {
            wide.iter()
                .flat_map(|&at| row[at].1.shown().lines().map(String::from).collect::<Vec<_>>())
                .collect()
        };
        let more = (table.len - rows.len()) as u64;
        Section {
            title: table.title,
            when_empty: table.when_empty,
            columns: narrow
                .iter()
                .map(|&at| {
                    (first[at].0.trim_end_matches("_ms").replace('_', " "), first[at].1.is_number())
                })
                .collect(),
            rows: rows
                .iter()
                .map(|row| (narrow.iter().map(|&at| row[at].1.shown()).collect(), lines(row)))
                .collect(),
            left_out: if more == 0 {
                String::new()
            } else {
                format!("And {} more, which the csv and json formats list.", grouped(more))
            },
        }
    };
    report
        .tables()
        .into_iter()
        .filter(|table| table.len > 0 || !table.when_empty.is_empty())
        .map(section)
        .collect()
}

impl Report {
    fn title(&self) -> String {
        self.evidence
            .as_ref()
            .map_or("crawlgate report".into(), |it| format!("crawlgate report for {}", it.host))
    }

    fn period(&self) -> String {
        if self.first.is_none() {
            return "No records match.".into();
        }
        let [first, last] = [self.first, self.last].map(|time| Cell::Time(time).shown());
        let gap = self.evidence.as_ref().and_then(|it| it.shortest_gap_ms);
        let gap = gap.map(|gap| {
            let gap = Cell::Millis(Some(gap)).shown();
            format!(" Apart from its robots.txt, no two were sent closer together than {gap}.")
        });
        let sent = self.evidence.as_ref().map(|it| {
            let (all, own) = (counted(it.sent, "request"), grouped(it.own_fetches));
            format!(" The site was sent {all}, counting {own} of the gate's own for its rules.")
        });
        format!(
            "{} from {first} to {last}. All times are UTC.{}{}",
            counted(self.totals.requests, "request"),
            sent.unwrap_or_default(),
            gap.unwrap_or_default()
        )
    }
}

fn text(report: &Report, out: &mut impl Write) -> io::Result<()> {
    writeln!(out, "{}\n{}", report.title(), report.period())?;
    for section in sections(report, ROWS_AS_TEXT)
        .iter()
        .filter(|_| report.first.is_some() || report.evidence.is_some())
    {
        writeln!(out, "\n{}", section.title)?;
        if section.rows.is_empty() {
            writeln!(out, "  {}", section.when_empty)?;
            continue;
        }
        let mut table = comfy_table::Table::new();
        table
            .load_style(presets::NOTHING)
            .set_header(section.columns.iter().map(|(name, _)| name.to_uppercase()));
        table.add_rows(section.rows.iter().map(|(cells, _)| cells));
        for (column, _) in
            table.column_iter_mut().zip(&section.columns).filter(|(_, (_, is_number))| *is_number)
        {
            column.set_cell_alignment(CellAlignment::Right);
        }
        for (line, below) in table
            .lines()
            .zip([&Vec::new()].into_iter().chain(section.rows.iter().map(|(_, below)| below)))
        {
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
    for (name, _) in
        tables.iter().filter(|table| table.len > 0).rev().flat_map(|table| (table.row)(0))
    {
        columns.extend((!columns.contains(&name)).then_some(name));
    }
    columns.sort_by_key(|name| {
        ["host", "crawler", "decision", "reason", "rule", "line", "count"]
            .iter()
            .position(|it| it == name)
            .unwrap_or(usize::MAX)
    });
    let mut sheet = csv::Writer::from_writer(Vec::new());
    sheet.write_record(["section"].iter().chain(&columns))?;
    for (table, row) in
        tables.iter().flat_map(|table| (0..table.len).map(move |at| (table, (table.row)(at))))
    {
        let cell = |column: &&str| {
            row.iter().find(|(name, _)| name == column).map(|(_, cell)| inert(cell.exact()))
        };
        sheet.write_record(
            [table.key.to_owned()]
                .into_iter()
                .chain(columns.iter().map(|it| cell(it).unwrap_or_default())),
        )?;
    }
    out.write_all(&sheet.into_inner().map_err(|error| error.into_error())?)
}

/// A spreadsheet would run text that starts like a formula, also where it takes `;` for the separator.
fn inert(text: String) -> String {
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
    let (first, last) = (hours.first()?.start.0, hours.last()?.start.0);
    let length = (last.as_second() - first.as_second()) / 3600 + 1;
    let step = Duration::from_hours((length as u64).div_ceil(72));
    let bars = ((length as u64).div_ceil(step.as_secs() / 3600) as usize).max(24);
    Some(Chart::new(
        "Requests sent",
        &["sent"],
        first,
        step,
        bars,
        hours.iter().map(|it| (it.start.0, vec![it.requests])),
    ))
}
