//! Shares out file descriptors, so that no one use of them can starve the others.

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// For the journal, the databases, DNS and the runtimes.
const RESERVED: usize = 64;

/// Every waiting request holds a socket, and the usual soft limit is 1,024 or less.
pub fn raise_limit() {
    let limit = getrlimit(Resource::Nofile);
    // macOS reports no hard limit, and refuses more than this.
    _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum.or(Some(10_240)), ..limit });
}

/// This many sixteenths of what is not reserved, and at most `most`.
pub fn share(sixteenths: usize, most: usize) -> usize {
    let limit = getrlimit(Resource::Nofile).current.map_or(usize::MAX, |limit| limit as usize);
    (limit.saturating_sub(RESERVED) / 16 * sixteenths).clamp(1, most)
}
