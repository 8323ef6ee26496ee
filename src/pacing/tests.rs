use std::sync::Arc;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use proptest::prelude::*;

use super::pause::{Pause, Pushback};
use super::queue::{Queue, WaiterState};
use super::rate::RateState;
use super::*;
use crate::config::{Settings, Source};
use crate::store::Store;
use crate::target::Target;

const fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

#[derive(Debug, Clone)]
struct Request {
    arrives: u64,
    crawler: usize,
    group: usize,
    max_wait: u64,
    dial: u64,
    transfer: u64,
}

#[derive(Debug, Clone, Copy, Default)]
struct Fate {
    left: Option<u64>,
    granted: Option<u64>,
    sent: Option<u64>,
}

/// Crawlers from 10 on have their number of tens as their weight.
fn flow(crawler: usize) -> Flow {
    let weight = (crawler as u32 / 10).max(1).try_into().unwrap();
    Flow { name: crawler.to_string().into(), weight }
}

/// Plays requests second by second. As in the gate, the queue is advanced only when something
/// changes or at a time that it has announced.
fn simulate(requests: &[Request], pace_of: impl Fn(&Request) -> Pace) -> Vec<Fate> {
    let start = Instant::now();
    let (mut queue, mut rate) = (Queue::<usize>::default(), RateState::default());
    let mut fates = vec![Fate::default(); requests.len()];
    let mut tickets = vec![0; requests.len()];
    let mut alarms = vec![None; requests.len()];
    let mut has_ended = vec![false; requests.len()];
    for second in 0..600 {
        let now = start + seconds(second);
        let mut changed = alarms.contains(&Some(now));
        for (at, request) in requests.iter().enumerate() {
            if request.arrives == second {
                tickets[at] = queue.ticket();
                queue.join(tickets[at], &flow(request.crawler), pace_of(request), at);
                changed = true;
            } else if request.arrives + request.max_wait == second
                && queue.leave(tickets[at]).is_some()
            {
                (fates[at].left, alarms[at], changed) = (Some(second), None, true);
            }
        }
        loop {
            for (at, request) in requests.iter().enumerate() {
                if fates[at].sent.is_none()
                    && fates[at].granted.map(|it| it + request.dial) == Some(second)
                {
                    rate.stamp(&pace_of(request), now);
                    (fates[at].sent, changed) = (Some(second), true);
                }
                if !has_ended[at] && fates[at].sent.map(|it| it + request.transfer) == Some(second)
                {
                    rate.finish();
                    (has_ended[at], changed) = (true, true);
                }
            }
            if !std::mem::take(&mut changed) {
                break;
            }
            queue.advance(&mut rate, now, |&at, signal| {
                alarms[at] = if let WaiterState::Next(due) = signal { Some(due) } else { None };
                if signal == WaiterState::Granted {
                    fates[at].granted = Some(second);
                }
            });
        }
    }
    fates
}

fn requests() -> impl Strategy<Value = Vec<Request>> {
    let request = (0..60u64, 0..3usize, 0..3usize, 1..90u64, 0..3u64, 0..6u64).prop_map(
        |(arrives, crawler, group, max_wait, dial, transfer)| Request {
            arrives,
            crawler,
            group,
            max_wait,
            dial,
            transfer,
        },
    );
    prop::collection::vec(request, 1..25)
}

