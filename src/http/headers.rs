//! Reading the HTTP fields that several parts of the gate care about.

use std::collections::HashSet;
use std::ops::Range;
use std::time::{Duration, SystemTime};

use base64::prelude::*;
use hyper::HeaderMap;
use hyper::header::{
    AsHeaderName, CONNECTION, DATE, HeaderName, HeaderValue, RETRY_AFTER, ValueIter,
};

const MAX_WAIT: Duration = Duration::from_hours(24);
/// No site asks for a wait of 31 years, so a larger number is a Unix time.
const EARLIEST_UNIX_TIME: f64 = 1e9;
const UNIX_TIMES_IN_MILLIS: Range<f64> = 1e12..1e13;

pub fn text(headers: &HeaderMap, name: impl AsHeaderName) -> Option<&str> {
    headers.get(name)?.to_str().ok().map(str::trim)
}

/// The members of a comma-separated list, over all its lines. Commas in quotes do not separate.
pub fn list(headers: &HeaderMap, name: impl AsHeaderName) -> impl Iterator<Item = &str> {
    Members { lines: headers.get_all(name).into_iter(), rest: "" }
}

struct Members<'a> {
    lines: ValueIter<'a, HeaderValue>,
    /// What is left of the current line.
    rest: &'a str,
}

impl<'a> Iterator for Members<'a> {
    type Item = &'a str;

    fn next(&mut self) -> Option<&'a str> {
        loop {
            if self.rest.is_empty() {
                self.rest = str::from_utf8(self.lines.next()?.as_bytes()).unwrap_or_default();
            }
            let mut quoted = false;
            let mut escaped = false;
            let comma = self.rest.bytes().position(|byte| {
                quoted ^= byte == b'"' && !escaped;
                escaped = quoted && byte == b'\\' && !escaped;
                byte == b',' && !quoted
            });
            let member = self.rest[..comma.unwrap_or(self.rest.len())].trim_ascii();
            self.rest = comma.map_or("", |at| &self.rest[at + 1..]);
            if !member.is_empty() {
                return Some(member);
            }
        }
    }
}

pub fn list_has(headers: &HeaderMap, name: impl AsHeaderName, token: &str) -> bool {
    list(headers, name).any(|member| member.eq_ignore_ascii_case(token))
}

/// The headers that `Connection` marks as hop-by-hop.
pub fn nominated(fields: &HeaderMap) -> Vec<HeaderName> {
    const OPTIONS: [&str; 3] = ["keep-alive", "close", "te"];
    let is_option =
        |token: &[u8]| OPTIONS.iter().any(|it| it.as_bytes().eq_ignore_ascii_case(token));
    if fields.get_all(CONNECTION).iter().all(|line| is_option(line.as_bytes())) {
        return Vec::new();
    }
    let named =
        list(fields, CONNECTION).filter(|it| !is_option(it.as_bytes()) && fields.contains_key(*it));
    // Deduplicated, so that a long line cannot make later searches slow.
    named.filter_map(|token| token.parse().ok()).collect::<HashSet<_>>().into_iter().collect()
}

/// Removes fields and keeps the order of the rest, which `HeaderMap::remove` does not.
pub fn retain(headers: &mut HeaderMap, keep: impl Fn(&HeaderName) -> bool) {
    if !headers.keys().all(&keep) {
        let mut kept = HeaderMap::with_capacity(headers.len());
        for (name, value) in headers.iter().filter(|(name, _)| keep(name)) {
            kept.append(name, value.clone());
        }
        *headers = kept;
    }
}

/// The value in a member such as `max-age=60` or `wait=5`.
pub(super) fn value_in<'a>(
    headers: &'a HeaderMap,
    name: impl AsHeaderName,
    key: &str,
) -> Option<&'a str> {
    let mut pairs =
        list(headers, name).filter_map(|member| member.split(';').next()?.split_once('='));
    let (_, value) = pairs.find(|(found, _)| found.trim().eq_ignore_ascii_case(key))?;
    Some(value.trim().trim_matches('"'))
}

pub fn seconds_in(headers: &HeaderMap, name: impl AsHeaderName, key: &str) -> Option<Duration> {
    number(value_in(headers, name, key)?).map(seconds)
}

/// A number that is not negative.
pub(super) fn number(text: &str) -> Option<f64> {
    text.parse().ok().filter(|_| text.starts_with(|c: char| c.is_ascii_digit()))
}

