//! One request from start to end. However it ends, it leaves exactly one record.

use std::borrow::{Borrow, Cow};
use std::sync::Arc;
use std::time::{Duration, Instant};

use hyper::{HeaderMap, Method, StatusCode, Version};
use jiff::Timestamp;
use tokio_util::sync::CancellationToken;
use tracing::{Span, debug, debug_span, field};

use super::admission::State;
use super::in_flight::UnreadPage;
use super::{RecentSites, Wait, Waits, Worker, is_asset};
use crate::cache::{Outcome, SessionOwner};
use crate::http::refusal::{Reason, Refusal};
use crate::journal::{Decision, Id, OWN_CLIENT, Record, Time};
use crate::pacing::{Permit, now};
use crate::policy::{Caller, PolicyRequest, Verdict};
use crate::target::Target;
use crate::upstream::Peer;
use crate::util::secret_hash::SecretHash;
use crate::util::text::{hex, printable};

const MAX_SIGNALS: usize = 20;

/// Both count from the request's arrival.
#[derive(Clone, Copy, Default)]
pub struct Forecast {
    pub likely: Duration,
    pub at_most: Duration,
}

/// Where a request comes from: a scraper's connection, or the gate itself.
pub trait Client: Send + Sync + Sized + 'static {
    type Identity: Borrow<Caller> + Send + Sync;

    fn worker(&self) -> &Arc<Worker>;

    /// The journal's `client`.
    fn name(&self) -> &str;

    /// The journal's `run`.
    fn run(&self) -> Option<&str>;

    /// Cancelled when requests that are still waiting must be turned away.
    fn closing(&self) -> &CancellationToken;

    /// Who a request is from, under the settings now in force.
    fn identify(&self, headers: &HeaderMap) -> Result<Arc<Self::Identity>, Refusal>;

    fn judge(
        &self,
        request: &PolicyRequest,
        waits: Waits,
    ) -> impl Future<Output = Result<Verdict, Refusal>> + Send;

    /// The owner of the cookies that the cache replays to this client.
    fn session_owner(self: &Arc<Self>) -> SessionOwner {
        Arc::downgrade(self) as SessionOwner
    }

    /// `None` for a client that is never refused at once, however far off its slot is.
    fn recent_sites(_identity: &Self::Identity) -> Option<&RecentSites> {
        None
    }

    /// The request has begun or ended a wait.
    fn on_wait(_context: &RequestContext<Self>) {}

    /// Says how long the request will probably be held.
    fn on_forecast(&self, _forecast: Forecast) {}

    fn on_sent(&self) {}

    fn on_record(_context: &RequestContext<Self>, _record: &Record) {}
}

pub struct RequestContext<C: Client> {
    pub client: Arc<C>,
    pub span: Span,
    /// The record's id. It is chosen early only if the span needs it.
    id: Option<Id>,
    pub began: Instant,
    /// A limit of the request's own, such as `Prefer: wait`.
    pub max_wait: Duration,
    pub method: Option<Method>,
    /// The site is offered HTTP/2 if this is HTTP/2.
    pub version: Version,
    /// Masked. Empty until the target is known.
    url: String,
    pub url_hash: Option<u32>,
    pub request_hash: Option<SecretHash>,
    /// The caller at the last judgement.
    pub identity: Option<Arc<C::Identity>>,
    pub verdict: Verdict,
    /// Held until the answer has been delivered, since the request is in flight for that long.
    pub permit: Option<Permit>,
    waited: Duration,
    pub waiting_since: Option<Instant>,
    /// The refusal that it is waiting out, if it is held.
    pub held_by: Option<Box<Refusal>>,
    /// What it is waiting for, until it is admitted or refused.
    wait: Option<Wait>,
    /// Whether a browser wants it as part of a page. It is looked at only if the request has to wait.
    is_asset: bool,
    pub(super) peer: Peer,
    sent_at: Option<Timestamp>,
    /// How many times it has been written to the site.
    pub(super) attempts: u32,
    /// The gap that it was sent with, which the site's answers may have made longer than its pace.
    gap: Duration,
    pub status: Option<StatusCode>,
    /// Where a redirect leads, masked.
    pub location: Option<Box<str>>,
    pub(super) blocked: Option<String>,
    pub(super) unread_page: Option<Box<UnreadPage>>,
    pub bytes: u64,
    /// Of the body so far, if the caller has purposes.
    pub digest: Option<Box<super::BodyDigest>>,
    pub(super) is_signed: bool,
    pub(super) validator_hash: Option<u32>,
    pub cache: Option<Outcome>,
    /// How it ended. `None` means that the client left.
    pub outcome: Option<Result<(), Box<Refusal>>>,
    /// Set to leave no record on drop.
    pub is_recorded: bool,
}

