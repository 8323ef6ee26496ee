//! Path patterns as robots.txt writes them (RFC 9309 2.2.2 and 2.2.3).
//!
//! A pattern and a path are both brought to one spelling, and then compared byte for byte.
//! In that spelling a bare `*` or `$` is always an operator, as a literal one is encoded.

use std::borrow::Cow;

use memchr::{memchr, memmem};

use super::search::Places;

fn is_unreserved(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'.' | b'_' | b'~')
}

/// Whether a byte stands for itself in the common spelling: the unreserved, and `!&'()+,/:;=?@`.
fn is_literal(byte: u8) -> bool {
    let within = |first: u8, last: u8| byte.wrapping_sub(first) <= last - first;
    (within(b'&', b';') & (byte != b'*'))
        | within(b'?', b'Z')
        | within(b'a', b'z')
        | (byte == b'!')
        | (byte == b'=')
        | (byte == b'_')
        | (byte == b'~')
}

#[derive(Clone, Copy, PartialEq)]
enum Input {
    Path,
    /// A path whose query has `: / ? @` decoded, as clients send those either way.
    LoosePath,
    Pattern,
}

fn spell(text: &[u8], input: Input, out: &mut Vec<u8>) {
    let hex = |at: usize| char::from(*text.get(at)?).to_digit(16);
    let loose_from = memchr(b'?', text).filter(|_| input != Input::Path).unwrap_or(usize::MAX);
    let mut at = 0;
    loop {
        let run = text[at..].iter().take_while(|&&byte| is_literal(byte)).count();
        out.extend_from_slice(&text[at..at + run]);
        at += run;
        let Some(&(mut byte)) = text.get(at) else { return };
        let bare = match (byte, hex(at + 1), hex(at + 2)) {
            (b'%', Some(high), Some(low)) => {
                byte = (high * 16 + low) as u8;
                at += 2;
                is_unreserved(byte) || at > loose_from && matches!(byte, b':' | b'/' | b'?' | b'@')
            }
            (b'*', ..) => input == Input::Pattern,
            (b'$', ..) => input == Input::Pattern && at + 1 == text.len(),
            _ => false,
        };
        if bare {
            out.push(byte);
        } else {
            out.extend_from_slice(percent_encoding::percent_encode_byte(byte).as_bytes());
        }
        at += 1;
    }
}

/// Appends the common spelling of a pattern to `out`.
pub fn spell_pattern(written: &[u8], out: &mut Vec<u8>) {
    let body = written.strip_suffix(b"$").unwrap_or(written);
    if body.iter().any(|&byte| !is_literal(byte) && byte != b'*') {
        spell(written, Input::Pattern, out);
    } else {
        out.extend_from_slice(written);
    }
}

/// A path and query in the common spelling.
pub struct Spelling<'a> {
    exact: Cow<'a, [u8]>,
    /// What a pattern with a `?` is compared to, if that differs.
    loose: Option<Vec<u8>>,
    /// False guarantees that the path has no `//`.
    pub is_unusual: bool,
}

impl<'a> Spelling<'a> {
    pub fn of(path_and_query: &'a [u8]) -> Self {
        let is_unusual =
            |&[first, next]: &[u8; 2]| !is_literal(next) | (first == b'/') & (next == b'/');
        // With no early exit, this compiles to vector instructions.
        let has_unusual =
            path_and_query.array_windows().fold(false, |any, pair| any | is_unusual(pair));
        if path_and_query.starts_with(b"/") && !has_unusual {
            return Self { exact: path_and_query.into(), loose: None, is_unusual: false };
        }
        let [exact, loose] = [Input::Path, Input::LoosePath].map(|input| {
            let mut out = Vec::with_capacity(path_and_query.len() + 8);
            spell(path_and_query, input, &mut out);
            out
        });
        Self { loose: (loose != exact).then_some(loose), exact: exact.into(), is_unusual: true }
    }

    pub fn exact(&self) -> &[u8] {
        &self.exact
    }

    pub fn loose(&self) -> Option<&[u8]> {
        self.loose.as_deref()
    }
}

