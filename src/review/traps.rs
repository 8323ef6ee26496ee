//! Spots URLs that look endless, such as a calendar's. A crawler that follows them never finishes.

use std::borrow::Cow;
use std::hash::BuildHasher;
use std::ops::RangeInclusive;

use foldhash::HashSet;
use memchr::memchr_iter;
use serde::Serialize;

use super::groups::{Groups, Tally};
use crate::journal::Record;

const COUNTERS: [&str; 7] = ["page", "paged", "pg", "offset", "start", "skip", "from"];
const DATE_NAMES: [&str; 7] = ["year", "month", "week", "day", "y", "m", "d"];
const MAX_AFTER_DATE: usize = 8;
const MIN_REPEATS: usize = 3;
const MAX_SEGMENTS: usize = 64;
const MIN_FILTERS: usize = 3;

/// Its number is how many different values it takes to look endless.
#[derive(Clone, Copy)]
enum Sign {
    RepeatingPath = 5,
    Calendar = 40,
    Counter = 200,
    Filters = 500,
}

#[derive(Debug, Default, Serialize)]
pub struct Trap {
    pub host: String,
    pub crawler: String,
    /// With `N` for each number, and `*` for each other value in the query.
    pub pattern: String,
    pub looks_like: String,
    #[serde(flatten)]
    pub tally: Tally,
    #[serde(skip)]
    values: HashSet<u64>,
    #[serde(skip)]
    is_endless: bool,
}

#[derive(Default)]
pub struct Traps(Groups<Trap>);

impl Traps {
    pub fn add(&mut self, record: &Record, host: &str) {
        let url = record.path_and_query();
        let Some((sign, value, stem)) = sign_in(url) else { return };
        let looks_like = match sign {
            Sign::RepeatingPath => "a path that repeats itself",
            Sign::Calendar => "a calendar",
            Sign::Counter => "pages with no last one",
            Sign::Filters => "filters in every combination",
        };
        let pattern = pattern(stem) + if stem.len() < url.len() { "…" } else { "" };
        let new = |[host, crawler, pattern, looks_like]: [_; 4]| Trap {
            host,
            crawler,
            pattern,
            looks_like,
            ..Trap::default()
        };
        let trap = self.0.row([host, &record.crawler, &pattern, looks_like], new);
        trap.tally.add_sample(record);
        if !trap.is_endless {
            trap.values.insert(foldhash::quality::FixedState::default().hash_one(value));
            trap.is_endless = trap.values.len() >= sign as usize;
        }
    }

    pub fn finish(mut self) -> Vec<Trap> {
        self.0.rows.retain(|it| it.is_endless && it.host != super::groups::OTHERS);
        self.0.largest_first(|it| it.tally.count)
    }
}

fn is_number(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|it| it.is_ascii_digit())
}

/// The date that `text` starts with, such as `2027/03`, `2027-03-14` or `20270314`.
fn date_at(text: &str) -> Option<&str> {
    let end =
        text.find(|c: char| !c.is_ascii_digit() && c != '-' && c != '/').unwrap_or(text.len());
    let date = text[..end].trim_end_matches(['-', '/']);
    let parts: Vec<_> = match date.len() {
        8 if is_number(date) && date.starts_with("20") => vec![&date[..4], &date[4..6], &date[6..]],
        6.. if !is_number(&date[..5]) => date.split(['-', '/']).collect(),
        _ => return None,
    };
    let fits = |(part, range): (&&str, RangeInclusive<u32>)| {
        part.parse().is_ok_and(|it| range.contains(&it))
    };
    (parts.len() <= 3 && parts.iter().zip([1900..=2999, 1..=12, 1..=31]).all(fits)).then_some(date)
}

/// A date with no more after it than a view's name, unlike the title of a dated post.
fn date_in_path(path: &str) -> Option<&str> {
    let at = path.find(|c: char| c.is_ascii_digit())?;
    let mut starts = (at..path.len()).filter(|&at| {
        matches!(&path.as_bytes()[at.saturating_sub(1)..=at], [b'/' | b'-' | b'_', b'1' | b'2'])
    });
    starts.find_map(|at| {
        let date = date_at(&path[at..])?;
        let rest = &path[at + date.len()..];
        (rest.len() <= MAX_AFTER_DATE && !rest.contains(|c: char| c.is_ascii_digit()))
            .then_some(date)
    })
}

