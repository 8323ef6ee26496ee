//! `crawlgate run`.

mod child;
mod fail_on;
mod progress;
mod relay;
mod session;
mod summary;

use std::convert::Infallible;
use std::ffi::OsString;
use std::net::Ipv4Addr;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitCode;

use anyhow::{Result, anyhow};
use rustix::process::{Signal, getpid, kill_process};
use tokio::signal::unix::{SignalKind, signal};

use self::fail_on::FailOn;
use self::progress::ProgressLine;
use self::session::Session;
use self::summary::Circumstances;
use super::identity_args::Crawling;
use super::remote::{GATE_VARIABLE, Remote};
use super::{FAILED, GlobalArgs, output, variables};
use crate::app::Channel;
use crate::capture::{Capture, Rules};
use crate::config::{self, ConfigDuration, HostPattern, Subresources};
use crate::journal::standing_notice;
use crate::upstream::objection;
use crate::util::text::printable;

#[derive(clap::Args)]
#[command(
    after_help = "run exits with the command's exit code. If that is 0, run exits with 2 when the gate stopped, restarted, hung or could not write its journal, and with 3 when --fail-on applies."
)]
pub struct Args {
    #[command(flatten)]
    crawling: Crawling,
    /// Keep this crawler's pages for this long, such as 12h, whatever the site says, and serve them again. Not with --gate
    #[arg(long, value_name = "DURATION")]
    replay: Option<ConfigDuration>,
    /// Forward a host's traffic without robots.txt checks or delays, for example to your team's own API. It may be a pattern, and may be repeated. Not with --gate
    #[arg(long, value_name = "HOST")]
    pass_through: Vec<HostPattern>,
    /// With burst, a browser's images and scripts follow their page at once. Not with --gate
    #[arg(long, value_enum, value_name = "HOW")]
    subresources: Option<Subresources>,
    /// Exit with 3 if a request was denied, a page was lost, or a request ended with this reason. May be repeated
    #[arg(long, value_name = "WHAT", value_parser = FailOn::parser(), value_delimiter = ',')]
    fail_on: Vec<FailOn>,
    /// Set the proxy variables alone, and do not capture connections that ignore them
    #[arg(long)]
    no_capture: bool,
    /// Use the team's gate on another machine, as `crawlgate ca --join` prints it. The variable keeps its password out of `ps`
    #[arg(long, value_name = "URL", env = GATE_VARIABLE, hide_env_values = true)]
    gate: Option<String>,
    /// The scraper and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND", value_hint = clap::ValueHint::CommandWithArguments)]
    command: Vec<OsString>,
}

impl Args {
    fn program(&self) -> Option<String> {
        let path = std::path::Path::new(&self.command[0]);
        Some(path.file_name().unwrap_or(path.as_os_str()).to_string_lossy().into())
    }
}

pub async fn execute(args: Args, global: &GlobalArgs) -> Result<ExitCode> {
    let settings = global.source()?.run()?;
    let (session, mut channel) = match &args.gate {
        Some(url) => (Session::remote(&args, global, Remote::parse(url)?).await?, None),
        None => Session::local(&args, global)
            .await
            .map(|(session, channel)| (session, Some(channel)))?,
    };
    let capture = if args.no_capture { None } else { start_capture(settings, &session).await };
    let direct_localhost =
        objection(Ipv4Addr::LOCALHOST.into(), &session.first_status.allowed_private).is_some();
    let variables = [
        variables::for_gate(&session.url, &session.files, direct_localhost)?,
        variables::hooks(&session.files, capture.is_some())?,
        session.variables_for_inner_runs(),
    ];
    warn_of_cleared_no_proxy(direct_localhost);
    if let session::Gate::Local(state) = &session.gate {
        standing_notice(&state.journal()).into_iter().for_each(warn);
    }

    let mut watcher = Watcher::default();
    let ended = tokio::select! {
        ended = child::run(&args.command, variables.concat(), capture.as_ref()) => ended,
        never = watcher.watch(&session, channel.as_mut()) => match never {},
    };
    let was_interrupted = ended.as_ref().is_ok_and(|it| it.signal() == Some(Signal::INT.as_raw()));
    let has_started = ended.is_ok();
    let code = child::exit_code(&args.command[0], ended);
    let findings = capture.map(Capture::finish);
    let status = match watcher.has_gate_stopped {
        true => Err(anyhow!("the gate stopped before the command ended")),
        false => session.close(channel, code).await,
    };
    let is_remote = args.gate.is_some();
    // The URL may hold a password, so it is not printed.
    let log_suffix = match &args.gate {
        Some(url) if std::env::var(GATE_VARIABLE).is_ok_and(|it| it == *url) => "",
        Some(_) => " --gate URL",
        None => &global.flags(),
    };
    let accounted = status.and_then(|status| {
        if has_started {
            // Its clients have hung up because of that, and not for a timeout.
            if !was_interrupted {
                watcher.print_hints(&status.hints);
            }
            let run = Circumstances {
                findings: findings.as_ref(),
                direct_localhost,
                is_remote,
                log_suffix,
            };
            summary::lines(&status, &run).into_iter().for_each(warn);
        }
        let failure = args.fail_on.iter().find(|it| it.has_happened(&status));
        status.journal_problem.map_or(Ok(failure), |it| Err(session.journal_error(&it)))
    });
    if let Err(error) = &accounted {
        warn(format!("{error:#}"));
    }
    if was_interrupted {
        // A shell ends its loop only if the command has died of the signal.
        signal_hook::low_level::emulate_default_handler(Signal::INT.as_raw())?;
    }
    Ok(ExitCode::from(match accounted {
        Err(_) if code == 0 => FAILED,
        Ok(Some(failure)) if code == 0 => {
            warn(format!("the run fails because of --fail-on {}", failure.name()));
            fail_on::EXIT_CODE
        }
        _ => code,
    }))
}

