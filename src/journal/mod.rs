//! One record for every request, in JSON Lines files.

mod counts;
mod files;
mod filter;
mod index;
mod latest;
mod notice;
mod reader;
mod record;
mod retention;
mod rollup;
mod sink;
mod spill;
mod writer;

pub use counts::{Counts, CrawlerCounts, Summary};
pub use filter::{Filter, parse_time};
pub use index::{read_rollups, write_indexes};
pub use latest::latest_refusals;
pub use notice::standing_notice;
pub use reader::Reader;
pub use record::{Decision, Id, OWN_CLIENT, Record, Time};
pub use retention::Retention;
pub use rollup::Rollup;
pub use spill::spilled;
pub use writer::{Journal, JournalBuffer};

#[cfg(test)]
mod tests;