/// The sign, the part of the path and query that varies, and the part that makes the pattern.
fn sign_in(url: &str) -> Option<(Sign, Cow<'_, str>, &str)> {
    let (path, query) = url.split_once('?').unwrap_or((url, ""));
    let starts = || memchr_iter(b'/', path.as_bytes()).map(|at| at + 1).take(MAX_SEGMENTS);
    if starts().nth(MIN_REPEATS - 1).is_some() {
        let segments: Vec<_> = starts().zip(path.split('/').skip(1)).collect();
        let is_repeated = |name: &str| {
            name.len() > 2 && segments.iter().filter(|it| it.1 == name).count() >= MIN_REPEATS
        };
        if let Some((at, name)) = segments.iter().find(|it| is_repeated(it.1)) {
            return Some((Sign::RepeatingPath, path.into(), &path[..at + name.len()]));
        }
    }
    if let Some(date) = date_in_path(path) {
        return Some((Sign::Calendar, date.into(), url));
    }
    let pairs: Vec<_> = query.split('&').filter_map(|it| it.split_once('=')).collect();
    let numbers_in = |names: &'static [&str]| {
        let is_named = move |name: &str| names.iter().any(|it| it.eq_ignore_ascii_case(name));
        pairs.iter().filter(move |(name, value)| is_number(value) && is_named(name)).map(|it| it.1)
    };
    if let Some(date) = pairs.iter().find_map(|it| date_at(it.1)) {
        return Some((Sign::Calendar, date.into(), url));
    }
    if numbers_in(&DATE_NAMES).any(|it| it.len() == 4 && ("1900".."3000").contains(&it)) {
        return Some((
            Sign::Calendar,
            numbers_in(&DATE_NAMES).collect::<Vec<_>>().join("-").into(),
            url,
        ));
    }
    if pairs.len() >= MIN_FILTERS {
        return Some((Sign::Filters, query.into(), &url[..=path.len()]));
    }
    let last = path.trim_end_matches('/').rsplit_once('/');
    let in_path = last.filter(|(rest, number)| rest.ends_with("/page") && is_number(number));
    numbers_in(&COUNTERS)
        .next()
        .or(in_path.map(|it| it.1))
        .map(|value| (Sign::Counter, value.into(), url))
}

fn pattern(url: &str) -> String {
    let (mut pattern, mut is_in_value) = (String::with_capacity(url.len()), false);
    let mut previous = '/';
    for c in url.chars() {
        is_in_value &= c != '&';
        match c {
            _ if is_in_value && previous == '=' => {
                pattern.push(if c.is_ascii_digit() { 'N' } else { '*' })
            }
            _ if is_in_value || c.is_ascii_digit() && previous.is_ascii_digit() => {}
            '0'..='9' => pattern.push('N'),
            _ => pattern.push(c),
        }
        is_in_value |= c == '=';
        previous = c;
    }
    pattern
}

#[cfg(test)]
mod tests {
    use super::*;

    fn found(count: usize, path: impl Fn(usize) -> String) -> Vec<String> {
        let mut traps = Traps::default();
        for url in (0..count).map(|it| format!("https://a.test{}", path(it))) {
            traps.add(&Record { url: url.into(), ..Record::default() }, "a.test");
        }
        traps.finish().into_iter().map(|it| it.pattern).collect()
    }

    #[test]
    fn endless_urls_are_named_by_their_pattern() {
        let month = |it: usize| (2027 + it / 12, it % 12 + 1);
        assert_eq!(
            found(60, |it| format!("/events/{}/{:02}/", month(it).0, month(it).1)),
            ["/events/N/N/"]
        );
        assert_eq!(
            found(60, |it| format!("/cal?view=m&d={}-{}-01", month(it).0, month(it).1)),
            ["/cal?view=*&d=N"]
        );
        assert_eq!(
            found(60, |it| format!("/c.php?month={}&year={}", month(it).1, month(it).0)),
            ["/c.php?month=N&year=N"]
        );
        for form in [
            "/e/Y-M-04/list/",
            "/c/day-Y-M-04.html",
            "/?at=Y-M-04T00:00",
            "/?y=Y&m=M",
            "/?a=1&b=2&c=3&year=Y&month=M",
        ] {
            let url = |it| {
                form.replace('Y', &month(it).0.to_string()).replace('M', &month(it).1.to_string())
            };
            assert_eq!(found(45, url).len(), 1, "{form}");
        }
        assert_eq!(found(300, |it| format!("/list?page={it}")), ["/list?page=N"]);
        assert_eq!(found(12, |it| format!("/shop{}", "/img/css".repeat(it))), ["/shop/img…"]);
        assert_eq!(
            found(600, |it| format!("/shoes?size={}&colour={}&sort=up", it % 30, it / 30)),
            ["/shoes?…"]
        );
    }

    #[test]
    fn a_large_catalogue_a_news_archive_and_a_poll_are_not() {
        let paths: [fn(usize) -> String; 4] = [
            |it| format!("/products/{it}?page={}", it % 5),
            |it| format!("/item/{}", 20_200_000 + it * 997),
            |it| format!("/{}/{}/story-{it}", 2000 + it % 25, it % 12 + 1),
            |_| "/events/2027/03?a=1&b=2&c=3".into(),
        ];
        paths.into_iter().for_each(|path| assert_eq!(found(2000, path), [""; 0]));
    }
}
