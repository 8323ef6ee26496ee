//! Whose turn it is at one host.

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
    /// The waiter has left the queue, and holds a lease.
    Granted,
}

/// The waiters of one crawler that have one pace.
struct CrawlerQueue<W> {
    crawler: Arc<str>,
    pace: Pace,
    /// When its crawler joined or was last served. The lowest goes first.
    turn: Ticket,
    waiters: BTreeMap<Ticket, W>,
}

/// `W` is whatever the caller needs to signal a waiter.
pub struct Queue<W> {
    lanes: Vec<CrawlerQueue<W>>,
    last_ticket: Ticket,
    next: Option<(Ticket, Instant)>,
}

impl<W> Default for Queue<W> {
    fn default() -> Self {
        Self { lanes: Vec::new(), last_ticket: 0, next: None }
    }
}

impl<W> Queue<W> {
    pub fn is_empty(&self) -> bool {
        self.lanes.is_empty()
    }

    pub fn len(&self) -> usize {
        self.lanes.iter().map(|lane| lane.waiters.len()).sum()
    }

    pub fn waiting_for(&self, crawler: &str) -> usize {
        let lanes = self.lanes.iter().filter(|lane| *lane.crawler == *crawler);
        lanes.map(|lane| lane.waiters.len()).sum()
    }

    pub fn ticket(&mut self) -> Ticket {
        self.last_ticket += 1;
        self.last_ticket
    }

    /// A waiter that comes back with its old ticket gets its old place within its crawler.
    pub fn join(&mut self, ticket: Ticket, crawler: &Arc<str>, pace: Pace, waiter: W) {
        let mut own = self.lanes.iter_mut().filter(|lane| lane.crawler == *crawler).peekable();
        let turn = own.peek().map_or(ticket, |lane| lane.turn);
        match own.find(|lane| lane.pace == pace) {
            Some(lane) => drop(lane.waiters.insert(ticket, waiter)),
            None => {
                let waiters = BTreeMap::from([(ticket, waiter)]);
                self.lanes.push(CrawlerQueue { crawler: crawler.clone(), pace, turn, waiters });
            }
        }
    }

    /// Gives a crawler back a turn that it was granted and could not use.
    pub fn give_back_turn(&mut self, crawler: &str) {
        self.lanes
            .iter_mut()
            .filter(|lane| *lane.crawler == *crawler)
            .for_each(|lane| lane.turn = 0);
    }

    /// Returns the waiter, unless it had left or been granted its turn.
    pub fn leave(&mut self, ticket: Ticket) -> Option<W> {
        self.next.take_if(|(next, _)| *next == ticket);
        let waiter = self.lanes.iter_mut().find_map(|lane| lane.waiters.remove(&ticket));
        self.lanes.retain(|lane| !lane.waiters.is_empty());
        waiter
    }

    /// Grants every turn that is due and tells the next waiter its time.
    /// To be called after any change to the queue or the ledger.
    pub fn advance(
        &mut self,
        rate: &mut RateState,
        now: Instant,
        mut signal: impl FnMut(&W, WaiterState),
    ) {
        let next = loop {
            match self.front(rate, now) {
                Some((due, ticket, lane)) if due <= now => {
                    let (crawler, pace) = (self.lanes[lane].crawler.clone(), self.lanes[lane].pace);
                    let turn = self.ticket();
                    for lane in self.lanes.iter_mut().filter(|lane| lane.crawler == crawler) {
                        lane.turn = turn;
                    }
                    rate.reserve(&pace);
                    self.leave(ticket).inspect(|waiter| signal(waiter, WaiterState::Granted));
                }
                later => break later.map(|(due, ticket, _)| (ticket, due)),
            }
        };
        if next != self.next {
            let was = std::mem::replace(&mut self.next, next)
                .map(|(ticket, _)| (ticket, WaiterState::Behind));
            for (ticket, news) in
                was.into_iter().chain(next.map(|(it, due)| (it, WaiterState::Next(due))))
            {
                let waiter = self.lanes.iter().find_map(|lane| lane.waiters.get(&ticket));
                waiter.inspect(|waiter| signal(waiter, news));
            }
        }
    }

    /// The waiter that goes first, as its due time, its ticket and its lane.
    fn front(&self, rate: &RateState, now: Instant) -> Option<(Instant, Ticket, usize)> {
        // Two ports of a host can ask different delays of one group. The longest that is waiting
        // counts for both, or the quicker one would restamp the clock for ever.
        let mut longest: Vec<(Clock, Duration)> = Vec::new();
        for &(clock, delay) in self.lanes.iter().flat_map(|lane| lane.pace.gaps()) {
            match longest.iter_mut().find(|(known, _)| *known == clock) {
                Some((_, known)) => *known = delay.max(*known),
                None => longest.push((clock, delay)),
            }
        }
        let delay_for =
            |clock| longest.iter().find(|it| it.0 == clock).map_or(Duration::ZERO, |it| it.1);
        let heads = self.lanes.iter().enumerate().filter_map(|(at, lane)| {
            let due = rate.due(&lane.pace.map(delay_for), now)?;
            Some((due, lane.turn, *lane.waiters.first_key_value()?.0, at))
        });
        heads.min().map(|(due, _, ticket, lane)| (due, ticket, lane))
    }
}
