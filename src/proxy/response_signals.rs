//! Usage signals in a response, whether it came from the site or from the cache.

use std::sync::{Arc, LazyLock};
use std::thread::available_parallelism;

use hyper::{Response, StatusCode};
use tokio::sync::Semaphore;

use super::client::ClientRequest;
use super::response::ResponseBody;
use crate::cache::BodyFacts;
use crate::config::Mode;
use crate::http::headers::is_html;
use crate::http::refusal::Refusal;
use crate::signals::{HTML_BYTES, Signal, in_fields, in_html};
use crate::target::Target;
use crate::upstream::{Codings, UpstreamError};
use crate::util::blocking;

/// The worst page of this size takes under a millisecond. A compressed page can take longer at any size.
const MAX_BYTES_ON_A_WORKER: usize = 8 << 10;

/// Refuses a response that reserves what the caller would use it for.
pub async fn check(
    context: &mut ClientRequest,
    target: &Target,
    response: &mut Response<ResponseBody>,
) -> Result<(), Refusal> {
    let (verdict, Some(identity)) = (&mut context.verdict, &context.identity) else {
        return Ok(());
    };
    if verdict.pace.is_none() {
        return Ok(());
    }
    let (caller, agent) = (&identity.caller, identity.caller.agent.as_deref());
    let signals = in_fields(response.headers(), agent);
    // A redirect or an error is not the page, and a crawler needs to see it.
    let is_page = response.status().is_success() || response.status() == StatusCode::NOT_MODIFIED;
    if caller.purposes.is_empty() || !is_page {
        verdict.signals.extend(signals);
        return Ok(());
    }
    verdict.apply_signals(signals, caller, target);
    // Report mode delivers the page whatever stands against it, and its record must have every signal.
    let is_delivered = verdict.objection.is_none() || caller.mode == Mode::Report;
    if is_delivered && is_html(response.headers()) {
        verdict.apply_signals(in_page(response, agent).await?, caller, target);
    }
    verdict.enforce(caller.mode)
}

async fn in_page(
    response: &mut Response<ResponseBody>,
    agent: Option<&str>,
) -> Result<Vec<Signal>, UpstreamError> {
    static ONE_FOR_EACH_CORE: LazyLock<Semaphore> =
        LazyLock::new(|| Semaphore::new(available_parallelism().map_or(1, usize::from)));
    let facts = response.extensions().get::<Arc<BodyFacts>>().cloned();
    if let Some(signals) = facts.as_ref().and_then(|it| it.meta_tags(agent)) {
        return Ok(signals);
    }
    let start = response.body_mut().peek(HTML_BYTES).await?;
    let codings = Codings::of(response.headers());
    let signals = if start.len() <= MAX_BYTES_ON_A_WORKER && codings.leave_as_is(&start) {
        in_html(&start, agent)
    } else {
        let agent = agent.map(String::from);
        let read = move || in_html(&codings.decode_start(&start, HTML_BYTES), agent.as_deref());
        blocking::compute(&ONE_FOR_EACH_CORE, read).await
    };
    facts.inspect(|it| it.keep_meta_tags(agent, &signals));
    Ok(signals)
}
