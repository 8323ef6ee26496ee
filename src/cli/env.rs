//! `crawlgate env`.

use anyhow::Result;

use super::remote::Remote;
use super::{Place, local, output, variables};
use crate::config::ProxyUrl;
use crate::text::shell_word;

#[derive(clap::Args)]
pub struct Args {
    /// The team's gate on another machine, as `crawlgate ca --join` prints it
    #[arg(long, value_name = "URL", env = "CRAWLGATE_GATE", hide_env_values = true)]
    gate: Option<String>,
    /// The crawler to act as at this machine's gate
    #[arg(long, value_name = "NAME", conflicts_with = "gate")]
    crawler: Option<String>,
}

pub async fn execute(args: Args, place: &Place) -> Result<()> {
    let (url, files) = match args.gate {
        Some(url) => {
            let remote = Remote::parse(&url)?;
            let files = remote.client_files().await?;
            remote.counts().await?;
            (remote.url, files)
        }
        None => {
            let settings = place.source()?.load()?;
            let (files, status) = local::client_files(&settings).await?;
            let listen = status.and_then(|status| status.listen).unwrap_or_else(|| {
                output::tell(format_args!(
                    "no gate listens on {} yet: start one with `crawlgate serve`",
                    settings.listen
                ));
                settings.listen.0
            });
            let credentials = local::credentials(&settings, args.crawler)?;
            (ProxyUrl { credentials, ..variables::local_url(listen) }, files)
        }
    };
    if variables::names_another_proxy(&url) {
        output::tell(
            "this replaces the proxy that the shell had. To keep using it, make it an [[upstream]], or use `crawlgate run`",
        );
    }
    for (name, value) in variables::for_gate(&url, &files)? {
        output::print(format_args!("export {name}={}", shell_word(&value)))?;
    }
    Ok(())
}
