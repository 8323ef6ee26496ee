//! Signals in robots.txt.

use super::{Signal, content_usage};
use crate::config::{self, Purpose};
use crate::robots::{RobotsTxt, Statement, StatementKind};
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
        signals.extend(
            usage.iter().filter(|(length, _)| Some(*length) == longest).map(|(_, it)| whole(it)),
        );
        signals.extend(file.licenses().map(|it| whole(&it)));
    }
    if file.names_agents() {
        let disallowed = |name: &str, purpose| {
            let citation = file.judge_by_name(name, path).filter(|it| !it.allowed())?.citation()?;
            Some(Signal::on_line(
                citation.line,
                format!("User-agent: {name}, {}", citation.rule),
                [purpose],
            ))
        };
        signals.extend(disallowed(POLICY_TOKEN, Purpose::AiTrain));
        // A site that addresses us by name has said what it wants of us.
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
    let for_training = file
        .rules_for(POLICY_TOKEN)
        .into_iter()
        .filter(|it| file.has_group_for(POLICY_TOKEN) && it.rule.starts_with("Disallow"));
    let mut signals: Vec<_> = statements.iter().flatten().map(whole).collect();
    signals.extend(for_training.map(|it| {
        Signal::on_line(
            it.line,
            format!("User-agent: {POLICY_TOKEN}, {}", it.rule),
            [Purpose::AiTrain],
        )
    }));
    signals.extend(in_robots_txt(file, agent, "/", known));
    signals.sort_by_key(|signal| signal.line);
    signals.dedup_by(|a, b| a.text == b.text);
    signals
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
    let values = pairs
        .filter(|(key, _)| key.trim().eq_ignore_ascii_case(purpose.name()))
        .map(|(_, value)| value.trim());
    values
        .filter_map(|value| ["no", "yes"].iter().position(|it| it.eq_ignore_ascii_case(value)))
        .min()
        .map(|at| at == 1)
}

const CONTENT_SIGNAL_KEYS: [Purpose; 3] = [Purpose::Search, Purpose::AiInput, Purpose::AiTrain];

/// Each key is decided by the longest path that mentions it.
fn content_signals(matching: &[(usize, Statement)]) -> impl Iterator<Item = Signal> {
    let deciding = CONTENT_SIGNAL_KEYS.map(|purpose| {
        let stated = matching
            .iter()
            .filter_map(|(length, it)| Some((*length, !says(it, purpose)?, it.line)));
        stated.max().map(|(_, is_reserved, line)| (purpose, is_reserved, line))
    });
    matching.iter().filter_map(move |(_, statement)| {
        let mut decided =
            deciding.iter().flatten().filter(|(.., line)| *line == statement.line).peekable();
        decided.peek()?;
        Some(Signal {
            reserves: decided.filter(|it| it.1).map(|it| it.0).collect(),
            ..whole(statement)
        })
    })
}

fn whole(statement: &Statement) -> Signal {
    let (name, reserves) = match statement.kind {
        StatementKind::ContentSignal => (
            "Content-Signal",
            CONTENT_SIGNAL_KEYS
                .into_iter()
                .filter(|&it| says(statement, it) == Some(false))
                .collect(),
        ),
        StatementKind::ContentUsage => ("Content-Usage", content_usage(parts(statement).1)),
        StatementKind::License => ("License", Vec::new()),
    };
    Signal::on_line(statement.line, format!("{name}: {}", statement.value), reserves)
}
