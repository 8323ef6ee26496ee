use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};
use std::time::{Duration, SystemTime};

use hyper::header::{HeaderMap, HeaderName};
use hyper::{Method, StatusCode};

use super::answer::{Selection, freshened, select};
use super::bloom::BloomFilter;
use super::body::Content;
use super::directives::{Fit, RequestDirectives};
use super::entry::{Entry, Head, Provenance, Url};
use super::freshness::{Freshness, may_share};
use super::{Cache, CacheScope, CacheTransaction, Purge, key};
use crate::config::Settings;
use crate::target::Target;
use crate::upstream::{Network, Route};

/// `|` separates the fields. `@n` is the date n seconds after the response came.
fn fields(text: &str) -> HeaderMap {
    let field = |line: &str| {
        let (name, value) = line.split_once(": ").unwrap();
        let time = value.strip_prefix('@').map(|seconds| at(seconds.parse().unwrap()));
        let date = time.map(httpdate::fmt_http_date);
        (name.parse::<HeaderName>().unwrap(), date.as_deref().unwrap_or(value).parse().unwrap())
    };
    text.split('|').filter(|line| !line.is_empty()).map(field).collect()
}

fn at(seconds: i64) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_secs(1_800_000_000u64.saturating_add_signed(seconds))
}

#[test]
fn what_may_be_shared() {
    for (status, response, expected) in [
        (200, "cache-control: max-age=5", true),
        (200, "etag: \"1\"", true),
        (200, "", false),
        (302, "etag: \"1\"", false),
        (302, "expires: @5", true),
        (500, "cache-control: max-age=5", false),
        (403, "cache-control: max-age=5", false),
        (404, "cache-control: max-age=5", true),
        (429, "cache-control: max-age=5", false),
        (206, "cache-control: max-age=5", false),
        (499, "cache-control: max-age=5, must-understand", false),
        (200, "cache-control: max-age=5, No-Store", false),
        (200, "cache-control: max-age=5, private=\"a\"", false),
        (200, "cache-control: public, max-age=5|set-cookie: a=b", false),
        (200, "cache-control: max-age=5|vary: a|vary: *", false),
    ] {
        let status = StatusCode::from_u16(status).unwrap();
        assert_eq!(may_share(status, &fields(response)), expected, "{status} {response}");
    }
}

#[test]
fn how_long_a_response_serves_a_request() {
    for (response, request, heuristic_freshness, seconds) in [
        ("cache-control: max-age=60", "", false, 60),
        ("cache-control: max-age=60, s-maxage=10|expires: @90", "", false, 10),
        ("cache-control: max-age=60, max-age=20", "", false, 20),
        ("cache-control: a=\"b, max-age=60\"", "", false, 0),
        ("cache-control: max-age=-1|expires: @90", "", false, 0),
        ("cache-control: max-age=60|age: 45", "", false, 15),
        ("cache-control: max-age=60|age: old", "", false, 60),
        ("cache-control: max-age=60|age: -45", "", false, 60),
        ("cache-control: max-age=60|age: 45, 0|age: 10", "", false, 15),
        ("cache-control: max-age=60|date: @-50", "", false, 10),
        ("cache-control: max-age=60, no-cache", "cache-control: max-stale", false, 0),
        ("expires: @1030|date: @1000", "", false, 30),
        ("expires: 0|last-modified: @-500", "", true, 0),
        ("last-modified: @-500", "", false, 0),
        ("last-modified: @-500", "", true, 50),
        ("cache-control: max-age=60", "cache-control: max-age=5", false, 5),
        ("cache-control: max-age=60", "cache-control: min-fresh=20", false, 40),
        ("cache-control: max-age=60", "cache-control: max-stale=20", false, 80),
        ("cache-control: max-age=60, must-revalidate", "cache-control: max-stale", false, 60),
        ("cache-control: max-age=60", "cache-control: no-cache", false, 0),
        ("cache-control: max-age=60", "pragma: no-cache", false, 0),
    ] {
        let stored = Freshness::new(StatusCode::OK, &fields(response), at(0), at(0));
        let directives = RequestDirectives::of(&fields(request), &[]);
        let usable: Vec<_> = (-5..200)
            .filter(|&now| directives.fit(&stored, heuristic_freshness, at(now)) == Fit::Usable)
            .collect();
        assert_eq!(usable, (0..seconds).collect::<Vec<_>>(), "{response} for {request}");
    }
}

