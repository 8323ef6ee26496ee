//! A shared response cache (RFC 9111), in memory over disk.
//!
//! `freshness`, `directives`, `key` and `answer` are the rules, and are pure. `transaction` takes
//! one request through the cache, and is the place to start reading.

mod answer;
mod bloom;
mod body;
mod directives;
mod disk;
mod entry;
mod facts;
mod fill;
mod freshness;
mod key;
mod lock;
mod outcome;
mod sessions;
mod tiers;
mod transaction;

pub use body::Stored;
pub use disk::Usage;
pub use facts::BodyFacts;
pub use fill::Filling;
pub use lock::LockStatus;
pub use outcome::Outcome;
pub use sessions::{Replay, SessionOwner};
pub use tiers::{Cache, Purge};
pub use transaction::{CacheScope, CacheTransaction, response::ResponseAction};

/// The pure rules, for the fuzzer.
pub mod rules {
    pub use super::answer::{Selection, select};
    pub use super::directives::{Fit, RequestDirectives};
    pub use super::freshness::{Freshness, may_share};
}

#[cfg(test)]
mod tests;
