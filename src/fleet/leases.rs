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
    /// The same before any slowdown. They name the gate's place in line, and so must not keep changing.
    pub usual_gaps: Vec<(u64, Duration)>,
    pub max_in_flight: u32,
    /// Whether others are waiting at this gate, for whom it should keep a place in line.
    pub has_more: bool,
    /// Of all the crawlers that are waiting at this gate.
    pub weight: u64,
    pub pairing: Option<Pairing>,
    /// The daily limit, the end of the day in seconds, and this gate's idea of the count.
    pub quota: Option<(u32, i64, u32)>,
}

/// At a domain, a host's robots.txt and its next page share one slot, if nothing comes between
/// them. Each holds a hash of the site's name.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Pairing {
    RobotsTxt(u64),
    Page(u64),
}

impl Pairing {
    pub fn robots_txt(self) -> Option<u64> {
        if let Self::RobotsTxt(host) = self { Some(host) } else { None }
    }
}

pub enum Offer {
    Go {
        lease: Box<Lease>,
        /// When to request the next one.
        ask_again: Instant,
        /// The day's count.
        count: u32,
        /// What was last given to `publish_feedback`, and its age.
        feedback: (String, Duration),
    },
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

#[derive(Debug, Clone)]
pub struct SharedPause {
    pub left: Duration,
    pub backoff: Duration,
    pub url_hash: u64,
    /// As JSON.
    pub cause: String,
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
        let LeaseRequest {
            names,
            gaps,
            usual_gaps,
            max_in_flight,
            has_more,
            weight,
            pairing,
            quota,
        } = request;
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
        let (more, usual_gaps) = (u8::from(has_more), gap_text(&usual_gaps));
        let page_of = if let Some(Pairing::Page(host)) = pairing { host } else { 0 };
        let arguments = arguments![
            names,
            number,
            gaps,
            max_in_flight,
            more,
            limit,
            day,
            count,
            weight,
            page_of,
            usual_gaps
        ];
        let reply = self.call("lease", gate.clone(), None, arguments).await?;
        let answered = Instant::now();
        let verdict = text(&reply, 0);
        let ahead = micros(text(&reply, 1));
        let count = text(&reply, 3).parse().unwrap_or_default();
        if verdict == "go" {
            // The server ran between `sent` and `answered`, so this lies within its own window.
            lease.window = answered + ahead..sent + ahead + WINDOW;
            let ask_again = sent + micros(text(&reply, 2));
            let feedback = (text(&reply, 4).into(), micros(text(&reply, 5)));
            return Ok(Offer::Go { lease: lease.into(), ask_again, count, feedback });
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
            let arguments =
                arguments![lines(names), key, left, backoff, pause.url_hash, pause.cause];
            self.send("pause", self.gate(), None, arguments);
        }
    }

    /// The server keeps the text, and gives it to each gate that gets a lease. If it has that version
    /// or a later one already, it keeps its own, and the future gives that one's text and age.
    pub fn publish_feedback(
        &self,
        names: &[String],
        version: u64,
        text: &str,
    ) -> impl Future<Output = Option<(String, Duration)>> + use<> {
        let reply =
            self.start_call("feedback", self.gate(), None, arguments![lines(names), version, text]);
        async move {
            let reply = reply.ok()?.await.ok().filter(|it| !it.is_empty())?;
            Some((self::text(&reply, 0).into(), micros(self::text(&reply, 1))))
        }
    }

    /// The same, for a gate that does not need to hear of a later version.
    pub fn offer_feedback(&self, names: &[String], version: u64, text: &str) {
        self.send("feedback", self.gate(), None, arguments![lines(names), version, text]);
    }

    /// Books `time` of a site's bandwidth, and returns how long it is until that time is over.
    pub async fn book(&self, names: &[String], time: Duration) -> Result<Duration, Unavailable> {
        let reply = self
            .call("book", self.gate(), None, arguments![lines(names), time.as_micros()])
            .await?;
        Ok(micros(text(&reply, 0)))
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
    /// `robots_txt_of` is as in `Pairing`. Unless it `stays_in_flight`, the lease ends here.
    pub fn confirm(&mut self, robots_txt_of: Option<u64>, stays_in_flight: bool) {
        self.counted_day = None;
        let (host, has_ended) = (robots_txt_of.unwrap_or_default(), u8::from(!stays_in_flight));
        let arguments = arguments![self.names, self.number, self.gaps, 0, host, has_ended];
        self.fleet.send("sent", self.gate.clone(), None, arguments);
        if !stays_in_flight {
            self.number = 0;
        }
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
