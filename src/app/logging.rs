//! The gate's diagnostics. Unlike the journal, they may be dropped rather than hold a request up.

use std::io::IsTerminal;

use tracing::level_filters::LevelFilter;
use tracing_appender::non_blocking::{NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

const LINES_BUFFERED: usize = 16_384;

/// Whether to colour what goes to this stream.
pub fn wants_colour(stream: &impl IsTerminal) -> bool {
    stream.is_terminal() && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty())
}

/// Logs to stderr until the guard is dropped.
pub fn start(level: LevelFilter) -> WorkerGuard {
    let (writer, guard) = NonBlockingBuilder::default()
        .buffered_lines_limit(LINES_BUFFERED)
        .finish(std::io::stderr());
    let lines = tracing_subscriber::fmt::layer()
        .with_target(false)
        .with_ansi(wants_colour(&std::io::stderr()));
    let ours = Targets::new().with_target(env!("CARGO_CRATE_NAME"), level);
    // A program that embeds the gate may have its own subscriber.
    _ = tracing_subscriber::registry().with(lines.with_writer(writer).with_filter(ours)).try_init();
    guard
}
