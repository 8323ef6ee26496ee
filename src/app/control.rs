//! Answers one command's connection to the control socket.

use std::collections::HashSet;
use std::future::ready;
use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio::net::UnixStream;
use tokio::task::coop::consume_budget;

use super::logging::Verbose;
use super::protocol::{Attached, CacheStatus, Request, Status, VERSION};
use super::running::DRAIN_TIMEOUT;
use super::{App, Channel, Role};
use crate::cache::{Purge, Usage};
use crate::config::{ProxyUrl, Purposes, Source};
use crate::gate::{BriefVerdict, Finding, Gate, Recheck, SiteSummary};
use crate::journal::Record;
use crate::policy::{Caller, CheckResult, Policy, RunOptions};
use crate::proxy::{Listener, RunStatus};
use crate::store::Traffic;
use crate::target::Target;
use crate::upstream::Proxies;
use crate::util::text::counted;

/// How long a run's port drains. It is short, because the command has already ended.
const PORT_DRAIN_TIMEOUT: Duration = Duration::from_secs(3);

struct Session {
    app: Arc<App>,
    is_attached: bool,
    verbose: Option<Verbose>,
    port: Option<Arc<Listener>>,
    /// The journal's count of lost records when the session began.
    unrecorded_before: usize,
    /// Built once, so that every check shares one route and its pooled connections.
    check_options: Option<RunOptions>,
    files_noted: Mutex<HashSet<String>>,
    recheck: Recheck,
}

pub async fn serve(app: Arc<App>, stream: UnixStream) {
    let mut channel = Channel::new(stream);
    let mut session = Session {
        app: app.clone(),
        is_attached: false,
        verbose: None,
        port: None,
        unrecorded_before: app.gate.journal.health.unrecorded.load(Relaxed),
        check_options: None,
        files_noted: Mutex::default(),
        recheck: Recheck::default(),
    };
    while let Some(Ok(request)) = app.stop.run_until_cancelled(channel.receive()).await {
        // Biased, so that the answer to a request that stops the gate is still sent.
        tokio::select! {
            biased;
            answered = session.answer(request, &mut channel) => if answered.is_err() { break },
            () = app.stop.cancelled() => break,
        }
    }
    // Close first, so that a run learns of a stop before the drain.
    drop(channel);
    session.close_port(None).await;
    if session.is_attached {
        let mut users = app.users.lock();
        users.count -= 1;
        users.last_seen = Instant::now();
    }
}

impl Session {
    async fn answer(&mut self, request: Request, channel: &mut Channel) -> io::Result<()> {
        let app = &self.app;
        let is_connected = app.gate.pacer.cut_off().is_none();
        match request {
            Request::Status => channel.reply(status(app).map(Ok)).await,
            Request::GiveWay => channel.reply(ready(app.stop_if_idle_for(Duration::ZERO))).await,
            Request::Attach(source) => channel.reply(ready(self.attach(&source))).await,
            Request::Verbose => channel.reply(ready(Ok(self.enable_verbose()))).await,
            Request::OpenPort(options) => channel.reply(ready(self.open_port(options))).await,
            Request::RunStatus(port) => channel.reply(run_status(app, port)).await,
            Request::ClosePort { exit_code } => {
                channel.reply(self.close_port(Some(exit_code)).map(Ok)).await
            }
            Request::Check { options, urls } => channel.reply(self.check(options, urls)).await,
            Request::CheckBrief { options, urls } => {
                channel.reply(self.check_brief(options, urls)).await
            }
            Request::Recheck { options, urls, had_rules } => {
                channel.reply(self.recheck(options, urls, had_rules)).await
            }
            Request::SiteSummary { options, origin, is_audit } => {
                channel.reply(self.summary(options, &origin, is_audit)).await
            }
            Request::Deny { domain, why, length } => {
                let denied = app.gate.deny(domain, why, length).map(|it| (it, is_connected));
                channel.reply(ready(denied)).await
            }
            Request::Lift { domain } => {
                let lifted = app.gate.lift(&domain).map(|it| (it, is_connected));
                channel.reply(ready(lifted)).await
            }
            Request::Denials => channel.reply(ready(Ok(app.gate.denials()))).await,
            Request::CacheStatus => channel.reply(cache_status(&app.gate)).await,
            Request::Purge { what } => channel.reply(purge(&app.gate, what)).await,
            Request::Resume { host } => channel.reply(resume(&app.gate, &host)).await,
        }
    }

