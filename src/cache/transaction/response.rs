//! What the site's answer does to the cache: stores, freshens, replaces or invalidates.

use std::borrow::Cow;
use std::net::IpAddr;
use std::sync::{Arc, OnceLock};
use std::time::SystemTime;

use hyper::body::Body;
use hyper::ext::ReasonPhrase;
use hyper::header::{self, HeaderMap, HeaderName, HeaderValue};
use hyper::http::request::Parts;
use hyper::{Method, Response, StatusCode};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::CacheTransaction;
use crate::cache::answer::{self, CACHE_STATUS};
use crate::cache::directives::is_credential;
use crate::cache::entry::{Entry, Head, Provenance, Url};
use crate::cache::fill::Filling;
use crate::cache::freshness::sets_cookies;
use crate::cache::lock::{self, LockStatus};
use crate::cache::outcome::{Forward, Outcome};
use crate::cache::tiers::{Epoch, Purge};
use crate::cache::{BodyFacts, Stored, freshness, key};
use crate::http::headers;
use crate::upstream::{Download, challenger};

pub enum ResponseAction {
    Pass(Response<Download>),
    Fill(Response<Filling>),
    Revalidated(Response<Stored>),
    /// The site's 304 was about some other version, so there is nothing to give the client yet.
    Retry,
}

