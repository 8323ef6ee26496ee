//! `crawlgate serve`, and the gate that other commands start.

use std::io::Write;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use rustix::process::Signal;
use tokio::signal::unix::{SignalKind, signal};
use tracing::level_filters::LevelFilter;

use super::local::{Attempts, ask_to_stop};
use super::{GlobalArgs, output};
use crate::app::logging::{LogFormat, Verbose};
use crate::app::protocol::{Request, Status};
use crate::app::{App, Role, connect, logging};
use crate::config::{Listen, Source};
use crate::store::StateDir;

#[derive(clap::Args)]
pub struct Args {
    /// The address to listen on [default: 127.0.0.1:3128]
    #[arg(long, value_name = "ADDR")]
    listen: Option<Listen>,
    /// Let requests reach loopback and private addresses
    #[arg(long, env = "CRAWLGATE_ALLOW_PRIVATE", value_parser = clap::builder::FalseyValueParser::new())]
    allow_private: bool,
    /// How to write the log on stderr. RUST_LOG sets its level
    #[arg(long, value_enum, value_name = "FORMAT", default_value_t)]
    log_format: LogFormat,
}

pub async fn execute(args: Args, global: &GlobalArgs) -> Result<()> {
    let source =
        Source { listen: args.listen, allow_private: args.allow_private, ..global.source()? };
    let settings = source.load()?;
    let is_stdout_for_records = settings.journal.stdout;
    let crawler = if settings.has_passwords() { " --crawler NAME" } else { "" };
    let lock = take_over(&StateDir::new(&settings.state_dir)).await?;
    let _log = logging::start(LevelFilter::INFO, args.log_format);
    let _verbose = global.verbose.then(Verbose::start);
    let app = App::start(source, settings, Role::Serving, lock).await?;
    handle_signals(&app)?;

    let admin = app.admin_address.map(|address| format!("Its admin page is at http://{address}\n"));
    let greeting = format!(
        "crawlgate is listening on http://{}\n{}Its journal and CA are in {}\n\n\
         To point a scraper at it, run this in the scraper's shell:\n  eval \"$(crawlgate env{}{crawler})\"\n",
        app.address().context("a serving gate has a port")?,
        admin.unwrap_or_default(),
        app.state.path().display(),
        global.flags(),
    );
    // A closed pipe must not stop the gate.
    _ = if is_stdout_for_records {
        writeln!(std::io::stderr(), "{greeting}")
    } else {
        output::print(greeting)
    };
    app.run().await
}

/// Locks the state directory. An idle on-demand gate that holds it is asked to stop.
async fn take_over(state: &StateDir) -> Result<std::fs::File> {
    let mut attempts = Attempts::new(state);
    loop {
        if let Some(lock) = state.lock()? {
            return Ok(lock);
        }
        if let Some(mut gate) = connect(state).await?
            && let Some(Ok(Status { process, listen, .. })) =
                gate.try_call(&Request::Status).await?
            && !ask_to_stop(&mut gate).await?
        {
            let doing = listen.map_or("in use by `crawlgate run`".into(), |address| {
                format!("listening on {address}")
            });
            bail!(
                "a gate already runs in {} (process {process}, {doing}). Stop it, or use another --state-dir",
                state.path().display()
            );
        }
        attempts.pause().await?;
    }
}

/// Writes any startup error to stdout, and closes stdout once ready. The parent reads it to the end.
pub async fn on_demand() -> Result<()> {
    // A new session, so that Ctrl-C in the parent's terminal does not stop a shared gate.
    rustix::process::setsid()?;
    let start = async {
        let mut source: Source = serde_json::from_reader(std::io::stdin().lock())?;
        // Staying in the parent's directory would keep its disk from being unmounted.
        source.working_dir = std::env::current_dir().unwrap_or_default();
        std::env::set_current_dir("/")?;
        let settings = source.load()?;
        let state = StateDir::new(&settings.state_dir);
        let Some(lock) = state.lock()? else { return anyhow::Ok(None) };
        rustix::stdio::dup2_stderr(std::fs::File::create(state.log())?)?;
        // Refusals are in the journal, and nobody watches this log grow.
        let log = logging::start(LevelFilter::WARN, LogFormat::Text);
        let app = App::start(source, settings, Role::OnDemand, lock).await?;
        handle_signals(&app)?;
        Ok(Some((app, log)))
    };
    let started = start.await.inspect_err(|error| drop(write!(std::io::stdout(), "{error:#}")))?;
    rustix::stdio::dup2_stdout(std::io::stderr())?;
    match started {
        Some((app, _log)) => app.run().await,
        None => Ok(()),
    }
}

fn handle_signals(app: &Arc<App>) -> Result<()> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut hang_up = signal(SignalKind::hangup())?;
    // Catch SIGXFSZ, so that a file size limit fails the write and does not kill the gate.
    drop(signal(SignalKind::from_raw(Signal::XFSZ.as_raw()))?);
    let app = app.clone();
    tokio::spawn(async move {
        loop {
            tokio::select! {
                _ = terminate.recv() => app.stop.cancel(),
                _ = interrupt.recv() => app.stop.cancel(),
                _ = hang_up.recv() => app.reload(),
            }
        }
    });
    Ok(())
}