/// Up to this length, a naive search is quicker than setting up `memmem`.
const SHORT_PATH: usize = 128;

/// A spelled path that patterns are tried on.
pub struct Subject<'a> {
    path: &'a [u8],
    /// How many bytes may still be searched the plain way, which is quicker for ordinary input.
    allowance: usize,
    places: Option<Places>,
}

impl<'a> Subject<'a> {
    pub fn new(path: &'a [u8]) -> Self {
        Self { path, allowance: 64 << 10, places: None }
    }

    /// Whether a spelled pattern matches from the first byte.
    pub fn matches(&mut self, pattern: &[u8]) -> bool {
        let (pattern, to_the_end) =
            pattern.strip_suffix(b"$").map_or((pattern, false), |p| (p, true));
        let mut pieces = pattern.split(|&byte| byte == b'*');
        let Some(first) = pieces.next().filter(|first| self.path.starts_with(first)) else {
            return false;
        };
        let mut at = first.len();
        let mut end = self.path.len();
        if to_the_end {
            let Some(last) = pieces.next_back() else { return at == end };
            let Some(before) = self.path.strip_suffix(last) else { return false };
            end = before.len();
        }
        // The leftmost place for each piece leaves the most room for the others: no backtracking.
        for piece in pieces {
            let Some(found) = self.find(piece, at) else { return false };
            at = found + piece.len();
        }
        at <= end
    }

    fn find(&mut self, piece: &[u8], from: usize) -> Option<usize> {
        self.allowance = self.allowance.saturating_sub(self.path.len());
        let rest = &self.path[from..];
        let found = match *piece {
            _ if self.allowance == 0 => {
                return self.places.get_or_insert_with(|| Places::of(self.path)).find(piece, from);
            }
            [first, .., last] if rest.len() <= SHORT_PATH => rest
                .windows(piece.len())
                .position(|it| (it[0] == first) & (it[it.len() - 1] == last) && it == piece),
            _ => memmem::find(rest, piece),
        };
        found.map(|at| from + at)
    }
}

/// One pattern by itself, as in the settings.
#[derive(Debug, Clone)]
pub struct Pattern(Vec<u8>);

impl Pattern {
    pub fn new(written: &str) -> Self {
        let mut spelled = Vec::new();
        spell_pattern(written.as_bytes(), &mut spelled);
        Self(spelled)
    }

    /// In the common spelling, which is what the longest match goes by.
    pub fn length(&self) -> usize {
        self.0.len()
    }

    pub fn matches(&self, path: &Spelling) -> bool {
        let loose = path.loose().filter(|_| self.0.contains(&b'?'));
        Subject::new(loose.unwrap_or(path.exact())).matches(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_literal_bytes_are_the_unreserved_and_most_delimiters() {
        for byte in 0..=255 {
            assert_eq!(is_literal(byte), is_unreserved(byte) || b"!&'()+,/:;=?@".contains(&byte));
        }
    }

    #[test]
    fn patterns_match_whatever_the_spelling() {
        for (pattern, path, expected) in [
            ("/x", "/%78", true),
            ("/%7ejo", "/~jo", true),
            ("/grün", "/gr%c3%bcn", true),
            ("/a b|[", "/a%20b%7c%5B", true),
            ("/100%", "/100%25", true),
            ("/a/b", "/a%2Fb", false),
            ("/a%2A", "/a*", true),
            ("/a%2A", "/ab", false),
            ("/a$b", "/a$b", true),
            ("/a%24", "/a", false),
            ("/o?u=http://a", "/o?u=http%3A%2F%2Fa", true),
            ("/o?u=http%3a%2f%2fa", "/o?u=http://a", true),
            ("/*/private", "/o?u=%2Fprivate", false),
            ("/*.pdf$", "/a.pdf/b.pdf", true),
            ("/*.pdf$", "/a.pdf?x", false),
            ("/ab*ba$", "/aba", false),
            ("/$", "/", true),
            ("/X", "/x", false),
        ] {
            let found = Pattern::new(pattern).matches(&Spelling::of(path.as_bytes()));
            assert_eq!(found, expected, "{pattern} against {path}");
        }
    }
}
