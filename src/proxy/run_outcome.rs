//! Stores each run as it goes, and counts the pages that it has lost when it ends.

use std::time::Instant;

use anyhow::Result;
use futures_util::future::OptionFuture;

use super::run::Run;
use crate::gate::Gate;
use crate::review::{Journals, LostPages, StoredRun};
use crate::store::Pending;

/// What is stored of a run that begins now. Only `crawlgate run` names a command, and so gets an id.
pub fn new_run(gate: &Gate, command: Option<&str>, crawler: &str) -> StoredRun {
    const MAX_COMMAND_BYTES: usize = 100;
    let Some(command) = command else { return StoredRun::default() };
    let id = gate.new_id();
    StoredRun {
        id: id.to_string(),
        started_at: id.time(),
        crawler: crawler.into(),
        command: command[..command.floor_char_boundary(MAX_COMMAND_BYTES)].into(),
        ..StoredRun::default()
    }
}

impl Run {
    pub(super) fn store(
        &self,
        gate: &Gate,
        change: impl FnOnce(&mut StoredRun),
    ) -> Option<Pending<()>> {
        let id = self.id.as_deref()?;
        let stored = self.to_store(Instant::now(), change);
        Some(gate.store.save_run(id.into(), stored.crawler.clone(), stored))
    }

    /// The lost pages are counted from the journal, as `log --lost` will list them.
    pub(super) async fn end(&self, gate: &Gate, exit_code: Option<u8>) -> Result<()> {
        let Some(id) = self.id.as_deref().map(String::from) else { return Ok(()) };
        OptionFuture::from(self.store(gate, |it| (it.has_ended, it.exit_code) = (true, exit_code)))
            .await
            .transpose()?;
        let mut lost = LostPages::default();
        if self.may_have_lost_pages() {
            if let Some(problem) = gate.journal.clone().problem().await {
                anyhow::bail!(problem);
            }
            let journals = Journals::of(&gate.state);
            lost = tokio::task::spawn_blocking(move || journals.lost_pages(id)).await??;
        }
        OptionFuture::from(self.store(gate, |it| it.lost = Some(lost))).await.transpose()?;
        Ok(())
    }
}
