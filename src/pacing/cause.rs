//! Why a site is paused.

use std::fmt;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::feedback::MAX_FAILURES;
use crate::util::text::printable;

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CauseKind {
    TooManyRequests,
    Unavailable,
    PaymentRequired,
    Challenge,
    Failures,
    /// The site has not refused yet, but says that it would.
    RateLimit,
}

impl CauseKind {
    pub const ALL: [Self; 6] = [
        Self::TooManyRequests,
        Self::Unavailable,
        Self::PaymentRequired,
        Self::Challenge,
        Self::Failures,
        Self::RateLimit,
    ];

    pub fn name(self) -> &'static str {
        [
            "too_many_requests",
            "unavailable",
            "payment_required",
            "challenge",
            "failures",
            "rate_limit",
        ][self as usize]
    }
}

/// The answer that began a pause.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Cause {
    pub kind: CauseKind,
    /// `None` for a timeout.
    pub status: Option<u16>,
    /// Whose challenge it was.
    pub vendor: Option<String>,
    /// Masked.
    pub url: String,
    pub crawler: String,
    pub time: Timestamp,
}

impl Cause {
    /// The journal's `blocked`.
    pub fn blocked(&self) -> Option<String> {
        match (self.kind, &self.vendor) {
            (CauseKind::RateLimit, _) => None,
            (kind, Some(vendor)) => Some(format!("{}: {vendor}", kind.name())),
            (kind, None) => Some(kind.name().into()),
        }
    }
}

/// It follows the site's name, as in "answered 429 (URL, for CRAWLER, at TIME)".
impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let answer = self.status.map_or("a timeout".into(), |it| it.to_string());
        match (self.kind, &self.vendor) {
            (_, Some(vendor)) => write!(f, "answered {answer} with a bot challenge from {vendor}"),
            (CauseKind::Failures, _) => {
                write!(f, "failed {MAX_FAILURES} different URLs in a row, the last with {answer}")
            }
            (CauseKind::RateLimit, _) => write!(f, "said that its rate limit is used up"),
            _ => write!(f, "answered {answer}"),
        }?;
        write!(f, " ({}, ", printable(&self.url))?;
        if !self.crawler.is_empty() {
            write!(f, "for {}, ", printable(&self.crawler))?;
        }
        write!(f, "at {})", self.time.strftime("%F %T UTC"))
    }
}
