//! `crawlgate report`.

use std::io::{self, BufWriter, Write};

use anyhow::Result;
use indicatif::{ProgressBar, ProgressStyle};

use super::GlobalArgs;
use super::output::eprint;
use super::remote::Line;
use super::scope::Scope;
use crate::proxy::{Question, Reply};
use crate::review::{Format, Journals, Query, render};

#[derive(clap::Args)]
#[command(
    after_help = "With --host, the report is the evidence for a complaint: who fetched how much and when, \
    the shortest gap against the delay asked, the 429s received, and each change of robots.txt. \
    As html it is the file for the site's owner, with none of your own addresses or notes."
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
    let (query, format) = (args.scope.query()?, if args.json { Format::Json } else { args.format });
    let mut out = BufWriter::new(io::stdout());
    match args.scope.remote(global)? {
        Some(remote) => {
            let print = |line: Line| match line {
                Line::Reply(Reply::Text(text)) => Ok(out.write_all(text.as_bytes())?),
                _ => Ok(()),
            };
            args.scope.ask(&remote, Question::Report { query, format }, print).await?
        }
        None => print_local(&args.scope.journals(global, false).await?, query, format, &mut out)?,
    }
    Ok(out.flush()?)
}

fn print_local(
    journals: &Journals,
    query: Query,
    format: Format,
    out: &mut impl Write,
) -> Result<()> {
    // It draws only on a terminal.
    let style =
        ProgressStyle::with_template("Reading the journal {wide_bar} {percent}%, {eta} left")?;
    let bar = ProgressBar::no_length().with_style(style);
    let shown = bar.clone();
    let read = journals.report(query, move |left| {
        let total = shown.length().unwrap_or(left).max(left);
        shown.set_length(total);
        shown.set_position(total - left);
    });
    bar.finish_and_clear();
    let (report, warning) = read?;
    warning.into_iter().for_each(eprint);
    Ok(render(&report, format, out)?)
}
