//! What is known of an origin's robots.txt, and for how long it counts.

use std::any::Any;
use std::sync::{Arc, LazyLock, OnceLock, Weak};
use std::time::Duration;

use bytes::Bytes;
use foldhash::HashMap;
use hyper::StatusCode;
use jiff::Timestamp;
use parking_lot::Mutex;

use crate::robots::{MAX_BYTES, Note, RobotsTxt};
use crate::store::{MAX_STALE, Stale, StoredCopy};
use crate::target::Target;
use crate::upstream::{ErrorKind, UpstreamError};

/// The most by which a refresh comes early.
const REFRESH_AHEAD: Duration = Duration::from_mins(5);

pub enum Lookup {
    Copy(Arc<CachedRobots>),
    /// The file cannot be fetched, and `robots.when_unreachable` lets this expired copy stand in.
    LastCopy(Arc<CachedRobots>),
    Unreachable {
        cause: Arc<Unreachable>,
        retry_in: Duration,
        expired: Option<Arc<CachedRobots>>,
    },
}

/// Why nothing is known of what a site allows.
#[derive(Debug, Clone)]
pub struct Unreachable {
    pub failure: UpstreamError,
    /// The site's own answer, if it gave one.
    pub status: Option<StatusCode>,
    pub retry_after: Option<Duration>,
    /// The site was never asked, so this says nothing of it.
    pub is_unsent: bool,
}

impl Unreachable {
    pub fn because(message: String) -> Self {
        UpstreamError::other(message).into()
    }

    /// Whether a retry within seconds stands a chance.
    pub fn may_pass(&self) -> bool {
        !self.failure.is_guard()
            && !matches!(
                self.failure.kind,
                ErrorKind::UnknownName | ErrorKind::Certificate | ErrorKind::Tls
            )
    }
}

impl From<UpstreamError> for Unreachable {
    fn from(failure: UpstreamError) -> Self {
        Self { failure, status: None, retry_after: None, is_unsent: false }
    }
}

/// A site's answer, parsed.
#[derive(Debug)]
pub struct CachedRobots {
    pub answer: StoredCopy,
    pub file: Arc<RobotsTxt>,
    derived: OnceLock<Box<dyn Any + Send + Sync>>,
}

#[derive(Debug, PartialEq)]
pub enum Freshness {
    Fresh,
    Expiring,
    Expired,
}

/// A site's schemes and subdomains often have the same file, as do all the shops of one platform.
fn parsed(answer: &StoredCopy) -> Arc<RobotsTxt> {
    static BY_SHA256: LazyLock<Mutex<HashMap<Box<str>, Weak<RobotsTxt>>>> =
        LazyLock::new(Mutex::default);
    if let Some(known) = BY_SHA256.lock().get(answer.sha256.as_str()).and_then(Weak::upgrade) {
        return known;
    }
    let file = Arc::new(RobotsTxt::parse(answer.body.clone()));
    let mut known = BY_SHA256.lock();
    if known.len() == known.capacity() {
        known.retain(|_, file| file.strong_count() > 0);
        let room = known.len();
        known.reserve(room);
    }
    known.insert(answer.sha256.as_str().into(), Arc::downgrade(&file));
    file
}

pub fn lifetime(answer: &StoredCopy, ttl: Duration) -> Duration {
    answer.max_age.map_or(ttl, |max_age| max_age.min(ttl))
}

/// The age at which a copy with this lifetime is refreshed.
pub fn refresh_after(lifetime: Duration) -> Duration {
    lifetime - REFRESH_AHEAD.min(lifetime / 10)
}

impl CachedRobots {
    pub fn new(answer: StoredCopy) -> Self {
        Self { file: parsed(&answer), answer, derived: OnceLock::new() }
    }

    /// The body as another kind of document, read once. A copy is only ever of one kind.
    pub fn derived<T: Any + Send + Sync>(&self, read: fn(&[u8]) -> T) -> &T {
        let derived = self.derived.get_or_init(|| Box::new(read(&self.answer.body)));
        derived.downcast_ref().expect("a copy is of one kind")
    }

    /// Whether redirects led to this file at `target`.
    pub fn came_from(&self, target: &Target) -> bool {
        self.has_file() && self.answer.final_url == Some(target.masked())
    }

    /// Whether the site has a file, as opposed to a 404 or the like.
    pub fn has_file(&self) -> bool {
        (200..300).contains(&self.answer.status)
    }

    /// The body, less any line that the size limit cut.
    pub fn whole_lines(&self) -> Bytes {
        let body = &self.answer.body;
        if body.len() > MAX_BYTES { self.file.text().clone() } else { body.clone() }
    }

    /// On the wall clock, which also runs while the gate is stopped or the machine sleeps.
    /// `None` if the clock has been set back to before the fetch.
    pub fn age(&self, now: Timestamp) -> Option<Duration> {
        // Another thread may have fetched it since `now` was read.
        let age = now.duration_since(self.answer.fetched_at);
        (age.as_secs() >= 0).then(|| age.try_into().unwrap_or_default())
    }

    /// When the site last served this very answer.
    pub fn last_served(&self) -> Timestamp {
        self.answer.stale.as_ref().map_or(self.answer.fetched_at, |it| it.last_served)
    }

    /// `resume` sets `max_age` to zero. A site's own `max-age` is never stored below five minutes.
    pub fn was_resumed(&self) -> bool {
        self.answer.max_age == Some(Duration::ZERO)
    }

    /// Says that this file is no longer served and why it still counts, if that is so.
    pub fn stale_note(&self) -> Option<Note> {
        let Stale { last_served, answer, removed_at } = self.answer.stale.as_ref()?;
        let until = match removed_at {
            Some(_) => {
                "until the site says so again an hour later, or until `crawlgate resume`".into()
            }
            None => format!("until {} at the latest", (*last_served + MAX_STALE).strftime("%F")),
        };
        let why = format!(
            "the site now answers {answer}, so the file that it served on {} stays in force {until}",
            last_served.strftime("%F at %R UTC")
        );
        Some(Note::about_file(why))
    }

    pub fn freshness(&self, ttl: Duration, now: Timestamp) -> Freshness {
        let lifetime = lifetime(&self.answer, ttl);
        let ahead = lifetime - refresh_after(lifetime);
        match self.age(now).map(|age| lifetime.saturating_sub(age)) {
            None | Some(Duration::ZERO) => Freshness::Expired,
            // A stale file is asked for again only when a whole hour has passed.
            Some(left) if left <= ahead && self.answer.stale.is_none() => Freshness::Expiring,
            Some(_) => Freshness::Fresh,
        }
    }
}
