//! `crawlgate ca`.

use anyhow::Result;

use super::remote::{GATE_VARIABLE, Remote};
use super::{GlobalArgs, local, output};
use crate::config::{ProxyKind, ProxyUrl};
use crate::target::{BadTarget, Host};
use crate::tls::{ClientFiles, fingerprint, read_certificates};
use crate::util::text::shell_word;

#[derive(clap::Args)]
pub struct Args {
    /// Print the certificate itself
    #[arg(long, conflicts_with = "join")]
    pem: bool,
    /// Print the line that a teammate joins with. HOST[:PORT] is where they reach this gate
    #[arg(long, value_name = "HOST", value_parser = address)]
    join: Option<(Host, Option<u16>)>,
    /// Put this crawler's name and password in that line
    #[arg(long, value_name = "NAME", requires = "join")]
    crawler: Option<String>,
}

fn address(text: &str) -> Result<(Host, Option<u16>), BadTarget> {
    Host::with_port(text.trim_start_matches("http://").trim_end_matches('/'))
}

pub async fn execute(args: Args, global: &GlobalArgs) -> Result<()> {
    let settings = global.source()?.load()?;
    let (files, status) = local::client_files(&settings).await?;
    let chain = read_certificates(&files.ca)?;
    let text = if args.pem {
        ClientFiles::pem(&chain).trim_end().into()
    } else if let Some((host, port)) = args.join {
        let port =
            port.unwrap_or(status.and_then(|it| it.listen).unwrap_or(settings.listen.0).port());
        let credentials = local::credentials(&settings, args.crawler)?;
        let url = ProxyUrl { kind: ProxyKind::Http, host, port, credentials };
        let gate = Remote { url, fingerprint: fingerprint(&chain[0]) };
        format!("{GATE_VARIABLE}={} crawlgate run --", shell_word(&gate.join_url()))
    } else {
        format!(
            "Certificate        {}\nWith system roots  {}\nFor Java           {}\nSHA-256            {}\nFor Chromium       --ignore-certificate-errors-spki-list={}\n\n\
             `crawlgate run` and `crawlgate env` make most clients trust it. `crawlgate ca --pem` exports it.",
            settings.tls.ca_cert.clone().unwrap_or(settings.state_dir.join("ca.pem")).display(),
            files.bundle.display(),
            files.java_store.display(),
            fingerprint(&chain[0]),
            files.public_key_hash()?,
        )
    };
    Ok(output::print(text)?)
}
