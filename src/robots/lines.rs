//! Splits a robots.txt into keys and values, as forgivingly as real files need.

use std::time::Duration;

use crate::config::is_name_byte;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Key {
    UserAgent,
    Allow,
    Disallow,
    CrawlDelay,
    RequestRate,
    Sitemap,
    ContentSignal,
    ContentUsage,
    License,
    /// Known to some crawlers, and not enforced here.
    Unenforced,
}

impl Key {
    /// Only a rule ends a group's list of names (RFC 9309 2.2.4). The IETF's aipref-attach draft
    /// makes `Content-Usage` one.
    pub fn is_rule(self) -> bool {
        matches!(self, Self::Allow | Self::Disallow | Self::ContentUsage)
    }
}

const SPELLINGS: &[(&str, Key)] = &[
    ("disallow", Key::Disallow),
    ("allow", Key::Allow),
    ("user-agent", Key::UserAgent),
    ("sitemap", Key::Sitemap),
    ("crawl-delay", Key::CrawlDelay),
    ("request-rate", Key::RequestRate),
    ("content-signal", Key::ContentSignal),
    ("content-usage", Key::ContentUsage),
    ("license", Key::License),
    ("clean-param", Key::Unenforced),
    ("host", Key::Unenforced),
    ("visit-time", Key::Unenforced),
    ("noindex", Key::Unenforced),
];

const MISSPELLINGS: &[(&str, Key)] = &[
    ("useragent", Key::UserAgent),
    ("user agent", Key::UserAgent),
    ("user-agents", Key::UserAgent),
    ("crawldelay", Key::CrawlDelay),
    ("crawl delay", Key::CrawlDelay),
    ("dissallow", Key::Disallow),
    ("dissalow", Key::Disallow),
    ("disalow", Key::Disallow),
    ("diasllow", Key::Disallow),
    ("disallaw", Key::Disallow),
];

pub struct Line<'a> {
    /// From 1, as an editor counts.
    pub number: u32,
    pub key: Key,
    pub value: &'a [u8],
    /// The line without its comment and the space around it.
    pub text: &'a [u8],
    pub is_misspelt: bool,
}

/// Every line of the file. CR, LF and CRLF each end one.
pub fn split(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    // Skipping whatever is not ASCII covers a byte order mark, also a damaged one.
    let mut rest = &text[text.iter().take_while(|byte| !byte.is_ascii()).count()..];
    std::iter::from_fn(move || {
        let end = memchr::memchr2(b'\r', b'\n', rest).unwrap_or(rest.len());
        let (line, after) = (!rest.is_empty()).then(|| rest.split_at(end))?;
        rest = after.strip_prefix(b"\r\n").or(after.get(1..)).unwrap_or_default();
        Some(line)
    })
}

/// The lines that say something we know.
pub fn read(text: &[u8]) -> impl Iterator<Item = Line<'_>> {
    split(text).zip(1..).filter_map(|(line, number)| {
        let text = line[..memchr::memchr(b'#', line).unwrap_or(line.len())].trim_ascii();
        let misspelt = || with_colon(text, MISSPELLINGS).or_else(|| as_two_words(text));
        let ((key, value), is_misspelt) = match with_colon(text, SPELLINGS) {
            Some(pair) => (pair, false),
            None => (misspelt()?, true),
        };
        Some(Line { number, key, value, text, is_misspelt })
    })
}

fn key(word: &[u8], spellings: &[(&str, Key)]) -> Option<Key> {
    spellings.iter().find(|(spelling, _)| is_spelt(word, spelling)).map(|&(_, key)| key)
}

/// Inlined and with no early exit, so that a spelling is compared as a number.
#[inline(always)]
fn is_spelt(word: &[u8], spelling: &str) -> bool {
    let letters = word.iter().zip(spelling.bytes());
    word.len() == spelling.len()
        && letters.fold(true, |all, (a, b)| all & (a.to_ascii_lowercase() == b))
}

#[inline(always)]
fn with_colon<'a>(text: &'a [u8], spellings: &[(&str, Key)]) -> Option<(Key, &'a [u8])> {
    for &(spelling, key) in spellings {
        if let Some((word, rest)) = text.split_at_checked(spelling.len())
            && is_spelt(word, spelling)
            && let [b':', value @ ..] = rest.trim_ascii_start()
        {
            return Some((key, value.trim_ascii_start()));
        }
    }
    None
}

fn as_two_words(text: &[u8]) -> Option<(Key, &[u8])> {
    let mut words = text.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty());
    let (first, second) = (words.next()?, words.next()?);
    let key = key(first, SPELLINGS).or_else(|| key(first, MISSPELLINGS))?;
    words.next().is_none().then_some((key, second))
}

/// The lines that are neither blank nor a comment.
pub fn with_content(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    split(text).filter(|line| line.trim_ascii().first().is_some_and(|&first| first != b'#'))
}

pub fn is_pattern(value: &[u8]) -> bool {
    matches!(value.first(), Some(b'/' | b'*'))
}

pub fn delay_on(line: &Line) -> Option<Duration> {
    if line.key == Key::CrawlDelay { crawl_delay(line.value) } else { request_rate(line.value) }
}

/// The name on a User-agent line: `*`, a product token, or nothing.
pub fn agent_name(value: &[u8]) -> Option<&str> {
    let name = match value {
        [b'*'] => value,
        [b'*', next, ..] if next.is_ascii_whitespace() => &value[..1],
        _ => &value[..value.iter().take_while(|&&byte| is_name_byte(byte)).count()],
    };
    str::from_utf8(name).ok().filter(|name| !name.is_empty())
}

/// The delay on a Crawl-delay line.
fn crawl_delay(value: &[u8]) -> Option<Duration> {
    leading_number(value).map(|(seconds, _)| saturating(seconds))
}

/// The delay on a Request-rate line, such as `3/1m`.
fn request_rate(value: &[u8]) -> Option<Duration> {
    let (requests, rest) = leading_number(value).filter(|&(requests, _)| requests > 0.0)?;
    let (period, unit) = leading_number(rest.trim_ascii().strip_prefix(b"/")?.trim_ascii())?;
    let unit = match unit.trim_ascii().first().map(u8::to_ascii_lowercase) {
        Some(b'm') => 60.0,
        Some(b'h') => 3600.0,
        Some(b'd') => 86_400.0,
        _ => 1.0,
    };
    Some(saturating(period * unit / requests))
}

fn leading_number(value: &[u8]) -> Option<(f64, &[u8])> {
    let value = value.strip_prefix(b"+").unwrap_or(value);
    let digits =
        |from: usize| from + value[from..].iter().take_while(|b| b.is_ascii_digit()).count();
    let whole = digits(0);
    let end = if matches!(value.get(whole), Some(b'.' | b',')) { digits(whole + 1) } else { whole };
    let number = str::from_utf8(&value[..end]).ok()?.replace(',', ".").parse().ok()?;
    Some((number, &value[end..]))
}

/// Capped at 136 years, which can be added to any instant.
fn saturating(seconds: f64) -> Duration {
    Duration::from_secs_f64(seconds.min(u32::MAX.into()))
}
