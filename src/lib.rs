//! crawlgate is a forward proxy that keeps a team's crawlers to robots.txt and Crawl-delay.
//!
//! As a library it offers [`robots`], the proxy's parser and matcher for robots.txt.

pub mod robots;

// The rest is public only for the binary, its tests and its benchmarks, and may change in any
// release. ARCHITECTURE.md is the map.
mod admin;
#[doc(hidden)]
pub mod app;
#[doc(hidden)]
pub mod cache;
mod capture;
#[doc(hidden)]
pub mod cli;
#[doc(hidden)]
pub mod config;
#[doc(hidden)]
pub mod fleet;
mod gate;
#[doc(hidden)]
pub mod http;
#[doc(hidden)]
pub mod journal;
#[doc(hidden)]
pub mod pacing;
#[doc(hidden)]
pub mod policy;
mod proxy;
#[doc(hidden)]
pub mod review;
#[doc(hidden)]
pub mod signals;
#[doc(hidden)]
pub mod signing;
#[doc(hidden)]
pub mod store;
mod survey;
#[doc(hidden)]
pub mod target;
#[doc(hidden)]
pub mod tls;
mod upstream;
#[doc(hidden)]
pub mod util;
