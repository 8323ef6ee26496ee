//! `crawlgate config`.

use std::sync::Arc;

use anyhow::Result;

use super::{GlobalArgs, output};
use crate::tls::{Authority, OriginTls};

#[derive(clap::Args)]
pub struct Args {
    /// Only say whether the settings are good
    #[arg(long)]
    check: bool,
}

pub fn execute(args: Args, global: &GlobalArgs) -> Result<()> {
    let source = global.source()?;
    let settings = Arc::new(source.load()?);
    // The files that the settings name must be good too.
    OriginTls::new(settings.clone())?;
    if settings.tls.ca_cert.is_some() {
        Authority::open(&settings.tls, &settings.state_dir)?;
    }
    let text = if args.check {
        format!("No mistakes in {source}.")
    } else {
        format!("# From {source}. Secrets are left out.\n{}", toml::to_string(&*settings)?)
    };
    Ok(output::print(text.trim_end())?)
}
