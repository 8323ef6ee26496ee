//! What goes back to a client.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use hyper::body::{Body, Frame, SizeHint};
use hyper::ext::ReasonPhrase;
use hyper::header::{self, HeaderMap, HeaderName, HeaderValue};
use hyper::{Response, StatusCode};
use serde::Serialize;

use super::visit::Visit;
use crate::headers;
use crate::journal::Record;
use crate::refusal::Refusal;
use crate::text::printable;
use crate::upstream::{Download, Failure};

#[derive(Default)]
pub struct Reply {
    /// The gate's own words, or what is left of them.
    text: Bytes,
    pub download: Option<Download>,
    visit: Option<Box<Visit>>,
}

impl Reply {
    pub fn from_site(download: Download) -> Self {
        Self { download: Some(download), ..Self::default() }
    }

    pub fn page(
        status: StatusCode,
        content_type: HeaderValue,
        text: impl Into<Bytes>,
    ) -> Response<Self> {
        let mut response = Response::new(Self { text: text.into(), ..Self::default() });
        *response.status_mut() = status;
        response.headers_mut().insert(header::CONTENT_TYPE, content_type);
        response
    }

    /// Keeps the visit open until the body has ended.
    pub fn recording(mut self, mut visit: Box<Visit>, has_no_body: bool) -> Self {
        if has_no_body || self.is_end_stream() {
            visit.outcome = Some(Ok(()));
        } else {
            self.visit = Some(visit);
        }
        self
    }
}

impl Body for Reply {
    type Data = Bytes;
    type Error = Failure;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Failure>>> {
        let this = self.get_mut();
        let next = match &mut this.download {
            Some(download) => ready!(Pin::new(download).poll_frame(cx)),
            None => {
                (!this.text.is_empty()).then(|| Ok(Frame::data(std::mem::take(&mut this.text))))
            }
        };
        let is_last = this.is_end_stream();
        if let Some(visit) = &mut this.visit {
            visit.outcome = match &next {
                Some(Ok(frame)) => {
                    visit.bytes += frame.data_ref().map_or(0, |data| data.len() as u64);
                    (is_last || frame.is_trailers()).then_some(Ok(()))
                }
                Some(Err(failure)) => Some(Err(failure.clone().into())),
                None => Some(Ok(())),
            };
        }
        this.visit.take_if(|visit| visit.outcome.is_some());
        Poll::Ready(next)
    }

    fn is_end_stream(&self) -> bool {
        self.download.as_ref().map_or(self.text.is_empty(), Download::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        self.download
            .as_ref()
            .map_or(SizeHint::with_exact(self.text.len() as u64), Download::size_hint)
    }
}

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

pub fn refusal(refusal: &Refusal, record: &Record, request: &HeaderMap) -> Response<Reply> {
    let Refusal { reason, status, cause, advice, .. } = refusal;
    let retry_after = refusal.retry_after.map(|wait| (wait.as_secs_f64().ceil() as u64).max(1));
    let names_json = |range: &str| {
        range.split(';').next().is_some_and(|it| it.trim().to_ascii_lowercase().ends_with("json"))
    };
    let (content_type, body) = if headers::list(request, header::ACCEPT).any(names_json) {
        let record = Record { detail: "".into(), ..record.clone() };
        let r#type = format!("urn:crawlgate:{}", reason.name());
        let problem =
            Problem { r#type, title: reason.title(), detail: cause, advice, retry_after, record };
        ("application/problem+json", serde_json::to_string(&problem).expect("plain data") + "\n")
    } else {
        let verb = if record.sent_at.is_some() { "got no answer to" } else { "did not send" };
        let gap = if advice.is_empty() { "" } else { "\n\n" };
        let text = format!(
            "crawlgate {verb} {} {}\n\n  {cause}{gap}{advice}\n",
            record.method,
            printable(&record.url)
        );
        ("text/plain; charset=utf-8", text)
    };

    let mut response = Reply::page(*status, HeaderValue::from_static(content_type), body);
    response.extensions_mut().insert(ReasonPhrase::from_static(reason.title().as_bytes()));
    let fields = response.headers_mut();
    fields.insert(
        HeaderName::from_static("crawlgate-refusal"),
        HeaderValue::from_static(reason.name()),
    );
    fields.insert(
        HeaderName::from_static("proxy-status"),
        HeaderValue::from_static(reason.proxy_status()),
    );
    fields.insert(header::CACHE_CONTROL, HeaderValue::from_static("no-store"));
    fields.insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    fields.extend(retry_after.map(|seconds| (header::RETRY_AFTER, seconds.into())));
    if *status == StatusCode::PROXY_AUTHENTICATION_REQUIRED {
        fields.insert(
            header::PROXY_AUTHENTICATE,
            HeaderValue::from_static("Basic realm=\"crawlgate\""),
        );
    }
    response
}
