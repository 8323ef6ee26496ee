//! A report as titled tables, which text, CSV and HTML each draw in their own way.

use std::time::Duration;

use super::evidence::Evidence;
use super::groups::Tally;
use super::report::{Named, Report, Volume};
use crate::journal::Time;
use crate::util::text::{format_duration, grouped, printable, size};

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

fn table<'a, T>(
    key: &'static str,
    title: &'static str,
    when_empty: &'static str,
    rows: &'a [T],
    row: fn(&'a T) -> Row<'a>,
) -> Table<'a> {
    Table { key, title, when_empty, len: rows.len(), row: Box::new(move |at| row(&rows[at])) }
}

fn count<'a>(count: u64) -> Cell<'a> {
    Cell::Count(Some(count))
}

fn with_tally<'a>(mut row: Row<'a>, tally: &'a Tally) -> Row<'a> {
    row.extend([
        ("count", count(tally.count)),
        ("first", Cell::Time(Some(tally.first))),
        ("last", Cell::Time(Some(tally.last))),
    ]);
    row
}

fn with_samples<'a>(row: Row<'a>, tally: &'a Tally) -> Row<'a> {
    let mut row = with_tally(row, tally);
    row.push(("samples", Cell::Lines(tally.samples.iter().map(String::as_str).collect())));
    row
}

fn with_volume<'a>(mut row: Row<'a>, it: &Volume) -> Row<'a> {
    let counts = [
        ("requests", it.requests),
        ("allowed", it.allowed),
        ("denied", it.denied),
        ("would_deny", it.would_deny),
        ("errors", it.errors),
        ("sent", it.sent),
    ];
    row.extend(counts.map(|(name, number)| (name, count(number))));
    row.extend([
        ("bytes", Cell::Bytes(it.bytes)),
        ("spared_requests", count(it.spared_requests)),
        ("spared_bytes", Cell::Bytes(it.spared_bytes)),
    ]);
    row
}

impl Report {
    pub(super) fn tables(&self) -> Vec<Table<'_>> {
        use Cell::Text;
        let mut tables =
            vec![table("totals", "Totals", "", std::slice::from_ref(&self.totals), |it| {
                with_volume(Vec::new(), it)
            })];
        tables.extend(self.evidence.iter().flat_map(Evidence::tables));
        tables.extend([
            table(
                "refusals",
                "Refusals and errors",
                "Nothing was refused.",
                &self.refusals,
                |it| {
                    let key = [
                        ("host", &it.host),
                        ("crawler", &it.crawler),
                        ("decision", &it.decision),
                        ("reason", &it.reason),
                        ("rule", &it.rule),
                    ];
                    let row = key
                        .into_iter()
                        .map(|(name, text)| (name, Text(text)))
                        .chain([("line", Cell::Count(it.line.map(u64::from)))]);
                    with_samples(row.collect(), &it.tally)
                },
            ),
            table(
                "lost",
                "Pages lost to waits and unreachable robots.txt",
                "No page was lost.",
                &self.lost,
                |it| {
                    with_tally(
                        vec![
                            ("host", Text(&it.host)),
                            ("crawler", Text(&it.crawler)),
                            ("reason", Text(&it.reason)),
                            ("pages", count(it.pages)),
                        ],
                        &it.tally,
                    )
                },
            ),
            table(
                "exceptions",
                "Permissions and other exceptions used",
                "None was used.",
                &self.exceptions,
                |it| {
                    let row = vec![
                        ("host", Text(&it.host)),
                        ("crawler", Text(&it.crawler)),
                        ("exception", Text(&it.exception)),
                        ("detail", Text(&it.detail)),
                    ];
                    with_samples(row, &it.tally)
                },
            ),
            table("crawlers", "Crawlers", "", &self.crawlers, |it: &Named| {
                with_volume(vec![("crawler", Text(&it.name))], &it.volume)
            }),
        ]);
        if self.evidence.is_none() {
            tables.push(table("hosts", "Hosts", "", &self.hosts, |it| {
                with_volume(vec![("host", Text(&it.name))], &it.volume)
            }));
        }
        tables
    }
}

impl Evidence {
    fn tables(&self) -> [Table<'_>; 5] {
        use Cell::{Bytes, Lines, Millis, Text, Time};
        [
            table(
                "visitors",
                "Who fetched",
                "Nothing was sent to this host.",
                &self.visitors,
                |it| {
                    with_tally(
                        vec![
                            ("crawler", Text(&it.crawler)),
                            ("agent", Text(&it.agent)),
                            ("client", Text(&it.client)),
                            ("bytes", Bytes(it.bytes)),
                        ],
                        &it.tally,
                    )
                },
            ),
            table("gaps", "Gaps between requests, against the Crawl-delay", "", &self.gaps, |it| {
                vec![
                    ("group", Text(&it.group)),
                    ("exception", Text(&it.exception)),
                    ("requests", count(it.requests)),
                    ("asked_ms", Millis(it.asked_ms.map(|it| it as f64))),
                    ("shortest_gap_ms", Millis(it.shortest_gap_ms)),
                    ("too_short", count(it.too_short)),
                    ("shortest_at", Time(it.shortest_at)),
                ]
            }),
            table(
                "pushback",
                "429s and 503s from the site",
                "The site sent none.",
                &self.pushback,
                |it| {
                    with_samples(
                        vec![("status", count(it.status.into())), ("crawler", Text(&it.crawler))],
                        &it.tally,
                    )
                },
            ),
            table("hours", "By the hour", "", &self.hours, |it| {
                vec![
                    ("start", Time(Some(it.start))),
                    ("requests", count(it.requests)),
                    ("bytes", Bytes(it.bytes)),
                ]
            }),
            table(
                "robots_changes",
                "Changes of robots.txt",
                "No copy is on record.",
                &self.robots_changes,
                |it| {
                    let diff = Lines(it.diff.lines().collect());
                    vec![
                        ("origin", Text(&it.origin)),
                        ("first_seen", Time(Some(it.first_seen))),
                        ("status", count(it.status.into())),
                        ("diff", diff),
                    ]
                },
            ),
        ]
    }
}
