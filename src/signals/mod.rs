//! What a site says its pages may be used for. All of this is pure.

mod html;
mod response;
mod robots_txt;
mod tdm_rep;

use serde::{Deserialize, Serialize};

pub use html::{HTML_BYTES, in_html, tokens};
pub use response::in_fields;
pub use robots_txt::{all_in_robots_txt, in_robots_txt};
pub use tdm_rep::TdmRep;

use crate::config::{Purpose, Purposes};
use crate::robots::Citation;

#[cfg(test)]
mod tests;

/// A site can write a line of any length, and each request's record repeats it.
const MAX_TEXT_BYTES: usize = 300;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Signal {
    /// As in `Content-Signal: ai-train=no`.
    pub text: String,
    pub place: SignalSource,
    /// In robots.txt.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub line: Option<u32>,
    /// Empty for a signal that allows, or only informs.
    pub reserves: Purposes,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum SignalSource {
    #[serde(rename = "robots.txt")]
    RobotsTxt,
    #[serde(rename = "tdmrep.json")]
    TdmRep,
    #[serde(rename = "header")]
    Header,
    #[serde(rename = "meta")]
    Meta,
}

impl Signal {
    fn new(
        place: SignalSource,
        mut text: String,
        reserves: impl IntoIterator<Item = Purpose>,
    ) -> Self {
        text.truncate(text.floor_char_boundary(MAX_TEXT_BYTES));
        Self { text, place, line: None, reserves: reserves.into_iter().collect() }
    }

    fn on_line(line: u32, text: String, reserves: impl IntoIterator<Item = Purpose>) -> Self {
        Self { line: Some(line), ..Self::new(SignalSource::RobotsTxt, text, reserves) }
    }

    /// The first signal that reserves any of these purposes. No other signal can override it.
    pub fn first_against(signals: &[Self], purposes: Purposes) -> Option<&Self> {
        signals.iter().find(|signal| !signal.reserves.shared_with(purposes).is_empty())
    }

    /// Its line is zero if it is not in robots.txt.
    pub fn citation(&self) -> Citation {
        Citation { rule: self.text.clone(), line: self.line.unwrap_or_default() }
    }

    /// Where it was found, in words.
    pub fn whereabouts(&self) -> String {
        let line = self.line.unwrap_or_default();
        match self.place {
            SignalSource::RobotsTxt => format!("robots.txt, line {line}"),
            SignalSource::TdmRep => "/.well-known/tdmrep.json".into(),
            SignalSource::Header => "a response header".into(),
            SignalSource::Meta => "a meta tag of the page".into(),
        }
    }
}

/// What an IETF aipref statement says no to. It is an RFC 9651 dictionary.
fn content_usage(statement: &str) -> Vec<Purpose> {
    let dictionary: sfv::Dictionary = sfv::Parser::new(statement).parse().unwrap_or_default();
    let says_no = |key: &str| {
        let Some(sfv::ListEntry::Item(item)) = dictionary.get(key) else { return false };
        item.bare_item.as_token().is_some_and(|token| token.as_str() == "n")
    };
    let keys =
        [("train-ai", Purpose::AiTrain), ("ai-use", Purpose::AiInput), ("search", Purpose::Search)];
    keys.into_iter().filter(|(key, _)| says_no(key)).map(|(_, purpose)| purpose).collect()
}
