//! hyper's HTTP/1 client, which a connection borrows for one exchange.
//!
//! A polite crawl has thousands of connections that sit out a delay, and few that are in use.
//! hyper's state takes some 20 KiB, so an idle connection keeps only its stream, and the busy ones
//! share a few speakers that stay in the processor's cache.

use std::cell::RefCell;
use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, Waker};

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use hyper::client::conn::http1;
use hyper::upgrade::Upgraded;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf};

use super::alarm::Alarm;
use super::{Stream, Upload};

const MAX_RESPONSE_HEADERS: usize = 1000;
pub const MAX_RESPONSE_HEADER_BYTES: u32 = 256 << 10;

/// As lenient as real sites need.
pub fn http1() -> http1::Builder {
    let mut builder = http1::Builder::new();
    builder
        // A request is mostly its head alone, for which a plain write is quicker.
        .writev(false)
        .preserve_header_case(true)
        .title_case_headers(true)
        .allow_spaces_after_header_name_in_responses(true)
        .allow_obsolete_multiline_headers_in_responses(true)
        .ignore_invalid_headers_in_responses(true)
        .max_headers(MAX_RESPONSE_HEADERS)
        .max_header_size(MAX_RESPONSE_HEADER_BYTES as usize);
    builder
}

thread_local! {
    /// The stream that a speaker is being driven on. hyper wants to own what it reads, and this
    /// lends it one without a lock.
    static LENT: RefCell<Option<Stream>> = const { RefCell::new(None) };
}

pub struct Speaker {
    pub sender: http1::SendRequest<Upload>,
    /// It has no task of its own. `None` once it has ended.
    connection: Option<BoxFuture<'static, hyper::Result<()>>>,
    pub alarm: Alarm,
    /// After an answer in HTTP/1.0, hyper would speak that to every later site.
    pub is_downgraded: bool,
}

impl Speaker {
    pub fn new() -> Box<Self> {
        let (sender, connection) = http1()
            .handshake(TokioIo::new(Plug))
            .now_or_never()
            .and_then(Result::ok)
            .expect("HTTP/1 has no handshake to wait for or to fail");
        Box::new(Self {
            sender,
            connection: Some(Box::pin(connection.with_upgrades())),
            alarm: Alarm::default(),
            is_downgraded: false,
        })
    }

    /// The connection's error reaches the request or the body that it concerns.
    pub fn drive(&mut self, stream: &mut Option<Stream>, cx: &mut Context<'_>) {
        let mut swap = || LENT.with_borrow_mut(|lent| std::mem::swap(lent, stream));
        swap();
        self.connection.take_if(|connection| connection.as_mut().poll(cx).is_ready());
        swap();
    }

    /// Whether the exchange is over, with none of it left in hyper. If not, neither this nor its
    /// stream may be used again.
    pub fn has_ended_cleanly(&mut self) -> bool {
        // With no stream, bytes left to read or to write end it. So none reaches another site.
        self.drive(&mut None, &mut Context::from_waker(Waker::noop()));
        self.connection.is_some() && self.sender.is_ready()
    }
}

/// The stream after a 101, beginning with what hyper has read of it already.
pub fn switched(upgraded: Upgraded, stream: Stream) -> Option<Stream> {
    // Copied, as it is a slice of the whole read buffer.
    let read = upgraded.downcast::<TokioIo<Plug>>().ok()?.read_buf.to_vec();
    let (reader, writer) = tokio::io::split(stream);
    Some(Box::new(tokio::io::join(io::Cursor::new(read).chain(reader), writer)))
}

/// The stream that is lent. With none, nothing arrives and a write fails.
struct Plug;

impl Plug {
    fn poll<T>(
        &self,
        unplugged: Poll<io::Result<T>>,
        poll: impl FnOnce(Pin<&mut Stream>) -> Poll<io::Result<T>>,
    ) -> Poll<io::Result<T>> {
        LENT.with_borrow_mut(|lent| lent.as_mut().map(Pin::new).map_or(unplugged, poll))
    }
}

impl AsyncRead for Plug {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.poll(Poll::Pending, |stream| stream.poll_read(cx, buf))
    }
}

impl AsyncWrite for Plug {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll(Poll::Ready(Err(io::ErrorKind::NotConnected.into())), |it| it.poll_write(cx, buf))
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll(Poll::Ready(Ok(())), |stream| stream.poll_flush(cx))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll(Poll::Ready(Ok(())), |stream| stream.poll_shutdown(cx))
    }
}

#[cfg(test)]
mod tests {
    use hyper::Request;
    use tokio::io::AsyncWriteExt;

    use super::*;

    #[tokio::test]
    async fn a_request_that_was_answered_before_it_was_all_written_is_not_a_clean_end() {
        for (room, is_clean) in [(1000, true), (50, false)] {
            let (ours, mut site) = tokio::io::duplex(room);
            let (mut speaker, mut stream) = (Speaker::new(), Some(Box::new(ours) as Stream));
            let request = Request::get("/").header("cookie", "x".repeat(100));
            let response = speaker.sender.send_request(request.body(Upload::empty()).unwrap());
            let cx = &mut Context::from_waker(Waker::noop());
            speaker.drive(&mut stream, cx);
            site.write_all(b"HTTP/1.1 204 None\r\n\r\n").await.unwrap();
            speaker.drive(&mut stream, cx);
            assert_eq!(response.now_or_never().unwrap().unwrap().status(), 204);
            assert_eq!(speaker.has_ended_cleanly(), is_clean);
        }
    }
}
