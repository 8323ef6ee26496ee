//! What a site's answer does to its pace. Pure.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use hyper::{HeaderMap, StatusCode};
use jiff::Timestamp;
use xxhash_rust::xxh3::xxh3_64;

use super::feedback::{RESET_MARGIN, SLOW};
use super::pause::Pushback;
use super::rate::RateState;
use super::{Cause, CauseKind};
use crate::config::Pacing;
use crate::http::headers::retry_after;
use crate::http::rate_limit::RateLimit;
use crate::target::Target;

const MAX_URL_BYTES: usize = 300;

pub struct Answer<'a> {
    /// `None` for a timeout.
    status: Option<StatusCode>,
    retry_after: Option<Duration>,
    limit: Option<RateLimit>,
    target: &'a Target,
    crawler: &'a str,
    /// The time to first byte, if it was the site's alone.
    pub latency: Option<Duration>,
    /// The vendor whose challenge it is.
    pub challenger: Option<&'static str>,
    /// Whether its page may still turn out to be a challenge.
    pub is_unread: bool,
}

/// A pause that an answer has begun or lengthened, or would have if `pacing.backoff` were not zero.
pub struct Paused {
    pub cause: Arc<Cause>,
    pub left: Duration,
}

/// What must be stored, and shared with other gates.
#[derive(Default)]
pub(super) struct Changes {
    pub cause: Option<Arc<Cause>>,
    pub has_new_backoff: bool,
    pub has_new_feedback: bool,
}

impl<'a> Answer<'a> {
    /// With no `status`, it is a timeout.
    pub fn new(target: &'a Target, crawler: &'a str, status: Option<StatusCode>) -> Self {
        Self {
            status,
            retry_after: None,
            limit: None,
            target,
            crawler,
            latency: None,
            challenger: None,
            is_unread: false,
        }
    }

    pub fn read_fields(&mut self, fields: &HeaderMap) {
        self.limit = RateLimit::of(fields, SystemTime::now);
        if self.is_error() {
            self.retry_after = retry_after(fields, SystemTime::now());
        }
    }

    /// The kind of pause that this one answer calls for.
    pub fn refusal(&self) -> Option<CauseKind> {
        match self.status? {
            StatusCode::PAYMENT_REQUIRED => Some(CauseKind::PaymentRequired),
            _ if self.challenger.is_some() => Some(CauseKind::Challenge),
            StatusCode::TOO_MANY_REQUESTS => Some(CauseKind::TooManyRequests),
            StatusCode::SERVICE_UNAVAILABLE => Some(CauseKind::Unavailable),
            _ => None,
        }
    }

    /// Whether it is a refusal that says for how long.
    pub(super) fn asks_for_pause(&self) -> bool {
        self.refusal().is_some() && self.retry_after.is_some()
    }

    /// One of these says little, and many in a row say that the site is down or is blocking.
    fn is_failure(&self) -> bool {
        self.status.is_none_or(|it| it.is_server_error() || matches!(it.as_u16(), 401 | 403))
    }

    pub fn is_error(&self) -> bool {
        self.is_failure() || self.refusal().is_some()
    }

    /// Other gates compare it with theirs, so it has no seed.
    fn url_hash(&self) -> u64 {
        xxh3_64(self.target.to_string().as_bytes())
    }

    fn cause(&self, kind: CauseKind) -> Cause {
        let mut url = self.target.masked();
        url.truncate(url.floor_char_boundary(MAX_URL_BYTES));
        Cause {
            kind,
            status: self.status.map(u16::from),
            vendor: self.challenger.filter(|_| kind == CauseKind::Challenge).map(Into::into),
            url,
            crawler: self.crawler.into(),
            time: Timestamp::now(),
        }
    }
}

impl RateState {
    pub(super) fn learn(
        &mut self,
        answer: &Answer,
        sent_at: Instant,
        settings: &Pacing,
        now: Instant,
    ) -> Changes {
        let mut changes = Changes::default();
        let mut kind = answer.refusal();
        let reset =
            answer.limit.filter(|it| it.remaining == 0).map(|it| it.resets_in + RESET_MARGIN);
        // A healthy site has no feedback, and there may be millions.
        let is_telling =
            answer.is_failure() || answer.limit.is_some() || answer.latency > Some(SLOW);
        if is_telling || self.feedback.is_some() {
            let feedback = self.feedback.get_or_insert_default();
            let before = feedback.clone();
            if let Some(latency) = answer.latency {
                feedback.observe_latency(latency, answer.is_error(), settings.latency_factor);
            }
            if !answer.is_error() {
                feedback.clear_failures();
            } else if kind.is_none() && feedback.fail(answer.url_hash()) {
                kind = Some(CauseKind::Failures);
            }
            feedback.observe_limit(answer.limit, sent_at, now);
            changes.has_new_feedback = *feedback != before;
            feedback.version += u64::from(changes.has_new_feedback);
        }
        if !answer.is_error() && !answer.is_unread {
            changes.has_new_backoff = self.pause.succeed(sent_at);
        }
        if let Some(kind) = kind.or(reset.map(|_| CauseKind::RateLimit)) {
            let cause = Arc::new(answer.cause(kind));
            let pushback = Pushback {
                sent_at,
                url_hash: answer.url_hash(),
                retry_after: if kind == CauseKind::RateLimit { reset } else { answer.retry_after },
                first_backoff: settings.backoff.0,
            };
            let is_longer = self.pause.push_back(&pushback, now);
            let reset = reset.filter(|_| answer.retry_after.is_none());
            if reset.is_some_and(|it| self.pause.extend(now + it)) || is_longer {
                self.pause.cause = Some(cause.clone());
            }
            changes.cause = Some(cause);
        }
        changes
    }
}
