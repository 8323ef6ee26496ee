//! Gathers a file's lines into groups, and the groups by agent (RFC 9309 2.2.1).

use std::ops::Range;
use std::sync::OnceLock;
use std::time::Duration;

use bytes::Bytes;

use super::{Agent, MAX_BYTES, RobotsTxt, Stated, StatementKind, caseless};
use crate::robots::index::{Rule, part};
use crate::robots::lines::{self, Key, delay_on, is_pattern};

/// One User-agent line and what applies to it.
struct Mention {
    name: Range<u32>,
    group: usize,
    block: usize,
    audience: u32,
}

/// Consecutive User-agent lines.
#[derive(Default)]
struct Block {
    first_name: Option<Range<u32>>,
    delay: Option<Duration>,
}

impl RobotsTxt {
    /// Reads a response's body, up to [`MAX_BYTES`]. Lines that make no sense are skipped.
    pub fn parse(body: impl Into<Bytes>) -> Self {
        let body: Bytes = body.into();
        let was_cut = body.len() > MAX_BYTES;
        let mut text = body.slice(..body.len().min(MAX_BYTES));
        if let Some((encoding, 2)) = encoding_rs::Encoding::for_bom(&text) {
            text = encoding.decode(&text).0.into_owned().into();
        }
        if was_cut {
            text.truncate(memchr::memrchr2(b'\r', b'\n', &text).map_or(0, |at| at + 1));
        }
        let place = |piece: &[u8]| {
            let start = (piece.as_ptr().addr() - text.as_ptr().addr()) as u32;
            start..start + piece.len() as u32
        };

        let (mut rules, mut sitemaps, mut mentions) = (Vec::new(), Vec::new(), Vec::new());
        let mut statements = Vec::new();
        let mut groups: Vec<Range<u32>> = Vec::new();
        let mut blocks = vec![Block::default()];
        let (mut group_open, mut block_open) = (false, false);
        // A usage statement is for the names since the last rule or statement.
        let (mut audience, mut audience_open) = (0, false);
        for line in lines::read(&text) {
            if line.key.is_rule() {
                group_open = false;
                block_open = false;
                audience_open = false;
            }
            match line.key {
                Key::UserAgent => {
                    if !group_open {
                        groups.push(rules.len() as u32..rules.len() as u32);
                    }
                    if !block_open {
                        blocks.push(Block::default());
                    }
                    audience += u32::from(!audience_open);
                    group_open = true;
                    block_open = true;
                    audience_open = true;
                    let Some(name) = lines::agent_name(line.value).map(str::as_bytes) else {
                        continue;
                    };
                    let block = blocks.len() - 1;
                    let first = &mut blocks[block].first_name;
                    if first.as_ref().is_none_or(|it| caseless(name).lt(caseless(part(&text, it))))
                    {
                        *first = Some(place(name));
                    }
                    let group = groups.len() - 1;
                    mentions.push(Mention { name: place(name), group, block, audience });
                }
                Key::Allow | Key::Disallow => {
                    if let Some(group) = groups.last_mut().filter(|_| is_pattern(line.value)) {
                        let allow = line.key == Key::Allow;
                        rules.push(Rule { allow, line: line.number, value: place(line.value) });
                        group.end += 1;
                    }
                }
                Key::CrawlDelay | Key::RequestRate => {
                    block_open = false;
                    let last = blocks.len() - 1;
                    blocks[last].delay = blocks[last].delay.max(delay_on(&line));
                }
                Key::ContentSignal | Key::ContentUsage | Key::License => {
                    let kind = match line.key {
                        Key::ContentSignal => StatementKind::ContentSignal,
                        Key::ContentUsage => StatementKind::ContentUsage,
                        _ => StatementKind::License,
                    };
                    audience_open &= kind == StatementKind::License;
                    let value = place(line.value);
                    statements.push(Stated { kind, line: line.number, value, audience });
                }
                Key::Sitemap if !line.value.is_empty() => sitemaps.push(place(line.value)),
                _ => {}
            }
        }
        Self {
            agents: merge(&text, mentions, &groups, &blocks),
            rules: rules.into(),
            fallback_delay: blocks[0].delay,
            sitemaps: sitemaps.into(),
            statements: statements.into(),
            wildcards: memchr::memchr_iter(b'*', &text).count(),
            was_cut,
            text,
        }
    }
}

fn merge(
    text: &[u8],
    mut mentions: Vec<Mention>,
    groups: &[Range<u32>],
    blocks: &[Block],
) -> Box<[Agent]> {
    let name = |mention: &Mention| caseless(part(text, &mention.name));
    mentions.sort_by(|a, b| name(a).cmp(name(b)));
    let agent = |same: &[Mention]| {
        let slowest = same.iter().map(|it| &blocks[it.block]).filter(|block| block.delay.is_some());
        let slowest = slowest.max_by_key(|block| block.delay);
        let each_group = same.chunk_by(|a, b| a.group == b.group);
        let owner = slowest.and_then(|block| block.first_name.clone());
        Agent {
            name: same[0].name.clone(),
            groups: each_group.map(|it| groups[it[0].group].clone()).collect(),
            audiences: same.iter().map(|it| it.audience).collect(),
            delay: slowest.and_then(|block| block.delay),
            delay_owner: owner.unwrap_or(same[0].name.clone()),
            index: OnceLock::new(),
        }
    };
    mentions.chunk_by(|a, b| name(a).eq(name(b))).map(agent).collect()
}
