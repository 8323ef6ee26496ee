//! What happens to each connection. Pure.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use crate::config::Range;
use crate::upstream::objection;

/// Of SOCKS, Squid, Privoxy and Tor. Such a proxy leads to the web even from a private address.
const PROXY_PORTS: [u16; 5] = [1080, 3128, 8118, 9050, 9150];

#[derive(Clone, Serialize, Deserialize)]
pub struct Rules {
    pub ports: Vec<u16>,
    /// The private addresses that the gate would dial.
    pub allowed_private: Vec<Range>,
    /// The gate's own addresses.
    pub gates: Vec<SocketAddr>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Transport {
    Tcp,
    Udp,
}

#[derive(Debug, PartialEq)]
pub enum Action {
    Ignore,
    /// It goes direct, and the summary says so.
    Report,
    Redirect,
    Refuse,
}

/// What did not go through the gate.
#[derive(Default)]
pub struct Findings {
    /// Each place, with the first program that reached it.
    pub direct: BTreeMap<SocketAddr, String>,
    /// Programs whose memory could not be read, so that their connections went unseen.
    pub unreadable: BTreeSet<String>,
}

impl Rules {
    fn would_dial(&self, destination: SocketAddr) -> bool {
        objection(destination.ip(), &self.allowed_private).is_none()
    }

    /// Whether it is worth finding out what kind of socket this is.
    pub fn concerns(&self, destination: SocketAddr) -> bool {
        (self.would_dial(destination) || PROXY_PORTS.contains(&destination.port()))
            && !self.gates.contains(&destination)
    }

    /// For a destination that `concerns` the gate.
    pub fn action(&self, transport: Transport, destination: SocketAddr) -> Action {
        let is_captured = self.ports.contains(&destination.port()) && self.would_dial(destination);
        match (transport, is_captured) {
            (Transport::Tcp, true) => Action::Redirect,
            (Transport::Tcp, false) => Action::Report,
            // QUIC. Nobody serves it on 80, where programs connect by UDP to learn their own address.
            (Transport::Udp, true) if destination.port() != 80 => Action::Refuse,
            (Transport::Udp, _) => Action::Ignore,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Action::*;
    use super::Transport::*;
    use super::*;

    #[test]
    fn only_what_the_gate_would_dial_is_captured_or_reported() {
        let rules = Rules {
            ports: vec![80, 443, 8080],
            allowed_private: vec!["10.9.0.0/16".parse().unwrap()],
            gates: vec!["9.9.9.9:8080".parse().unwrap()],
        };
        for (transport, destination, expected) in [
            (Tcp, "1.1.1.1:443", Redirect),
            (Tcp, "[2606:4700::1]:80", Redirect),
            (Tcp, "10.9.0.1:8080", Redirect),
            (Tcp, "1.1.1.1:5432", Report),
            (Tcp, "127.0.0.1:9050", Report),
            (Tcp, "10.0.0.1:443", Ignore),
            (Tcp, "127.0.0.1:8080", Ignore),
            (Tcp, "169.254.169.254:80", Ignore),
            (Tcp, "9.9.9.9:8080", Ignore),
            (Udp, "1.1.1.1:443", Refuse),
            (Udp, "1.1.1.1:53", Ignore),
            (Udp, "8.8.8.8:80", Ignore),
        ] {
            let to: SocketAddr = destination.parse().unwrap();
            let action = if rules.concerns(to) { rules.action(transport, to) } else { Ignore };
            assert_eq!(action, expected, "{transport:?} {destination}");
        }
    }
}
