//! What a client's request tells the counters and the log when it ends.

use std::time::Duration;

use super::client::{ClientRequest, Identity};
use crate::http::refusal::Reason;
use crate::journal::Record;
use crate::policy::{Caller, is_anonymous};
use crate::util::text::{format_duration, printable};

/// A client that leaves sooner has changed its mind, as browsers do, and has not timed out.
const MIN_TIMEOUT: Duration = Duration::from_millis(200);

pub fn count(context: &ClientRequest, record: &Record) {
    let (listener, gate) = (&context.client.listener, context.client.gate());
    match &context.identity {
        Some(identity) => identity.counts.add(record.decision, record.reason),
        None => gate.counts.of("", true).add(record.decision, record.reason),
    }
    if listener.run_options.is_some() {
        listener.counts.add(record.decision, record.reason);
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

pub fn log(context: &ClientRequest, record: &Record) {
    let listener = &context.client.listener;
    if let Some(identity) =
        context.identity.as_ref().filter(|_| record.delay_ms.is_some() && record.sent_at.is_some())
    {
        advise_on_user_agent(context, identity);
    }
    let has_timed_out = || {
        context.waiting_since.is_some() && context.waited() >= MIN_TIMEOUT && !listener.is_closing()
    };
    match (record.reason, context.caller()) {
        (Some(Reason::Abandoned), Some(caller)) if has_timed_out() => {
            explain_hang_up(context, caller, record)
        }
        (None | Some(Reason::Abandoned), _) => {}
        (Some(_), _) if !listener.gate.refusal_log.has_room() => {}
        (Some(reason), _) => tracing::info!(
            "{} {} {} {}: {}",
            record.decision.name(),
            reason.name(),
            record.method,
            printable(&record.url),
            printable(&record.why())
        ),
    }
}

fn advise_on_user_agent(context: &ClientRequest, identity: &Identity) {
    let Caller { crawler, agent, .. } = &identity.caller;
    identity.user_agent_checked.call_once(|| {
        if is_anonymous(agent.as_deref()) {
            context.client.listener.hint(format!("anonymous {crawler}"), || {
                format!(
                    "{} sends a User-Agent that does not say who is crawling. Set one like \
                     \"AcmeBot/1.0 (+https://acme.example/bot)\" in the scraper, or as identity.user_agent in the settings",
                    if crawler.is_empty() { "a crawler" } else { crawler }
                )
            });
        }
    });
}

fn explain_hang_up(context: &ClientRequest, caller: &Caller, record: &Record) {
    let host = record.host();
    let pause = context.client.gate().pause_left(host);
    let pause = pause.map(|left| format!("it is paused for another {}", format_duration(left)));
    let obstacle = context.held_by.as_ref().map(|it| &it.cause).or(pause.as_ref());
    context.client.listener.hint(format!("impatient {host} {}", obstacle.is_some()), || {
        let gave_up = format!(
            "a client gave up on {host} after waiting {}",
            format_duration(context.waited())
        );
        match obstacle {
            Some(obstacle) => format!("{gave_up}: {obstacle}"),
            None => format!(
                "{gave_up}. The host's delay is {}, and a request can be held for {}: \
                 set the client's timeout above that, or send fewer requests at once",
                format_duration(Duration::from_millis(record.delay_ms.unwrap_or_default())),
                format_duration(caller.max_wait),
            ),
        }
    });
}
