//! A host's slots, shared. A gate leases a short window to send in, sends, and confirms.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::session::{arguments, micros, text};
use super::{Fleet, Unavailable};

/// As in the script, less a little for clocks that run at different rates.
const WINDOW: Duration = Duration::from_millis(490);

pub struct Ask {
    /// All that the request is booked under. What was sent under any of them holds it back.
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
    /// With when to ask for the next, and the day's count.
    Go(Lease, Instant, u32),
    Wait(Instant),
    Spent(u32),
}

/// Dropping it ends the request's flight, or gives back a window that was not used.
pub struct Lease {
    fleet: Arc<Fleet>,
    gate: Arc<str>,
    names: String,
    number: u64,
    gaps: String,
    /// Until it is used.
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
    gaps.iter()
        .map(|(clock, delay)| format!("{clock} {}", delay.as_nanos().div_ceil(1000)))
        .collect::<Vec<_>>()
        .join(" ")
}

fn lines(names: &[String]) -> String {
    names.join("\n")
}

impl Fleet {
    pub async fn lease(self: &Arc<Self>, ask: Ask) -> Result<Offer, Unavailable> {
        self.check()?;
        let (asked, (limit, day, count)) = (Instant::now(), ask.quota.unwrap_or_default());
        // Made first, so that a request which is dropped while it asks gives back what it was given.
        let mut lease = Lease {
            fleet: self.clone(),
            gate: self.gate(),
            names: lines(&ask.names),
            number: self.last_lease.fetch_add(1, Relaxed) + 1,
            gaps: gap_text(&ask.gaps),
            counted_day: ask.quota.map(|_| day),
            window: asked..asked,
        };
        let arguments = arguments![
            lease.names,
            lease.number,
            lease.gaps,
            ask.max_in_flight,
            u8::from(ask.has_more),
            limit,
            day,
            count
        ];
        let reply = self.call("lease", lease.gate.clone(), None, arguments).await?;
        let (answered, ahead, count) =
            (Instant::now(), micros(text(&reply, 1)), text(&reply, 3).parse().unwrap_or_default());
        if text(&reply, 0) == "go" {
            // The server spoke at some moment between the two, so this lies within its own window.
            lease.window = answered + ahead..asked + ahead + WINDOW;
            return Ok(Offer::Go(lease, asked + micros(text(&reply, 2)), count));
        }
        lease.number = 0;
        Ok(if text(&reply, 0) == "spent" {
            Offer::Spent(count)
        } else {
            Offer::Wait(answered + ahead)
        })
    }

    /// For a slot that was used with no lease, as by a dial that failed, or under other names.
    pub fn stamp(&self, names: &[String], gaps: &[(u64, Duration)], ago: Duration) {
        let arguments = arguments![lines(names), 0, gap_text(gaps), ago.as_micros()];
        self.send("sent", self.gate(), None, arguments);
    }

    /// Never shortens a pause. After an outage, the gate publishes all of its own again.
    pub fn publish_pause(&self, key: &str, names: &[String], pause: SharedPause) {
        if self.is_up() {
            self.send(
                "pause",
                self.gate(),
                None,
                arguments![
                    lines(names),
                    key,
                    pause.left.as_micros(),
                    pause.backoff.as_micros(),
                    pause.url_hash
                ],
            );
        }
    }

    /// Never lowers a count.
    pub fn publish_count(&self, names: &[String], day: i64, count: u32) {
        self.send("count", self.gate(), None, arguments![lines(names), day, count]);
    }

    /// Ends the pause and drops the copies of robots.txt, for every gate.
    pub async fn resume(&self, host: &str, key: &str) -> Result<(), Unavailable> {
        self.call("resume", self.gate(), self.copies_key(host), arguments![host, key])
            .await
            .map(drop)
    }
}

impl Lease {
    pub fn confirm(&mut self) {
        self.counted_day = None;
        self.fleet.send(
            "sent",
            self.gate.clone(),
            None,
            arguments![self.names, self.number, self.gaps, 0],
        );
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
