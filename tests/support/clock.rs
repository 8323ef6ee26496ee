//! A wall clock that a test moves under another process, by libfaketime.

use std::process::Command;

use super::Ran;

pub struct FakeClock(tempfile::TempDir);

impl FakeClock {
    pub fn new() -> Self {
        let clock = Self(tempfile::tempdir().unwrap());
        clock.set_ahead(0);
        clock
    }

    pub fn set_ahead(&self, hours: i64) {
        let [draft, file] = ["draft", "clock"].map(|name| self.0.path().join(name));
        std::fs::write(&draft, format!("{hours:+}h\n")).unwrap();
        std::fs::rename(draft, file).unwrap();
    }

    pub fn variables(&self) -> Vec<(&'static str, String)> {
        let library =
            Ran::of(Command::new("faketime").args(["-m", "now", "printenv", "LD_PRELOAD"]));
        vec![
            ("LD_PRELOAD", library.success().out.trim().into()),
            ("FAKETIME_TIMESTAMP_FILE", self.0.path().join("clock").display().to_string()),
            ("FAKETIME_NO_CACHE", "1".into()),
            ("FAKETIME_DONT_FAKE_MONOTONIC", "1".into()),
        ]
    }
}
