//! Usage signals in a response, whether it came from the site or from the cache.

use hyper::{Response, StatusCode};

use super::reply::Reply;
use super::visit::Visit;
use crate::config::Mode;
use crate::headers::is_html;
use crate::refusal::Refusal;
use crate::signals::{HTML_BYTES, in_fields, in_html};
use crate::target::Target;
use crate::upstream::decode_start;

/// The response as it was, unless it reserves what the caller would use it for.
pub async fn unless_reserved(
    visit: &mut Visit,
    target: &Target,
    response: &mut Response<Reply>,
) -> Result<(), Refusal> {
    let (verdict, Some(identity)) = (&mut visit.verdict, &visit.identity) else { return Ok(()) };
    if verdict.pace.is_none() {
        return Ok(());
    }
    let (caller, agent) = (&identity.caller, identity.caller.agent.as_deref());
    let signals = in_fields(response.headers(), agent);
    // A redirect or an error is not the page, and a crawler needs to see it.
    if caller.purposes.is_empty()
        || !(response.status().is_success() || response.status() == StatusCode::NOT_MODIFIED)
    {
        verdict.signals.extend(signals);
        return Ok(());
    }
    verdict.heed(signals, caller, target);
    if verdict.objection.is_none() && is_html(response.headers()) {
        let start = Box::pin(response.body_mut().peek(HTML_BYTES)).await?;
        verdict.heed(
            in_html(&decode_start(response.headers(), &start, HTML_BYTES), agent),
            caller,
            target,
        );
    }
    verdict.objection.take_if(|_| caller.mode == Mode::Enforce).map_or(Ok(()), Err)
}
