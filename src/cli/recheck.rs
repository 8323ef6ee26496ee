//! `crawlgate recheck`.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufWriter, Read, Stdout, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use foldhash::HashSet;
use indicatif::{ProgressBar, ProgressStyle};
use serde_json::json;
use xxhash_rust::xxh3::xxh3_64;

use super::identity_args::Crawling;
use super::local::attach;
use super::output::eprint;
use super::{FAILED, GlobalArgs};
use crate::config::Purpose;
use crate::gate::Finding;
use crate::policy::RunOptions;
use crate::review::read_manifest;
use crate::survey::GateClient;
use crate::survey::recheck::{Taker, by_rules};
use crate::util::text::{counted, grouped, printable};

const MAX_CAUSES_NAMED: usize = 50;

#[derive(clap::Args)]
#[command(
    after_help = "Exit code: 0 if no page must be dropped, 1 if some must, 2 if any is unknown or on an error."
)]
pub struct Args {
    /// Also fetch each page, at its site's pace, to see its headers and meta tags
    #[arg(long)]
    fetch: bool,
    /// Print one JSON object for each page
    #[arg(long)]
    json: bool,
    /// Also list the pages that could not be judged
    #[arg(long)]
    unknown: bool,
    /// What the pages are for, beside the purposes that were recorded. May be repeated
    #[arg(long, value_enum, value_delimiter = ',')]
    purpose: Vec<Purpose>,
    /// Let requests reach loopback and private addresses
    #[arg(long, env = "CRAWLGATE_ALLOW_PRIVATE", value_parser = clap::builder::FalseyValueParser::new())]
    allow_private: bool,
    /// What `crawlgate manifest` wrote, as JSON lines or CSV. `-` is stdin
    manifest: PathBuf,
}

struct Results<'a> {
    args: &'a Args,
    out: BufWriter<Stdout>,
    /// Hashes of URLs, since several crawlers may have taken one page.
    pages: HashSet<u64>,
    dropped: HashSet<u64>,
    unknown: HashSet<u64>,
    /// By site and cause: how many, and the first URL.
    causes: BTreeMap<(String, String), (u64, String)>,
    gone: u64,
    without_purposes: u64,
}

pub async fn execute(args: Args, global: &GlobalArgs) -> Result<ExitCode> {
    let name = || format!("cannot read {}", args.manifest.display());
    let file: Box<dyn Read> = match args.manifest.to_str() {
        Some("-") => Box::new(io::stdin()),
        _ => Box::new(File::open(&args.manifest).with_context(name)?),
    };
    let pages = read_manifest(file).with_context(name)?.map(|it| it.with_context(name));
    let crawling = Crawling {
        crawler: None,
        purpose: args.purpose.clone(),
        allow_private: args.allow_private,
    };
    let base = RunOptions { is_internal: true, ..crawling.options() };
    let (mut gate, mut results) = (attach(global).await?, Results::new(&args));

    let bar = ProgressBar::no_length().with_style(ProgressStyle::with_template(
        "Judged {human_pos} pages by their sites' rules",
    )?);
    let mut to_fetch = BTreeMap::<Taker, Vec<String>>::new();
    let judged = by_rules(&mut gate, &base, pages, |taker, url, finding, can_fetch| {
        bar.inc(1);
        results.without_purposes += u64::from(taker.purposes.is_empty());
        match finding {
            None if args.fetch && !taker.purposes.is_empty() && can_fetch => {
                to_fetch.entry(taker.clone()).or_default().push(url)
            }
            None if args.fetch && !taker.purposes.is_empty() => {
                let why = "it cannot be fetched again, since it was not a GET or its URL is masked";
                results.add(&url, Some(Finding::Unknown(why.into())))?
            }
            finding => results.add(&url, finding)?,
        }
        Ok(())
    });
    judged.await?;
    bar.finish_and_clear();
    fetch_pages(to_fetch, &base, &mut results, global).await?;
    results.finish()
}

