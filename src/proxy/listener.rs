//! A port that takes proxy requests: the gate's main one, or one `run`'s own.

use std::collections::HashSet;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tracing::Instrument;

use super::client::ClientConnection;
use super::connection;
use super::socket::Socket;
use crate::gate::{Gate, Worker, Workers};
use crate::journal::Counts;
use crate::policy::RunOptions;
use crate::util::text::printable;

const BACKLOG: u32 = 4096;
/// After a failed accept, such as when file descriptors have run out.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
const MAX_HINTS: usize = 10_000;
const MAX_HINTS_KEPT: usize = 10;

pub struct Listener {
    pub address: SocketAddr,
    pub(super) gate: Arc<Gate>,
    /// Set on a run's own port.
    pub run_options: Option<RunOptions>,
    /// Kept only on a run's port.
    pub counts: Counts,
    hints: Mutex<Hints>,
    pub(super) closing: CancellationToken,
    /// Mirrors `closing`, and can be read without a lock.
    is_closing: AtomicBool,
    pub(super) tasks: TaskTracker,
}

#[derive(Default)]
struct Hints {
    topics: HashSet<String>,
    first: Vec<String>,
}

impl Listener {
    pub fn open(
        gate: &Arc<Gate>,
        workers: &Workers,
        address: SocketAddr,
        run_options: Option<RunOptions>,
    ) -> io::Result<Arc<Self>> {
        let _inside = workers.first().runtime.enter();
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        // Accepted sockets inherit this.
        socket.set_nodelay(true)?;
        socket.bind(address)?;
        let socket = socket.listen(BACKLOG)?;
        let listener = Arc::new(Self {
            address: socket.local_addr()?,
            gate: gate.clone(),
            run_options,
            counts: Counts::default(),
            hints: Mutex::default(),
            closing: CancellationToken::new(),
            is_closing: AtomicBool::new(false),
            tasks: TaskTracker::new(),
        });
        gate.policy().network.own.add(listener.address);
        listener.tasks.spawn(listener.clone().accept(socket, workers.all.clone()));
        Ok(listener)
    }

    /// Stops accepting, turns waiters away, and gives transfers up to `drain_timeout` to end.
    pub async fn close(&self, drain_timeout: Duration) {
        self.is_closing.store(true, Ordering::Release);
        self.closing.cancel();
        self.tasks.close();
        _ = tokio::time::timeout(drain_timeout, self.tasks.wait()).await;
    }

    pub fn is_closing(&self) -> bool {
        self.is_closing.load(Ordering::Acquire)
    }

    /// Logs advice, once for each topic.
    pub(super) fn hint(&self, topic: String, advice: impl FnOnce() -> String) {
        let mut hints = self.hints.lock();
        if hints.topics.len() < MAX_HINTS && hints.topics.insert(topic) {
            let advice = printable(&advice()).into_owned();
            tracing::warn!("{advice}");
            if hints.first.len() < MAX_HINTS_KEPT {
                hints.first.push(advice);
            }
        }
    }

    /// The first advice given, for a run that does not see the gate's log.
    pub fn hints(&self) -> Vec<String> {
        self.hints.lock().first.clone()
    }

    async fn accept(self: Arc<Self>, socket: TcpListener, workers: Vec<Arc<Worker>>) {
        let accepting = async {
            for (number, worker) in workers.iter().enumerate().cycle() {
                let accepted = socket.accept().await;
                let handed = accepted
                    .and_then(|(stream, peer)| self.hand_over(stream, peer, worker, number == 0));
                if let Err(error) = handed {
                    let advice = || format!("cannot accept a connection: {error}");
                    self.hint(format!("accept {error}"), advice);
                    tokio::time::sleep(ACCEPT_PAUSE).await;
                }
            }
        };
        self.closing.run_until_cancelled(accepting).await;
        self.gate.policy().network.own.remove(self.address);
    }

    fn hand_over(
        self: &Arc<Self>,
        mut stream: TcpStream,
        peer: SocketAddr,
        worker: &Arc<Worker>,
        is_here: bool,
    ) -> io::Result<()> {
        if !is_here {
            let _there = worker.runtime.enter();
            stream = TcpStream::from_std(stream.into_std()?)?;
        }
        let permit = self.gate.connection_permits.clone().try_acquire_owned().ok().map(Arc::new);
        let address = peer.ip().to_canonical();
        let client = ClientConnection::new(self.clone(), worker.clone(), address, permit);
        let write_timeout = self.gate.current_policy.load().settings.network.read_timeout.0;
        let socket = Socket::new(stream, write_timeout, client.flags.clone());
        let span = tracing::debug_span!("connection", client = %peer);
        tracing::debug!(parent: &span, port = self.address.port(), "accepted");
        self.tasks
            .spawn_on(connection::serve_http1(client, socket).instrument(span), &worker.runtime);
        Ok(())
    }
}
