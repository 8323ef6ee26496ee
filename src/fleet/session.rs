//! Keeps one connection to the server, on a thread of its own, and says whether it can be trusted.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use arc_swap::ArcSwap;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use jiff::Timestamp;
use redis::aio::MultiplexedConnection;
use redis::{Cmd, cmd};
use tokio::sync::{mpsc, oneshot};

use super::clock::Reading;
use super::log::Log;
use super::server::{Connector, Server};
use super::{SharedPause, Unavailable};
use crate::config;
use crate::store::write_atomically;

const SCRIPT: &str = include_str!("fleet.lua");
const BEAT_EVERY: Duration = Duration::from_millis(250);
/// How long a beat vouches for the server. The script's SETTLE must be longer.
const TRUST: Duration = Duration::from_secs(1);
const RECONNECT_AFTER: Duration = Duration::from_millis(100);
/// A gate waits this long before it starts an epoch on an empty server, so that other gates can
/// report that the server has lost its data.
const FOUND_AFTER: Duration = Duration::from_millis(600);
const REPLY_TIME: Duration = Duration::from_millis(1500);

pub enum Event {
    /// The server may know nothing of this gate's pauses and counts.
    Joined,
    Pause(String, SharedPause),
    /// The host, and the key that it is paced under.
    Resume(String, String),
    /// Every denial that the fleet knows of, as a JSON array.
    Denials(String),
}

type Arguments = Vec<Vec<u8>>;
pub(super) type Reply = Vec<Vec<u8>>;

/// The script's reply, and the server's clock when it ran.
type Answer = Result<(Reply, Reading)>;

struct Call {
    operation: &'static str,
    gate: Arc<str>,
    /// The key of a host's copies, if the operation needs it.
    key: Option<String>,
    arguments: Arguments,
    reply: Option<oneshot::Sender<Reply>>,
}

pub struct Fleet {
    pub name: String,
    prefix: String,
    calls: mpsc::UnboundedSender<Call>,
    liveness: ArcSwap<Liveness>,
    pub round_trips: AtomicU64,
    pub has_other_ca: AtomicBool,
    pub(super) last_lease: AtomicU64,
    /// In bytes, as the server last said.
    pub(super) room_for_copies: AtomicUsize,
    pub(super) log: Arc<Log>,
}

struct Liveness {
    /// This gate's id. Each connection has a new one, so that leases lost with the last one expire.
    gate: Arc<str>,
    trusted_until: Instant,
    /// What is wrong after that time.
    cause: Unavailable,
}

struct ConnectionTask {
    fleet: Arc<Fleet>,
    connector: Connector,
    events: mpsc::UnboundedSender<Event>,
    ca: String,
    /// Remembers the epoch over a restart of the gate.
    token_file: PathBuf,
    token: String,
    script: String,
    /// The server's time when events were last read.
    cursor: u64,
    /// The version of the denials that was last read.
    denials_version: String,
    /// The last reading of the server's clock on this connection.
    reading: Option<Reading>,
    /// Set from a leap of the server's clock until the next join reports it.
    has_leapt: bool,
    /// Stops the beats, which would register the gate again.
    has_left: bool,
    /// Whether an outage has been logged, and its end has not.
    is_logged_as_down: bool,
}

/// Arguments of any types that print.
macro_rules! arguments {
    ($($argument:expr),*) => { Vec::from([$($argument.to_string().into_bytes()),*]) };
}
pub(super) use arguments;

pub(super) fn text(reply: &Reply, at: usize) -> &str {
    reply.get(at).and_then(|bytes| str::from_utf8(bytes).ok()).unwrap_or_default()
}

pub(super) fn micros(text: &str) -> Duration {
    Duration::from_micros(text.parse().unwrap_or_default())
}

fn random_name() -> String {
    let mut bytes = [0; 8];
    aws_lc_rs::rand::fill(&mut bytes).expect("the system has randomness");
    format!("{:016x}", u64::from_le_bytes(bytes))
}

