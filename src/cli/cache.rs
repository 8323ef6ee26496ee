//! `crawlgate cache`.

use anyhow::Result;

use super::local::attach;
use super::{GlobalArgs, output};
use crate::app::protocol::{CacheStatus, Request};
use crate::util::text::{counted, grouped, size};

#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true)]
pub struct Args {
    /// Print the figures as JSON
    #[arg(long)]
    json: bool,
    #[command(subcommand)]
    action: Option<Action>,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Delete what is stored for a URL, for a host, or all of it
    Purge {
        /// One page, such as https://shop.example/a, or every page of a host, such as shop.example. Or give --all
        #[arg(value_name = "URL|HOST", required_unless_present = "all")]
        what: Option<String>,
        /// Empty the cache
        #[arg(long, conflicts_with = "what")]
        all: bool,
    },
}

pub async fn execute(args: Args, global: &GlobalArgs) -> Result<()> {
    let mut gate = attach(global).await?;
    if let Some(Action::Purge { what, .. }) = args.action {
        let purged: u64 = gate.call(&Request::Purge { what }).await?;
        return Ok(output::print(format_args!("Purged {}.", counted(purged, "response")))?);
    }
    let status: CacheStatus = gate.call(&Request::CacheStatus).await?;
    if args.json {
        return Ok(output::print(serde_json::to_string(&status)?)?);
    }
    let text = format!(
        "Stored    {}, {} of {}\nHit rate  {} ({} hits, {} revalidated, {} misses)\nSpared    {}",
        counted(status.entries, "response"),
        size(status.bytes),
        size(status.max_bytes),
        status.hit_rate.map_or("none yet".into(), |rate| format!("{:.1}%", rate * 100.0)),
        grouped(status.hits),
        grouped(status.revalidated),
        grouped(status.misses),
        size(status.spared_bytes),
    );
    Ok(output::print(text)?)
}
