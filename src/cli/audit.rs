//! `crawlgate audit`.

use std::process::ExitCode;

use anyhow::Result;

use super::identity_args::{IdentityArgs, Spinner};
use super::{FAILED, GlobalArgs, output};
use crate::survey::Audit;
use crate::util::text::printable;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    identity: IdentityArgs,
    /// Print one JSON object for each site
    #[arg(long)]
    json: bool,
    /// Read no more sitemaps than this for a site. Each takes a slot
    #[arg(long, value_name = "N", default_value_t = 100)]
    max_sitemaps: usize,
    /// A URL, or a host such as shop.example
    #[arg(required = true, value_name = "SITE")]
    sites: Vec<String>,
}

pub async fn execute(args: Args, global: &GlobalArgs) -> Result<ExitCode> {
    let mut client = args.identity.client(global, true).await?;
    let mut code = 0;
    for site in &args.sites {
        let spinner = Spinner::start();
        let audit = Audit::of(&mut client, site, args.max_sitemaps, |progress| {
            spinner.show(&progress);
            Ok(())
        });
        let audit = audit.await;
        drop(spinner);
        match audit {
            Ok(audit) if args.json => output::print(serde_json::to_string(&audit)?)?,
            Ok(audit) => output::print(audit)?,
            Err(error) => {
                output::eprint(printable(&format!("cannot audit {site}: {error:#}")));
                code = FAILED;
            }
        }
    }
    client.finish().await.map(|()| code.into())
}