impl Fleet {
    /// `None` if `[cluster]` has no URL. `ca` is the fingerprint of this gate's CA.
    pub fn start(
        settings: &config::Cluster,
        ca: &str,
        token_file: PathBuf,
        events: mpsc::UnboundedSender<Event>,
    ) -> Result<Option<Arc<Self>>> {
        let Some(url) = &settings.url else { return Ok(None) };
        let (calls, queue) = mpsc::unbounded_channel();
        let host_name = || rustix::system::uname().nodename().to_string_lossy().into_owned();
        let fleet = Arc::new(Self {
            name: settings.name.clone().unwrap_or_else(host_name),
            prefix: settings.prefix.clone(),
            calls,
            liveness: ArcSwap::from_pointee(Liveness {
                gate: "".into(),
                trusted_until: Instant::now(),
                cause: Unavailable::Unreachable,
            }),
            round_trips: AtomicU64::new(0),
            has_other_ca: AtomicBool::new(false),
            last_lease: AtomicU64::new(0),
            room_for_copies: AtomicUsize::new(0),
            log: Arc::default(),
        });
        let task = ConnectionTask {
            fleet: fleet.clone(),
            connector: Connector::new(url, settings)?,
            events,
            ca: ca[..16].into(),
            token: std::fs::read_to_string(&token_file).unwrap_or_default(),
            token_file,
            script: String::new(),
            cursor: 0,
            denials_version: String::new(),
            reading: None,
            has_leapt: false,
            has_left: false,
            is_logged_as_down: false,
        };
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        runtime.spawn(task.connector.watch_sentinels(fleet.log.clone()));
        let run = move || runtime.block_on(task.run(queue));
        std::thread::Builder::new().name("cluster".into()).spawn(run)?;
        Ok(Some(fleet))
    }

    pub fn is_up(&self) -> bool {
        self.check().is_ok()
    }

    pub fn check(&self) -> Result<(), Unavailable> {
        let liveness = self.liveness.load();
        if Instant::now() < liveness.trusted_until { Ok(()) } else { Err(liveness.cause) }
    }

    pub(super) fn gate(&self) -> Arc<str> {
        self.liveness.load().gate.clone()
    }

    pub(super) fn copies_key(&self, host: &str) -> Option<String> {
        Some(format!("{}:robots:{{{host}}}", self.prefix))
    }

    /// Calls reach the server in order. One made during an outage is sent when that ends.
    pub(super) fn send(
        &self,
        operation: &'static str,
        gate: Arc<str>,
        key: Option<String>,
        arguments: Arguments,
    ) {
        _ = self.calls.send(Call { operation, gate, key, arguments, reply: None });
    }

    /// Queues a call at once, so that it keeps its order with later ones.
    pub(super) fn start_call(
        &self,
        operation: &'static str,
        gate: Arc<str>,
        key: Option<String>,
        arguments: Arguments,
    ) -> Result<oneshot::Receiver<Reply>, Unavailable> {
        self.check()?;
        let (sender, reply) = oneshot::channel();
        _ = self.calls.send(Call { operation, gate, key, arguments, reply: Some(sender) });
        Ok(reply)
    }

    pub(super) async fn call(
        &self,
        operation: &'static str,
        gate: Arc<str>,
        key: Option<String>,
        arguments: Arguments,
    ) -> Result<Reply, Unavailable> {
        let reply = self.start_call(operation, gate, key, arguments)?;
        let reply = tokio::time::timeout(REPLY_TIME, reply).await.ok().and_then(Result::ok);
        reply.ok_or_else(|| self.liveness.load().cause)
    }

    /// The server keeps the latest text for each domain, until that expires.
    pub fn publish_denial(
        &self,
        domain: &str,
        changed_at: Timestamp,
        expires: Option<Timestamp>,
        text: &str,
    ) {
        let expires = expires.map_or(0, Timestamp::as_microsecond);
        let arguments = arguments![domain, changed_at.as_microsecond(), expires, text];
        self.send("deny", self.gate(), None, arguments);
    }

    /// Frees this gate's slots at once, after every call that is already queued.
    pub async fn leave(&self) {
        _ = self.call("leave", self.gate(), None, Vec::new()).await;
    }
}

impl ConnectionTask {
    async fn run(mut self, mut calls: mpsc::UnboundedReceiver<Call>) {
        let began = Instant::now();
        loop {
            match self.join(began.elapsed() >= FOUND_AFTER).await {
                Ok(Some((server, gate))) => {
                    let failure = self.serve(server, gate, &mut calls).await;
                    self.mark_down(&failure);
                }
                Ok(None) => {}
                Err(failure) => self.mark_down(&failure),
            }
            tokio::time::sleep(RECONNECT_AFTER).await;
        }
    }

