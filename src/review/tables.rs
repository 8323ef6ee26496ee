//! A report as titled tables, which text, CSV and HTML each draw in their own way.

use std::time::Duration;

use super::evidence::{Evidence, Gaps, Hour, Pushback, RobotsChange, Visitor};
use super::groups::Tally;
use super::report::{Blocked, Excepted, Lost, Named, Refused, Report, Volume};
use crate::journal::Time;
use crate::util::text::{format_duration, grouped, printable, size};
use Cell::{Bytes, Count, Lines, Millis, Text};

pub enum Cell<'a> {
    Text(&'a str),
    /// Each on a line of its own.
    Lines(Vec<&'a str>),
    Count(Option<u64>),
    Bytes(u64),
    Millis(Option<f64>),
    Time(Option<Time>),
}

pub type Row<'a> = Vec<(&'static str, Cell<'a>)>;

pub struct Table<'a> {
    /// As in the JSON.
    pub key: &'static str,
    pub title: &'static str,
    pub when_empty: &'static str,
    pub len: usize,
    /// Made on demand, as a table can be long.
    pub row: Box<dyn Fn(usize) -> Row<'a> + 'a>,
}

impl Cell<'_> {
    pub fn is_number(&self) -> bool {
        matches!(self, Self::Count(_) | Self::Bytes(_) | Self::Millis(_))
    }

    /// For a person.
    pub fn shown(&self) -> String {
        match self {
            Self::Count(count) => count.map(grouped).unwrap_or_default(),
            Self::Bytes(bytes) => size(*bytes),
            Self::Millis(Some(millis @ ..120_000.0)) => format!("{:.3} s", millis.floor() / 1000.0),
            Self::Millis(Some(millis)) => format_duration(Duration::from_millis(*millis as u64)),
            Self::Time(Some(time)) => time.0.strftime("%F %T").to_string(),
            _ => self.exact(),
        }
    }

    /// For a program.
    pub fn exact(&self) -> String {
        match self {
            Self::Text(text) => printable(text).into(),
            Self::Lines(lines) => {
                lines.iter().map(|line| printable(line)).collect::<Vec<_>>().join("\n")
            }
            Self::Count(Some(number)) | Self::Bytes(number) => number.to_string(),
            Self::Millis(Some(millis)) => millis.to_string(),
            Self::Time(Some(time)) => time.0.to_string(),
            Self::Count(None) | Self::Millis(None) | Self::Time(None) => String::new(),
        }
    }
}

impl<'a> Table<'a> {
    fn new<T>(key: &'static str, title: &'static str, rows: &'a [T], row: fn(&T) -> Row) -> Self {
        let len = rows.len();
        Self { key, title, when_empty: "", len, row: Box::new(move |at| row(&rows[at])) }
    }

    /// Without this, an empty table is not shown.
    fn when_empty(self, when_empty: &'static str) -> Self {
        Self { when_empty, ..self }
    }
}

impl Report {
    pub(super) fn tables(&self) -> Vec<Table<'_>> {
        let totals = std::slice::from_ref(&self.totals);
        let mut tables = vec![Table::new("totals", "Totals", totals, volume)];
        tables.extend(self.evidence.iter().flat_map(Evidence::tables));
        let exceptions = &self.exceptions;
        tables.extend([
            Table::new("refusals", "Refusals and errors", &self.refusals, refused).when_empty(
                if self.blocks.is_empty() {
                    "Nothing was refused."
                } else {
                    "The gate refused nothing."
                },
            ),
            Table::new("blocks", "Refusals by sites", &self.blocks, blocked),
            Table::new("lost", "Pages lost to waits and unreachable robots.txt", &self.lost, lost)
                .when_empty("No page was lost."),
            Table::new("exceptions", "Permissions and other exceptions used", exceptions, excepted)
                .when_empty("None was used."),
            Table::new("crawlers", "Crawlers", &self.crawlers, |it| named("crawler", it)),
        ]);
        if self.evidence.is_none() {
            tables.push(Table::new("hosts", "Hosts", &self.hosts, |it| named("host", it)));
        }
        tables
    }
}

