//! Keeps one connection to the server, on a thread of its own, and says whether it can be trusted.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use arc_swap::ArcSwap;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use redis::aio::MultiplexedConnection;
use redis::{Cmd, cmd};
use tokio::sync::{mpsc, oneshot};

use super::clock::Reading;
use super::log::Log;
use super::server::{Connector, Server};
use super::{SharedPause, Unavailable};
use crate::config;

const SCRIPT: &str = include_str!("fleet.lua");
const BEAT_EVERY: Duration = Duration::from_millis(250);
/// How long a beat vouches for the server. The script's SETTLE must be longer.
const TRUST: Duration = Duration::from_secs(1);
const RECONNECT_AFTER: Duration = Duration::from_millis(100);
/// Before founding an epoch on an empty server, a gate leaves this long for others to say that it has lost its data.
const FOUND_AFTER: Duration = Duration::from_millis(600);
const REPLY_TIME: Duration = Duration::from_millis(1500);

pub enum Event {
    /// The server may know nothing of this gate's pauses and counts.
    Joined,
    Pause(String, SharedPause),
    /// The host, and the key that it is paced under.
    Resume(String, String),
}

pub(super) type Reply = Vec<Vec<u8>>;

struct Call {
    operation: &'static str,
    gate: Arc<str>,
    /// The key of a host's copies, if the operation needs it.
    key: Option<String>,
    arguments: Vec<Vec<u8>>,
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
    /// New with each connection, so that whatever was lost with the last one lapses with it.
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
    /// The server's time at the last news heard.
    cursor: u64,
    /// The last on this connection.
    reading: Option<Reading>,
    /// Until the server has been told.
    has_leapt: bool,
    /// A beat would undo that.
    has_left: bool,
    /// Whether the log's last word is that the server cannot be used.
    is_logged_as_down: bool,
}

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
    /// `None` if the settings name no cluster. `ca` is the fingerprint of this gate's CA.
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
            reading: None,
            has_leapt: false,
            has_left: false,
            is_logged_as_down: false,
        };
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        runtime.spawn(task.connector.watch_sentinels(fleet.log.clone()));
        std::thread::Builder::new()
            .name("cluster".into())
            .spawn(move || runtime.block_on(task.keep(queue)))?;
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

    /// Calls reach the server in the order that they are made. One made while it is away waits for it.
    pub(super) fn send(
        &self,
        operation: &'static str,
        gate: Arc<str>,
        key: Option<String>,
        arguments: Vec<Vec<u8>>,
    ) {
        _ = self.calls.send(Call { operation, gate, key, arguments, reply: None });
    }

    pub(super) async fn call(
        &self,
        operation: &'static str,
        gate: Arc<str>,
        key: Option<String>,
        arguments: Vec<Vec<u8>>,
    ) -> Result<Reply, Unavailable> {
        self.check()?;
        let (sender, reply) = oneshot::channel();
        _ = self.calls.send(Call { operation, gate, key, arguments, reply: Some(sender) });
        let reply = tokio::time::timeout(REPLY_TIME, reply).await.ok().and_then(Result::ok);
        reply.ok_or_else(|| self.liveness.load().cause)
    }

    /// Frees this gate's places at once, after all that it has told the server.
    pub async fn leave(&self) {
        _ = self.call("leave", self.gate(), None, Vec::new()).await;
    }
}

/// Arguments of any types that print.
macro_rules! arguments {
    ($($argument:expr),*) => { Vec::from([$($argument.to_string().into_bytes()),*]) };
}
pub(super) use arguments;

impl ConnectionTask {
    async fn keep(mut self, mut calls: mpsc::UnboundedReceiver<Call>) {
        let began = Instant::now();
        loop {
            match self.join(began.elapsed() >= FOUND_AFTER).await {
                Ok(Some((server, gate))) => {
                    let failure = self.serve(server, gate, &mut calls).await;
                    self.stand_down(&failure);
                }
                Ok(None) => {}
                Err(failure) => self.stand_down(&failure),
            }
            tokio::time::sleep(RECONNECT_AFTER).await;
        }
    }

