//! The gate's diagnostics. Unlike the journal, they may be dropped rather than hold a request up.

use std::io::IsTerminal;
use std::sync::OnceLock;

use parking_lot::Mutex;
use tracing::level_filters::LevelFilter;
use tracing_appender::non_blocking::{NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::prelude::*;
use tracing_subscriber::{EnvFilter, Registry, fmt, reload};

const LINES_BUFFERED: usize = 16_384;

/// The current filter, and the level that the gate was started with.
static FILTER: OnceLock<(reload::Handle<EnvFilter, Registry>, LevelFilter)> = OnceLock::new();
static VERBOSE_USERS: Mutex<usize> = Mutex::new(0);

#[derive(Clone, Copy, Default, clap::ValueEnum)]
pub enum LogFormat {
    #[default]
    Text,
    Json,
}

/// Whether to colour what goes to this stream.
pub fn wants_colour(stream: &impl IsTerminal) -> bool {
    stream.is_terminal() && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty())
}

/// Logs to stderr until the guard is dropped.
pub fn start(level: LevelFilter, format: LogFormat) -> WorkerGuard {
    let (writer, guard) = NonBlockingBuilder::default()
        .buffered_lines_limit(LINES_BUFFERED)
        .finish(std::io::stderr());
    let lines = fmt::layer().with_target(false).with_writer(writer);
    let lines = match format {
        LogFormat::Text => lines.with_ansi(wants_colour(&std::io::stderr())).boxed(),
        LogFormat::Json => lines.with_ansi(false).json().flatten_event(true).boxed(),
    };
    let (filter, handle) = reload::Layer::new(filter(level, false));
    // A program that embeds the gate may have its own subscriber.
    if tracing_subscriber::registry().with(filter).with(lines).try_init().is_ok() {
        _ = FILTER.set((handle, level));
    }
    guard
}

/// `RUST_LOG` adds to the gate's level, since under `run` it may be meant for the scraper. A bare
/// level applies to the gate alone, because libraries log URLs and headers without masking them.
fn filter(level: LevelFilter, is_verbose: bool) -> EnvFilter {
    let ours = |level: LevelFilter| format!("{}={level}", env!("CARGO_CRATE_NAME"));
    let wanted = std::env::var("RUST_LOG").unwrap_or_default();
    let wanted = wanted.split(',').map(str::trim).filter(|it| !it.is_empty());
    let mut directives = vec![ours(level)];
    directives.extend(wanted.map(|it| it.parse().map_or_else(|_| it.into(), ours)));
    directives.extend(is_verbose.then(|| ours(LevelFilter::DEBUG)));
    EnvFilter::builder().parse_lossy(directives.join(","))
}

/// Turns debug events on for as long as any of these lives.
pub struct Verbose(());

impl Verbose {
    pub fn start() -> Self {
        Self::count(1);
        Self(())
    }

    fn count(change: isize) {
        let mut users = VERBOSE_USERS.lock();
        *users = users.saturating_add_signed(change);
        if let Some((handle, level)) = FILTER.get() {
            _ = handle.reload(filter(*level, *users > 0));
        }
    }
}

impl Drop for Verbose {
    fn drop(&mut self) {
        Self::count(-1);
    }
}
