//! The BPF program that says which system calls go to the supervisor.

use std::mem::offset_of;

use libc::{
    BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W, SECCOMP_RET_ALLOW, SECCOMP_RET_ERRNO,
    SECCOMP_RET_USER_NOTIF, seccomp_data, sock_filter,
};

/// `AUDIT_ARCH_*` in linux/audit.h. A 32-bit program has other numbers, and is not captured.
const ARCHITECTURE: u32 = if cfg!(target_arch = "x86_64") { 0xC000_003E } else { 0xC000_00B7 };

fn load(offset: usize) -> sock_filter {
    sock_filter { code: (BPF_LD | BPF_W | BPF_ABS) as u16, jt: 0, jf: 0, k: offset as u32 }
}

/// Skips `if_equal` or `otherwise` instructions.
fn compare(value: u32, if_equal: u8, otherwise: u8) -> sock_filter {
    sock_filter { code: (BPF_JMP | BPF_JEQ | BPF_K) as u16, jt: if_equal, jf: otherwise, k: value }
}

fn finish(action: u32) -> sock_filter {
    sock_filter { code: (BPF_RET | BPF_K) as u16, jt: 0, jf: 0, k: action }
}

/// With `watch_exec`, the supervisor also hears of each program that is started.
pub fn program(watch_exec: bool) -> Vec<sock_filter> {
    let on_exec = if watch_exec { SECCOMP_RET_USER_NOTIF } else { SECCOMP_RET_ALLOW };
    let mut program = vec![
        load(offset_of!(seccomp_data, arch)),
        compare(ARCHITECTURE, 1, 0),
        finish(SECCOMP_RET_ALLOW),
        load(offset_of!(seccomp_data, nr)),
    ];
    for (call, action) in [
        (libc::SYS_connect, SECCOMP_RET_USER_NOTIF),
        // Some clients check that they have reached the address which they asked for.
        (libc::SYS_getpeername, SECCOMP_RET_USER_NOTIF),
        // QUIC libraries often send without connecting.
        (libc::SYS_sendmsg, SECCOMP_RET_USER_NOTIF),
        (libc::SYS_sendmmsg, SECCOMP_RET_USER_NOTIF),
        (libc::SYS_execve, on_exec),
        // A connect through io_uring would go unseen. Docker refuses it too, so programs fall back.
        (libc::SYS_io_uring_setup, SECCOMP_RET_ERRNO | libc::ENOSYS as u32),
    ] {
        program.extend([compare(call as u32, 0, 1), finish(action)]);
    }
    // `send` is `sendto` with an address of length zero, and must stay cheap.
    program.extend([
        compare(libc::SYS_sendto as u32, 0, 3),
        load(offset_of!(seccomp_data, args) + 5 * size_of::<u64>()),
        compare(0, 1, 0),
        finish(SECCOMP_RET_USER_NOTIF),
        finish(SECCOMP_RET_ALLOW),
    ]);
    program
}
