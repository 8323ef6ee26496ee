//! What reviewing needs from the past: every robots.txt that a record names, the runs, and traffic by the minute.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use jiff::Timestamp;
use rusqlite::{Connection, OpenFlags, OptionalExtension};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::database::{from_json, to_json};
use super::{MAX_STALE, Pending, StateDir, Store, StoreError};
use crate::target::Target;

/// A copy is used for up to a day after the site was last asked, and a Retry-After adds another.
const IN_USE_AFTER_SEEN: Duration = Duration::from_hours(48);

/// One version of an origin's robots.txt.
pub struct Version {
    pub origin: String,
    pub first_seen: Timestamp,
    pub status: u16,
    pub sha256: String,
}

/// Reads the databases of one gate or several, whether or not they run. Missing ones hold nothing.
pub struct History(Vec<Connection>);

impl History {
    pub fn open(states: &[StateDir]) -> Result<Self, StoreError> {
        let open = |path| Connection::open_with_flags(path, OpenFlags::SQLITE_OPEN_READ_ONLY);
        let paths = states.iter().map(StateDir::database).filter(|path| path.exists());
        Ok(Self(paths.map(open).collect::<Result<_, _>>()?))
    }

    pub fn robots_file(&self, sha256: &str) -> Result<Option<Bytes>, StoreError> {
        let select = "SELECT body FROM robots_files WHERE sha256 = ?";
        let body = self.0.iter().find_map(|it| {
            it.query_row(select, [sha256], |row| row.get::<_, Vec<u8>>(0)).optional().transpose()
        });
        Ok(body.transpose()?.map(Bytes::from))
    }

    /// Each gate's newest runs with an id up to `last_id`, in no order.
    pub fn runs<T: DeserializeOwned>(
        &self,
        last_id: &str,
        crawler: Option<&str>,
        limit: u32,
    ) -> Result<Vec<T>, StoreError> {
        let select = "SELECT details FROM runs WHERE id <= ?1 AND (?2 IS NULL OR crawler = ?2 COLLATE NOCASE) ORDER BY id DESC LIMIT ?3";
        let mut runs = Vec::new();
        for database in &self.0 {
            // No gate of this version may have opened it yet.
            if database.table_exists(None, "runs")? {
                let mut select = database.prepare(select)?;
                for run in select.query_map((last_id, crawler, limit), |row| from_json(row, 0))? {
                    runs.push(run?);
                }
            }
        }
        Ok(runs)
    }

    /// By origin, and then oldest first.
    pub fn robots_versions(&self, host: &str) -> Result<Vec<Version>, StoreError> {
        let select = "SELECT origin, first_seen, status, sha256 FROM robots_history WHERE host = ?";
        let mut versions = Vec::new();
        for database in &self.0 {
            for row in database.prepare(select)?.query_map([host], |row| row.try_into())? {
                let (origin, first_seen, status, sha256) = row?;
                let first_seen = Timestamp::from_microsecond(first_seen).unwrap_or_default();
                versions.push(Version { origin, first_seen, status, sha256 });
            }
        }
        versions.sort_by(|a, b| (&a.origin, a.first_seen).cmp(&(&b.origin, b.first_seen)));
        versions
            .dedup_by(|a, b| (&a.origin, a.status, &a.sha256) == (&b.origin, b.status, &b.sha256));
        Ok(versions)
    }
}

/// Requests by how they ended, and what the cache did for them.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize)]
pub struct Traffic {
    pub allowed: u64,
    /// With what report mode would have refused.
    pub refused: u64,
    pub failed: u64,
    pub hits: u64,
    pub revalidated: u64,
    pub misses: u64,
    pub spared_bytes: u64,
}

impl Traffic {
    /// In the order of the table's columns.
    fn counts(self) -> [u64; 7] {
        let Self { allowed, refused, failed, hits, revalidated, misses, spared_bytes } = self;
        [allowed, refused, failed, hits, revalidated, misses, spared_bytes]
    }

    fn from_counts(counts: [u64; 7]) -> Self {
        let [allowed, refused, failed, hits, revalidated, misses, spared_bytes] = counts;
        Self { allowed, refused, failed, hits, revalidated, misses, spared_bytes }
    }

    pub fn since(self, earlier: Self) -> Self {
        Self::from_counts(std::array::from_fn(|at| self.counts()[at] - earlier.counts()[at]))
    }
}

impl std::iter::Sum for Traffic {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        let add = |sum: [u64; 7], it: Self| std::array::from_fn(|at| sum[at] + it.counts()[at]);
        Self::from_counts(all.fold([0; 7], add))
    }
}

impl Store {
    /// Notes that an expired copy may still be in use, so that it is kept.
    pub fn touch_robots_file(&self, url: Target, sha256: String) -> Pending<()> {
        self.run(move |database| {
            let touch = "UPDATE robots_history SET last_seen = ? WHERE host = ? AND origin = ? AND sha256 = ?";
            let (host, origin) = super::robots::key(&url);
            let values = (Timestamp::now().as_microsecond(), host, origin, sha256);
            database.prepare_cached(touch)?.execute(values).map(drop)
        })
    }

