//! Why a site gave no answer.

use std::fmt::Display;

use rustix::io::Errno;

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
    /// The site's TLS is of a kind that the gate does not speak.
    Tls,
    /// The gate has no file descriptor, or no thread for a look-up, left.
    Overloaded,
    Timeout,
    /// An upstream proxy could not be used, so another of its pool is worth trying.
    ProxyDown,
    /// An upstream proxy answered in the site's place.
    ProxyRefused,
    /// An upstream proxy answered 407. Another of its pool is worth trying.
    ProxyAuth,
    /// Another connection may do: a reused one broke before any answer, or the site's HTTP/2 is broken.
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

    /// Finds out by opening a file.
    pub fn if_out_of_descriptors() -> Option<Self> {
        let errno = Errno::from_io_error(&std::fs::File::open("/dev/null").err()?)?;
        let message = "the gate has no file descriptor left for a connection";
        matches!(errno, Errno::MFILE | Errno::NFILE)
            .then(|| Self::new(ErrorKind::Overloaded, message))
    }

    /// Whether the gate itself stood in the way, so that the site is not to blame.
    pub fn is_local(&self) -> bool {
        self.is_guard() || self.kind == ErrorKind::Overloaded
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
            ErrorKind::Tls => {
                "A client can reach it by its own TLS if the site has `pass_through`, but is then not judged or paced."
            }
            ErrorKind::Overloaded => {
                "Send fewer requests at once, or raise the gate's limit on open files."
            }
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
            ErrorKind::Overloaded => Reason::Overloaded,
            ErrorKind::Denied => Reason::SiteDenied,
            ErrorKind::Timeout => Reason::UpstreamTimeout,
            ErrorKind::Client => Reason::Abandoned,
            _ => Reason::UpstreamFailed,
        };
        let advice = error.advice();
        Self::new(reason, error.message).advise(advice)
    }
}
