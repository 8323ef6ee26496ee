//! One single-threaded runtime for each core. A connection stays on the worker that got it.

use std::io;
use std::sync::Arc;
use std::thread::JoinHandle;

use parking_lot::Mutex;
use tokio::runtime::{Builder, Handle};
use tokio_util::sync::CancellationToken;

use super::Gate;
use crate::journal::JournalBuffer;
use crate::upstream::Pool;

/// Each has a journal buffer, and a record's id has one byte for that.
const MAX_WORKERS: usize = 64;

pub struct Worker {
    pub gate: Arc<Gate>,
    pub runtime: Handle,
    pub pool: Arc<Pool>,
    pub buffer: Arc<JournalBuffer>,
}

pub struct Workers {
    pub all: Vec<Arc<Worker>>,
    threads: Mutex<Vec<JoinHandle<()>>>,
    stop: CancellationToken,
}

impl Workers {
    pub fn start(gate: &Arc<Gate>) -> io::Result<Self> {
        let mut workers =
            Self { all: Vec::new(), threads: Mutex::default(), stop: CancellationToken::new() };
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        for number in 0..cores.min(MAX_WORKERS) {
            let runtime = Builder::new_current_thread().enable_all().build()?;
            let pool = {
                let _inside = runtime.enter();
                Pool::start()
            };
            workers.all.push(Arc::new(Worker {
                runtime: runtime.handle().clone(),
                pool,
                buffer: gate.journal.buffer(),
                gate: gate.clone(),
            }));
            let stop = workers.stop.clone();
            let thread = std::thread::Builder::new().name(format!("worker-{number}"));
            let thread = thread.spawn(move || runtime.block_on(stop.cancelled()))?;
            workers.threads.get_mut().push(thread);
        }
        Ok(workers)
    }

    /// For work that belongs to no client's connection, such as a command's.
    pub fn first(&self) -> &Arc<Worker> {
        &self.all[0]
    }

    /// Drops whatever is still running. Each request that this cuts off writes its record.
    pub fn stop(&self) {
        self.stop.cancel();
        for thread in self.threads.lock().drain(..) {
            // A panic has been printed already.
            _ = thread.join();
        }
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        self.stop();
    }
}
