//! A port that takes proxy requests: the gate's main one, or one `run`'s own.

use std::io;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use moka::policy::EvictionPolicy;
use moka::sync::Cache;
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tracing::Instrument;

use super::client::ClientConnection;
use super::hints::Hints;
use super::run::{Run, RunStatus};
use super::run_outcome::new_run;
use super::socket::Socket;
use super::{captured, connection};
use crate::gate::{Gate, Worker, Workers};
use crate::policy::RunOptions;
use crate::store::Pending;

const BACKLOG: u32 = 4096;
/// After a failed accept, such as when file descriptors have run out.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
const HANG_UP_TIME: Duration = Duration::from_millis(200);
const MAX_REMOTE_RUNS: u64 = 10_000;
/// A run asks for its status every second, unless it is suspended.
const REMOTE_RUN_IDLE_TIME: Duration = Duration::from_hours(24);

pub struct Listener {
    pub address: SocketAddr,
    pub(super) gate: Arc<Gate>,
    /// Set on a run's own port.
    pub run_options: Option<RunOptions>,
    pub(super) run: Option<Arc<Run>>,
    /// Teammates' runs, by the token that each has chosen.
    pub(super) remote_runs: LazyLock<Cache<u128, Arc<Run>>>,
    pub(super) hints: Hints,
    pub(super) closing: CancellationToken,
    /// Mirrors `closing`, and can be read without a lock.
    is_closing: AtomicBool,
    pub(super) tasks: TaskTracker,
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
            run: run_options.as_ref().map(|it| {
                let crawler = it.crawler.as_deref().unwrap_or_default();
                Run::start(new_run(gate, it.command.as_deref(), crawler)).into()
            }),
            run_options,
            remote_runs: LazyLock::new(|| {
                let builder = Cache::builder().eviction_policy(EvictionPolicy::lru());
                builder.max_capacity(MAX_REMOTE_RUNS).time_to_idle(REMOTE_RUN_IDLE_TIME).build()
            }),
            hints: Hints::default(),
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
        // The clients of a run that has just ended are hanging up, and should be recorded as that.
        if self.run.as_ref().is_some_and(|run| run.is_busy()) {
            tokio::time::sleep(HANG_UP_TIME).await;
        }
        self.is_closing.store(true, Ordering::Release);
        self.closing.cancel();
        self.tasks.close();
        _ = tokio::time::timeout(drain_timeout, self.tasks.wait()).await;
    }

    pub fn is_closing(&self) -> bool {
        self.is_closing.load(Ordering::Acquire)
    }

    /// Of the run whose port this is.
    pub async fn run_status(&self) -> RunStatus {
        match &self.run {
            Some(run) => self.status_of(run).await,
            None => RunStatus::default(),
        }
    }

    /// The last status of the run whose port this is.
    pub async fn end_run(&self, exit_code: Option<u8>) -> RunStatus {
        match &self.run {
            Some(run) => self.last_status_of(run, exit_code).await,
            None => RunStatus::default(),
        }
    }

    pub(super) async fn last_status_of(&self, run: &Run, exit_code: Option<u8>) -> RunStatus {
        let ended = run.end(&self.gate, exit_code).await;
        let status = self.status_of(run).await;
        let failure = ended.err().map(|it| format!("the run's outcome cannot be recorded: {it:#}"));
        RunStatus { journal_problem: status.journal_problem.or(failure), ..status }
    }

    pub(super) async fn status_of(&self, run: &Run) -> RunStatus {
        let now = std::time::Instant::now();
        if run.is_due_to_be_stored(now) {
            run.store(&self.gate, |_| {}).into_iter().for_each(Pending::detach);
        }
        let status = run.status(now);
        let allow_private = self.run_options.as_ref().is_some_and(|it| it.allow_private);
        let allowed_private = self.gate.policy().network.allowed_private(allow_private).to_vec();
        // This flushes, so `log` straight after a run shows all of it.
        let journal_problem = self.gate.journal.clone().problem().await;
        RunStatus { allowed_private, journal_problem, ..status }
    }

    async fn accept(self: Arc<Self>, socket: TcpListener, workers: Vec<Arc<Worker>>) {
        let accepting = async {
            for (number, worker) in workers.iter().enumerate().cycle() {
                let accepted = socket.accept().await;
                let handed = accepted
                    .and_then(|(stream, peer)| self.hand_over(stream, peer, worker, number == 0));
                if let Err(error) = handed {
                    let advice = || format!("cannot accept a connection: {error}");
                    self.hints.give(format!("accept {error}"), advice);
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
        match self.run {
            Some(_) => self
                .tasks
                .spawn_on(captured::serve(client, socket).instrument(span), &worker.runtime),
            None => self.tasks.spawn_on(
                connection::serve_http1(client.into(), socket).instrument(span),
                &worker.runtime,
            ),
        };
        Ok(())
    }
}
