//! Answers the system calls that the filter stops.

use std::collections::{BTreeMap, HashSet};
use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;

use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::OFlags;
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SendFlags, SocketFlags, SocketType, sockopt};

use super::process::{Thread, inode, name_of};
use super::rules::{Action, Findings, Rules, Transport};
use super::seccomp::{Listener, Notification, Reply};
use crate::proxy::preamble;

const MAX_PLACES: usize = 1000;
const MAX_SOCKETS: usize = 100_000;
/// A connection on loopback is made at once, unless the gate has stopped accepting.
const CONNECT_TIMEOUT: Timespec = Timespec { tv_sec: 5, tv_nsec: 0 };

pub struct Supervisor {
    listener: Listener,
    rules: Rules,
    /// The gate's port on 127.0.0.1. `None` once the run has ended.
    gate_port: Option<u16>,
    network: Option<PathBuf>,
    warn: fn(String),
    /// Locked while a call is being answered. `None` once the supervisor has been stopped.
    state: Mutex<Option<State>>,
}

#[derive(Default)]
struct State {
    findings: Findings,
    setuid_programs: HashSet<PathBuf>,
    /// Where each redirected socket was going, by its inode. The lowest is the oldest.
    destinations: BTreeMap<u64, SocketAddr>,
}

impl Supervisor {
    pub fn new(listener: Listener, rules: Rules, gate_port: Option<u16>, warn: fn(String)) -> Self {
        let network = std::fs::read_link("/proc/self/ns/net").ok();
        Self { listener, rules, gate_port, network, warn, state: Mutex::new(Some(State::default())) }
    }

    /// Returns when it has been stopped, or no process has the filter any more.
    pub fn run(&self) {
        loop {
            let mut waiting = [PollFd::new(&self.listener.0, PollFlags::IN)];
            if poll(&mut waiting, None) == Err(Errno::INTR) {
                continue;
            }
            let mut state = self.state.lock();
            let Some(state) = state.as_mut().filter(|_| waiting[0].revents().contains(PollFlags::IN)) else { return };
            if let Ok(call) = self.listener.receive() {
                let reply = self.answer(&call, state).unwrap_or(Reply::Continue);
                self.listener.reply(call, reply);
            }
        }
    }

    /// Leaves no call half answered.
    pub fn stop(&self) -> Findings {
        self.state.lock().take().unwrap_or_default().findings
    }

    /// `None` for a call that is left alone.
    fn answer(&self, call: &Notification, state: &mut State) -> Option<Reply> {
        let [first, second, third, fourth, fifth, sixth] = call.arguments;
        let descriptor = first as i32;
        if call.call == libc::SYS_getpeername {
            let &destination = state.destinations.get(&inode(call.thread, descriptor)?)?;
            let thread = Thread::open(call.thread).ok().filter(|_| self.listener.is_waiting(call))?;
            return thread.write_address(destination, second, third).map(|()| Reply::Succeed);
        }
        let thread = match Thread::open(call.thread) {
            Ok(thread) => thread,
            Err(error) => {
                if call.call == libc::SYS_connect && error.kind() == io::ErrorKind::PermissionDenied {
                    state.findings.unreadable.insert(name_of(call.thread));
                }
                return None;
            }
        };
        let (written, send_flags) = match call.call {
            libc::SYS_connect => (thread.address(second, third)?, None),
            libc::SYS_sendto => (thread.address(fifth, sixth)?, Some(fourth)),
            libc::SYS_sendmsg => (thread.message_address(second)?, Some(third)),
            libc::SYS_sendmmsg => (thread.message_address(second)?, Some(fourth)),
            _ => {
                self.warn_of_setuid(thread.setuid_program(first)?, state);
                return None;
            }
        };
        let destination = SocketAddr::new(written.ip().to_canonical(), written.port());
        // In a network namespace of its own, an address does not mean what it means here.
        if !self.rules.concerns(destination) || thread.network().ok() != self.network {
            return None;
        }
        let transport = thread.transport(descriptor)?;
        let is_fast_open = send_flags.is_some_and(|flags| flags as i32 & libc::MSG_FASTOPEN != 0);
        if transport == Transport::Tcp && send_flags.is_some() && !is_fast_open {
            return None;
        }
        match self.rules.action(transport, destination) {
            Action::Ignore => None,
            Action::Report => {
                if state.findings.direct.len() < MAX_PLACES {
                    state.findings.direct.entry(destination).or_insert_with(|| name_of(call.thread));
                }
                None
            }
            Action::Refuse => Some(Reply::Fail(Errno::NETUNREACH)),
            // As on a kernel with no Fast Open, so that the client falls back to `connect`.
            Action::Redirect if is_fast_open => Some(Reply::Fail(Errno::OPNOTSUPP)),
            Action::Redirect => {
                if let Err(error) = self.redirect(call, &thread, descriptor, written) {
                    return Some(Reply::Fail(Errno::from_io_error(&error).unwrap_or(Errno::CONNREFUSED)));
                }
                if state.destinations.len() >= MAX_SOCKETS {
                    state.destinations.pop_first();
                }
                state.destinations.extend(inode(call.thread, descriptor).map(|it| (it, written)));
                Some(Reply::Succeed)
            }
        }
    }

