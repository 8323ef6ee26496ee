//! Starts a command under the filter, and keeps its children answered after `run` has gone.

use std::io::{self, ErrorKind, PipeWriter, Read, Write};
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, mpsc};
use std::{fs, thread};

use anyhow::{Context, Result, bail, ensure};
use rustix::process::{geteuid, getpid, set_child_subreaper};

use super::seccomp::Listener;
use super::supervisor::Supervisor;
use super::{Findings, Rules, filter};

pub struct Capture {
    supervisor: Arc<Supervisor>,
    commands: mpsc::Sender<Command>,
    children: mpsc::Receiver<io::Result<Child>>,
    /// The standby takes over when this closes, however `run` ends.
    _run_is_alive: PipeWriter,
    standby: Child,
}

impl Capture {
    /// `gate` is on 127.0.0.1. The caller must reap every child from now on, since orphans become its own.
    pub fn start(rules: Rules, gate: SocketAddr, warn: fn(String)) -> Result<Self> {
        check_proc()?;
        // A filter binds only the thread that installs it. So this thread starts the command, and does nothing else.
        let (installed, listener) = mpsc::channel();
        let (commands, to_spawn) = mpsc::channel::<Command>();
        let (spawned, children) = mpsc::channel();
        thread::Builder::new().name("launcher".into()).spawn(move || {
            _ = installed.send(install());
            if let Ok(mut command) = to_spawn.recv() {
                _ = spawned.send(command.spawn());
            }
        })?;
        let listener = listener.recv()??;
        let (standby, run_is_alive) = start_standby(&listener, &rules).context("cannot start a helper process")?;
        // Yama lets a process read only its descendants, which orphans must therefore remain.
        set_child_subreaper(Some(getpid()))?;
        let supervisor = Arc::new(Supervisor::new(listener, rules, Some(gate.port()), warn));
        let running = supervisor.clone();
        thread::Builder::new().name("supervisor".into()).spawn(move || running.run())?;
        Ok(Self { supervisor, commands, children, _run_is_alive: run_is_alive, standby })
    }

    /// It can be called once.
    pub fn spawn(&self, command: Command) -> io::Result<Child> {
        _ = self.commands.send(command);
        self.children.recv().map_err(io::Error::other)?
    }

    /// From here on, children that are still running cannot connect to a captured port.
    pub fn finish(self) -> Findings {
        // Until the standby has spoken, it holds the files and locks that `run` inherited.
        _ = self.standby.stderr.map(|mut it| it.read(&mut [0]));
        self.supervisor.stop()
    }
}

fn check_proc() -> Result<()> {
    let is_ours = fs::read_link("/proc/self").is_ok_and(|it| it == *std::process::id().to_string());
    ensure!(is_ours, "/proc is missing, or is that of another PID namespace");
    let scope = fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").unwrap_or_default();
    let is_forbidden = scope.trim() == "3" || scope.trim() == "2" && !geteuid().is_root();
    ensure!(!is_forbidden, "kernel.yama.ptrace_scope forbids reading a child's memory");
    Ok(())
}

fn install() -> Result<Listener> {
    let installed = match Listener::install(&filter::program(false)) {
        // Without CAP_SYS_ADMIN, a filter needs no_new_privs, which disables setuid programs.
        Err(error) if error.raw_os_error() == Some(libc::EACCES) => {
            rustix::thread::set_no_new_privs(true)?;
            Listener::install(&filter::program(true))
        }
        installed => installed,
    };
    match installed {
        Ok(listener) if listener.is_complete() => Ok(listener),
        Ok(_) => bail!("it needs Linux 5.9 or later"),
        Err(error) if error.kind() == ErrorKind::ResourceBusy => bail!("an outer `crawlgate run` or a container's runtime is already supervising this process"),
        Err(error) => bail!("the kernel refuses seccomp's user notification: {error}"),
    }
}

/// With no supervisor, every `connect` of a child that outlives `run` would fail.
fn start_standby(listener: &Listener, rules: &Rules) -> Result<(Child, PipeWriter)> {
    let (run_has_ended, run_is_alive) = io::pipe()?;
    let standby = Command::new(std::env::current_exe()?)
        .args(["capture-standby", &serde_json::to_string(rules)?])
        .stdin(run_has_ended)
        .stdout(listener.0.try_clone()?)
        .stderr(Stdio::piped())
        .current_dir("/")
        // Out of reach of the terminal's Ctrl-C.
        .process_group(0)
        .spawn()?;
    Ok((standby, run_is_alive))
}

/// The standby: waits for `run` to end, and then supervises until the command's last child has ended.
pub fn outlive(rules: Rules) -> io::Result<()> {
    let listener = Listener(io::stdout().as_fd().try_clone_to_owned()?);
    _ = writeln!(io::stderr());
    io::stdin().read_to_end(&mut Vec::new())?;
    Supervisor::new(listener, rules, None, drop).run();
    Ok(())
}
