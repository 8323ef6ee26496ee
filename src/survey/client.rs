//! Asks the gate about a site, and fetches through it.

use std::net::SocketAddr;

use anyhow::{Context, Result, bail};
use bytes::Bytes;
use http_body_util::{BodyExt, Empty};
use hyper::header::{ACCEPT, ACCEPT_ENCODING, HOST, LOCATION};
use hyper::{HeaderMap, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;

use crate::app::Channel;
use crate::app::protocol::{PortClosed, Request};
use crate::gate::{BriefVerdict, SiteSummary};
use crate::http::refusal::Reason;
use crate::policy::RunOptions;
use crate::target::Target;

const MAX_REDIRECTS: usize = 10;

pub struct GateClient {
    gate: Channel,
    options: RunOptions,
    port: SocketAddr,
}

pub struct Page {
    /// Where the redirects ended.
    pub url: Target,
    pub fields: HeaderMap,
    /// With any content coding still on it.
    pub body: Vec<u8>,
    pub is_cut: bool,
}

#[derive(Debug, thiserror::Error)]
#[error("the site answered {0}")]
pub struct Unsuccessful(pub StatusCode);

impl GateClient {
    pub async fn new(mut gate: Channel, options: RunOptions) -> Result<Self> {
        // Purposes are held against the URLs that a site lists, not against reading the list.
        let port = gate
            .ask(&Request::OpenPort(RunOptions { metadata_only: true, ..options.clone() }))
            .await?;
        Ok(Self { gate, options, port })
    }

    /// The root of a site given as a URL or a bare host, and the gate's facts about it.
    /// A bare host means https, or http if only that answers.
    pub async fn find(&mut self, site: &str, is_audit: bool) -> Result<(Target, SiteSummary)> {
        let schemes: &[&str] = if site.contains("://") { &[""] } else { &["https://", "http://"] };
        let mut first = None;
        for scheme in schemes {
            let url = Target::parse(&format!("{scheme}{}", site.trim()))
                .with_context(|| format!("`{site}` is not a site"))?;
            let request = Request::SiteSummary {
                options: self.options.clone(),
                origin: url.origin.to_string(),
                is_audit,
            };
            let summary: SiteSummary = self.gate.ask(&request).await?;
            let is_silent = |(reason, cause): &(Reason, String)| {
                *reason == Reason::RobotsUnreachable && !cause.contains("the site answered")
            };
            if !summary.refusal.as_ref().is_some_and(is_silent) {
                return Ok((url, summary));
            }
            first.get_or_insert((url, summary));
        }
        first.context("no scheme was tried")
    }

    pub async fn check_brief(&mut self, urls: Vec<String>) -> Result<Vec<BriefVerdict>> {
        self.gate.ask(&Request::CheckBrief { options: self.options.clone(), urls }).await
    }

    /// Follows redirects, and reads up to `limit` bytes.
    pub async fn get(&self, mut url: Target, limit: usize) -> Result<Page> {
        for _ in 0..=MAX_REDIRECTS {
            let (mut sender, connection) = hyper::client::conn::http1::Builder::new()
                .max_headers(1100)
                .handshake(TokioIo::new(
                    TcpStream::connect(self.port).await.context("the gate has stopped")?,
                ))
                .await?;
            tokio::spawn(connection);
            let request = hyper::Request::get(url.to_string()).header(HOST, url.origin.authority());
            let request = request
                .header(ACCEPT, "*/*")
                .header(ACCEPT_ENCODING, "gzip")
                .body(Empty::<Bytes>::new())?;
            let (head, mut incoming) = sender.send_request(request).await?.into_parts();
            if let Some(location) =
                head.headers.get(LOCATION).filter(|_| head.status.is_redirection())
            {
                url = url
                    .join_header(location)
                    .context("it redirects to a URL that cannot be used")?;
                continue;
            }
            let mut body = Vec::new();
            while body.len() <= limit
                && let Some(frame) = incoming.frame().await
            {
                body.extend_from_slice(
                    &frame.context("it broke off")?.into_data().unwrap_or_default(),
                );
            }
            if let Some(reason) = crate::http::headers::text(&head.headers, "crawlgate-refusal") {
                let text = String::from_utf8_lossy(&body);
                bail!(
                    "{reason}: {}",
                    text.split("\n\n")
                        .nth(1)
                        .unwrap_or_default()
                        .split_whitespace()
                        .collect::<Vec<_>>()
                        .join(" ")
                );
            }
            if !head.status.is_success() {
                return Err(Unsuccessful(head.status).into());
            }
            return Ok(Page { url, fields: head.headers, is_cut: body.len() > limit, body });
        }
        bail!("it redirects more than {MAX_REDIRECTS} times")
    }

    /// Returns when the journal has every fetch.
    pub async fn finish(mut self) -> Result<()> {
        let closed: PortClosed = self.gate.ask(&Request::ClosePort).await?;
        closed.journal_problem.map_or(Ok(()), |problem| bail!(problem))
    }
}