    fn warn_of_setuid(&self, program: PathBuf, state: &mut State) {
        let message = format!(
            "{} is setuid, and cannot gain its privileges while connections are captured. If it fails, use --no-capture",
            program.display()
        );
        if state.setuid_programs.insert(program) {
            (self.warn)(message);
        }
    }

    /// Connects the caller's own socket if it can, which keeps its options. Otherwise it swaps in a new one.
    fn redirect(&self, call: &Notification, thread: &Thread, descriptor: i32, destination: SocketAddr) -> io::Result<()> {
        let port = self.gate_port.ok_or(Errno::CONNREFUSED)?;
        let gate = match destination.is_ipv6() {
            true => SocketAddr::from((Ipv4Addr::LOCALHOST.to_ipv6_mapped(), port)),
            false => SocketAddr::from((Ipv4Addr::LOCALHOST, port)),
        };
        if let Ok(socket) = thread.duplicate(descriptor) && self.listener.is_waiting(call) {
            match connect(&socket, gate, destination) {
                // Such as a socket that is bound to another device.
                Err(errno) if errno != Errno::ISCONN => {}
                connected => return Ok(connected?),
            }
        }
        let flags = thread.flags(descriptor)?;
        let family = if gate.is_ipv6() { AddressFamily::INET6 } else { AddressFamily::INET };
        let socket = net::socket_with(family, SocketType::STREAM, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK, None)?;
        sockopt::set_tcp_nodelay(&socket, true)?;
        connect(&socket, gate, destination)?;
        rustix::io::ioctl_fionbio(&socket, flags.contains(OFlags::NONBLOCK))?;
        self.listener.replace(call, descriptor, socket.as_fd(), flags.contains(OFlags::CLOEXEC))
    }
}

/// Connects to the gate, and tells it where the connection was going.
fn connect(socket: &OwnedFd, gate: SocketAddr, destination: SocketAddr) -> Result<(), Errno> {
    if gate.is_ipv6() {
        _ = sockopt::set_ipv6_v6only(socket, false);
    }
    match net::connect(socket, &gate) {
        Err(Errno::INPROGRESS) => {
            poll(&mut [PollFd::new(socket, PollFlags::OUT)], Some(&CONNECT_TIMEOUT))?;
            // A second call is how a socket learns that it is connected, so that a third gives EISCONN.
            net::connect(socket, &gate)?;
        }
        connected => connected?,
    }
    net::send(socket, &preamble(destination), SendFlags::NOSIGNAL).map(drop)
}
