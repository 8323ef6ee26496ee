//! Starts the command, passes signals on to it, and waits for it.

use std::ffi::OsString;
use std::io::{self, ErrorKind};
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitStatus};

use futures_util::future::select_all;
use rustix::process::{Pid, Signal, WaitOptions, kill_process, wait};
use tokio::signal::unix::{SignalKind, signal};

use crate::capture::Capture;
use crate::cli::output;
use crate::cli::variables::Variables;
use crate::util::text::printable;

/// All but the first are passed on.
const SIGNALS: [Signal; 7] = [
    Signal::CHILD,
    Signal::INT,
    Signal::QUIT,
    Signal::TERM,
    Signal::HUP,
    Signal::USR1,
    Signal::USR2,
];

pub async fn run(
    words: &[OsString],
    variables: Variables,
    capture: Option<&Capture>,
) -> io::Result<ExitStatus> {
    // Catching a signal that `nohup` has had ignored would make the command die of it.
    let ignored = ignored_signals();
    let is_ignored = |it: Signal| it != Signal::CHILD && ignored & 1 << (it.as_raw() - 1) != 0;
    let caught: Vec<_> = SIGNALS.into_iter().filter(|&it| !is_ignored(it)).collect();
    let signals = caught.iter().map(|it| signal(SignalKind::from_raw(it.as_raw())));
    let mut signals = signals.collect::<io::Result<Vec<_>>>()?;
    let mut command = Command::new(&words[0]);
    command.args(&words[1..]).envs(variables);
    let child = Pid::from_child(&match capture {
        Some(capture) => capture.spawn(command)?,
        None => command.spawn()?,
    });
    // The relay needs many sockets. Raised after the spawn, so that the command keeps its own limit.
    crate::util::descriptors::raise_limit();
    loop {
        match caught[select_all(signals.iter_mut().map(|it| Box::pin(it.recv()))).await.1] {
            // Under capture, the command's orphans are this process's children too.
            Signal::CHILD => {
                while let Some((ended, status)) = wait(WaitOptions::NOHANG)? {
                    if ended == child {
                        return Ok(ExitStatus::from_raw(status.as_raw()));
                    }
                }
            }
            // A terminal has sent its Ctrl-C to the child as well, and a second one makes Scrapy quit uncleanly.
            Signal::INT | Signal::QUIT if is_in_foreground() => {}
            received => _ = kill_process(child, received),
        }
    }
}

/// A bit for each signal. Only Linux says.
fn ignored_signals() -> u64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    mask.and_then(|it| u64::from_str_radix(it.trim(), 16).ok()).unwrap_or(0)
}

pub fn is_in_foreground() -> bool {
    let Ok(terminal) = std::fs::File::open("/dev/tty") else { return false };
    rustix::termios::tcgetpgrp(terminal) == Ok(rustix::process::getpgrp())
}

/// The code that a shell would give. It also says why a command could not be started.
pub fn exit_code(program: &OsString, ended: io::Result<ExitStatus>) -> u8 {
    let error = match ended {
        Ok(status) => {
            return status.code().or(status.signal().map(|it| 128 + it)).unwrap_or(1) as u8;
        }
        Err(error) => error,
    };
    let name = program.to_string_lossy();
    let why = match error.kind() {
        ErrorKind::NotFound if name.contains([' ', '=']) => {
            "no program has that name. For a shell's line, use: crawlgate run -- sh -c 'LINE'"
                .into()
        }
        ErrorKind::NotFound if !name.contains('/') => "it is not on PATH".into(),
        _ => error.to_string(),
    };
    output::eprint(format_args!("cannot run {}: {why}", printable(&name)));
    if error.kind() == ErrorKind::NotFound { 127 } else { 126 }
}
