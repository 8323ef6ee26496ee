//! Why a site gave no answer.

use std::fmt::Display;

use crate::refusal::{Reason, Refusal};

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Fault {
    /// The address guard refused.
    Private,
    /// The target is the gate itself.
    Loop,
    UnknownName,
    Certificate,
    Timeout,
    /// An upstream proxy could not be used, so another of its pool is worth trying.
    ProxyDown,
    /// An upstream proxy answered in the site's place.
    ProxyRefused,
    /// A reused connection broke before any answer, most likely because it was being closed.
    Stale,
    /// The client's own body broke off.
    Client,
    Other,
}

#[derive(Debug, Clone, thiserror::Error)]
#[error("{message}")]
pub struct Failure {
    pub fault: Fault,
    message: String,
}

impl Failure {
    pub fn new(fault: Fault, message: impl Display) -> Self {
        Self { fault, message: message.to_string() }
    }

    pub fn is_guard(&self) -> bool {
        matches!(self.fault, Fault::Private | Fault::Loop)
    }

    pub fn advice(&self) -> &'static str {
        match self.fault {
            Fault::Private => {
                "To crawl private addresses, pass --allow-private, or list the range in network.allow_private."
            }
            Fault::Certificate => {
                "If the site has a private or self-signed certificate, name that PEM file in tls.extra_roots, \
                 or as `trust` in the site's [[site]] entry."
            }
            Fault::UnknownName => "Check the host's spelling.",
            Fault::Timeout => "The limits are network.connect_timeout and network.read_timeout.",
            Fault::ProxyDown | Fault::ProxyRefused => {
                "This comes from the upstream proxy, not from the site."
            }
            Fault::Loop | Fault::Stale | Fault::Client | Fault::Other => "",
        }
    }
}

impl From<Failure> for Refusal {
    fn from(failure: Failure) -> Self {
        let reason = match failure.fault {
            Fault::Private | Fault::Loop => Reason::PrivateAddress,
            Fault::Timeout => Reason::UpstreamTimeout,
            Fault::Client => Reason::Abandoned,
            _ => Reason::UpstreamFailed,
        };
        let advice = failure.advice();
        Self::new(reason, failure.message).advise(advice)
    }
}
