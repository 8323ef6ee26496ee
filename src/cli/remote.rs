//! The team's gate on another machine, as `--gate URL` names it.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use bytes::Bytes;
use etcetera::BaseStrategy;
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Incoming;
use hyper::header::{ACCEPT, CONNECTION, HOST, PROXY_AUTHORIZATION, UPGRADE, USER_AGENT};
use hyper::http::request::Builder;
use hyper::upgrade::Upgraded;
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use tokio::net::TcpStream;

use super::identity_args::Crawling;
use super::{GlobalArgs, output};
use crate::config::{ProxyKind, ProxyUrl, Purposes};
use crate::journal::Record;
use crate::proxy::{
    ASK_PATH, Ask, CA_PATH, FINGERPRINT_MARK, RUN_HEADER, RUN_PATH, RUN_PROTOCOL, RemoteRunOptions,
    Reply, RunStatus,
};
use crate::tls::{ClientFiles, fingerprint};
use crate::util::text::printable;

const TIMEOUT: Duration = Duration::from_secs(10);
const MAX_RESPONSE_BYTES: usize = 1 << 20;

/// Unlike a flag, a variable does not show the URL's password in `ps`.
pub const GATE_VARIABLE: &str = "CRAWLGATE_GATE";

#[derive(Clone)]
pub struct Remote {
    pub url: ProxyUrl,
    pub fingerprint: String,
}

/// One part of a gate's answer.
pub enum Line<'a> {
    Record(&'a Record<'a>, &'a [u8]),
    Reply(Reply),
    /// Nothing more has come yet.
    Pause,
}

/// For the commands that read or check at either kind of gate.
#[derive(clap::Args)]
pub struct GateArg {
    /// Ask the team's gate on another machine, for the crawler that this URL names
    #[arg(long, value_name = "URL", env = GATE_VARIABLE, hide_env_values = true)]
    gate: Option<String>,
}

impl GateArg {
    /// A flag that names something on this machine comes before the variable.
    pub fn remote(&self, local_flags: &[(&str, bool)]) -> Result<Option<Remote>> {
        let Some(url) = &self.gate else { return Ok(None) };
        match local_flags.iter().find(|it| it.1) {
            Some(_) if std::env::var(GATE_VARIABLE).is_ok_and(|it| it == *url) => Ok(None),
            Some((flag, _)) => bail!("{flag} cannot be used with --gate"),
            None => Remote::parse(url).map(Some),
        }
    }
}

impl Remote {
    pub fn parse(text: &str) -> Result<Self> {
        let text = text.trim();
        ensure!(!text.is_empty(), "the gate's URL is empty: check --gate and CRAWLGATE_GATE");
        let Some((url, fingerprint)) = text.rsplit_once(FINGERPRINT_MARK) else {
            bail!(
                "the gate's URL must end in {FINGERPRINT_MARK}FINGERPRINT, or anyone on the way could pass off their own CA. \
                 On the gate's machine, `crawlgate ca --join HOST` prints the whole URL"
            );
        };
        let url: ProxyUrl = url.parse().map_err(|why| anyhow!("the gate's URL is wrong: {why}"))?;
        ensure!(url.kind == ProxyKind::Http, "a gate's URL starts with http://");
        Ok(Self { url, fingerprint: fingerprint.replace(':', "").to_lowercase() })
    }

    /// Rejects a flag that needs a local gate. clap's own error would name `--gate` even if the variable was used.
    pub fn reject_flag(flag: &str, is_given: bool) -> Result<()> {
        ensure!(
            !is_given,
            "{flag} cannot be used with a team's gate, which --gate or {GATE_VARIABLE} names"
        );
        Ok(())
    }

    /// What `parse` reads.
    pub fn join_url(&self) -> String {
        format!("{}{FINGERPRINT_MARK}{}", self.url.with_credentials(), self.fingerprint)
    }

    /// Where this account keeps what it has of this gate.
    pub fn folder(&self) -> Result<PathBuf> {
        ensure!(
            self.fingerprint.bytes().all(|it| it.is_ascii_hexdigit()),
            "the fingerprint in the gate's URL is not hexadecimal"
        );
        Ok(etcetera::choose_base_strategy()?.cache_dir().join("crawlgate").join(&self.fingerprint))
    }

    /// The name in its URL. Empty if there is none.
    pub fn crawler(&self) -> &str {
        self.url.credentials.as_ref().map_or("", |(name, _)| name)
    }

