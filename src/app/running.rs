//! Starts a gate, keeps it running, and stops it with nothing lost.

use std::collections::HashMap;
use std::fs::File;
use std::net::SocketAddr;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use parking_lot::Mutex;
use tokio::net::{TcpListener, UnixListener};
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use super::reload::Watch;
use super::upkeep::Upkeep;
use super::{control, socket};
use crate::admin::Admin;
use crate::cache::Cache;
use crate::config::{self, Listen, Settings, Source};
use crate::fleet::Fleet;
use crate::gate::deny::stored_denials;
use crate::gate::{Gate, Workers};
use crate::journal::Journal;
use crate::pacing::Pacer;
use crate::policy::Policy;
use crate::proxy::Listener;
use crate::store::{StateDir, Store};
use crate::tls::{Authority, CertCache, ClientFiles, fingerprint};
use crate::upstream::Network;

const TICK: Duration = Duration::from_millis(250);
/// How long a gate that was started on demand outlives its last user.
const LINGER: Duration = Duration::from_secs(60);
/// How long a stop waits for transfers.
pub(super) const DRAIN_TIMEOUT: Duration = Duration::from_secs(20);
/// How long startup waits for the fleet's Redis.
const JOIN_TIMEOUT: Duration = Duration::from_millis(1500);

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Role {
    /// `serve`: listens where the settings say, until it is told to stop.
    Serving,
    /// Started by a command that needed a gate. It has no port but those of its runs.
    OnDemand,
}

pub struct App {
    pub(super) role: Role,
    pub(super) source: Source,
    pub state: StateDir,
    pub(super) gate: Arc<Gate>,
    pub(super) workers: Workers,
    main: Option<Arc<Listener>>,
    pub admin_address: Option<SocketAddr>,
    pub(super) watch: Mutex<Watch>,
    pub(super) users: Mutex<Users>,
    /// The open ports of runs.
    pub(super) ports: Mutex<HashMap<SocketAddr, Weak<Listener>>>,
    pub stop: CancellationToken,
    /// `run` takes it.
    control: Mutex<Option<UnixListener>>,
    _lock: File,
}

pub(super) struct Users {
    pub count: usize,
    pub last_seen: Instant,
}

impl App {
    /// `lock` is the state directory's.
    pub async fn start(
        source: Source,
        settings: Settings,
        role: Role,
        lock: File,
    ) -> Result<Arc<Self>> {
        crate::util::descriptors::raise_limit();
        let state = StateDir::new(&settings.state_dir);
        let settings = Arc::new(settings);
        let network = Arc::new(Network::new(settings.clone(), None)?);
        network.denials.merge(&stored_denials(&state.denials())?, jiff::Timestamp::now());
        let authority = Authority::open(&settings.tls, state.path())?;
        ClientFiles::in_folder(state.path()).write(&authority.chain, &settings.tls.extra_roots)?;
        let to_stdout = settings.journal.stdout && role == Role::Serving;
        let journal = Journal::start(state.journal(), (&settings.journal).into(), to_stdout)
            .with_context(|| format!("cannot use {}", state.journal().display()))?;
        let store = Store::open(&state.database())
            .with_context(|| format!("cannot open {}", state.database().display()))?;
        let (events, mut received) = tokio::sync::mpsc::unbounded_channel();
        let ca = fingerprint(&authority.chain[0]);
        let fleet = Fleet::start(&settings.cluster, &ca, state.cluster_epoch(), events)?;
        let pacer = Pacer::restore(store.clone(), fleet.clone(), &settings)
            .await
            .context("cannot read the state database")?;
        let policy = Policy::new(settings.clone(), network);
        let cache = Cache::open(&state.cache(), &settings.cache)
            .await
            .with_context(|| format!("cannot use {}", state.cache().display()))?;
        let certificates = CertCache::new(authority)?;
        let gate =
            Arc::new(Gate::new(policy, pacer, certificates, journal, store, cache, state.clone()));
        if let Some(fleet) = fleet {
            let gate = gate.clone();
            tokio::spawn(async move {
                while let Some(event) = received.recv().await {
                    gate.on_fleet_event(event).await;
                }
            });
            // Wait briefly for Redis, so that the first requests are not refused.
            let deadline = Instant::now() + JOIN_TIMEOUT;
            while !fleet.is_up() && Instant::now() < deadline {
                tokio::time::sleep(Duration::from_millis(5)).await;
            }
            // The fleet's denials have come with that, and must be in force before any request.
            tokio::task::yield_now().await;
        }
        let workers = Workers::start(&gate)?;
        let control = socket::listen(&state)?;
        let listen = settings.listen.0;
        let main = (role == Role::Serving).then(|| Listener::open(&gate, &workers, listen, None));
        let main = main.transpose().with_context(|| {
            format!("cannot listen on {listen} (another address can be given with --listen)")
        })?;
        let mut admin_address = None;
        if let Some(listener) = main.clone().filter(|_| settings.admin.enabled) {
            let incoming = admin_listener(settings.admin.listen).await?;
            let address = incoming.local_addr()?;
            gate.policy().network.own.add(address);
            admin_address = Some(address);
            let worker = workers.first().clone();
            let admin =
                Admin { gate: gate.clone(), flags: source.flags(state.path()), listener, worker };
            tokio::spawn(admin.serve(incoming));
        }
        Ok(Arc::new(Self {
            role,
            watch: Mutex::new(Watch::new(&source, &settings)),
            source,
            state,
            gate,
            workers,
            main,
            admin_address,
            users: Mutex::new(Users { count: 0, last_seen: Instant::now() }),
            ports: Mutex::default(),
            stop: CancellationToken::new(),
            control: Mutex::new(Some(control)),
            _lock: lock,
        }))
    }

