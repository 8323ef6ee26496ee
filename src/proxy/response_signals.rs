//! Usage signals in a response, whether it came from the site or from the cache.

use hyper::{Response, StatusCode};

use super::client::ClientRequest;
use super::response::ResponseBody;
use crate::config::Mode;
use crate::http::headers::is_html;
use crate::http::refusal::Refusal;
use crate::signals::{HTML_BYTES, in_fields, in_html};
use crate::target::Target;
use crate::upstream::decode_start;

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
        let start = response.body_mut().peek(HTML_BYTES).await?;
        let html = decode_start(response.headers(), &start, HTML_BYTES);
        verdict.apply_signals(in_html(&html, agent), caller, target);
    }
    verdict.enforce(caller.mode)
}
