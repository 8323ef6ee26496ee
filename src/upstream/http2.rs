//! An HTTP/2 connection to a site.
//!
//! hyper runs one as two tasks, which write a request some time after it is handed over. The pacer
//! must know when that is, so a request polls both itself before its clock is stamped.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use hyper::client::conn::http2;
use hyper_util::rt::{TokioIo, TokioTimer};
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::http1::MAX_RESPONSE_HEADER_BYTES;
use super::{Stream, Upload};

const PING_EVERY: Duration = Duration::from_secs(30);
/// The background task and the pool.
const OTHER_HOLDERS: usize = 2;

type Task = BoxFuture<'static, ()>;

/// Each request holds a clone.
#[derive(Clone)]
pub struct Http2 {
    pub sender: http2::SendRequest<Upload>,
    tasks: Arc<Mutex<Tasks>>,
}

/// Each is `None` once it has ended.
struct Tasks {
    /// Turns requests into frames.
    dispatcher: Option<http2::Connection<TokioIo<Stream>, Upload, Executor>>,
    /// Reads and writes the socket.
    io: Option<Task>,
    /// Always the background task's waker, so that it is woken even if a request polled last.
    waker: Waker,
}

/// Hands back the first task, which is the one for the socket, and spawns the rest.
#[derive(Clone)]
struct Executor(Arc<Mutex<Option<oneshot::Sender<Task>>>>);

impl<F: Future<Output = ()> + Send + 'static> hyper::rt::Executor<F> for Executor {
    fn execute(&self, task: F) {
        match self.0.lock().take() {
            Some(first) => drop(first.send(task.boxed())),
            None => drop(tokio::spawn(task)),
        }
    }
}

impl Tasks {
    fn poll(&mut self) -> Poll<()> {
        let cx = &mut Context::from_waker(&self.waker);
        if self.dispatcher.as_mut().is_some_and(|it| it.poll_unpin(cx).is_ready()) {
            self.dispatcher = None;
        }
        if self.io.as_mut().is_some_and(|it| it.poll_unpin(cx).is_ready()) {
            self.io = None;
        }
        if self.dispatcher.is_none() && self.io.is_none() { Poll::Ready(()) } else { Poll::Pending }
    }
}

impl Http2 {
    pub async fn handshake(stream: Stream) -> hyper::Result<Self> {
        let (first, mut io) = oneshot::channel();
        let (sender, dispatcher) = http2::Builder::new(Executor(Arc::new(Mutex::new(Some(first)))))
            .timer(TokioTimer::new())
            .keep_alive_interval(PING_EVERY)
            .max_header_list_size(MAX_RESPONSE_HEADER_BYTES)
            .handshake(TokioIo::new(stream))
            .await?;
        let io = io.try_recv().ok();
        let tasks = Tasks { dispatcher: Some(dispatcher), io, waker: Waker::noop().clone() };
        let tasks = Arc::new(Mutex::new(tasks));
        let background = tasks.clone();
        tokio::spawn(poll_fn(move |cx| {
            let mut tasks = background.lock();
            tasks.waker.clone_from(cx.waker());
            tasks.poll()
        }));
        Ok(Self { sender, tasks })
    }

    /// Writes the requests that have been handed to `sender`.
    pub fn flush(&self) {
        _ = self.tasks.lock().poll();
    }

    pub fn streams_in_use(&self) -> usize {
        Arc::strong_count(&self.tasks).saturating_sub(OTHER_HOLDERS)
    }

    /// Past the site's limit, hyper would queue a request and send it later than its clock says.
    pub fn has_free_stream(&self) -> bool {
        let limit = self.tasks.lock().dispatcher.as_ref().map(|it| it.current_max_send_streams());
        limit.is_some_and(|limit| self.streams_in_use() < limit)
    }
}

#[cfg(test)]
#[tokio::test]
async fn a_request_is_on_the_wire_when_flush_returns() {
    use tokio::io::AsyncReadExt;

    let (ours, mut site) = tokio::io::duplex(4096);
    let mut connection = Http2::handshake(Box::new(ours)).await.unwrap();
    let mut received = || site.read(&mut [0; 4096]).now_or_never().map_or(0, Result::unwrap);
    connection.flush();
    assert!(received() > 0, "the preface");
    let request = hyper::Request::get("https://a.test/").body(Upload::empty()).unwrap();
    let _response = connection.sender.send_request(request);
    assert_eq!(received(), 0, "hyper alone writes nothing yet");
    connection.flush();
    assert!(received() > 0);
}
