//! Keeps replay from sharing a login.
//!
//! A replayed `Set-Cookie` gives a client the session of an earlier one, which is how it finds the
//! pages that were stored under that cookie. That is safe only while the session is anonymous and
//! has one client. So a login ends the replay of all that involves cookies at its site, and a
//! stored cookie goes to one client at a time.

use std::sync::Weak;
use std::time::{Duration, SystemTime};

use foldhash::HashMap;
use hyper::HeaderMap;
use hyper::header::{AUTHORIZATION, COOKIE, SET_COOKIE};
use hyper::http::request::Parts;
use parking_lot::Mutex;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::entry::Head;
use crate::target::Target;

/// A GET with a secret in its URL is a login if the URL also has one of these.
const LOGIN_WORDS: [&str; 10] =
    ["login", "logon", "signin", "sign-in", "sign_in", "auth", "sso", "callback", "pass", "pw"];

/// Lives for as long as a client may use the cookies that it was given.
pub type Holder = Weak<dyn Send + Sync>;

/// One request of a crawler that replays.
#[derive(Clone)]
pub struct Replay {
    pub(super) min_ttl: Duration,
    /// A digest of the crawler and the site.
    site: u64,
    holder: Holder,
}

impl Replay {
    pub fn new(min_ttl: Duration, crawler: &str, target: &Target, holder: Holder) -> Self {
        // Cookies can span a domain. Its last two labels cover it, and sometimes more.
        let host = target.origin.host().as_str();
        let domain = host.rmatch_indices('.').nth(1).map_or(host, |(at, _)| &host[at + 1..]);
        let site = xxh3_64_with_seed(domain.as_bytes(), xxh3_64(crawler.as_bytes()));
        Self { min_ttl, site, holder }
    }

    /// The key of the logins that affect requests with an `Authorization`, or those without.
    fn logins(&self, is_authorized: bool) -> u64 {
        self.site ^ u64::from(is_authorized)
    }

    /// The keys under which a request counts as a login. Any form might be one.
    pub(super) fn logs_in(&self, request: &Parts, target: &Target) -> Vec<u64> {
        let names_a_login = || {
            let url = target.path_and_query().as_str().to_ascii_lowercase();
            LOGIN_WORDS.iter().any(|word| url.contains(word))
        };
        if !request.method.is_safe() || target.has_credentials() && names_a_login() {
            vec![self.logins(false), self.logins(true)]
        } else if request.headers.contains_key(AUTHORIZATION) {
            // Requests that repeat the header have it in their key, and stay apart that way.
            vec![self.logins(false)]
        } else {
            Vec::new()
        }
    }
}

pub fn sets_cookies(response: &HeaderMap) -> bool {
    response.contains_key(SET_COOKIE) || response.contains_key("set-cookie2")
}

pub(super) struct Sessions {
    last_logins: Mutex<HashMap<u64, SystemTime>>,
    /// Who has the cookies of each stored response.
    holders: Mutex<HashMap<u64, Holder>>,
}

impl Sessions {
    pub fn new(last_logins: HashMap<u64, SystemTime>) -> Self {
        Self { last_logins: Mutex::new(last_logins), holders: Mutex::default() }
    }

    pub fn note_login(&self, key: u64, at: SystemTime) {
        self.last_logins.lock().insert(key, at);
    }

    /// Whether a stored response may go to this client. If it sets cookies, they become the client's.
    pub fn claim(&self, replay: &Replay, request: &HeaderMap, stored: &Head) -> bool {
        let sets_cookies = sets_cookies(&stored.fields);
        if !sets_cookies && !request.contains_key(COOKIE) {
            return true;
        }
        let logins = replay.logins(request.contains_key(AUTHORIZATION));
        if self.last_logins.lock().get(&logins).is_some_and(|&at| at >= stored.provenance.requested)
        {
            return false;
        }
        // An old one is not revalidated, as a 304 would bring its cookies back to life.
        let held = stored.freshness.time_held(SystemTime::now());
        !sets_cookies || held.is_some_and(|held| held < replay.min_ttl) && self.hold(replay, stored)
    }

    /// Returns whether nobody had these cookies.
    pub fn hold(&self, replay: &Replay, stored: &Head) -> bool {
        let mut holders = self.holders.lock();
        if holders.len() == holders.capacity() {
            holders.retain(|_, holder| holder.strong_count() > 0);
            let room = holders.len();
            holders.reserve(room);
        }
        let key = stored.url.hash ^ stored.slot();
        let is_free = holders.get(&key).is_none_or(|holder| holder.strong_count() == 0);
        if is_free {
            holders.insert(key, replay.holder.clone());
        }
        is_free
    }
}
