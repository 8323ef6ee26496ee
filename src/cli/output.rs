//! Writing to a terminal or a pipe that may close at any time.

use std::fmt::Display;
use std::io::{self, Write};
use std::sync::LazyLock;

use crate::app::logging::wants_colour;

/// Writes to stderr, and ignores a failure.
pub fn eprint(message: impl Display) {
    _ = writeln!(io::stderr(), "crawlgate: {message}");
}

/// Unlike `println!`, this returns an error when the pipe has closed.
pub fn print(text: impl Display) -> io::Result<()> {
    writeln!(io::stdout(), "{text}")
}

/// Only a bare I/O error counts: one with context comes from the gate's socket or a file.
pub fn is_closed_pipe(error: &anyhow::Error) -> bool {
    let kind = error.downcast_ref().map(io::Error::kind);
    error.chain().count() == 1 && kind == Some(io::ErrorKind::BrokenPipe)
}

#[derive(Clone, Copy)]
pub enum Colour {
    Red = 31,
    Green = 32,
    Yellow = 33,
    Dim = 2,
}

/// Colours text if stdout is a terminal and NO_COLOR is not set.
pub fn paint(colour: Colour, text: impl Display) -> String {
    static IS_WANTED: LazyLock<bool> = LazyLock::new(|| wants_colour(&io::stdout()));
    if *IS_WANTED { format!("\x1b[{}m{text}\x1b[0m", colour as u8) } else { text.to_string() }
}