#[test]
fn credentials_are_known_by_their_names() {
    let has = |name| RequestDirectives::of(&fields(&format!("{name}: x")), &[]).has_credentials;
    let secret = ["Cookie", "Authorization", "X-Api-Key", "apikey", "X-Auth-Token", "X-Session-Id"];
    let ordinary = ["Proxy-Authorization", "Referer", "Sec-Fetch-User", "X-Requested-With"];
    assert!(secret.into_iter().all(has));
    assert!(!ordinary.into_iter().any(has));
}

#[test]
fn which_requests_get_the_same_variant() {
    for (response, one, other, expected) in [
        ("", "a: 1", "a: 2", false),
        ("", "a: 1|b: 2", "b: 2|a: 1", true),
        ("", "a: 1|b: 2", "a: 2|b: 1", false),
        ("", "referer: /?q=a, b", "referer: /?q=a,b", false),
        ("", "traceparent: 1|range: bytes=1-|prefer: wait=5|ignored: 1", "", true),
        ("", "prefer: wait=5, return=minimal", "", false),
        ("vary: ignored", "ignored: 1", "ignored: 2", false),
        ("vary: A", "a: 1", "a: 2", false),
        ("vary: a", "a: ", "", false),
        ("vary: a, b", "a: 1", "b: 1", false),
        ("", "accept-language: de", "accept-language: fr", false),
        ("", "accept-language: de, FR", "accept-language: DE,fr", true),
        ("", "accept-encoding: gzip", "", false),
        ("", "cookie: a", "cookie: b", false),
    ] {
        let keys = [one, other].map(fields).map(|request| {
            let key = key::of_request(&request, &["Ignored".parse().unwrap()], true);
            key::with_vary(key, &key::vary(&fields(response)), &request)
        });
        assert_eq!(keys[0] == keys[1], expected, "{response} {one}");
    }
}

#[test]
fn conditions_and_ranges() {
    use Selection::*;
    let stored = fields("etag: \"v1\"|last-modified: @-100|date: @0");
    for (request, expected) in [
        ("if-none-match: \"v0\", W/\"v1\"", NotModified),
        ("if-none-match: \"v0\"|if-modified-since: @0", Whole),
        ("if-modified-since: @-100", NotModified),
        ("if-modified-since: @-101", Whole),
        ("range: bytes=2-3", Part(2..4)),
        ("range: bytes=8-99", Part(8..10)),
        ("range: bytes=-3", Part(7..10)),
        ("range: bytes=-99", Part(0..10)),
        ("range: bytes=10-", Unsatisfiable),
        ("range: bytes=3-2", Whole),
        ("range: bytes=0-1,4-5", Whole),
        ("range: bytes=2-|if-range: \"v1\"", Part(2..10)),
        ("range: bytes=2-|if-range: W/\"v1\"", Whole),
        ("range: bytes=2-|if-range: @-100", Part(2..10)),
        ("range: bytes=2-|if-range: @-99", Whole),
    ] {
        let selection = select(&Method::GET, &fields(request), StatusCode::OK, &stored, 10);
        assert_eq!(selection, expected, "{request}");
    }
}

#[test]
fn a_304_updates_fields_but_not_those_of_the_bytes_and_only_for_its_own_version() {
    let stored = fields("etag: \"v1\"|content-length: 9|a: 1|a: 2|b: 1|age: 500");
    let updated = freshened(&stored, &fields("content-length: 0|a: 3"));
    assert_eq!(updated, Some(fields("etag: \"v1\"|content-length: 9|a: 3|b: 1")));
    assert_eq!(freshened(&stored, &fields("etag: \"v2\"")), None);
}

#[test]
fn the_filter_has_no_false_negatives_and_few_false_positives() {
    let bloom = BloomFilter::for_about(100_000);
    let hash = |number: u64| xxhash_rust::xxh3::xxh3_64(&number.to_le_bytes());
    (0..200_000).for_each(|number| bloom.add(hash(number)));
    assert!((0..200_000).all(|number| bloom.may_hold(hash(number))));
    assert!((200_000..300_000).filter(|&number| bloom.may_hold(hash(number))).count() < 1000);
}

