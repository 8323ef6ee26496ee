//! `crawlgate log`.

use std::io::{self, BufWriter, Stdout, Write};
use std::time::Duration;

use anyhow::{Context, Result};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use jiff::tz::TimeZone;

use super::GlobalArgs;
use super::output::{Colour, eprint, paint};
use super::remote::{Line, Remote};
use super::scope::Scope;
use crate::http::refusal::Reason;
use crate::journal::{Decision, Id, Record};
use crate::proxy::{Question, Reply};
use crate::review::{Journals, Query, UrlList};
use crate::util::text::{counted, printable};

const FOLLOW_EVERY: Duration = Duration::from_millis(100);
const HEADING: &str =
    "TIME                 ID               CRAWLER       DECISION    STATUS  REQUEST";

#[derive(clap::Args)]
pub struct Args {
    /// Show this one record, with the robots.txt that was in force then
    #[arg(conflicts_with_all = ["denied", "reason", "host", "crawler", "since", "until", "follow", "all", "run", "lost", "urls"])]
    id: Option<Id>,
    /// Only refusals, and what report mode would have refused
    #[arg(long)]
    denied: bool,
    /// Only lost pages: those that a crawler wanted and never got. Shows the last record of each
    #[arg(long, conflicts_with_all = ["follow", "all"])]
    lost: bool,
    /// Only refusals and errors of this kind
    #[arg(long, value_parser = reason())]
    reason: Option<Reason>,
    #[command(flatten)]
    scope: Scope,
    /// Also the gate's own fetches, such as those of robots.txt
    #[arg(long)]
    all: bool,
    /// Keep reading as records are written
    #[arg(long, short)]
    follow: bool,
    /// Print the records as JSON lines
    #[arg(long)]
    json: bool,
    /// Print each URL once, and nothing else
    #[arg(long, conflicts_with = "json")]
    urls: bool,
}

fn reason() -> impl TypedValueParser<Value = Reason> {
    PossibleValuesParser::new(Reason::ALL.iter().map(|reason| reason.name()))
        .try_map(|name| name.parse())
}

struct Printer<'a> {
    args: &'a Args,
    out: BufWriter<Stdout>,
    zone: TimeZone,
    urls: UrlList,
    count: u64,
}

pub async fn execute(args: Args, global: &GlobalArgs) -> Result<()> {
    let Args { denied, reason, lost, all: own_fetches, .. } = args;
    let query = Query { denied, reason, lost, own_fetches, ..args.scope.query()? };
    let out = BufWriter::with_capacity(64 << 10, io::stdout());
    let mut printer =
        Printer { args: &args, out, zone: TimeZone::system(), urls: UrlList::default(), count: 0 };
    let place = match args.scope.remote(global)? {
        Some(remote) => {
            printer.print_remote(&remote, query).await.map(|()| format!("at {}", remote.url))?
        }
        None => {
            let journals = args.scope.journals(global, args.follow).await?;
            let place = format!("in {}", journals.states[0].journal().display());
            printer.print_local(&journals, query, &place).map(|()| place)?
        }
    };
    printer.out.flush()?;
    if printer.urls.masked > 0 {
        let urls = counted(printer.urls.masked, "URL");
        eprint(format_args!(
            "left out {urls} with a masked secret, which cannot be retried from this list"
        ));
    }
    if printer.count == 0 && !args.json && args.id.is_none() {
        eprint(format_args!(
            "no {} {place}",
            if lost { "lost page is on record" } else { "records match" }
        ));
    }
    Ok(())
}

impl Printer<'_> {
    fn print_local(&mut self, journals: &Journals, query: Query, place: &str) -> Result<()> {
        if let Some(id) = self.args.id {
            let found = journals.record(id)?.with_context(|| {
                format!("no record {place} has the id {id}. For a run's id, use --run")
            })?;
            return Ok(self.out.write_all(found.printed(self.args.json).as_bytes())?);
        }
        let mut log = journals.log(query)?;
        loop {
            log.read(|record, line| self.print(record, line))?;
            self.out.flush()?;
            if !self.args.follow {
                log.warning().into_iter().for_each(eprint);
                return Ok(());
            }
            std::thread::sleep(FOLLOW_EVERY);
        }
    }

    async fn print_remote(&mut self, remote: &Remote, query: Query) -> Result<()> {
        let args = self.args;
        let question = match args.id {
            Some(id) => Question::Record { id, as_json: args.json },
            None => Question::Log { query, follow: args.follow },
        };
        let print = |line: Line| match line {
            Line::Record(record, line) => Ok(self.print(record, line)?),
            Line::Reply(Reply::Text(text)) => Ok(self.out.write_all(text.as_bytes())?),
            _ => Ok(self.out.flush()?),
        };
        args.scope.ask(remote, question, print).await
    }

    fn print(&mut self, record: &Record, line: &[u8]) -> io::Result<()> {
        self.count += 1;
        if self.args.json {
            return self.out.write_all(line);
        }
        if self.args.urls {
            return self.urls.write(record, &mut self.out);
        }
        if self.count == 1 {
            writeln!(self.out, "{}", paint(Colour::Dim, HEADING))?;
        }
        write_row(&mut self.out, record, &self.zone, self.args.lost)
    }
}

fn write_row(
    out: &mut impl Write,
    record: &Record,
    zone: &TimeZone,
    is_lost: bool,
) -> io::Result<()> {
    let colour = match record.decision {
        Decision::Allow => Colour::Green,
        Decision::Deny => Colour::Red,
        Decision::WouldDeny | Decision::Error => Colour::Yellow,
    };
    let crawler = match &*record.crawler {
        _ if record.is_own_fetch() => "(gate)",
        "" => "-",
        name => name,
    };
    write!(
        out,
        "{}  {}  {:12}  {}  {:6}  {} {}",
        zone.to_datetime(record.time.0).strftime("%F %T"),
        paint(Colour::Dim, record.id),
        printable(crawler),
        paint(colour, format_args!("{:10}", record.decision.name())),
        record.status.map_or("-".into(), |status| status.to_string()),
        printable(&record.method),
        printable(&record.url),
    )?;
    let exception = Some(&*record.exception).filter(|it| !it.is_empty());
    let repeated = record.attempts.map(|_| "repeated");
    if let Some(what) = record.reason.map(Reason::name).or(exception).or(repeated) {
        write!(out, "  {} {}", paint(colour, printable(what)), printable(&record.why()))?;
    }
    if !record.location.is_empty() {
        let what = if is_lost && record.reason.is_none() && record.blocked.is_empty() {
            "redirect_loop"
        } else {
            "to"
        };
        write!(out, "  {} {}", paint(Colour::Dim, what), printable(&record.location))?;
    }
    if !record.blocked.is_empty() {
        write!(out, "  {} {}", paint(Colour::Yellow, "blocked"), printable(&record.blocked))?;
    }
    writeln!(out)
}