    fn attach(&mut self, wanted: &Source) -> Result<Attached> {
        let app = &self.app;
        // A command that names no settings accepts those of `serve`.
        let agrees =
            app.source.same_policy(wanted) || app.role == Role::Serving && wanted.is_default();
        if app.stop.is_cancelled() || !agrees && app.stop_if_idle_for(Duration::ZERO)? {
            return Ok(Attached::Leaving);
        }
        ensure!(
            agrees,
            "the gate in {} (process {}) runs with {}, and this command asks for {wanted}. \
             Use the same settings, or another --state-dir",
            app.state.path().display(),
            std::process::id(),
            app.source,
        );
        app.reload_if_changed();
        if !self.is_attached {
            self.is_attached = true;
            app.users.lock().count += 1;
        }
        Ok(Attached::Yes)
    }

    fn enable_verbose(&mut self) -> String {
        self.verbose = Some(Verbose::start());
        match self.app.role {
            Role::OnDemand => self.app.state.log().display().to_string(),
            Role::Serving => format!("the stderr of process {}", std::process::id()),
        }
    }

    fn open_port(&mut self, options: RunOptions) -> Result<SocketAddr> {
        let policy = self.app.gate.policy();
        let any_port = SocketAddr::from((Ipv4Addr::LOCALHOST, 0));
        let run_options = run_options(&self.app, &policy, options)?;
        if let Err(refusal) = policy.caller_for(&run_options) {
            let names: Vec<_> = policy.settings.crawlers().map(|it| it.name.as_str()).collect();
            match run_options.crawler {
                Some(_) => bail!(refusal.cause),
                None => bail!("say which crawler this is with --crawler: {}", names.join(", ")),
            }
        }
        let port = Listener::open(&self.app.gate, &self.app.workers, any_port, Some(run_options))
            .context("cannot open a port")?;
        self.app.ports.lock().insert(port.address, Arc::downgrade(&port));
        Ok(self.port.insert(port).address)
    }

    async fn close_port(&mut self, exit_code: Option<u8>) -> RunStatus {
        let Some(port) = self.port.clone() else { return RunStatus::default() };
        self.app.ports.lock().remove(&port.address);
        port.close(if self.app.stop.is_cancelled() { DRAIN_TIMEOUT } else { PORT_DRAIN_TIMEOUT })
            .await;
        self.port = None;
        let status = port.end_run(exit_code).await;
        let journal_problem = status.journal_problem.or_else(|| {
            let lost =
                self.app.gate.journal.health.unrecorded.load(Relaxed) - self.unrecorded_before;
            let refusals = counted(lost as u64, "refusal");
            (lost > 0)
                .then(|| format!("the gate's journal was full, and has no record of {refusals}"))
        });
        RunStatus { journal_problem, ..status }
    }

    fn caller(&mut self, options: RunOptions) -> Result<Caller> {
        let policy = self.app.gate.policy();
        let run_options = match &mut self.check_options {
            Some(run_options) => run_options,
            none => none.insert(run_options(&self.app, &policy, options)?),
        };
        policy.caller_for(run_options).map_err(|refusal| anyhow!(refusal.cause))
    }

    async fn summary(
        &mut self,
        options: RunOptions,
        origin: &str,
        is_audit: bool,
    ) -> Result<(SiteSummary, bool)> {
        let caller = self.caller(options)?;
        let root = Target::parse(origin)?;
        let summary = SiteSummary::gather(&caller, &root, self.app.workers.first(), is_audit).await;
        if is_audit {
            let record = Record::of_action("AUDIT", origin, String::new());
            self.app.gate.note(Record { crawler: (*caller.crawler).into(), ..record });
        }
        summary.map_err(|refusal| anyhow!("{}. {}", refusal.cause, refusal.advice))
    }

    async fn recheck(
        &mut self,
        options: RunOptions,
        urls: Vec<String>,
        had_rules: bool,
    ) -> Result<Vec<Option<Finding>>> {
        let (policy, purposes) =
            (self.app.gate.policy(), Purposes::declared(options.purposes.iter().copied()));
        // The first batch's proxies are kept, so that all share one route.
        let proxies = match &self.check_options {
            Some(first) => first.proxies.clone(),
            None => self
                .check_options
                .insert(run_options(&self.app, &policy, options.clone())?)
                .proxies
                .clone(),
        };
        let caller = policy
            .caller_for(&RunOptions { proxies, ..options })
            .map_err(|it| anyhow!(it.cause))?;
        Ok(self
            .recheck
            .judge(self.app.workers.first(), &caller.for_recheck(purposes), &urls, had_rules)
            .await)
    }

