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
use hyper::header::{COOKIE, HeaderName};
use hyper::http::request::Parts;
use parking_lot::Mutex;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::directives::is_credential;
use super::entry::Head;
use super::freshness::sets_cookies;
use crate::target::Target;

/// Path segments that are part of a login when a token or a query follows them.
const LOGIN_SEGMENTS: [&str; 12] = [
    "login", "logon", "signin", "sign-in", "sign_in", "auth", "oauth", "oauth2", "sso", "callback",
    "magic", "verify",
];
/// Query keys with one of these only say where to go next.
const NAVIGATION_WORDS: [&str; 6] = ["page", "next", "cursor", "continu", "redirect", "return"];
const MIN_TOKEN_LENGTH: usize = 8;

/// Lives for as long as a client may use the cookies that it was given.
pub type SessionOwner = Weak<dyn Send + Sync>;

/// One request of a crawler that replays.
#[derive(Clone)]
pub struct Replay {
    pub(super) min_ttl: Duration,
    /// A digest of the crawler and the site.
    site: u64,
    owner: SessionOwner,
}

impl Replay {
    pub fn new(min_ttl: Duration, crawler: &str, target: &Target, owner: SessionOwner) -> Self {
        // Cookies can span a domain. Its last two labels cover it, and sometimes more.
        let host = target.origin.host().as_str();
        let domain = host.rmatch_indices('.').nth(1).map_or(host, |(at, _)| &host[at + 1..]);
        let site = xxh3_64_with_seed(domain.as_bytes(), xxh3_64(crawler.as_bytes()));
        Self { min_ttl, site, owner }
    }

    /// The key of the logins that affect requests with credentials of their own, or those without.
    fn logins(&self, has_credentials: bool) -> u64 {
        self.site ^ u64::from(has_credentials)
    }

    /// The keys under which a request counts as a login. Any form might be one.
    pub(super) fn logs_in(&self, request: &Parts, target: &Target) -> Vec<u64> {
        if !request.method.is_safe() {
            vec![self.logins(false), self.logins(true)]
        } else if has_credentials(&request.headers, target) {
            // Requests that repeat them have them in their key, and stay apart that way.
            vec![self.logins(false)]
        } else {
            Vec::new()
        }
    }
}

/// Whether a request has more than a cookie to say who it is from.
fn has_credentials(request: &HeaderMap, target: &Target) -> bool {
    let in_header = |name: &HeaderName| {
        is_credential(name)
            && !["cookie", "csrf", "xsrf"].iter().any(|it| name.as_str().contains(it))
    };
    let url = target.masked().to_ascii_lowercase();
    let (path, query) = url.split_once('?').unwrap_or((&url, ""));
    let pairs = query.split('&').filter_map(|pair| pair.split_once('='));
    let mut pairs = pairs.filter(|(key, _)| !NAVIGATION_WORDS.iter().any(|it| key.contains(it)));
    let mut from_login = path
        .split(['/', '.'])
        .skip(target.origin.as_str().split(['/', '.']).count())
        .skip_while(|it| !LOGIN_SEGMENTS.contains(it));
    let is_login = from_login.next().is_some();
    request.keys().any(in_header)
        || pairs.any(|(_, value)| is_login || value == "***")
        || from_login.any(|segment| segment.len() >= MIN_TOKEN_LENGTH)
}

/// The time of the last login, by `Replay::logins` key.
pub type Logins = HashMap<u64, SystemTime>;

pub(super) struct Sessions {
    last_logins: Mutex<Logins>,
    /// Who has the cookies of each stored response.
    holders: Mutex<HashMap<u64, SessionOwner>>,
}

impl Sessions {
    pub fn new(last_logins: Logins) -> Self {
        Self { last_logins: Mutex::new(last_logins), holders: Mutex::default() }
    }

    pub fn note_login(&self, key: u64, at: SystemTime) {
        self.last_logins.lock().insert(key, at);
    }

    /// Whether a stored response may go to this client. If it sets cookies, they become the client's.
    pub fn claim(&self, replay: &Replay, request: &HeaderMap, url: &Target, stored: &Head) -> bool {
        let sets_cookies = sets_cookies(&stored.fields);
        if !sets_cookies && !request.contains_key(COOKIE) {
            return true;
        }
        let key = replay.logins(has_credentials(request, url));
        if self.last_logins.lock().get(&key).is_some_and(|&at| at >= stored.provenance.requested) {
            return false;
        }
        // An old one is not revalidated, as a 304 would bring its cookies back to life.
        let held = stored.freshness.time_held(SystemTime::now());
        !sets_cookies || held.is_some_and(|held| held < replay.min_ttl) && self.hold(replay, stored)
    }

    /// Gives the response's cookies to this client. Returns false if another has them.
    pub fn hold(&self, replay: &Replay, stored: &Head) -> bool {
        let mut holders = self.holders.lock();
        if holders.len() == holders.capacity() {
            holders.retain(|_, owner| owner.strong_count() > 0);
            let room = holders.len();
            holders.reserve(room);
        }
        let key = stored.url.hash ^ stored.slot();
        let is_free = holders.get(&key).is_none_or(|owner| owner.strong_count() == 0);
        if is_free {
            holders.insert(key, replay.owner.clone());
        }
        is_free
    }
}

#[cfg(test)]
#[test]
fn credentials_in_a_url_are_told_from_paging_and_from_a_link_to_the_login_page() {
    for (path, expected) in [
        ("/magic?token=a", true),
        ("/cas?ticket=ST-1856339-aA5Yuvrxzpv8Tau1cYQ7", true),
        ("/oauth/callback?code=a", true),
        ("/login/4f9a1c77e2", true),
        ("/login.php?user=alice", true),
        ("/login?next=/cart", false),
        ("/list?pageToken=abc&q=a", false),
        ("/authors/alice-liddell?q=a", false),
    ] {
        let target = Target::parse(&format!("http://login.example.test{path}")).unwrap();
        assert_eq!(has_credentials(&HeaderMap::new(), &target), expected, "{path}");
    }
}
