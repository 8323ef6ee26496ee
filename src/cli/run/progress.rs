//! A line of progress on the terminal's last row, while the command is silent.
//!
//! The row is taken out of the scrolling region, as apt does, so that the command's output can
//! never run into it. Only Linux tells one process that another has written to a terminal.

use std::fs::File;
use std::io::{IsTerminal, Write};
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use super::child::is_in_foreground;

const MIN_SILENCE: Duration = Duration::from_secs(2);
const SAVE_CURSOR: &str = "\x1b7";
const RESTORE_CURSOR: &str = "\x1b8";

pub struct ProgressLine {
    /// Writes to /dev/tty do not show in `writes`, which watches the terminal's own device.
    terminal: File,
    writes: OwnedFd,
    last_output: Instant,
    /// The row that it is drawn on.
    row: Option<u16>,
}

#[cfg(target_os = "linux")]
fn watch_writes() -> Option<OwnedFd> {
    use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
    let writes = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).ok()?;
    inotify::add_watch(&writes, "/proc/self/fd/2", WatchFlags::MODIFY).ok().map(|_| writes)
}

#[cfg(not(target_os = "linux"))]
fn watch_writes() -> Option<OwnedFd> {
    None
}

impl ProgressLine {
    pub fn new() -> Option<Self> {
        if !std::io::stderr().is_terminal() || std::env::var("TERM").is_ok_and(|it| it == "dumb") {
            return None;
        }
        let terminal = File::options().write(true).open("/dev/tty").ok()?;
        Some(Self { terminal, writes: watch_writes()?, last_output: Instant::now(), row: None })
    }

    /// Shows `text`, unless the command has lately printed something.
    pub fn update(&mut self, text: &str) {
        while rustix::io::read(&self.writes, &mut [0; 256]).is_ok() {
            self.last_output = Instant::now();
        }
        let (rows, columns) = match rustix::termios::tcgetwinsize(&self.terminal) {
            Ok(size) if size.ws_row > 2 && size.ws_col > 1 => {
                (size.ws_row, usize::from(size.ws_col))
            }
            _ => (24, 80),
        };
        if self.last_output.elapsed() < MIN_SILENCE
            || !is_in_foreground()
            || self.row.is_some_and(|row| row != rows)
        {
            return self.hide();
        }
        // The cursor must be above the last row, so go down a line, scrolling if need be, and come back.
        let make_room = if self.row.is_none() { "\x1bD\x1b[A" } else { "" };
        self.row = Some(rows);
        let text: String = text.chars().take(columns - 1).collect();
        self.write(&format!(
            "{make_room}{SAVE_CURSOR}\x1b[1;{}r\x1b[{rows};1H\x1b[2K{text}{RESTORE_CURSOR}",
            rows - 1
        ));
    }

    pub fn hide(&mut self) {
        if let Some(row) = self.row.take() {
            self.write(&format!("{SAVE_CURSOR}\x1b[r\x1b[{row};1H\x1b[2K{RESTORE_CURSOR}"));
        }
    }

    fn write(&mut self, text: &str) {
        _ = self.terminal.write_all(text.as_bytes());
    }
}

impl Drop for ProgressLine {
    fn drop(&mut self) {
        self.hide();
    }
}
