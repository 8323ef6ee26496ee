//! `crawlgate report`.

use std::io::{self, BufWriter, Write};

use anyhow::Result;
use indicatif::{ProgressBar, ProgressStyle};

use super::GlobalArgs;
use super::log::{Scope, warn_of_damage};
use crate::journal::Reader;
use crate::review::{Format, Report, render};
use crate::store::{History, StateDir};

#[derive(clap::Args)]
#[command(
    after_help = "With --host, the report is the evidence for a complaint: who fetched how much and when, \
    the shortest gap against the delay asked, the 429s received, and each change of robots.txt."
)]
pub struct Args {
    #[command(flatten)]
    scope: Scope,
    /// html is one file with nothing outside it
    #[arg(long, value_enum, default_value_t = Format::Text)]
    format: Format,
    /// The same as --format json
    #[arg(long, conflicts_with = "format")]
    json: bool,
}

pub async fn execute(args: Args, global: &GlobalArgs) -> Result<()> {
    let states = args.scope.states(global).await?;
    let mut filter = args.scope.filter()?;
    filter.own_fetches = filter.host.is_some();
    filter.with_twin = true;
    let mut reader = Reader::new(states.iter().map(StateDir::journal), filter.clone());
    // It draws only on a terminal.
    let style =
        ProgressStyle::with_template("Reading the journal {wide_bar} {percent}%, {eta} left")?;
    let bar = ProgressBar::no_length().with_style(style);
    let shown = bar.clone();
    reader.on_progress = Some(Box::new(move |left| {
        let total = shown.length().unwrap_or(left).max(left);
        shown.set_length(total);
        shown.set_position(total - left);
    }));
    let report = Report::of(&mut reader, &filter, &History::open(&states)?);
    bar.finish_and_clear();
    warn_of_damage(&reader);
    let mut out = BufWriter::new(io::stdout().lock());
    render(&report?, if args.json { Format::Json } else { args.format }, &mut out)?;
    Ok(out.flush()?)
}