fn seconds(number: f64) -> Duration {
    Duration::from_secs_f64(number.min(u32::MAX.into()))
}

/// The user name and password in an `Authorization` or `Proxy-Authorization`.
pub fn basic_credentials(field: &HeaderValue) -> Option<(String, Vec<u8>)> {
    let (scheme, encoded) = field.to_str().ok()?.trim().split_once(' ')?;
    let encoded = scheme.eq_ignore_ascii_case("basic").then_some(encoded.trim())?;
    let decoded = BASE64_STANDARD.decode(encoded).ok()?;
    let mut parts = decoded.splitn(2, |&byte| byte == b':');
    let user = String::from_utf8_lossy(parts.next()?).into_owned();
    Some((user, parts.next().unwrap_or_default().into()))
}

/// Whether `Content-Type` holds `word`, which is in lower case. `None` if there is no such field.
fn type_has(fields: &HeaderMap, word: &str) -> Option<bool> {
    let kind = text(fields, hyper::header::CONTENT_TYPE)?.split(';').next()?.as_bytes();
    Some(kind.windows(word.len()).any(|it| it.eq_ignore_ascii_case(word.as_bytes())))
}

/// A browser would take a body with no type for HTML too.
pub fn is_html(fields: &HeaderMap) -> bool {
    type_has(fields, "html").unwrap_or(true)
}

pub fn is_event_stream(fields: &HeaderMap) -> bool {
    type_has(fields, "text/event-stream").unwrap_or(false)
}

pub fn date(headers: &HeaderMap, name: impl AsHeaderName) -> Option<SystemTime> {
    httpdate::parse_http_date(text(headers, name)?).ok()
}

pub fn retry_after(headers: &HeaderMap, now: SystemTime) -> Option<Duration> {
    wait_until(text(headers, RETRY_AFTER)?, headers, now)
}

/// The wait for a value that gives seconds, a Unix time or a date. A time is read against the
/// response's `Date`, as the site's clock may be off.
pub(super) fn wait_until(value: &str, headers: &HeaderMap, now: SystemTime) -> Option<Duration> {
    let time = match number(value) {
        Some(millis) if UNIX_TIMES_IN_MILLIS.contains(&millis) => {
            SystemTime::UNIX_EPOCH + seconds(millis / 1000.0)
        }
        Some(time) if time > EARLIEST_UNIX_TIME => SystemTime::UNIX_EPOCH + seconds(time),
        Some(wait) => return Some(seconds(wait).min(MAX_WAIT)),
        None if let Ok(time) = value.parse::<jiff::Timestamp>() => {
            SystemTime::UNIX_EPOCH + Duration::try_from(time.as_duration()).unwrap_or_default()
        }
        None => httpdate::parse_http_date(value).ok()?,
    };
    Some(time.duration_since(date(headers, DATE).unwrap_or(now)).unwrap_or_default().min(MAX_WAIT))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_quoted_comma_does_not_split_a_list() {
        let mut headers = HeaderMap::new();
        headers.append("prefer", r#"a="x,\",wait=1", ,b"#.parse().unwrap());
        headers.append("prefer", "WAIT = 5; c".parse().unwrap());
        assert_eq!(list(&headers, "prefer").count(), 3);
        assert_eq!(seconds_in(&headers, "prefer", "wait"), Some(Duration::from_secs(5)));
    }

    #[test]
    fn retry_after_is_seconds_or_a_time_on_the_sites_clock() {
        for (value, expected) in [
            ("120", Some(120)),
            ("99999999999999999999999", Some(86_400)),
            ("Fri, 01 Jan 2027 00:00:30 GMT", Some(30)),
            ("Sun, 06 Nov 1994 08:00:00 GMT", Some(0)),
            ("1798761640", Some(40)),
            ("1798761599", Some(0)),
            ("1000000000", Some(86_400)),
            ("-5", None),
            ("soon", None),
        ] {
            let mut headers = HeaderMap::new();
            headers.insert("retry-after", value.parse().unwrap());
            headers.insert("date", "Fri, 01 Jan 2027 00:00:00 GMT".parse().unwrap());
            let found = retry_after(&headers, SystemTime::now());
            assert_eq!(found, expected.map(Duration::from_secs), "{value}");
        }
    }
}
