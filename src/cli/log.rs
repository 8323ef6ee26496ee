//! `crawlgate log`.

use std::io::{self, BufWriter, Write};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use jiff::tz::TimeZone;
use jiff::{Timestamp, ZonedDateTime};

use super::GlobalArgs;
use super::output::{Colour, eprint, paint, print};
use crate::config::HostName;
use crate::http::refusal::Reason;
use crate::journal::{Decision, Filter, Id, Reader, Record, parse_time};
use crate::review::RecordDetail;
use crate::store::StateDir;
use crate::util::text::{counted, printable};

const FOLLOW_EVERY: Duration = Duration::from_millis(100);
const HEADING: &str =
    "TIME                 ID               CRAWLER       DECISION    STATUS  REQUEST";

#[derive(clap::Args)]
pub struct Args {
    /// Show this one record, with the robots.txt that was in force then
    #[arg(conflicts_with_all = ["denied", "reason", "host", "crawler", "since", "until", "follow", "all"])]
    id: Option<Id>,
    /// Only refusals, and what report mode would have refused
    #[arg(long)]
    denied: bool,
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
}

/// The part of the journal to read.
#[derive(clap::Args)]
pub struct Scope {
    /// Only requests to this host
    #[arg(long, value_hint = clap::ValueHint::Hostname)]
    host: Option<HostName>,
    /// Only requests from this crawler
    #[arg(long, value_name = "NAME")]
    crawler: Option<String>,
    /// From this time: 2h, yesterday, 14:30, 2027-01-02, or RFC 3339
    #[arg(long, value_name = "TIME", value_parser = time)]
    since: Option<Timestamp>,
    /// Up to this time
    #[arg(long, value_name = "TIME", value_parser = time)]
    until: Option<Timestamp>,
    /// Also read the journal in this state directory of another gate. May be repeated
    #[arg(long, value_name = "DIR")]
    merge: Vec<PathBuf>,
}

fn time(text: &str) -> Result<Timestamp, String> {
    parse_time(text, &ZonedDateTime::now())
}

fn reason() -> impl TypedValueParser<Value = Reason> {
    PossibleValuesParser::new(Reason::ALL.iter().map(|reason| reason.name()))
        .try_map(|name| name.parse())
}

impl Scope {
    pub async fn states(&self, global: &GlobalArgs) -> Result<Vec<StateDir>> {
        let mut states = vec![global.state_to_read()?];
        for state in self.merge.iter().map(|path| StateDir::new(path)) {
            let path = state.path().display();
            ensure!(
                state.journal().is_dir(),
                "{path} is not a gate's state directory: it has no journal"
            );
            state.check_format()?;
            let real = |it: &StateDir| it.path().canonicalize().ok();
            if states.iter().all(|known| real(known) != real(&state)) {
                states.push(state);
            }
        }
        for state in &states {
            super::status::warn_if_journal_is_incomplete(state).await;
        }
        Ok(states)
    }

    pub fn filter(self) -> Result<Filter> {
        let Self { host, crawler, since, until, .. } = self;
        ensure!(until.is_none() || since <= until, "--since is later than --until");
        let host = host.map(|host| host.0.parse()).transpose()?;
        Ok(Filter { host, crawler, since, until, ..Filter::default() })
    }
}

pub async fn execute(args: Args, global: &GlobalArgs) -> Result<()> {
    let states = args.scope.states(global).await?;
    let journal = states[0].journal();
    if let Some(id) = args.id {
        let found = RecordDetail::find(&states, id)?
            .with_context(|| format!("no record in {} has the id {id}", journal.display()))?;
        let text = if args.json { serde_json::to_string(&found)? } else { found.to_string() };
        return Ok(print(text.trim_end())?);
    }
    let Args { denied, reason, all: own_fetches, .. } = args;
    let filter = Filter { denied, reason, own_fetches, ..args.scope.filter()? };
    let mut reader = Reader::new(states.iter().map(StateDir::journal), filter);
    let mut out = BufWriter::with_capacity(64 << 10, io::stdout().lock());
    let zone = TimeZone::system();
    let mut count = 0;
    loop {
        reader.read(|record, line| {
            count += 1;
            if args.json {
                return out.write_all(line);
            }
            if count == 1 {
                writeln!(out, "{}", paint(Colour::Dim, HEADING))?;
            }
            write_row(&mut out, record, &zone)
        })?;
        out.flush()?;
        if !args.follow {
            break;
        }
        std::thread::sleep(FOLLOW_EVERY);
    }
    warn_of_damage(&reader);
    if count == 0 && !args.json {
        eprint(format_args!("no records match in {}", journal.display()));
    }
    Ok(())
}

pub fn warn_of_damage(reader: &Reader) {
    if reader.damaged > 0 {
        let places = counted(reader.damaged, "damaged place");
        eprint(format_args!("passed over {places} in the journal"));
    }
}

fn write_row(out: &mut impl Write, record: &Record, zone: &TimeZone) -> io::Result<()> {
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
    if !record.blocked.is_empty() {
        write!(out, "  {} {}", paint(Colour::Yellow, "blocked"), printable(&record.blocked))?;
    }
    writeln!(out)
}
