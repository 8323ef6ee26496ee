//! Idle connections. Each worker thread has its own pool, so a socket stays on one thread.

use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::connection::Key;
use super::error::Result;
use super::proxies::Proxy;
use super::{Route, UpstreamConnection};
use crate::target::Origin;

const MAX_IDLE: usize = 2048;
const IDLE_TIME: Duration = Duration::from_secs(60);
/// In a broad crawl most connections are never used again, so a crowded pool lets go sooner.
const IDLE_TIME_WHEN_CROWDED: Duration = Duration::from_secs(3);
const SWEEP_EVERY: Duration = Duration::from_secs(2);

pub struct Pool(Mutex<Idle>);

#[derive(Default)]
struct Idle {
    #[expect(clippy::vec_box, reason = "a connection moves in and out on every request")]
    connections: HashMap<Key, Vec<Box<UpstreamConnection>>>,
    count: usize,
    room: usize,
}

impl Idle {
    fn keep(&mut self, mut connection: Box<UpstreamConnection>) {
        connection.is_reused = true;
        connection.last_active = Instant::now();
        if self.count < self.room {
            self.count += 1;
            match self.connections.get_mut(&connection.key) {
                Some(connections) => connections.push(connection),
                None => drop(self.connections.insert(connection.key.clone(), vec![connection])),
            }
        }
    }
}

impl Pool {
    /// Makes a pool, and starts sweeping it on the current runtime.
    pub fn start() -> Arc<Self> {
        let workers = std::thread::available_parallelism().map_or(1, usize::from);
        let room = (crate::util::descriptors::share(2, usize::MAX) / workers).clamp(1, MAX_IDLE);
        let pool = Arc::new(Self(Mutex::new(Idle { room, ..Idle::default() })));
        let weak = Arc::downgrade(&pool);
        tokio::spawn(async move {
            while let Some(pool) = weak.upgrade() {
                pool.sweep();
                drop(pool);
                tokio::time::sleep(SWEEP_EVERY).await;
            }
        });
        pool
    }

    /// Boxed, so that every request's future does not carry a handshake's worth of state.
    pub fn dial<'a>(
        self: &'a Arc<Self>,
        route: &'a Route,
        origin: &'a Origin,
        proxy: Option<&'a Arc<Proxy>>,
    ) -> BoxFuture<'a, Result<Box<UpstreamConnection>>> {
        Box::pin(async move {
            let url = proxy.map(|it| tracing::field::display(&it.url));
            tracing::debug!(proxy = url, "dialling {}", origin.authority());
            let connection = Box::new(route.dial(self, origin, proxy).await?);
            if let Some(shared) = connection.share() {
                self.0.lock().keep(shared);
            }
            Ok(connection)
        })
    }

    /// An idle connection that is fit for the request.
    pub fn take(
        &self,
        route: &Route,
        origin: &Origin,
        proxy: Option<&Arc<Proxy>>,
        can_repeat: bool,
    ) -> Option<Box<UpstreamConnection>> {
        let Idle { connections, count, .. } = &mut *self.0.lock();
        let connections = connections.get_mut(&Key::new(route, origin, proxy.map(Arc::as_ref)))?;
        for at in (0..connections.len()).rev() {
            let is_shared = connections[at].is_shared();
            let mut connection = if is_shared {
                let Some(shared) = connections[at].share() else { continue };
                connections[at].last_active = Instant::now();
                shared
            } else {
                *count -= 1;
                connections.remove(at)
            };
            if connection.can_take(can_repeat) {
                return Some(connection);
            }
            if is_shared {
                *count -= 1;
                connections.remove(at);
            }
            // The new connection replaces one, so that a run of POSTs neither fills nor empties the pool.
            if !can_repeat {
                break;
            }
        }
        None
    }

    /// Takes back a connection whose exchange has ended, or never began.
    pub fn put_back(&self, mut connection: Box<UpstreamConnection>) {
        // After an early answer, part of an upload may still be unsent.
        if !connection.is_shared() && (connection.upload.is_none() || connection.is_open()) {
            self.0.lock().keep(connection);
        }
    }

    fn sweep(&self) {
        let idle = &mut *self.0.lock();
        let limit = if idle.count > idle.room * 3 / 4 { IDLE_TIME_WHEN_CROWDED } else { IDLE_TIME };
        let now = Instant::now();
        idle.connections.retain(|_, connections| {
            connections.retain_mut(|it| it.last_active + limit > now && it.is_open());
            !connections.is_empty()
        });
        idle.count = idle.connections.values().map(Vec::len).sum();
    }
}
