//! A client's socket, which gives up on a client that has stopped reading.

use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures_util::FutureExt;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, Interest, ReadBuf};
use tokio::net::TcpStream;
use tokio::time::{Sleep, timeout};

const SMALL_WRITE: usize = 4096;
const MAX_LINGER: Duration = Duration::from_secs(30);
const MAX_SILENT_LINGER: Duration = Duration::from_secs(2);

type Polled<T> = Poll<io::Result<T>>;

/// Enough for most ClientHellos and requests.
const PEEK_BYTES: usize = 4096;

/// What a connection's requests tell its socket.
#[derive(Default)]
pub struct SocketFlags {
    /// Set while a request waits. hyper misses a hang-up behind unparsed bytes, so the socket then looks for one.
    pub is_waiting: AtomicBool,
    /// Close with RST, so that an HTTP/1.0 client sees that the body was cut short.
    pub must_reset: AtomicBool,
    /// The client has sent a body, of which some may still be on its way.
    pub has_uploaded: AtomicBool,
    /// Set by `flushed`, and cleared once all that hyper holds has been written.
    wants_flush: AtomicBool,
}

impl SocketFlags {
    /// Only the connection's own task may await this, as that is the one which is woken.
    pub async fn flushed(&self) {
        self.wants_flush.store(true, Relaxed);
        poll_fn(|_| if self.wants_flush.load(Relaxed) { Poll::Pending } else { Poll::Ready(()) })
            .await
    }
}

pub struct Socket {
    stream: TcpStream,
    /// What `peek` has taken from the stream, which is read first.
    unread: Vec<u8>,
    write_timeout: Duration,
    flags: Arc<SocketFlags>,
    /// While writes make no progress.
    stalled: Option<Pin<Box<Sleep>>>,
}

impl Socket {
    pub fn new(stream: TcpStream, write_timeout: Duration, flags: Arc<SocketFlags>) -> Self {
        Self { stream, unread: Vec::new(), write_timeout, flags, stalled: None }
    }

    /// At least `count` of the next bytes, which stay unread.
    pub async fn peek(&mut self, count: usize) -> io::Result<&[u8]> {
        while self.unread.len() < count {
            self.unread.reserve(PEEK_BYTES);
            if self.stream.read_buf(&mut self.unread).await? == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
        Ok(&self.unread)
    }

    fn watch(&mut self, cx: &mut Context<'_>, written: Polled<usize>) -> Polled<usize> {
        if written.is_ready() {
            self.stalled = None;
            return written;
        }
        let stalled =
            self.stalled.get_or_insert_with(|| Box::pin(tokio::time::sleep(self.write_timeout)));
        ready!(stalled.as_mut().poll(cx));
        Poll::Ready(Err(io::ErrorKind::TimedOut.into()))
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        if self.flags.must_reset.load(Relaxed) {
            _ = self.stream.set_zero_linger();
        } else if self.flags.has_uploaded.load(Relaxed)
            && let Ok(copy) = self.stream.as_fd().try_clone_to_owned()
        {
            tokio::spawn(timeout(MAX_LINGER, linger(copy.into())));
        }
    }
}

/// Reads what is left of an upload. Closing with bytes unread would reset the connection, and most
/// clients read their answer only once they have sent everything.
async fn linger(stream: std::net::TcpStream) -> io::Result<()> {
    stream.shutdown(Shutdown::Write)?;
    let (mut stream, mut unread) = (TcpStream::from_std(stream)?, vec![0; 16 << 10]);
    while timeout(MAX_SILENT_LINGER, stream.read(&mut unread)).await?? > 0 {}
    Ok(())
}

impl AsyncRead for Socket {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context, buf: &mut ReadBuf) -> Polled<()> {
        if self.unread.is_empty() {
            return Pin::new(&mut self.stream).poll_read(cx, buf);
        }
        let count = self.unread.len().min(buf.remaining());
        buf.put_slice(&self.unread[..count]);
        self.unread = self.unread[count..].to_vec();
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Socket {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context, buf: &[u8]) -> Polled<usize> {
        let written = Pin::new(&mut self.stream).poll_write(cx, buf);
        self.watch(cx, written)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        pieces: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        // For a small response, a copy costs less than the kernel's longer way for a vectored write.
        if let length @ ..=SMALL_WRITE = pieces.iter().map(|piece| piece.len()).sum() {
            let mut joined = Vec::with_capacity(length);
            pieces.iter().for_each(|piece| joined.extend_from_slice(piece));
            return self.poll_write(cx, &joined);
        }
        let written = Pin::new(&mut self.stream).poll_write_vectored(cx, pieces);
        self.watch(cx, written)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let has_hung_up = || {
            let readiness = self.stream.ready(Interest::READABLE).now_or_never();
            matches!(readiness, Some(Ok(it)) if it.is_read_closed())
        };
        // hyper calls this whenever it is woken.
        let is_waiting = self.flags.is_waiting.load(Relaxed);
        if is_waiting && self.stream.poll_read_ready(cx).is_ready() && has_hung_up() {
            return Poll::Ready(Err(io::ErrorKind::ConnectionAborted.into()));
        }
        if self.flags.wants_flush.load(Relaxed) {
            self.flags.wants_flush.store(false, Relaxed);
            cx.waker().wake_by_ref();
        }
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
