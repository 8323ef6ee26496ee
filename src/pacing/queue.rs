//! The requests that wait for one host. Crawlers take turns by weight, and each keeps its own order.
//!
//! This is self-clocked fair queueing: a crawler's next turn comes one stride after the turn that was
//! last taken, and its stride is the inverse of its weight. So a crawler that sends one request at a time
//! gets its share too.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::rate::RateState;
use super::{Clock, Flow, Pace};

/// A slot that is further off than this may not be worth waiting for.
pub const FAR_OFF: Duration = Duration::from_mins(15);
/// The stride of a crawler whose weight is one.
const STRIDE: u128 = 1 << 40;

/// A turn in virtual time, and a ticket that breaks ties. The lowest goes first.
type Rank = (u128, Ticket);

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
    flow: Flow,
    pace: Pace,
    rank: Rank,
    waiters: BTreeMap<Ticket, W>,
}

/// `W` is whatever the caller needs to notify a waiter.
pub struct Queue<W> {
    queues: Vec<CrawlerQueue<W>>,
    last_ticket: Ticket,
    /// The virtual time.
    last_turn: u128,
    next: Option<(Ticket, Instant)>,
    /// The last slot that all waiters were told is far off.
    far_off: Option<Instant>,
}

impl<W> Default for Queue<W> {
    fn default() -> Self {
        Self { queues: Vec::new(), last_ticket: 0, last_turn: 0, next: None, far_off: None }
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
        self.queues.iter().filter(|it| *it.flow.name == *crawler).map(|it| it.waiters.len()).sum()
    }

    /// Of the waiting crawlers and `flow` together.
    pub fn weight_with(&self, flow: &Flow) -> u64 {
        let others = self.queues.iter().map(|it| &it.flow).filter(|it| it.name != flow.name);
        others.chain([flow]).map(|it| u64::from(it.weight.get())).sum()
    }

    fn next_turn(&self, flow: &Flow) -> u128 {
        self.last_turn + STRIDE / u128::from(flow.weight.get())
    }

    pub fn ticket(&mut self) -> Ticket {
        self.last_ticket += 1;
        self.last_ticket
    }

    /// A waiter that comes back with its old ticket gets its old place within its crawler.
    pub fn join(&mut self, ticket: Ticket, flow: &Flow, pace: Pace, waiter: W) {
        let turn = self.next_turn(flow);
        let mut own = self.queues.iter_mut().filter(|it| it.flow.name == flow.name).peekable();
        let rank = own.peek().map_or((turn, ticket), |it| it.rank);
        match own.find(|it| it.pace == pace) {
            Some(queue) => {
                queue.flow.weight = flow.weight;
                queue.waiters.insert(ticket, waiter);
            }
            None => {
                let waiters = BTreeMap::from([(ticket, waiter)]);
                self.queues.push(CrawlerQueue { flow: flow.clone(), pace, rank, waiters });
            }
        }
    }

    /// For a crawler that was granted a slot and could not use it.
    pub fn put_first(&mut self, flow: &Flow) {
        self.set_rank(flow, (0, 0));
    }

    fn set_rank(&mut self, flow: &Flow, rank: Rank) {
        self.queues.iter_mut().filter(|it| it.flow.name == flow.name).for_each(|it| it.rank = rank);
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
                    let flow = queue.flow.clone();
                    self.last_turn = self.last_turn.max(queue.rank.0);
                    let rank = (self.next_turn(&flow), self.ticket());
                    self.set_rank(&flow, rank);
                    self.leave(ticket).inspect(|waiter| notify(waiter, WaiterState::Granted));
                }
                later => break later.map(|(due, ticket, _)| (ticket, due)),
            }
        };
        // Each waiter must think again, and not only the first.
        if let Some((_, due)) =
            next.filter(|&(_, due)| due > now + FAR_OFF && Some(due) != self.far_off)
        {
            self.far_off = Some(due);
            self.next = None;
            let waiters = self.queues.iter().flat_map(|it| it.waiters.values());
            waiters.for_each(|waiter| notify(waiter, WaiterState::Behind));
        }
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
            |clock, _| longest.iter().find(|it| it.0 == clock).map_or(Duration::ZERO, |it| it.1);
        let heads = self.queues.iter().filter_map(|it| {
            Some((rate.due(&it.pace.map(delay), now)?, *it.waiters.first_key_value()?.0, it))
        });
        heads.min_by_key(|&(due, ticket, queue)| (due, queue.rank, ticket))
    }
}