impl CacheTransaction<'_> {
    /// Just before the request is written.
    pub fn on_request(&mut self, fields: &mut HeaderMap, address: Option<IpAddr>) {
        if fields.contains_key(header::COOKIE) {
            self.note_any_login();
        }
        if self.takes_part() {
            self.sent = Some((SystemTime::now(), self.cache.epoch(), address));
        }
        if let Some(candidate) = self.candidate.as_ref().filter(|it| it.1.is_some()) {
            answer::make_conditional(fields, &candidate.0.head.fields);
            // Some sites would go by the date, which is the same for every session's page.
            if self.is_private && fields.contains_key(header::IF_NONE_MATCH) {
                fields.remove(header::IF_MODIFIED_SINCE);
            }
        }
    }

    /// Called as a request leaves and as it is answered, since the site acts somewhere in between.
    fn note_any_login(&self) {
        for key in self.replay.iter().flat_map(|it| it.logs_in(self.request, self.target)) {
            self.cache.note_login(key);
        }
    }

    pub fn outcome(&self) -> Option<Outcome> {
        self.forward.map(|_| if self.takes_part() { Outcome::Miss } else { Outcome::Bypass })
    }

    /// An unsafe request that succeeded may have changed its own page and those it names (RFC 9111 4.4).
    pub async fn invalidate(&self, status: StatusCode, fields: &HeaderMap) {
        if self.request.method.is_safe() || status.as_u16() >= 400 {
            return;
        }
        let named = [header::LOCATION, header::CONTENT_LOCATION]
            .map(|name| self.target.join_header(fields.get(name)?).ok());
        let named = named.into_iter().flatten().filter(|it| it.origin == self.target.origin);
        for target in named.chain([self.target.clone()]) {
            if let Err(error) = self.cache.purge(&Purge::Url(target)).await {
                tracing::error!("cannot invalidate a cached response: {error}");
            }
        }
    }

    pub fn on_response(&mut self, mut response: Response<Download>) -> ResponseAction {
        let Some(forward) = self.forward else { return ResponseAction::Pass(response) };
        let status = response.status();
        let Parts { method, headers, .. } = self.request;
        let starts_session = || !method.is_safe() && sets_cookies(response.headers());
        if self.replay.is_some() && (headers.contains_key(header::COOKIE) || starts_session()) {
            self.note_any_login();
        }
        match self.candidate.take().map(|it| *it) {
            Some((old, Some(body))) if status == StatusCode::NOT_MODIFIED => {
                return self.freshen(&old, body, response.headers(), forward);
            }
            // The site has something newer, whether or not that can be stored.
            Some((old, _)) if !matches!(status.as_u16(), 304 | 429 | 500..) => {
                self.cache.discard(&old)
            }
            _ => {}
        }
        let phrase = || response.extensions().get::<ReasonPhrase>().map(|it| it.as_bytes().into());
        let is_storable = self.takes_part()
            && method == Method::GET
            && self.may_store(status, response.headers())
            && self.can_hold(&response);
        let head = is_storable.then(|| self.head(status, phrase(), response.headers(), false));
        let permit = self.write_permit.take();
        let Some((head, epoch)) = head.flatten() else {
            lock::release(permit, LockStatus::NotStorable);
            response.headers_mut().append(CACHE_STATUS, HeaderValue::from_static(forward.status()));
            return ResponseAction::Pass(response);
        };
        response.headers_mut().append(CACHE_STATUS, forward.status_with("stored"));
        if let Some(replay) = self.replay.as_ref().filter(|_| sets_cookies(&head.fields)) {
            self.cache.sessions.hold(replay, &head);
        }
        let (cache, facts) = (self.cache.clone(), OnceLock::<Arc<BodyFacts>>::new());
        if self.reads_pages {
            response.extensions_mut().insert(facts.get_or_init(Arc::default).clone());
        }
        let fill = |body| Filling::new(body, cache, head, facts, epoch, permit);
        ResponseAction::Fill(response.map(fill))
    }

    fn may_store(&self, status: StatusCode, fields: &HeaderMap) -> bool {
        let is_replayed = self.replay.is_some() && freshness::may_replay(status);
        let is_allowed = match self.is_personal(status, fields) {
            true => freshness::may_keep_privately(status, fields),
            false => is_replayed || freshness::may_share(status, fields),
        };
        is_allowed && challenger(status, fields, b"").is_none()
    }

    /// Whether it is a response that only a private cache keeps.
    fn is_personal(&self, status: StatusCode, fields: &HeaderMap) -> bool {
        self.is_private
            && (self.directives.has_credentials || !freshness::may_share(status, fields))
    }

    /// For a response that was not stored: a hash of its validator and its key, if a private cache would have stored it.
    pub fn private_validator(&self, response: &Response<Download>) -> Option<u32> {
        let (fields, request) = (response.headers(), &self.request.headers);
        let validator = fields.get(header::ETAG).or_else(|| fields.get(header::LAST_MODIFIED))?;
        let is_plain_get = self.request.method == Method::GET && !self.directives.no_store;
        let would_keep = is_plain_get
            && self.forward.is_some()
            && !self.is_private
            && freshness::may_keep_privately(response.status(), fields)
            && self.can_hold(response);
        let vary = would_keep.then(|| key::private_vary(fields))?;
        // The journal must not hold a hash of a secret.
        let is_in_key = |name: &&HeaderName| *name != header::COOKIE || vary.contains(name);
        let key = key::with_vary(key::of_request(request, &[], false), &vary, request);
        (!request.keys().filter(is_in_key).any(is_credential))
            .then(|| xxh3_64_with_seed(validator.as_bytes(), key) as u32)
    }

    fn can_hold(&self, response: &Response<Download>) -> bool {
        let body = response.body();
        // A body that ends with the connection looks the same when it is cut.
        body.is_delimited()
            && !response.headers().contains_key(header::TRANSFER_ENCODING)
            && body.size_hint().lower() <= self.cache.disk.limit / 2
    }

    fn head(
        &self,
        status: StatusCode,
        phrase: Option<Vec<u8>>,
        fields: &HeaderMap,
        was_personal: bool,
    ) -> Option<(Head, Epoch)> {
        let (requested, epoch, address) = self.sent?;
        let is_personal = was_personal || self.is_personal(status, fields);
        // Cookies and tokens belong to one session, so only those of the 304 are served.
        let mut fields = Cow::Borrowed(fields);
        if is_personal {
            headers::retain(fields.to_mut(), |name| !is_credential(name));
        }
        let provenance = Provenance {
            scope: self.scope,
            variant: self.variant(&key::vary(&fields), &fields),
            is_personal,
            status: status.as_u16(),
            phrase,
            requested,
            received: SystemTime::now(),
            address,
        };
        Some((Head::new(Url::of(self.target), provenance, &fields)?, epoch))
    }

    fn freshen(
        &mut self,
        old: &Entry,
        body: Stored,
        update: &HeaderMap,
        forward: Forward,
    ) -> ResponseAction {
        let fields = answer::freshened(&old.head.fields, update);
        let phrase = old.head.provenance.phrase.clone();
        let Some((head, epoch)) = fields.and_then(|it| {
            self.head(old.head.status, phrase, &it, old.head.provenance.is_personal)
        }) else {
            self.cache.discard(old);
            self.may_revalidate = false;
            return ResponseAction::Retry;
        };
        let entry = Entry { facts: old.facts.clone(), ..Entry::new(head, old.content.clone()) };
        let cache_status = forward.status_with("fwd-status=304");
        let mut response = self.answer(&entry, body, SystemTime::now(), cache_status);
        if entry.head.provenance.is_personal {
            let cookies = update.iter().filter(|(name, _)| is_credential(name));
            cookies
                .for_each(|(name, value)| _ = response.headers_mut().append(name, value.clone()));
        }
        let is_storable = self.may_store(entry.head.status, &entry.head.fields);
        let status = if is_storable && entry.head.slot() == old.head.slot() {
            self.cache.put(entry, epoch);
            LockStatus::Stored
        } else {
            self.cache.discard(old);
            LockStatus::NotStorable
        };
        lock::release(self.write_permit.take(), status);
        ResponseAction::Revalidated(response)
    }
}
