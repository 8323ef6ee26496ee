//! `crawlgate check`.

use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use encoding_rs_io::DecodeReaderBytesBuilder;

use super::identity_args::IdentityArgs;
use super::local::attach;
use super::output::{Colour, paint};
use super::remote::{GateArg, Line, Remote};
use super::{FAILED, GlobalArgs};
use crate::app::Channel;
use crate::app::protocol::Request;
use crate::config::Purposes;
use crate::http::refusal::Reason;
use crate::policy::{CheckResult, OWN_USER_AGENT, agent_names};
use crate::proxy::{Ask, Question, Reply};
use crate::robots::{MAX_BYTES, Note, RobotsTxt};
use crate::util::text::printable;

const BATCH: usize = 1024;

#[derive(clap::Args)]
#[command(after_help = "Exit code: 0 if all are allowed, 1 if some are denied, 2 on an error.")]
pub struct Args {
    #[command(flatten)]
    identity: IdentityArgs,
    /// Judge by this file alone, with no gate and no network
    #[arg(long, value_name = "FILE", conflicts_with = "crawler")]
    robots: Option<PathBuf>,
    #[command(flatten)]
    gate: GateArg,
    /// Print one JSON object for each URL
    #[arg(long)]
    json: bool,
    /// The URLs. `-` reads them from stdin, one to a line
    #[arg(required = true, value_name = "URL")]
    urls: Vec<String>,
}

enum Judge {
    File(RobotsTxt, Vec<Note>),
    Gate(Channel),
    Remote(Remote, Purposes),
}

struct Checker<'a> {
    args: &'a Args,
    judge: Judge,
    out: BufWriter<io::Stdout>,
    code: u8,
}

pub async fn execute(args: Args, global: &GlobalArgs) -> Result<ExitCode> {
    let local_flags =
        [("--robots", args.robots.is_some()), ("--state-dir", global.state_dir.is_some())];
    let judge = match (&args.robots, args.gate.remote(&local_flags)?) {
        (_, Some(remote)) => {
            let purposes = remote.purposes_for(&args.identity.crawling, global)?;
            Judge::Remote(remote, purposes)
        }
        (Some(path), _) => {
            let file =
                read_robots(path).with_context(|| format!("cannot read {}", path.display()))?;
            let notes = file.notes();
            Judge::File(file, notes)
        }
        (None, None) => Judge::Gate(attach(global).await?),
    };
    let out = BufWriter::with_capacity(64 << 10, io::stdout());
    let mut checker = Checker { args: &args, judge, out, code: 0 };
    for urls in args.urls.chunk_by(|a, b| a != "-" && b != "-") {
        match urls {
            [url] if url == "-" => checker.check_stdin().await?,
            _ => checker.check(urls.to_vec()).await?,
        }
    }
    Ok(checker.code.into())
}

fn read_robots(path: &Path) -> io::Result<RobotsTxt> {
    let mut body = Vec::new();
    File::open(path)?.take(MAX_BYTES as u64 + 1).read_to_end(&mut body)?;
    Ok(RobotsTxt::parse(body))
}

impl Checker<'_> {
    async fn check_stdin(&mut self) -> Result<()> {
        let stdin = io::stdin().lock();
        let text = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(stdin);
        let mut input = BufReader::with_capacity(64 << 10, text);
        let mut urls = Vec::new();
        let mut line = Vec::new();
        for number in 1u64.. {
            line.clear();
            let is_at_end = input.read_until(b'\n', &mut line).context("cannot read stdin")? == 0;
            let text = str::from_utf8(&line);
            let found = text.unwrap_or_default().split('\r').map(str::trim);
            let found = found.filter(|url| !url.is_empty() && !url.starts_with('#'));
            urls.extend(found.map(String::from));
            // Check as soon as the input runs dry, so that a terminal or a slow pipe gets answers at once.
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
        let verdicts: Vec<CheckResult> = match &mut self.judge {
            Judge::File(file, notes) => {
                let given = args.identity.agent.as_deref().unwrap_or_default();
                let names: Vec<_> =
                    CheckResult::agent_in(given).into_iter().chain(agent_names(given)).collect();
                let purposes = Purposes::declared(args.identity.crawling.purpose.iter().copied());
                let check = |url| CheckResult {
                    // Only the first result has the file's notes.
                    notes: std::mem::take(notes),
                    ..CheckResult::by_file(url, file, &names, purposes)
                };
                urls.into_iter().map(check).collect()
            }
            Judge::Gate(gate) => {
                gate.call(&Request::Check { options: args.identity.options(), urls }).await?
            }
            Judge::Remote(remote, purposes) => {
                ask(remote, args.identity.agent.as_deref(), urls, *purposes).await?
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

async fn ask(
    remote: &Remote,
    agent: Option<&str>,
    urls: Vec<String>,
    purposes: Purposes,
) -> Result<Vec<CheckResult>> {
    let (ask, mut verdicts) =
        (Ask { question: Question::Check { urls, purposes }, own_run: None }, Vec::new());
    let keep = |line: Line| {
        if let Line::Reply(Reply::Checked(checked)) = line {
            verdicts = checked;
        }
        Ok(())
    };
    remote.ask(&ask, agent.unwrap_or(OWN_USER_AGENT), keep).await?;
    let used = verdicts.iter().find_map(|it| it.agent.as_deref());
    if let Some((wanted, used)) = agent.and_then(CheckResult::agent_in).zip(used) {
        ensure!(
            wanted == used,
            "the team's gate judges this crawler as {used}, so --agent {wanted} is ignored"
        );
    }
    Ok(verdicts)
}

fn describe(out: &mut impl Write, verdict: &CheckResult) -> io::Result<()> {
    let word = match verdict.reason {
        None => paint(Colour::Green, "allowed"),
        Some(Reason::BadRequest | Reason::WaitExceeded) => paint(Colour::Yellow, "error  "),
        Some(_) => paint(Colour::Red, "denied "),
    };
    writeln!(out, "{word}  {}", printable(&verdict.url))?;
    verdict.in_words().iter().try_for_each(|line| writeln!(out, "         {line}"))
}
