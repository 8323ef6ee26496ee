//! Conditions and ranges, decided against a stored response (RFC 9110 13 and 14, RFC 9111 4.3).

use std::ops::Range;

use hyper::header::{self, HeaderMap, HeaderName};
use hyper::{Method, StatusCode};

use crate::http::headers;

pub const CACHE_STATUS: HeaderName = HeaderName::from_static("cache-status");
/// The headers that a 304 keeps (RFC 9110 15.4.5), and our own.
pub const IN_A_304: [HeaderName; 9] = [
    header::AGE,
    CACHE_STATUS,
    header::CACHE_CONTROL,
    header::CONTENT_LOCATION,
    header::DATE,
    header::ETAG,
    header::EXPIRES,
    header::VARY,
    header::SET_COOKIE,
];
/// These describe the stored bytes, which a 304 does not change (RFC 9111 3.2).
const OF_THE_BYTES: [&str; 4] =
    ["content-length", "content-encoding", "content-range", "content-md5"];

#[derive(Debug, PartialEq)]
pub enum Selection {
    Whole,
    NotModified,
    Part(Range<u64>),
    Unsatisfiable,
}

fn opaque(tag: &str) -> &str {
    tag.strip_prefix("W/").unwrap_or(tag)
}

pub fn select(
    method: &Method,
    request: &HeaderMap,
    status: StatusCode,
    stored: &HeaderMap,
    length: u64,
) -> Selection {
    if status.is_success() && is_unchanged(request, stored) {
        return Selection::NotModified;
    }
    let takes_range = method == Method::GET && status == StatusCode::OK;
    let range = headers::text(request, header::RANGE)
        .filter(|_| takes_range && if_range_holds(request, stored));
    range.and_then(|range| one_range(range, length)).unwrap_or(Selection::Whole)
}

fn is_unchanged(request: &HeaderMap, stored: &HeaderMap) -> bool {
    if request.contains_key(header::IF_NONE_MATCH) {
        let ours = headers::text(stored, header::ETAG).map(opaque);
        return headers::list(request, header::IF_NONE_MATCH)
            .any(|tag| tag == "*" || Some(opaque(tag)) == ours);
    }
    let Some(since) = headers::date(request, header::IF_MODIFIED_SINCE) else { return false };
    let modified = headers::date(stored, header::LAST_MODIFIED);
    modified.or_else(|| headers::date(stored, header::DATE)).is_some_and(|it| it <= since)
}

fn if_range_holds(request: &HeaderMap, stored: &HeaderMap) -> bool {
    request.get(header::IF_RANGE).is_none_or(|condition| match condition.as_bytes() {
        [b'W', b'/', ..] => false,
        [b'"', ..] => stored.get(header::ETAG) == Some(condition),
        // A date is a strong validator only if the response is at least a second younger.
        _ => {
            let date = |name| headers::date(stored, name);
            stored.get(header::LAST_MODIFIED) == Some(condition)
                && date(header::DATE) > date(header::LAST_MODIFIED)
        }
    })
}

/// `None` for an invalid range or for several, which may be answered with the whole body.
fn one_range(field: &str, length: u64) -> Option<Selection> {
    let (_, spec) = field.split_once('=').filter(|(unit, _)| unit.eq_ignore_ascii_case("bytes"))?;
    let number = |text: &str| text.parse::<u64>().ok().filter(|_| !text.starts_with('+'));
    let range = match spec.trim().split_once('-')? {
        ("", suffix) => length.saturating_sub(number(suffix)?)..length,
        (first, "") => number(first)?..length,
        (first, last) => {
            let first = number(first)?;
            let last = number(last)?;
            (first <= last).then(|| first..last.saturating_add(1).min(length))?
        }
    };
    let selection =
        if range.is_empty() { Selection::Unsatisfiable } else { Selection::Part(range) };
    (length > 0).then_some(selection)
}

/// Makes a request conditional on the stored response, in place of the client's own conditions.
pub fn make_conditional(request: &mut HeaderMap, stored: &HeaderMap) {
    let conditions = [header::IF_NONE_MATCH, header::IF_MODIFIED_SINCE];
    headers::retain(request, |name| !conditions.contains(name));
    for (condition, validator) in conditions.into_iter().zip([header::ETAG, header::LAST_MODIFIED])
    {
        request.extend(stored.get(validator).map(|value| (condition, value.clone())));
    }
}

/// The stored fields, updated by a 304. `None` if that is about some other response (4.3.4).
pub fn freshened(stored: &HeaderMap, update: &HeaderMap) -> Option<HeaderMap> {
    let agrees = |validator: HeaderName| {
        let [old, new] =
            [stored, update].map(|fields| headers::text(fields, &validator).map(opaque));
        Some(old? == new?)
    };
    if agrees(header::ETAG).or_else(|| agrees(header::LAST_MODIFIED)) == Some(false) {
        return None;
    }
    let may_change = |name: &HeaderName| !OF_THE_BYTES.contains(&name.as_str());
    // The old Date and Age always go, or the response would look as old as before.
    let is_replaced = |name: &HeaderName| {
        update.contains_key(name) && may_change(name) || name == header::AGE || name == header::DATE
    };
    let kept = stored.iter().filter(|(name, _)| !is_replaced(name));
    let fields = kept.chain(update.iter().filter(|(name, _)| may_change(name)));
    Some(fields.map(|(name, value)| (name.clone(), value.clone())).collect())
}
