//! Gives up on an HTTP/2 stream whose client has stopped reading it. Its socket shows nothing of
//! that, and a body that is not asked for cannot notice by itself.

use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use bytes::Bytes;
use hyper::body::{Body, Frame, SizeHint};
use parking_lot::Mutex;

use super::response::ResponseBody;
use crate::upstream::{ErrorKind, UpstreamError};

/// The replies of one connection.
#[derive(Default)]
pub struct StreamWriteTimeouts(Mutex<Vec<Weak<Mutex<Delivery>>>>);

pub struct TimedBody(Arc<Mutex<Delivery>>);

struct Delivery {
    body: Option<ResponseBody>,
    /// `None` while it is the site that is being waited for.
    clients_turn_since: Option<Instant>,
}

impl StreamWriteTimeouts {
    pub fn watch(&self, body: ResponseBody) -> TimedBody {
        let delivery = Arc::new(Mutex::new(Delivery {
            body: Some(body),
            clients_turn_since: Some(Instant::now()),
        }));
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
                if delivery.clients_turn_since.is_some_and(|since| since.elapsed() > write_timeout)
                {
                    delivery.body = None;
                }
            }
        }
    }
}

impl Body for TimedBody {
    type Data = Bytes;
    type Error = UpstreamError;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, UpstreamError>>> {
        let mut delivery = self.0.lock();
        let Some(body) = &mut delivery.body else {
            return Poll::Ready(Some(Err(UpstreamError::new(
                ErrorKind::Client,
                "the client stopped reading",
            ))));
        };
        let polled = Pin::new(body).poll_frame(cx);
        delivery.clients_turn_since = polled.is_ready().then(Instant::now);
        polled
    }

    fn is_end_stream(&self) -> bool {
        self.0.lock().body.as_ref().is_some_and(ResponseBody::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        self.0.lock().body.as_ref().map(ResponseBody::size_hint).unwrap_or_default()
    }
}
