//! Applies changed settings, keeping connections and rate state.

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Result, bail};

use super::App;
use crate::config::{Settings, Source};
use crate::policy::Policy;
use crate::tls::ClientFiles;
use crate::upstream::Network;

/// Each file's inode, size and ctime. Polling these also detects a file that is replaced
/// by a rename or by a new symbolic link, as editors and Kubernetes do.
type Stamps = Vec<Option<(u64, u64, i64, i64)>>;

pub struct Watch {
    files: Vec<PathBuf>,
    /// At the last load, even if it failed.
    loaded: Stamps,
    /// At the last poll.
    seen: Stamps,
}

impl Watch {
    pub fn new(source: &Source, settings: &Settings) -> Self {
        let mut files: Vec<_> = source.file.iter().chain(&settings.named_files).cloned().collect();
        files.sort();
        files.dedup();
        Self { loaded: stamps(&files), seen: Vec::new(), files }
    }

    fn has_changed(&self) -> bool {
        stamps(&self.files) != self.loaded
    }
}

fn stamps(files: &[PathBuf]) -> Stamps {
    let stamp = |it: std::fs::Metadata| (it.ino(), it.len(), it.ctime(), it.ctime_nsec());
    files.iter().map(|path| path.metadata().ok().map(stamp)).collect()
}

impl App {
    /// Reloads once two polls in a row see the same change, so that no half-written file is read.
    pub(super) fn reload_if_settled(&self) {
        let mut watch = self.watch.lock();
        let current = stamps(&watch.files);
        let has_settled = current != watch.loaded && current == watch.seen;
        watch.seen = current;
        drop(watch);
        if has_settled {
            self.reload();
        }
    }

    /// Reloads at once, because a command that has just read the files expects them to apply.
    pub(super) fn reload_if_changed(&self) {
        if self.watch.lock().has_changed() {
            self.reload();
        }
    }

    pub fn reload(&self) {
        let mut watch = self.watch.lock();
        watch.loaded = stamps(&watch.files);
        let applied = self.apply_settings();
        *self.gate.settings_error.lock() = applied.as_ref().err().map(|error| format!("{error:#}"));
        match applied {
            Ok(settings) => {
                let renewed = Watch::new(&self.source, &settings);
                if renewed.files != watch.files {
                    *watch = renewed;
                }
                tracing::info!("reloaded {}", self.source);
            }
            Err(error) => tracing::error!("{error:#}. The old settings stay in force"),
        }
    }

    fn apply_settings(&self) -> Result<Arc<Settings>> {
        let old = self.gate.policy();
        // An empty file is probably a failed save, and would remove every rule.
        if let Some(file) = &self.source.file
            && file.metadata().is_ok_and(|it| it.len() == 0)
        {
            bail!("{} is empty. To use the default settings, put a comment in it", file.display());
        }
        let mut settings = self.source.load()?;
        for key in settings.keep_fixed(&old.settings)? {
            tracing::warn!("the new {key} takes effect only after a restart");
        }
        let settings = Arc::new(settings);
        let network = Arc::new(Network::new(settings.clone(), Some(&old.network))?);
        ClientFiles::in_folder(self.state.path())
            .write(&self.gate.certificates.authority.chain, &settings.tls.extra_roots)?;
        self.gate.pacer.regroup(&settings);
        self.gate.journal.set_retention((&settings.journal).into());
        self.gate.replace_policy(|_| Policy::new(settings.clone(), network.clone()));
        Ok(settings)
    }
}
