//! The one canonical form of a URL, which policy, pacing and dialling all use.

mod domain;
mod mask;
mod origin;
mod pattern;
mod search;
mod typed;

use std::borrow::Cow;
use std::fmt;

use hyper::Uri;
use hyper::header::HeaderValue;
use hyper::http::uri::PathAndQuery;
use percent_encoding::{AsciiSet, CONTROLS, percent_encode, utf8_percent_encode};

pub use domain::{is_public_suffix, is_under, registrable, site_name, with_parents};
pub use mask::is_masked;
pub use origin::{Host, Origin, Scheme};
pub use pattern::{Pattern, Spelling, Subject, spell_pattern};
pub use typed::{SearchText, readable};

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum BadTarget {
    #[error("the URL must start with http:// or https://")]
    Scheme,
    #[error("the host is not a valid name or address")]
    Host,
    #[error("the port is not a number from 1 to 65535")]
    Port,
    #[error("the path is not valid, or is too long")]
    Path,
}

/// What a request asks for. Dot segments are resolved and the fragment is gone;
/// every other byte of the path and query is as the client sent it.
#[derive(Debug, Clone, PartialEq)]
pub struct Target {
    pub origin: Origin,
    path: PathAndQuery,
}

/// What a typed URL may hold and a request line may not.
pub const NOT_ON_THE_WIRE: &AsciiSet = &CONTROLS.add(b' ').add(b'"').add(b'<').add(b'>').add(b'`');

impl Target {
    pub fn new(origin: Origin, sent: Option<&PathAndQuery>) -> Result<Self, BadTarget> {
        // An empty path reads as "/", but does not compare equal to it.
        let Some(sent) = sent.filter(|sent| sent.as_str() != "/") else {
            return Ok(Self { origin, path: PathAndQuery::from_static("/") });
        };
        let path = match without_dot_segments(sent.path()) {
            Cow::Borrowed(path) if sent.as_str().starts_with(path) && path != "*" => sent.clone(),
            path if path.starts_with('/') => {
                let query = sent.query().map(|query| format!("?{query}")).unwrap_or_default();
                format!("{path}{query}").try_into().map_err(|_| BadTarget::Path)?
            }
            _ => return Err(BadTarget::Path),
        };
        Ok(Self { origin, path })
    }

    /// From the absolute form that a client sends to a proxy.
    pub fn from_uri(uri: &Uri) -> Result<Self, BadTarget> {
        let scheme = uri.scheme_str().ok_or(BadTarget::Scheme)?.parse()?;
        let authority = uri.authority().ok_or(BadTarget::Host)?.as_str();
        Self::new(Origin::parse(scheme, authority)?, uri.path_and_query())
    }

    /// From a URL as a person types it, with spaces or Unicode.
    pub fn parse(url: &str) -> Result<Self, BadTarget> {
        let (scheme, rest) = url.trim().split_once("://").ok_or(BadTarget::Scheme)?;
        let (authority, path) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
        let origin = Origin::parse(scheme.parse()?, authority)?;
        let slash = if path.starts_with('/') { "" } else { "/" };
        let path = format!("{slash}{}", utf8_percent_encode(path, NOT_ON_THE_WIRE));
        Self::new(origin, Some(&path.try_into().map_err(|_| BadTarget::Path)?))
    }

    pub fn robots_txt(origin: Origin) -> Self {
        Self::at(origin, "/robots.txt")
    }

    pub fn at(origin: Origin, path: &'static str) -> Self {
        Self { origin, path: PathAndQuery::from_static(path) }
    }

    /// Where a link or a redirect on this page leads.
    pub fn join(&self, reference: &str) -> Result<Self, BadTarget> {
        let base = url::Url::parse(&self.to_string()).map_err(|_| BadTarget::Host)?;
        Self::parse(base.join(reference).map_err(|_| BadTarget::Host)?.as_str())
    }

    /// Where a `Location` header leads. Its bytes need not be UTF-8, and the site wants them back as they are.
    pub fn join_header(&self, location: &HeaderValue) -> Result<Self, BadTarget> {
        self.join(&percent_encode(location.as_bytes(), CONTROLS).to_string())
    }

    pub fn path_and_query(&self) -> &PathAndQuery {
        &self.path
    }

    pub fn is_robots_txt(&self) -> bool {
        self.path.as_str() == "/robots.txt"
    }

    /// The URL with the values of credentials masked, fit to be written down.
    pub fn masked(&self) -> String {
        [self.origin.as_str(), &mask::credentials(self.path.as_str())].concat()
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.origin, self.path.as_str())
    }
}

/// RFC 3986 5.2.4, with `%2e` read as a dot, as servers read it.
fn without_dot_segments(path: &str) -> Cow<'_, str> {
    let dots = |segment: &str| {
        let is_any = |forms: &[&str]| forms.iter().any(|form| segment.eq_ignore_ascii_case(form));
        match segment.as_bytes().first() {
            Some(b'.' | b'%') if is_any(&[".", "%2e"]) => 1,
            Some(b'.' | b'%') if is_any(&["..", ".%2e", "%2e.", "%2e%2e"]) => 2,
            _ => 0,
        }
    };
    if !path.contains("/.") && !path.contains("/%") {
        return path.into();
    }
    let mut kept = Vec::new();
    let mut segments = path.split('/').skip(1).peekable();
    while let Some(segment) = segments.next() {
        match dots(segment) {
            0 => {
                kept.push(segment);
                continue;
            }
            1 => {}
            _ => drop(kept.pop()),
        }
        if segments.peek().is_none() {
            kept.push("");
        }
    }
    format!("/{}", kept.join("/")).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_gives_one_target() {
        for (typed, canonical) in [
            ("http://SITE.test:80/a/../%7Eb?q=1#frag", "http://site.test/%7Eb?q=1"),
            ("HTTPS://user:pw@site.test.:443", "https://site.test/"),
            ("http://site.test?q=/../x", "http://site.test/?q=/../x"),
            ("http://site.test:8080/a/%2E%2e/b/.", "http://site.test:8080/b/"),
            ("http://site.test/../..//a/.b/", "http://site.test//a/.b/"),
            ("http://Bücher.test/a b", "http://xn--bcher-kva.test/a%20b"),
            ("http://0x7f.1/", "http://127.0.0.1/"),
            ("http://2130706433:/", "http://127.0.0.1/"),
            ("http://[::ffff:7f00:1]/", "http://127.0.0.1/"),
            ("http://[0:0::1]:81/", "http://[::1]:81/"),
        ] {
            assert_eq!(Target::parse(typed).unwrap().to_string(), canonical);
        }
    }

    #[test]
    fn a_request_line_with_no_path_asks_for_the_root() {
        for (sent, canonical) in [("http://a.test", "/"), ("http://a.test?q", "/?q")] {
            let target = Target::from_uri(&sent.parse().unwrap()).unwrap();
            assert_eq!(target.path_and_query().as_str(), canonical);
        }
    }

    #[test]
    fn a_bad_url_names_its_bad_part() {
        for (typed, fault) in [
            ("site.test/a", BadTarget::Scheme),
            ("ftp://site.test/", BadTarget::Scheme),
            ("http:///a", BadTarget::Host),
            ("http://a..test/", BadTarget::Host),
            ("http://a'b.test/", BadTarget::Host),
            ("http://site.test:0/", BadTarget::Port),
            ("http://site.test:65536/", BadTarget::Port),
        ] {
            assert_eq!(Target::parse(typed), Err(fault), "{typed}");
        }
    }
}
