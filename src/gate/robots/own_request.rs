//! One request of the gate's own. It leaves by `send`, and is recorded, like any other.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::future::OptionFuture;
use hyper::{HeaderMap, Method, Request, Response, Version};
use jiff::Timestamp;
use tokio::sync::watch;
use tokio::time::timeout_at;
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use super::answer::Answer;
use super::schedule::Requester;
use crate::config::Robots;
use crate::gate::judge::judge_without_blocking;
use crate::gate::send::SendError;
use crate::gate::{Body, Client, RequestContext, Waits, Worker};
use crate::http::refusal::{Reason, Refusal};
use crate::journal::OWN_CLIENT;
use crate::pacing::now;
use crate::policy::{CachedRobots, Caller, Lookup, PolicyRequest, Verdict};
use crate::robots::MAX_BYTES;
use crate::target::{Origin, Target};
use crate::upstream::{Download, Route, Upload, UpstreamError, read_decoded};
use crate::util::text::format_duration;

/// For the body of a 401 or 403, which is read only to see whether it is a challenge.
const ERROR_PAGE_TIMEOUT: Duration = Duration::from_secs(1);

type Result<T, E = UpstreamError> = std::result::Result<T, E>;

/// The request on whose behalf a file is fetched. Of its headers, only the User-Agent is used.
pub struct FetchContext {
    pub(super) worker: Arc<Worker>,
    pub(super) caller: Caller,
    pub(super) route: Route,
    /// The origin of the file, and before it those whose redirects are waiting for it.
    pub(super) origins: Vec<Origin>,
    /// Set if a copy from before this will not do.
    pub not_before: Option<Timestamp>,
}

/// One request in a chain of redirects.
pub(super) struct Hop<'a> {
    pub target: &'a Target,
    pub headers: HeaderMap,
    /// At its site. Every hop needs one at its domain.
    pub needs_slot: bool,
    pub is_redirected: bool,
    pub max_wait: Duration,
    /// When the whole answer must have arrived. If it needs no slot, a wait at its domain moves this.
    pub deadline: Option<Instant>,
}

struct OwnClient {
    context: Arc<FetchContext>,
    needs_slot: bool,
    is_redirected: bool,
    /// How long it has waited for a slot. `None` while it is waiting.
    waited: watch::Sender<Option<Duration>>,
    /// Never cancelled: the fetch ends with its worker.
    closing: CancellationToken,
}

impl Client for OwnClient {
    type Identity = Caller;

    fn worker(&self) -> &Arc<Worker> {
        &self.context.worker
    }

    fn name(&self) -> &str {
        OWN_CLIENT
    }

    fn run(&self) -> Option<&str> {
        self.context.caller.run.as_deref()
    }

    fn closing(&self) -> &CancellationToken {
        &self.closing
    }

    fn identify(&self, _: &HeaderMap) -> Result<Arc<Caller>, Refusal> {
        let mut caller = self.context.caller.clone();
        caller.policy = self.worker().gate.policy();
        caller.is_redirected = self.is_redirected;
        Ok(caller.into())
    }

    fn on_wait(context: &RequestContext<Self>) {
        context
            .client
            .waited
            .send_replace(context.waiting_since.is_none().then(|| context.waited()));
    }

    /// Uses the rules in memory, however old. A fetch from here could end up waiting on this request.
    async fn judge(&self, request: &PolicyRequest<'_>, _: Waits) -> Result<Verdict, Refusal> {
        request.check_denial()?;
        if !self.needs_slot {
            // With no slot at its site, it would not notice a pause.
            return match self.worker().gate.obstacle(request.target.origin.host()) {
                Some(refusal) => Err(refusal),
                None => Ok(Verdict { domain_gap: request.domain_gap(None), ..Verdict::default() }),
            };
        }
        let held = self.worker().gate.robots.held(request).await;
        // Rules cannot forbid the way to their own replacement.
        let is_refetch = |copy: &CachedRobots| {
            copy.came_from(request.target)
                || copy.was_resumed() && self.context.origins.last() == Some(&request.target.origin)
        };
        let is_exempt =
            is_named_robots_txt(request.target) || held.as_deref().is_some_and(is_refetch);
        let mut verdict = judge_without_blocking(request, held.map(Lookup::Copy)).await;
        if is_exempt {
            verdict.objection.take_if(|it| it.reason == Reason::RobotsDisallow);
        }
        Ok(verdict)
    }
}

impl OwnClient {
    /// Ends at `deadline`, moved on by any time spent waiting at the domain.
    async fn expired(&self, deadline: Instant) {
        let mut waited = self.waited.subscribe();
        loop {
            let extra =
                if self.needs_slot { Some(Duration::ZERO) } else { *waited.borrow_and_update() };
            match extra {
                Some(extra)
                    if timeout_at((deadline + extra).into(), waited.changed()).await.is_err() =>
                {
                    return;
                }
                Some(_) => {}
                None => _ = waited.changed().await,
            }
        }
    }
}

