//! A write timeout for HTTP/2 streams. A stalled stream does not block the socket, and its body is
//! no longer polled, so a timer for the whole connection has to find it.

use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use bytes::Bytes;
use hyper::body::{Body, SizeHint};
use parking_lot::Mutex;

use super::response::ResponseBody;
use crate::upstream::{ErrorKind, PolledFrame, UpstreamError};

/// The response bodies of one connection.
#[derive(Default)]
pub struct StreamWriteTimeouts(Mutex<Vec<Weak<Mutex<Delivery>>>>);

pub struct TimedBody(Arc<Mutex<Delivery>>);

struct Delivery {
    body: Option<ResponseBody>,
    /// `None` while it waits for the site.
    waiting_for_client_since: Option<Instant>,
}

impl StreamWriteTimeouts {
    pub fn watch(&self, body: ResponseBody) -> TimedBody {
        let delivery =
            Delivery { body: Some(body), waiting_for_client_since: Some(Instant::now()) };
        let delivery = Arc::new(Mutex::new(delivery));
        let mut all = self.0.lock();
        if all.len() == all.capacity() {
            all.retain(|it| it.strong_count() > 0);
        }
        all.push(Arc::downgrade(&delivery));
        TimedBody(delivery)
    }

    /// Never returns.
    pub async fn run(&self, write_timeout: Duration) {
        loop {
            tokio::time::sleep(write_timeout / 4).await;
            for delivery in self.0.lock().iter().filter_map(Weak::upgrade) {
                let mut delivery = delivery.lock();
                let since = delivery.waiting_for_client_since;
                if since.is_some_and(|since| since.elapsed() > write_timeout) {
                    delivery.body = None;
                }
            }
        }
    }
}

impl Body for TimedBody {
    type Data = Bytes;
    type Error = UpstreamError;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> PolledFrame {
        let mut delivery = self.0.lock();
        let Some(body) = &mut delivery.body else {
            let error = UpstreamError::new(ErrorKind::Client, "the client stopped reading");
            return Poll::Ready(Some(Err(error)));
        };
        let polled = Pin::new(body).poll_frame(cx);
        delivery.waiting_for_client_since = polled.is_ready().then(Instant::now);
        polled
    }

    fn is_end_stream(&self) -> bool {
        self.0.lock().body.as_ref().is_some_and(ResponseBody::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        self.0.lock().body.as_ref().map(ResponseBody::size_hint).unwrap_or_default()
    }
}
