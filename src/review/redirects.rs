//! Finds redirects that lead back to themselves, so that their pages never arrive.

use foldhash::HashMap;

/// No client follows more than this many.
const MAX_HOPS: usize = 50;

/// Where each page led when it was last asked for. Pages are hashes.
#[derive(Default)]
pub struct Redirects(HashMap<u64, u64>);

impl Redirects {
    pub fn set(&mut self, page: u64, leads_to: Option<u64>) {
        match leads_to {
            Some(next) => self.0.insert(page, next),
            None => self.0.remove(&page),
        };
    }

    /// The pages of the loop that this one is in, or none.
    pub fn loop_through(&self, page: u64) -> Vec<u64> {
        let hops = || std::iter::successors(self.0.get(&page), |it| self.0.get(it)).copied();
        let length = hops().take(MAX_HOPS).position(|it| it == page).map_or(0, |it| it + 1);
        hops().take(length).collect()
    }
}
