//! `crawlgate env`.

use anyhow::Result;

use super::remote::{GATE_VARIABLE, Remote};
use super::{GlobalArgs, local, output, variables};
use crate::config::ProxyUrl;
use crate::proxy::RemoteRunOptions;
use crate::util::text::{printable, shell_word};

#[derive(clap::Args)]
pub struct Args {
    /// The team's gate on another machine, as `crawlgate ca --join` prints it
    #[arg(long, value_name = "URL", env = GATE_VARIABLE, hide_env_values = true)]
    gate: Option<String>,
    /// The crawler to act as at this machine's gate
    #[arg(long, value_name = "NAME")]
    crawler: Option<String>,
}

pub async fn execute(args: Args, global: &GlobalArgs) -> Result<()> {
    let (url, files) = match args.gate {
        Some(url) => {
            Remote::reject_flag("--crawler", args.crawler.is_some())?;
            let remote = Remote::parse(&url)?;
            let files = remote.client_files().await?;
            if let Some(problem) =
                remote.status(&RemoteRunOptions::default()).await?.journal_problem
            {
                output::eprint(printable(&problem));
            }
            // Not an error: `eval` would hide that, and leave the shell with no gate at all.
            match remote.local_purposes(global) {
                Ok(purposes) if purposes.is_empty() => {}
                Ok(purposes) => output::eprint(format_args!(
                    "this machine's purposes ({purposes}) will NOT apply, since variables cannot carry them to the team's gate. \
                     Use `crawlgate run`, or declare them in that gate's settings"
                )),
                Err(error) => {
                    output::eprint(format_args!("{error:#}. No purposes from here will apply"))
                }
            }
            (remote.url, files)
        }
        None => {
            let settings = global.source()?.load()?;
            let (files, status) = local::client_files(&settings).await?;
            let listen = status.and_then(|status| status.listen).unwrap_or_else(|| {
                let listen = settings.listen;
                output::eprint(format_args!(
                    "no gate listens on {listen} yet: start one with `crawlgate serve`"
                ));
                listen.0
            });
            let credentials = local::credentials(&settings, args.crawler)?;
            (ProxyUrl { credentials, ..variables::local_url(listen) }, files)
        }
    };
    if variables::names_another_proxy(&url) {
        output::eprint(
            "this replaces the proxy that the shell had. To keep using it, make it an [[upstream]], or use `crawlgate run`",
        );
    }
    for (name, value) in variables::for_gate(&url, &files, false)? {
        output::print(format_args!("export {name}={}", shell_word(&value)))?;
    }
    Ok(())
}
