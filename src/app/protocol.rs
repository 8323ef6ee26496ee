//! What commands and a gate say to each other over the control socket, as JSON lines.
//!
//! A connection that has attached counts as a user of the gate until it closes, and any port
//! that it opened closes with it. While an answer takes time, the gate sends spaces ahead of it
//! to show that it is alive.

use std::net::SocketAddr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::config::Source;
use crate::policy::RunOptions;

/// Raised with any change here, since a gate can outlive the binary that started it.
pub const VERSION: u32 = 5;

#[derive(Serialize, Deserialize)]
pub enum Request {
    /// Answered with `Status`.
    Status,
    /// Stops an idle on-demand gate. Answered with whether it is stopping, or an error if records are unwritten.
    GiveWay,
    /// Answered with `Attached`.
    Attach(Box<Source>),
    /// Turns debug events on until the connection closes. Answered with where the gate logs, in words.
    Verbose,
    /// Answered with the port's address.
    OpenPort(RunOptions),
    /// Answered with the `RunStatus` of the run that has this port.
    RunStatus(SocketAddr),
    /// Answered with the last `RunStatus`.
    ClosePort { exit_code: u8 },
    /// Answered with a `CheckResult` for each URL.
    Check { options: RunOptions, urls: Vec<String> },
    /// Answered with a `BriefVerdict` for each URL.
    CheckBrief { options: RunOptions, urls: Vec<String> },
    /// Answered with an optional `Finding` for each URL. The purposes are those of the options alone.
    Recheck { options: RunOptions, urls: Vec<String>, had_rules: bool },
    /// Answered with what `SiteSummary::gather` returns. An audit is journalled.
    SiteSummary { options: RunOptions, origin: String, is_audit: bool },
    /// Answered with how much of a pause was left, if any, and whether the gate knew the host.
    Resume { host: String },
    /// Answered with the `Denial`, and whether the fleet, if any, can be told now.
    Deny { domain: String, why: String, length: Option<Duration> },
    /// Answered with a wider `Denial` that still holds, if any, and the same.
    Lift { domain: String },
    /// Answered with each `Denial` in force.
    Denials,
    /// Answered with `CacheStatus`.
    CacheStatus,
    /// A URL, a host, or `None` for everything. Answered with the number of responses deleted.
    Purge { what: Option<String> },
}

/// Every answer is this, with the request's own type inside.
pub type Answer<T> = Result<T, String>;

#[derive(Debug, Serialize, Deserialize)]
pub struct Status {
    pub version: u32,
    pub process: u32,
    /// `None` for a gate that was started on demand.
    pub listen: Option<SocketAddr>,
    pub journal_problem: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Attached {
    Yes,
    /// The gate is stopping, so that one with the command's settings can start.
    Leaving,
}

/// Also what `cache --json` prints. The counts go back as far as the journal does.
#[derive(Debug, Serialize, Deserialize)]
pub struct CacheStatus {
    pub entries: u64,
    pub bytes: u64,
    pub max_bytes: u64,
    pub hits: u64,
    pub revalidated: u64,
    pub misses: u64,
    /// The share of those three that were hits.
    pub hit_rate: Option<f64>,
    pub spared_bytes: u64,
}
