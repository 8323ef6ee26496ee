//! One single-threaded runtime for each core. A connection stays on the worker that got it.

use std::io;
use std::sync::Arc;
use std::thread::JoinHandle;

use parking_lot::Mutex;
use tokio::runtime::{Builder, Handle};
use tokio_util::sync::CancellationToken;

use crate::journal::{Journal, JournalBuffer};
use crate::upstream::Pool;

/// Each has a journal lane, and a record's id has one byte for that.
const MAX_WORKERS: usize = 64;

pub struct Worker {
    pub runtime: Handle,
    pub pool: Arc<Pool>,
    pub buffer: Arc<JournalBuffer>,
}

pub struct Workers {
    pub(super) all: Vec<Arc<Worker>>,
    threads: Mutex<Vec<JoinHandle<()>>>,
    stop: CancellationToken,
}

impl Workers {
    pub fn start(journal: &Journal) -> io::Result<Self> {
        let mut workers =
            Self { all: Vec::new(), threads: Mutex::default(), stop: CancellationToken::new() };
        for number in
            0..std::thread::available_parallelism().map_or(1, usize::from).min(MAX_WORKERS)
        {
            let runtime = Builder::new_current_thread().enable_all().build()?;
            let pool = {
                let _inside = runtime.enter();
                Pool::start()
            };
            workers.all.push(Arc::new(Worker {
                runtime: runtime.handle().clone(),
                pool,
                buffer: journal.buffer(),
            }));
            let stop = workers.stop.clone();
            let thread = std::thread::Builder::new().name(format!("worker-{number}"));
            workers
                .threads
                .get_mut()
                .push(thread.spawn(move || runtime.block_on(stop.cancelled()))?);
        }
        Ok(workers)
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