    pub fn address(&self) -> Option<SocketAddr> {
        self.main.as_ref().map(|listener| listener.address)
    }

    /// Runs until `stop` is cancelled, and then stops.
    pub async fn run(self: &Arc<Self>) -> Result<()> {
        let incoming = self.control.lock().take().context("a gate runs only once")?;
        let mut sessions = JoinSet::new();
        let mut tick = tokio::time::interval(TICK);
        let upkeep = Upkeep::start(self.gate.clone(), self.admin_address.is_some())?;
        loop {
            tokio::select! {
                () = self.stop.cancelled() => break,
                Ok((stream, _)) = incoming.accept() => drop(sessions.spawn(control::serve(self.clone(), stream))),
                Some(_) = sessions.join_next() => {}
                _ = tick.tick() => {
                    self.reload_if_settled();
                    // The writer has logged any failure.
                    _ = self.stop_if_idle_for(LINGER);
                }
            }
        }

        _ = std::fs::remove_file(self.state.socket());
        // A command that has only just connected must not wait out the drain.
        drop(incoming);
        if let Some(main) = &self.main {
            main.close(DRAIN_TIMEOUT).await;
        }
        sessions.join_all().await;
        self.workers.stop();
        upkeep.stop();
        if let Some(fleet) = &self.gate.pacer.fleet {
            fleet.leave().await;
        }
        self.gate.store_traffic();
        self.gate.refusal_log.end_second();
        // This waits for the cache's writes, whose failure has been logged.
        _ = self.gate.cache.usage().await;
        let stored = self.gate.pacer.close().await.context("cannot store the pacing state");
        self.gate.journal.close().and(stored)
    }

    /// Stops an idle on-demand gate, and returns whether it is stopping. Fails if records are unwritten.
    pub(super) fn stop_if_idle_for(&self, time: Duration) -> Result<bool> {
        let users = self.users.lock();
        if self.role == Role::OnDemand && users.count == 0 && users.last_seen.elapsed() >= time {
            self.gate.journal.check().map_err(|problem| {
                anyhow!(
                    "{problem}. The gate keeps running until it can write to {}. `kill {}` stops it, and saves the records elsewhere",
                    self.state.journal().display(),
                    std::process::id()
                )
            })?;
            self.stop.cancel();
        }
        Ok(self.stop.is_cancelled())
    }
}

/// If the default port is taken, uses a free one, so that a second gate starts with no setting.
async fn admin_listener(wanted: Listen) -> Result<TcpListener> {
    let bound = match TcpListener::bind(wanted.0).await {
        Err(_) if wanted == config::Admin::default().listen => {
            TcpListener::bind((wanted.0.ip(), 0)).await
        }
        bound => bound,
    };
    bound.with_context(|| format!("cannot listen on {wanted} (admin.listen)"))
}
