//! The command line: one file for each command, beside the parts that they share.

mod audit;
mod ca;
mod cache;
mod check;
mod completions;
mod config;
mod deny;
mod env;
mod identity_args;
mod key;
mod local;
mod log;
mod man_pages;
mod manifest;
mod output;
mod own_runs;
mod recheck;
mod remote;
mod report;
mod resume;
mod run;
mod scope;
mod serve;
mod sitemap;
mod status;
mod variables;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{Args, Parser, Subcommand};

use self::local::unless_gate_hangs;
use crate::config::Source;
use crate::store::StateDir;
use crate::util::text::{printable, shell_word};

/// The exit code for any error. `check` uses 1 for a denial.
const FAILED: u8 = 2;

/// A forward proxy that keeps a team's crawlers to robots.txt and Crawl-delay.
///
/// To start: crawlgate run -- scrapy crawl shop
#[derive(Parser)]
#[command(name = "crawlgate", version, max_term_width = 100)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    global: GlobalArgs,
}

#[derive(Subcommand)]
enum Command {
    /// Run a command with its traffic going through the gate, starting one if need be
    Run(run::Args),
    /// Run the gate on a fixed port
    Serve(serve::Args),
    /// Print the variables that point a shell at the gate: eval "$(crawlgate env)"
    Env(env::Args),
    /// Give the gate's verdict on URLs without fetching them
    Check(check::Args),
    /// Go through the checklist before a first crawl of a site
    Audit(audit::Args),
    /// List the URLs in a site's sitemaps that may be fetched
    Sitemap(sitemap::Args),
    /// Read the journal, or list the pages that a crawl lost
    Log(log::Args),
    /// Summarise the journal. With --host, report all traffic to one domain
    Report(report::Args),
    /// List the pages that were taken, with their digests and the rules in force, to keep with a dataset
    Manifest(manifest::Args),
    /// Judge a manifest by today's rules, and list the pages that must now be dropped
    Recheck(recheck::Args),
    /// End a host's pause, and fetch its robots.txt again. If that gives 404, the old rules end immediately
    Resume(resume::Args),
    /// Stop all traffic to a domain immediately, allow it again, or list the stopped domains
    Deny(deny::Args),
    /// Show the response cache's size and hit rate, or purge it
    Cache(cache::Args),
    /// Show or export the CA that clients must trust for https
    Ca(ca::Args),
    /// Make a key that signs requests, or print the directory that publishes it
    #[command(subcommand)]
    Key(key::Command),
    /// Check the settings, and print those in force
    Config(config::Args),
    /// Say whether a gate runs. The exit code is 1 if none does
    Status,
    /// Print a script that completes these commands in a shell
    Completions(completions::Args),
    /// What the release build runs, to write a man page for each command.
    #[command(hide = true)]
    ManPages { folder: PathBuf },
    /// What other commands start when no gate runs. It reads its settings' source from stdin.
    #[command(hide = true)]
    OnDemand,
    /// What `run` starts, to look after children that outlive it. Its stdout is the filter's listener.
    #[command(hide = true)]
    CaptureStandby { rules: String },
}

#[derive(Args)]
#[command(next_help_heading = "Options for every command")]
struct GlobalArgs {
    /// The settings file [default: ~/.config/crawlgate/config.toml, if it exists]
    #[arg(
        long,
        global = true,
        value_name = "FILE",
        env = "CRAWLGATE_CONFIG",
        hide_env_values = true
    )]
    config: Option<PathBuf>,
    /// Where the CA, the journal and the pacing state are kept [default: ~/.local/state/crawlgate]
    #[arg(long, global = true, value_name = "DIR")]
    state_dir: Option<PathBuf>,
    /// Have this machine's gate log each step of each request, for as long as the command runs
    #[arg(long, short, global = true)]
    verbose: bool,
}

impl GlobalArgs {
    fn state(&self) -> Result<StateDir> {
        Ok(StateDir::new(&self.source()?.state_dir()?))
    }

    fn state_to_read(&self) -> Result<StateDir> {
        let state = self.state()?;
        state.check_format().map(|()| state)
    }

    /// These arguments as text, to add to a suggested command.
    fn flags(&self) -> String {
        let flag = |name: &str, path: &Option<PathBuf>| {
            let path = std::path::absolute(path.as_ref()?).ok()?;
            Some(format!(" --{name} {}", shell_word(&path.to_string_lossy())))
        };
        let flags = [flag("config", &self.config), flag("state-dir", &self.state_dir)];
        flags.into_iter().flatten().collect()
    }

    fn source(&self) -> Result<Source> {
        let state_dir = self.state_dir.as_ref().map(std::path::absolute).transpose()?;
        Ok(Source { state_dir, ..Source::discover(self.config.clone())? })
    }
}

pub fn main() -> ExitCode {
    variables::restore_system_roots();
    let Cli { command, global } = Cli::parse();
    if matches!(command, Command::OnDemand | Command::CaptureStandby { .. }) {
        // It outlives its parent, so it must not keep the parent's locks and pipes open.
        crate::util::descriptors::close_inherited();
    }
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let result = runtime.map_err(Into::into).and_then(|it| it.block_on(command.execute(&global)));
    match result {
        Ok(code) => code,
        // The reader stopped early, as `head` does.
        Err(error) if output::is_closed_pipe(&error) => ExitCode::SUCCESS,
        Err(error) => {
            output::eprint(printable(&format!("{error:#}")));
            FAILED.into()
        }
    }
}

impl Command {
    async fn execute(self, global: &GlobalArgs) -> Result<ExitCode> {
        match self {
            Self::Run(args) => return run::execute(args, global).await,
            Self::Check(args) => return check::execute(args, global).await,
            Self::Audit(args) => {
                return unless_gate_hangs(global, audit::execute(args, global)).await;
            }
            Self::Sitemap(args) => {
                return unless_gate_hangs(global, sitemap::execute(args, global)).await;
            }
            Self::Recheck(args) => {
                return unless_gate_hangs(global, recheck::execute(args, global)).await;
            }
            Self::Status => return status::execute(global).await,
            Self::Serve(args) => serve::execute(args, global).await,
            Self::CaptureStandby { rules } => {
                Ok(crate::capture::outlive(serde_json::from_str(&rules)?)?)
            }
            Self::OnDemand => serve::on_demand().await,
            Self::Env(args) => env::execute(args, global).await,
            Self::Log(args) => log::execute(args, global).await,
            Self::Report(args) => report::execute(args, global).await,
            Self::Manifest(args) => manifest::execute(args, global).await,
            Self::Key(command) => key::execute(command, global),
            Self::Resume(args) => resume::execute(args, global).await,
            Self::Deny(args) => deny::execute(args, global).await,
            Self::Cache(args) => cache::execute(args, global).await,
            Self::Ca(args) => ca::execute(args, global).await,
            Self::Completions(args) => completions::execute(args),
            Self::ManPages { folder } => man_pages::execute(&folder),
            Self::Config(args) => config::execute(args, global),
        }
        .map(|()| ExitCode::SUCCESS)
    }
}