    /// Fails unless it is the one that the URL names.
    async fn fetch_ca(&self) -> Result<CertificateDer<'static>> {
        let fetch = async {
            let response = self.send(Request::get(CA_PATH), Bytes::new()).await?;
            read(expect_status(response, StatusCode::OK).await?.into_body()).await
        };
        let pem = self.with_timeout(fetch).await?;
        let ca = CertificateDer::from_pem_slice(&pem)
            .with_context(|| format!("{} did not send a CA", self.url))?;
        let found = fingerprint(&ca);
        ensure!(
            found == self.fingerprint,
            "the CA at {} has the fingerprint {found}, not the one in the URL, so it is not trusted. Ask for a new URL",
            self.url
        );
        Ok(ca)
    }

    pub async fn client_files(&self) -> Result<ClientFiles> {
        let (ca, files) = (self.fetch_ca().await?, ClientFiles::in_folder(&self.folder()?));
        files.write(&[ca], &[])?;
        Ok(files)
    }

    /// Fails if the credentials are wrong.
    pub async fn status(&self, options: &RemoteRunOptions) -> Result<RunStatus> {
        self.with_timeout(async {
            let response =
                self.call(Request::get(RUN_PATH), options, Bytes::new(), StatusCode::OK).await?;
            Ok(serde_json::from_slice(&read(response.into_body()).await?)?)
        })
        .await
    }

    /// What this machine's settings declare for the URL's crawler.
    pub fn local_purposes(&self, global: &GlobalArgs) -> Result<Purposes> {
        Ok(global.source()?.purposes(Some(self.crawler()))?)
    }

    /// Those and the flags' purposes. The other flags of `crawling` need a local gate.
    pub fn purposes_for(&self, crawling: &Crawling, global: &GlobalArgs) -> Result<Purposes> {
        Self::reject_flag("--crawler", crawling.crawler.is_some())?;
        Self::reject_flag("--verbose", global.verbose)?;
        ensure!(
            !crawling.allow_private,
            "--allow-private does not work at a team's gate. Set network.allow_private in that gate's settings"
        );
        Ok(self.local_purposes(global)?.iter().chain(crawling.purpose.iter().copied()).collect())
    }

    /// Opens a connection on which the gate applies `options` to every proxy request.
    pub async fn connect_with(&self, options: &RemoteRunOptions) -> Result<TokioIo<Upgraded>> {
        self.with_timeout(async {
            let request =
                Request::get(RUN_PATH).header(CONNECTION, "upgrade").header(UPGRADE, RUN_PROTOCOL);
            let response =
                self.call(request, options, Bytes::new(), StatusCode::SWITCHING_PROTOCOLS).await?;
            Ok(TokioIo::new(hyper::upgrade::on(response).await?))
        })
        .await
    }

    /// Asks the gate, and hands over each line of its answer. `agent` is the User-Agent to be judged by.
    pub async fn ask(
        &self,
        ask: &Ask,
        agent: &str,
        mut each: impl FnMut(Line) -> Result<()>,
    ) -> Result<()> {
        let (request, question) =
            (Request::post(ASK_PATH).header(USER_AGENT, agent), serde_json::to_vec(ask)?);
        let options = RemoteRunOptions::default();
        self.fetch_ca().await?;
        let response = self
            .with_timeout(self.call(request, &options, question.into(), StatusCode::OK))
            .await?;
        let (mut body, mut text) = (response.into_body(), Vec::new());
        while let Some(frame) = self
            .with_timeout(async {
                body.frame().await.transpose().context(
                    "its answer broke off, as it does if nothing reads it for network.read_timeout",
                )
            })
            .await?
        {
            let data = frame.into_data().unwrap_or_default();
            text.extend_from_slice(&data);
            let Some(end) = memchr::memrchr(b'\n', &data) else { continue };
            let rest = text.split_off(text.len() - data.len() + end + 1);
            for line in std::mem::replace(&mut text, rest)
                .split_inclusive(|&it| it == b'\n')
                .filter(|it| it.len() > 1)
            {
                if let Some(record) = Record::parse(line) {
                    each(Line::Record(&record, line))?;
                    continue;
                }
                match serde_json::from_slice(line)
                    .with_context(|| format!("{} may need an upgrade", self.url))?
                {
                    Reply::Error(error) => bail!("{error}"),
                    Reply::Warning(warning) => output::eprint(printable(&warning)),
                    reply => each(Line::Reply(reply))?,
                }
            }
            each(Line::Pause)?;
        }
        Ok(())
    }

    async fn call(
        &self,
        mut request: Builder,
        options: &RemoteRunOptions,
        body: Bytes,
        wanted: StatusCode,
    ) -> Result<Response<Incoming>> {
        if let Some(authorization) = self.url.authorization() {
            request = request.header(PROXY_AUTHORIZATION, authorization);
        }
        let response = self
            .send(request.header(RUN_HEADER, serde_json::to_string(options)?.into_bytes()), body)
            .await?;
        ensure!(
            response.status() != StatusCode::BAD_REQUEST,
            "it is too old for this version of crawlgate: upgrade it"
        );
        expect_status(response, wanted).await
    }

    async fn send(&self, request: Builder, body: Bytes) -> Result<Response<Incoming>> {
        let stream = TcpStream::connect((self.url.host.unbracketed(), self.url.port)).await?;
        stream.set_nodelay(true)?;
        let (mut sender, connection) =
            hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
        tokio::spawn(connection.with_upgrades());
        let request =
            request.header(HOST, self.url.host.as_str()).header(ACCEPT, "application/json");
        Ok(sender.send_request(request.body(Full::new(body))?).await?)
    }

    async fn with_timeout<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let answer = tokio::time::timeout(TIMEOUT, work).await;
        let answer = answer.unwrap_or_else(|_| Err(anyhow!("it does not answer")));
        answer.with_context(|| format!("cannot use the gate at {}", self.url))
    }
}

async fn read(body: Incoming) -> Result<Bytes> {
    let whole = Limited::new(body, MAX_RESPONSE_BYTES).collect().await;
    Ok(whole.map_err(|error| anyhow!(error))?.to_bytes())
}

async fn expect_status(
    response: Response<Incoming>,
    wanted: StatusCode,
) -> Result<Response<Incoming>> {
    if response.status() == wanted {
        return Ok(response);
    }
    let status = response.status().as_u16();
    let body = read(response.into_body()).await.unwrap_or_default();
    let problem: serde_json::Value = serde_json::from_slice(&body).unwrap_or_default();
    bail!("it answered {status}: {}", problem["detail"].as_str().unwrap_or("is it a crawlgate?"))
}
