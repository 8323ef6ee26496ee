use std::rc::Rc;

use proptest::prelude::*;

use super::*;

/// Clones of one `Rc` stand in for the permit and the connection, so that a leak shows in its count.
type Machine = Admission<Rc<()>, Rc<()>, ()>;

const SLOWEST_STEP: Duration = Duration::from_millis(700);
const GRANTED: Event<Rc<()>, ()> = Event::Allowed { is_granted: true, connection: Fitness::Fit };
const CLOSED: Event<Rc<()>, ()> = Event::Allowed { is_granted: true, connection: Fitness::Stale };

fn machine(now: Instant, max_wait: u64) -> Machine {
    let mut admission = Machine::new(now);
    admission.deadline = now + Duration::from_secs(max_wait);
    admission
}

/// One thing that can happen in a state, and when. `choice` picks it, as a site, a reload or Redis would.
fn next_event(
    admission: &mut Machine,
    token: &Rc<()>,
    choice: u8,
    now: Instant,
    delay: Duration,
) -> (Event<Rc<()>, ()>, Instant) {
    let wait = |until: Instant| (now + delay).min(until.max(now));
    match (admission.state(), choice) {
        (State::Judging, 0) => {
            (Event::Deferred { retry_after: delay * 9, may_give_up: false }, now)
        }
        (State::Judging, 1) => (Event::Collapsed, now),
        (State::Judging, _) => {
            admission.permit.get_or_insert_with(|| token.clone());
            let connection = [Fitness::Fit, Fitness::Stale, Fitness::Stale, Fitness::Rerouted]
                [usize::from(choice / 2 % 4)];
            (Event::Allowed { is_granted: choice.is_multiple_of(2), connection }, now)
        }
        (State::Held { until }, _) => (Event::Woke, wait(until)),
        (State::Following, _) => (Event::Woke, wait(admission.deadline)),
        (State::Queued { .. }, _) if now + delay >= admission.deadline => {
            (Event::DeadlinePassed, wait(admission.deadline))
        }
        (State::Queued { dial_ahead: true }, 0..6) => (Event::SlotIsNear, now + delay),
        (State::Queued { .. }, _) => (Event::Woke, now + delay),
        (State::Dialling { .. }, 0) => (Event::Dialled(Err(())), now + delay),
        (State::Dialling { .. }, 1..4) => (Event::Reused(token.clone()), now),
        (State::Dialling { .. }, _) => (Event::Dialled(Ok(token.clone())), now + delay),
        (State::Committing, 0..2) => (Event::Committed, now),
        (State::Committing, _) => (Event::Requeued, now + delay),
        (state, _) => unreachable!("{state:?} is an end"),
    }
}

proptest! {
    /// The client hangs up when the steps run out, which can be in any state.
    #[test]
    fn the_promises_hold_through_reloads_failures_and_hang_ups(
        max_wait in 0..8u64,
        steps in prop::collection::vec((0..10u8, 0..SLOWEST_STEP.as_millis() as u64, prop::option::weighted(0.05, 0..8u64)), 0..80),
    ) {
        let (began, token) = (Instant::now(), Rc::new(()));
        let (mut admission, mut now) = (machine(began, max_wait), began);
        let mut is_judged = false;
        for (choice, millis, reloaded_max_wait) in steps {
            let before = admission.state();
            if let (State::Judging, Some(max_wait)) = (before, reloaded_max_wait) {
                admission.deadline = began + Duration::from_secs(max_wait);
            }
            let (event, at) = next_event(&mut admission, &token, choice, now, Duration::from_millis(millis));
            is_judged = match event {
                Event::Allowed { is_granted, .. } => is_granted,
                Event::Reused(_) | Event::Committed => is_judged,
                _ => false,
            };
            let is_rerouted = matches!(event, Event::Allowed { connection: Fitness::Rerouted, .. });
            let is_late_requeue = matches!(event, Event::Requeued) && at > admission.deadline + COMMIT_GRACE;
            now = at;
            admission.handle(event, now);

            let state = admission.state();
            prop_assert!(!is_late_requeue || state == State::TimedOut);
            match state {
                State::Held { until } => {
                    prop_assert!(now < until && until <= admission.deadline);
                    prop_assert_eq!(Rc::strong_count(&token), 1);
                }
                State::Following => prop_assert_eq!(Rc::strong_count(&token), 1),
                State::Queued { dial_ahead } => prop_assert!(!dial_ahead || now < admission.deadline),
                State::Dialling { .. } => prop_assert!(admission.permit.is_some() && admission.connection.is_none()),
                State::Committing | State::Admitted => {
                    prop_assert!(is_judged && !is_rerouted, "sent after a wait, with no new verdict");
                    prop_assert!(admission.permit.is_some() && matches!(admission.connection, Some(Ok(_))));
                }
                State::DialFailed => prop_assert!(is_judged, "a failed dial uses the slot, so it must have one"),
                State::TimedOut => prop_assert!(now >= admission.deadline),
                State::Judging => {}
            }
            if matches!(state, State::Admitted | State::DialFailed | State::TimedOut) {
                break;
            }
        }
        drop(admission);
        prop_assert_eq!(Rc::strong_count(&token), 1);
    }
}

/// How many dials a request makes while Redis says "wait" every 20 ms, and how long it lasts.
fn while_requeued(verdict: fn() -> Event<Rc<()>, ()>) -> (u32, Duration) {
    let began = Instant::now();
    let (mut admission, mut now, mut dials) = (machine(began, 5), began, 0);
    loop {
        let event = match admission.state() {
            State::Judging => verdict(),
            State::Dialling { .. } => {
                dials += 1;
                Event::Dialled(Ok(Rc::new(())))
            }
            State::Committing => {
                now += Duration::from_millis(20);
                Event::Requeued
            }
            _ => return (dials, now - began),
        };
        admission.handle(event, now);
    }
}

#[test]
fn a_request_that_keeps_being_requeued_neither_floods_the_site_with_dials_nor_waits_for_ever() {
    assert_eq!(while_requeued(|| GRANTED), (1, Duration::from_millis(6020)));
    assert_eq!(while_requeued(|| CLOSED), (11, Duration::from_millis(6020)));
}

#[test]
fn a_hopeless_wait_is_sat_out_unless_the_client_obeys_retry_after() {
    let (now, retry_after) = (Instant::now(), Duration::from_hours(1));
    for (may_give_up, expected) in
        [(false, State::Held { until: now + MAX_HOLD }), (true, State::TimedOut)]
    {
        let mut admission = machine(now, 90);
        admission.handle(Event::Deferred { retry_after, may_give_up }, now);
        assert_eq!(admission.state(), expected);
    }
}
