//! `crawlgate status`.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;

use super::{GlobalArgs, local, output};
use crate::app::connect;
use crate::app::protocol::{Request, Status};
use crate::journal::{spilled, standing_notice};
use crate::store::StateDir;

/// A gate that hangs must not keep its journal from being read.
const MAX_WAIT: Duration = Duration::from_millis(500);

pub async fn execute(global: &GlobalArgs) -> Result<ExitCode> {
    let state = global.state_to_read()?;
    let status = local::running(&state).await?.map(|(_, status)| status);
    let path = state.path().display();
    output::print(match &status {
        None => format!("No gate runs in {path}."),
        Some(Status { process, listen, .. }) => {
            let role =
                listen.map_or("was started on demand".into(), |it| format!("listens on {it}"));
            format!("The gate in {path} is process {process}, and {role}.")
        }
    })?;
    standing_notice(&state.journal()).into_iter().for_each(output::eprint);
    // The exit code stays 0: a restart by a health check would not bring the records back.
    warn_of_missing_records(&state, status.as_ref());
    Ok(u8::from(status.is_none()).into())
}

/// For a command that is about to read the journal.
pub async fn warn_if_journal_is_incomplete(state: &StateDir) {
    let ask = async { connect(state).await.ok()??.call(&Request::Status).await.ok() };
    let status: Option<Status> = tokio::time::timeout(MAX_WAIT, ask).await.unwrap_or_default();
    warn_of_missing_records(state, status.as_ref());
}

fn warn_of_missing_records(state: &StateDir, gate: Option<&Status>) {
    gate.and_then(|it| it.journal_problem.as_ref()).into_iter().for_each(output::eprint);
    for folder in spilled(&state.journal()) {
        output::eprint(format_args!(
            "records that a gate could not write are in {}. The next gate to start moves them into the journal",
            folder.display()
        ));
    }
}
