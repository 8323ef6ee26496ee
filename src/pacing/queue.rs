//! The requests that wait for one host. Crawlers are served round-robin, and each in its own order.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::rate::RateState;
use super::{Clock, Pace};

/// A place in the order of arrival.
pub type Ticket = u64;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum WaiterState {
    /// Others come first.
    Behind,
    /// Nobody comes before this waiter, which must call `advance` at the time given.
    Next(Instant),
    /// The waiter has left the queue, and its slot is reserved.
    Granted,
}

/// The waiters of one crawler that have one pace.
struct CrawlerQueue<W> {
    crawler: Arc<str>,
    pace: Pace,
    /// When its crawler joined or was last served. The lowest goes first.
    rank: Ticket,
    waiters: BTreeMap<Ticket, W>,
}

/// `W` is whatever the caller needs to notify a waiter.
pub struct Queue<W> {
    queues: Vec<CrawlerQueue<W>>,
    last_ticket: Ticket,
    next: Option<(Ticket, Instant)>,
}

impl<W> Default for Queue<W> {
    fn default() -> Self {
        Self { queues: Vec::new(), last_ticket: 0, next: None }
    }
}

impl<W> Queue<W> {
    pub fn is_empty(&self) -> bool {
        self.queues.is_empty()
    }

    pub fn len(&self) -> usize {
        self.queues.iter().map(|it| it.waiters.len()).sum()
    }

    pub fn waiting_for(&self, crawler: &str) -> usize {
        self.queues.iter().filter(|it| *it.crawler == *crawler).map(|it| it.waiters.len()).sum()
    }

    pub fn ticket(&mut self) -> Ticket {
        self.last_ticket += 1;
        self.last_ticket
    }

    /// A waiter that comes back with its old ticket gets its old place within its crawler.
    pub fn join(&mut self, ticket: Ticket, crawler: &Arc<str>, pace: Pace, waiter: W) {
        let mut own = self.queues.iter_mut().filter(|it| it.crawler == *crawler).peekable();
        let rank = own.peek().map_or(ticket, |it| it.rank);
        match own.find(|it| it.pace == pace) {
            Some(queue) => drop(queue.waiters.insert(ticket, waiter)),
            None => {
                let waiters = BTreeMap::from([(ticket, waiter)]);
                self.queues.push(CrawlerQueue { crawler: crawler.clone(), pace, rank, waiters });
            }
        }
    }

    /// A rank of zero puts first a crawler that was granted a slot and could not use it.
    pub fn set_rank(&mut self, crawler: &str, rank: Ticket) {
        self.queues.iter_mut().filter(|it| *it.crawler == *crawler).for_each(|it| it.rank = rank);
    }

    /// Returns the waiter, unless it had left or been granted its slot.
    pub fn leave(&mut self, ticket: Ticket) -> Option<W> {
        self.next.take_if(|(next, _)| *next == ticket);
        let waiter = self.queues.iter_mut().find_map(|it| it.waiters.remove(&ticket));
        self.queues.retain(|it| !it.waiters.is_empty());
        waiter
    }

    /// Grants every slot that is due, and tells the next waiter its time.
    /// Call it after any change to the queue or to `rate`.
    pub fn advance(
        &mut self,
        rate: &mut RateState,
        now: Instant,
        mut notify: impl FnMut(&W, WaiterState),
    ) {
        let next = loop {
            match self.front(rate, now) {
                Some((due, ticket, queue)) if due <= now => {
                    rate.reserve(&queue.pace);
                    let crawler = queue.crawler.clone();
                    let last = self.ticket();
                    self.set_rank(&crawler, last);
                    self.leave(ticket).inspect(|waiter| notify(waiter, WaiterState::Granted));
                }
                later => break later.map(|(due, ticket, _)| (ticket, due)),
            }
        };
        if next != self.next {
            let old = self.next.map(|(ticket, _)| (ticket, WaiterState::Behind));
            let new = next.map(|(ticket, due)| (ticket, WaiterState::Next(due)));
            self.next = next;
            for (ticket, state) in old.into_iter().chain(new) {
                let waiter = self.queues.iter().find_map(|it| it.waiters.get(&ticket));
                waiter.inspect(|waiter| notify(waiter, state));
            }
        }
    }

    /// The waiter that goes first, as its due time, its ticket and its queue.
    fn front(&self, rate: &RateState, now: Instant) -> Option<(Instant, Ticket, &CrawlerQueue<W>)> {
        // Two ports of a host can ask different delays of one group. The longest that is waiting
        // counts for both, or the quicker port would starve the other.
        let mut longest: Vec<(Clock, Duration)> = Vec::new();
        for &(clock, delay) in self.queues.iter().flat_map(|it| it.pace.gaps()) {
            match longest.iter_mut().find(|(known, _)| *known == clock) {
                Some((_, known)) => *known = delay.max(*known),
                None => longest.push((clock, delay)),
            }
        }
        let delay =
            |clock| longest.iter().find(|it| it.0 == clock).map_or(Duration::ZERO, |it| it.1);
        let heads = self.queues.iter().filter_map(|it| {
            Some((rate.due(&it.pace.map(delay), now)?, *it.waiters.first_key_value()?.0, it))
        });
        heads.min_by_key(|&(due, ticket, queue)| (due, queue.rank, ticket))
    }
}
