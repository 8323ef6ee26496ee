//! One request's dealings with the cache: a look before each wait, and a conclusion after the answer.

mod response;

use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use hyper::header::{self, HeaderValue};
use hyper::http::request::Parts;
use hyper::{Method, Response, StatusCode};
use tokio::sync::watch;

use super::answer::{self, Selection};
use super::directives::{Fit, RequestDirectives};
use super::entry::{Entry, Head, Url};
use super::lock::{LockStatus, Role, WritePermit};
use super::outcome::Forward;
use super::tiers::{Cache, Epoch};
use super::{Replay, Stored, freshness, key};
use crate::config::FieldName;
use crate::target::Target;
use crate::upstream::Route;

pub use response::ResponseAction;

/// How many lost fetches a request follows before it goes by itself.
const MAX_FOLLOWED: u8 = 2;
const MAX_STALL: Duration = Duration::from_secs(2);

/// Whom the cache is being asked for.
pub struct CacheScope<'a> {
    /// A digest of the User-Agent sent, and of the crawler's name if it replays.
    pub identity: u64,
    pub route: &'a Route,
    pub replay: Option<Replay>,
    pub ignored_headers: &'a [FieldName],
    pub heuristic_freshness: bool,
    /// Whether a page's meta tags will be looked at, which a range of it could leave out.
    pub reads_pages: bool,
}

pub struct CacheTransaction<'a> {
    cache: &'a Arc<Cache>,
    request: &'a Parts,
    target: &'a Target,
    directives: RequestDirectives,
    hash: u64,
    /// `None` until the first look, and so for as long as the cache is off.
    forward: Option<Forward>,
    scope: u64,
    /// A digest of the request's headers.
    key: u64,
    replay: Option<Replay>,
    reads_pages: bool,
    /// What would not do as it is, with its body if the site will be asked about it.
    candidate: Option<Box<(Arc<Entry>, Option<Stored>)>>,
    write_permit: Option<WritePermit>,
    followed: u8,
    is_collapsed: bool,
    sent: Option<(SystemTime, Epoch, Option<IpAddr>)>,
    may_revalidate: bool,
}

impl<'a> CacheTransaction<'a> {
    pub fn new(cache: &'a Arc<Cache>, request: &'a Parts, target: &'a Target) -> Self {
        Self {
            cache,
            request,
            target,
            directives: RequestDirectives::default(),
            hash: 0,
            forward: None,
            scope: 0,
            key: 0,
            replay: None,
            reads_pages: false,
            candidate: None,
            write_permit: None,
            followed: 0,
            is_collapsed: false,
            sent: None,
            may_revalidate: true,
        }
    }

    /// The stored answer, if one will do.
    pub async fn lookup(
        &mut self,
        cache_scope: &CacheScope<'_>,
        has_body: bool,
    ) -> Option<Response<Stored>> {
        let (method, fields) = (&self.request.method, &self.request.headers);
        self.directives = RequestDirectives::of(fields, cache_scope.ignored_headers);
        self.hash = Url::hash_of(self.target);
        self.key = key::of_request(fields, cache_scope.ignored_headers);
        self.scope = cache_scope.identity ^ cache_scope.route.exit();
        self.replay = cache_scope.replay.clone();
        let replays = self.replay.is_some();
        (self.candidate, self.reads_pages) = (None, cache_scope.reads_pages);
        let is_personal = (self.directives.has_credentials || self.directives.no_store) && !replays;
        self.forward = Some(match *method {
            Method::GET | Method::HEAD
                if has_body || is_personal || self.directives.is_for_site_alone =>
            {
                Forward::Bypass
            }
            Method::GET | Method::HEAD => Forward::UriMiss,
            _ => Forward::Method,
        });
        if !self.takes_part() || !self.cache.may_hold(self.hash) {
            return None;
        }

        let entry = match self
            .cache
            .in_memory(self.hash)
            .and_then(|variants| self.pick(&variants, cache_scope))
        {
            Some(entry) => entry,
            None => {
                let variants = Box::pin(self.cache.on_disk(self.target)).await;
                self.pick(&variants, cache_scope)?
            }
        };
        let (now, freshness) = (SystemTime::now(), &entry.head.freshness);
        let is_replayed = (self.replay.as_ref().zip(freshness.time_held(now)))
            .is_some_and(|(replay, held)| held < replay.min_ttl);
        let fit = match self.directives.fit(freshness, cache_scope.heuristic_freshness, now) {
            _ if is_replayed => Fit::Usable,
            Fit::Usable
                if replays && !freshness::may_share(entry.head.status, &entry.head.fields) =>
            {
                Fit::Stale
            }
            fit => fit,
        };
        self.forward = Some(if fit == Fit::Unwanted { Forward::Request } else { Forward::Stale });
        let can_revalidate = || {
            self.may_revalidate
                && method == Method::GET
                && freshness::has_validator(&entry.head.fields)
        };
        if fit != Fit::Usable && !can_revalidate() {
            self.candidate = (method == Method::GET).then(|| (entry, None).into());
            return None;
        }
        let Some(body) = Stored::open(&entry.content).await else {
            self.cache.discard(&entry);
            self.forward = Some(Forward::UriMiss);
            return None;
        };
        if fit != Fit::Usable {
            self.candidate = Some((entry, Some(body)).into());
            return None;
        }
        self.cache.disk.touch(&entry, now);
        let status = match (is_replayed, self.is_collapsed) {
            (true, _) => "crawlgate; hit; detail=replay",
            (_, true) => "crawlgate; hit; detail=collapsed",
            _ => "crawlgate; hit",
        };
        Some(self.answer(&entry, body, now, HeaderValue::from_static(status)))
    }

