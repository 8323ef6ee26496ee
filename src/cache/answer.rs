//! Conditions and ranges, decided against a stored response (RFC 9110 13 and 14, RFC 9111 4.3).

use std::ops::Range;

use hyper::header::{self, HeaderMap, HeaderName};
use hyper::{Method, StatusCode};

use crate::http::headers;

pub const CACHE_STATUS: HeaderName = HeaderName::from_static("cache-status");
/// What a 304 repeats of the response that it stands for (RFC 9110 15.4.5), and our own.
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
    let range = headers::text(request, header::RANGE)
        .filter(|_| method == Method::GET && status == StatusCode::OK);
    range
        .filter(|_| is_same_for_range(request, stored))
        .and_then(|range| one_range(range, length))
        .unwrap_or(Selection::Whole)
}

fn is_unchanged(request: &HeaderMap, stored: &HeaderMap) -> bool {
    if request.contains_key(header::IF_NONE_MATCH) {
        let ours = headers::text(stored, header::ETAG).map(opaque);
        return headers::list(request, header::IF_NONE_MATCH)
            .any(|tag| tag == "*" || Some(opaque(tag)) == ours);
    }
    let modified = || {
        headers::date(stored, header::LAST_MODIFIED).or_else(|| headers::date(stored, header::DATE))
    };
    headers::date(request, header::IF_MODIFIED_SINCE)
        .is_some_and(|since| modified().is_some_and(|modified| modified <= since))
}

fn is_same_for_range(request: &HeaderMap, stored: &HeaderMap) -> bool {
    request.get(header::IF_RANGE).is_none_or(|condition| match condition.as_bytes() {
        [b'W', b'/', ..] => false,
        [b'"', ..] => stored.get(header::ETAG) == Some(condition),
        // A date is a strong validator only if the response is at least a second younger.
        _ => {
            stored.get(header::LAST_MODIFIED) == Some(condition)
                && headers::date(stored, header::DATE)
                    > headers::date(stored, header::LAST_MODIFIED)
        }
    })
}

/// `None` for what is invalid or asks for several ranges, to which the whole is a right answer.
fn one_range(field: &str, length: u64) -> Option<Selection> {
    let (_, spec) = field.split_once('=').filter(|(unit, _)| unit.eq_ignore_ascii_case("bytes"))?;
    let number = |text: &str| text.parse::<u64>().ok().filter(|_| !text.starts_with('+'));
    let range = match spec.trim().split_once('-')? {
        ("", suffix) => length.saturating_sub(number(suffix)?)..length,
        (first, "") => number(first)?..length,
        (first, last) => {
            let (first, last) = (number(first)?, number(last)?);
            (first <= last).then(|| first..last.saturating_add(1).min(length))?
        }
    };
    (length > 0).then_some(if range.is_empty() {
        Selection::Unsatisfiable
    } else {
        Selection::Part(range)
    })
}

/// Makes a request conditional on the stored response, in place of the client's own conditions.
pub fn ask_if_changed(request: &mut HeaderMap, stored: &HeaderMap) {
    headers::retain(request, |name| {
        name != header::IF_NONE_MATCH && name != header::IF_MODIFIED_SINCE
    });
    for (condition, validator) in
        [(header::IF_NONE_MATCH, header::ETAG), (header::IF_MODIFIED_SINCE, header::LAST_MODIFIED)]
    {
        request.extend(stored.get(validator).map(|value| (condition, value.clone())));
    }
}

/// The stored fields, updated by a 304. `None` if that is about some other response (4.3.4).
pub fn freshened(stored: &HeaderMap, news: &HeaderMap) -> Option<HeaderMap> {
    let agrees = |validator: HeaderName| {
        let [old, new] = [stored, news].map(|fields| headers::text(fields, &validator).map(opaque));
        Some(old? == new?)
    };
    if agrees(header::ETAG).or_else(|| agrees(header::LAST_MODIFIED)) == Some(false) {
        return None;
    }
    let is_news = |name: &HeaderName| !OF_THE_BYTES.contains(&name.as_str());
    // The old Date and Age would make it look as old as before.
    let is_replaced = |name: &HeaderName| {
        news.contains_key(name) && is_news(name) || name == header::AGE || name == header::DATE
    };
    let fields = stored
        .iter()
        .filter(|(name, _)| !is_replaced(name))
        .chain(news.iter().filter(|(name, _)| is_news(name)));
    Some(fields.map(|(name, value)| (name.clone(), value.clone())).collect())
}
