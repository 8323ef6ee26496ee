//! One request as the journal sees it. However the request ends, it leaves exactly one record.

use std::borrow::Cow;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use hyper::header::CONTENT_LENGTH;
use hyper::http::request::Parts;
use hyper::{HeaderMap, Method, Response, StatusCode};
use jiff::Timestamp;

use super::client::{ClientConnection, Identity};
use super::response::{self, ResponseBody};
use crate::cache::Outcome;
use crate::http::refusal::{Reason, Refusal};
use crate::journal::{Decision, Record, Time};
use crate::pacing::{Permit, now};
use crate::policy::{Caller, Verdict, is_anonymous};
use crate::target::Target;
use crate::upstream::UpstreamError;
use crate::util::text::{format_duration, printable};

/// A client that leaves sooner has changed its mind, as browsers do, and has not timed out.
const MIN_TIMEOUT: Duration = Duration::from_millis(200);

const MAX_SIGNALS: usize = 20;

pub struct RequestContext {
    pub client: Arc<ClientConnection>,
    pub began: Instant,
    method: Option<Method>,
    /// Masked. Empty until the target is known.
    pub url: String,
    /// As last judged.
    pub identity: Option<Arc<Identity>>,
    pub verdict: Verdict,
    /// Held until the answer has been delivered, since it counts as in flight for that long.
    pub permit: Option<Permit>,
    waited: Duration,
    waiting_since: Option<Instant>,
    /// What it is waiting out, if that is not the host's queue.
    pub held_by: Option<Box<str>>,
    sent_at: Option<Timestamp>,
    /// How many times it has been written to the site.
    attempts: u32,
    pub status: Option<StatusCode>,
    pub bytes: u64,
    pub knows_chunks: bool,
    pub cache: Option<Outcome>,
    /// How it ended. `None` means that the client left.
    pub outcome: Option<Result<(), Refusal>>,
    is_recorded: bool,
}

impl RequestContext {
    fn new(client: Arc<ClientConnection>, method: Option<Method>) -> Box<Self> {
        Box::new(Self {
            client,
            began: now(),
            method,
            url: String::new(),
            identity: None,
            verdict: Verdict::default(),
            permit: None,
            waited: Duration::ZERO,
            waiting_since: None,
            held_by: None,
            sent_at: None,
            attempts: 0,
            status: None,
            bytes: 0,
            knows_chunks: true,
            cache: None,
            outcome: None,
            is_recorded: false,
        })
    }

    pub fn begin(client: Arc<ClientConnection>, head: &Parts) -> Box<Self> {
        let mut context = Self::new(client, Some(head.method.clone()));
        context.knows_chunks = head.version != hyper::Version::HTTP_10;
        context
    }

    /// Records something that was not a request that could be read.
    pub fn unparsed(client: Arc<ClientConnection>, refusal: Refusal) {
        let mut context = Self::new(client, None);
        _ = context.identify(&HeaderMap::new());
        (context.status, context.outcome) = (Some(refusal.status), Some(Err(refusal)));
    }

    /// For a CONNECT that is intercepted: the requests inside it are the records.
    pub fn forget(mut self: Box<Self>) {
        self.is_recorded = true;
    }

    pub fn identify(&mut self, headers: &HeaderMap) -> Result<&Arc<Identity>, Refusal> {
        let is_current = |it: &Arc<Identity>| self.client.gate().is_in_force(&it.caller.policy);
        if !self.identity.as_ref().is_some_and(is_current) {
            self.identity = Some(self.client.identify(headers)?);
        }
        Ok(self.identity.as_ref().expect("set above"))
    }

    /// Works out who asks for what.
    pub fn open(&mut self, head: &Parts) -> Result<Target, Refusal> {
        let target = self.client.target(head).inspect(|target| self.url = target.masked());
        self.identify(&head.headers).and(target)
    }

    pub fn start_waiting(&mut self) {
        self.waiting_since = Some(now());
        self.client.flags.is_waiting.store(true, Relaxed);
    }

    pub fn stop_waiting(&mut self) {
        self.client.flags.is_waiting.store(false, Relaxed);
        self.held_by = None;
        self.waited += self.waiting_since.take().map(|since| now() - since).unwrap_or_default();
    }

    /// A dial that the site may have seen uses the slot.
    pub fn dial_failed(&mut self, failure: &UpstreamError) {
        if let Some(permit) = self.permit.as_mut().filter(|_| !failure.is_guard()) {
            permit.stamp();
        }
    }

