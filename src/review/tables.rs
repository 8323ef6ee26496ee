//! A report as titled tables, which text, CSV and HTML each draw in their own way.

use std::time::Duration;

use super::evidence::{Evidence, Hour, Pushback, RobotsChange, Visitor};
use super::gaps::{Gaps, Spacing};
use super::groups::Tally;
use super::refetches::Refetched;
use super::report::{Blocked, Excepted, Lost, Refused, Report};
use super::traffic::{CrawlerAtHost, Named, Status, Volume};
use super::traps::Trap;
use crate::journal::{Decision, OWN_CLIENT, Time};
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
    fn new<T>(
        key: &'static str,
        title: &'static str,
        rows: impl IntoIterator<Item = &'a T>,
        row: fn(&T) -> Row,
    ) -> Self
    where
        T: 'a,
    {
        let rows: Vec<_> = rows.into_iter().collect();
        Self { key, title, when_empty: "", len: rows.len(), row: Box::new(move |at| row(rows[at])) }
    }

    /// Without this, an empty table is not shown.
    fn when_empty(self, when_empty: &'static str) -> Self {
        Self { when_empty, ..self }
    }
}

impl Report {
    pub(super) fn tables(&self) -> Vec<Table<'_>> {
        let (traffic, exceptions) = (&self.traffic, &self.exceptions);
        let nothing_refused = if self.blocks.is_empty() {
            "Nothing was refused."
        } else {
            "The gate refused nothing."
        };
        let mut tables = vec![Table::new("totals", "Totals", [&traffic.totals], volume)];
        tables.extend(self.evidence.iter().flat_map(|it| it.tables(visitor)));
        tables.extend([
            Table::new("lost", "Pages lost", &self.lost, lost).when_empty("No page was lost."),
            Table::new("refusals", "Refusals and errors", &self.refusals, refused)
                .when_empty(nothing_refused),
            Table::new("blocks", "Refusals by sites", &self.blocks, blocked),
            self.statuses(),
            Table::new("endless", "URLs that look endless", &self.endless, endless),
            Table::new(
                "refetched",
                "Unchanged pages sent again, whose bytes cache = \"private\" could have spared",
                &self.refetched,
                refetched,
            ),
            Table::new("exceptions", "Permissions and other exceptions used", exceptions, excepted)
                .when_empty("None was used."),
            Table::new("crawlers", "Crawlers", &traffic.crawlers, |it| named("crawler", it)),
            Table::new(
                "crawlers_by_host",
                "Crawlers by host",
                &traffic.crawlers_by_host,
                crawler_at_host,
            ),
        ]);
        if self.evidence.is_none() || traffic.hosts.len() > 1 {
            tables.push(Table::new("hosts", "Hosts", &traffic.hosts, |it| named("host", it)));
        }
        tables
    }

    /// Only what the site saw, and what its own rules kept from it. No address or note of the team's is in these.
    pub(super) fn tables_for_owner(&self) -> Vec<Table<'_>> {
        let mut tables: Vec<_> =
            self.evidence.iter().flat_map(|it| it.tables(visitor_without_address)).collect();
        let by_rules = self
            .refusals
            .iter()
            .filter(|it| !it.rule.is_empty() && it.decision == Decision::Deny.name());
        tables.insert(1, self.statuses());
        tables.push(Table::new(
            "refusals",
            "Refused because of the site's rules",
            by_rules,
            refused,
        ));
        tables
    }

    fn statuses(&self) -> Table<'_> {
        Table::new("statuses", "What each host answered", &self.traffic.statuses, status)
    }
}

impl Evidence {
    fn tables(&self, visitor: fn(&Visitor) -> Row) -> [Table<'_>; 6] {
        [
            Table::new("visitors", "Who fetched", &self.visitors, visitor)
                .when_empty("These records show nothing that was sent to this host."),
            Table::new("spacing", "Gaps as the server saw them", &self.spacing, spacing),
            Table::new("gaps", "Gaps against the Crawl-delay", &self.gaps, gaps),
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

fn millis<'a>(millis: u64) -> Cell<'a> {
    Millis(Some(millis as f64))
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
        ("waited_ms", millis(it.waited_ms)),
        ("longest_wait_ms", millis(it.longest_wait_ms)),
    ]
}

fn crawler_at_host(CrawlerAtHost { host, crawler, volume }: &CrawlerAtHost) -> Row<'_> {
    vec![
        ("host", Text(host)),
        ("crawler", Text(crawler)),
        ("requests", count(volume.requests)),
        ("sent", count(volume.sent)),
        ("denied", count(volume.denied)),
        ("errors", count(volume.errors)),
        ("bytes", Bytes(volume.bytes)),
        ("waited_ms", millis(volume.waited_ms)),
        ("longest_wait_ms", millis(volume.longest_wait_ms)),
    ]
}

fn status(it: &Status) -> Row<'_> {
    let status = it.status.map_or(Text("none"), |it| count(it.into()));
    vec![("host", Text(&it.host)), ("status", status), ("count", count(it.count))]
}

fn refetched(it: &Refetched) -> Row<'_> {
    with_tally(
        vec![("host", Text(&it.host)), ("crawler", Text(&it.crawler)), ("bytes", Bytes(it.bytes))],
        &it.tally,
    )
}

fn endless(it: &Trap) -> Row<'_> {
    let row = vec![
        ("host", Text(&it.host)),
        ("crawler", Text(&it.crawler)),
        ("pattern", Text(&it.pattern)),
        ("looks_like", Text(&it.looks_like)),
    ];
    with_samples(row, &it.tally)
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
    with_samples(row, &it.tally)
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

fn visitor_without_address(it: &Visitor) -> Row<'_> {
    let sender = if it.client == OWN_CLIENT { "the gate, for its rules" } else { "the crawler" };
    let mut row = visitor(it);
    row.iter_mut().filter(|it| it.0 == "client").for_each(|it| *it = ("sent_by", Text(sender)));
    row
}

fn spacing(it: &Spacing) -> Row<'_> {
    vec![
        ("counting", Text(it.counting)),
        ("requests", count(it.requests)),
        ("shortest_gap_ms", Millis(it.shortest_gap_ms)),
        ("median_gap_ms", Millis(it.median_gap_ms)),
        ("most_in_a_second", count(it.most_in_a_second)),
        ("most_in_a_minute", count(it.most_in_a_minute)),
    ]
}

fn gaps(it: &Gaps) -> Row<'_> {
    vec![
        ("host", Text(&it.host)),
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
