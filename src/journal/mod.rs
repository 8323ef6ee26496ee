//! One record for every request, in JSON Lines files.

mod counts;
mod files;
mod filter;
mod reader;
mod record;
mod writer;

pub use counts::{Counts, CrawlerCounts, Summary};
pub use filter::{Filter, parse_time};
pub use reader::Reader;
pub use record::{Decision, Id, Record, Time};
pub use writer::{Journal, Lane};

#[cfg(test)]
mod tests;
