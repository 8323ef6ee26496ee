//! Scheme, host and port.

use std::fmt::{self, Write};
use std::hash::{Hash, Hasher};
use std::net::IpAddr;
use std::str::FromStr;
use std::sync::Arc;

use memchr::memrchr;

use super::BadTarget;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Scheme {
    Http,
    Https,
}

impl Scheme {
    fn prefix(self) -> &'static str {
        match self {
            Self::Http => "http://",
            Self::Https => "https://",
        }
    }

    fn default_port(self) -> u16 {
        match self {
            Self::Http => 80,
            Self::Https => 443,
        }
    }
}

impl From<Scheme> for hyper::http::uri::Scheme {
    fn from(scheme: Scheme) -> Self {
        match scheme {
            Scheme::Http => Self::HTTP,
            Scheme::Https => Self::HTTPS,
        }
    }
}

impl FromStr for Scheme {
    type Err = BadTarget;

    fn from_str(text: &str) -> Result<Self, BadTarget> {
        if text.eq_ignore_ascii_case("http") {
            Ok(Self::Http)
        } else if text.eq_ignore_ascii_case("https") {
            Ok(Self::Https)
        } else {
            Err(BadTarget::Scheme)
        }
    }
}

/// A name in lower-case ASCII with no trailing dot, or an address in its usual spelling.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Host {
    text: String,
    address: Option<IpAddr>,
}

impl Host {
    /// As it stands in a URL: an IPv6 address has its brackets.
    pub fn as_str(&self) -> &str {
        &self.text
    }

    /// As it stands in a certificate or a SOCKS request.
    pub fn unbracketed(&self) -> &str {
        self.text.trim_matches(['[', ']'])
    }

    pub fn address(&self) -> Option<IpAddr> {
        self.address
    }

    /// Its registrable domain. An address has none.
    pub fn domain(&self) -> Option<&str> {
        self.address.is_none().then(|| super::domain::registrable(&self.text))
    }

    /// Reads `[user@]host[:port]`.
    pub fn with_port(authority: &str) -> Result<(Self, Option<u16>), BadTarget> {
        let authority = &authority[memrchr(b'@', authority.as_bytes()).map_or(0, |at| at + 1)..];
        let colon = memrchr(b':', authority.as_bytes()).filter(|_| !authority.ends_with(']'));
        match colon.map(|at| (&authority[..at], &authority[at + 1..])) {
            None => Ok((authority.parse()?, None)),
            Some((host, "")) => Ok((host.parse()?, None)),
            Some((host, port)) => {
                let port = port.parse().ok().filter(|&port| port != 0).ok_or(BadTarget::Port)?;
                Ok((host.parse()?, Some(port)))
            }
        }
    }
}

impl From<IpAddr> for Host {
    fn from(address: IpAddr) -> Self {
        let address = address.to_canonical();
        let text = if address.is_ipv4() { address.to_string() } else { format!("[{address}]") };
        Self { text, address: Some(address) }
    }
}

const MAX_NAME_BYTES: usize = 253;
const MAX_LABEL: usize = 63;

fn is_label(label: &[u8]) -> bool {
    (1..=MAX_LABEL).contains(&label.len())
        && label.iter().all(|b| b.is_ascii_alphanumeric() || matches!(b, b'-' | b'_'))
}

impl FromStr for Host {
    type Err = BadTarget;

    fn from_str(text: &str) -> Result<Self, BadTarget> {
        let mut name = match url::Host::parse(text) {
            Ok(url::Host::Domain(name)) => name,
            Ok(url::Host::Ipv4(address)) => return Ok(IpAddr::from(address).into()),
            Ok(url::Host::Ipv6(address)) => return Ok(IpAddr::from(address).into()),
            Err(_) => return text.parse::<IpAddr>().map(Self::from).map_err(|_| BadTarget::Host),
        };
        if name.ends_with('.') {
            name.pop();
        }
        if name.len() > MAX_NAME_BYTES || !name.as_bytes().split(|&b| b == b'.').all(is_label) {
            return Err(BadTarget::Host);
        }
        Ok(Self { text: name, address: None })
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

/// What one robots.txt governs. Cheap to clone.
#[derive(Debug, Clone)]
pub struct Origin(Arc<Parts>);

#[derive(Debug)]
struct Parts {
    text: String,
    scheme: Scheme,
    host: Host,
    port: u16,
}

impl Origin {
    pub fn new(scheme: Scheme, host: Host, port: u16) -> Self {
        let mut text = [scheme.prefix(), host.as_str()].concat();
        if port != scheme.default_port() {
            _ = write!(text, ":{port}");
        }
        Self(Arc::new(Parts { text, scheme, host, port }))
    }

    pub fn parse(scheme: Scheme, authority: &str) -> Result<Self, BadTarget> {
        let (host, port) = Host::with_port(authority)?;
        Ok(Self::new(scheme, host, port.unwrap_or(scheme.default_port())))
    }

    pub fn as_str(&self) -> &str {
        &self.0.text
    }

    /// The value of the `Host` header.
    pub fn authority(&self) -> &str {
        &self.0.text[self.0.scheme.prefix().len()..]
    }

    pub fn scheme(&self) -> Scheme {
        self.0.scheme
    }

    pub fn host(&self) -> &Host {
        &self.0.host
    }

    pub fn port(&self) -> u16 {
        self.0.port
    }
}

impl PartialEq for Origin {
    fn eq(&self, other: &Self) -> bool {
        self.as_str() == other.as_str()
    }
}

impl Eq for Origin {}

impl Hash for Origin {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.as_str().hash(state);
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}
