//! Slow periodic tasks, on their own thread.

use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError, TryRecvError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use jiff::Timestamp;

use crate::gate::Gate;
use crate::journal::write_indexes;

const TICK: Duration = Duration::from_secs(1);
const TIDY_EVERY: Duration = Duration::from_secs(60);
const FORGET_EVERY: Duration = Duration::from_hours(1);

pub struct Upkeep {
    running: mpsc::Sender<()>,
    thread: JoinHandle<()>,
}

impl Upkeep {
    /// Only the admin page needs the journal's index.
    pub fn start(gate: Arc<Gate>, has_admin: bool) -> std::io::Result<Self> {
        let (running, stop) = mpsc::channel();
        let builder = std::thread::Builder::new().name("upkeep".into());
        Ok(Self { running, thread: builder.spawn(move || work(&gate, has_admin, &stop))? })
    }

    /// Waits for the current task, so that nothing is written after the directory is unlocked.
    pub fn stop(self) {
        drop(self.running);
        _ = self.thread.join();
    }
}

fn work(gate: &Gate, has_admin: bool, stop: &mpsc::Receiver<()>) {
    let is_due = |last: Option<Instant>, every| last.is_none_or(|last| last.elapsed() >= every);
    let mut tidied_at = None;
    let mut tidied_state = None;
    let mut forgot_at = None;
    let mut is_indexed = true;
    while stop.recv_timeout(TICK) == Err(RecvTimeoutError::Timeout) {
        gate.store_traffic();
        gate.refusal_log.end_second();
        if gate.pacer.is_crowded() {
            gate.pacer.sweep();
        }
        if !is_indexed {
            let began = Instant::now();
            let written = write_indexes(&gate.state.journal(), || began.elapsed() < TICK);
            let warn = |error: &_| tracing::warn!("cannot index the journal: {error}");
            is_indexed = written.inspect_err(warn).unwrap_or(true);
        }
        let state = gate.journal.state_of_files();
        if tidied_state == Some(state) && !is_due(tidied_at, TIDY_EVERY.min(state.1.max_age / 4)) {
            continue;
        }
        tidied_state = Some(state);
        tidied_at = Some(Instant::now());
        is_indexed = !has_admin;
        gate.pacer.sweep();
        match gate.journal.tidy(|| stop.try_recv() == Err(TryRecvError::Disconnected)) {
            Ok(oldest_record) if is_due(forgot_at, FORGET_EVERY) => {
                gate.store.forget_before(oldest_record.unwrap_or_else(Timestamp::now)).detach();
                forgot_at = Some(Instant::now());
            }
            Ok(_) => {}
            Err(error) => tracing::error!("cannot tidy the journal: {error}"),
        }
    }
}
