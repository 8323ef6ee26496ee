//! Signals in a page's meta tags.

use html5gum::{DefaultEmitter, Token, Tokenizer};

use super::response::{robots_tag, tdm_reservation};
use super::{Signal, SignalSource};

/// How much of a page is looked at, after decompression.
pub const HTML_BYTES: usize = 256 << 10;

/// As a browser reads them: what stands in a script or a comment is not a tag.
pub fn tokens(html: &str) -> impl Iterator<Item = Token> {
    let mut emitter = DefaultEmitter::default();
    emitter.naively_switch_states(true);
    Tokenizer::new_with_emitter(html, emitter).flatten()
}

pub fn in_html(start: &[u8], agent: Option<&str>) -> Vec<Signal> {
    let signal = |token| {
        let Token::StartTag(tag) = token else { return None };
        let attribute = |name: &[u8]| {
            Some(
                String::from_utf8_lossy(
                    tag.attributes.get(name).filter(|_| tag.name.as_slice() == b"meta")?,
                )
                .into_owned(),
            )
        };
        let (name, content) =
            (attribute(b"name")?.trim().to_ascii_lowercase(), attribute(b"content")?);
        let reserves = match name.as_str() {
            "tdm-reservation" => tdm_reservation(&content).into_iter().collect(),
            name if name == "robots"
                || agent.is_some_and(|agent| agent.eq_ignore_ascii_case(name)) =>
            {
                robots_tag(&content, agent)
            }
            _ => return None,
        };
        Some(Signal::new(
            SignalSource::Meta,
            format!("<meta name=\"{name}\" content=\"{content}\">"),
            reserves,
        ))
    };
    let mut signals: Vec<_> =
        tokens(&encoding_rs::UTF_8.decode(start).0).filter_map(signal).collect();
    signals.dedup();
    signals
}
