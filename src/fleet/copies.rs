//! Copies of robots.txt, fetched once for the fleet.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use jiff::Timestamp;

use super::Fleet;
use super::session::{arguments, micros, text};
use crate::store::StoredCopy;
use crate::target::Target;

/// A fetch can wait long for its slot, so the time between two looks grows from the first to the second.
const FIRST_RETRY: Duration = Duration::from_millis(50);
const LAST_RETRY: Duration = Duration::from_secs(1);
/// Roughly what the server spends on a copy's key and fields.
const OVERHEAD_BYTES: usize = 512;

pub enum Claimed {
    Copy(Box<StoredCopy>),
    /// This gate must fetch it and call `publish_copy`, as must every gate while the server is down.
    /// Holds the fleet's expired copy, if there is one.
    Ours(Option<Box<StoredCopy>>),
}

impl Fleet {
    /// A copy that is younger than `oldest`, waiting for one that another gate is fetching.
    pub async fn claim_copy(
        &self,
        url: &Target,
        agent: &str,
        oldest: Duration,
        time_to_fetch: Duration,
    ) -> Claimed {
        let began = Instant::now();
        loop {
            let arguments = arguments![url, agent, oldest.as_micros(), time_to_fetch.as_micros()];
            let key = self.copies_key(url.origin.host().as_str());
            let Ok(reply) = self.call("claim", self.gate(), key, arguments).await else {
                return Claimed::Ours(None);
            };
            let copy = serde_json::from_str(text(&reply, 2)).ok().zip(reply.get(3));
            let copy =
                copy.map(|(it, body)| Box::new(StoredCopy { body: body.clone().into(), ..it }));
            match (text(&reply, 0), copy) {
                ("busy", _) => {
                    tokio::time::sleep((began.elapsed() / 4).clamp(FIRST_RETRY, LAST_RETRY)).await
                }
                ("yours", expired) => {
                    let room = text(&reply, 1).parse().unwrap_or_default();
                    self.room_for_copies.store(room, Relaxed);
                    return Claimed::Ours(expired);
                }
                (_, Some(mut copy)) => {
                    // By its age, since the gates' clocks need not agree.
                    copy.fetched_at = Timestamp::now() - micros(text(&reply, 1));
                    return Claimed::Copy(copy);
                }
                (_, None) => return Claimed::Ours(None),
            }
        }
    }

    /// With no copy, the fetch failed, and another gate may try.
    pub fn publish_copy(&self, url: &Target, copy: Option<(&StoredCopy, Duration)>) {
        if !self.is_up() {
            return;
        }
        let agent = copy.and_then(|(copy, _)| copy.only_for.as_deref()).unwrap_or_default();
        let good_for = copy.map_or(Duration::ZERO, |(_, good_for)| good_for);
        let mut size = 0;
        let mut content = [Vec::new(), Vec::new()];
        if let Some((copy, _)) = copy {
            let details = serde_json::to_vec(copy).expect("plain data");
            size = details.len() + copy.body.len() + OVERHEAD_BYTES;
            // The script decides, but a server that is nearly full must not even have to read it.
            if size <= self.room_for_copies.load(Relaxed) {
                content = [details, copy.body.to_vec()];
            } else {
                self.log.warn(
                    "the cluster's server has no room for more copies of robots.txt, so each gate fetches its own",
                );
            }
        }
        let mut arguments = arguments![url, agent, good_for.as_micros(), size];
        arguments.extend(content);
        self.send("publish", self.gate(), self.copies_key(url.origin.host().as_str()), arguments);
    }
}
