//! One row for each host whose pace still matters.

use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::database::{from_json, to_json};
use super::{Pending, Store};

impl Store {
    /// Every row, and whether the last gate stopped without `end_pacing`.
    pub fn begin_pacing<T: DeserializeOwned + Send + 'static>(
        &self,
    ) -> Pending<(Vec<(String, T)>, bool)> {
        self.run(|database| {
            let crashed = database.execute("DELETE FROM running", ())? > 0;
            database.execute("INSERT INTO running VALUES (datetime())", ())?;
            let mut select = database.prepare("SELECT host, state FROM pacing")?;
            let rows = select.query_map((), |row| Ok((row.get(0)?, from_json(row, 1)?)))?;
            Ok((rows.collect::<Result<_, _>>()?, crashed))
        })
    }

    pub fn save_pacing(
        &self,
        rows: Vec<(Arc<str>, impl Serialize + Send + 'static)>,
    ) -> Pending<()> {
        self.run(move |database| {
            let mut insert = database.prepare_cached("REPLACE INTO pacing VALUES (?, ?)")?;
            rows.iter()
                .try_for_each(|(host, state)| insert.execute((host, to_json(state)?)).map(drop))
        })
    }

    pub fn forget_pacing(&self, hosts: Vec<Arc<str>>) -> Pending<()> {
        self.run(move |database| {
            let mut delete = database.prepare_cached("DELETE FROM pacing WHERE host = ?")?;
            hosts.iter().try_for_each(|host| delete.execute([host]).map(drop))
        })
    }

    pub fn end_pacing(&self) -> Pending<()> {
        self.run(|database| database.execute("DELETE FROM running", ()).map(drop))
    }
}
