//! Parses robots.txt (RFC 9309), and says whether it allows a path.
//!
//! ```
//! use std::time::Duration;
//!
//! use crawlgate::robots::RobotsTxt;
//!
//! let file = RobotsTxt::parse(
//!     "User-agent: *\n\
//!      Disallow: /cart/\n\
//!      Allow: /cart/help$\n\
//!      Crawl-delay: 2.5\n",
//! );
//! assert!(file.judge(Some("AcmeBot"), "/cart/help").allowed());
//!
//! let judgement = file.judge(Some("AcmeBot"), "/cart/17?ref=home");
//! assert!(!judgement.allowed());
//! assert_eq!(judgement.citation().unwrap().line, 2);
//! assert_eq!(judgement.crawl_delay().delay, Some(Duration::from_millis(2500)));
//! ```
//!
//! Parsing never fails, and nothing here does I/O. What a 404, a 5xx or a redirect in place of the
//! file means is for the caller to decide (RFC 9309 2.3.1).

#![warn(missing_docs)]

mod file;
mod index;
mod lines;
mod notes;

pub use file::{Citation, CrawlDelay, Judgement, MAX_BYTES, RobotsTxt};
pub(crate) use file::{Statement, StatementKind};
pub use notes::Note;

#[cfg(test)]
mod tests;
