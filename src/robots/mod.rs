//! robots.txt: reading a file, judging by it, and keeping each origin's copy fresh.

mod cache;
mod copy;
mod fetch;
mod file;
mod index;
mod lines;
mod notes;
mod replace;
mod schedule;

pub use cache::{Asker, Lookup, OriginState, RobotsCache};
pub use copy::CachedRobots;
pub use fetch::{Document, Fetched, Unreachable, send};
pub use file::{Citation, CrawlDelay, Judgement, MAX_BYTES, RobotsTxt, Statement, StatementKind};
pub use notes::Note;
pub use schedule::Requester;

#[cfg(test)]
mod tests;
