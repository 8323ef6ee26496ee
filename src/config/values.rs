//! The types of setting values. Each parse error shows how to write the value.

use std::fmt;
use std::marker::PhantomData;
use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;
use std::time::Duration;

use aws_lc_rs::constant_time::verify_slices_are_equal;
use aws_lc_rs::digest::{SHA256, digest};
use hyper::header::{self, HeaderName, HeaderValue};
use ipnet::IpNet;
use jiff::{SpanRelativeTo, civil::Date};
use serde::Deserialize;
use serde::de::value::MapAccessDeserializer;
use serde::de::{Error, MapAccess, Visitor};

use crate::target::{Host, Pattern};

/// Reads a type through `FromStr` and prints it through `Display`. Numbers and dates
/// without quotes reach `FromStr` too, so that the user gets its error message.
macro_rules! serde_as_text {
    ($($type:ty),*) => {$(
        impl<'de> serde::Deserialize<'de> for $type {
            fn deserialize<D: serde::Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
                from.deserialize_any($crate::config::values::Parsed(std::marker::PhantomData))
            }
        }

        impl serde::Serialize for $type {
            fn serialize<S: serde::Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
                to.collect_str(self)
            }
        }
    )*};
}
pub(super) use serde_as_text;

/// Parses inside the visitor, where toml gives an error the line of the value itself.
pub(super) struct Parsed<T>(pub PhantomData<T>);

impl<'de, T: FromStr<Err: fmt::Display>> Visitor<'de> for Parsed<T> {
    type Value = T;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("one value in quotes")
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<T, E> {
        text.parse().map_err(E::custom)
    }

    fn visit_i64<E: Error>(self, number: i64) -> Result<T, E> {
        self.visit_str(&number.to_string())
    }

    fn visit_f64<E: Error>(self, number: f64) -> Result<T, E> {
        self.visit_str(&number.to_string())
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<T, A::Error> {
        let date = toml::value::Datetime::deserialize(MapAccessDeserializer::new(map));
        let date = date.map_err(|_| Error::custom("expected one value in quotes"))?;
        self.visit_str(&date.to_string())
    }
}

serde_as_text!(ConfigDuration, Listen, Range, Address, HostName, HostPattern, PathPattern);
serde_as_text!(Size, Bandwidth, Day, UserAgent, AgentName, FieldName, Secret);

/// Prints a wrapper as its first field.
macro_rules! display_as_inner {
    ($($type:ty),*) => {$(
        impl fmt::Display for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Display::fmt(&self.0, f)
            }
        }
    )*};
}

display_as_inner!(Listen, Range, Address, HostName, HostPattern, PathPattern);
display_as_inner!(Day, UserAgent, AgentName, FieldName);

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct ConfigDuration(pub Duration);

impl ConfigDuration {
    pub const fn seconds(seconds: u64) -> Self {
        Self(Duration::from_secs(seconds))
    }
}

impl FromStr for ConfigDuration {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        match text.parse::<f64>() {
            Ok(0.0) => return Ok(Self::seconds(0)),
            Ok(1e-9..1e9) => {
                return Err(format!("`{text}` has no unit: write \"{text}s\" for seconds"));
            }
            _ => {}
        }
        let wrong =
            || format!("`{text}` is not a duration: write it like \"250ms\", \"2s\" or \"1h\"");
        let span: jiff::Span = text.to_lowercase().parse().map_err(|_| wrong())?;
        match span.to_duration(SpanRelativeTo::days_are_24_hours()).and_then(Duration::try_from) {
            Ok(duration) if duration.as_secs() <= u32::MAX.into() => Ok(Self(duration)),
            _ => Err(wrong()),
        }
    }
}

impl fmt::Display for ConfigDuration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0.as_secs() > 86_400 && self.0.as_nanos().is_multiple_of(86_400_000_000_000) {
            return write!(f, "{}d", self.0.as_secs() / 86_400);
        }
        write!(f, "{:#}", jiff::SignedDuration::try_from(self.0).map_err(|_| fmt::Error)?)
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Size(pub u64);

impl FromStr for Size {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.trim().parse::<bytesize::ByteSize>() {
            Ok(size) if text.contains(char::is_alphabetic) => Ok(Self(size.0)),
            _ => Err(format!(
                "`{text}` is not a size with a unit: write it like \"500MiB\" or \"10GiB\""
            )),
        }
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let steps = (self.0.trailing_zeros() / 10).min(4);
        write!(f, "{}{}", self.0 >> (10 * steps), ["B", "KiB", "MiB", "GiB", "TiB"][steps as usize])
    }
}

/// What may be read in each second.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Bandwidth(pub Size);

impl FromStr for Bandwidth {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let amount =
            text.trim().strip_suffix(['s', 'S']).and_then(|it| it.trim_end().strip_suffix('/'));
        // As a size, "Mb" is megabytes, and as a rate people mean megabits by it.
        let is_in_bits = |it: &str| {
            let it = it.trim_end();
            it.ends_with("bit") || it.ends_with('b') && it.contains(char::is_uppercase)
        };
        match amount.filter(|it| !is_in_bits(it)).map(str::parse) {
            Some(Ok(size @ Size(1024..))) => Ok(Self(size)),
            Some(Ok(_)) => Err("a bandwidth must be at least \"1KiB/s\"".into()),
            _ => Err(format!("`{text}` is not a rate in bytes: write it like \"2MiB/s\"")),
        }
    }
}

