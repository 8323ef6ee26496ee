//! Why the gate answered in a site's place.

use std::time::Duration;

use hyper::StatusCode;
use hyper::ext::ReasonPhrase;
use hyper::header::HeaderValue;
use serde::{Deserialize, Serialize};

/// Each row gives a reason its name, its status, its RFC 9209 error type and its status line.
macro_rules! reasons {
    ($($variant:ident $name:literal $status:literal $proxy_error:literal $title:literal,)*) => {
        #[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        pub enum Reason {
            $(#[serde(rename = $name)] $variant,)*
        }

        impl Reason {
            pub const ALL: &[Self] = &[$(Self::$variant,)*];

            /// As in the `Crawlgate-Refusal` header and the journal.
            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)* }
            }

            pub fn title(self) -> &'static str {
                match self { $(Self::$variant => $title,)* }
            }

            /// The status line's phrase, `Crawlgate-Refusal` and `Proxy-Status`.
            pub fn on_the_wire(self) -> (ReasonPhrase, HeaderValue, HeaderValue) {
                match self {
                    $(Self::$variant => const {(
                        ReasonPhrase::from_static($title.as_bytes()),
                        HeaderValue::from_static($name),
                        HeaderValue::from_static(concat!("crawlgate; error=", $proxy_error, "; details=\"", $name, "\"")),
                    )},)*
                }
            }

            fn status(self) -> StatusCode {
                let code = match self { $(Self::$variant => $status,)* };
                StatusCode::from_u16(code).expect("the table holds valid codes")
            }
        }
    };
}

reasons! {
    RobotsDisallow "robots_disallow" 403 "http_request_denied" "Disallowed by robots.txt",
    RobotsUnreachable "robots_unreachable" 403 "http_request_denied" "robots.txt is unreachable",
    UsageReserved "usage_reserved" 403 "http_request_denied" "The site reserves this use",
    SiteDenied "site_denied" 403 "http_request_denied" "Site denied by the team's policy",
    OutOfScope "out_of_scope" 403 "http_request_denied" "Host is outside this crawler's scope",
    SiteUnreviewed "site_unreviewed" 403 "http_request_denied" "Site has not been reviewed",
    PrivateAddress "private_address" 403 "destination_ip_prohibited" "Private address (see --allow-private)",
    ClientNotAllowed "client_not_allowed" 403 "http_request_denied" "Client not allowed",
    AuthRequired "auth_required" 407 "http_request_denied" "Proxy Authentication Required",
    WaitExceeded "wait_exceeded" 429 "http_request_denied" "No free slot for this host in time",
    OutsideHours "outside_hours" 429 "http_request_denied" "Outside this site's crawling hours",
    DailyLimit "daily_limit" 429 "http_request_denied" "Daily limit reached",
    BadRequest "bad_request" 400 "http_request_error" "Bad request to the proxy",
    UpstreamFailed "upstream_failed" 502 "destination_unavailable" "Could not get an answer from the site",
    UpstreamTimeout "upstream_timeout" 504 "http_response_timeout" "The site did not answer in time",
    NotCached "not_cached" 504 "proxy_internal_response" "Not in the cache",
    Overloaded "overloaded" 503 "proxy_internal_response" "The gate cannot take this request now",
    JournalUnavailable "journal_unavailable" 503 "proxy_internal_error" "The gate cannot write its records",
    ClusterUnavailable "cluster_unavailable" 503 "proxy_internal_error" "The gate cannot use its cluster",
    Abandoned "abandoned" 400 "http_request_error" "The client hung up",
}

impl Reason {
    /// Whether something went wrong, as opposed to the gate saying no.
    pub fn is_error(self) -> bool {
        self == Self::Abandoned || self.status().is_server_error()
    }
}

impl std::str::FromStr for Reason {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let found = Self::ALL.iter().copied().find(|reason| reason.name() == name);
        found.ok_or_else(|| format!("`{name}` is not a reason"))
    }
}

#[derive(Debug, Clone)]
pub struct Refusal {
    pub reason: Reason,
    pub status: StatusCode,
    /// What stood in the way, as a sentence.
    pub cause: String,
    /// What to do about it.
    pub advice: String,
    pub retry_after: Option<Duration>,
}

impl Refusal {
    pub fn new(reason: Reason, cause: impl Into<String>) -> Self {
        let status = reason.status();
        Self { reason, status, cause: cause.into(), advice: String::new(), retry_after: None }
    }

    pub fn advise(self, advice: impl Into<String>) -> Self {
        Self { advice: advice.into(), ..self }
    }

    pub fn retry_after(self, wait: Duration) -> Self {
        Self { retry_after: Some(wait), ..self }
    }

    pub fn with_status(self, status: StatusCode) -> Self {
        Self { status, ..self }
    }
}
