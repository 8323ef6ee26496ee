//! `crawlgate status`.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;

use super::{GlobalArgs, local, output};
use crate::app::connect;
use crate::app::protocol::{Request, Status};
use crate::journal::spilled;
use crate::store::StateDir;

/// A gate that hangs must not keep its journal from being read.
const MAX_WAIT: Duration = Duration::from_millis(500);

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
    tell_of_missing_records(&state, status.as_ref());
    Ok(u8::from(status.is_none()).into())
}

/// For a command that is about to read the journal.
pub async fn warn_if_journal_is_incomplete(state: &StateDir) {
    let ask = async { connect(state).await.ok()??.ask(&Request::Status).await.ok() };
    let status: Option<Status> = tokio::time::timeout(MAX_WAIT, ask).await.unwrap_or_default();
    tell_of_missing_records(state, status.as_ref());
}

fn tell_of_missing_records(state: &StateDir, gate: Option<&Status>) {
    gate.and_then(|it| it.journal_problem.as_ref()).into_iter().for_each(output::tell);
    for folder in spilled(&state.journal()) {
        output::tell(format_args!(
            "records that a gate could not write are in {}. The next gate to start moves them into the journal",
            folder.display()
        ));
    }
}
