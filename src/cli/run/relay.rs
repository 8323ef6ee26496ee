//! A local port that forwards to the team's gate, and sends a run's options on each connection.
//!
//! A proxy URL could carry them only in its credentials, which some clients never send. Captured
//! connections come here too.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::{Arc, Once};
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::io::copy_bidirectional_with_sizes;
use tokio::net::{TcpSocket, TcpStream};

use crate::cli::output;
use crate::cli::remote::Remote;
use crate::proxy::RemoteRunOptions;

const MAX_BACKLOG: u32 = 4096;
const BUFFER: usize = 32 << 10;
/// After a failed accept, such as when file descriptors have run out.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

struct Relay {
    gate: Remote,
    options: RemoteRunOptions,
    warned: Once,
}

/// The port stays open until the process ends.
pub fn start(gate: &Remote, options: RemoteRunOptions) -> Result<SocketAddr> {
    let listen = || {
        let socket = TcpSocket::new_v4()?;
        // Accepted sockets inherit this.
        socket.set_nodelay(true)?;
        socket.bind((Ipv4Addr::LOCALHOST, 0).into())?;
        socket.listen(MAX_BACKLOG)
    };
    let listener = listen().context("cannot open a port")?;
    let address = listener.local_addr()?;
    let relay = Arc::new(Relay { gate: gate.clone(), options, warned: Once::new() });
    tokio::spawn(async move {
        loop {
            match listener.accept().await {
                Ok((client, _)) => drop(tokio::spawn(relay.clone().forward(client))),
                Err(error) => {
                    relay.warn_once(&format!("cannot accept a connection: {error}"));
                    tokio::time::sleep(ACCEPT_PAUSE).await;
                }
            }
        }
    });
    Ok(address)
}

impl Relay {
    async fn forward(self: Arc<Self>, mut client: TcpStream) {
        let is_complete = match self.gate.connect_with(&self.options).await {
            Ok(mut gate) => {
                copy_bidirectional_with_sizes(&mut client, &mut gate, BUFFER, BUFFER).await.is_ok()
            }
            Err(error) => {
                self.warn_once(&format!("{error:#}"));
                false
            }
        };
        if !is_complete {
            // Close with RST, so that the client sees the truncation.
            _ = client.set_zero_linger();
        }
    }

    fn warn_once(&self, message: &str) {
        self.warned.call_once(|| output::eprint(crate::util::text::printable(message)));
    }
}
