//! Keeps a flood of refusals out of the log. The journal has every one.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::util::text::counted;

const MAX_PER_SECOND: u64 = 1000;

/// Counts this second's refusals.
#[derive(Default)]
pub struct RefusalLog(AtomicU64);

impl RefusalLog {
    pub fn has_room(&self) -> bool {
        self.0.fetch_add(1, Relaxed) < MAX_PER_SECOND
    }

    pub fn end_second(&self) {
        if let left_out @ 1.. = self.0.swap(0, Relaxed).saturating_sub(MAX_PER_SECOND) {
            let refusals = counted(left_out, "more refusal");
            tracing::info!("{refusals} not shown here: see `crawlgate log --denied`");
        }
    }
}
