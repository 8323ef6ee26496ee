//! Gives up on an HTTP/2 stream whose client has stopped reading it. Its socket shows nothing of
//! that, and a body that is not asked for cannot notice by itself.

use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use bytes::Bytes;
use hyper::body::{Body, Frame, SizeHint};
use parking_lot::Mutex;

use super::reply::Reply;
use crate::upstream::{Failure, Fault};

/// The replies of one connection.
#[derive(Default)]
pub struct Stalls(Mutex<Vec<Weak<Mutex<Delivery>>>>);

pub struct Watched(Arc<Mutex<Delivery>>);

struct Delivery {
    reply: Option<Reply>,
    /// `None` while it is the site that is being waited for.
    clients_turn_since: Option<Instant>,
}

impl Stalls {
    pub fn watch(&self, reply: Reply) -> Watched {
        let delivery = Arc::new(Mutex::new(Delivery {
            reply: Some(reply),
            clients_turn_since: Some(Instant::now()),
        }));
        let mut all = self.0.lock();
        if all.len() == all.capacity() {
            all.retain(|it| it.strong_count() > 0);
        }
        all.push(Arc::downgrade(&delivery));
        Watched(delivery)
    }

    /// Never returns.
    pub async fn patrol(&self, patience: Duration) {
        loop {
            tokio::time::sleep(patience / 4).await;
            for delivery in self.0.lock().iter().filter_map(Weak::upgrade) {
                let mut delivery = delivery.lock();
                if delivery.clients_turn_since.is_some_and(|since| since.elapsed() > patience) {
                    delivery.reply = None;
                }
            }
        }
    }
}

impl Body for Watched {
    type Data = Bytes;
    type Error = Failure;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Failure>>> {
        let mut delivery = self.0.lock();
        let Some(reply) = &mut delivery.reply else {
            return Poll::Ready(Some(Err(Failure::new(
                Fault::Client,
                "the client stopped reading",
            ))));
        };
        let polled = Pin::new(reply).poll_frame(cx);
        delivery.clients_turn_since = polled.is_ready().then(Instant::now);
        polled
    }

    fn is_end_stream(&self) -> bool {
        self.0.lock().reply.as_ref().is_some_and(Reply::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        self.0.lock().reply.as_ref().map(Reply::size_hint).unwrap_or_default()
    }
}