pub(super) fn is_named_robots_txt(target: &Target) -> bool {
    target.path_and_query().path().ends_with("robots.txt")
}

impl FetchContext {
    pub fn new(worker: &Arc<Worker>, request: &PolicyRequest) -> Self {
        Self {
            worker: worker.clone(),
            caller: request.caller.as_gate(request.route.proxies.clone()),
            route: request.route.clone(),
            origins: vec![request.target.origin.clone()],
            not_before: None,
        }
    }

    pub(super) fn within(outer: &Self, request: &PolicyRequest) -> Self {
        let mut inner = Self::new(&outer.worker, request);
        inner.origins.splice(..0, outer.origins.iter().cloned());
        inner
    }

    pub(super) fn requester(&self) -> Requester<'_> {
        Requester { agent: self.caller.agent.as_deref(), exit: self.route.exit() }
    }

    pub(super) fn settings(&self) -> &Robots {
        &self.caller.policy.settings.robots
    }

    /// By then the requests that wanted the file have given up.
    pub(super) fn max_wait_at_domain(&self) -> Duration {
        self.caller.policy.settings.pacing.max_wait.0.max(self.settings().timeout.0)
    }

    /// How long its domain may hold a hop up. The slot at its site may be with the last in that queue.
    pub(super) fn backlog_at_domain(&self, target: &Target) -> Duration {
        let gap = PolicyRequest::new(&self.caller, target, false).domain_gap(None);
        let Some((domain, (_, gap))) = target.origin.host().domain().zip(gap) else {
            return Duration::ZERO;
        };
        // One slot for the rules of the hop's origin, and one for the hop.
        let slots = self.worker.gate.pacer.waiting_at_domain(domain) as u32 + 2;
        gap.saturating_mul(slots).min(self.max_wait_at_domain().max(gap * 2))
    }

    pub(super) async fn get(self: &Arc<Self>, hop: Hop<'_>) -> Result<Answer, SendError> {
        let client = OwnClient {
            context: self.clone(),
            needs_slot: hop.needs_slot,
            is_redirected: hop.is_redirected,
            waited: watch::Sender::new(Some(Duration::ZERO)),
            closing: CancellationToken::new(),
        };
        let version = if self.route.http2 { Version::HTTP_2 } else { Version::HTTP_11 };
        let mut request = RequestContext::new(client.into(), Some(Method::GET), version);
        request.set_url(hop.target.masked());
        request.max_wait = hop.max_wait;
        let span = request.span.clone();
        let answer = self.send_and_read(&mut request, hop).instrument(span).await;
        let outcome = match &answer {
            Ok(answer) => answer.body.clone().map(drop).map_err(Refusal::from),
            Err(error) => Err(error.clone().into()),
        };
        request.outcome = Some(outcome.map_err(Box::new));
        answer
    }

    async fn send_and_read(
        &self,
        request: &mut RequestContext<OwnClient>,
        hop: Hop<'_>,
    ) -> Result<Answer, SendError> {
        let (mut head, ()) = Request::new(()).into_parts();
        head.headers = hop.headers;
        let client = request.client.clone();
        let response = tokio::select! {
            biased;
            response = request.send(&head, hop.target, Upload::empty()) => response?,
            Some(()) = OptionFuture::from(hop.deadline.map(|it| client.expired(it))) => return Err(self.late().into()),
        };
        let mut response = response.map(|body| match body {
            Body::Site(download) => download,
            _ => unreachable!("the gate's own requests do not use the cache"),
        });
        request.status = Some(response.status());
        if let Some(error) = request.peer.own_answer(&response) {
            return Err(error.into());
        }
        let waited = request.waited();
        let extra = if hop.needs_slot { Duration::ZERO } else { waited };
        let deadline = hop.deadline.map_or(now() + self.settings().timeout.0, |it| it + extra);
        let body = self.read(&mut response, deadline).await;
        request.bytes = response.body().bytes_read;
        let (head, _) = response.into_parts();
        Ok(Answer {
            status: head.status,
            headers: head.headers,
            body,
            peer: request.peer.clone(),
            waited,
        })
    }

    async fn read(&self, response: &mut Response<Download>, deadline: Instant) -> Result<Bytes> {
        match response.status().as_u16() {
            200..300 => self.before(deadline, read_decoded(response, MAX_BYTES + 1)).await?,
            401..=403 => {
                let page =
                    self.before(now() + ERROR_PAGE_TIMEOUT, read_decoded(response, MAX_BYTES));
                Ok(page.await.flatten().unwrap_or_default())
            }
            _ => Ok(Bytes::new()),
        }
    }

    async fn before<T>(&self, deadline: Instant, work: impl Future<Output = T>) -> Result<T> {
        timeout_at(deadline.into(), work).await.map_err(|_| self.late())
    }

    fn late(&self) -> UpstreamError {
        let limit = format_duration(self.settings().timeout.0);
        UpstreamError::other(format!("it did not arrive within {limit} (robots.timeout)"))
    }
}
