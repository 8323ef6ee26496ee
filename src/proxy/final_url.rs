//! Some upstream proxies follow redirects by themselves, to pages that the gate has not judged.

use hyper::header::{HeaderMap, HeaderName};

use super::client::ClientRequest;
use crate::gate::Waits;
use crate::http::refusal::{Reason, Refusal};
use crate::policy::PolicyRequest;
use crate::target::Target;
use crate::util::text::printable;

const FINAL_URL: HeaderName = HeaderName::from_static("x-oxylabs-final-url");

/// Withholds a page that such a proxy says it has taken from a URL which may not be fetched.
pub async fn check(
    context: &mut ClientRequest,
    target: &Target,
    answer: &HeaderMap,
) -> Result<(), Refusal> {
    let (Some(identity), Some(named)) = (&context.identity, answer.get(FINAL_URL)) else {
        return Ok(());
    };
    let caller = &identity.caller;
    if context.verdict.pace.is_none()
        || PolicyRequest::new(caller, target, false).route.proxies.is_none()
    {
        return Ok(());
    }
    let end = target.join_header(named).map_err(|why| {
        Refusal::new(
            Reason::UpstreamFailed,
            format!("the upstream proxy ended at a URL that cannot be judged: {why}"),
        )
    })?;
    if end == *target {
        return Ok(());
    }
    // The proxy has done with the site, and judging may need the very slot that this request holds.
    context.permit = None;
    let explain = |refusal: Refusal| {
        let cause = format!(
            "the upstream proxy followed a redirect to {}: {}",
            printable(&end.masked()),
            refusal.cause
        );
        Refusal { cause, ..refusal }
    };
    let request = PolicyRequest::new(caller, &end, false);
    // Boxed, so that other requests do not carry the state of a second judgement.
    let verdict = Box::pin(context.client.worker.judge(&request, Waits::without_retries(caller)))
        .await
        .map_err(explain)?;
    if let Some(objection) = verdict.objection {
        let own = &mut context.verdict;
        own.objection = Some(explain(objection));
        (own.citation, own.group, own.copy) = (verdict.citation, verdict.group, verdict.copy);
    }
    context.verdict.enforce(caller.mode)
}
