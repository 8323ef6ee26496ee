//! What goes back to a client.

use std::pin::Pin;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use futures_util::{Stream, StreamExt};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Either, StreamBody};
use hyper::body::{Body, Frame, SizeHint};
use hyper::header::{self, HeaderMap, HeaderName, HeaderValue};
use hyper::{Method, Response, StatusCode, Version};
use serde::Serialize;

use super::client::ClientRequest;
use crate::cache::Stored;
use crate::gate;
use crate::http::headers;
use crate::http::refusal::{Reason, Refusal};
use crate::journal::Record;
use crate::upstream::{Download, PolledFrame, UpstreamError};
use crate::util::text::printable;

pub const PLAIN: HeaderValue = HeaderValue::from_static("text/plain");

type Page = Response<ResponseBody>;

#[derive(Default)]
pub struct ResponseBody {
    /// Bytes already in memory, which are sent first.
    text: Bytes,
    rest: Option<Rest>,
    /// Dropped, and so recorded, when the body ends.
    context: Option<Box<ClientRequest>>,
}

/// A site's body is not boxed, to save an allocation. Any other body is.
type Rest = Either<Download, UnsyncBoxBody<Bytes, UpstreamError>>;

impl From<gate::Body> for ResponseBody {
    fn from(body: gate::Body) -> Self {
        let rest = match body {
            gate::Body::Cached(Stored::Memory(text)) => return Self { text, ..Self::default() },
            gate::Body::Cached(Stored::File(file)) => Either::Right(file.boxed_unsync()),
            gate::Body::Filling(filling) => Either::Right(filling.boxed_unsync()),
            gate::Body::Site(download) => Either::Left(download),
        };
        Self { rest: Some(rest), ..Self::default() }
    }
}

impl ClientRequest {
    /// The record is written when the body has been delivered.
    pub fn deliver(mut self: Box<Self>, mut response: Page) -> Page {
        self.fit_to_method(&mut response);
        self.status = Some(response.status());
        let has_no_body =
            self.method == Some(Method::HEAD) || response.status() == StatusCode::NOT_MODIFIED;
        if !has_no_body && self.caller().is_some_and(|it| !it.purposes.is_empty()) {
            self.digest = Some(gate::BodyDigest::new(response.extensions_mut().remove()).into());
        }
        if has_no_body || response.body().is_end_stream() {
            self.outcome = Some(Ok(()));
        } else {
            response.body_mut().context = Some(self);
        }
        response
    }

    pub fn refuse(mut self: Box<Self>, mut refusal: Refusal, request: &HeaderMap) -> Page {
        use Reason::{
            RobotsDisallow, RobotsUnreachable, SiteUnreviewed, UsageReserved, WaitExceeded,
        };
        let is_local_run =
            self.client.listener.run_options.as_ref().is_some_and(|it| !it.is_internal);
        if is_local_run
            && matches!(
                refusal.reason,
                RobotsDisallow | RobotsUnreachable | SiteUnreviewed | UsageReserved | WaitExceeded
            )
        {
            refusal.advice += "\nIf this host is your team's own service, and not a site that you crawl: crawlgate run --pass-through HOST";
        }
        self.status = Some(refusal.status);
        self.outcome = Some(Err(refusal.into()));
        self.is_recorded = true;
        let Some(Err(refusal)) = &self.outcome else { unreachable!("set above") };
        let mut response = refusal_page(refusal, &self.record(), request);
        self.fit_to_method(&mut response);
        response
    }

    /// A body that fails once the client has all that came before. hyper would throw that away.
    fn after_flush(&self, failure: UpstreamError) -> UnsyncBoxBody<Bytes, UpstreamError> {
        /// An HTTP/2 stream cannot tell when its frames have been written.
        const TIME_TO_FLUSH: Duration = Duration::from_millis(200);
        let (flags, version) = (self.client.flags.clone(), self.version);
        let failing = async move {
            match version {
                Version::HTTP_2 => tokio::time::sleep(TIME_TO_FLUSH).await,
                _ => flags.flushed().await,
            }
            Err(failure)
        };
        StreamBody::new(futures_util::stream::once(failing)).boxed_unsync()
    }