impl Evidence {
    fn tables(&self) -> [Table<'_>; 5] {
        [
            Table::new("visitors", "Who fetched", &self.visitors, visitor)
                .when_empty("Nothing was sent to this host."),
            Table::new("gaps", "Gaps between requests, against the Crawl-delay", &self.gaps, gaps),
            Table::new("pushback", "429s and 503s from the site", &self.pushback, pushback)
                .when_empty("The site sent none."),
            Table::new("hours", "By the hour", &self.hours, hour),
            Table::new("robots_changes", "Changes of robots.txt", &self.robots_changes, change)
                .when_empty("No copy is on record."),
        ]
    }
}

fn count<'a>(count: u64) -> Cell<'a> {
    Count(Some(count))
}

fn time<'a>(time: Time) -> Cell<'a> {
    Cell::Time(Some(time))
}

fn with_tally<'a>(mut row: Row<'a>, it: &'a Tally) -> Row<'a> {
    row.extend([("count", count(it.count)), ("first", time(it.first)), ("last", time(it.last))]);
    row
}

fn with_samples<'a>(row: Row<'a>, tally: &'a Tally) -> Row<'a> {
    let mut row = with_tally(row, tally);
    row.push(("samples", Lines(tally.samples.iter().map(String::as_str).collect())));
    row
}

fn volume(it: &Volume) -> Row<'_> {
    vec![
        ("requests", count(it.requests)),
        ("allowed", count(it.allowed)),
        ("denied", count(it.denied)),
        ("would_deny", count(it.would_deny)),
        ("errors", count(it.errors)),
        ("sent", count(it.sent)),
        ("bytes", Bytes(it.bytes)),
        ("spared_requests", count(it.spared_requests)),
        ("spared_bytes", Bytes(it.spared_bytes)),
    ]
}

fn named<'a>(column: &'static str, it: &'a Named) -> Row<'a> {
    [(column, Text(&it.name))].into_iter().chain(volume(&it.volume)).collect()
}

fn refused(it: &Refused) -> Row<'_> {
    let row = vec![
        ("host", Text(&it.host)),
        ("crawler", Text(&it.crawler)),
        ("decision", Text(&it.decision)),
        ("reason", Text(&it.reason)),
        ("rule", Text(&it.rule)),
        ("line", Count(it.line.map(u64::from))),
    ];
    with_samples(row, &it.tally)
}

fn blocked(it: &Blocked) -> Row<'_> {
    let row = vec![
        ("host", Text(&it.host)),
        ("crawler", Text(&it.crawler)),
        ("blocked", Text(&it.blocked)),
    ];
    with_samples(row, &it.tally)
}

fn lost(it: &Lost) -> Row<'_> {
    let row = vec![
        ("host", Text(&it.host)),
        ("crawler", Text(&it.crawler)),
        ("reason", Text(&it.reason)),
        ("pages", count(it.pages)),
    ];
    with_tally(row, &it.tally)
}

fn excepted(it: &Excepted) -> Row<'_> {
    let row = vec![
        ("host", Text(&it.host)),
        ("crawler", Text(&it.crawler)),
        ("exception", Text(&it.exception)),
        ("detail", Text(&it.detail)),
    ];
    with_samples(row, &it.tally)
}

fn visitor(it: &Visitor) -> Row<'_> {
    let row = vec![
        ("crawler", Text(&it.crawler)),
        ("agent", Text(&it.agent)),
        ("client", Text(&it.client)),
        ("bytes", Bytes(it.bytes)),
    ];
    with_tally(row, &it.tally)
}

fn gaps(it: &Gaps) -> Row<'_> {
    vec![
        ("group", Text(&it.group)),
        ("exception", Text(&it.exception)),
        ("requests", count(it.requests)),
        ("asked_ms", Millis(it.asked_ms.map(|it| it as f64))),
        ("shortest_gap_ms", Millis(it.shortest_gap_ms)),
        ("too_short", count(it.too_short)),
        ("shortest_at", Cell::Time(it.shortest_at)),
    ]
}

fn pushback(it: &Pushback) -> Row<'_> {
    let row = vec![("status", count(it.status.into())), ("crawler", Text(&it.crawler))];
    with_samples(row, &it.tally)
}

fn hour(it: &Hour) -> Row<'_> {
    vec![("start", time(it.start)), ("requests", count(it.requests)), ("bytes", Bytes(it.bytes))]
}

fn change(it: &RobotsChange) -> Row<'_> {
    vec![
        ("origin", Text(&it.origin)),
        ("first_seen", time(it.first_seen)),
        ("status", count(it.status.into())),
        ("diff", Lines(it.diff.lines().collect())),
    ]
}