async fn fetch_pages(
    pages: BTreeMap<Taker, Vec<String>>,
    base: &RunOptions,
    results: &mut Results<'_>,
    global: &GlobalArgs,
) -> Result<()> {
    let total = pages.values().map(|it| it.len() as u64).sum();
    let style = ProgressStyle::with_template(
        "Fetching pages {wide_bar} {human_pos}/{human_len}, {eta} left",
    )?;
    let bar = ProgressBar::new(total).with_style(style);
    for (taker, urls) in pages {
        let client = GateClient::new(attach(global).await?, taker.options(base)).await?;
        let fetched = taker.fetch(&client, urls, |url, finding, is_gone| {
            bar.inc(1);
            // A log gets a line for each tenth.
            if bar.is_hidden() && bar.position().is_multiple_of(total.div_ceil(10).max(10)) {
                eprint(format_args!(
                    "fetched {} of {}",
                    grouped(bar.position()),
                    counted(total, "page")
                ));
            }
            results.gone += u64::from(is_gone);
            bar.suspend(|| Ok(results.add(url, finding).and_then(|()| results.out.flush())?))
        });
        fetched.await?;
        client.finish().await?;
    }
    bar.finish_and_clear();
    Ok(())
}

impl<'a> Results<'a> {
    fn new(args: &'a Args) -> Self {
        let (pages, dropped, unknown, causes) = Default::default();
        let out = BufWriter::with_capacity(64 << 10, io::stdout());
        Self { args, out, pages, dropped, unknown, causes, gone: 0, without_purposes: 0 }
    }

    fn add(&mut self, url: &str, finding: Option<Finding>) -> io::Result<()> {
        let page = xxh3_64(url.as_bytes());
        self.pages.insert(page);
        match finding {
            Some(Finding::Drop { reason, why }) if self.dropped.insert(page) => {
                self.print("drop", url, Some(reason.name()), &why)
            }
            Some(Finding::Unknown(why))
                if !self.dropped.contains(&page) && self.unknown.insert(page) =>
            {
                let key = (url.splitn(4, '/').take(3).collect::<Vec<_>>().join("/"), why.clone());
                if self.causes.len() < MAX_CAUSES_NAMED || self.causes.contains_key(&key) {
                    self.causes.entry(key).or_insert_with(|| (0, url.into())).0 += 1;
                }
                if self.args.unknown { self.print("unknown", url, None, &why) } else { Ok(()) }
            }
            _ => Ok(()),
        }
    }

    fn print(
        &mut self,
        verdict: &str,
        url: &str,
        reason: Option<&str>,
        why: &str,
    ) -> io::Result<()> {
        if self.args.json {
            return writeln!(
                self.out,
                "{}",
                json!({"url": url, "verdict": verdict, "reason": reason, "why": why})
            );
        }
        writeln!(self.out, "{}  {}  {}", printable(url), reason.unwrap_or(verdict), printable(why))
    }

    fn finish(mut self) -> Result<ExitCode> {
        self.out.flush()?;
        for ((_, why), (count, first)) in &self.causes {
            eprint(printable(&format!(
                "unknown: {}, the first {first}: {why}",
                counted(*count, "page")
            )));
        }
        let unknown = self.unknown.difference(&self.dropped).count() as u64;
        let notes = [
            (unknown > 0 && !self.args.unknown).then(|| "to list every unknown page, add --unknown".into()),
            (self.gone > 0).then(|| format!("the sites no longer have {}, which is no opt-out", counted(self.gone, "page"))),
            (self.without_purposes > 0).then(|| format!("{} had no purposes, so only Disallow counted. To give some, add --purpose", counted(self.without_purposes, "page"))),
            (!self.args.fetch).then(|| "the pages' headers and meta tags were not seen, and may reserve more. To look at them, add --fetch".into()),
        ];
        notes.into_iter().flatten().for_each(|note: String| eprint(note));
        let (all, dropped) = (counted(self.pages.len() as u64, "page"), self.dropped.len() as u64);
        eprint(format_args!(
            "of {all}, {} must be dropped and {} could not be judged",
            grouped(dropped),
            grouped(unknown)
        ));
        Ok(if unknown > 0 { FAILED } else { u8::from(dropped > 0) }.into())
    }
}