/// The text may come from a site, a client or another machine.
fn warn(message: String) {
    output::eprint(printable(&message));
}

async fn start_capture(settings: config::Run, session: &Session) -> Option<Capture> {
    if !settings.capture {
        return None;
    }
    let rules = Rules {
        ports: settings.capture_ports,
        allowed_private: session.first_status.allowed_private.clone(),
        gates: session.gate_addresses().await,
    };
    let explain = |error: &anyhow::Error| {
        warn(format!(
            "connections cannot be captured here, so only the proxy variables apply: {error:#}"
        ))
    };
    Capture::start(rules, session.port, warn).inspect_err(explain).ok()
}

fn warn_of_cleared_no_proxy(direct_localhost: bool) {
    let listed = variables::inherited("no_proxy").unwrap_or_default();
    let stays_direct =
        |host: &str| direct_localhost && variables::LOCALHOST.split(',').any(|it| it == host);
    let cleared: Vec<_> =
        listed.split(',').map(str::trim).filter(|it| !it.is_empty() && !stays_direct(it)).collect();
    if !cleared.is_empty() {
        warn(format!(
            "NO_PROXY is cleared for this run, so {} goes through the gate too",
            cleared.join(",")
        ));
    }
}

/// Tells the user what happens while the command runs.
#[derive(Default)]
struct Watcher {
    hints_printed: usize,
    has_gate_stopped: bool,
}

impl Watcher {
    async fn watch(&mut self, session: &Session, channel: Option<&mut Channel>) -> Infallible {
        let closed = async {
            match channel {
                Some(channel) => channel.closed().await,
                None => std::future::pending().await,
            }
        };
        tokio::select! {
            never = self.poll(session) => match never {},
            () = closed => self.has_gate_stopped = true,
        }
        output::eprint("the gate has stopped, so new requests will fail from here on");
        std::future::pending().await
    }

    /// Trouble is reported when it begins. The command keeps running, as the gate can recover.
    async fn poll(&mut self, session: &Session) -> Infallible {
        let mut line = ProgressLine::new();
        // Caught, so that the terminal is put back in order before the shell gets it.
        let mut suspend =
            line.as_ref().and_then(|_| signal(SignalKind::from_raw(Signal::TSTP.as_raw())).ok());
        let mut trouble =
            session.first_status.journal_problem.clone().inspect(|it| warn(it.clone()));
        loop {
            tokio::select! {
                () = tokio::time::sleep(session.poll_interval()) => {}
                Some(()) = async { suspend.as_mut()?.recv().await } => {
                    line.iter_mut().for_each(ProgressLine::hide);
                    _ = kill_process(getpid(), Signal::STOP);
                }
            }
            let was_healthy = trouble.is_none();
            trouble = match session.poll().await {
                Ok(Some(status)) => {
                    self.print_hints(&status.hints);
                    if let Some(line) =
                        line.as_mut().filter(|_| status.waiting > 0 || !status.summary.0.is_empty())
                    {
                        line.update(&format!(
                            "crawlgate: {} waiting, {}",
                            status.waiting,
                            summary::totals(&status.summary)
                        ));
                    }
                    status.journal_problem
                }
                Ok(None) => None,
                Err(error) => Some(format!("{error:#}")),
            };
            trouble.clone().filter(|_| was_healthy).into_iter().for_each(warn);
        }
    }

    fn print_hints(&mut self, hints: &[String]) {
        hints.iter().skip(self.hints_printed).cloned().for_each(warn);
        self.hints_printed = self.hints_printed.max(hints.len());
    }
}
