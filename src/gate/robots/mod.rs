//! Keeps each origin's robots.txt and tdmrep.json fresh.
//!
//! `cache` holds the copies and `fetch` follows redirects, with one `own_request` for each hop.
//! `answer`, `replace` and `schedule` are the rules, and are pure.

mod answer;
mod cache;
mod cookies;
mod document;
mod fetch;
mod own_request;
mod replace;
mod schedule;

pub use cache::{OriginState, RobotsCache};
pub use document::Document;
pub use own_request::FetchContext;