    /// hyper leaves the body out of an answer to HEAD over HTTP/1 only.
    fn fit_to_method(&self, response: &mut Response<ResponseBody>) {
        if self.method == Some(Method::HEAD) && !response.body().text.is_empty() {
            let length = std::mem::take(&mut response.body_mut().text).len();
            response.headers_mut().insert(header::CONTENT_LENGTH, length.into());
        }
    }
}

impl ResponseBody {
    /// The start of the body, which is still delivered whole. It can be a little longer than asked.
    pub async fn peek(&mut self, length: usize) -> Result<Bytes, UpstreamError> {
        let Some(mut rest) = self.rest.take() else { return Ok(self.text.clone()) };
        let mut start = Vec::from(std::mem::take(&mut self.text));
        start.reserve(rest.size_hint().lower().min(length as u64) as usize);
        self.rest = loop {
            if start.len() >= length {
                break Some(rest);
            }
            let next = match &mut rest {
                Either::Left(download) => download.frame().await,
                Either::Right(other) => other.frame().await,
            };
            let last = match next.map(|frame| frame.map(Frame::into_data)) {
                Some(Ok(Ok(data))) => {
                    start.extend_from_slice(&data);
                    continue;
                }
                Some(Ok(Err(trailers))) => Ok(trailers),
                Some(Err(failure)) if start.is_empty() => return Err(failure),
                // What has come is delivered, and then the cut.
                Some(Err(failure)) => Err(failure),
                None => break None,
            };
            break Some(Either::Right(
                StreamBody::new(futures_util::stream::iter([last])).boxed_unsync(),
            ));
        };
        self.text = start.into();
        Ok(self.text.clone())
    }

    /// All of a page that the gate has made.
    pub fn text(&self) -> &[u8] {
        &self.text
    }

    pub fn take_download(&mut self) -> Option<Download> {
        match self.rest.take()? {
            Either::Left(download) => Some(download),
            Either::Right(_) => None,
        }
    }

    pub fn json(value: &impl Serialize) -> Page {
        let text = serde_json::to_string(value).expect("plain data");
        Self::page(StatusCode::OK, HeaderValue::from_static("application/json"), text)
    }

    pub fn stream(lines: impl Stream<Item = Bytes> + Send + 'static) -> Page {
        let rest = StreamBody::new(lines.map(|it| Ok(Frame::data(it)))).boxed_unsync();
        Response::new(Self { rest: Some(Either::Right(rest)), ..Self::default() })
    }

    pub fn plain(status: StatusCode, text: impl Into<Bytes>) -> Page {
        Self::page(status, PLAIN, text)
    }

    pub fn page(status: StatusCode, content_type: HeaderValue, text: impl Into<Bytes>) -> Page {
        let mut response = Response::new(Self { text: text.into(), ..Self::default() });
        *response.status_mut() = status;
        response.headers_mut().insert(header::CONTENT_TYPE, content_type);
        response
    }
}

impl Body for ResponseBody {
    type Data = Bytes;
    type Error = UpstreamError;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> PolledFrame {
        let this = self.get_mut();
        let mut next = match &mut this.rest {
            _ if !this.text.is_empty() => Some(Ok(Frame::data(std::mem::take(&mut this.text)))),
            Some(Either::Left(download)) => ready!(Pin::new(download).poll_frame(cx)),
            Some(Either::Right(other)) => ready!(Pin::new(other).poll_frame(cx)),
            None => None,
        };
        if let Some(trailers) = next.as_mut().and_then(|frame| frame.as_mut().ok()?.trailers_mut())
        {
            headers::retain(trailers, |name| !gate::headers::is_ours(name));
        }
        let is_last = this.is_end_stream();
        if let Some(context) = &mut this.context {
            match &next {
                Some(Ok(frame)) => context
                    .on_body(frame.data_ref().map_or(&[], |it| it), is_last || frame.is_trailers()),
                Some(Err(_)) => {}
                None => context.on_body(&[], true),
            }
            context.outcome = match &next {
                Some(Ok(frame)) => {
                    let data = frame.data_ref().map_or(&[][..], |it| it);
                    context.bytes += data.len() as u64;
                    context.digest.iter_mut().for_each(|it| it.update(data));
                    (is_last || frame.is_trailers()).then_some(Ok(()))
                }
                Some(Err(failure)) => {
                    let must_reset = context.version == Version::HTTP_10;
                    context.client.flags.must_reset.store(must_reset, Relaxed);
                    Some(Err(Refusal::from(failure.clone()).into()))
                }
                None => Some(Ok(())),
            };
        }
        let ended = this.context.take_if(|context| context.outcome.is_some());
        if let (Some(Err(failure)), Some(context)) = (&next, ended) {
            this.rest = Some(Either::Right(context.after_flush(failure.clone())));
            drop(context);
            return Pin::new(this).poll_frame(cx);
        }
        Poll::Ready(next)
    }

