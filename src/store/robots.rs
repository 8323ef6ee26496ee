//! Each origin's current robots.txt, and every version that it has had.

use std::net::IpAddr;
use std::time::Duration;

use bytes::Bytes;
use jiff::Timestamp;
use rusqlite::OptionalExtension;
use serde::{Deserialize, Serialize};

use super::database::{from_json, to_json};
use super::{Pending, Store};
use crate::target::Target;

/// A site's answer for robots.txt.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct StoredCopy {
    pub status: u16,
    pub fetched_at: Timestamp,
    pub max_age: Option<Duration>,
    pub etag: Option<String>,
    pub last_modified: Option<String>,
    pub content_type: Option<String>,
    /// Where a redirect led, and so whose validators those are.
    pub final_url: Option<String>,
    /// The next redirect, if robots.txt kept the gate from following it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub forbidden_hop: Option<String>,
    /// The origin's address at the time, unless an upstream proxy resolved it.
    pub address: Option<IpAddr>,
    /// For a refusal such as a 403, the agent that received it: its name in lower case, or `*` for
    /// none. Through an upstream pool, `@` and the pool's digest follow.
    pub only_for: Option<String>,
    pub sha256: String,
    /// Set if this is an earlier file that is kept in force. `fetched_at` is then the last try.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stale: Option<Stale>,
    #[serde(skip)]
    pub body: Bytes,
}

impl StoredCopy {
    /// Its status, and any redirect that was not followed.
    pub fn status_in_words(&self) -> String {
        let hop =
            self.forbidden_hop.as_ref().map(|url| format!(" to {url:.200}, which is disallowed"));
        format!("{}{}", self.status, hop.unwrap_or_default())
    }
}

/// How long a file stays in force after the site last served it.
pub const MAX_STALE: Duration = Duration::from_hours(30 * 24);

/// Why a file stays in force although the site no longer serves it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Stale {
    pub last_served: Timestamp,
    /// What came in its place, in words.
    pub answer: String,
    /// When the site first said that it has no such file, or an empty one.
    pub removed_at: Option<Timestamp>,
}

/// The `host` and `origin` columns. For a document other than robots.txt, the latter has its path.
pub(super) fn key(url: &Target) -> (&str, String) {
    let origin = if url.is_robots_txt() { url.origin.to_string() } else { url.to_string() };
    (url.origin.host().as_str(), origin)
}

impl Store {
    pub fn has_robots_copy(&self, host: String) -> Pending<bool> {
        self.run(move |database| {
            database.prepare("SELECT 1 FROM robots_copies WHERE host = ?")?.exists([host])
        })
    }

    pub fn robots_copies(&self, url: Target) -> Pending<Vec<StoredCopy>> {
        self.run(move |database| {
            let mut select = database.prepare_cached(
                "SELECT details, body FROM robots_copies JOIN robots_files USING (sha256) WHERE host = ? AND origin = ?",
            )?;
            let copies = select.query_map(key(&url), |row| {
                Ok(StoredCopy { body: row.get::<_, Vec<u8>>(1)?.into(), ..from_json(row, 0)? })
            })?;
            copies.collect()
        })
    }

    pub fn save_robots_copy(&self, url: Target, copy: StoredCopy) -> Pending<()> {
        self.run(move |database| {
            let (host, origin) = key(&url);
            let origin = &*origin;
            let sha256 = &copy.sha256;
            let seen = copy.fetched_at.as_microsecond();
            let only_for = copy.only_for.as_deref().unwrap_or_default();
            let details = to_json(&copy)?;
            let statement = |sql| database.prepare_cached(sql);
            statement("INSERT OR IGNORE INTO robots_files VALUES (?, ?)")?
                .execute((sha256, &copy.body[..]))?;
            statement("REPLACE INTO robots_copies VALUES (?, ?, ?, ?, ?)")?
                .execute((host, origin, only_for, sha256, details))?;
            let latest: Option<(i64, u16, String)> = statement(
                "SELECT first_seen, status, sha256 FROM robots_history
                 WHERE host = ? AND origin = ? ORDER BY first_seen DESC LIMIT 1",
            )?
            .query_row((host, origin), |row| row.try_into())
            .optional()?;
            let unchanged =
                latest.filter(|(_, status, known)| *status == copy.status && known == sha256);
            let first_seen = unchanged.map_or(seen, |(first_seen, ..)| first_seen);
            statement("REPLACE INTO robots_history VALUES (?, ?, ?, ?, ?, ?)")?
                .execute((host, origin, first_seen, seen, copy.status, sha256))
                .map(drop)
        })
    }

    /// Marks every copy from a host as expired.
    pub fn expire_robots_copies(&self, host: String) -> Pending<()> {
        self.run(move |database| {
            let expire = "UPDATE robots_copies SET details = json_set(details, '$.max_age', json(?)) WHERE host = ?";
            database.execute(expire, (to_json(&Duration::ZERO)?, host)).map(drop)
        })
    }
}
