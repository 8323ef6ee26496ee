//! The pacer's property test, with two pacers on a real Redis. `tests/fleet` runs it.
//!
//! Redis's clock cannot be faked, so this checks only what a slow machine cannot break.

use std::cell::Cell;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crawlgate::config::Source;
use crawlgate::fleet::Fleet;
use crawlgate::pacing::{Clock, CommitOutcome, Pace, Pacer, Quotas};
use crawlgate::store::Store;
use futures_util::future::join_all;
use proptest::prelude::*;
use proptest::test_runner::TestRunner;
use tokio::time::{sleep, timeout};

use crate::support::*;

/// Times are in ticks.
#[derive(Debug, Clone)]
struct Request {
    gate: usize,
    group: usize,
    arrives: u32,
    /// When its client hangs up, if it does.
    max_wait: Option<u32>,
    transfer: u32,
}

const TICK: Duration = Duration::from_millis(10);

async fn start_pacer(redis: &Redis, folder: &Path) -> Pacer {
    let file = folder.join("gate.toml");
    std::fs::write(&file, redis.settings()).unwrap();
    let source = Source { file: Some(file), state_dir: Some(folder.into()), ..Source::default() };
    let settings = Arc::new(source.load().unwrap());
    let events = tokio::sync::mpsc::unbounded_channel().0;
    let fleet = Fleet::start(&settings.cluster, &"0".repeat(64), folder.join("epoch"), events);
    let store = Store::open(&folder.join("state.db")).unwrap();
    let pacer = Pacer::restore(store, fleet.unwrap(), &settings).await.unwrap();
    eventually("the fleet", || pacer.cut_off().is_none().then_some(()));
    pacer
}

/// When it was sent, and how many were then in flight.
async fn send(
    pacer: &Pacer,
    host: &str,
    request: &Request,
    pace: Pace,
    in_flight: &Cell<u32>,
) -> Option<(Instant, u32)> {
    sleep(TICK * request.arrives).await;
    let mut permit = pacer.permit(host, host, &"crawler".into(), pace).unwrap();
    let admitted = async {
        loop {
            permit.progress(false).await;
            if permit.commit(pacer, Quotas::default()).await.unwrap() == CommitOutcome::Go {
                break;
            }
        }
    };
    timeout(request.max_wait.map_or(PATIENCE, |it| TICK * it), admitted).await.ok()?;
    let sent = (Instant::now(), in_flight.get() + 1);
    permit.stamp();
    in_flight.update(|it| it + 1);
    sleep(TICK * request.transfer).await;
    in_flight.update(|it| it - 1);
    Some(sent)
}

#[test]
#[ignore = "needs Redis: tests/fleet"]
fn no_gap_is_short_no_limit_is_passed_and_nobody_starves() {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let (redis, folders) = (Redis::start(&[]), [(); 2].map(|()| tempfile::tempdir().unwrap()));
    let pacers = folders.each_ref().map(|it| runtime.block_on(start_pacer(&redis, it.path())));
    let request = (0..2usize, 0..3usize, 0..20u32, prop::option::weighted(0.3, 0..15u32), 0..6u32)
        .prop_map(|(gate, group, arrives, max_wait, transfer)| Request {
            gate,
            group,
            arrives,
            max_wait,
            transfer,
        });
    let cases =
        (prop::collection::vec(request, 2..14), 0..4u32, [0..9u32, 0..9u32, 0..9u32], 1..4u32);
    let config = ProptestConfig {
        cases: 32,
        max_shrink_iters: 32,
        failure_persistence: None,
        ..Default::default()
    };
    let hosts = Cell::new(0);
    let outcome = TestRunner::new(config).run(
        &cases,
        |(requests, host_delay, group_delays, max_in_flight)| {
            let (host, in_flight) =
                (format!("{}.test", hosts.replace(hosts.get() + 1)), Cell::new(0));
            let pace = |it: &Request| {
                Pace::new(max_in_flight)
                    .with(Clock::OPERATOR, TICK * host_delay)
                    .with(Clock::group(&[it.group as u8]), TICK * group_delays[it.group])
            };
            let sends =
                requests.iter().map(|it| send(&pacers[it.gate], &host, it, pace(it), &in_flight));
            let mut served: Vec<(&Request, Instant)> = Vec::new();
            for (request, sent) in requests.iter().zip(runtime.block_on(join_all(sends))) {
                prop_assert!(sent.is_some() || request.max_wait.is_some(), "{request:?} starved");
                let Some((at, in_flight)) = sent else { continue };
                prop_assert!(in_flight <= max_in_flight);
                for &(other, other_at) in &served {
                    let group_delay =
                        if other.group == request.group { group_delays[other.group] } else { 0 };
                    prop_assert!(
                        at.max(other_at) - at.min(other_at) >= TICK * host_delay.max(group_delay)
                    );
                }
                served.push((request, at));
            }
            Ok(())
        },
    );
    outcome.unwrap();
}
