//! The pacer with its timers and its database, on a paused clock.

use std::sync::Arc;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use proptest::prelude::*;

use super::seconds;
use crate::config::{Settings, Source};
use crate::pacing::*;
use crate::store::Store;
use crate::target::Target;

struct Fixture {
    folder: tempfile::TempDir,
    crawler: Flow,
}

fn settings(text: &str) -> Arc<Settings> {
    let source = Source { state_dir: Some("/unused".into()), ..Source::default() };
    source.load_text(text).unwrap().into()
}

const SHARED: &str = "[[site]]\nhosts = ['a.test', 'b.test']\nshared_pace = true";
const RENAMED: &str = "[[site]]\nhosts = ['0.test', 'a.test', 'b.test']\nshared_pace = true";

impl Fixture {
    fn new() -> Self {
        Self { folder: tempfile::tempdir().unwrap(), crawler: "crawler".into() }
    }

    async fn start(&self) -> Pacer {
        let store = Store::open(&self.folder.path().join("state.db")).unwrap();
        Pacer::restore(store, None, &settings("")).await.unwrap()
    }

    fn permit(&self, pacer: &Pacer, key: &str, delay: u64) -> Permit {
        let host = if key.ends_with("(shared)") { "a.test" } else { key };
        let pace = Pace::new(9).with(Clock::OPERATOR, seconds(delay));
        pacer.permit(key, host, &self.crawler, pace).unwrap()
    }

    /// Sends one request, and returns it with the whole seconds it waited.
    async fn send(&self, pacer: &Pacer, key: &str, delay: u64) -> (Permit, u64) {
        let (asked, mut permit) = (now(), self.permit(pacer, key, delay));
        assert_eq!(permit.progress(false).await, Progress::Granted);
        assert_eq!(permit.commit(pacer, Quotas::default()).await.unwrap(), CommitOutcome::Go);
        permit.stamp();
        (permit, (now() - asked).as_secs())
    }
}

#[tokio::test(start_paused = true)]
async fn a_waiter_that_leaves_costs_no_slot() {
    let it = Fixture::new();
    let pacer = it.start().await;
    it.send(&pacer, "a.test", 5).await;
    let mut leaver = it.permit(&pacer, "a.test", 5);
    assert_eq!(leaver.progress(true).await, Progress::Soon);
    assert!(!leaver.poll_granted());
    leaver.progress(false).await;
    drop(leaver);
    assert_eq!(it.send(&pacer, "a.test", 5).await.1, 0);
}

#[tokio::test(start_paused = true)]
async fn a_pause_takes_back_a_turn_that_was_granted() {
    let it = Fixture::new();
    let pacer = it.start().await;
    let (first, _) = it.send(&pacer, "a.test", 0).await;
    let mut second = it.permit(&pacer, "a.test", 0);
    assert!(second.poll_granted());
    answer(&first, "/", 429, &[]);
    assert_eq!(second.commit(&pacer, Quotas::default()).await.unwrap(), CommitOutcome::Later);
    assert_eq!(pacer.resume("a.test"), Some(seconds(10)));
    assert!(second.poll_granted());
}

#[tokio::test(start_paused = true)]
async fn after_a_crash_known_hosts_count_as_just_stamped() {
    let it = Fixture::new();
    it.send(&it.start().await, "a.test", 5).await;
    let pacer = it.start().await;
    assert_eq!(it.send(&pacer, "new.test", 5).await.1, 0);
    assert_eq!(it.send(&pacer, "a.test", 5).await.1, 5);
}

#[tokio::test(start_paused = true)]
async fn a_long_delay_is_stored_before_its_request_is_sent() {
    let it = Fixture::new();
    let pacer = it.start().await;
    let mut permit = it.permit(&pacer, "a.test", 86_400);
    permit.commit(&pacer, Quotas::default()).await.unwrap();
    assert!(it.send(&it.start().await, "a.test", 86_400).await.1 > 86_000);
}

