//! A name server on loopback.

use std::net::{IpAddr, UdpSocket};

use super::PATIENCE;

/// Answers each A query with the next of `answers`, as an address in 127.0.0.0/8 and a TTL.
/// Returns the setting that names it.
pub fn name_server(answers: impl IntoIterator<Item = (u8, u8)> + Send + 'static) -> String {
    let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    let settings = format!("network.nameservers = ['{}']\n", socket.local_addr().unwrap());
    std::thread::spawn(move || {
        let (mut query, mut answers) = ([0; 512], answers.into_iter());
        while let Ok((_, peer)) = socket.recv_from(&mut query) {
            let answer = asks_for_ipv4(&query).then(|| answers.next()).flatten();
            let answer = answer.map(|(last, ttl)| ([127, 0, 0, last].into(), ttl));
            socket.send_to(&dns_answer(&query, 0, answer), peer).unwrap();
        }
    });
    settings
}

/// The name, the type and the class.
fn question(query: &[u8]) -> &[u8] {
    &query[12..][..query[12..].iter().position(|&byte| byte == 0).unwrap() + 5]
}

pub fn asks_for_ipv4(query: &[u8]) -> bool {
    question(query).ends_with(&[0, 1, 0, 1])
}

/// `code` is the RCODE, and `answer` is an address and its TTL.
pub fn dns_answer(query: &[u8], code: u8, answer: Option<(IpAddr, u8)>) -> Vec<u8> {
    let record = answer.map(|(address, ttl)| {
        let (kind, bytes) = match address {
            IpAddr::V4(it) => (1, it.octets().to_vec()),
            IpAddr::V6(it) => (28, it.octets().to_vec()),
        };
        [&[0xc0, 12, 0, kind, 0, 1, 0, 0, 0, ttl, 0, bytes.len() as u8], &bytes[..]].concat()
    });
    let header = [0x81, 0x80 | code, 0, 1, 0, u8::from(record.is_some()), 0, 0, 0, 0];
    [&query[..2], &header, question(query), &record.unwrap_or_default()].concat()
}
