//! A host's slots, shared. A gate leases a short window to send in, sends, and confirms.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::session::{arguments, micros, text};
use super::{Fleet, Unavailable};

/// As in the script, less a little for clocks that run at different rates.
const WINDOW: Duration = Duration::from_millis(490);

pub struct LeaseRequest {
    /// Every name that the request is paced under. A send under any of them delays it.
    pub names: Vec<String>,
    /// Each clock's number and its delay.
    pub gaps: Vec<(u64, Duration)>,
    pub max_in_flight: u32,
    /// Whether others are waiting at this gate, for whom it should keep a place in line.
    pub has_more: bool,
    /// The daily limit, the end of the day in seconds, and this gate's idea of the count.
    pub quota: Option<(u32, i64, u32)>,
}

pub enum Offer {
    /// The lease, when to request the next one, and the day's count.
    Go(Lease, Instant, u32),
    Wait(Instant),
    Spent(u32),
}

/// Dropping it frees the request's in-flight slot, or a window that was not used.
pub struct Lease {
    fleet: Arc<Fleet>,
    gate: Arc<str>,
    names: String,
    number: u64,
    gaps: String,
    /// The day whose count is refunded if the lease is dropped unused.
    counted_day: Option<i64>,
    pub window: Range<Instant>,
}

#[derive(Debug, Clone, Copy)]
pub struct SharedPause {
    pub left: Duration,
    pub backoff: Duration,
    pub url_hash: u64,
}

fn gap_text(gaps: &[(u64, Duration)]) -> String {
    let text =
        |&(clock, gap): &(u64, Duration)| format!("{clock} {}", gap.as_nanos().div_ceil(1000));
    gaps.iter().map(text).collect::<Vec<_>>().join(" ")
}

fn lines(names: &[String]) -> String {
    names.join("\n")
}

impl Fleet {
    pub async fn lease(self: &Arc<Self>, request: LeaseRequest) -> Result<Offer, Unavailable> {
        self.check()?;
        let LeaseRequest { names, gaps, max_in_flight, has_more, quota } = request;
        let (limit, day, count) = quota.unwrap_or_default();
        let sent = Instant::now();
        // Made before the call, so that a request which is dropped meanwhile frees its lease.
        let mut lease = Lease {
            fleet: self.clone(),
            gate: self.gate(),
            names: lines(&names),
            number: self.last_lease.fetch_add(1, Relaxed) + 1,
            gaps: gap_text(&gaps),
            counted_day: quota.map(|_| day),
            window: sent..sent,
        };
        let Lease { names, number, gaps, gate, .. } = &lease;
        let more = u8::from(has_more);
        let arguments = arguments![names, number, gaps, max_in_flight, more, limit, day, count];
        let reply = self.call("lease", gate.clone(), None, arguments).await?;
        let answered = Instant::now();
        let verdict = text(&reply, 0);
        let ahead = micros(text(&reply, 1));
        let count = text(&reply, 3).parse().unwrap_or_default();
        if verdict == "go" {
            // The server ran between `sent` and `answered`, so this lies within its own window.
            lease.window = answered + ahead..sent + ahead + WINDOW;
            return Ok(Offer::Go(lease, sent + micros(text(&reply, 2)), count));
        }
        lease.number = 0;
        Ok(if verdict == "spent" { Offer::Spent(count) } else { Offer::Wait(answered + ahead) })
    }

    /// For a slot that was used with no lease, as by a dial that failed, or under other names.
    pub fn stamp(&self, names: &[String], gaps: &[(u64, Duration)], ago: Duration) {
        let arguments = arguments![lines(names), 0, gap_text(gaps), ago.as_micros()];
        self.send("sent", self.gate(), None, arguments);
    }

    /// Never shortens a pause. After an outage, the gate publishes all of its own again.
    pub fn publish_pause(&self, key: &str, names: &[String], pause: SharedPause) {
        if self.is_up() {
            let [left, backoff] = [pause.left, pause.backoff].map(|it| it.as_micros());
            let arguments = arguments![lines(names), key, left, backoff, pause.url_hash];
            self.send("pause", self.gate(), None, arguments);
        }
    }

    /// Never lowers a count.
    pub fn publish_count(&self, names: &[String], day: i64, count: u32) {
        self.send("count", self.gate(), None, arguments![lines(names), day, count]);
    }

    /// Ends the pause and drops the copies of robots.txt, for every gate.
    pub async fn resume(&self, host: &str, key: &str) -> Result<(), Unavailable> {
        self.call("resume", self.gate(), self.copies_key(host), arguments![host, key]).await?;
        Ok(())
    }
}

impl Lease {
    pub fn confirm(&mut self) {
        self.counted_day = None;
        let arguments = arguments![self.names, self.number, self.gaps, 0];
        self.fleet.send("sent", self.gate.clone(), None, arguments);
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if self.number > 0 {
            let arguments = arguments![self.names, self.number, self.counted_day.unwrap_or(-1)];
            self.fleet.send("done", self.gate.clone(), None, arguments);
        }
    }
}
