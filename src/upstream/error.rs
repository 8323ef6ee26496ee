//! Why a site gave no answer.

use std::fmt::Display;

use crate::http::refusal::{Reason, Refusal};

pub type Result<T> = std::result::Result<T, UpstreamError>;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum ErrorKind {
    /// The address guard refused.
    Private,
    /// The target is the gate itself.
    Loop,
    /// An operator has stopped all traffic to the site.
    Denied,
    UnknownName,
    Certificate,
    Timeout,
    /// An upstream proxy could not be used, so another of its pool is worth trying.
    ProxyDown,
    /// An upstream proxy answered in the site's place.
    ProxyRefused,
    /// An upstream proxy answered 407. Another of its pool is worth trying.
    ProxyAuth,
    /// A reused connection broke before any answer, most likely because it was being closed.
    Stale,
    /// The client's own body broke off.
    Client,
    Other,
}

#[derive(Debug, Clone, thiserror::Error)]
#[error("{message}")]
pub struct UpstreamError {
    pub kind: ErrorKind,
    message: String,
}

impl UpstreamError {
    pub fn new(kind: ErrorKind, message: impl Display) -> Self {
        Self { kind, message: message.to_string() }
    }

    pub fn other(message: impl Display) -> Self {
        Self::new(ErrorKind::Other, message)
    }

    pub fn is_proxy_down(&self) -> bool {
        matches!(self.kind, ErrorKind::ProxyDown | ErrorKind::ProxyAuth)
    }

    pub fn is_guard(&self) -> bool {
        matches!(self.kind, ErrorKind::Private | ErrorKind::Loop)
    }

    pub fn advice(&self) -> &'static str {
        match self.kind {
            ErrorKind::Private => {
                "To crawl private addresses, pass --allow-private, or list the range in network.allow_private."
            }
            ErrorKind::Certificate => {
                "If the site has a private or self-signed certificate, name that PEM file in tls.extra_roots, \
                 or as `trust` in the site's [[site]] entry."
            }
            ErrorKind::Denied => "The gate's operator can end that with `crawlgate deny --lift`.",
            ErrorKind::UnknownName => "Check the host's spelling.",
            ErrorKind::Timeout => {
                "The limits are network.connect_timeout and network.read_timeout."
            }
            ErrorKind::ProxyDown | ErrorKind::ProxyRefused | ErrorKind::ProxyAuth => {
                "This comes from the upstream proxy, not from the site."
            }
            ErrorKind::Loop | ErrorKind::Stale | ErrorKind::Client | ErrorKind::Other => "",
        }
    }
}

impl From<UpstreamError> for Refusal {
    fn from(error: UpstreamError) -> Self {
        let reason = match error.kind {
            ErrorKind::Private | ErrorKind::Loop => Reason::PrivateAddress,
            ErrorKind::Denied => Reason::SiteDenied,
            ErrorKind::Timeout => Reason::UpstreamTimeout,
            ErrorKind::Client => Reason::Abandoned,
            _ => Reason::UpstreamFailed,
        };
        let advice = error.advice();
        Self::new(reason, error.message).advise(advice)
    }
}
