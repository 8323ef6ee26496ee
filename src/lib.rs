//! A forward proxy that keeps a team's crawlers to robots.txt and Crawl-delay.
//!
//! This library exists for the `crawlgate` binary, its tests and its benchmarks, and its API may
//! change in any release. ARCHITECTURE.md is the map.

pub mod admin;
pub mod app;
pub mod cache;
pub mod cli;
pub mod config;
pub mod fleet;
pub mod http;
pub mod journal;
pub mod metrics;
pub mod pacing;
pub mod policy;
pub mod proxy;
pub mod review;
pub mod robots;
pub mod signals;
pub mod store;
pub mod survey;
pub mod target;
pub mod tls;
pub mod upstream;
pub mod util;
