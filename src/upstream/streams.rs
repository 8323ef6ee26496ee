//! Counts the requests on an HTTP/2 connection. Past the site's limit, hyper would queue one,
//! and send it later than its clock says.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::Poll;

use hyper::client::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo};
use parking_lot::Mutex;

use super::{Stream, Upload};

type Connection = http2::Connection<TokioIo<Stream>, Upload, TokioExecutor>;

/// The connection's task and the pool.
const OTHER_HOLDERS: usize = 2;

/// Each request holds a clone.
#[derive(Clone)]
pub struct Streams(Arc<Mutex<Option<Connection>>>);

impl Streams {
    pub fn run(connection: Connection) -> Self {
        let streams = Self(Arc::new(Mutex::new(Some(connection))));
        let running = streams.clone();
        tokio::spawn(poll_fn(move |cx| {
            let mut connection = running.0.lock();
            connection.take_if(|it| Pin::new(it).poll(cx).is_ready());
            if connection.is_some() { Poll::Pending } else { Poll::Ready(()) }
        }));
        streams
    }

    pub fn has_one_free(&self) -> bool {
        let in_use = Arc::strong_count(&self.0).saturating_sub(OTHER_HOLDERS);
        self.0.lock().as_ref().is_some_and(|it| in_use < it.current_max_send_streams())
    }
}
