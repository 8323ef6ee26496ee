//! Wording shared by everything that talks to a person.

use std::borrow::Cow;
use std::time::Duration;

/// Escapes whatever could move a terminal's cursor, start a new line or reorder one.
pub fn printable(text: &str) -> Cow<'_, str> {
    let is_unsafe =
        |c: char| c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    // With no early exit, the compiler checks many bytes at once.
    let is_plain_ascii = text.bytes().fold(true, |all, byte| all & matches!(byte, b' '..=b'~'));
    if is_plain_ascii || !text.contains(is_unsafe) {
        return text.into();
    }
    let mut escaped = String::with_capacity(text.len());
    for c in text.chars() {
        if is_unsafe(c) {
            escaped.extend(c.escape_default());
        } else {
            escaped.push(c);
        }
    }
    escaped.into()
}

/// One word for a POSIX shell, whatever it holds.
pub fn shell_word(text: &str) -> String {
    ["'", &text.replace('\'', r"'\''"), "'"].concat()
}

/// A duration to the precision a person wants: `250 ms`, `1.5 s`, `3 h`.
pub fn format_duration(duration: Duration) -> String {
    let seconds = duration.as_secs_f64();
    let (amount, unit) = match duration.as_secs() {
        0 => (duration.subsec_millis().into(), "ms"),
        1..120 => (seconds, "s"),
        120..7200 => (seconds / 60.0, "min"),
        7200..172_800 => (seconds / 3600.0, "h"),
        _ => (seconds / 86_400.0, "days"),
    };
    format!("{} {unit}", (amount * 10.0).round() / 10.0)
}

/// `1,234,567`.
pub fn grouped(number: u64) -> String {
    if number < 1000 {
        number.to_string()
    } else {
        format!("{},{:03}", grouped(number / 1000), number % 1000)
    }
}

pub fn hex(bytes: &[u8]) -> String {
    let digits = bytes.iter().flat_map(|byte| [byte >> 4, byte & 15]);
    digits.map(|it| char::from(b"0123456789abcdef"[usize::from(it)])).collect()
}

pub fn size(bytes: u64) -> String {
    bytesize::ByteSize(bytes).to_string()
}

/// `1 request`, `2 requests`.
pub fn counted(count: u64, noun: &str) -> String {
    format!("{} {noun}{}", grouped(count), if count == 1 { "" } else { "s" })
}

/// An error and its causes on one line.
pub fn with_causes(error: &(dyn std::error::Error + 'static)) -> String {
    let mut causes: Vec<_> =
        std::iter::successors(Some(error), |e| e.source()).map(|e| e.to_string()).collect();
    causes.dedup();
    causes.join(": ")
}

/// The candidate that `word` is most like, if it is like any.
pub fn nearest<'a>(word: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let word = word.to_lowercase();
    let likeness = |candidate: &str| {
        let candidate = candidate.to_lowercase();
        // Of several keys that end in the word, the first is the main one.
        if candidate.ends_with(&format!("_{word}")) {
            return 2.0;
        }
        let contained = candidate.contains(&word) || word.contains(&candidate);
        strsim::normalized_damerau_levenshtein(&word, &candidate) + f64::from(contained) / 2.0
    };
    let similar = candidates.into_iter().filter(|it| !word.is_empty() && likeness(it) > 0.25);
    similar.min_by(|a, b| likeness(b).total_cmp(&likeness(a)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_characters_are_escaped_and_letters_kept() {
        assert_eq!(printable("grün\x1b[2J\n\u{202e}"), r"grün\u{1b}[2J\n\u{202e}");
    }

    #[test]
    fn a_quote_cannot_end_a_shell_word() {
        assert_eq!(shell_word("a';id;'"), r"'a'\'';id;'\'''");
    }

    #[test]
    fn durations_use_the_unit_that_fits() {
        let spans =
            [250, 1500, 600_000, 10_800_000].map(|ms| format_duration(Duration::from_millis(ms)));
        assert_eq!(spans, ["250 ms", "1.5 s", "10 min", "3 h"]);
    }
}
