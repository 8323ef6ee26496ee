//! The pure part, played second by second.

use std::time::{Duration, Instant};

use proptest::prelude::*;

use super::seconds;
use crate::pacing::pause::{Pause, Pushback};
use crate::pacing::queue::{Queue, WaiterState};
use crate::pacing::rate::RateState;
use crate::pacing::*;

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
