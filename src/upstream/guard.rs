//! Which addresses a crawler may reach. A link on a stranger's page must not reach the

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::LazyLock;

use ipnet::IpNet;
use parking_lot::RwLock;

use crate::config::Range;

/// From IANA's special-purpose registries. IPv6 outside 2000::/3 is special as a whole.
const SPECIAL: &[(&str, &str)] = &[
    ("0.0.0.0/8", "an unspecified"),
    ("10.0.0.0/8", "a private"),
    ("100.64.0.0/10", "a carrier-grade NAT"),
    ("127.0.0.0/8", "a loopback"),
    ("168.63.129.16/32", "a cloud platform"),
    ("169.254.0.0/16", "a link-local"),
    ("172.16.0.0/12", "a private"),
    ("192.0.0.0/24", "a reserved"),
    ("192.0.2.0/24", "a documentation"),
    ("192.88.99.0/24", "a reserved"),
    ("192.168.0.0/16", "a private"),
    ("198.18.0.0/15", "a benchmarking"),
    ("198.51.100.0/24", "a documentation"),
    ("203.0.113.0/24", "a documentation"),
    ("224.0.0.0/4", "a multicast"),
    ("240.0.0.0/4", "a reserved"),
    ("::1/128", "a loopback"),
    ("fc00::/7", "a private"),
    ("fe80::/10", "a link-local"),
    ("ff00::/8", "a multicast"),
    ("2001::/23", "a reserved"),
    ("2001:db8::/32", "a documentation"),
    ("2002::/16", "a 6to4"),
    ("3fff::/20", "a documentation"),
    ("::/3", "a reserved"),
    ("4000::/2", "a reserved"),
    ("8000::/1", "a reserved"),
];

/// The address that a packet ends up at: IPv4-mapped and NAT64 addresses carry an IPv4 one.
fn destination(address: IpAddr) -> IpAddr {
    const NAT64: u128 = Ipv6Addr::new(0x64, 0xff9b, 0, 0, 0, 0, 0, 0).to_bits();
    match address {
        IpAddr::V6(v6) if v6.to_bits() >> 32 == NAT64 >> 32 => {
            Ipv4Addr::from_bits(v6.to_bits() as u32).into()
        }
        _ => address.to_canonical(),
    }
}

/// What kind of address this is, as in "a loopback", if it is special and not in `allowed`.
pub fn objection(address: IpAddr, allowed: &[Range]) -> Option<&'static str> {
    static RANGES: LazyLock<Vec<(IpNet, &str)>> = LazyLock::new(|| {
        SPECIAL.iter().map(|&(range, kind)| (range.parse().expect("a valid range"), kind)).collect()
    });
    let address = destination(address);
    if Range::any_holds(allowed, address) {
        return None;
    }
    RANGES.iter().find(|(range, _)| range.contains(&address)).map(|&(_, kind)| kind)
}

/// Where the gate itself listens, which no setting lets a request reach.
#[derive(Default)]
pub struct OwnAddresses(RwLock<Vec<SocketAddr>>);

impl OwnAddresses {
    pub fn add(&self, listener: SocketAddr) {
        self.0.write().push(listener);
    }

    pub fn remove(&self, listener: SocketAddr) {
        self.0.write().retain(|&known| known != listener);
    }

    pub fn holds(&self, target: SocketAddr) -> bool {
        let address = target.ip().to_canonical();
        // Binding succeeds only for this machine's addresses, and sends nothing.
        let is_local = || std::net::UdpSocket::bind((address, 0)).is_ok();
        self.0.read().iter().filter(|own| own.port() == target.port()).any(|own| {
            own.ip().to_canonical() == address
                || address.is_unspecified()
                || own.ip().is_unspecified() && is_local()
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::target::Host;

    fn is_refused(host: &str, allowed: &[Range]) -> bool {
        objection(host.parse::<Host>().unwrap().address().unwrap(), allowed).is_some()
    }

    #[test]
    fn special_addresses_are_refused_in_every_spelling() {
        let hosts = "0.0.0.0 0 10.0.0.0 10.255.255.255 100.64.0.0 100.127.255.255 127.0.0.1 127.1 0177.0.0.1 \
            0x7f000001 2130706433 127.0.0.1. １２７.０.０.１ 168.63.129.16 169.254.169.254 172.16.0.0 172.31.255.255 \
            192.0.0.8 192.0.2.1 192.88.99.1 192.168.0.1 198.18.0.0 198.19.255.255 198.51.100.1 203.0.113.1 \
            224.0.0.1 240.0.0.1 255.255.255.255 [::] [::1] [::ffff:10.0.0.1] [::ffff:a9fe:a9fe] [::10.0.0.1] \
            [64:ff9b::a00:1] [64:ff9b:1::1] [100::1] [2001::1] [2001:db8::1] [2002:a00:1::] [3fff::1] [5f00::1] \
            [fc00::1] [fd00:ec2::254] [fe80::1] [fec0::1] [ff02::1]";
        for host in hosts.split_whitespace() {
            assert!(is_refused(host, &[]), "{host}");
        }
    }

    #[test]
    fn their_public_neighbours_are_not() {
        let hosts = "1.0.0.0 9.255.255.255 11.0.0.0 100.63.255.255 100.128.0.0 172.15.255.255 172.32.0.0 \
            198.20.0.0 223.255.255.255 [::ffff:11.0.0.0] [64:ff9b::b00:0] [2001:200::1] [2a00::1]";
        for host in hosts.split_whitespace() {
            assert!(!is_refused(host, &[]), "{host}");
        }
    }

    #[test]
    fn an_allowed_range_lets_in_only_itself() {
        let allowed = ["10.1.0.0/16".parse().unwrap()];
        assert!(!is_refused("10.1.2.3", &allowed) && is_refused("10.2.0.1", &allowed));
    }
}
