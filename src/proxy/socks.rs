//! The server's side of a SOCKS5 handshake (RFC 1928 and 1929), for a captured connection that was meant for such a proxy.

use std::io;
use std::net::IpAddr;

use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::socket::Socket;
use crate::target::Host;

pub const VERSION: u8 = 5;
const NO_PASSWORD: u8 = 0;
const PASSWORD: u8 = 2;
const CONNECT: u8 = 1;
const SUCCEEDED: u8 = 0;
const COMMAND_NOT_SUPPORTED: u8 = 7;

pub struct Request {
    pub host: Host,
    pub port: u16,
    pub credentials: Option<(String, String)>,
}

/// Accepts any password, which the real proxy will check.
pub async fn accept(socket: &mut Socket) -> io::Result<Request> {
    let [_version] = read(socket).await?;
    let has_password = read_with_length(socket).await?.contains(&PASSWORD);
    socket.write_all(&[VERSION, if has_password { PASSWORD } else { NO_PASSWORD }]).await?;
    let mut credentials = None;
    if has_password {
        let [version] = read(socket).await?;
        credentials = Some((read_text(socket).await?, read_text(socket).await?));
        socket.write_all(&[version, SUCCEEDED]).await?;
    }
    let [_version, command, _reserved, address_type] = read(socket).await?;
    let host = match address_type {
        1 => IpAddr::from(read::<4>(socket).await?).into(),
        3 => read_text(socket).await?.parse().map_err(io::Error::other)?,
        4 => IpAddr::from(read::<16>(socket).await?).into(),
        _ => return Err(io::ErrorKind::InvalidData.into()),
    };
    let port = socket.read_u16().await?;
    let outcome = if command == CONNECT { SUCCEEDED } else { COMMAND_NOT_SUPPORTED };
    // The rest is the bound address, as 0.0.0.0:0.
    socket.write_all(&[VERSION, outcome, 0, 1, 0, 0, 0, 0, 0, 0]).await?;
    (command == CONNECT)
        .then_some(Request { host, port, credentials })
        .ok_or(io::ErrorKind::Unsupported.into())
}

async fn read<const N: usize>(socket: &mut Socket) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    socket.read_exact(&mut bytes).await.map(|_| bytes)
}

async fn read_with_length(socket: &mut Socket) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; socket.read_u8().await?.into()];
    socket.read_exact(&mut bytes).await.map(|_| bytes)
}

async fn read_text(socket: &mut Socket) -> io::Result<String> {
    Ok(String::from_utf8_lossy(&read_with_length(socket).await?).into())
}