proptest! {
    #[test]
    fn no_gap_is_short_and_no_free_slot_is_wasted(
        requests in requests(),
        host_delay in 0..4u64,
        group_delays in [0..9u64, 0..9u64, 0..9u64],
        max_in_flight in 1..4u32,
    ) {
        let fates = simulate(&requests, |request| {
            Pace::new(max_in_flight)
                .with(Clock::OPERATOR, seconds(host_delay))
                .with(Clock::group(&[request.group as u8]), seconds(group_delays[request.group]))
        });
        let gap = |a: &Request, b: &Request| host_delay.max(if a.group == b.group { group_delays[a.group] } else { 0 });
        let served: Vec<_> = requests.iter().zip(&fates).filter_map(|(it, fate)| Some((it, fate.granted?, fate.sent?))).collect();
        let in_flight = |second| served.iter().filter(|(it, granted, sent)| (*granted..sent + it.transfer).contains(&second)).count();

        for (at, (a, granted, a_sent)) in served.iter().enumerate() {
            prop_assert!(in_flight(*granted) <= max_in_flight as usize);
            for (b, _, b_sent) in &served[..at] {
                prop_assert!(a_sent.abs_diff(*b_sent) >= gap(a, b));
            }
        }
        for (request, fate) in requests.iter().zip(&fates) {
            for second in request.arrives..fate.granted.or(fate.left).unwrap() {
                let too_soon = served.iter().any(|(other, granted, sent)| {
                    gap(request, other) > 0 && (*granted..sent + gap(request, other)).contains(&second)
                });
                prop_assert!(too_soon || in_flight(second) == max_in_flight as usize, "idle at {second}");
            }
        }
    }
}

fn patient(arrives: u64, crawler: usize, group: usize) -> Request {
    Request { arrives, crawler, group, max_wait: 500, dial: 0, transfer: 0 }
}

fn sent_at(fates: &[Fate]) -> Vec<u64> {
    fates.iter().map(|fate| fate.sent.unwrap()).collect()
}

#[test]
fn crawlers_take_turns_and_each_keeps_its_own_order() {
    let requests = [0, 0, 0, 0, 1, 1, 2].map(|crawler| patient(0, crawler, 0));
    let fates = simulate(&requests, |_| Pace::new(2).with(Clock::OPERATOR, seconds(1)));
    assert_eq!(sent_at(&fates), [0, 3, 5, 6, 1, 4, 2]);
}

#[test]
fn a_crawler_gets_its_weight_in_slots_even_with_one_request_at_a_time() {
    let bulk = (0..20).map(|at| patient(0, at % 2, 0));
    let pace = |_: &Request| Pace::new(2).with(Clock::OPERATOR, seconds(2));
    let at_once: Vec<_> = (0..8).map(|_| patient(1, 40, 0)).chain(bulk.clone()).collect();
    let shares = sent_at(&simulate(&at_once, pace))[..8].to_vec();
    assert_eq!(shares, [4, 6, 8, 14, 16, 18, 20, 26]);
    let arrivals = [0].into_iter().chain(shares.clone()).take(8);
    let in_turn: Vec<_> = arrivals.map(|sent| patient(sent + 1, 40, 0)).chain(bulk).collect();
    assert_eq!(sent_at(&simulate(&in_turn, pace))[..8], shares);
}

#[test]
fn a_quick_port_does_not_starve_a_slow_one_on_the_same_clock() {
    let requests = [patient(0, 0, 1), patient(0, 0, 1), patient(0, 0, 1), patient(0, 1, 5)];
    let fates =
        simulate(&requests, |it| Pace::new(2).with(Clock::group(b"*"), seconds(it.group as u64)));
    assert_eq!(sent_at(&fates), [0, 6, 7, 5]);
}

#[test]
fn backoff_doubles_once_per_pause_and_only_for_another_url() {
    let mut now = Instant::now();
    let mut pause = Pause::default();
    let mut fail = |pause: &mut Pause, url_hash, sent_ago| {
        now += if sent_ago == 0 { pause.left(now).unwrap_or_default() } else { Duration::ZERO };
        let sent_at = now - seconds(sent_ago);
        pause.push_back(
            &Pushback { sent_at, url_hash, retry_after: None, first_backoff: seconds(10) },
            now,
        );
        pause.left(now).unwrap().as_secs()
    };
    assert_eq!(fail(&mut pause, 1, 0), 10);
    assert_eq!(fail(&mut pause, 2, 1), 10, "was already in flight");
    assert_eq!(fail(&mut pause, 1, 0), 10, "the same URL");
    assert_eq!(fail(&mut pause, 2, 0), 20);
    assert_eq!((3..20).map(|url| fail(&mut pause, url, 0)).last(), Some(3600));
    pause.succeed(pause.until.unwrap());
    assert_eq!(fail(&mut pause, 1, 0), 10);
}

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
