//! A table with its cells formatted, for text, the HTML report and the admin page.

use askama::Template;

use super::Report;
use super::groups::OTHERS;
use super::tables::{Row, Table};
use crate::util::text::grouped;

/// These get a line of their own under their row, as they are too wide for a column.
const WIDE_COLUMNS: [&str; 2] = ["samples", "diff"];

#[derive(Template)]
#[template(path = "section.html")]
pub struct Section {
    pub(super) title: &'static str,
    pub(super) when_empty: &'static str,
    /// Each with whether it holds numbers.
    pub(super) columns: Vec<(String, bool)>,
    /// The cells, and the lines to put below them.
    pub(super) rows: Vec<(Vec<String>, Vec<String>)>,
    pub(super) left_out: String,
    /// Whether each host links to its page.
    has_links: bool,
}

impl askama::filters::HtmlSafe for Section {}

impl Report {
    /// The tables with these keys, for the admin page.
    pub fn sections(&self, keys: &[&str], limit: usize) -> Vec<Section> {
        let mut tables = self.tables();
        let take =
            |key: &&str| Some(tables.swap_remove(tables.iter().position(|it| it.key == *key)?));
        let sections = Section::all(keys.iter().filter_map(take), limit);
        sections.into_iter().map(|it| Section { has_links: true, ..it }).collect()
    }
}

impl Section {
    pub(super) fn all<'a>(tables: impl IntoIterator<Item = Table<'a>>, limit: usize) -> Vec<Self> {
        let is_shown = |table: &Table| table.len > 0 || !table.when_empty.is_empty();
        tables.into_iter().filter(is_shown).map(|table| section(table, limit)).collect()
    }

    fn is_link(&self, column: &str, cell: &str) -> bool {
        self.has_links && column == "host" && !cell.is_empty() && cell != OTHERS
    }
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
        more => format!("And {} more, which a report in csv or json lists.", grouped(more as u64)),
    };
    let columns = narrow.iter().map(column).collect();
    Section {
        title,
        when_empty,
        columns,
        rows: rows.iter().map(format_row).collect(),
        left_out,
        has_links: false,
    }
}
