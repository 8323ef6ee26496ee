//! A shared response cache (RFC 9111), in memory over disk.
//!
//! `freshness`, `wishes`, `key` and `answer` are the rules, and are pure. `consult` is one
//! request's dealings with the cache, and the place to start reading.

mod answer;
mod body;
mod consult;
mod disk;
mod entry;
mod fill;
mod flights;
mod freshness;
mod key;
mod outcome;
mod presence;
mod sessions;
mod tiers;
mod wishes;

pub use body::Stored;
pub use consult::{Concluded, Consult, Viewer};
pub use disk::Usage;
pub use fill::Filling;
pub use outcome::Outcome;
pub use sessions::{Holder, Replay};
pub use tiers::{Cache, Purge};

/// The pure rules, for the fuzzer.
pub mod rules {
    pub use super::answer::{Selection, select};
    pub use super::freshness::{Freshness, may_share};
    pub use super::wishes::{Fit, Wishes};
}

#[cfg(test)]
mod tests;
