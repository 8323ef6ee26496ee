//! Matches what a person types or pastes into a search box against hosts and URLs.

use std::borrow::Cow;

use percent_encoding::percent_decode_str;
use url::quirks::domain_to_unicode;

use super::Target;

#[derive(Debug, Clone)]
pub struct SearchText(String);

impl SearchText {
    /// For part of a host and port. Of a whole URL, only those count.
    pub fn for_hosts(typed: &str) -> Self {
        let authority = authority(typed.trim().trim_start_matches('*'));
        let authority = authority.rsplit('@').next().unwrap_or_default();
        Self(readable(authority.trim_end_matches('.')).into())
    }

    /// For part of a URL. A whole URL is spelled and masked as the journal would have it.
    pub fn for_urls(typed: &str) -> Self {
        let canonical = Target::parse(typed.trim()).map(|it| it.masked());
        Self(readable(canonical.as_deref().unwrap_or(typed.trim())).into())
    }

    pub fn is_in(&self, text: &str) -> bool {
        text.contains(&self.0) || readable(text).contains(&self.0)
    }

    pub fn is_in_authority_of(&self, url: &str) -> bool {
        let authority = authority(url);
        let has_port = authority.rsplit(']').next().is_some_and(|it| it.contains(':'));
        let usual_port = if url.starts_with("http:") { 80 } else { 443 };
        self.is_in(authority)
            || !has_port
                && self.0.ends_with(|c: char| c.is_ascii_digit())
                && self.is_in(&format!("{authority}:{usual_port}"))
    }

    /// For a host whose ports are not known.
    pub fn is_in_host(&self, host: &str) -> bool {
        let name = self
            .0
            .rsplit_once(':')
            .filter(|(name, port)| !name.is_empty() && port.parse::<u16>().is_ok());
        Self(name.map_or(&*self.0, |it| it.0).into()).is_in(host)
    }
}

fn authority(url: &str) -> &str {
    let rest = url.split_once("://").map_or(url, |(_, rest)| rest);
    rest.split(['/', '?', '#']).next().unwrap_or_default()
}

/// As a browser's address bar shows it, in lower case.
pub fn readable(text: &str) -> Cow<'_, str> {
    let is_plain = |byte: u8| byte.is_ascii() && byte != b'%' && !byte.is_ascii_uppercase();
    if text.bytes().all(is_plain) && !text.contains("xn--") {
        return text.into();
    }
    let text = percent_decode_str(text).decode_utf8_lossy().to_lowercase();
    let labels = authority(&text).split(['.', ':']).filter(|it| it.starts_with("xn--"));
    let decoded = labels.fold(text.clone(), |text, label| match domain_to_unicode(label) {
        name if name.is_empty() || name.contains('\u{fffd}') => text,
        name => text.replacen(label, &name, 1),
    });
    decoded.into()
}

#[cfg(test)]
mod tests {
    use super::*;

    const URL: &str = "https://shop.xn--mnchen-3ya.test:8443/Gr%C3%BCn/a?token=***";

    #[test]
    fn a_host_is_found_however_it_is_typed() {
        let is_found = |typed| SearchText::for_hosts(typed).is_in_authority_of(URL);
        let pasted = "https://me:pw@shop.münchen.test:8443/x?y";
        let found = [
            " SHOP ",
            "MÜNCH",
            "xn--mnchen-3ya",
            "xn--mn",
            "8443",
            "test:8443",
            pasted,
            "*.münchen.test.",
        ];
        assert_eq!(found.map(is_found), [true; 8]);
        assert_eq!(["grün", "test:8444", "https://other.test/shop"].map(is_found), [false; 3]);
        let has_443 = |url| SearchText::for_hosts(":443").is_in_authority_of(url);
        assert_eq!(["https://a.test/", "http://a.test/", URL].map(has_443), [true, false, false]);
    }

    #[test]
    fn a_url_is_found_however_it_is_typed() {
        let is_found = |typed| SearchText::for_urls(typed).is_in(URL);
        let pasted = "https://shop.münchen.test:8443/Grün/a?token=secret#top";
        assert_eq!(["/grün/", "gr%c3%bcn", "münchen.test:8443/G", pasted].map(is_found), [true; 4]);
        assert!(!is_found("/grün/b"));
    }
}
