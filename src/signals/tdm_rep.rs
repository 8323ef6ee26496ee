//! `/.well-known/tdmrep.json`, from the W3C's TDM Reservation Protocol.

use serde_json::Value;

use super::response::tdm_reservation;
use super::{Signal, SignalSource};
use crate::target::{Pattern, Spelling};

#[derive(Debug, Default)]
pub struct TdmRep(Vec<(Pattern, Signal)>);

impl TdmRep {
    /// Invalid JSON gives no signals. An invalid entry is skipped, and the others are kept.
    pub fn parse(body: &[u8]) -> Self {
        let entries: Vec<Value> =
            serde_json::from_str(&encoding_rs::UTF_8.decode(body).0).unwrap_or_default();
        let rule = |entry: &Value| {
            let location = entry["location"].as_str().filter(|it| !it.is_empty())?;
            let reservation = entry.get("tdm-reservation")?.to_string().replace('"', "");
            let policy = entry["tdm-policy"].as_str().map(|url| format!(", tdm-policy: {url}"));
            let policy = policy.unwrap_or_default();
            let text = format!("tdm-reservation: {reservation} for {location}{policy}");
            let signal = Signal::new(SignalSource::TdmRep, text, tdm_reservation(&reservation));
            Some((Pattern::new(location), signal))
        };
        Self(entries.iter().filter_map(rule).collect())
    }

    /// The first that matches, not the longest.
    pub fn signal_for(&self, path: &str) -> Option<Signal> {
        let path = Spelling::of(path.as_bytes());
        self.0.iter().find(|(pattern, _)| pattern.matches(&path)).map(|(_, signal)| signal.clone())
    }

    pub fn signals(&self) -> impl Iterator<Item = Signal> {
        self.0.iter().map(|(_, signal)| signal.clone())
    }
}
