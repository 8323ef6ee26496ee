//! Lets the assets of a page that had its slot follow at once, as they do in any browser.

use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use hyper::HeaderMap;
use hyper::header::{ACCEPT, REFERER, UPGRADE_INSECURE_REQUESTS};
use parking_lot::Mutex;

use crate::http::headers;
use crate::target::{Host, Target};

const ASSETS_PER_PAGE: u32 = 100;
const WINDOW: Duration = Duration::from_secs(30);
const PAGES: &[&str] = &["document", "iframe", "frame"];
/// Not `empty`: a script's own fetches are crawling like any other.
const ASSETS: &[&str] =
    &["image", "script", "style", "font", "audio", "video", "track", "manifest", "worker"];
/// Of scripts and fonts, whose `Accept` says nothing.
const ASSET_EXTENSIONS: &[&str] = &["js", "mjs", "woff", "woff2", "ttf", "otf"];

/// The open allowances, keyed by crawler and the page's host.
#[derive(Default)]
pub struct Bursts(Mutex<HashMap<(Arc<str>, Host), Allowance>>);

struct Allowance {
    left: u32,
    ends: Instant,
}

/// Browsers send no `Sec-Fetch-Dest` over http, so there other headers must tell.
fn is_page(headers: &HeaderMap) -> bool {
    match headers::text(headers, "sec-fetch-dest") {
        Some(destination) => PAGES.contains(&destination),
        None => headers.contains_key(UPGRADE_INSECURE_REQUESTS),
    }
}

/// Whether a browser wants this as part of a page.
pub fn is_asset(target: &Target, headers: &HeaderMap) -> bool {
    if let Some(destination) = headers::text(headers, "sec-fetch-dest") {
        return ASSETS.contains(&destination);
    }
    let accept = headers::text(headers, ACCEPT).unwrap_or_default();
    let extension = || target.path_and_query().path().rsplit('.').next().unwrap_or_default();
    headers.contains_key(REFERER)
        && (accept.starts_with("image/")
            || accept.starts_with("text/css")
            || ASSET_EXTENSIONS.contains(&extension()))
}

impl Bursts {
    /// Notes a request that has had its slot.
    pub fn sent(&self, crawler: &Arc<str>, target: &Target, headers: &HeaderMap, now: Instant) {
        if is_page(headers) {
            let mut open = self.0.lock();
            if open.len() == open.capacity() {
                open.retain(|_, allowance| allowance.ends > now);
            }
            let allowance = Allowance { left: ASSETS_PER_PAGE, ends: now + WINDOW };
            open.insert((crawler.clone(), target.origin.host().clone()), allowance);
        }
    }

    /// Whether this request is an asset that may skip the delay. If so, it uses up part of its page's allowance.
    pub fn take(
        &self,
        crawler: &Arc<str>,
        target: &Target,
        headers: &HeaderMap,
        now: Instant,
    ) -> bool {
        if !is_asset(target, headers) {
            return false;
        }
        let referrer = headers::text(headers, REFERER).and_then(|url| Target::parse(url).ok());
        let page_host = referrer.as_ref().unwrap_or(target).origin.host().clone();
        let mut open = self.0.lock();
        let Some(allowance) = open.get_mut(&(crawler.clone(), page_host)) else { return false };
        let has_room = allowance.left > 0 && now < allowance.ends;
        if has_room {
            allowance.left -= 1;
        }
        has_room
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_burst_is_bounded_in_number_and_time_and_belongs_to_one_crawler() {
        let (bursts, now, target) =
            (Bursts::default(), Instant::now(), Target::parse("https://a.test/").unwrap());
        let fetching = |what: &str| {
            HeaderMap::from_iter([("sec-fetch-dest".parse().unwrap(), what.parse().unwrap())])
        };
        let take =
            |crawler: &str, what, at| bursts.take(&crawler.into(), &target, &fetching(what), at);
        assert!(!take("ours", "image", now));
        bursts.sent(&"ours".into(), &target, &fetching("document"), now);
        assert!(
            !take("theirs", "image", now)
                && !take("ours", "empty", now)
                && !take("ours", "document", now)
        );
        assert!(!take("ours", "image", now + WINDOW));
        assert_eq!((0..200).filter(|_| take("ours", "image", now)).count(), 100);
    }
}
