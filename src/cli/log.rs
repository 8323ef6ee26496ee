//! `crawlgate log`.

use std::io::{self, BufWriter, Write};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use jiff::tz::TimeZone;
use jiff::{Timestamp, ZonedDateTime};

use super::GlobalArgs;
use super::output::{Colour, paint, print, tell};
use crate::config::HostName;
use crate::http::refusal::Reason;
use crate::journal::{Decision, Filter, Id, Reader, Record, parse_time};
use crate::review::RecordDetail;
use crate::store::StateDir;
use crate::util::text::{counted, printable};

const FOLLOW_EVERY: Duration = Duration::from_millis(100);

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
            ensure!(
                state.journal().is_dir(),
                "{} is not a gate's state directory: it has no journal",
                state.path().display()
            );
            state.check_format()?;
            let real = |it: &StateDir| it.path().canonicalize().ok();
            states.extend(states.iter().all(|known| real(known) != real(&state)).then_some(state));
        }
        for state in &states {
            super::status::warn_if_journal_is_incomplete(state).await;
        }
        Ok(states)
    }

    pub fn filter(self) -> Result<Filter> {
        ensure!(
            self.since.zip(self.until).is_none_or(|(since, until)| since <= until),
            "--since is later than --until"
        );
        let host = self.host.map(|host| host.0.parse()).transpose()?;
        Ok(Filter {
            host,
            crawler: self.crawler,
            since: self.since,
            until: self.until,
            ..Filter::default()
        })
    }
}

pub async fn execute(args: Args, global: &GlobalArgs) -> Result<()> {
    let states = args.scope.states(global).await?;
    let state = &states[0];
    if let Some(id) = args.id {
        let found = RecordDetail::find(&states, id)?.with_context(|| {
            format!("no record in {} has the id {id}", state.journal().display())
        })?;
        return Ok(print(if args.json {
            serde_json::to_string(&found)?
        } else {
            found.to_string().trim_end().into()
        })?);
    }
    let filter = Filter {
        denied: args.denied,
        reason: args.reason,
        own_fetches: args.all,
        ..args.scope.filter()?
    };
    let mut reader = Reader::new(states.iter().map(StateDir::journal), filter);
    let (mut out, zone) =
        (BufWriter::with_capacity(64 << 10, io::stdout().lock()), TimeZone::system());
    let mut count = 0;
    loop {
        reader.read(|record, line| {
            count += 1;
            if args.json {
                return out.write_all(line);
            }
            if count == 1 {
                let heading = format!(
                    "{:19}  {:15}  {:12}  {:10}  STATUS  REQUEST",
                    "TIME", "ID", "CRAWLER", "DECISION"
                );
                writeln!(out, "{}", paint(Colour::Dim, heading))?;
            }
            write_row(&mut out, record, &zone)
        })?;
        out.flush()?;
        if !args.follow {
            break;
        }
        std::thread::sleep(FOLLOW_EVERY);
    }
    tell_of_damage(&reader);
    if count == 0 && !args.json {
        tell(format_args!("no records match in {}", state.journal().display()));
    }
    Ok(())
}

pub fn tell_of_damage(reader: &Reader) {
    if reader.damaged > 0 {
        tell(format_args!(
            "passed over {} in the journal",
            counted(reader.damaged, "damaged place")
        ));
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
    match record
        .reason
        .map(Reason::name)
        .or((!record.exception.is_empty()).then_some(&record.exception))
        .or(record.attempts.map(|_| "repeated"))
    {
        Some(what) => {
            writeln!(out, "  {} {}", paint(colour, printable(what)), printable(&record.why()))
        }
        None => writeln!(out),
    }
}
