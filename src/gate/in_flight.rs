//! Waits for a site's answer, and lets the pacer learn from it.

use std::borrow::Borrow;
use std::time::Duration;

use hyper::body::Body;
use hyper::{Response, StatusCode};
use tracing::debug;

use super::{Client, Gate, RequestContext};
use crate::http::headers::is_event_stream;
use crate::pacing::{Answer, CauseKind, Paused, Permit, now};
use crate::policy::Caller;
use crate::target::Target;
use crate::upstream::{Download, ErrorKind, Exchange, PageScan, UpstreamError, challenger};
use crate::util::text::format_duration;

type Outcome = Result<Response<Download>, UpstreamError>;

/// A page that may turn out to be a challenge.
pub(super) struct UnreadPage {
    scan: PageScan,
    target: Target,
    status: StatusCode,
}

/// The site works on a request whether or not its client stays. So if this is dropped before the
/// answer, a task of its own goes on waiting, and holds the permit.
struct Unanswered<'a, C: Client> {
    context: &'a mut RequestContext<C>,
    target: &'a Target,
    has_body: bool,
    exchange: Option<Exchange>,
}

impl<C: Client> Drop for Unanswered<'_, C> {
    fn drop(&mut self) {
        let context = &mut *self.context;
        let (Some(exchange), Some(identity)) = (self.exchange.take(), &context.identity) else {
            return;
        };
        let Some(permit) = context.permit.take_if(|it| it.site().is_some()) else { return };
        let (worker, identity) = (context.client.worker(), identity.clone());
        let gate = worker.gate.clone();
        let (target, has_body) = (self.target.clone(), self.has_body);
        worker.runtime.spawn(async move {
            let (outcome, caller) = (exchange.await, (*identity).borrow());
            let latency = latency(Some(&permit));
            if let Some(answer) = read(&outcome, caller, &target, latency, has_body) {
                gate.learn(Some(&permit), caller, &target, &answer);
            }
        });
    }
}

fn latency(permit: Option<&Permit>) -> Option<Duration> {
    Some(now() - permit?.site()?.sent_at()?)
}

/// What an outcome says of the site. `None` if the client, the network or an upstream proxy may be to blame.
fn read<'a>(
    outcome: &Outcome,
    caller: &'a Caller,
    target: &'a Target,
    latency: Option<Duration>,
    has_body: bool,
) -> Option<Answer<'a>> {
    let mut answer =
        Answer::new(target, &caller.crawler, outcome.as_ref().ok().map(Response::status));
    answer.latency = latency.filter(|_| !has_body);
    match outcome {
        Ok(response) => {
            answer.challenger = challenger(response.status(), response.headers(), b"");
            answer.read_fields(response.headers());
            Some(answer)
        }
        Err(error) if error.kind == ErrorKind::Timeout && !has_body => Some(answer),
        _ => None,
    }
}

impl<C: Client> RequestContext<C> {
    pub(super) async fn await_answer(
        &mut self,
        exchange: Exchange,
        caller: &Caller,
        target: &Target,
        has_body: bool,
    ) -> Outcome {
        let mut unanswered =
            Unanswered { context: self, target, has_body, exchange: Some(exchange) };
        let mut outcome = unanswered.exchange.as_mut().expect("set above").await;
        unanswered.exchange = None;
        drop(unanswered);

        let latency = latency(self.permit.as_ref());
        let gate = &self.client.worker().gate;
        if let Some(mut answer) = read(&outcome, caller, target, latency, has_body) {
            self.unread_page = outcome.as_ref().ok().and_then(|response| {
                let may_be_challenge =
                    latency.is_some() && !caller.is_gate && answer.refusal().is_none();
                let length = may_be_challenge.then(|| response.body().size_hint().exact())?;
                let scan = PageScan::start(response.headers(), length)?;
                Some(UnreadPage { scan, target: target.clone(), status: response.status() }.into())
            });
            answer.is_unread = self.unread_page.is_some();
            self.blocked = gate.learn(self.permit.as_ref(), caller, target, &answer);
        }
        let response = outcome.as_mut().map_err(|error| error.clone())?;
        debug!(status = response.status().as_u16(), "answered");
        if let Some(latency) = latency.filter(|_| !caller.is_gate) {
            gate.metrics.origin_latency.observe(latency.as_secs_f64());
            let site = caller.policy.settings.site(target.origin.host().as_str());
            let slot = self.permit.as_ref().and_then(Permit::site);
            if let Some((bandwidth, slot)) = site.and_then(|it| it.bandwidth).zip(slot) {
                response.body_mut().throttle(slot.throttle(bandwidth.0.0));
            }
        }
        // It may last for hours, and costs the site little once it has begun.
        if is_event_stream(response.headers()) {
            self.permit = None;
        }
        outcome
    }

    /// A dial has used the request's slot, and has timed out.
    pub(super) fn on_dial_timeout(&mut self, target: &Target) {
        let Some(caller) = self.caller() else { return };
        let answer = Answer::new(target, &caller.crawler, None);
        self.blocked =
            self.client.worker().gate.learn(self.permit.as_ref(), caller, target, &answer);
    }

    /// Takes the site's body as it goes to the client.
    pub fn on_body(&mut self, data: &[u8], is_last: bool) {
        let Some(page) = &mut self.unread_page else { return };
        let is_small = page.scan.push(data);
        let Some(page) = self.unread_page.take_if(|_| is_last || !is_small) else { return };
        let (Some(caller), UnreadPage { scan, target, status }) = (self.caller(), *page) else {
            return;
        };
        let mut answer = Answer::new(&target, &caller.crawler, Some(status));
        answer.challenger = if is_small { scan.challenger() } else { None };
        // A failure has been counted already.
        if answer.challenger.is_some() || !answer.is_error() {
            let blocked =
                self.client.worker().gate.learn(self.permit.as_ref(), caller, &target, &answer);
            self.blocked = blocked.or(self.blocked.take());
        }
    }
}

impl Gate {
    /// Tells the pacer of an answer. Returns the record's `blocked`.
    fn learn(
        &self,
        permit: Option<&Permit>,
        caller: &Caller,
        target: &Target,
        answer: &Answer,
    ) -> Option<String> {
        let host = target.origin.host().as_str();
        let Paused { cause, left } = match permit.and_then(Permit::site) {
            Some(slot) => slot.answered(answer),
            None if caller.is_gate => {
                self.pacer.answered(caller.policy.settings.pace_key(host), host, answer)
            }
            None => None,
        }?;
        if !left.is_zero() {
            self.metrics.pauses[cause.kind as usize].inc();
            let message = format_args!("{host} {cause}: paused for {}", format_duration(left));
            match cause.kind {
                CauseKind::RateLimit => tracing::info!("{message}"),
                _ => tracing::warn!("{message}"),
            }
        }
        cause.blocked()
    }
}