    /// The request has just been written.
    pub fn sent(&mut self) {
        self.sent_at = Some(Timestamp::now());
        self.attempts += 1;
        let (Some(permit), Some(identity)) = (&mut self.permit, &self.identity) else { return };
        permit.stamp();
        identity.introduced.call_once(|| {
            let caller = &identity.caller;
            if is_anonymous(caller.agent.as_deref()) {
                self.client.listener.hint(format!("anonymous {}", caller.crawler), || {
                    format!(
                        "{} sends a User-Agent that does not say who is crawling. Set one like \
                         \"AcmeBot/1.0 (+https://acme.example/bot)\" in the scraper, or as identity.user_agent in the settings",
                        if caller.crawler.is_empty() { "a crawler" } else { &caller.crawler }
                    )
                });
            }
        });
    }

    pub fn answered<B>(&mut self, target: &Target, response: &Response<B>, cache: Option<Outcome>) {
        self.cache = cache;
        let latency =
            self.sent_at.map(|sent_at| sent_at.duration_until(Timestamp::now()).unsigned_abs());
        self.client.gate().metrics.origin_latency.observe(latency.unwrap_or_default());
        let (Some(permit), Some(identity)) = (&self.permit, &self.identity) else { return };
        let (status, url) = (response.status(), (&target.origin, target.path_and_query().as_str()));
        if let Some(pause) = permit.answered(
            status,
            response.headers(),
            url,
            identity.caller.policy.settings.pacing.backoff.0,
        ) {
            tracing::warn!(
                "{} answered {}: paused for {}",
                target.origin.host(),
                status.as_u16(),
                format_duration(pause)
            );
        }
    }

    /// The record is written when the body has been delivered.
    pub fn deliver(
        mut self: Box<Self>,
        mut response: Response<ResponseBody>,
    ) -> Response<ResponseBody> {
        self.fit_to_method(&mut response);
        self.status = Some(response.status());
        let has_no_body =
            self.method == Some(Method::HEAD) || response.status() == StatusCode::NOT_MODIFIED;
        response.map(|body| body.recording(self, has_no_body))
    }

    pub fn refuse(
        mut self: Box<Self>,
        refusal: Refusal,
        request: &HeaderMap,
    ) -> Response<ResponseBody> {
        (self.status, self.outcome, self.is_recorded) =
            (Some(refusal.status), Some(Err(refusal)), true);
        let record = self.record();
        let Some(Err(refusal)) = &self.outcome else { unreachable!("set above") };
        let mut response = response::refusal(refusal, &record, request);
        self.fit_to_method(&mut response);
        response
    }

    /// hyper leaves the body out of an answer to HEAD over HTTP/1 only.
    fn fit_to_method(&self, response: &mut Response<ResponseBody>) {
        if self.method == Some(Method::HEAD)
            && let length @ 1.. = response.body_mut().take_text().len()
        {
            response.headers_mut().insert(CONTENT_LENGTH, length.into());
        }
    }

    fn decision(&self) -> (Decision, Option<Reason>, &str) {
        let was_passed_on = self.sent_at.is_some() || self.status.is_some();
        let (decision, refusal) = match (&self.outcome, &self.verdict.objection) {
            (Some(Err(refusal)), Some(objection))
                if refusal.reason.is_error() && self.sent_at.is_some() =>
            {
                (Decision::WouldDeny, objection)
            }
            (Some(Err(refusal)), _) => {
                (if refusal.reason.is_error() { Decision::Error } else { Decision::Deny }, refusal)
            }
            (_, Some(objection)) if was_passed_on => (Decision::WouldDeny, objection),
            (Some(Ok(())), _) => {
                return (
                    Decision::Allow,
                    None,
                    self.verdict.permitted_by.as_deref().unwrap_or_default(),
                );
            }
            (None, _) => {
                let detail =
                    if self.client.listener.is_closing() { "the gate stopped first" } else { "" };
                return (
                    if was_passed_on { Decision::Allow } else { Decision::Error },
                    Some(Reason::Abandoned),
                    detail,
                );
            }
        };
        // The rule and its line say it all for a Disallow.
        let detail = if refusal.reason == Reason::RobotsDisallow { "" } else { &refusal.cause };
        (decision, Some(refusal.reason), detail)
    }

