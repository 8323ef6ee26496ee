//! Finds redirects that lead back to themselves, so that their pages never arrive. URLs are hashes.

use foldhash::HashMap;

/// No client follows more than this many.
const MAX_HOPS: usize = 50;

/// A URL that has redirected at some time.
struct Hop {
    /// Where it led when it was last asked for.
    next: Option<u64>,
    /// When it last gave any other answer.
    answered_at: u64,
}

struct Loop<T> {
    /// The first is where the client came in.
    urls: Vec<u64>,
    closed_at: u64,
    record: T,
}

/// `T` stands for a record. Many loops can share a URL, such as that of a consent page.
#[derive(Default)]
pub struct Redirects<T> {
    hops: HashMap<u64, Hop>,
    /// By the sum of their URLs, which is the same wherever the client comes in.
    loops: HashMap<u64, Loop<T>>,
    /// Counts the answers.
    now: u64,
}

impl<T: Copy> Redirects<T> {
    /// Takes the answer to a request. Returns whether its record now stands for a loop.
    pub fn add(&mut self, url: u64, next: Option<u64>, record: T) -> bool {
        self.now += 1;
        let Some(next) = next else {
            self.hops.entry(url).and_modify(|it| *it = Hop { next: None, answered_at: self.now });
            return false;
        };
        self.hops.entry(url).or_insert(Hop { next: None, answered_at: 0 }).next = Some(next);
        let onward = || std::iter::successors(Some(next), |it| self.hops.get(it)?.next);
        let Some(last) = onward().take(MAX_HOPS).position(|it| it == url) else { return false };
        let urls: Vec<_> = onward().take(last + 1).collect();
        let key = urls.iter().fold(0, |sum: u64, it| sum.wrapping_add(*it));
        // The record of the URL where the client came in is the one to retry, if it comes again.
        let known = self.loops.get(&key).filter(|it| self.still_holds(it));
        let urls = match known {
            Some(known) if known.urls[0] != url => return false,
            Some(known) => known.urls.clone(),
            None => urls,
        };
        self.loops.insert(key, Loop { urls, closed_at: self.now, record });
        true
    }

    /// A site that sets a cookie on the way round lets the client out the second time.
    fn still_holds(&self, Loop { urls, closed_at, .. }: &Loop<T>) -> bool {
        self.hops[&urls[0]].next == Some(urls[1 % urls.len()])
            && urls.iter().all(|it| self.hops[it].answered_at < *closed_at)
    }

    /// One record for each loop that the client never got out of.
    pub fn loops(&self) -> impl Iterator<Item = T> {
        self.loops.values().filter(|it| self.still_holds(it)).map(|it| it.record)
    }
}
