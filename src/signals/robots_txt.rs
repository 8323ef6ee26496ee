//! Signals in robots.txt.

use super::{Signal, content_usage};
use crate::config::{self, Purpose};
use crate::robots::{Citation, RobotsTxt, Statement, StatementKind};
use crate::target::{Pattern, Spelling};

const POLICY_TOKEN: &str = "__usage_ai-training";

/// Those that apply to one agent and path.
pub fn in_robots_txt(
    file: &RobotsTxt,
    agent: Option<&str>,
    path: &str,
    known: &config::Signals,
) -> Vec<Signal> {
    let mut signals = Vec::new();
    if file.has_statements() {
        let spelled = Spelling::of(path.as_bytes());
        let matching = |kind| {
            let statements = file.statements_for(agent, kind).into_iter();
            statements.filter_map(|it| Some((specificity(&it, &spelled)?, it))).collect::<Vec<_>>()
        };
        signals.extend(content_signals(&matching(StatementKind::ContentSignal)));
        let usage = matching(StatementKind::ContentUsage);
        let longest = usage.iter().map(|(length, _)| *length).max();
        let deciding = usage.iter().filter(|(length, _)| Some(*length) == longest);
        signals.extend(deciding.map(|(_, it)| whole(it)));
        signals.extend(file.licenses().map(|it| whole(&it)));
    }
    if file.names_agents() {
        let disallowed = |name: &str, purpose| {
            let citation = file.judge_by_name(name, path).filter(|it| !it.allowed())?.citation()?;
            Some(by_rule(name, citation, purpose))
        };
        signals.extend(disallowed(POLICY_TOKEN, Purpose::AiTrain));
        // A group for our own agent overrides what the site tells other crawlers.
        if !agent.is_some_and(|name| file.has_group_for(name)) {
            signals.extend(known.lists().filter_map(|(purpose, names)| {
                names.iter().find_map(|name| disallowed(&name.0, purpose))
            }));
        }
    }
    signals
}

/// Those that apply to an agent on any path, and those for the site's root.
pub fn all_in_robots_txt(
    file: &RobotsTxt,
    agent: Option<&str>,
    known: &config::Signals,
) -> Vec<Signal> {
    let statements = [StatementKind::ContentSignal, StatementKind::ContentUsage]
        .map(|kind| file.statements_for(agent, kind));
    let mut signals: Vec<_> = statements.iter().flatten().map(whole).collect();
    if file.has_group_for(POLICY_TOKEN) {
        let rules = file.rules_for(POLICY_TOKEN).into_iter();
        let disallows = rules.filter(|it| it.rule.starts_with("Disallow"));
        signals.extend(disallows.map(|it| by_rule(POLICY_TOKEN, it, Purpose::AiTrain)));
    }
    signals.extend(in_robots_txt(file, agent, "/", known));
    signals.sort_by_key(|signal| signal.line);
    signals.dedup_by(|a, b| a.text == b.text);
    signals
}

/// The signal in a rule that disallows an agent with a known purpose.
fn by_rule(agent: &str, Citation { line, rule }: Citation, purpose: Purpose) -> Signal {
    Signal::on_line(line, format!("User-agent: {agent}, {rule}"), [purpose])
}

/// A statement's path, if it has one, and its preferences.
fn parts<'a>(statement: &'a Statement) -> (&'a str, &'a str) {
    let value = &*statement.value;
    if value.starts_with(['/', '*']) {
        value.split_once([' ', '\t']).map_or((value, ""), |(path, rest)| (path, rest.trim()))
    } else {
        ("", value)
    }
}

/// The length of its path, if that matches.
fn specificity(statement: &Statement, path: &Spelling) -> Option<usize> {
    let pattern = Pattern::new(parts(statement).0);
    pattern.matches(path).then(|| pattern.length())
}

/// Whether a Content-Signal allows a purpose, if it says. Within a line too, `no` wins.
fn says(statement: &Statement, purpose: Purpose) -> Option<bool> {
    let pairs = parts(statement).1.split(',').filter_map(|pair| pair.split_once('='));
    let values = pairs.filter(|(key, _)| key.trim().eq_ignore_ascii_case(purpose.name()));
    let is = |value: &str, word| value.trim().eq_ignore_ascii_case(word);
    values.filter(|(_, it)| is(it, "yes") || is(it, "no")).map(|(_, it)| is(it, "yes")).min()
}

const CONTENT_SIGNAL_KEYS: [Purpose; 3] = [Purpose::Search, Purpose::AiInput, Purpose::AiTrain];

/// Each key is decided by the longest path that mentions it.
fn content_signals(matching: &[(usize, Statement)]) -> impl Iterator<Item = Signal> {
    let deciding = CONTENT_SIGNAL_KEYS.map(|purpose| {
        let stated =
            matching.iter().filter_map(|(len, it)| Some((*len, !says(it, purpose)?, it.line)));
        stated.max().map(|(_, is_reserved, line)| (purpose, is_reserved, line))
    });
    matching.iter().filter_map(move |(_, statement)| {
        let mut decided =
            deciding.iter().flatten().filter(|(.., line)| *line == statement.line).peekable();
        decided.peek()?;
        let reserves = decided.filter(|it| it.1).map(|it| it.0).collect();
        Some(Signal { reserves, ..whole(statement) })
    })
}

fn whole(statement: &Statement) -> Signal {
    let refused = CONTENT_SIGNAL_KEYS.into_iter().filter(|&it| says(statement, it) == Some(false));
    let (name, reserves) = match statement.kind {
        StatementKind::ContentSignal => ("Content-Signal", refused.collect()),
        StatementKind::ContentUsage => ("Content-Usage", content_usage(parts(statement).1)),
        StatementKind::License => ("License", Vec::new()),
    };
    Signal::on_line(statement.line, format!("{name}: {}", statement.value), reserves)
}
