//! What has been worked out from a stored body, so that a hit does not work it out again.

use std::sync::OnceLock;

use aws_lc_rs::digest::Digest;

use crate::signals::Signal;

/// An entry's weight does not count its signals, so a long list is not kept.
const MAX_SIGNALS: usize = 8;

/// A response that carries the whole body has this among its extensions. It is kept in memory only.
#[derive(Debug, Default)]
pub struct BodyFacts {
    pub sha256: OnceLock<Digest>,
    /// With the agent that they were read for.
    meta_tags: OnceLock<(Option<String>, Vec<Signal>)>,
}

impl BodyFacts {
    pub fn meta_tags(&self, agent: Option<&str>) -> Option<Vec<Signal>> {
        let (_, signals) = self.meta_tags.get().filter(|(it, _)| it.as_deref() == agent)?;
        Some(signals.clone())
    }

    pub fn keep_meta_tags(&self, agent: Option<&str>, signals: &[Signal]) {
        if signals.len() <= MAX_SIGNALS {
            self.meta_tags.get_or_init(|| (agent.map(String::from), signals.to_vec()));
        }
    }
}
