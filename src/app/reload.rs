//! Puts changed settings in force without dropping a connection or a clock.

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;

use super::App;
use crate::config::{Settings, Source};
use crate::policy::Policy;
use crate::tls::ClientFiles;
use crate::upstream::Network;

/// Inode, size and time of change. Looking at these also follows a file that is replaced
/// by a rename or by a new symbolic link, as editors and Kubernetes do.
type Marks = Vec<Option<(u64, u64, i64, i64)>>;

pub struct Watch {
    files: Vec<PathBuf>,
    /// As they were when last loaded, well or not.
    loaded: Marks,
    /// As they were at the last look.
    seen: Marks,
}

impl Watch {
    pub fn new(source: &Source, settings: &Settings) -> Self {
        let mut files: Vec<_> = source.file.iter().chain(&settings.named_files).cloned().collect();
        files.sort();
        files.dedup();
        let mut watch = Self { files, loaded: Vec::new(), seen: Vec::new() };
        watch.loaded = watch.marks();
        watch
    }

    fn marks(&self) -> Marks {
        let mark = |path: &PathBuf| {
            path.metadata().ok().map(|it| (it.ino(), it.len(), it.ctime(), it.ctime_nsec()))
        };
        self.files.iter().map(mark).collect()
    }
}

impl App {
    /// Reloads a change once it has stood for one look, so that no half-written file is read.
    pub(super) fn reload_if_settled(&self) {
        let mut watch = self.watch.lock();
        let marks = watch.marks();
        let has_settled = marks != watch.loaded && marks == watch.seen;
        watch.seen = marks;
        drop(watch);
        if has_settled {
            self.reload();
        }
    }

    /// A command has just read the files, and expects what they say.
    pub(super) fn reload_if_changed(&self) {
        let watch = self.watch.lock();
        let has_changed = watch.marks() != watch.loaded;
        drop(watch);
        if has_changed {
            self.reload();
        }
    }

    pub fn reload(&self) {
        let mut watch = self.watch.lock();
        watch.loaded = watch.marks();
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
        // A save that failed must not lift every rule.
        if let Some(file) =
            self.source.file.as_ref().filter(|file| file.metadata().is_ok_and(|it| it.len() == 0))
        {
            anyhow::bail!("{} is empty: if that is meant, put a comment in it", file.display());
        }
        let mut settings = self.source.load()?;
        for key in settings.keep_fixed(&old.settings)? {
            tracing::warn!("the new {key} takes effect only after a restart");
        }
        let settings = Arc::new(settings);
        let network = Arc::new(Network::new(settings.clone(), old.network.own.clone())?);
        ClientFiles::in_folder(self.state.path())
            .write(&self.gate.certificates.authority.chain, &settings.tls.extra_roots)?;
        self.gate.pacer.regroup(&settings);
        self.gate.journal.set_retention((&settings.journal).into());
        self.gate.replace_policy(|_| Policy::new(settings.clone(), network.clone()));
        Ok(settings)
    }
}
