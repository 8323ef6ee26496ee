//! What a site's answer for robots.txt means (RFC 9309 2.3.1). Pure.

use std::time::{Duration, SystemTime};

use bytes::Bytes;
use hyper::header::{self, HeaderValue};
use hyper::{HeaderMap, StatusCode};

use super::schedule::Requester;
use crate::http::headers;
use crate::policy::Unreachable;
use crate::store::StoredCopy;
use crate::upstream::{Peer, UpstreamError, challenger};

const MIN_LIFETIME: Duration = Duration::from_mins(5);

pub struct Answer {
    pub status: StatusCode,
    pub headers: HeaderMap,
    /// Empty unless the status calls for reading it.
    pub body: Result<Bytes, UpstreamError>,
    pub peer: Peer,
    /// For its slot.
    pub waited: Duration,
}

impl Answer {
    pub fn location(&self) -> Option<&HeaderValue> {
        let redirects = self.status.is_redirection() && self.status != StatusCode::NOT_MODIFIED;
        self.headers.get(header::LOCATION).filter(|_| redirects)
    }

    /// The copy to store if no redirect is followed. `known` is the copy whose validators were sent.
    pub fn to_copy(
        &self,
        known: Option<&StoredCopy>,
        requester: Requester,
        now: SystemTime,
    ) -> Result<StoredCopy, Unreachable> {
        let (status, fields) = (self.status.as_u16(), &self.headers);
        let retry_after = headers::retry_after(fields, now);
        let body = self.body.as_deref().unwrap_or_default();
        if let Some(vendor) = challenger(self.status, fields, body) {
            // The status is left out, so that a client does not take it for the site's own answer.
            let cause = format!("{vendor} answered with a bot challenge ({status})");
            return Err(Unreachable { retry_after, ..Unreachable::because(cause) });
        }
        let text = |name| headers::text(fields, name).map(String::from);
        let max_age = headers::seconds_in(fields, header::CACHE_CONTROL, "max-age")
            .map(|it| it.max(MIN_LIFETIME));
        let mut copy = StoredCopy { status, max_age, ..StoredCopy::default() };
        match (status, known) {
            (200..300, _) => {
                copy.etag = text(header::ETAG);
                copy.last_modified = text(header::LAST_MODIFIED);
                copy.content_type = text(header::CONTENT_TYPE);
                copy.body = self.body.clone()?;
            }
            (304, Some(known)) => {
                let stated = known.max_age.filter(|it| !it.is_zero() && known.stale.is_none());
                let max_age = max_age.or(stated);
                copy = StoredCopy { max_age, only_for: None, stale: None, ..known.clone() };
            }
            (300..400, _) if self.location().is_some() => {}
            (401..=403, _) => copy.only_for = Some(requester.key()),
            (400..500, _) if !matches!(status, 407 | 408 | 429) => {}
            _ => {
                let cause = Unreachable::because(format!("the site answered {}", self.status));
                return Err(Unreachable { status: Some(self.status), retry_after, ..cause });
            }
        }
        // It may be the upstream proxy's own answer, with no mark to say so.
        let is_refused = self.status.is_client_error() && !matches!(status, 404 | 410);
        if is_refused && self.peer.proxy.is_some() {
            copy.only_for = Some(requester.key());
            copy.max_age = Some(MIN_LIFETIME);
        }
        Ok(copy)
    }
}