    fn takes_part(&self) -> bool {
        !matches!(self.forward, None | Some(Forward::Bypass | Forward::Method))
    }

    fn pick(&mut self, variants: &[Arc<Entry>], cache_scope: &CacheScope) -> Option<Arc<Entry>> {
        let for_url = variants.iter().filter(|entry| entry.head.url.is(self.target));
        if for_url.clone().next().is_some() {
            self.forward = Some(Forward::VaryMiss);
        }
        let request = &self.request.headers;
        let mut fitting = for_url.filter(|entry| {
            let Head { provenance, vary, .. } = &entry.head;
            provenance.scope == self.scope
                && provenance.variant == key::with_vary(self.key, vary, request)
                && provenance.address.is_none_or(|address| cache_scope.route.may_reach(address))
        });
        match &self.replay {
            // Oldest first, so that a run gets its sessions in the order that the last one did.
            Some(replay) => {
                fitting.find(|it| self.cache.sessions.claim(replay, request, self.target, &it.head))
            }
            None => fitting.next_back(),
        }
        .cloned()
    }

    fn answer(
        &self,
        Entry { head, content, .. }: &Entry,
        body: Stored,
        now: SystemTime,
        cache_status: HeaderValue,
    ) -> Response<Stored> {
        let selection = match answer::select(
            &self.request.method,
            &self.request.headers,
            head.status,
            &head.fields,
            content.len(),
        ) {
            Selection::Part(_)
                if self.reads_pages && crate::http::headers::is_html(&head.fields) =>
            {
                Selection::Whole
            }
            selection => selection,
        };
        let mut fields = head.served(now, cache_status);
        if selection == Selection::NotModified {
            crate::http::headers::retain(&mut fields, |name| answer::IN_A_304.contains(name));
        }
        let mut describe_part = |range: String, length: u64| {
            fields.insert(header::CONTENT_LENGTH, length.into());
            fields.extend(
                format!("bytes {range}/{}", content.len())
                    .try_into()
                    .ok()
                    .map(|value| (header::CONTENT_RANGE, value)),
            );
        };
        let (status, body) = match selection {
            Selection::Whole => (head.status, body),
            Selection::NotModified => (StatusCode::NOT_MODIFIED, Stored::Memory(Bytes::new())),
            Selection::Part(range) => {
                describe_part(
                    format!("{}-{}", range.start, range.end - 1),
                    range.end - range.start,
                );
                (StatusCode::PARTIAL_CONTENT, body.part(range))
            }
            Selection::Unsatisfiable => {
                describe_part("*".into(), 0);
                (StatusCode::RANGE_NOT_SATISFIABLE, Stored::Memory(Bytes::new()))
            }
        };
        let mut response = Response::new(if self.request.method == Method::HEAD {
            Stored::Memory(Bytes::new())
        } else {
            body
        });
        (*response.status_mut(), *response.headers_mut()) = (status, fields);
        if let Some(phrase) = head.phrase.as_ref().filter(|_| status == head.status) {
            response.extensions_mut().insert(phrase.clone());
        }
        response
    }

    pub fn is_only_if_cached(&self) -> bool {
        self.directives.only_if_cached
    }

    /// Another request's fetch of the same page, if one is worth waiting for.
    /// Otherwise a request that has its turn becomes the one that others wait for.
    pub fn fetch_to_follow(&mut self, has_turn: bool) -> Option<watch::Receiver<LockStatus>> {
        self.write_permit.take_if(|_| !has_turn);
        if !self.takes_part() || self.write_permit.is_some() {
            return None;
        }
        let fields = &self.request.headers;
        let is_whole = || !fields.contains_key(header::RANGE);
        match self.cache.lock.join(
            self.hash ^ self.scope ^ self.key,
            has_turn && self.request.method == Method::GET && is_whole(),
        ) {
            Role::Lead(write_permit) => self.write_permit = Some(write_permit),
            Role::Follow(flight) if self.followed < MAX_FOLLOWED => return Some(flight),
            Role::Follow(_) | Role::Alone => {}
        }
        None
    }

    /// Waits for that fetch, until `deadline` at most. The caller then looks again.
    pub async fn follow(
        &mut self,
        mut flight: watch::Receiver<LockStatus>,
        deadline: std::time::Instant,
    ) {
        let mut gives_up = deadline;
        if *flight.borrow() == LockStatus::Arriving {
            flight.mark_changed();
        }
        let status = loop {
            match tokio::time::timeout_at(gives_up.into(), flight.changed())
                .await
                .map(|_| *flight.borrow_and_update())
            {
                // From here on it moves at the pace of its own client, who may have stopped reading.
                Ok(LockStatus::Arriving) => {
                    gives_up = deadline.min(std::time::Instant::now() + MAX_STALL)
                }
                ended => break ended.ok(),
            }
        };
        self.is_collapsed = status == Some(LockStatus::Stored);
        self.followed =
            if status == Some(LockStatus::Lost) { self.followed + 1 } else { MAX_FOLLOWED };
    }

    /// While it waits again, or if the cache has been turned off, the request stands in nobody's way.
    pub fn release(&mut self) {
        (self.write_permit, self.candidate, self.forward) = (None, None, None);
    }
}
