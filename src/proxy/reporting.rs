//! What a client's request tells the counters and the log when it ends.

use std::time::Duration;

use super::hints::Hints;
use super::identity::Identity;
use crate::gate::{Client, Gate, RequestContext};
use crate::http::refusal::Reason;
use crate::journal::Record;
use crate::policy::{Caller, is_anonymous};
use crate::util::text::{format_duration, printable};

/// A client that leaves sooner has changed its mind, as browsers do, and has not timed out.
const MIN_TIMEOUT: Duration = Duration::from_millis(200);

pub fn count<C: Client<Identity = Identity>>(
    gate: &Gate,
    context: &RequestContext<C>,
    record: &Record,
) {
    match &context.identity {
        Some(identity) => identity.counts.add(record.decision, record.reason),
        None => gate.counts.of("", true).add(record.decision, record.reason),
    }
    if record.waited_ms.is_some() {
        gate.metrics.wait.observe(context.waited().as_secs_f64());
    }
    if let Some(outcome) = context.cache {
        gate.metrics.cache[outcome as usize].inc();
    }
    if record.is_from_cache() {
        gate.metrics.spared_bytes.inc_by(context.bytes);
    }
}

pub fn log<C: Client<Identity = Identity>>(
    hints: &Hints,
    context: &RequestContext<C>,
    record: &Record,
) {
    let was_paced = record.delay_ms.is_some() && record.sent_at.is_some();
    if was_paced && let Some(identity) = &context.identity {
        identity.user_agent_checked.call_once(|| advise_on_user_agent(hints, &identity.caller));
    }
    let has_timed_out = || {
        context.waiting_since.is_some()
            && context.waited() >= MIN_TIMEOUT
            && !context.client.closing().is_cancelled()
    };
    match record.reason {
        Some(Reason::Abandoned) if has_timed_out() => explain_hang_up(hints, context, record),
        None | Some(Reason::Abandoned) => {}
        Some(_) if !context.client.worker().gate.refusal_log.has_room() => {}
        Some(reason) => tracing::info!(
            "{} {} {} {}: {}",
            record.decision.name(),
            reason.name(),
            record.method,
            printable(&record.url),
            printable(&record.why())
        ),
    }
}

fn advise_on_user_agent(hints: &Hints, Caller { crawler, agent, .. }: &Caller) {
    if is_anonymous(agent.as_deref()) {
        hints.give(format!("anonymous {crawler}"), || {
            format!(
                "{} sends a User-Agent that does not say who is crawling. Set one like \
                 \"AcmeBot/1.0 (+https://acme.example/bot)\" in the scraper, or as identity.user_agent in the settings",
                if crawler.is_empty() { "a crawler" } else { crawler }
            )
        });
    }
}

fn explain_hang_up(hints: &Hints, context: &RequestContext<impl Client>, record: &Record) {
    let Some(caller) = context.caller() else { return };
    let host = record.host();
    let pause = host.parse().ok().and_then(|it| context.client.worker().gate.obstacle(&it));
    let pause = pause.map(|it| it.cause);
    let obstacle = context.held_by.as_ref().map(|it| &it.cause).or(pause.as_ref());
    hints.give(format!("impatient {host} {}", obstacle.is_some()), || {
        let waited = format_duration(context.waited());
        let gave_up = format!("a client gave up on {host} after waiting {waited}");
        match obstacle {
            Some(obstacle) => format!("{gave_up}: {obstacle}"),
            None => format!(
                "{gave_up}. The host's delay is {}, and a request can be held for {}: \
                 set the client's timeout above that",
                format_duration(Duration::from_millis(record.delay_ms.unwrap_or_default())),
                format_duration(caller.max_wait),
            ),
        }
    });
}
