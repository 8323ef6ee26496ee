//! A run's dealings with its gate, on this machine or on another.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};

use super::{Args, relay};
use crate::app::Channel;
use crate::app::protocol::Request;
use crate::cli::remote::{GATE_VARIABLE, Line, Remote};
use crate::cli::variables::{self, Variables};
use crate::cli::{GlobalArgs, local, own_runs};
use crate::config::ProxyUrl;
use crate::policy::RunOptions;
use crate::proxy::{Ask, Question, RemoteRunOptions, Reply, RunStatus};
use crate::store::StateDir;
use crate::tls::ClientFiles;

/// What the command needs to know of the gate.
pub struct Session {
    /// On 127.0.0.1. It takes proxy requests and captured connections alike.
    pub port: SocketAddr,
    pub url: ProxyUrl,
    pub files: ClientFiles,
    pub first_status: RunStatus,
    pub gate: Gate,
}

pub enum Gate {
    Local(StateDir),
    Remote(Remote, RemoteRunOptions),
}

impl Session {
    /// The port stays open for as long as the channel does.
    pub async fn local(args: &Args, global: &GlobalArgs) -> Result<(Self, Channel)> {
        let state = global.state()?;
        let mut channel = local::attach_in(&state, global).await?;
        let options = RunOptions {
            command: args.program(),
            replay: args.replay.map(|it| it.0),
            pass_through: args.pass_through.clone(),
            subresources: args.subresources,
            ..args.crawling.options()
        };
        let port = channel.call(&Request::OpenPort(options)).await?;
        let first_status = channel.call(&Request::RunStatus(port)).await?;
        let (url, files) = (variables::local_url(port), ClientFiles::in_folder(state.path()));
        Ok((Self { port, url, files, first_status, gate: Gate::Local(state) }, channel))
    }

    pub async fn remote(args: &Args, global: &GlobalArgs, remote: Remote) -> Result<Self> {
        let purposes = remote.purposes_for(&args.crawling, global)?;
        Remote::reject_flag("--replay", args.replay.is_some())?;
        Remote::reject_flag("--pass-through", !args.pass_through.is_empty())?;
        Remote::reject_flag("--subresources", args.subresources.is_some())?;
        ensure!(
            !variables::names_another_proxy(&remote.url),
            "the environment names another proxy, which the team's gate would not use. Unset it, or make it an [[upstream]] there"
        );
        let mut token = [0; 16];
        aws_lc_rs::rand::fill(&mut token).map_err(|_| anyhow!("the system has no randomness"))?;
        let options = RemoteRunOptions {
            purposes,
            token: u128::from_le_bytes(token),
            command: args.program(),
        };
        let files = remote.client_files().await?;
        let first_status = remote.status(&options).await?;
        own_runs::remember(&remote, first_status.id.as_deref().unwrap_or_default(), options.token)?;
        let port = relay::start(&remote, options.clone())?;
        let url =
            ProxyUrl { credentials: remote.url.credentials.clone(), ..variables::local_url(port) };
        Ok(Self { port, url, files, first_status, gate: Gate::Remote(remote, options) })
    }

    /// The addresses at which the gate itself is reached.
    pub async fn gate_addresses(&self) -> Vec<SocketAddr> {
        let mut addresses = vec![self.port];
        if let Gate::Remote(Remote { url, .. }, _) = &self.gate {
            let found = tokio::net::lookup_host((url.host.unbracketed(), url.port)).await;
            addresses.extend(found.into_iter().flatten());
        }
        addresses
    }

    /// A run inside this one then goes the same way, with the same purposes.
    pub fn variables_for_inner_runs(&self) -> Variables {
        match &self.gate {
            Gate::Remote(remote, _) if std::env::var_os(GATE_VARIABLE).is_some() => {
                vec![(GATE_VARIABLE, Remote { url: self.url.clone(), ..remote.clone() }.join_url())]
            }
            _ => Vec::new(),
        }
    }

    pub fn poll_interval(&self) -> Duration {
        Duration::from_millis(if matches!(self.gate, Gate::Local(_)) { 500 } else { 1000 })
    }

    /// `None` if a local gate has gone, which its channel will show.
    pub async fn poll(&self) -> Result<Option<RunStatus>> {
        match &self.gate {
            Gate::Local(state) => local::poll(state, &Request::RunStatus(self.port)).await,
            Gate::Remote(remote, options) => remote.status(options).await.map(Some),
        }
    }

    pub async fn close(&self, channel: Option<Channel>, exit_code: u8) -> Result<RunStatus> {
        let mut status = None;
        if let Some(mut channel) = channel {
            status =
                Some(channel.call(&Request::ClosePort { exit_code }).await.context("no summary")?);
        } else if let Gate::Remote(remote, options) = &self.gate {
            let ask = Ask {
                question: Question::EndRun { token: options.token, exit_code },
                own_run: None,
            };
            let keep = |line: Line| {
                if let Line::Reply(Reply::Ended(last)) = line {
                    status = Some(*last);
                }
                Ok(())
            };
            remote.ask(&ask, "", keep).await.context("no summary")?;
        }
        let status: RunStatus = status.context("no summary")?;
        ensure!(
            status.started_at == self.first_status.started_at,
            "the gate restarted while the command ran, so requests may have failed and there is no summary"
        );
        Ok(status)
    }

    /// Adds where to look, or whom to tell.
    pub fn journal_error(&self, problem: &str) -> anyhow::Error {
        match &self.gate {
            Gate::Local(state) => {
                anyhow!("{problem}. The journal is {}", state.journal().display())
            }
            Gate::Remote(remote, _) => anyhow!("{problem}. Tell whoever runs {}", remote.url),
        }
    }
}
