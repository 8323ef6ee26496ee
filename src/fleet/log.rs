//! Keeps a recurring error from flooding the log.

use std::time::{Duration, Instant};

use foldhash::HashMap;
use parking_lot::Mutex;

const MIN_INTERVAL: Duration = Duration::from_mins(1);

/// When each recent message was logged.
#[derive(Default)]
pub struct Log(Mutex<HashMap<String, Instant>>);

impl Log {
    /// Whether to log `message` now. If so, it is noted as logged.
    pub fn is_due(&self, message: &str) -> bool {
        let mut logged = self.0.lock();
        logged.retain(|_, at| at.elapsed() < MIN_INTERVAL);
        let is_due = !logged.contains_key(message);
        if is_due {
            logged.insert(message.into(), Instant::now());
        }
        is_due
    }

    pub fn warn(&self, message: &str) {
        if self.is_due(message) {
            tracing::warn!("{message}");
        }
    }
}