#[tokio::test(start_paused = true)]
async fn a_host_is_kept_while_it_binds() {
    let it = Fixture::new();
    let pacer = it.start().await;
    it.send(&pacer, "a.test", 7200).await;
    it.send(&pacer, "a.test", 0).await;
    tokio::time::advance(seconds(3600)).await;
    pacer.sweep();
    assert_eq!(it.send(&pacer, "a.test", 7200).await.1, 3600);
}

#[tokio::test(start_paused = true)]
async fn clocks_follow_a_host_into_and_out_of_a_shared_pace() {
    let it = Fixture::new();
    let pacer = it.start().await;
    it.send(&pacer, "a.test", 5).await;
    let shared = settings(SHARED);
    pacer.regroup(&shared);
    assert_eq!(it.send(&pacer, shared.pace_key("b.test"), 5).await.1, 5);
    pacer.regroup(&settings(""));
    assert_eq!(it.send(&pacer, "a.test", 5).await.1, 5);
}

#[tokio::test(start_paused = true)]
async fn a_request_that_is_written_after_a_regrouping_holds_back_the_next() {
    for steps in [&["", SHARED][..], &[SHARED, ""], &[SHARED, RENAMED], &["", SHARED, RENAMED]] {
        for is_written in [true, false] {
            let (it, steps) = (Fixture::new(), steps.iter().map(|text| settings(text)));
            let (pacer, steps) = (it.start().await, steps.collect::<Vec<_>>());
            pacer.regroup(&steps[0]);
            let mut early = it.permit(&pacer, steps[0].pace_key("a.test"), 5);
            assert_eq!(early.commit(&pacer, Quotas::default()).await.unwrap(), CommitOutcome::Go);
            steps[1..].iter().for_each(|step| pacer.regroup(step));
            let write = async move {
                tokio::time::sleep(seconds(60)).await;
                if is_written {
                    early.stamp();
                }
            };
            let next = it.send(&pacer, steps.last().unwrap().pace_key("a.test"), 5);
            assert_eq!(tokio::join!(write, next).1.1, if is_written { 65 } else { 60 });
            assert_eq!(pacer.load().in_flight, 0);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn nothing_is_cleared_under_a_key_that_its_host_has_left() {
    let it = Fixture::new();
    let pacer = it.start().await;
    pacer.regroup(&settings(SHARED));
    let mut late = it.permit(&pacer, "a.test", 5);
    assert_eq!(late.commit(&pacer, Quotas::default()).await.unwrap(), CommitOutcome::Later);
}

#[tokio::test]
async fn the_daily_count_is_exact_over_a_stop_and_never_low_after_a_crash() {
    for (clean, expected) in [(true, 297..=297), (false, 290..=297)] {
        let it = Fixture::new();
        let quota = Quota { limit: 300, day_ends: Timestamp::now() + seconds(3600) };
        let spend = async |pacer: &Pacer| {
            let quotas = Quotas { site: Some(quota), crawler: None };
            it.spend(pacer, quotas).await
        };
        let pacer = it.start().await;
        for _ in 0..3 {
            assert!(spend(&pacer).await);
        }
        if clean {
            pacer.close().await.unwrap();
        }
        let (pacer, mut left) = (it.start().await, 0);
        while spend(&pacer).await {
            left += 1;
        }
        assert!(expected.contains(&left), "{left}");
    }
}

impl Fixture {
    async fn spend(&self, pacer: &Pacer, quotas: Quotas) -> bool {
        let mut permit = self.permit(pacer, "a.test", 0);
        let goes = permit.commit(pacer, quotas).await.unwrap() == CommitOutcome::Go;
        if goes {
            permit.stamp();
        }
        goes
    }

    /// Sends to a URL whose domain has a gap of two seconds, and returns when that was.
    async fn send_in_domain(&self, pacer: &Pacer, url: &str, delay: u64) -> Instant {
        let target = Target::parse(url).unwrap();
        let mut permit = match target.is_robots_txt() {
            true => Permit::default(),
            false => self.permit(pacer, target.origin.host().as_str(), delay),
        };
        let pace = Pace::new(u32::MAX).with(Clock::OPERATOR, seconds(2));
        permit.set_domain_pace(pacer, &target, &self.crawler, Some(pace));
        permit.progress(false).await;
        assert_eq!(permit.commit(pacer, Quotas::default()).await.unwrap(), CommitOutcome::Go);
        permit.stamp();
        now()
    }
}

#[tokio::test(start_paused = true)]
async fn a_request_waits_on_both_its_site_and_its_domain_and_a_slow_site_holds_no_other_up() {
    let it = Fixture::new();
    let (pacer, began) = (it.start().await, now());
    let send = async |name, delay| {
        (it.send_in_domain(&pacer, &format!("http://{name}.blogs.test/"), delay).await - began)
            .as_secs()
    };
    let sent_at = tokio::join!(biased; send("a", 9), send("a", 9), send("b", 0), send("c", 0));
    assert_eq!(sent_at, (0, 9, 2, 4));
    assert_eq!(send("b", 0).await, 11);
    assert_eq!(pacer.hosts().len(), 3);
}

#[tokio::test(start_paused = true)]
async fn one_page_shares_the_slot_of_its_own_robots_txt_and_of_no_other() {
    let it = Fixture::new();
    let (pacer, began) = (it.start().await, now());
    let mut sent_at = Vec::new();
    for place in [
        "a.test/robots.txt",
        "a.test/1",
        "a.test/2",
        "b.a.test/robots.txt",
        "a.test/3",
        "b.a.test/1",
    ] {
        sent_at.push(
            (it.send_in_domain(&pacer, &format!("http://{place}"), 0).await - began).as_secs(),
        );
    }
    assert_eq!(sent_at, [0, 0, 2, 4, 6, 8]);
}

#[tokio::test(start_paused = true)]
async fn a_domain_keeps_its_gap_over_a_crash() {
    let it = Fixture::new();
    let first = it.send_in_domain(&it.start().await, "http://a.blogs.test/", 0).await;
    let second = it.send_in_domain(&it.start().await, "http://b.blogs.test/", 0).await;
    assert!(second - first >= seconds(2));
}

/// Returns for how many seconds it pauses the site.
fn answer(permit: &Permit, path: &str, status: u16, fields: &[(&'static str, &str)]) -> u64 {
    let target = Target::parse(&format!("http://a.test{path}")).unwrap();
    let slot = permit.site().unwrap();
    let mut answer = Answer::new(&target, "crawler", status.try_into().ok());
    let fields =
        fields.iter().map(|&(name, value)| (name.parse().unwrap(), value.parse().unwrap()));
    answer.read_fields(&fields.collect());
    answer.latency = Some(now() - slot.sent_at().unwrap());
    slot.answered(&answer).map_or(0, |paused| paused.left.as_secs())
}

#[tokio::test(start_paused = true)]
async fn a_site_that_fails_everything_gets_ten_requests_and_then_one_for_each_longer_pause() {
    let it = Fixture::new();
    let (pacer, mut pauses) = (it.start().await, Vec::new());
    // 0 is a timeout.
    let statuses =
        [[403; 9].as_slice(), &[404], &[401, 403, 500, 502, 0].repeat(2), &[403, 403, 200, 403]];
    for (page, status) in statuses.concat().into_iter().enumerate() {
        pauses.push(answer(
            &it.send(&pacer, "a.test", 0).await.0,
            &format!("/{page}"),
            status,
            &[],
        ));
    }
    assert_eq!(pauses, [[0; 19].as_slice(), &[10, 20, 40, 0, 0]].concat());
}

#[tokio::test(start_paused = true)]
async fn a_slow_answer_takes_back_a_slot_that_was_granted_and_binds_after_a_crash() {
    let it = Fixture::new();
    let pacer = it.start().await;
    let (slow, _) = it.send(&pacer, "a.test", 0).await;
    tokio::time::advance(seconds(4)).await;
    let mut next = it.permit(&pacer, "a.test", 0);
    answer(&slow, "/", 200, &[]);
    assert_eq!(next.commit(&pacer, Quotas::default()).await.unwrap(), CommitOutcome::Later);
    assert_eq!(next.site().unwrap().time_to_slot(), seconds(4));
    let site = pacer.host("a.test");
    // Writes are in order, so the answer's own has been done after this empty one.
    site.store.forget_pacing(Vec::new()).await.unwrap();
    assert_eq!(it.send(&it.start().await, "a.test", 0).await.1, 8);
}

proptest! {
    /// The site allows `limit` requests in each window, and rounds the time to its reset down.
    #[test]
    fn no_rate_limit_is_passed(limit in 1..30u64, window in 1..20u64, latencies in prop::collection::vec(0..900u64, 2..9)) {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
        let counts = std::cell::RefCell::new(std::collections::BTreeMap::<u64, u64>::new());
        runtime.unwrap().block_on(async {
            let it = Fixture::new();
            let (pacer, began) = (it.start().await, now());
            let fetch = async |latency| {
                let mut permit = pacer.permit("a.test", "a.test", &it.crawler, Pace::new(2).with(Clock::OPERATOR, Duration::ZERO)).unwrap();
                while permit.progress(false).await != Progress::Granted
                    || permit.commit(&pacer, Quotas::default()).await.unwrap() != CommitOutcome::Go {}
                permit.stamp();
                let millis = (now() - began).as_millis() as u64;
                let used = *counts.borrow_mut().entry(millis / 1000 / window).and_modify(|it| *it += 1).or_insert(1);
                let reset = (window * 1000 - millis % (window * 1000)) / 1000;
                tokio::time::sleep(Duration::from_millis(latency)).await;
                answer(&permit, "/", 200, &[("ratelimit", &format!("api;r={};t={reset}", limit.saturating_sub(used)))]);
            };
            futures_util::future::join_all(latencies.iter().cycle().take(60).map(|&it| fetch(it))).await;
        });
        // Until the first answer, the gate knows nothing that would hold back a second request.
        let is_kept = |(&window, &used): (&u64, &u64)| used <= limit.max(if window == 0 { 2 } else { 0 });
        prop_assert!(counts.borrow().iter().all(is_kept), "{counts:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_refusal_with_a_reset_pauses_for_at_least_the_backoff() {
    for (reset, pause) in [("0", 10), ("40", 41)] {
        let it = Fixture::new();
        let (permit, _) = it.send(&it.start().await, "a.test", 0).await;
        assert_eq!(
            answer(&permit, "/", 429, &[("ratelimit-remaining", "0"), ("ratelimit-reset", reset)]),
            pause
        );
    }
}

#[tokio::test(start_paused = true)]
async fn every_waiter_hears_of_a_long_pause() {
    let it = Fixture::new();
    let pacer = it.start().await;
    let (first, _) = it.send(&pacer, "a.test", 5).await;
    let [mut head, mut last] = [(); 2].map(|()| it.permit(&pacer, "a.test", 5));
    let pause = async { answer(&first, "/", 429, &[("retry-after", "3600")]) };
    let heard = tokio::join!(biased; head.progress(false), last.progress(false), pause);
    assert_eq!(heard, (Progress::Postponed, Progress::Postponed, 3600));
}

#[tokio::test]
async fn a_request_that_is_not_sent_is_counted_nowhere() {
    let it = Fixture::new();
    let pacer = it.start().await;
    let quota = |limit| Some(Quota { limit, day_ends: Timestamp::now() + seconds(3600) });
    let unsent = Quotas { site: quota(2), crawler: quota(1) };
    it.permit(&pacer, "a.test", 0).commit(&pacer, unsent).await.unwrap();
    let mut outcomes = Vec::new();
    for crawler in [quota(1), quota(1), None, None] {
        let quotas = Quotas { site: quota(2), crawler };
        outcomes.push(it.spend(&pacer, quotas).await);
    }
    assert_eq!(outcomes, [true, false, true, false]);
}

#[tokio::test(start_paused = true)]
async fn transfers_share_a_sites_bandwidth() {
    let it = Fixture::new();
    let (site, began) = (it.start().await.host("a.test"), now());
    let booked = [site.book("a.test", seconds(2)).await, site.book("a.test", seconds(1)).await];
    assert_eq!(booked, [2, 3].map(|it| began + seconds(it)));
    tokio::time::advance(seconds(60)).await;
    assert_eq!(
        site.book("a.test", seconds(1)).await,
        now() + seconds(1),
        "idle time is not saved up"
    );
}
