//! `crawlgate status`.

use std::process::ExitCode;

use anyhow::Result;

use super::{Place, local, output};

pub async fn execute(place: &Place) -> Result<ExitCode> {
    let state = place.state_to_read()?;
    let status = local::running(&state).await?.map(|(_, status)| status);
    output::print(match &status {
        None => format!("No gate runs in {}.", state.path().display()),
        Some(gate) => {
            let role = gate
                .listen
                .map_or("was started on demand".into(), |address| format!("listens on {address}"));
            format!(
                "The gate in {} is process {}, and {role}.",
                state.path().display(),
                gate.process
            )
        }
    })?;
    Ok(u8::from(status.is_none()).into())
}
