//! Writing to a terminal or a pipe that may close at any time.

use std::fmt::Display;
use std::io::{self, Write};

/// Says something on stderr.
pub fn tell(message: impl Display) {
    _ = writeln!(io::stderr(), "crawlgate: {message}");
}

/// Unlike `println!`, this returns an error when the pipe has closed.
pub fn print(text: impl Display) -> io::Result<()> {
    writeln!(io::stdout(), "{text}")
}

/// Only a bare I/O error counts: one with context comes from the gate's socket or a file.
pub fn is_closed_pipe(error: &anyhow::Error) -> bool {
    error.chain().count() == 1
        && error
            .downcast_ref::<io::Error>()
            .is_some_and(|it| it.kind() == io::ErrorKind::BrokenPipe)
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
    static IS_WANTED: std::sync::LazyLock<bool> =
        std::sync::LazyLock::new(|| crate::app::logging::wants_colour(&io::stdout()));
    if *IS_WANTED { format!("\x1b[{}m{text}\x1b[0m", colour as u8) } else { text.to_string() }
}
