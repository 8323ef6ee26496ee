//! Idle connections. Each worker thread has its own pool, so a socket stays on one thread.

use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::proxies::Proxy;
use super::{Failure, Link, Route, RouteKey};
use crate::target::Origin;

const MAX_IDLE: usize = 2048;
const IDLE_TIME: Duration = Duration::from_secs(60);
/// In a broad crawl most connections are never used again, so a crowded pool lets go sooner.
const IDLE_TIME_WHEN_CROWDED: Duration = Duration::from_secs(3);
const SWEEP_EVERY: Duration = Duration::from_secs(2);

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Key {
    pub origin: Origin,
    pub route: RouteKey,
    proxy: u32,
    http2: bool,
}

impl Key {
    pub fn new(route: &Route, origin: &Origin, proxy: Option<&Proxy>) -> Self {
        Self {
            origin: origin.clone(),
            route: route.key(),
            proxy: proxy.map_or(0, |it| it.id),
            http2: route.http2,
        }
    }
}

pub struct Pool(Mutex<Idle>);

#[derive(Default)]
struct Idle {
    #[expect(clippy::vec_box, reason = "a link moves in and out on every request")]
    links: HashMap<Key, Vec<Box<Link>>>,
    count: usize,
    room: usize,
}

impl Idle {
    fn keep(&mut self, mut link: Box<Link>) {
        link.is_reused = true;
        link.last_active = Instant::now();
        if self.count < self.room {
            self.count += 1;
            match self.links.get_mut(&link.key) {
                Some(links) => links.push(link),
                None => drop(self.links.insert(link.key.clone(), vec![link])),
            }
        }
    }
}

impl Pool {
    /// Makes a pool, and starts tending it on the current runtime.
    pub fn start() -> Arc<Self> {
        let workers = std::thread::available_parallelism().map_or(1, usize::from);
        let room = (crate::descriptors::share(2, usize::MAX) / workers).clamp(1, MAX_IDLE);
        let pool = Arc::new(Self(Mutex::new(Idle { room, ..Idle::default() })));
        let tended = Arc::downgrade(&pool);
        tokio::spawn(async move {
            while tended.upgrade().map(|pool| pool.sweep()).is_some() {
                tokio::time::sleep(SWEEP_EVERY).await;
            }
        });
        pool
    }

    /// An idle connection that is fit for the request, or else a new one.
    pub async fn link(
        &self,
        route: &Route,
        origin: &Origin,
        can_repeat: bool,
    ) -> Result<Box<Link>, Failure> {
        let proxy = route.pick_proxy();
        if let Some(link) = self.take(&Key::new(route, origin, proxy.map(Arc::as_ref)), can_repeat)
        {
            return Ok(link);
        }
        // Boxed, so that every request's future does not carry a handshake's worth of state.
        let link = Box::new(Box::pin(route.dial(origin, proxy)).await?);
        if let Some(shared) = link.share() {
            self.0.lock().keep(shared);
        }
        Ok(link)
    }

    fn take(&self, key: &Key, can_repeat: bool) -> Option<Box<Link>> {
        let Idle { links, count, .. } = &mut *self.0.lock();
        let links = links.get_mut(key)?;
        for at in (0..links.len()).rev() {
            let is_shared = links[at].is_shared();
            let mut link = if is_shared {
                let Some(shared) = links[at].share() else { continue };
                links[at].last_active = Instant::now();
                shared
            } else {
                *count -= 1;
                links.remove(at)
            };
            if link.can_take(can_repeat) {
                return Some(link);
            }
            if is_shared {
                *count -= 1;
                links.remove(at);
            }
            // The new connection replaces one, so that a run of POSTs neither fills nor empties the pool.
            if !can_repeat {
                break;
            }
        }
        None
    }

    /// Takes back a connection whose exchange has ended, or never began.
    pub fn put_back(&self, mut link: Box<Link>) {
        // After an early answer, part of an upload may still be unsent.
        if !link.is_shared() && (link.upload.is_none() || link.is_open()) {
            self.0.lock().keep(link);
        }
    }

    fn sweep(&self) {
        let idle = &mut *self.0.lock();
        let limit = if idle.count > idle.room * 3 / 4 { IDLE_TIME_WHEN_CROWDED } else { IDLE_TIME };
        let now = Instant::now();
        idle.links.retain(|_, links| {
            links.retain_mut(|link| link.last_active + limit > now && link.is_open());
            !links.is_empty()
        });
        idle.count = idle.links.values().map(Vec::len).sum();
    }
}
