//! Safe wrappers for seccomp's user notification, as seccomp_unotify(2) describes it.
//!
//! The crates that offer these calls need the system's libseccomp.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use libc::{seccomp_notif, seccomp_notif_addfd, seccomp_notif_resp, sock_filter, sock_fprog};
use rustix::io::Errno;

/// Since Linux 6.6. It runs the supervisor on the caller's own core, which halves the cost of a call.
const SYNC_WAKE_UP: libc::c_ulong = 1;

pub struct Listener(pub OwnedFd);

/// A system call that is stopped until it is answered.
pub struct Notification {
    id: u64,
    pub thread: u32,
    pub call: i64,
    pub arguments: [u64; 6],
}

pub enum Reply {
    /// Let the kernel carry the call out.
    Continue,
    Succeed,
    Fail(Errno),
}

fn check(returned: impl Into<i64>) -> io::Result<i64> {
    Some(returned.into()).filter(|&it| it >= 0).ok_or_else(io::Error::last_os_error)
}

impl Listener {
    /// Puts the filter on the calling thread, and so on every process that this thread starts.
    pub fn install(program: &[sock_filter]) -> io::Result<Self> {
        let program = sock_fprog { len: program.len() as u16, filter: program.as_ptr().cast_mut() };
        let install = |flags: libc::c_ulong| {
            // Without SPEC_ALLOW, older kernels would slow the command down with mitigations.
            let flags = flags | libc::SECCOMP_FILTER_FLAG_NEW_LISTENER | libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW;
            // SAFETY: `program` points to `len` instructions that outlive the call, and the kernel only reads them.
            check(unsafe { libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &raw const program) })
        };
        // Since Linux 5.19, this keeps a signal from restarting a call that is half done.
        let descriptor = match install(libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV) {
            Err(error) if error.kind() == io::ErrorKind::InvalidInput => install(0)?,
            installed => installed?,
        };
        // SAFETY: the kernel has just made this descriptor, and nothing else owns it.
        let listener = Self(unsafe { OwnedFd::from_raw_fd(descriptor as i32) });
        // SAFETY: this request takes its flags by value, and touches no memory.
        _ = unsafe { libc::ioctl(listener.0.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SET_FLAGS, SYNC_WAKE_UP) };
        Ok(listener)
    }

    /// Whether the kernel has all that is needed, which it has since Linux 5.9.
    pub fn is_complete(&self) -> bool {
        let nobody = Notification { id: 0, thread: 0, call: 0, arguments: [0; 6] };
        self.replace(&nobody, 0, self.0.as_fd(), false).is_err_and(|it| it.kind() == io::ErrorKind::NotFound)
    }

    /// Blocks until a call is stopped.
    pub fn receive(&self) -> io::Result<Notification> {
        let data = libc::seccomp_data { nr: 0, arch: 0, instruction_pointer: 0, args: [0; 6] };
        let mut received = seccomp_notif { id: 0, pid: 0, flags: 0, data };
        // SAFETY: the request's number encodes the size of `seccomp_notif`, and the kernel writes no more than that.
        check(unsafe { libc::ioctl(self.0.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_RECV, &raw mut received) })?;
        let seccomp_notif { id, pid, data, .. } = received;
        Ok(Notification { id, thread: pid, call: data.nr.into(), arguments: data.args })
    }

    /// False once the caller has died, when its process id may belong to another.
    pub fn is_waiting(&self, call: &Notification) -> bool {
        // SAFETY: the kernel reads one u64 from the pointer.
        unsafe { libc::ioctl(self.0.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_ID_VALID, &raw const call.id) == 0 }
    }

    /// Makes the caller's descriptor `number` refer to `file`, as dup2 would.
    pub fn replace(&self, call: &Notification, number: i32, file: BorrowedFd, close_on_exec: bool) -> io::Result<()> {
        let request = seccomp_notif_addfd {
            id: call.id,
            flags: libc::SECCOMP_ADDFD_FLAG_SETFD as u32,
            srcfd: file.as_raw_fd() as u32,
            newfd: number as u32,
            newfd_flags: if close_on_exec { libc::O_CLOEXEC as u32 } else { 0 },
        };
        // SAFETY: the kernel reads one `seccomp_notif_addfd`, and changes only the caller's descriptors.
        check(unsafe { libc::ioctl(self.0.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_ADDFD, &raw const request) }).map(drop)
    }

    /// It can fail only if the caller has died.
    pub fn reply(&self, call: Notification, reply: Reply) {
        let (error, flags) = match reply {
            Reply::Continue => (0, libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32),
            Reply::Succeed => (0, 0),
            Reply::Fail(errno) => (-errno.raw_os_error(), 0),
        };
        let mut response = seccomp_notif_resp { id: call.id, val: 0, error, flags };
        // SAFETY: the request's number encodes the size of `seccomp_notif_resp`, and the kernel touches no more than that.
        _ = unsafe { libc::ioctl(self.0.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SEND, &raw mut response) };
    }
}