    pub fn save_run(
        &self,
        id: String,
        crawler: String,
        details: impl Serialize + Send + 'static,
    ) -> Pending<()> {
        self.run(move |database| {
            let values = (id, crawler, Timestamp::now().as_microsecond(), to_json(&details)?);
            database
                .prepare_cached("REPLACE INTO runs VALUES (?, ?, ?, ?)")?
                .execute(values)
                .map(drop)
        })
    }

    pub fn save_user_agent(&self, crawler: String, user_agent: String) -> Pending<()> {
        self.run(move |database| {
            let values = (crawler, user_agent, Timestamp::now().as_microsecond());
            database
                .prepare_cached("REPLACE INTO user_agents VALUES (?, ?, ?)")?
                .execute(values)
                .map(drop)
        })
    }

    pub fn user_agents(&self) -> Pending<BTreeMap<String, String>> {
        self.run(|database| {
            let mut select =
                database.prepare_cached("SELECT crawler, user_agent FROM user_agents")?;
            select
                .query_map([], |row| row.try_into())?
                .collect::<rusqlite::Result<Vec<(_, _)>>>()
                .map(BTreeMap::from_iter)
        })
    }

    pub fn add_traffic(&self, at: Timestamp, traffic: Traffic) -> Pending<()> {
        self.run(move |database| {
            let add = "INSERT INTO traffic VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8) ON CONFLICT DO UPDATE SET
                allowed = allowed + ?2, refused = refused + ?3, failed = failed + ?4, hits = hits + ?5,
                revalidated = revalidated + ?6, misses = misses + ?7, spared_bytes = spared_bytes + ?8";
            let row = [at.as_second() / 60].into_iter().chain(traffic.counts().map(|count| count as i64));
            database.prepare_cached(add)?.execute(rusqlite::params_from_iter(row)).map(drop)
        })
    }

    /// The minutes that had any, counted from the epoch.
    pub fn traffic_since(&self, minute: i64) -> Pending<Vec<(i64, Traffic)>> {
        self.run(move |database| {
            let mut select = database.prepare_cached("SELECT * FROM traffic WHERE minute >= ?")?;
            let traffic = |row: &rusqlite::Row| {
                let counts = std::array::from_fn(|at| row.get(at + 1).map_or(0, i64::unsigned_abs));
                Ok((row.get(0)?, Traffic::from_counts(counts)))
            };
            select.query_map([minute], traffic)?.collect()
        })
    }

    /// Forgets what no record from `oldest_record` on can refer to.
    pub fn forget_before(&self, oldest_record: Timestamp) -> Pending<()> {
        self.run(move |database| {
            let horizon = oldest_record.checked_sub(IN_USE_AFTER_SEEN).unwrap_or(Timestamp::MIN);
            database.execute("DELETE FROM traffic WHERE minute < ?", [horizon.as_second() / 60])?;
            database.execute("DELETE FROM runs WHERE last_seen < ?", [horizon.as_microsecond()])?;
            database.execute("DELETE FROM user_agents WHERE crawler NOT IN (SELECT crawler FROM user_agents ORDER BY since DESC LIMIT 2000)", [])?;
            // An origin's latest file may have to stay in force, whatever the journal holds.
            let forget = "DELETE FROM robots_history WHERE last_seen < ?1 AND (last_seen < ?2
                OR (host, origin, sha256) NOT IN (SELECT host, origin, sha256 FROM robots_copies))";
            let too_stale = Timestamp::now() - MAX_STALE;
            if database.execute(forget, [horizon, too_stale].map(|it| it.as_microsecond()))? > 0 {
                database.execute_batch(
                    "DELETE FROM robots_copies WHERE (host, origin, sha256) NOT IN (SELECT host, origin, sha256 FROM robots_history);
                     DELETE FROM robots_files WHERE sha256 NOT IN (SELECT sha256 FROM robots_history);",
                )?;
            }
            Ok(())
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::StoredCopy;

    #[tokio::test]
    async fn a_file_is_kept_for_as_long_as_a_record_can_name_it() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("state.db");
        let store = Store::open(&path).unwrap();
        let origin = Target::parse("http://a.test/robots.txt").unwrap();
        let day = |number: i64| Timestamp::from_second(number * 86_400).unwrap();
        let fetches = [(1, "gone"), (2, "still-used"), (3, "named"), (9, "named"), (20, "current")];
        for (number, sha256) in fetches {
            let fetched_at = day(number);
            let copy = StoredCopy { fetched_at, sha256: sha256.into(), ..StoredCopy::default() };
            store.save_robots_copy(origin.clone(), copy).await.unwrap();
        }
        store.touch_robots_file(origin.clone(), "still-used".into()).await.unwrap();
        store.forget_before(day(10)).await.unwrap();
        let history = History::open(&[StateDir::new(folder.path())]).unwrap();
        let kept = ["gone", "still-used", "named", "current"]
            .map(|it| history.robots_file(it).unwrap().is_some());
        assert_eq!(kept, [false, true, true, true]);
        assert_eq!(store.robots_copies(origin).await.unwrap()[0].sha256, "current");
    }
}
