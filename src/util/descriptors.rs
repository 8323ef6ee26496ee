//! Shares out file descriptors, so that no one use of them can starve the others.

use std::os::fd::RawFd;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// For the journal, the databases, DNS and the runtimes.
const RESERVED: usize = 64;

/// Every waiting request holds a socket, and the usual soft limit is 1,024 or less.
pub fn raise_limit() {
    let limit = getrlimit(Resource::Nofile);
    // macOS reports no hard limit, and refuses more than this.
    _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum.or(Some(10_240)), ..limit });
}

/// Closes all but the standard streams. It must come before the process opens anything itself.
pub fn close_inherited() {
    let Ok(entries) = std::fs::read_dir("/dev/fd") else { return };
    let open: Vec<RawFd> =
        entries.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok()).collect();
    // One of them was the listing's own, and is closed already.
    open.into_iter().filter(|&fd| fd > 2).for_each(|fd| _ = nix::unistd::close(fd));
}

/// This many sixteenths of what is not reserved, and at most `most`.
pub fn share(sixteenths: usize, most: usize) -> usize {
    let limit = getrlimit(Resource::Nofile).current.map_or(usize::MAX, |limit| limit as usize);
    (limit.saturating_sub(RESERVED) / 16 * sixteenths).clamp(1, most)
}
