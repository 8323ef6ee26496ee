//! Advice that is logged once for each topic.

use std::collections::HashSet;

use parking_lot::Mutex;

use crate::util::text::printable;

const MAX_TOPICS: usize = 10_000;
const MAX_KEPT: usize = 20;

#[derive(Default)]
pub struct Hints {
    topics: Mutex<HashSet<String>>,
    first: Mutex<Vec<String>>,
}

impl Hints {
    pub fn give(&self, topic: String, advice: impl FnOnce() -> String) {
        let mut topics = self.topics.lock();
        if topics.len() < MAX_TOPICS && topics.insert(topic) {
            let advice = printable(&advice()).into_owned();
            tracing::warn!("{advice}");
            let mut first = self.first.lock();
            if first.len() < MAX_KEPT {
                first.push(advice);
            }
        }
    }

    /// The first advice given, for a run that does not see the gate's log.
    pub fn first(&self) -> Vec<String> {
        self.first.lock().clone()
    }
}
