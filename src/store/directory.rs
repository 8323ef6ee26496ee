//! The layout of the state directory, and the lock that gives it one writer.

use std::fs::{self, DirBuilder, File, OpenOptions, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

/// Raise this, with a migration, whenever an older gate could misread the directory.
const FORMAT: u32 = 1;

#[derive(Debug, Clone)]
pub struct StateDir(PathBuf);

impl StateDir {
    pub fn new(path: &Path) -> Self {
        Self(path.into())
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn database(&self) -> PathBuf {
        self.0.join("state.db")
    }

    pub fn journal(&self) -> PathBuf {
        self.0.join("journal")
    }

    pub fn denials(&self) -> PathBuf {
        self.path().join("denials.json")
    }

    pub fn cache(&self) -> PathBuf {
        self.0.join("cache")
    }

    /// The epoch of the fleet's data that the gate last saw.
    pub fn cluster_epoch(&self) -> PathBuf {
        self.0.join("cluster-epoch")
    }

    pub fn socket(&self) -> PathBuf {
        self.0.join("gate.sock")
    }

    /// Where a gate with no terminal logs.
    pub fn log(&self) -> PathBuf {
        self.0.join("gate.log")
    }

    /// Whether a gate or a command has ever made this directory its own.
    pub fn exists(&self) -> bool {
        self.0.join("format").exists() || self.journal().is_dir()
    }

    pub fn check_format(&self) -> Result<()> {
        let path = self.0.join("format");
        match fs::read_to_string(&path) {
            Ok(text) if text.trim().parse().is_ok_and(|format: u32| format <= FORMAT) => Ok(()),
            Ok(text) => bail!(
                "{} has format {:?}, and this crawlgate reads up to {FORMAT}: upgrade it, or use another --state-dir",
                self.0.display(),
                text.trim()
            ),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            Err(error) => Err(error).with_context(|| format!("cannot read {}", path.display())),
        }
    }

    /// The process that took the lock last.
    pub fn lock_holder(&self) -> Option<u32> {
        fs::read_to_string(self.0.join("gate.lock")).ok()?.parse().ok()
    }

    /// Makes the directory if need be, and takes the right to write in it for as long as the
    /// file stays open. `None` if another process has it.
    pub fn lock(&self) -> Result<Option<File>> {
        self.check_format()?;
        let take = || {
            DirBuilder::new().recursive(true).mode(0o700).create(&self.0)?;
            let lock =
                OpenOptions::new().create(true).append(true).open(self.0.join("gate.lock"))?;
            match lock.try_lock() {
                Ok(()) => {}
                Err(TryLockError::WouldBlock) => return Ok(None),
                Err(TryLockError::Error(error)) => return Err(error),
            }
            if fs::metadata(&self.0)?.permissions().mode() & 0o077 != 0 {
                let failed = |error| {
                    io::Error::other(format!(
                        "it must be closed to others, which only its owner can do ({error}): name a new folder inside it"
                    ))
                };
                fs::set_permissions(&self.0, fs::Permissions::from_mode(0o700)).map_err(failed)?;
            }
            write_atomically(&self.0.join("format"), format!("{FORMAT}\n").as_bytes(), 0o644)?;
            // Only for messages, so a full disk need not stop it.
            _ = lock.set_len(0).and_then(|()| write!(&lock, "{}", std::process::id()));
            Ok(Some(lock))
        };
        take().with_context(|| format!("cannot use {} as the state directory", self.0.display()))
    }
}

/// Leaves the old content or the new, whenever the process dies. Does nothing if they are the same.
pub fn write_atomically(path: &Path, content: &[u8], mode: u32) -> io::Result<()> {
    if fs::read(path).is_ok_and(|old| old == content) {
        return Ok(());
    }
    let draft = path.with_added_extension(format!("{}.draft", std::process::id()));
    let mut file =
        OpenOptions::new().write(true).create(true).truncate(true).mode(mode).open(&draft)?;
    let written = file.write_all(content).and_then(|()| file.sync_all());
    written.inspect_err(|_| drop(fs::remove_file(&draft)))?;
    fs::rename(draft, path)
}
