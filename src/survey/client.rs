//! Asks the gate about a site, and fetches through it.

use std::net::SocketAddr;

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use http_body_util::{BodyExt, Empty};
use hyper::body::Incoming;
use hyper::client::conn::http1;
use hyper::header::{ACCEPT, ACCEPT_ENCODING, HOST, HeaderValue, LOCATION};
use hyper::{HeaderMap, Response, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;

use crate::app::Channel;
use crate::app::protocol::Request;
use crate::gate::{BriefVerdict, SiteSummary};
use crate::http::headers;
use crate::policy::RunOptions;
use crate::proxy::RunStatus;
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
    pub status: StatusCode,
    pub headers: HeaderMap,
    /// Still compressed, if it was sent so.
    pub body: Vec<u8>,
    pub is_truncated: bool,
}

impl Page {
    pub fn redirect(&self) -> Option<&HeaderValue> {
        self.headers.get(LOCATION).filter(|_| self.status.is_redirection())
    }
}

#[derive(Debug, thiserror::Error)]
#[error("the site answered {0}")]
pub struct Unsuccessful(pub StatusCode);

impl GateClient {
    pub async fn new(mut gate: Channel, options: RunOptions) -> Result<Self> {
        // Purposes apply to the URLs in a sitemap, not to fetching the sitemap.
        let open = Request::OpenPort(RunOptions { metadata_only: true, ..options.clone() });
        let port = gate.call(&open).await?;
        Ok(Self { gate, options, port })
    }

    /// Parses a site given as a URL or a bare host, and gets the gate's summary of it.
    /// A bare host means https, or http if only that answers.
    pub async fn find(&mut self, site: &str, is_audit: bool) -> Result<(Target, SiteSummary)> {
        let schemes: &[&str] = if site.contains("://") { &[""] } else { &["https://", "http://"] };
        let mut first = None;
        for scheme in schemes {
            let url = Target::parse(&format!("{scheme}{}", site.trim()))
                .with_context(|| format!("`{site}` is not a site"))?;
            let origin = url.origin.to_string();
            let request = Request::SiteSummary { options: self.options.clone(), origin, is_audit };
            let (summary, is_silent): (SiteSummary, bool) = self.gate.call(&request).await?;
            if !is_silent {
                return Ok((url, summary));
            }
            first.get_or_insert((url, summary));
        }
        first.context("no scheme was tried")
    }

    pub async fn check_brief(&mut self, urls: Vec<String>) -> Result<Vec<BriefVerdict>> {
        self.gate.call(&Request::CheckBrief { options: self.options.clone(), urls }).await
    }

    /// Follows redirects, and reads up to `limit` bytes.
    pub async fn get(&self, mut url: Target, limit: usize) -> Result<Page> {
        for _ in 0..=MAX_REDIRECTS {
            let page = self.get_once(url, limit, HeaderMap::new()).await?;
            let Some(location) = page.redirect() else {
                ensure!(page.status.is_success(), Unsuccessful(page.status));
                return Ok(page);
            };
            url = page
                .url
                .join_header(location)
                .context("it redirects to a URL that cannot be used")?;
        }
        bail!("it redirects more than {MAX_REDIRECTS} times")
    }

    /// Whatever the site answers to a request with these further headers. The gate's refusal is an error.
    pub async fn get_once(&self, url: Target, limit: usize, fields: HeaderMap) -> Result<Page> {
        let (head, mut incoming) = self.send(&url, fields).await?.into_parts();
        let mut body = Vec::new();
        while body.len() <= limit
            && !head.status.is_redirection()
            && let Some(frame) = incoming.frame().await
        {
            let frame = frame.context("it broke off")?;
            body.extend_from_slice(&frame.into_data().unwrap_or_default());
        }
        if let Some(reason) = headers::text(&head.headers, "crawlgate-refusal") {
            let text = String::from_utf8_lossy(&body);
            let cause = text.split("\n\n").nth(1).unwrap_or_default();
            bail!("{reason}: {}", cause.split_whitespace().collect::<Vec<_>>().join(" "));
        }
        Ok(Page {
            url,
            status: head.status,
            headers: head.headers,
            is_truncated: body.len() > limit,
            body,
        })
    }

    async fn send(&self, url: &Target, fields: HeaderMap) -> Result<Response<Incoming>> {
        let stream = TcpStream::connect(self.port).await.context("the gate has stopped")?;
        let (mut sender, connection) =
            http1::Builder::new().max_headers(1100).handshake(TokioIo::new(stream)).await?;
        tokio::spawn(connection);
        let mut request = hyper::Request::get(url.to_string())
            .header(HOST, url.origin.authority())
            .header(ACCEPT, "*/*")
            .header(ACCEPT_ENCODING, "gzip");
        if let Some(all) = request.headers_mut() {
            all.extend(fields);
        }
        Ok(sender.send_request(request.body(Empty::<Bytes>::new())?).await?)
    }

    /// Returns when the journal has every fetch.
    pub async fn finish(mut self) -> Result<()> {
        let closed: RunStatus = self.gate.call(&Request::ClosePort { exit_code: 0 }).await?;
        closed.journal_problem.map_or(Ok(()), |problem| bail!(problem))
    }
}
