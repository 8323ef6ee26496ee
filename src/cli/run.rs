//! `crawlgate run`.

use std::convert::Infallible;
use std::ffi::OsString;
use std::io::{self, ErrorKind};
use std::os::unix::process::ExitStatusExt;
use std::process::{ExitCode, ExitStatus};

use anyhow::{Context, Result, anyhow, bail, ensure};
use futures_util::future::select_all;
use rustix::process::{Pid, Signal, kill_process};
use tokio::process::Command;
use tokio::signal::unix::{SignalKind, signal};

use super::identity_args::Crawling;
use super::remote::{GATE_VARIABLE, Remote};
use super::{FAILED, GlobalArgs, local, output, relay, variables};
use crate::app::protocol::{PortClosed, Request};
use crate::config::ConfigDuration;
use crate::journal::{Decision, Summary};
use crate::policy::RunOptions;
use crate::proxy::RemoteRunOptions;
use crate::store::StateDir;
use crate::tls::ClientFiles;
use crate::util::text::{counted, printable};

const FORWARDED_SIGNALS: [Signal; 6] =
    [Signal::INT, Signal::QUIT, Signal::TERM, Signal::HUP, Signal::USR1, Signal::USR2];

#[derive(clap::Args)]
#[command(
    after_help = "Exit code: the command's. In place of 0 it is 2 if the gate stopped, restarted, hung or could not write its journal."
)]
pub struct Args {
    #[command(flatten)]
    crawling: Crawling,
    /// Keep this crawler's pages for this long, such as 12h, whatever the site says, and serve them again. Not with --gate
    #[arg(long, value_name = "DURATION")]
    replay: Option<ConfigDuration>,
    /// Use the team's gate on another machine, as `crawlgate ca --join` prints it. The variable keeps its password out of `ps`
    #[arg(long, value_name = "URL", env = GATE_VARIABLE, hide_env_values = true)]
    gate: Option<String>,
    /// The scraper and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND", value_hint = clap::ValueHint::CommandWithArguments)]
    command: Vec<OsString>,
}

pub async fn execute(args: Args, global: &GlobalArgs) -> Result<ExitCode> {
    let Outcome { ended, accounted } = match &args.gate {
        Some(url) => through_remote(&args, global, &Remote::parse(url)?).await?,
        None => through_local(&args, global).await?,
    };
    // The codes that a shell gives.
    let code = match ended {
        Ok(status) => status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1),
        Err(error) => {
            let name = args.command[0].to_string_lossy();
            let why = match error.kind() {
                ErrorKind::NotFound if name.contains([' ', '=']) => {
                    "no program has that name. For a shell's line, use: crawlgate run -- sh -c 'LINE'".into()
                }
                ErrorKind::NotFound if !name.contains('/') => "it is not on PATH".into(),
                _ => error.to_string(),
            };
            output::eprint(format_args!("cannot run {}: {why}", printable(&name)));
            if error.kind() == ErrorKind::NotFound { 127 } else { 126 }
        }
    };
    if let Err(error) = &accounted {
        output::eprint(printable(&format!("{error:#}")));
    }
    Ok(ExitCode::from(if code == 0 && accounted.is_err() { FAILED } else { code as u8 }))
}

/// How the command ended, and whether the gate could account for all of its requests.
struct Outcome {
    ended: io::Result<ExitStatus>,
    accounted: Result<()>,
}

async fn through_local(args: &Args, global: &GlobalArgs) -> Result<Outcome> {
    let state = global.state()?;
    let mut gate = local::attach_in(&state, global).await?;
    let options = RunOptions { replay: args.replay.map(|it| it.0), ..args.crawling.options() };
    let port = variables::local_url(gate.call(&Request::OpenPort(options)).await?);
    let variables = variables::for_gate(&port, &ClientFiles::in_folder(state.path()))?;

    let mut child = std::pin::pin!(supervise(&args.command, variables));
    let ended = tokio::select! {
        ended = &mut child => ended,
        never = report_trouble(&state) => match never {},
        () = gate.closed() => {
            output::eprint("the gate has stopped, so new requests will fail from here on");
            let accounted = Err(anyhow!("the gate stopped before the command ended"));
            return Ok(Outcome { ended: child.await, accounted });
        }
    };
    let closed = gate.call::<PortClosed>(&Request::ClosePort).await.context("no summary");
    let accounted = closed.and_then(|closed| {
        if ended.is_ok() {
            closed.hints.iter().for_each(output::eprint);
            print_summary(&closed.summary, "", &global.flags());
        }
        let Some(problem) = closed.journal_problem else { return Ok(()) };
        bail!("{problem}. The journal is {}", state.journal().display())
    });
    Ok(Outcome { ended, accounted })
}

/// Warns when the gate hangs or its journal fails. The command keeps running, as both can recover.
async fn report_trouble(state: &StateDir) -> Infallible {
    let mut was_healthy = true;
    loop {
        let trouble = local::poll(state).await.unwrap_or_else(|error| Some(format!("{error:#}")));
        if was_healthy {
            trouble.iter().for_each(output::eprint);
        }
        was_healthy = trouble.is_none();
    }
}