    /// Writes the record, and returns it.
    fn record(&self) -> Record<'_> {
        let (decision, reason, detail) = self.decision();
        let (verdict, caller, now) =
            (&self.verdict, self.identity.as_ref().map(|it| &it.caller), now());
        let waited = self.waited + self.waiting_since.map(|since| now - since).unwrap_or_default();
        let was_sent = self.sent_at.is_some();
        let was_queued = was_sent || !waited.is_zero();
        let millis = |duration: Duration| duration.as_millis() as u64;
        let tunnel = self.client.tunnel.as_ref().map(|tunnel| tunnel.origin.as_str());
        let exceptions = verdict
            .exceptions
            .iter()
            .map(|it| Cow::from(it.name()))
            .reduce(|all, next| all + "," + next);
        let mut record = Record {
            crawler: caller.map_or("", |it| &it.crawler).into(),
            client: Cow::from(&self.client.address_text),
            agent: caller.and_then(|it| it.agent.as_deref()).unwrap_or_default().into(),
            method: self.method.as_ref().map_or("", Method::as_str).into(),
            url: tunnel.filter(|_| self.url.is_empty()).unwrap_or(&self.url).into(),
            decision,
            reason,
            rule: verdict.citation.as_ref().map_or("", |it| &it.rule).into(),
            line: verdict.citation.as_ref().map(|it| it.line).filter(|&line| line > 0),
            group: verdict.group.as_deref().unwrap_or_default().into(),
            robots_sha256: verdict
                .copy
                .as_ref()
                .filter(|it| it.has_file())
                .map_or("", |it| &it.answer.sha256)
                .into(),
            status: self.status.map(u16::from),
            waited_ms: was_queued.then(|| millis(waited)),
            sent_at: self.sent_at.map(Time),
            attempts: (self.attempts > 1).then_some(self.attempts),
            delay_ms: verdict.pace.filter(|_| was_queued).map(|pace| millis(pace.longest())),
            crawl_delay_ms: verdict.site_delay.filter(|_| was_queued).map(millis),
            duration_ms: Some(millis(now - self.began)),
            bytes: (was_sent || self.bytes > 0 || self.cache.is_some()).then_some(self.bytes),
            cache: self.cache.map_or("", Outcome::name).into(),
            signals: verdict
                .signals
                .iter()
                .take(MAX_SIGNALS)
                .map(|it| Cow::from(&it.text))
                .collect(),
            exception: exceptions.unwrap_or_default(),
            detail: detail.into(),
            gate: self.client.gate().name.as_str().into(),
            ..Record::default()
        };
        self.client.worker.buffer.append(&mut record);
        self.publish(&record, waited);
        record
    }

    fn explain_hang_up(&self, caller: &Caller, record: &Record, waited: Duration) {
        let (host, policy) = (record.host(), &caller.policy);
        let pause = policy.pacer.pause_left(policy.settings.pace_key(host));
        let pause = pause.map(|left| format!("it is paused for another {}", format_duration(left)));
        let obstacle = self.held_by.as_deref().or(pause.as_deref());
        self.client.listener.hint(format!("impatient {host} {}", obstacle.is_some()), || {
            let gave_up =
                format!("a client gave up on {host} after waiting {}", format_duration(waited));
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

    /// Tells the counters and the log.
    fn publish(&self, record: &Record, waited: Duration) {
        let listener = &self.client.listener;
        match &self.identity {
            Some(identity) => identity.counts.add(record.decision, record.reason),
            None => listener.gate.counts.of("", true).add(record.decision, record.reason),
        }
        if record.waited_ms.is_some() {
            listener.gate.metrics.wait.observe(waited);
        }
        if let Some(outcome) = self.cache {
            listener.gate.metrics.cache[outcome as usize].fetch_add(1, Relaxed);
            if record.is_from_cache() {
                listener.gate.metrics.spared_bytes.fetch_add(self.bytes, Relaxed);
            }
        }
        if listener.run_options.is_some() {
            listener.counts.add(record.decision, record.reason);
        }
        match (record.reason, &self.identity) {
            (Some(Reason::Abandoned), Some(identity))
                if self.waiting_since.is_some()
                    && waited >= MIN_TIMEOUT
                    && !listener.is_closing() =>
            {
                self.explain_hang_up(&identity.caller, record, waited)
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
}

impl Drop for RequestContext {
    fn drop(&mut self) {
        if self.waiting_since.is_some() {
            self.client.flags.is_waiting.store(false, Relaxed);
        }
        if !self.is_recorded {
            self.record();
        }
    }
}
