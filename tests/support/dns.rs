//! A name server on loopback.

use std::net::UdpSocket;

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
            let name_end = 12 + query[12..].iter().position(|&byte| byte == 0).unwrap();
            let answer = (query[name_end + 2] == 1).then(|| answers.next()).flatten();
            let record = answer
                .map(|(last, ttl)| vec![0xc0, 12, 0, 1, 0, 1, 0, 0, 0, ttl, 0, 4, 127, 0, 0, last]);
            let header = [0x81, 0x80, 0, 1, 0, u8::from(record.is_some()), 0, 0, 0, 0];
            socket
                .send_to(
                    &[&query[..2], &header, &query[12..name_end + 5], &record.unwrap_or_default()]
                        .concat(),
                    peer,
                )
                .unwrap();
        }
    });
    settings
}
