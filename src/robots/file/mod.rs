//! A parsed robots.txt (RFC 9309), and its verdict on a path.

mod parse;

use std::borrow::Cow;
use std::cmp::Reverse;
use std::ops::Range;
use std::sync::OnceLock;
use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::index::{Index, Rule, part};
use super::lines::{self, Key, Line};
use crate::target::Spelling;

/// How much of a file is read. Give `parse` one byte more, so that it can tell a cut line.
pub const MAX_BYTES: usize = 1 << 20;

/// A parsed file. It can be shared between threads, and answers for any number of agents.
#[derive(Debug, Default)]
pub struct RobotsTxt {
    text: Bytes,
    rules: Box<[Rule]>,
    /// Sorted by name, ignoring case.
    agents: Box<[Agent]>,
    /// A delay that stands before any group.
    fallback_delay: Option<Duration>,
    sitemaps: Box<[Range<u32>]>,
    wildcards: usize,
    statements: Box<[Stated]>,
    pub(super) was_cut: bool,
}

/// All that the file says to one name, its groups merged.
#[derive(Debug)]
struct Agent {
    name: Range<u32>,
    /// The rules of each of its groups.
    groups: Box<[Range<u32>]>,
    /// The lists of names that it stands in, as usage statements number them. Sorted.
    audiences: Box<[u32]>,
    delay: Option<Duration>,
    /// The first name, in sorted order, of the block of User-agent lines that the delay is for.
    delay_owner: Range<u32>,
    /// Built on first use: most of a file's groups are for other people's crawlers.
    index: OnceLock<Box<Index>>,
}

impl Agent {
    fn rules(&self) -> impl Iterator<Item = u32> + Clone {
        self.groups.iter().flat_map(Range::clone)
    }
}

/// The pace that a file asks of an agent.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct CrawlDelay<'a> {
    /// From `Crawl-delay` or `Request-rate`. Of several, the longest.
    pub delay: Option<Duration>,
    /// Agents with the same owner share one delay between them.
    pub owner: &'a [u8],
}

/// What a file says about one agent and one path.
pub struct Judgement<'a> {
    file: &'a RobotsTxt,
    agent: Option<&'a Agent>,
    rule: Option<&'a Rule>,
}

/// The line of a robots.txt that decided.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Citation {
    /// As in `Disallow: /cart/`.
    pub rule: String,
    /// Counted from 1.
    pub line: u32,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum StatementKind {
    ContentSignal,
    ContentUsage,
    License,
}

/// A line on what pages may be used for.
pub struct Statement<'a> {
    pub kind: StatementKind,
    pub line: u32,
    pub value: Cow<'a, str>,
}

#[derive(Debug)]
struct Stated {
    kind: StatementKind,
    line: u32,
    value: Range<u32>,
    audience: u32,
}

fn caseless(name: &[u8]) -> impl Iterator<Item = u8> {
    name.iter().map(u8::to_ascii_lowercase)
}

impl RobotsTxt {
    fn named(&self, name: &str) -> Option<&Agent> {
        let order =
            |agent: &Agent| caseless(part(&self.text, &agent.name)).cmp(caseless(name.as_bytes()));
        self.agents.binary_search_by(order).ok().map(|at| &self.agents[at])
    }