impl<C: Client> RequestContext<C> {
    pub fn new(client: Arc<C>, method: Option<Method>, version: Version) -> Box<Self> {
        let span = debug_span!(
            "request",
            id = field::Empty,
            method = method.as_ref().map(field::display),
            url = field::Empty
        );
        let id = (!span.is_disabled()).then(|| client.worker().buffer.next_id());
        span.record("id", id.map(field::display));
        Box::new(Self {
            client,
            span,
            id,
            began: now(),
            max_wait: Duration::MAX,
            method,
            version,
            url: String::new(),
            url_hash: None,
            request_hash: None,
            identity: None,
            verdict: Verdict::default(),
            permit: None,
            waited: Duration::ZERO,
            waiting_since: None,
            held_by: None,
            wait: None,
            is_asset: false,
            peer: Peer::default(),
            sent_at: None,
            attempts: 0,
            gap: Duration::ZERO,
            status: None,
            blocked: None,
            unread_page: None,
            bytes: 0,
            location: None,
            digest: None,
            is_signed: false,
            validator_hash: None,
            cache: None,
            outcome: None,
            is_recorded: false,
        })
    }

    pub fn set_url(&mut self, masked: String) {
        if !self.span.is_disabled() {
            self.span.record("url", field::display(printable(&masked)));
        }
        self.url = masked;
    }

    pub fn caller(&self) -> Option<&Caller> {
        self.identity.as_deref().map(Borrow::borrow)
    }

    pub fn identify(&mut self, headers: &HeaderMap) -> Result<&Arc<C::Identity>, Refusal> {
        let gate = &self.client.worker().gate;
        if !self.caller().is_some_and(|caller| gate.is_in_force(&caller.policy)) {
            self.identity = Some(self.client.identify(headers)?);
        }
        Ok(self.identity.as_ref().expect("set above"))
    }

    pub fn waited(&self) -> Duration {
        self.waited + self.waiting_since.map(|since| now() - since).unwrap_or_default()
    }

    /// Counts the time spent in states that wait, and logs each step.
    pub(super) fn enter(&mut self, state: State) {
        let is_waiting =
            matches!(state, State::Held { .. } | State::Following | State::Queued { .. });
        if is_waiting != self.waiting_since.is_some() {
            self.waited = self.waited();
            self.waiting_since = is_waiting.then(now);
            C::on_wait(self);
        }
        match state {
            State::Judging => {
                self.held_by = None;
                debug!("judging again");
            }
            State::Held { .. } => debug!(cause = self.held_by.as_ref().map(|it| &it.cause), "held"),
            State::Following => debug!("following another fetch of the same page"),
            State::Queued { .. } => {}
            State::Dialling { is_granted } => debug!(has_slot = is_granted, "getting a connection"),
            State::Committing => debug!("committing its slot"),
            State::Admitted | State::TimedOut | State::DialFailed => {}
        }
    }

    /// A context is boxed, so its address names it for as long as it lives.
    pub fn key(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }

    /// Lists it among the gate's held requests.
    pub(super) fn wait_for(&mut self, wait: Wait, target: &Target, headers: &HeaderMap) {
        if self.wait != Some(wait) && self.client.name() != OWN_CLIENT {
            (self.wait, self.is_asset) = (Some(wait), is_asset(target, headers));
            let entry = (target.origin.clone(), wait, self.began);
            self.client.worker().gate.waiting.set(self.key(), Some(entry));
        }
    }

    pub(super) fn end_wait(&mut self) {
        if self.wait.take().is_some() {
            self.client.worker().gate.waiting.set(self.key(), None);
        }
    }

    /// Why its client had no answer yet when it hung up.
    fn why_unanswered(&self) -> String {
        let Some(wait) = self.wait else { return String::new() };
        let obstacle =
            || self.client.worker().gate.obstacle(Target::parse(&self.url).ok()?.origin.host());
        match self.held_by.as_deref().cloned().or_else(obstacle) {
            Some(refusal) => format!("it was held because {}", refusal.cause),
            None => format!("it was waiting for {}", wait.in_words()),
        }
    }

    /// The request has just been written.
    pub fn on_sent(&mut self) {
        self.sent_at = Some(Timestamp::now());
        self.attempts += 1;
        self.client.on_sent();
        if let Some(permit) = &mut self.permit {
            permit.stamp();
            self.gap = permit.site().map(|it| it.gap()).unwrap_or_default();
        }
        debug!(address = self.peer.address.map(field::display), attempt = self.attempts, "sent");
    }