    fn mark_down(&mut self, failure: &anyhow::Error) {
        let gate = self.fleet.gate();
        let cause = Unavailable::of(failure);
        self.fleet.liveness.store(Liveness { gate, trusted_until: Instant::now(), cause }.into());
        let mut message = format!("{cause}, so no request is sent");
        if !failure.is::<Unavailable>() {
            message = format!("{message}: {}", crate::util::text::with_causes(failure.as_ref()));
        }
        if self.fleet.log.is_due(&message) {
            tracing::error!("{message}");
            self.is_logged_as_down = true;
        }
    }

    fn command(&self, name: &str, gate: &str, key: Option<&str>, arguments: &Arguments) -> Cmd {
        let prefix = &self.fleet.prefix;
        let keys = ["state", "news", "epoch", "gates"].map(|it| format!("{prefix}:{it}"));
        let mut command = cmd("EVALSHA");
        command.arg(&self.script).arg(keys.len() + usize::from(key.is_some())).arg(&keys).arg(key);
        command.arg(name).arg(&self.token).arg(gate);
        for argument in arguments {
            command.arg(argument.as_slice());
        }
        command
    }

    /// `None` if the server is empty, and this gate may not start an epoch on it yet.
    async fn join(&mut self, may_found: bool) -> Result<Option<(Server, Arc<str>)>> {
        let mut server = self.connector.connect().await?;
        if let Some(policy) = &server.eviction_policy
            && !server.evicts_only_volatile()
            && self.script.is_empty()
        {
            tracing::warn!(
                "the cluster's server has maxmemory-policy {policy}. Whenever it evicts the fleet's clocks, \
                 every host waits a whole delay: noeviction avoids that"
            );
        }
        self.script =
            cmd("SCRIPT").arg("LOAD").arg(SCRIPT).query_async(&mut server.connection).await?;
        let [may_found, has_leapt, has_evicted] =
            [may_found, self.has_leapt, server.may_have_evicted_clocks()].map(u8::from);
        let arguments =
            arguments![server.identity, random_name(), may_found, has_leapt, has_evicted];
        let join = self.command("join", "", None, &arguments);
        let reply: Reply = join.query_async(&mut server.connection).await?;
        let token = text(&reply, 0);
        if token.is_empty() {
            return Ok(None);
        }
        self.reading = None;
        self.has_leapt = false;
        if text(&reply, 1) == "1" {
            self.fleet.log.warn(
                "the cluster's server has no pacing data and has been evicting keys, so every site waits one full delay",
            );
        }
        if token != self.token {
            if !self.token.is_empty() {
                let hint = server.eviction_policy.as_ref().map(|policy| {
                    format!(". If it is full, maxmemory-policy {policy} has evicted the clocks")
                });
                self.fleet.log.warn(&format!(
                    "the cluster's server has changed or lost its data, so every site waits one full delay{}",
                    hint.unwrap_or_default()
                ));
            }
            self.token = token.into();
            self.cursor = 0;
            if let Err(error) = write_atomically(&self.token_file, token.as_bytes(), 0o600) {
                tracing::error!("cannot write {}: {error}", self.token_file.display());
            }
        }
        Ok(Some((server, format!("{}/{}", random_name(), self.ca).into())))
    }

    /// Returns what broke the connection.
    async fn serve(
        &mut self,
        mut server: Server,
        gate: Arc<str>,
        calls: &mut mpsc::UnboundedReceiver<Call>,
    ) -> anyhow::Error {
        if let Err(error) = self.beat(&mut server, &gate).await {
            return error;
        }
        if self.is_logged_as_down {
            self.is_logged_as_down = false;
            tracing::warn!("the cluster's server at {} can be used again", server.address);
        }
        _ = self.events.send(Event::Joined);
        let mut pending = FuturesUnordered::new();
        let mut beats = tokio::time::interval(BEAT_EVERY);
        beats.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        loop {
            let step = tokio::select! {
                biased;
                Some((answer, caller)) = pending.next() => self.pass_on(answer, caller),
                _ = beats.tick(), if !self.has_left => self.beat(&mut server, &gate).await,
                Some(call) = calls.recv() => {
                    self.has_left |= call.operation == "leave";
                    // Skip a call whose caller has gone, as its lease would only waste a slot.
                    if call.reply.as_ref().is_none_or(|reply| !reply.is_closed()) {
                        self.fleet.round_trips.fetch_add(1, Relaxed);
                        let command = self.command(call.operation, &call.gate, call.key.as_deref(), &call.arguments);
                        pending.push(perform(command, server.connection.clone()).map(|answer| (answer, call.reply)));
                    }
                    Ok(())
                }
            };
            if let Err(error) = step {
                return error;
            }
        }
    }

