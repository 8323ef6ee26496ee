//! `crawlgate check`.

use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use encoding_rs_io::DecodeReaderBytesBuilder;

use super::output::{Colour, paint};
use super::{FAILED, Place, local, variables};
use crate::app::Channel;
use crate::app::protocol::{Options, Request};
use crate::policy::Checked;
use crate::refusal::Reason;
use crate::robots::{MAX_BYTES, Note, RobotsTxt};
use crate::text::printable;

const BATCH: usize = 1024;

#[derive(clap::Args)]
#[command(after_help = "Exit code: 0 if all are allowed, 1 if some are denied, 2 on an error.")]
pub struct Args {
    /// The name to judge as, or a whole User-Agent [default: identity.user_agent, else none]
    #[arg(long, value_name = "NAME")]
    agent: Option<String>,
    /// Judge as this [[crawler]], with its User-Agent and upstream
    #[arg(long, value_name = "NAME", conflicts_with = "robots")]
    crawler: Option<String>,
    /// Judge by this file alone, with no gate and no network
    #[arg(long, value_name = "FILE")]
    robots: Option<PathBuf>,
    /// Print one JSON object for each URL
    #[arg(long)]
    json: bool,
    /// Fetch robots.txt from loopback and private addresses too
    #[arg(long, env = "CRAWLGATE_ALLOW_PRIVATE", value_parser = clap::builder::FalseyValueParser::new())]
    allow_private: bool,
    /// The URLs. `-` reads them from stdin, one to a line
    #[arg(required = true, value_name = "URL")]
    urls: Vec<String>,
}

enum Judge {
    File(RobotsTxt, Vec<Note>),
    Gate(Channel),
}

struct Checker<'a> {
    args: &'a Args,
    judge: Judge,
    out: BufWriter<io::Stdout>,
    code: u8,
}

pub async fn execute(args: Args, place: &Place) -> Result<ExitCode> {
    let judge = match &args.robots {
        Some(path) => {
            let file =
                read_robots(path).with_context(|| format!("cannot read {}", path.display()))?;
            let notes = file.notes();
            Judge::File(file, notes)
        }
        None => {
            let source = place.source()?;
            Judge::Gate(local::attach(&source, &source.load()?).await?)
        }
    };
    let mut checker = Checker {
        args: &args,
        judge,
        out: BufWriter::with_capacity(64 << 10, io::stdout()),
        code: 0,
    };
    for urls in args.urls.chunk_by(|a, b| a != "-" && b != "-") {
        if urls == ["-"] {
            checker.check_stdin().await?
        } else {
            checker.check(urls.to_vec()).await?
        }
    }
    Ok(checker.code.into())
}

fn read_robots(path: &Path) -> io::Result<RobotsTxt> {
    let mut body = Vec::new();
    File::open(path)?.take(MAX_BYTES as u64 + 1).read_to_end(&mut body)?;
    Ok(RobotsTxt::parse(body.into()))
}

impl Checker<'_> {
    async fn check_stdin(&mut self) -> Result<()> {
        let text = DecodeReaderBytesBuilder::new()
            .utf8_passthru(true)
            .strip_bom(true)
            .build(io::stdin().lock());
        let mut input = BufReader::with_capacity(64 << 10, text);
        let (mut urls, mut line) = (Vec::new(), Vec::new());
        for number in 1u64.. {
            line.clear();
            let is_at_end = input.read_until(b'\n', &mut line).context("cannot read stdin")? == 0;
            let text = str::from_utf8(&line);
            let found = text.unwrap_or_default().split('\r').map(str::trim);
            urls.extend(
                found.filter(|url| !url.is_empty() && !url.starts_with('#')).map(String::from),
            );
            // Whoever is typing, or feeding a pipe slowly, gets each answer at once.
            if urls.len() >= BATCH || input.buffer().is_empty() || text.is_err() {
                self.check(std::mem::take(&mut urls)).await?;
            }
            ensure!(text.is_ok(), "line {number} of stdin is not UTF-8: save the list as UTF-8");
            if is_at_end {
                break;
            }
        }
        Ok(())
    }

    async fn check(&mut self, urls: Vec<String>) -> Result<()> {
        let args = self.args;
        let verdicts: Vec<Checked> = match &mut self.judge {
            Judge::File(file, notes) => {
                let agent = args.agent.as_deref().and_then(Checked::agent_in);
                urls.into_iter()
                    .map(|url| Checked {
                        notes: std::mem::take(notes),
                        ..Checked::by_file(url, file, agent)
                    })
                    .collect()
            }
            Judge::Gate(gate) => {
                let options = Options {
                    crawler: args.crawler.clone(),
                    allow_private: args.allow_private,
                    replay: None,
                    proxies: variables::inherited_proxies(),
                };
                gate.ask(&Request::Check { options, agent: args.agent.clone(), urls }).await?
            }
        };
        for verdict in verdicts {
            self.code = self.code.max(match verdict.reason {
                None => 0,
                Some(Reason::BadRequest | Reason::WaitExceeded) => FAILED,
                Some(_) => 1,
            });
            if args.json {
                serde_json::to_writer(&mut self.out, &verdict).map_err(io::Error::from)?;
                writeln!(self.out)?;
            } else {
                describe(&mut self.out, &verdict)?;
            }
        }
        Ok(self.out.flush()?)
    }
}

fn describe(out: &mut impl Write, verdict: &Checked) -> io::Result<()> {
    let word = match verdict.reason {
        None => paint(Colour::Green, "allowed"),
        Some(Reason::BadRequest | Reason::WaitExceeded) => paint(Colour::Yellow, "error  "),
        Some(_) => paint(Colour::Red, "denied "),
    };
    writeln!(out, "{word}  {}", printable(&verdict.url))?;
    verdict.in_words().iter().try_for_each(|line| writeln!(out, "         {line}"))
}
