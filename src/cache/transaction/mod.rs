//! One request's use of the cache: a lookup after each wait, and an update from the response.

pub mod response;

use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use bytes::Bytes;
use hyper::header::{self, HeaderMap, HeaderName, HeaderValue};
use hyper::http::request::Parts;
use hyper::{Method, Response, StatusCode};
use tokio::sync::watch;

use super::answer::{self, Selection};
use super::directives::{Fit, RequestDirectives};
use super::entry::{Entry, Head, Url};
use super::lock::{LockStatus, Locked, WritePermit};
use super::outcome::Forward;
use super::tiers::{Cache, Epoch};
use super::{Replay, Stored, freshness, key};
use crate::config::FieldName;
use crate::http::headers;
use crate::target::Target;
use crate::upstream::Route;

/// How many lost fetches a request follows before it goes by itself.
const MAX_FOLLOWED: u8 = 2;
const MAX_STALL: Duration = Duration::from_secs(2);

/// Who is asking, and the settings that apply to them.
pub struct CacheScope<'a> {
    /// A digest of the User-Agent sent, and of the crawler's name if it replays or has a private cache.
    pub identity: u64,
    pub route: &'a Route,
    pub replay: Option<Replay>,
    pub is_private: bool,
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
    /// `None` until the first lookup, and so for as long as the cache is off.
    forward: Option<Forward>,
    scope: u64,
    /// A digest of the request's headers.
    key: u64,
    replay: Option<Replay>,
    is_private: bool,
    reads_pages: bool,
    /// A stale match, with its body open if it will be revalidated.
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
            is_private: false,
            reads_pages: false,
            candidate: None,
            write_permit: None,
            followed: 0,
            is_collapsed: false,
            sent: None,
            may_revalidate: true,
        }
    }

    /// The stored response, if one can be used as it is.
    pub async fn lookup(
        &mut self,
        scope: &CacheScope<'_>,
        has_body: bool,
    ) -> Option<Response<Stored>> {
        let Parts { method, headers, .. } = self.request;
        self.directives = RequestDirectives::of(headers, scope.ignored_headers);
        self.hash = Url::hash_of(self.target);
        self.key = key::of_request(headers, scope.ignored_headers, !scope.is_private);
        self.is_private = scope.is_private;
        self.scope = scope.identity ^ scope.route.exit();
        self.replay = scope.replay.clone();
        self.reads_pages = scope.reads_pages;
        self.candidate = None;
        let replays = self.replay.is_some();
        let has_credentials = self.directives.has_credentials;
        let is_personal =
            (has_credentials && !self.is_private || self.directives.no_store) && !replays;
        let bypasses = has_body || is_personal || self.directives.is_for_site_alone;
        self.forward = Some(match *method {
            Method::GET | Method::HEAD if bypasses => Forward::Bypass,
            Method::GET | Method::HEAD => Forward::UriMiss,
            _ => Forward::Method,
        });
        if !self.takes_part() || !self.cache.may_hold(self.hash) {
            return None;
        }

        let entry = match self.cache.in_memory(self.hash).and_then(|it| self.pick(&it, scope)) {
            Some(entry) => entry,
            None => {
                let variants = Box::pin(self.cache.on_disk(self.target)).await;
                self.pick(&variants, scope)?
            }
        };
        let now = SystemTime::now();
        let Head { status, fields, freshness, .. } = &entry.head;
        let is_replayed = (self.replay.as_ref().zip(freshness.time_held(now)))
            .is_some_and(|(replay, held)| held < replay.min_ttl);
        let fit = match self.directives.fit(freshness, scope.heuristic_freshness, now) {
            _ if is_replayed => Fit::Usable,
            Fit::Usable if replays && !freshness::may_share(*status, fields) => Fit::Stale,
            Fit::Usable if self.is_private && has_credentials => Fit::Stale,
            fit => fit,
        };
        self.forward = Some(if fit == Fit::Unwanted { Forward::Request } else { Forward::Stale });
        let may_revalidate = self.may_revalidate && method == Method::GET;
        if fit != Fit::Usable && !(may_revalidate && freshness::has_validator(fields)) {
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

    /// This request's key, for a response with these fields.
    fn variant(&self, vary: &[HeaderName], fields: &HeaderMap) -> u64 {
        match self.is_private {
            true => key::with_vary(self.key, &key::private_vary(fields), &self.request.headers),
            false => key::with_vary(self.key, vary, &self.request.headers),
        }
    }

    fn pick(&mut self, variants: &[Arc<Entry>], scope: &CacheScope) -> Option<Arc<Entry>> {
        let for_url = variants.iter().filter(|entry| entry.head.url.is(self.target));
        if for_url.clone().next().is_some() {
            self.forward = Some(Forward::VaryMiss);
        }
        let request = &self.request.headers;
        let mut fitting = for_url.filter(|entry| {
            let Head { provenance, vary, fields, .. } = &entry.head;
            provenance.scope == self.scope
                && provenance.variant == self.variant(vary, fields)
                && provenance.address.is_none_or(|address| scope.route.may_reach(address))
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
        entry: &Entry,
        body: Stored,
        now: SystemTime,
        cache_status: HeaderValue,
    ) -> Response<Stored> {
        let Entry { head, content, .. } = entry;
        let Parts { method, headers: request, .. } = self.request;
        let length = content.len();
        let mut selection = answer::select(method, request, head.status, &head.fields, length);
        if matches!(selection, Selection::Part(_))
            && self.reads_pages
            && headers::is_html(&head.fields)
        {
            selection = Selection::Whole;
        }
        let has_facts = self.reads_pages && selection == Selection::Whole && method == Method::GET;
        let mut fields = head.served(now, cache_status);
        let mut describe_part = |range: &str, part_length: u64| {
            let range = format!("bytes {range}/{length}").try_into().ok();
            fields.insert(header::CONTENT_LENGTH, part_length.into());
            fields.extend(range.map(|value| (header::CONTENT_RANGE, value)));
        };
        let (status, body) = match selection {
            Selection::Whole => (head.status, Some(body)),
            Selection::NotModified => {
                headers::retain(&mut fields, |name| answer::IN_A_304.contains(name));
                (StatusCode::NOT_MODIFIED, None)
            }
            Selection::Part(part) => {
                describe_part(&format!("{}-{}", part.start, part.end - 1), part.end - part.start);
                (StatusCode::PARTIAL_CONTENT, Some(body.part(part)))
            }
            Selection::Unsatisfiable => {
                describe_part("*", 0);
                (StatusCode::RANGE_NOT_SATISFIABLE, None)
            }
        };
        let body = body.filter(|_| method != Method::HEAD);
        let mut response = Response::new(body.unwrap_or(Stored::Memory(Bytes::new())));
        *response.status_mut() = status;
        *response.headers_mut() = fields;
        if let Some(phrase) = head.phrase.as_ref().filter(|_| status == head.status) {
            response.extensions_mut().insert(phrase.clone());
        }
        if has_facts {
            response.extensions_mut().insert(entry.facts.get_or_init(Arc::default).clone());
        }
        response
    }

    pub fn is_only_if_cached(&self) -> bool {
        self.directives.only_if_cached
    }

    /// Another request's fetch of the same page, if one is worth waiting for.
    /// Otherwise a request that has its slot takes the write permit, and others wait for it.
    pub fn fetch_to_follow(&mut self, has_slot: bool) -> Option<watch::Receiver<LockStatus>> {
        if !has_slot {
            self.write_permit = None;
        }
        // Such a request must ask the site itself, whatever another one brings.
        let is_personal = self.is_private && self.directives.has_credentials;
        if !self.takes_part() || self.write_permit.is_some() || is_personal {
            return None;
        }
        let Parts { method, headers, .. } = self.request;
        let may_write = has_slot && method == Method::GET && !headers.contains_key(header::RANGE);
        match self.cache.lock.acquire(self.hash ^ self.scope ^ self.key, may_write) {
            Locked::Write(write_permit) => self.write_permit = Some(write_permit),
            Locked::Follow(fetch) if self.followed < MAX_FOLLOWED => return Some(fetch),
            Locked::Follow(_) | Locked::Bypass => {}
        }
        None
    }

    /// Waits for that fetch, until `deadline` at most. The caller then repeats the lookup.
    pub async fn follow(&mut self, mut fetch: watch::Receiver<LockStatus>, deadline: Instant) {
        let mut until = deadline;
        if *fetch.borrow() == LockStatus::Arriving {
            fetch.mark_changed();
        }
        let status = loop {
            let changed = tokio::time::timeout_at(until.into(), fetch.changed()).await;
            match changed.map(|_| *fetch.borrow_and_update()) {
                // The body moves only as fast as the writer's client reads it, so it may stall.
                Ok(LockStatus::Arriving) => until = deadline.min(Instant::now() + MAX_STALL),
                ended => break ended.ok(),
            }
        };
        self.is_collapsed = status == Some(LockStatus::Stored);
        self.followed =
            if status == Some(LockStatus::Lost) { self.followed + 1 } else { MAX_FOLLOWED };
    }

    /// Undoes the lookup, so that nobody waits for a request that is queued again or uncached.
    pub fn release(&mut self) {
        self.write_permit = None;
        self.candidate = None;
        self.forward = None;
    }
}