impl fmt::Display for Bandwidth {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/s", self.0)
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Listen(pub SocketAddr);

impl FromStr for Listen {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        text.trim().to_lowercase().replace("localhost:", "127.0.0.1:").parse().map(Self).map_err(
            |_| format!("`{text}` is not an address with a port: write it like \"127.0.0.1:3128\""),
        )
    }
}

/// A range of addresses, or one address.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Range(pub IpNet);

impl Range {
    pub fn any_holds(ranges: &[Self], address: IpAddr) -> bool {
        ranges.iter().any(|range| range.0.contains(&address))
    }
}

impl FromStr for Range {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        text.parse().or_else(|_| text.parse::<IpAddr>().map(IpNet::from)).map(Self).map_err(|_| {
            format!("`{text}` is not a range of addresses: write it like \"10.0.0.0/8\"")
        })
    }
}

#[derive(Debug, Clone, Copy)]
pub struct Address(pub IpAddr);

impl FromStr for Address {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let address = text.trim().parse::<Host>().ok().and_then(|host| host.address());
        let wrong = || format!("`{text}` is not an IP address such as \"127.0.0.1\"");
        address.map(Self).ok_or_else(wrong)
    }
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct HostName(pub String);

impl std::borrow::Borrow<str> for HostName {
    fn borrow(&self) -> &str {
        &self.0
    }
}

impl FromStr for HostName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        if let Ok(host) = text.parse::<Host>() {
            return Ok(Self(host.to_string()));
        }
        let after_scheme = text.split_once("://").map_or(text, |(_, rest)| rest);
        let authority = after_scheme.split(['/', '?', '#']).next().unwrap_or_default();
        Err(match Host::with_port(authority) {
            Ok((host, _)) => {
                format!("write the host alone, with no scheme, port or path: \"{host}\"")
            }
            Err(_) => format!("`{text}` is not a host: write it like \"example.com\""),
        })
    }
}

/// `example.com`, `*.example.com` for every name below it, or `*`.
#[derive(Debug, Clone)]
pub struct HostPattern(pub String);

impl HostPattern {
    pub fn matches(&self, host: &str) -> bool {
        self.0.strip_prefix('*').map_or(self.0 == host, |suffix| host.ends_with(suffix))
    }
}

impl FromStr for HostPattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        match text.strip_prefix("*.") {
            _ if text == "*" => Ok(Self(text.into())),
            Some(parent) => Ok(Self(format!("*.{}", parent.parse::<HostName>()?))),
            None if text.contains('*') || text.starts_with('.') => Err(format!(
                "`{text}` is not a host pattern: for subdomains, write it like \"*.example.com\""
            )),
            None => Ok(Self(text.parse::<HostName>()?.0)),
        }
    }
}

#[derive(Debug, Clone)]
pub struct PathPattern(String, pub Pattern);

impl FromStr for PathPattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if !text.starts_with(['/', '*']) {
            return Err(format!("`{text}` is not a path: write it like \"/feed/\""));
        }
        Ok(Self(text.into(), Pattern::new(text)))
    }
}

#[derive(Debug, Clone, Copy)]
pub struct Day(pub Date);

impl FromStr for Day {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let wrong =
            |_| format!("`{text}` is not a date: write it as year-month-day, like \"2027-06-30\"");
        text.trim().parse().map(Self).map_err(wrong)
    }
}

#[derive(Debug, Clone)]
pub struct UserAgent(String, pub HeaderValue);

impl FromStr for UserAgent {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim();
        let header = HeaderValue::from_str(text).ok().filter(|_| !text.is_empty());
        header
            .map(|header| Self(text.into(), header))
            .ok_or("a User-Agent is one line, like \"AcmeBot/1.0 (+https://acme.example/bot)\"")
    }
}

/// Whether robots.txt allows the byte in an agent's name.
pub fn is_name_byte(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'-')
}

#[derive(Debug, Clone)]
pub struct AgentName(pub String);

impl FromStr for AgentName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.is_empty() || !text.bytes().all(is_name_byte) {
            return Err(format!(
                "`{text}` is not a robots.txt name: use letters, digits, - and _, like \"AcmeBot\""
            ));
        }
        Ok(Self(text.into()))
    }
}

/// A request header that the cache may ignore.
#[derive(Debug, Clone, PartialEq)]
pub struct FieldName(pub HeaderName);

impl FromStr for FieldName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.trim().parse() {
            Ok(header::COOKIE | header::AUTHORIZATION) => Err(format!(
                "{text} cannot be ignored, as one account would get the pages of another"
            )),
            Ok(name) => Ok(Self(name)),
            // The text is not quoted, as it may be a whole header with a secret.
            Err(_) => Err("write a header's name alone, like \"X-Trace-Id\"".into()),
        }
    }
}

/// Never printed.
#[derive(Clone, PartialEq)]
pub struct Secret(String);

impl Secret {
    pub fn reveal(&self) -> &str {
        &self.0
    }

    /// Compares digests, so that the time taken shows neither the content nor the length.
    pub fn is(&self, offered: &[u8]) -> bool {
        let ours = digest(&SHA256, self.0.as_bytes());
        verify_slices_are_equal(ours.as_ref(), digest(&SHA256, offered).as_ref()).is_ok()
    }
}

impl FromStr for Secret {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if text.is_empty() { Err("a secret cannot be empty") } else { Ok(Self(text.into())) }
    }
}

impl fmt::Display for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("***")
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
