//! Signals in a page's meta tags.

use html5gum::{DefaultEmitter, StartTag, State, Token, Tokenizer};
use memchr::memmem;

use super::response::{robots_tag, tdm_reservation};
use super::{Signal, SignalSource};

/// How much of a page is looked at, after decompression.
pub const HTML_BYTES: usize = 256 << 10;

/// Tokenizes as a browser does, so text in a script or a comment is not a tag.
pub fn tokens(html: &str) -> impl Iterator<Item = Token<usize>> {
    let mut emitter = DefaultEmitter::new_with_span();
    emitter.naively_switch_states(true);
    let mut tokenizer = Tokenizer::new_with_emitter(html, emitter);
    std::iter::from_fn(move || {
        let Ok(token) = tokenizer.next()?;
        // SVG's `<title/>` hides nothing, and a scraper that runs no scripts sees into `<noscript>`.
        if matches!(&token, Token::StartTag(it) if it.self_closing || it.name == b"noscript") {
            tokenizer.set_state(State::Data);
        }
        Some(token)
    })
}

fn start_tags(html: &str) -> impl Iterator<Item = StartTag<usize>> {
    tokens(html).filter_map(|token| if let Token::StartTag(tag) = token { Some(tag) } else { None })
}

pub fn in_html(start: &[u8], agent: Option<&str>) -> Vec<Signal> {
    let html = encoding_rs::UTF_8.decode(start).0;
    in_every_tag(&html[..end_of_signals(&html, agent)], agent)
}

pub(super) fn in_every_tag(html: &str, agent: Option<&str>) -> Vec<Signal> {
    let mut signals: Vec<_> = start_tags(html).filter_map(|tag| in_tag(&tag, agent)).collect();
    signals.dedup();
    signals
}

/// An offset after which no tag is a signal. It spares most of a page from the tokenizer.
///
/// A tag reads the same wherever it stands, so each `<meta` can be tried alone. Only the text
/// before it can say whether it is a tag at all, or part of a script or a comment.
pub(super) fn end_of_signals(html: &str, agent: Option<&str>) -> usize {
    let bytes = html.as_bytes();
    let is_meta =
        |&at: &usize| bytes[at..].get(..5).is_some_and(|it| it.eq_ignore_ascii_case(b"<meta"));
    let found = memmem::find_iter(bytes, "<m").chain(memmem::find_iter(bytes, "<M"));
    let mut starts: Vec<_> = found.filter(is_meta).collect();
    starts.sort_unstable();
    // Each is read no further than the next, so that no byte is read twice.
    let limits = starts.iter().skip(1).copied().chain([html.len()]);
    let mut end = 0;
    for (&start, limit) in starts.iter().zip(limits) {
        match start_tags(&html[start..limit]).next() {
            Some(tag) if in_tag(&tag, agent).is_some() => end = start + tag.span.end,
            // It has another `<meta` inside it, and may end anywhere.
            None if limit < html.len() => return html.len(),
            _ => {}
        }
    }
    end
}

fn in_tag(tag: &StartTag<usize>, agent: Option<&str>) -> Option<Signal> {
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
}
