//! The SHA-256 of a body, for its record.

use std::sync::Arc;

use aws_lc_rs::digest::{Context, Digest, SHA256};

use crate::cache::BodyFacts;

pub struct BodyDigest {
    so_far: Context,
    /// A stored body is hashed once, and not at each hit.
    facts: Option<Arc<BodyFacts>>,
}

impl BodyDigest {
    pub fn new(facts: Option<Arc<BodyFacts>>) -> Self {
        Self { so_far: Context::new(&SHA256), facts }
    }

    pub fn update(&mut self, data: &[u8]) {
        if self.facts.as_ref().is_none_or(|it| it.sha256.get().is_none()) {
            self.so_far.update(data);
        }
    }

    /// Only for a body that has ended whole.
    pub(super) fn finish(&self) -> Digest {
        let finish = || self.so_far.clone().finish();
        self.facts.as_ref().map_or_else(finish, |it| *it.sha256.get_or_init(finish))
    }
}
