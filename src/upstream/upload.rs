//! A client's request body on its way to a site.

use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::Version;
use hyper::body::{Body, Frame, Incoming, SizeHint};
use parking_lot::Mutex;
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::{Instant, timeout};

use crate::util::secret_hash::SecretHash;

const READ_AHEAD_BYTES: u32 = 8 << 20;
/// What a frame costs beyond its data, which may be one byte.
const FRAME_BYTES: u32 = 256;
/// Shared by all waiting requests.
static READ_AHEAD_BUDGET: Semaphore = Semaphore::const_new(128 << 20);

#[derive(Default)]
pub struct Upload(Option<Box<Streaming>>);

struct Streaming {
    read: VecDeque<(Frame<Bytes>, Option<SemaphorePermit<'static>>)>,
    read_bytes: u64,
    rest: Option<Incoming>,
    activity: Option<Activity>,
    hash: SecretHash,
    is_http2: bool,
}

/// After an early answer, the rest is read and thrown away. Otherwise the stream is reset, and
/// curl and httpx report that in place of the answer.
impl Drop for Streaming {
    fn drop(&mut self) {
        const LONGEST_PAUSE: Duration = Duration::from_secs(2);
        const LONGEST: Duration = Duration::from_secs(30);
        if let Some(mut rest) = self.rest.take().filter(|it| self.is_http2 && !it.is_end_stream())
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            runtime.spawn(timeout(LONGEST, async move {
                while let Ok(Some(Ok(_))) = timeout(LONGEST_PAUSE, rest.frame()).await {}
            }));
        }
    }
}

/// When the body last moved, or `None` once it has broken off.
#[derive(Clone)]
pub(super) struct Activity(Arc<Mutex<Option<Instant>>>);

impl Activity {
    pub fn last(&self) -> Instant {
        self.0.lock().unwrap_or_else(Instant::now)
    }

    pub fn has_broken(&self) -> bool {
        self.0.lock().is_none()
    }
}

impl Upload {
    pub fn empty() -> Self {
        Self(None)
    }

    /// If there is a body, `hash` is given it as it is read.
    pub fn new(body: Incoming, version: Version, hash: &mut Option<SecretHash>) -> Self {
        let mut streaming = |body| Streaming {
            read: VecDeque::new(),
            read_bytes: 0,
            rest: Some(body),
            activity: None,
            hash: hash.get_or_insert_with(|| SecretHash::of(b"")).clone(),
            is_http2: version == Version::HTTP_2,
        };
        Self((!body.is_end_stream()).then(|| streaming(body).into()))
    }

    pub(super) fn watch(&mut self) -> Option<Activity> {
        let activity = &mut self.0.as_mut()?.activity;
        Some(activity.insert(Activity(Arc::new(Mutex::new(Some(Instant::now()))))).clone())
    }

    /// Reads ahead while the request waits, since a hang-up cannot be seen behind unread bytes.
    /// Returns only if the body breaks off. Safe to cancel.
    pub async fn until_broken(&mut self) {
        while let Some(body) = &mut self.0
            && body.read_bytes + body.read.len() as u64 * u64::from(FRAME_BYTES)
                < READ_AHEAD_BYTES.into()
            && let Some(rest) = &mut body.rest
        {
            let Some(frame) = rest.frame().await else {
                body.rest = None;
                break;
            };
            let Ok(frame) = frame else { return };
            body.hash.add(frame.data_ref().map_or(&[], |it| it));
            let length = frame.data_ref().map_or(0, Bytes::len) as u32;
            let permit = READ_AHEAD_BUDGET.try_acquire_many(length + FRAME_BYTES).ok();
            let is_over_budget = permit.is_none();
            body.read_bytes += u64::from(length);
            body.read.push_back((frame, permit));
            if is_over_budget {
                break;
            }
        }
        std::future::pending().await
    }
}

impl Body for Upload {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        let Some(body) = &mut self.get_mut().0 else { return Poll::Ready(None) };
        let next = match (body.read.pop_front(), &mut body.rest) {
            (Some((frame, _)), _) => {
                body.read_bytes -= frame.data_ref().map_or(0, Bytes::len) as u64;
                Some(Ok(frame))
            }
            (None, Some(rest)) => {
                let next = ready!(Pin::new(rest).poll_frame(cx));
                next.iter().flatten().filter_map(Frame::data_ref).for_each(|it| body.hash.add(it));
                next
            }
            (None, None) => None,
        };
        if let Some(activity) = &body.activity {
            *activity.0.lock() = (!matches!(next, Some(Err(_)))).then(Instant::now);
        }
        Poll::Ready(next)
    }

    fn is_end_stream(&self) -> bool {
        self.0.is_none()
    }

    fn size_hint(&self) -> SizeHint {
        let Some(body) = &self.0 else { return SizeHint::with_exact(0) };
        let rest = body.rest.as_ref().map_or(Some(0), |rest| rest.size_hint().exact());
        rest.map_or_else(SizeHint::default, |rest| SizeHint::with_exact(rest + body.read_bytes))
    }
}