    fn is_end_stream(&self) -> bool {
        self.text.is_empty() && self.rest.as_ref().is_none_or(Body::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        let rest = self.rest.as_ref().map_or(Some(0), |rest| rest.size_hint().exact());
        rest.map_or_else(SizeHint::default, |rest| {
            SizeHint::with_exact(rest + self.text.len() as u64)
        })
    }
}

const TEXT: HeaderValue = HeaderValue::from_static("text/plain; charset=utf-8");
const PROBLEM: HeaderValue = HeaderValue::from_static("application/problem+json");

/// RFC 9457, with the journal record's fields beside its own.
#[derive(Serialize)]
struct Problem<'a> {
    r#type: String,
    title: &'a str,
    detail: &'a str,
    #[serde(skip_serializing_if = "str::is_empty")]
    advice: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    retry_after: Option<u64>,
    #[serde(flatten)]
    record: Record<'a>,
}

fn refusal_page(refusal: &Refusal, record: &Record, request: &HeaderMap) -> Response<ResponseBody> {
    let Refusal { reason, status, cause, advice, .. } = refusal;
    let retry_after = refusal.retry_after.map(|wait| (wait.as_secs_f64().ceil() as u64).max(1));
    let names_json = |range: &str| {
        let kind = range.split(';').next().unwrap_or_default().trim_ascii().as_bytes();
        kind.last_chunk::<4>().is_some_and(|end| end.eq_ignore_ascii_case(b"json"))
    };
    let (content_type, body) = if headers::list(request, header::ACCEPT).any(names_json) {
        let record = Record { detail: "".into(), ..record.clone() };
        let r#type = format!("urn:crawlgate:{}", reason.name());
        let problem =
            Problem { r#type, title: reason.title(), detail: cause, advice, retry_after, record };
        (PROBLEM, serde_json::to_string(&problem).expect("plain data") + "\n")
    } else {
        let was_sent = record.sent_at.is_some();
        let is_withheld = *reason == Reason::UsageReserved && !record.cache.is_empty();
        let verb = match (is_withheld, was_sent) {
            (false, false) => "did not send",
            (false, true) if reason.is_error() => "got no answer to",
            _ => "withheld the answer to",
        };
        let gap = if advice.is_empty() { "" } else { "\n\n" };
        let (method, url) = (&*record.method, &*printable(&record.url));
        (
            TEXT,
            ["crawlgate ", verb, " ", method, " ", url, "\n\n  ", cause, gap, advice, "\n"]
                .concat(),
        )
    };

    let mut response = ResponseBody::page(*status, content_type, body);
    let (phrase, name, proxy_status) = reason.on_the_wire();
    response.extensions_mut().insert(phrase);
    let fields = response.headers_mut();
    fields.insert(const { HeaderName::from_static("crawlgate-refusal") }, name);
    fields.insert(const { HeaderName::from_static("proxy-status") }, proxy_status);
    fields.insert(header::CACHE_CONTROL, const { HeaderValue::from_static("no-store") });
    fields.insert(header::X_CONTENT_TYPE_OPTIONS, const { HeaderValue::from_static("nosniff") });
    fields.extend(retry_after.map(|seconds| (header::RETRY_AFTER, seconds.into())));
    if *status == StatusCode::PROXY_AUTHENTICATION_REQUIRED {
        let challenge = HeaderValue::from_static("Basic realm=\"crawlgate\"");
        fields.insert(header::PROXY_AUTHENTICATE, challenge);
    }
    response
}