    /// Judges a path and its query for an agent.
    ///
    /// `name` is a product token such as `AcmeBot`, not a whole User-Agent. With `None`, or if no
    /// group has that name, the group for `*` applies. The path must have its dot segments resolved,
    /// as any URL parser does. It may be percent-encoded or not.
    ///
    /// ```
    /// # use crawlgate::robots::RobotsTxt;
    /// let file = RobotsTxt::parse("User-agent: acmebot\nDisallow: /*.pdf$\nDisallow: /café");
    /// assert!(!file.judge(Some("AcmeBot"), "/docs/a.pdf").allowed());
    /// assert!(!file.judge(Some("AcmeBot"), "/caf%C3%A9/menu").allowed());
    /// assert!(file.judge(Some("AcmeBot"), "/docs/a.pdf?page=2").allowed());
    /// assert!(file.judge(None, "/docs/a.pdf").allowed());
    /// ```
    pub fn judge(&self, name: Option<&str>, path_and_query: &str) -> Judgement<'_> {
        self.judge_as(self.group_for(name), path_and_query)
    }

    /// For an agent that also goes by other names. Unless the file has a group for `name`, a group
    /// for an alias counts wherever it is stricter.
    pub fn judge_with_aliases(
        &self,
        name: Option<&str>,
        aliases: &[impl AsRef<str>],
        path_and_query: &str,
    ) -> Judgement<'_> {
        let own = self.judge(name, path_and_query);
        if aliases.is_empty() || name.is_some_and(|name| self.has_group_for(name)) {
            return own;
        }
        let leniency = |it: &Judgement| (it.allowed(), Reverse(it.crawl_delay().delay));
        let others =
            aliases.iter().filter_map(|it| self.judge_by_name(it.as_ref(), path_and_query));
        others.fold(own, |strictest, other| std::cmp::min_by_key(strictest, other, leniency))
    }

    /// By the agent's own group alone, if it has one.
    pub(crate) fn judge_by_name(&self, name: &str, path_and_query: &str) -> Option<Judgement<'_>> {
        Some(self.judge_as(Some(self.named(name)?), path_and_query))
    }

    fn group_for(&self, name: Option<&str>) -> Option<&Agent> {
        let own = name.filter(|_| self.names_agents()).and_then(|name| self.named(name));
        own.or_else(|| self.for_anyone())
    }

    /// The group for `*`, which sorts first.
    fn for_anyone(&self) -> Option<&Agent> {
        self.agents.first().filter(|it| part(&self.text, &it.name) == b"*")
    }

    fn judge_as<'a>(&'a self, agent: Option<&'a Agent>, path_and_query: &str) -> Judgement<'a> {
        let rule = agent.and_then(|agent| {
            let path = Spelling::of(path_and_query.as_bytes());
            let as_sent = self.winner(agent, &path);
            if !path.is_unusual {
                return as_sent;
            }
            let denies = |rule: &&Rule| !rule.allow;
            // Most servers read `//cart` as `/cart`.
            let merged = || {
                let merged = with_slashes_merged(path_and_query)?;
                self.winner(agent, &Spelling::of(merged.as_bytes())).filter(denies)
            };
            as_sent.filter(denies).or_else(merged).or(as_sent)
        });
        Judgement { file: self, agent, rule }
    }

    fn winner(&self, agent: &Agent, path: &Spelling) -> Option<&Rule> {
        if path.exact() == b"/robots.txt" {
            return None;
        }
        let chosen = agent.rules();
        let index = agent.index.get_or_init(|| Index::new(&self.text, &self.rules, chosen).into());
        index.winner(path).map(|position| &self.rules[position as usize])
    }

    /// Whether judging a path might take long enough to hold up the other requests on its thread.
    pub(crate) fn is_slow_for(&self, path: &str) -> bool {
        const MAX_STEPS: usize = 4 << 20;
        (self.wildcards + self.statements.len()) * path.len().max(256) > MAX_STEPS
    }

    /// Whether a `User-agent` line has this name, in any case.
    pub fn has_group_for(&self, name: &str) -> bool {
        self.named(name).is_some()
    }

    /// Whether it has a group for anyone but `*`, which sorts first.
    pub(crate) fn names_agents(&self) -> bool {
        self.agents.last().is_some_and(|agent| part(&self.text, &agent.name) != b"*")
    }

    /// The rules that apply to an agent, in the order of the file.
    pub fn rules_for(&self, name: &str) -> Vec<Citation> {
        let rules = self.group_for(Some(name)).into_iter().flat_map(Agent::rules);
        rules.map(|at| self.cite(&self.rules[at as usize])).collect()
    }

    fn cite(&self, rule: &Rule) -> Citation {
        let key = if rule.allow { "Allow: " } else { "Disallow: " };
        Citation { rule: [key, &self.quote(&rule.value)].concat(), line: rule.line }
    }

    pub(crate) fn has_statements(&self) -> bool {
        !self.statements.is_empty()
    }

    /// The agent's own statements of this kind. If it has none, those for `*`.
    pub(crate) fn statements_for(
        &self,
        name: Option<&str>,
        kind: StatementKind,
    ) -> Vec<Statement<'_>> {
        let of = |agent: &Agent| {
            let is_its = |it: &&Stated| agent.audiences.binary_search(&it.audience).is_ok();
            let of_kind = self.statements.iter().filter(|it| it.kind == kind);
            of_kind.filter(is_its).map(|it| self.state(it)).collect::<Vec<_>>()
        };
        let own = name.and_then(|name| self.named(name)).map(of).filter(|own| !own.is_empty());
        own.or_else(|| self.for_anyone().map(of)).unwrap_or_default()
    }

    pub(crate) fn licenses(&self) -> impl Iterator<Item = Statement<'_>> {
        let licenses = self.statements.iter().filter(|it| it.kind == StatementKind::License);
        licenses.map(|it| self.state(it))
    }

    fn state(&self, stated: &Stated) -> Statement<'_> {
        let value = String::from_utf8_lossy(part(&self.text, &stated.value));
        Statement { kind: stated.kind, line: stated.line, value }
    }

    /// Whether it holds nothing but comments.
    pub(crate) fn is_blank(&self) -> bool {
        lines::with_content(&self.text).next().is_none()
    }

    /// Whether it reads as a robots.txt. An error page may echo a `User-Agent:` or `Allow:` header.
    pub(crate) fn has_directives(&self) -> bool {
        let is_rule = |line: &Line| match line.key {
            Key::Allow | Key::Disallow => line.value.is_empty() || lines::is_pattern(line.value),
            Key::CrawlDelay | Key::RequestRate => lines::delay_on(line).is_some(),
            key => matches!(key, Key::ContentSignal | Key::ContentUsage),
        };
        let is_sound =
            |line: &Line| is_rule(line) || matches!(line.key, Key::UserAgent | Key::Sitemap);
        let sound = lines::read(&self.text).filter(is_sound).count();
        sound > 0 && sound == lines::with_content(&self.text).count()
            || !self.agents.is_empty() && lines::read(&self.text).any(|it| is_rule(&it))
    }

    pub(crate) fn is_html_page(&self) -> bool {
        let first = lines::with_content(&self.text).next().unwrap_or_default();
        let first = first.trim_ascii_start().to_ascii_lowercase();
        ["<!doctype", "<html", "<head", "<body"].iter().any(|tag| first.starts_with(tag.as_bytes()))
    }

    pub(crate) fn text(&self) -> &Bytes {
        &self.text
    }

    /// The values of its `Sitemap` lines, as written.
    ///
    /// ```
    /// # use crawlgate::robots::RobotsTxt;
    /// let file = RobotsTxt::parse("Sitemap: https://shop.example/map.xml # all pages");
    /// assert!(file.sitemaps().eq(["https://shop.example/map.xml"]));
    /// ```
    pub fn sitemaps(&self) -> impl Iterator<Item = String> {
        self.sitemaps.iter().map(|range| self.quote(range))
    }

    /// Every line, for showing to a person.
    pub fn lines(&self) -> impl Iterator<Item = String> {
        lines::split(&self.text).map(|line| String::from_utf8_lossy(line).into_owned())
    }

    /// The lines of the User-agent names that head the group of a rule.
    pub(crate) fn names_above(&self, rule_line: u32) -> Vec<u32> {
        let (mut names, mut has_ended) = (Vec::new(), false);
        for line in lines::read(&self.text).take_while(|line| line.number < rule_line) {
            if line.key == Key::UserAgent {
                if has_ended {
                    names.clear();
                }
                has_ended = false;
                names.push(line.number);
            }
            has_ended |= line.key.is_rule();
        }
        names
    }

    /// Roughly the memory held, with one index built.
    pub(crate) fn weight(&self) -> usize {
        2 * self.text.len() + 100 * (self.rules.len() + self.agents.len())
    }

    fn quote(&self, range: &Range<u32>) -> String {
        String::from_utf8_lossy(part(&self.text, range)).into_owned()
    }
}

