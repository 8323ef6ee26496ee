//! Where a fleet's Redis or Valkey is.

use std::fmt;
use std::str::FromStr;

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

use crate::target::Host;

/// `redis://[user:password@]host[:port][/db]`, or `redis+sentinel://[user:password@]host,host/primary[/db]`.
/// `rediss` means TLS. It prints without its credentials.
#[derive(Clone, PartialEq)]
pub struct ClusterUrl {
    pub is_secure: bool,
    /// With its `@`, or empty.
    user_info: String,
    /// The server, or the Sentinels.
    pub addresses: Vec<String>,
    /// The name that Sentinel knows the primary by.
    pub primary: Option<String>,
    database: u32,
}

super::values::serde_as_text!(ClusterUrl);

impl ClusterUrl {
    fn scheme(&self) -> &str {
        if self.is_secure { "rediss" } else { "redis" }
    }

    pub fn for_server(&self, address: &str) -> String {
        format!("{}://{}{address}/{}", self.scheme(), self.user_info, self.database)
    }

    pub fn for_sentinel(&self, address: &str, password: Option<&str>) -> String {
        let user_info =
            password.map(|it| format!(":{}@", utf8_percent_encode(it, NON_ALPHANUMERIC)));
        format!("{}://{}{address}", self.scheme(), user_info.unwrap_or_default())
    }
}

impl FromStr for ClusterUrl {
    type Err = &'static str;

    // No message quotes the text, which may hold a password.
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const WRONG: &str = "write it like \"redis://:password@host:6379\", or \"redis+sentinel://host1:26379,host2:26379/mymaster\"";
        let (scheme, rest) = text.trim().split_once("://").ok_or(WRONG)?;
        let scheme = scheme.to_lowercase().replace("valkey", "redis");
        let (scheme, has_sentinel) =
            scheme.strip_suffix("+sentinel").map_or((&*scheme, false), |scheme| (scheme, true));
        let is_secure = ["redis", "rediss"].iter().position(|&it| it == scheme).ok_or(WRONG)? == 1;
        let (user_info, rest) = rest.split_at(rest.rfind('@').map_or(0, |at| at + 1));
        let mut parts = rest.trim_end_matches('/').split('/');
        let default_port = if has_sentinel { 26379 } else { 6379 };
        let mut addresses = Vec::new();
        for text in parts.next().unwrap_or_default().split(',') {
            let (host, port) = Host::with_port(text).map_err(|_| WRONG)?;
            addresses.push(format!("{host}:{}", port.unwrap_or(default_port)));
        }
        let primary =
            has_sentinel.then(|| parts.next().map(String::from).ok_or(WRONG)).transpose()?;
        let database = parts.next().map_or(Ok(0), str::parse).map_err(|_| WRONG)?;
        if parts.next().is_some() || addresses.len() > 1 && !has_sentinel {
            return Err(WRONG);
        }
        // People paste passwords without escaping them.
        let user_info = user_info.replace('/', "%2F").replace('#', "%23").replace('?', "%3F");
        Ok(Self { is_secure, user_info, addresses, primary, database })
    }
}

impl fmt::Display for ClusterUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (sentinel, primary) =
            self.primary.as_ref().map(|name| ("+sentinel", format!("/{name}"))).unwrap_or_default();
        let addresses = self.addresses.join(",");
        write!(f, "{}{sentinel}://{addresses}{primary}/{}", self.scheme(), self.database)
    }
}

impl fmt::Debug for ClusterUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
