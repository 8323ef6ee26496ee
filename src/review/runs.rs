//! What is stored of each `crawlgate run`.

use anyhow::Result;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::journal::Summary;
use crate::store::History;

/// Sorts after every id.
const NEWEST: &str = "~";

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct StoredRun {
    pub id: String,
    pub crawler: String,
    /// The program's name alone, since its arguments may hold secrets.
    pub command: String,
    /// Its records lie between these two, if it has ended.
    pub started_at: Timestamp,
    pub last_seen: Timestamp,
    pub has_ended: bool,
    /// The command's. A run that has ended without one was cut off.
    pub exit_code: Option<u8>,
    pub summary: Summary,
    /// Known once it has ended.
    pub lost: Option<LostPages>,
    /// Of the token with which a teammate shows that the run is theirs.
    pub token_sha256: Option<String>,
}

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct LostPages {
    pub count: u64,
    /// Those whose URL is masked, and so cannot be retried.
    pub masked: u64,
}

impl StoredRun {
    /// Newest first, from the run `last_id` back.
    pub fn latest(
        history: &History,
        last_id: Option<&str>,
        crawler: Option<&str>,
        limit: u32,
    ) -> Result<Vec<Self>> {
        let mut runs: Vec<Self> = history.runs(last_id.unwrap_or(NEWEST), crawler, limit)?;
        runs.sort_by(|a, b| b.id.cmp(&a.id));
        runs.truncate(limit as usize);
        Ok(runs)
    }

    pub fn find(history: &History, id: &str) -> Result<Option<Self>> {
        Ok(Self::latest(history, Some(id), None, 1)?.pop().filter(|it| it.id == id))
    }
}
