//! One record in full, with the robots.txt that was in force then.

use std::fmt;

use serde::Serialize;
use serde_json::Value;

use crate::journal::Reader;
use crate::robots::RobotsTxt;
use crate::store::{History, StateDir};
use crate::util::text::printable;

/// A longer file is shown only around the lines that matter.
const SHOWN_WHOLE: usize = 60;
const CONTEXT: usize = 6;

#[derive(Debug, Serialize)]
pub struct RecordDetail {
    #[serde(flatten)]
    pub record: serde_json::Map<String, Value>,
    #[serde(skip)]
    pub host: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub robots_txt: Option<Vec<QuotedLine>>,
}

#[derive(Debug, Serialize)]
pub struct QuotedLine {
    pub number: usize,
    pub text: String,
    pub decided: bool,
    /// Whether lines before it are left out.
    pub follows_gap: bool,
}

impl RecordDetail {
    /// The one record that `reader` finds.
    pub(super) fn find(mut reader: Reader, states: &[StateDir]) -> anyhow::Result<Option<Self>> {
        let mut found = None;
        reader.read(|record, line| {
            let fields = serde_json::from_slice(line)?;
            found = Some((
                fields,
                record.host().to_owned(),
                record.robots_sha256.to_string(),
                record.line,
            ));
            Ok(())
        })?;
        let Some((record, host, sha256, line)) = found else { return Ok(None) };
        let body = History::open(states)?.robots_file(&sha256)?;
        let robots_txt = body.map(|body| excerpt(&RobotsTxt::parse(body), line));
        Ok(Some(Self { record, host, robots_txt }))
    }

    /// As `log ID` prints it.
    pub fn printed(&self, as_json: bool) -> String {
        match as_json {
            true => serde_json::to_string(self).expect("plain data") + "\n",
            false => self.to_string(),
        }
    }

    pub fn field(&self, name: &str) -> String {
        match self.record.get(name) {
            Some(Value::String(text)) => printable(text).into(),
            other => other.map(Value::to_string).unwrap_or_default(),
        }
    }

    pub fn fields(&self) -> impl Iterator<Item = (&String, String)> {
        self.record.keys().map(|name| (name, self.field(name)))
    }
}

fn excerpt(file: &RobotsTxt, deciding: Option<u32>) -> Vec<QuotedLine> {
    let is_short = file.lines().nth(SHOWN_WHOLE).is_none();
    let heading = deciding.map(|line| file.names_above(line)).unwrap_or_default();
    let is_shown = |number: usize| {
        let Some(line) = deciding else { return number <= SHOWN_WHOLE };
        is_short || number.abs_diff(line as usize) <= CONTEXT || heading.contains(&(number as u32))
    };
    let shown = (1..).zip(file.lines()).filter(|&(number, _)| is_shown(number));
    let quoted = |(number, text): (usize, String)| QuotedLine {
        number,
        text: printable(&text.replace('\t', " ")).into(),
        decided: deciding == Some(number as u32),
        follows_gap: number > 1 && !is_shown(number - 1),
    };
    shown.map(quoted).collect()
}

impl fmt::Display for RecordDetail {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.fields().try_for_each(|(name, value)| writeln!(f, "{name:15} {value}"))?;
        let Some(lines) = &self.robots_txt else { return Ok(()) };
        writeln!(f, "\nrobots.txt as it was then:")?;
        lines.iter().try_for_each(|line| {
            let gap = if line.follows_gap { "      ...\n" } else { "" };
            let mark = if line.decided { '>' } else { ' ' };
            writeln!(f, "{gap}{mark} {:>5}  {}", line.number, line.text)
        })
    }
}
