//! Lines that do less than their author may think, or something else.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::RobotsTxt;
use super::lines::{self, Key, Line};

const MAX_NOTES: usize = 200;

/// Something in a file that its author may not have meant.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Note {
    /// Zero for a note that is about no line.
    pub line: u32,
    /// The line as written.
    pub text: String,
    /// What was made of it.
    pub why: String,
}

impl Note {
    /// A note on the file as a whole.
    pub(crate) fn about_file(why: String) -> Self {
        Self { line: 0, text: String::new(), why }
    }
}

impl fmt::Display for Note {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.line {
            0 => f.write_str(&self.why),
            line if self.text.is_empty() => write!(f, "line {line} is {}", self.why),
            line => write!(f, "line {line} is {} ({})", self.why, self.text),
        }
    }
}

/// What has come before a line.
#[derive(Default)]
struct Context {
    is_in_group: bool,
    /// The last names were followed by other lines, but by no rule.
    has_open_names: bool,
    last: Option<Key>,
}

impl RobotsTxt {
    /// The lines that were ignored, or read generously.
    pub fn notes(&self) -> Vec<Note> {
        let mut context = Context::default();
        let note = |line: Line| {
            let why = context.why(&line);
            context.is_in_group |= line.key == Key::UserAgent;
            context.has_open_names = match line.key {
                key if key == Key::UserAgent || key.is_rule() => false,
                _ => context.has_open_names || context.last == Some(Key::UserAgent),
            };
            context.last = Some(line.key);
            let text = format!("{:.200}", String::from_utf8_lossy(line.text));
            Some(Note { line: line.number, text, why: why?.into() })
        };
        let whole = |line, why: &str| Note { line, text: String::new(), why: why.into() };
        let is_html = self.text().trim_ascii_start().starts_with(b"<");
        let html = is_html.then(|| {
            whole(0, "the file is an HTML page, in which only lines that look like rules count")
        });
        let cut = self.was_cut.then(|| {
            let line = lines::split(self.text()).count() as u32 + 1;
            whole(line, "ignored, with all after it: only the first MiB is read")
        });
        let notes = lines::read(self.text()).filter_map(note).take(MAX_NOTES);
        html.into_iter().chain(notes).chain(cut).collect()
    }
}

impl Context {
    fn why(&self, line: &Line) -> Option<&'static str> {
        let is_rule = matches!(line.key, Key::Allow | Key::Disallow) && !line.value.is_empty();
        let is_for_a_group = is_rule || matches!(line.key, Key::ContentSignal | Key::ContentUsage);
        let name = lines::agent_name(line.value);
        Some(match line.key {
            _ if is_for_a_group && !self.is_in_group => {
                "ignored: no User-agent line comes before it"
            }
            _ if is_rule && !lines::is_pattern(line.value) => {
                match line.value.windows(3).any(|it| it == b"://") {
                    true => "ignored: a rule takes a path, not a whole URL",
                    false => "ignored: a rule starts with / or *",
                }
            }
            Key::UserAgent if name.is_none() => "ignored: it names no agent",
            Key::UserAgent if self.has_open_names => {
                "in one group with the names above it: only a rule ends a group"
            }
            Key::UserAgent if line.value.contains(&b' ') => "read as its first word alone",
            Key::CrawlDelay | Key::RequestRate => match lines::delay_on(line) {
                None => "ignored: not a delay",
                Some(delay) if delay.as_secs() > 120 => {
                    "a very long delay, which the gate keeps in full"
                }
                Some(_) => return None,
            },
            Key::Unenforced => "not enforced: it is no part of RFC 9309",
            _ if line.is_misspelt => {
                "misspelt, and read as it was meant: other crawlers may skip it"
            }
            _ => return None,
        })
    }
}
