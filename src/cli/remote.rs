//! The team's gate on another machine, as `--gate URL` names it.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use bytes::Bytes;
use etcetera::BaseStrategy;
use http_body_util::{BodyExt, Empty, Limited};
use hyper::header::{ACCEPT, HOST, PROXY_AUTHORIZATION};
use hyper::{Request, StatusCode};
use hyper_util::rt::TokioIo;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use tokio::net::TcpStream;

use crate::config::{ProxyKind, ProxyUrl};
use crate::journal::Summary;
use crate::proxy::{CA_PATH, COUNTS_PATH, FINGERPRINT_MARK};
use crate::tls::{ClientFiles, fingerprint};

const TIMEOUT: Duration = Duration::from_secs(10);
const LONGEST_ANSWER: usize = 1 << 20;

pub struct Remote {
    pub url: ProxyUrl,
    fingerprint: String,
}

impl Remote {
    pub fn parse(text: &str) -> Result<Self> {
        ensure!(
            !text.trim().is_empty(),
            "the gate's URL is empty: check --gate and CRAWLGATE_GATE"
        );
        let Some((url, fingerprint)) = text.trim().rsplit_once(FINGERPRINT_MARK) else {
            bail!(
                "the gate's URL must end in {FINGERPRINT_MARK}FINGERPRINT, or anyone on the way could pass off their own CA. \
                 On the gate's machine, `crawlgate ca --join HOST` prints the whole URL"
            );
        };
        let url: ProxyUrl = url.parse().map_err(|why| anyhow!("--gate: {why}"))?;
        ensure!(url.kind == ProxyKind::Http, "--gate: a gate's URL starts with http://");
        Ok(Self { url, fingerprint: fingerprint.replace(':', "").to_lowercase() })
    }

    /// Fetches the CA, and writes the clients' files if it is the one that the URL names.
    pub async fn client_files(&self) -> Result<ClientFiles> {
        let pem = self.get(CA_PATH, false).await?;
        let ca = CertificateDer::from_pem_slice(&pem)
            .with_context(|| format!("{} did not send a CA", self.url))?;
        let found = fingerprint(&ca);
        ensure!(
            found == self.fingerprint,
            "the CA at {} has the fingerprint {found}, not the one in the URL, so it is not trusted. Ask for a new URL",
            self.url
        );
        let folder = etcetera::choose_base_strategy()?.cache_dir().join("crawlgate").join(found);
        let files = ClientFiles::in_folder(&folder);
        files.write(&[ca], &[])?;
        Ok(files)
    }

    /// The crawler's totals since the gate started. This also proves the credentials.
    pub async fn counts(&self) -> Result<Summary> {
        Ok(serde_json::from_slice(&self.get(COUNTS_PATH, true).await?)?)
    }

    async fn get(&self, path: &str, as_crawler: bool) -> Result<Bytes> {
        let get = async {
            let stream = TcpStream::connect((self.url.host.unbracketed(), self.url.port)).await?;
            let (mut sender, connection) =
                hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
            tokio::spawn(connection);
            let mut request = Request::get(path)
                .header(HOST, self.url.host.as_str())
                .header(ACCEPT, "application/json");
            if let Some(authorization) = self.url.authorization().filter(|_| as_crawler) {
                request = request.header(PROXY_AUTHORIZATION, authorization);
            }
            let (head, body) =
                sender.send_request(request.body(Empty::<Bytes>::new())?).await?.into_parts();
            let body = Limited::new(body, LONGEST_ANSWER)
                .collect()
                .await
                .map_err(|error| anyhow!(error))?
                .to_bytes();
            if head.status != StatusCode::OK {
                let problem: serde_json::Value = serde_json::from_slice(&body).unwrap_or_default();
                bail!(
                    "it answered {}: {}",
                    head.status.as_u16(),
                    problem["detail"].as_str().unwrap_or("is it a crawlgate?")
                );
            }
            Ok(body)
        };
        let answer = tokio::time::timeout(TIMEOUT, get)
            .await
            .unwrap_or_else(|_| Err(anyhow!("it does not answer")));
        answer.with_context(|| format!("cannot use the gate at {}", self.url))
    }
}