    fn stand_down(&mut self, failure: &anyhow::Error) {
        let (gate, cause) = (self.fleet.gate(), Unavailable::of(failure));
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

    fn command(
        &self,
        operation: &str,
        gate: &str,
        key: Option<&str>,
        arguments: &[Vec<u8>],
    ) -> Cmd {
        let common =
            ["state", "news", "epoch", "gates"].map(|name| format!("{}:{name}", self.fleet.prefix));
        let mut command = cmd("EVALSHA");
        command
            .arg(&self.script)
            .arg(common.len() + usize::from(key.is_some()))
            .arg(&common)
            .arg(key)
            .arg(operation)
            .arg(&self.token)
            .arg(gate);
        arguments.iter().fold(&mut command, |command, argument| command.arg(argument.as_slice()));
        command
    }

    /// `None` while an empty server is being left for others to speak up about.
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
        let join = self.command(
            "join",
            "",
            None,
            &arguments![
                server.identity,
                random_name(),
                u8::from(may_found),
                u8::from(self.has_leapt),
                u8::from(server.may_have_evicted_clocks())
            ],
        );
        let reply: Reply = join.query_async(&mut server.connection).await?;
        let token = text(&reply, 0);
        if token.is_empty() {
            return Ok(None);
        }
        self.reading = None;
        self.has_leapt = false;
        if text(&reply, 1) == "1" {
            self.fleet.log.warn(
                "the cluster's server has no clocks and has been evicting keys, so every host counts as just visited",
            );
        }
        if token != self.token {
            if !self.token.is_empty() {
                let hint = server.eviction_policy.as_ref().map(|policy| {
                    format!(". If it is full, maxmemory-policy {policy} has evicted the clocks")
                });
                self.fleet.log.warn(&format!(
                    "the cluster's server has changed or lost its data, so every host counts as just visited{}",
                    hint.unwrap_or_default()
                ));
            }
            (self.token, self.cursor) = (token.into(), 0);
            crate::store::write_atomically(&self.token_file, token.as_bytes(), 0o600)
                .unwrap_or_else(|error| {
                    tracing::error!("cannot write {}: {error}", self.token_file.display())
                });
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
        if std::mem::take(&mut self.is_logged_as_down) {
            tracing::warn!("the cluster's server at {} can be used again", server.address);
        }
        _ = self.events.send(Event::Joined);
        let (mut pending, mut beats) = (FuturesUnordered::new(), tokio::time::interval(BEAT_EVERY));
        beats.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        loop {
            let step = tokio::select! {
                biased;
                Some((answer, asker)) = pending.next() => self.pass_on(answer, asker),
                _ = beats.tick(), if !self.has_left => self.beat(&mut server, &gate).await,
                Some(call) = calls.recv() => {
                    self.has_left |= call.operation == "leave";
                    // An answer that nobody waits for any more would only take a slot.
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
    fn accept(&mut self, answer: Result<(Reply, Reading)>) -> Result<Reply> {
        let (reply, reading) = answer?;
        let earlier = self.reading.replace(reading);
        self.has_leapt = earlier.is_some_and(|earlier| reading.has_leapt_since(&earlier));
        ensure!(!self.has_leapt, Unavailable::ClockLeap);
        Ok(reply)
    }

    fn pass_on(
        &mut self,
        answer: Result<(Reply, Reading)>,
        asker: Option<oneshot::Sender<Reply>>,
    ) -> Result<()> {
        let reply = self.accept(answer)?;
        _ = asker.map(|asker| asker.send(reply));
        Ok(())
    }

    async fn beat(&mut self, server: &mut Server, gate: &Arc<str>) -> Result<()> {
        let began = Instant::now();
        let trusted_until = self.connector.primary_at(server).await? + TRUST;
        ensure!(began < trusted_until, Unavailable::NoSentinel);
        let beat = self.command(
            "beat",
            gate,
            None,
            &arguments![self.cursor, u8::from(server.evicts_only_volatile())],
        );
        let reply = self.accept(perform(beat, server.connection.clone()).await)?;
        let now = self.reading.map_or(0, |it| it.time.as_micros() as u64);
        let is_catching_up = std::mem::replace(&mut self.cursor, now) == 0;
        for events in (2..reply.len())
            .filter_map(|at| Event::parse(text(&reply, at), gate, now, is_catching_up))
        {
            _ = self.events.send(events);
        }
        let has_other_ca = text(&reply, 0).split(' ').any(|other| !other.ends_with(&self.ca));
        if !self.fleet.has_other_ca.swap(has_other_ca, Relaxed) && has_other_ca {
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
        let cause = if trusted_until < began + TRUST {
            Unavailable::NoSentinel
        } else {
            Unavailable::Unreachable
        };
        self.fleet.liveness.store(Liveness { gate: gate.clone(), trusted_until, cause }.into());
        Ok(())
    }
}

async fn perform(command: Cmd, mut connection: MultiplexedConnection) -> Result<(Reply, Reading)> {
    let asked = Instant::now();
    let mut reply: Reply = command.query_async(&mut connection).await?;
    let time = micros(&String::from_utf8_lossy(&reply.pop().unwrap_or_default()));
    Ok((reply, Reading { time, asked, answered: Instant::now() }))
}

impl Event {
    /// Of an old resume, only its end to the pause still matters, and not its refetch.
    fn parse(text: &str, own_gate: &str, now: u64, is_old: bool) -> Option<Self> {
        let (_, text) = text.split_once(' ').filter(|(gate, _)| *gate != own_gate)?;
        let mut words = text.splitn(3, ' ');
        let (kind, time, rest) = (words.next()?, words.next()?.parse::<u64>().ok()?, words.next()?);
        let (first, rest) = rest.split_once(' ')?;
        if kind == "resume" {
            return Some(Self::Resume(if is_old { "" } else { first }.into(), rest.into()));
        }
        let (url_hash, key) = rest.split_once(' ')?;
        let pause = SharedPause {
            left: Duration::from_micros(time.saturating_sub(now)),
            backoff: micros(first),
            url_hash: url_hash.parse().ok()?,
        };
        (!is_old || !pause.left.is_zero()).then(|| Self::Pause(key.into(), pause))
    }
}