#[test]
fn a_304_with_another_date_does_not_freshen_a_response_that_has_no_etag() {
    let stored = fields("last-modified: @-100");
    assert!(freshened(&stored, &fields("etag: \"2\"|last-modified: @-5")).is_none());
    assert!(freshened(&stored, &fields("etag: \"2\"|last-modified: @-100")).is_some());
}

/// Stores a fresh page for requests that have no headers.
fn put_page(cache: &Cache, url: &str) -> Target {
    put(cache, url, "cache-control: max-age=9999", "page")
}

fn put(cache: &Cache, url: &str, head: &str, body: &'static str) -> Target {
    let target = Target::parse(url).unwrap();
    let provenance = Provenance {
        scope: 0,
        variant: key::of_request(&HeaderMap::new(), &[], true),
        status: 200,
        phrase: None,
        requested: SystemTime::now(),
        received: SystemTime::now(),
        address: None,
        is_personal: false,
    };
    let head = Head::new(Url::of(&target), provenance, &fields(head));
    cache.put(Entry::new(head.unwrap(), Content::Memory(body.into())), cache.epoch());
    target
}

#[tokio::test]
async fn a_purge_removes_a_page_whose_save_was_queued_during_a_rescan() {
    let folder = tempfile::tempdir().unwrap();
    let cache = Cache::open(folder.path(), &Settings::default().cache).await.unwrap();
    // The disk's thread stops before and after the rescan, so the save stays queued.
    let (resume, paused) = mpsc::channel();
    let (rescanned, has_rescanned) = mpsc::channel();
    let rescan = cache.disk.run(move |disk, database| {
        paused.recv().unwrap();
        rescanned.send(disk.rescan(database)).unwrap();
        Ok(paused.recv())
    });
    rescan.detach();
    let page = Purge::Url(put_page(&cache, "http://a.test/"));
    resume.send(()).unwrap();
    has_rescanned.recv().unwrap().unwrap();
    let (purged, _) = tokio::join!(biased; cache.purge(&page), async { resume.send(()) });
    assert_eq!(cache.usage().await.unwrap().entries, 0);
    assert_eq!(purged.unwrap(), 1);
}

#[tokio::test]
async fn a_hit_in_memory_puts_off_eviction_from_disk_with_one_write() {
    let folder = tempfile::tempdir().unwrap();
    let settings = Arc::new(Settings::default());
    let cache = Cache::open(folder.path(), &settings.cache).await.unwrap();
    // Waits for the first scan, which replaces the Bloom filter.
    cache.usage().await.unwrap();
    let hot = put_page(&cache, "http://hot.test/");
    put_page(&cache, "http://cold.test/");
    cache.in_memory(Url::hash_of(&hot)).unwrap()[0].touched_at.store(0, Relaxed);

    let network = Network::new(settings, None).unwrap().into();
    let scope = CacheScope {
        identity: 0,
        route: &Route { network, proxies: None, allow_private: false, http2: false },
        replay: None,
        ignored_headers: &[],
        heuristic_freshness: false,
        is_private: false,
        reads_pages: false,
    };
    let (request, ()) = hyper::Request::new(()).into_parts();
    // The second hit comes too soon after the first to be written.
    for evicted_next in ["cold.test", "hot.test"] {
        cache.disk.run(|_, it| it.execute("UPDATE entries SET used = rowid", ())).await.unwrap();
        let hit = CacheTransaction::new(&cache, &request, &hot).lookup(&scope, false).await;
        assert!(hit.is_some());
        let select = "SELECT host FROM entries ORDER BY used";
        let host = cache.disk.run(|_, it| it.query_row(select, (), |row| row.get::<_, String>(0)));
        assert_eq!(host.await.unwrap(), evicted_next);
    }
}

#[tokio::test]
async fn the_disk_has_the_last_head_and_body_whichever_of_them_changed() {
    let folder = tempfile::tempdir().unwrap();
    let cache = Cache::open(folder.path(), &Settings::default().cache).await.unwrap();
    for (version, body) in [("1", "old"), ("2", "old"), ("3", "new"), ("10", "new")] {
        let page = put(&cache, "http://a.test/", &format!("x-version: {version}"), body);
        let rows = cache.disk.load(Url::of(&page)).await.unwrap();
        let [entry] = &rows[..] else { panic!("{rows:?}") };
        assert_eq!(entry.head.fields["x-version"], version);
        assert_eq!(entry.content.in_memory(), body.as_bytes());
    }
}
