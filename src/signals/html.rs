//! Signals in a page's meta tags.

use html5gum::{DefaultEmitter, Token, Tokenizer};

use super::response::{robots_tag, tdm_reservation};
use super::{Signal, SignalSource};

/// How much of a page is looked at, after decompression.
pub const HTML_BYTES: usize = 256 << 10;

/// Tokenizes as a browser does, so text in a script or a comment is not a tag.
pub fn tokens(html: &str) -> impl Iterator<Item = Token> {
    let mut emitter = DefaultEmitter::default();
    emitter.naively_switch_states(true);
    Tokenizer::new_with_emitter(html, emitter).flatten()
}

pub fn in_html(start: &[u8], agent: Option<&str>) -> Vec<Signal> {
    let signal = |token| {
        let Token::StartTag(tag) = token else { return None };
        let attribute = |name: &[u8]| {
            let value = tag.attributes.get(name).filter(|_| tag.name.as_slice() == b"meta")?;
            Some(String::from_utf8_lossy(value))
        };
        let name = attribute(b"name")?.trim().to_ascii_lowercase();
        let content = attribute(b"content")?;
        let is_for_us = name == "robots" || agent.is_some_and(|it| it.eq_ignore_ascii_case(&name));
        let reserves = match name.as_str() {
            "tdm-reservation" => tdm_reservation(&content).into_iter().collect(),
            _ if is_for_us => robots_tag(&content, agent),
            _ => return None,
        };
        let text = format!("<meta name=\"{name}\" content=\"{content}\">");
        Some(Signal::new(SignalSource::Meta, text, reserves))
    };
    let mut signals: Vec<_> =
        tokens(&encoding_rs::UTF_8.decode(start).0).filter_map(signal).collect();
    signals.dedup();
    signals
}