    /// An answer given after the server's clock has leapt is not acted on.
    fn accept(&mut self, answer: Answer) -> Result<Reply> {
        let (reply, reading) = answer?;
        let earlier = self.reading.replace(reading);
        self.has_leapt = earlier.is_some_and(|earlier| reading.has_leapt_since(&earlier));
        ensure!(!self.has_leapt, Unavailable::ClockLeap);
        Ok(reply)
    }

    fn pass_on(&mut self, answer: Answer, caller: Option<oneshot::Sender<Reply>>) -> Result<()> {
        let reply = self.accept(answer)?;
        _ = caller.map(|caller| caller.send(reply));
        Ok(())
    }

    async fn beat(&mut self, server: &mut Server, gate: &Arc<str>) -> Result<()> {
        let began = Instant::now();
        let trusted_until = self.connector.primary_at(server).await? + TRUST;
        ensure!(began < trusted_until, Unavailable::NoSentinel);
        let evicts_only_volatile = u8::from(server.evicts_only_volatile());
        let arguments = arguments![self.cursor, evicts_only_volatile, self.denials_version];
        let beat = self.command("beat", gate, None, &arguments);
        let reply = self.accept(perform(beat, server.connection.clone()).await)?;
        let now = self.reading.map_or(0, |it| it.time.as_micros() as u64);
        let is_catching_up = self.cursor == 0;
        self.cursor = now;
        if text(&reply, 2) != self.denials_version {
            self.denials_version = text(&reply, 2).into();
            _ = self.events.send(Event::Denials(text(&reply, 3).into()));
        }
        let events = (4..reply.len()).map(|at| text(&reply, at));
        for event in events.filter_map(|text| Event::parse(text, gate, now, is_catching_up)) {
            _ = self.events.send(event);
        }
        let has_other_ca = text(&reply, 0).split(' ').any(|other| !other.ends_with(&self.ca));
        let had_other_ca = self.fleet.has_other_ca.swap(has_other_ca, Relaxed);
        if has_other_ca && !had_other_ca {
            tracing::error!(
                "ANOTHER GATE IN THE CLUSTER HAS A DIFFERENT CA. Clients that trust one will fail at the other: \
                 give every gate the same tls.ca_cert and tls.ca_key"
            );
        }
        if text(&reply, 1) == "1" {
            self.fleet.log.warn(
                "a gate of version 0.1 uses the cluster's server, so this one sends nothing until that has stopped",
            );
        }
        let needs_sentinel = trusted_until < began + TRUST;
        let cause = if needs_sentinel { Unavailable::NoSentinel } else { Unavailable::Unreachable };
        self.fleet.liveness.store(Liveness { gate: gate.clone(), trusted_until, cause }.into());
        Ok(())
    }
}

async fn perform(command: Cmd, mut connection: MultiplexedConnection) -> Answer {
    let sent = Instant::now();
    let mut reply: Reply = command.query_async(&mut connection).await?;
    let time = micros(&String::from_utf8_lossy(&reply.pop().unwrap_or_default()));
    Ok((reply, Reading { time, sent, answered: Instant::now() }))
}

impl Event {
    /// An old resume only ends the pause. Its host is left empty, so robots.txt is not refetched.
    fn parse(text: &str, own_gate: &str, now: u64, is_old: bool) -> Option<Self> {
        let (_, text) = text.split_once(' ').filter(|(gate, _)| *gate != own_gate)?;
        let (kind, rest) = text.split_once(' ')?;
        let (time, rest) = rest.split_once(' ')?;
        let time: u64 = time.parse().ok()?;
        let (first, rest) = rest.split_once(' ')?;
        if kind == "resume" {
            return Some(Self::Resume(if is_old { "" } else { first }.into(), rest.into()));
        }
        let (url_hash, rest) = rest.split_once(' ')?;
        let (key, cause) = rest.split_once('\n')?;
        let pause = SharedPause {
            left: Duration::from_micros(time.saturating_sub(now)),
            backoff: micros(first),
            url_hash: url_hash.parse().ok()?,
            cause: cause.into(),
        };
        (!is_old || !pause.left.is_zero()).then(|| Self::Pause(key.into(), pause))
    }
}
