//! What the cache did with a request, in the words of the journal and of `Cache-Status`.

use hyper::header::HeaderValue;

/// For the journal.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Outcome {
    Hit,
    Revalidated,
    Miss,
    Bypass,
}

impl Outcome {
    pub const ALL: [Self; 4] = [Self::Hit, Self::Revalidated, Self::Miss, Self::Bypass];

    pub fn name(self) -> &'static str {
        ["hit", "revalidated", "miss", "bypass"][self as usize]
    }
}

/// Why a request goes to the site, in the words of RFC 9211 2.2.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Forward {
    Bypass,
    Method,
    UriMiss,
    VaryMiss,
    Request,
    Stale,
}

impl Forward {
    pub fn status(self) -> &'static str {
        match self {
            Self::Bypass => "crawlgate; fwd=bypass",
            Self::Method => "crawlgate; fwd=method",
            Self::UriMiss => "crawlgate; fwd=uri-miss",
            Self::VaryMiss => "crawlgate; fwd=vary-miss",
            Self::Request => "crawlgate; fwd=request",
            Self::Stale => "crawlgate; fwd=stale",
        }
    }

    pub fn status_with(self, parameter: &str) -> HeaderValue {
        format!("{}; {parameter}", self.status()).try_into().expect("both parts are ASCII")
    }
}
