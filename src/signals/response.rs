//! Signals in a response's header fields.

use std::borrow::Cow;

use hyper::HeaderMap;

use super::{Signal, SignalSource, content_usage};
use crate::config::Purpose;

/// Directives that take a value after a colon, and so are not the name of an agent.
const WITH_A_VALUE: [&str; 4] =
    ["max-snippet", "max-image-preview", "max-video-preview", "unavailable_after"];

pub fn in_fields(fields: &HeaderMap, agent: Option<&str>) -> Vec<Signal> {
    let robots = |line: Cow<str>| in_header("X-Robots-Tag", &line, robots_tag(&line, agent));
    let tdm = |line: Cow<str>| in_header("tdm-reservation", &line, tdm_reservation(&line));
    let mut signals = Vec::new();
    for name in fields.keys() {
        let lines = || fields.get_all(name).iter().map(|it| String::from_utf8_lossy(it.as_bytes()));
        match name.as_str() {
            "x-robots-tag" => signals.extend(lines().map(robots)),
            "tdm-reservation" => signals.extend(lines().map(tdm)),
            "content-usage" => {
                let statement = lines().collect::<Vec<_>>().join(", ");
                signals.push(in_header("Content-Usage", &statement, content_usage(&statement)));
            }
            _ => {}
        }
    }
    signals
}

fn in_header(name: &str, value: &str, reserves: impl IntoIterator<Item = Purpose>) -> Signal {
    Signal::new(SignalSource::Header, format!("{name}: {value}"), reserves)
}

pub(super) fn tdm_reservation(value: &str) -> Option<Purpose> {
    (value.trim() == "1").then_some(Purpose::Tdm)
}

/// What a list such as `noarchive, otherbot: noindex` reserves from an agent.
pub(super) fn robots_tag(list: &str, agent: Option<&str>) -> Vec<Purpose> {
    let mut reserves = Vec::new();
    let mut is_for_us = true;
    for mut member in list.to_ascii_lowercase().split(',') {
        // The date of `unavailable_after` has a comma and colons of its own, and spaces before them.
        let is_agent = |name: &str| {
            !WITH_A_VALUE.contains(&name)
                && name.bytes().all(|byte| crate::config::is_name_byte(byte) || byte == b'*')
        };
        if let Some((name, rest)) = member.split_once(':').filter(|(name, _)| is_agent(name.trim()))
        {
            is_for_us = matches!(name.trim(), "*" | "robots")
                || agent.is_some_and(|agent| agent.eq_ignore_ascii_case(name.trim()));
            member = rest;
        }
        let directives = member.split_whitespace().filter(|_| is_for_us && !member.contains(':'));
        reserves.extend(directives.filter_map(|directive| match directive {
            "noai" | "noimageai" | "noarchive" => Some(Purpose::AiTrain),
            "noindex" | "none" => Some(Purpose::Search),
            _ => None,
        }));
    }
    reserves
}
