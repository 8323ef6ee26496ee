//! `crawlgate status`.

use std::process::ExitCode;

use anyhow::Result;

use super::{GlobalArgs, local, output};
use crate::journal::spilled;

pub async fn execute(global: &GlobalArgs) -> Result<ExitCode> {
    let state = global.state_to_read()?;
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
    // The exit code stays 0: a health check that restarted the gate would not help its records.
    if let Some(problem) = status.as_ref().and_then(|it| it.journal_problem.as_ref()) {
        output::tell(problem);
    }
    for folder in spilled(&state.journal()) {
        output::tell(format_args!(
            "records that a gate could not write are in {}. The next gate to start moves them into the journal",
            folder.display()
        ));
    }
    Ok(u8::from(status.is_none()).into())
}
