//! `crawlgate resume`.

use std::time::Duration;

use anyhow::Result;

use super::local::attach;
use super::{GlobalArgs, output};
use crate::app::protocol::Request;
use crate::config::HostName;
use crate::util::text::format_duration;

#[derive(clap::Args)]
pub struct Args {
    /// The host, such as shop.example
    #[arg(value_hint = clap::ValueHint::Hostname)]
    host: HostName,
}

pub async fn execute(Args { host }: Args, global: &GlobalArgs) -> Result<()> {
    let mut gate = attach(global).await?;
    let (left, is_known): (Option<Duration>, bool) =
        gate.call(&Request::Resume { host: host.to_string() }).await?;
    if !is_known {
        return Ok(output::print(format_args!(
            "{host} is unknown: this gate has no pause and no robots.txt for it. Check its spelling."
        ))?);
    }
    let pause = left.map_or("was not paused".into(), |left| {
        format!("is resumed, {} early", format_duration(left))
    });
    Ok(output::print(format_args!(
        "{host} {pause}. Any slowdown has ended, and its robots.txt will be fetched afresh."
    ))?)
}
