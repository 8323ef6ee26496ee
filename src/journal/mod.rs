//! One record for every request, in JSON Lines files.

mod counts;
mod files;
mod filter;
mod reader;
mod record;
mod retention;
mod sink;
mod spill;
mod writer;

pub use counts::{Counts, CrawlerCounts, Summary};
pub use filter::{Filter, parse_time};
pub use reader::{Reader, latest_refusals};
pub use record::{Decision, Id, OWN_CLIENT, Record, Time};
pub use retention::Retention;
pub use spill::spilled;
pub use writer::{Journal, JournalBuffer};

#[cfg(test)]
mod tests;