    async fn check_brief(
        &mut self,
        options: RunOptions,
        urls: Vec<String>,
    ) -> Result<Vec<BriefVerdict>> {
        let caller = self.caller(options)?;
        let mut verdicts = Vec::with_capacity(urls.len());
        for url in urls {
            verdicts.push(self.app.workers.first().check_brief(&url, &caller).await);
            // Yield, so that heartbeats are sent during a long list.
            consume_budget().await;
        }
        Ok(verdicts)
    }

    async fn check(&mut self, options: RunOptions, urls: Vec<String>) -> Result<Vec<CheckResult>> {
        let caller = self.caller(options)?;
        let is_new = |sha256: &str| self.files_noted.lock().insert(sha256.into());
        Ok(self.app.workers.first().check_all(urls, &caller, is_new).await)
    }
}

/// Adds the proxies from the command's environment. If only one scheme has a proxy, both use it.
fn run_options(app: &App, policy: &Policy, options: RunOptions) -> Result<RunOptions> {
    ensure!(
        options.replay.is_none() || policy.settings.cache.enabled,
        "--replay needs the cache, and cache.enabled is false"
    );
    let proxy_for = |scheme: usize| {
        let Some(text) = &options.proxy_urls[scheme] else { return anyhow::Ok(None) };
        let url: ProxyUrl = text
            .parse()
            .map_err(|why| anyhow!("a proxy variable in the environment cannot be used: {why}"))?;
        let localhost = (url.host.as_str() == "localhost").then_some(Ipv4Addr::LOCALHOST.into());
        let address = url.host.address().or(localhost).map(|ip| SocketAddr::new(ip, url.port));
        let is_ours =
            |it: &SocketAddr| policy.network.own.holds(*it) || *it == policy.settings.listen.0;
        let Some(ours) = address.filter(is_ours) else {
            return Ok(Some(Arc::new(Proxies::new(&[url]))));
        };
        // A run inside another run inherits the outer run's proxies.
        let outer = app.ports.lock().get(&ours).and_then(Weak::upgrade);
        Ok(outer.and_then(|it| Some(it.run_options.as_ref()?.proxies.as_ref()?[scheme].clone())))
    };
    let http = proxy_for(0)?;
    let https = proxy_for(1)?;
    let proxies = http.clone().or(https.clone()).zip(https.or(http)).map(Into::into);
    Ok(RunOptions { proxies, ..options })
}

async fn run_status(app: &App, port: SocketAddr) -> Result<RunStatus> {
    let port = app.ports.lock().get(&port).and_then(Weak::upgrade);
    Ok(port.context("no run has that port")?.run_status().await)
}

async fn status(app: &App) -> Status {
    let journal = &app.gate.journal;
    let is_failing = journal.health.is_failing.load(Relaxed);
    Status {
        version: VERSION,
        process: std::process::id(),
        listen: app.address(),
        journal_problem: if is_failing { journal.clone().problem().await } else { None },
    }
}

async fn resume(gate: &Gate, host: &str) -> Result<(Option<Duration>, bool)> {
    let host = host.parse()?;
    let is_known = gate.knows(&host).await?;
    Ok((gate.resume(&host).await?, is_known))
}

async fn cache_status(gate: &Gate) -> Result<CacheStatus> {
    gate.store_traffic();
    let Traffic { hits, revalidated, misses, spared_bytes, .. } =
        gate.store.traffic_since(0).await?.into_iter().map(|it| it.1).sum();
    let Usage { entries, bytes } = gate.cache.usage().await?;
    let max_bytes = gate.policy().settings.cache.disk_size.0;
    let hit_rate =
        Some(hits as f64 / (hits + revalidated + misses) as f64).filter(|rate| rate.is_finite());
    Ok(CacheStatus { entries, bytes, max_bytes, hits, revalidated, misses, hit_rate, spared_bytes })
}

async fn purge(gate: &Gate, what: Option<String>) -> Result<u64> {
    let what = match what {
        Some(url) if url.contains("://") => Purge::Url(Target::parse(&url)?),
        Some(host) => Purge::Host(
            host.trim().parse().ok().context("give a whole URL, or a host with no port or path")?,
        ),
        None => Purge::All,
    };
    Ok(gate.cache.purge(&what).await?)
}