async fn through_remote(args: &Args, global: &GlobalArgs, remote: &Remote) -> Result<Outcome> {
    Remote::reject_flag("--crawler", args.crawling.crawler.is_some())?;
    Remote::reject_flag("--replay", args.replay.is_some())?;
    Remote::reject_flag("--verbose", global.verbose)?;
    ensure!(
        !args.crawling.allow_private,
        "--allow-private has no say at another machine's gate: that is for its network.allow_private"
    );
    ensure!(
        !variables::names_another_proxy(&remote.url),
        "the environment names another proxy, which the team's gate would not use. Unset it, or make it an [[upstream]] there"
    );
    let declared =
        remote.local_purposes(global)?.iter().chain(args.crawling.purpose.iter().copied());
    let options = RemoteRunOptions { purposes: declared.collect() };
    let files = remote.client_files().await?;
    let before = remote.counts().await?;
    before.journal_problem.iter().for_each(|it| output::eprint(printable(it)));
    let proxy = if options.purposes.is_empty() {
        remote.clone()
    } else {
        relay::start(remote, options).await?
    };
    let mut variables = variables::for_gate(&proxy.url, &files)?;
    if std::env::var_os(GATE_VARIABLE).is_some() {
        // A run inside this one then goes the same way, with the same purposes.
        variables.push((GATE_VARIABLE, proxy.join_url()));
    }

    let ended = supervise(&args.command, variables).await;
    let accounted = remote.counts().await.context("no summary").and_then(|after| {
        ensure!(
            after.started == before.started,
            "the gate at {} restarted while the command ran, so requests may have failed and there is no summary",
            remote.url
        );
        // With no name, the gate counts by a User-Agent that is not known here.
        if ended.is_ok() && remote.url.credentials.is_some() {
            let summary = after.summary.since(&before.summary);
            print_summary(&summary, " for this crawler, on all machines", ", on the gate's machine");
        }
        after.journal_problem.map_or(Ok(()), |it| bail!("{it}. Tell whoever runs {}", remote.url))
    });
    Ok(Outcome { ended, accounted })
}

async fn supervise(command: &[OsString], variables: Vec<(&str, String)>) -> io::Result<ExitStatus> {
    if let Some(hosts) = variables::inherited("no_proxy") {
        let hosts = printable(&hosts);
        output::eprint(format_args!(
            "NO_PROXY is cleared for this run, so {hosts} goes through the gate too"
        ));
    }
    let signals = FORWARDED_SIGNALS.map(|it| signal(SignalKind::from_raw(it.as_raw())));
    let mut signals = signals.into_iter().collect::<io::Result<Vec<_>>>()?;
    let mut child = Command::new(&command[0]).args(&command[1..]).envs(variables).spawn()?;
    // The relay needs many sockets. Raised after the spawn, so that the command keeps its own limit.
    crate::util::descriptors::raise_limit();
    loop {
        let received = tokio::select! {
            ended = child.wait() => return ended,
            (_, at, _) = select_all(signals.iter_mut().map(|it| Box::pin(it.recv()))) => FORWARDED_SIGNALS[at],
        };
        // A terminal has sent its Ctrl-C to the child as well, and a second one makes Scrapy quit uncleanly.
        let is_from_keyboard = matches!(received, Signal::INT | Signal::QUIT) && is_in_foreground();
        if !is_from_keyboard && let Some(child) = child.id().and_then(|id| Pid::from_raw(id as i32))
        {
            _ = kill_process(child, received);
        }
    }
}

fn is_in_foreground() -> bool {
    let Ok(terminal) = std::fs::File::open("/dev/tty") else { return false };
    rustix::termios::tcgetpgrp(terminal) == Ok(rustix::process::getpgrp())
}

/// `log_suffix` is printed after the suggested `crawlgate log` command.
fn print_summary(summary: &Summary, scope: &str, log_suffix: &str) {
    if summary.0.is_empty() {
        return output::eprint(
            "nothing came through the gate. If the command fetched anything, it ignored the proxy variables and went direct: \
             aiohttp, Crawlee and older Node do, and several clients do for localhost. The manual's clients.md has the cure",
        );
    }
    let mut parts = vec![format!("{} allowed", counted(summary.total(Decision::Allow), "request"))];
    for (decision, what) in [
        (Decision::Deny, "refused"),
        (Decision::WouldDeny, "would be refused"),
        (Decision::Error, "failed"),
    ] {
        let rows = summary.0.iter().filter(|it| it.0 == decision);
        let reasons =
            rows.filter_map(|&(_, reason, count)| Some(format!("{count} {}", reason?.name())));
        let reasons = reasons.collect::<Vec<_>>().join(", ");
        if !reasons.is_empty() || decision == Decision::Deny {
            let reasons = if reasons.is_empty() { reasons } else { format!(" ({reasons})") };
            parts.push(format!("{} {what}{reasons}", summary.total(decision)));
        }
    }
    let denied = summary.total(Decision::Deny) + summary.total(Decision::WouldDeny);
    let hint = match (denied, summary.total(Decision::Error)) {
        (0, 0) => String::new(),
        (0, _) => format!(" To see why: crawlgate log{log_suffix}"),
        _ => format!(" To see why: crawlgate log --denied{log_suffix}"),
    };
    output::eprint(format_args!("{}{scope}.{hint}", parts.join(", ")));
}