fn with_slashes_merged(path_and_query: &str) -> Option<String> {
    let query_at = memchr::memchr(b'?', path_and_query.as_bytes()).unwrap_or(path_and_query.len());
    let (path, query) = path_and_query.split_at(query_at);
    path.contains("//").then(|| {
        let mut merged: Vec<char> = path.chars().collect();
        merged.dedup_by(|a, b| (*a, *b) == ('/', '/'));
        merged.into_iter().chain(query.chars()).collect()
    })
}

impl<'a> Judgement<'a> {
    /// Whether the path may be fetched. It may if no rule matches.
    pub fn allowed(&self) -> bool {
        self.rule.is_none_or(|rule| rule.allow)
    }

    /// The name of the group that applied, as the file spells it.
    pub fn group(&self) -> Option<String> {
        self.agent.map(|agent| self.file.quote(&agent.name))
    }

    /// The rule that decided, if any matched.
    pub fn citation(&self) -> Option<Citation> {
        self.rule.map(|rule| self.file.cite(rule))
    }

    /// The pace that the file asks of this agent, whatever the path.
    pub fn crawl_delay(&self) -> CrawlDelay<'a> {
        match self.agent {
            Some(agent) if agent.delay.is_some() || self.file.fallback_delay.is_none() => {
                CrawlDelay { delay: agent.delay, owner: part(&self.file.text, &agent.delay_owner) }
            }
            _ => CrawlDelay { delay: self.file.fallback_delay, owner: b"*" },
        }
    }
}