    fn decision(&self) -> (Decision, Option<Reason>, Cow<'_, str>) {
        let was_passed_on = self.sent_at.is_some() || self.status.is_some();
        let (decision, refusal) = match (&self.outcome, &self.verdict.objection) {
            (Some(Err(refusal)), Some(objection))
                if refusal.reason.is_error() && self.sent_at.is_some() =>
            {
                (Decision::WouldDeny, objection)
            }
            (Some(Err(refusal)), _) if refusal.reason.is_error() => (Decision::Error, &**refusal),
            (Some(Err(refusal)), _) => (Decision::Deny, &**refusal),
            (_, Some(objection)) if was_passed_on => (Decision::WouldDeny, objection),
            (Some(Ok(())), _) => {
                let detail = self.verdict.permitted_by.as_deref().unwrap_or_default();
                return (Decision::Allow, None, detail.into());
            }
            (None, _) => {
                let decision = if was_passed_on { Decision::Allow } else { Decision::Error };
                let is_closing = self.client.closing().is_cancelled();
                let detail = if is_closing {
                    "the gate stopped first".into()
                } else {
                    self.why_unanswered().into()
                };
                return (decision, Some(Reason::Abandoned), detail);
            }
        };
        // The rule and its line say it all for a Disallow.
        let detail = if refusal.reason == Reason::RobotsDisallow { "" } else { &refusal.cause };
        (decision, Some(refusal.reason), detail.into())
    }

    /// Writes the record, and returns it.
    pub fn record(&self) -> Record<'_> {
        let (decision, reason, detail) = self.decision();
        let (verdict, caller, worker) = (&self.verdict, self.caller(), self.client.worker());
        let waited = self.waited();
        let was_sent = self.sent_at.is_some();
        let was_queued = was_sent || !waited.is_zero();
        let millis = |duration: Duration| duration.as_millis() as u64;
        let exceptions = verdict.exceptions.iter().map(|it| Cow::from(it.name()));
        let file = verdict.copy.as_ref().filter(|it| it.has_file());
        let signals = verdict.signals.iter().take(MAX_SIGNALS);
        let is_whole = matches!(self.outcome, Some(Ok(())));
        let whole_body = self.digest.as_deref().filter(|_| is_whole);
        let signer = caller.and_then(|it| it.signer.as_deref()).filter(|_| self.is_signed);
        let mut record = Record {
            run: self.client.run().unwrap_or_default().into(),
            crawler: caller.map_or("", |it| &it.crawler).into(),
            client: self.client.name().into(),
            agent: caller.and_then(|it| it.agent.as_deref()).unwrap_or_default().into(),
            method: self.method.as_ref().map_or("", Method::as_str).into(),
            url: self.url.as_str().into(),
            url_hash: self.url_hash,
            request_hash: self.request_hash.as_ref().and_then(SecretHash::value),
            decision,
            reason,
            rule: verdict.citation.as_ref().map_or("", |it| &it.rule).into(),
            line: verdict.citation.as_ref().map(|it| it.line).filter(|&line| line > 0),
            group: verdict.group.as_deref().unwrap_or_default().into(),
            robots_sha256: file.map_or("", |it| &it.answer.sha256).into(),
            status: self.status.map(u16::from),
            blocked: self.blocked.as_deref().unwrap_or_default().into(),
            waited_ms: was_queued.then(|| millis(waited)),
            sent_at: self.sent_at.map(Time),
            attempts: (self.attempts > 1).then_some(self.attempts),
            delay_ms: verdict
                .pace
                .filter(|_| was_queued)
                .map(|pace| millis(pace.longest().max(self.gap))),
            crawl_delay_ms: verdict.site_delay.filter(|_| was_queued).map(millis),
            duration_ms: Some(millis(now() - self.began)),
            bytes: (was_sent || self.bytes > 0 || self.cache.is_some()).then_some(self.bytes),
            sha256: whole_body.map(|it| hex(it.finish().as_ref()).into()).unwrap_or_default(),
            cut: decision == Decision::WouldDeny && !is_whole,
            purposes: caller.map(|it| it.purposes).unwrap_or_default(),
            metadata_only: caller.is_some_and(|it| it.metadata_only && !it.is_gate),
            signed: signer.map_or("", |it| it.key_id()).into(),
            location: self.location.as_deref().unwrap_or_default().into(),
            validator_hash: self.validator_hash,
            cache: self.cache.map_or("", Outcome::name).into(),
            signals: signals.map(|it| Cow::from(&it.text)).collect(),
            exception: exceptions.reduce(|all, next| all + "," + next).unwrap_or_default(),
            detail,
            dropped_asset: self.is_asset
                && reason == Some(Reason::Abandoned)
                && self.status.is_none(),
            gate: worker.gate.name.as_str().into(),
            ..Record::default()
        };
        worker.buffer.append_as(self.id, &mut record);
        debug!(
            parent: &self.span,
            decision = decision.name(),
            reason = reason.map(Reason::name),
            status = record.status,
            cache = self.cache.map(Outcome::name),
            waited_ms = record.waited_ms,
            "ended"
        );
        C::on_record(self, &record);
        record
    }
}

impl<C: Client> Drop for RequestContext<C> {
    fn drop(&mut self) {
        if !self.is_recorded {
            self.record();
        }
        self.end_wait();
        if self.waiting_since.take().is_some() {
            C::on_wait(self);
        }
    }
}
