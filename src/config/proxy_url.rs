//! The address of another proxy.

use std::fmt;
use std::str::FromStr;

use base64::prelude::*;
use hyper::header::HeaderValue;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};

use crate::target::Host;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum ProxyKind {
    Http,
    Https,
    /// The gate resolves the name.
    Socks5,
    /// The proxy resolves the name.
    Socks5h,
}

const KINDS: [(&str, ProxyKind, u16); 4] = [
    ("http", ProxyKind::Http, 80),
    ("https", ProxyKind::Https, 443),
    ("socks5", ProxyKind::Socks5, 1080),
    ("socks5h", ProxyKind::Socks5h, 1080),
];

/// Prints without its credentials.
#[derive(Clone, PartialEq)]
pub struct ProxyUrl {
    pub kind: ProxyKind,
    pub host: Host,
    pub port: u16,
    /// User name and password.
    pub credentials: Option<(String, String)>,
}

super::values::serde_as_text!(ProxyUrl);

impl ProxyUrl {
    /// The whole URL, for a client's environment.
    pub fn with_credentials(&self) -> String {
        const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');
        let Some((user, password)) = &self.credentials else { return self.to_string() };
        // With no password, Python's requests sends no name and Scrapy fails.
        let password = if password.is_empty() { "x" } else { password };
        let [user, password] = [user, password].map(|part| utf8_percent_encode(part, RESERVED));
        self.to_string().replacen("://", &format!("://{user}:{password}@"), 1)
    }

    /// The value for `Proxy-Authorization`.
    pub fn authorization(&self) -> Option<HeaderValue> {
        let (user, password) = self.credentials.as_ref()?;
        format!("Basic {}", BASE64_STANDARD.encode(format!("{user}:{password}"))).try_into().ok()
    }
}

impl FromStr for ProxyUrl {
    type Err = &'static str;

    // No message quotes the text, which may hold a password.
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (scheme, rest) = text.trim().split_once("://").unwrap_or(("http", text.trim()));
        let &(_, kind, default_port) = KINDS
            .iter()
            .find(|(name, ..)| name.eq_ignore_ascii_case(scheme))
            .ok_or("a proxy's URL starts with http://, https://, socks5:// or socks5h://")?;
        let rest = rest.trim_end_matches('/');
        let (host, port) = Host::with_port(rest)
            .map_err(|_| "a proxy's URL looks like \"http://user:password@proxy.example:8000\"")?;
        let credentials = rest.rsplit_once('@').map(|(user_info, _)| {
            let (user, password) = user_info.split_once(':').unwrap_or((user_info, ""));
            let decode = |part| percent_decode_str(part).decode_utf8_lossy().into_owned();
            (decode(user), decode(password))
        });
        Ok(Self { kind, host, port: port.unwrap_or(default_port), credentials })
    }
}

impl fmt::Display for ProxyUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (scheme, ..) =
            KINDS.iter().find(|(_, kind, _)| *kind == self.kind).ok_or(fmt::Error)?;
        write!(f, "{scheme}://{}:{}", self.host, self.port)
    }
}

impl fmt::Debug for ProxyUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
