//! An HTTP/1 connection to a site or an upstream proxy.

use std::io;
use std::io::ErrorKind::{BrokenPipe, ConnectionReset};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use hyper::client::conn::http1::{Builder, Connection, SendRequest};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::{Stream, Upload};

const MAX_RESPONSE_HEADERS: usize = 1000;
pub const MAX_RESPONSE_HEADER_BYTES: u32 = 256 << 10;

/// The parser is as lenient as real sites need.
pub async fn handshake(
    stream: Stream,
) -> hyper::Result<(SendRequest<Upload>, Connection<TokioIo<HalfClosable>, Upload>)> {
    Builder::new()
        // A request is mostly its head alone, for which a plain write is quicker.
        .writev(false)
        .preserve_header_case(true)
        .title_case_headers(true)
        .allow_spaces_after_header_name_in_responses(true)
        .allow_obsolete_multiline_headers_in_responses(true)
        .ignore_invalid_headers_in_responses(true)
        .max_headers(MAX_RESPONSE_HEADERS)
        .max_header_size(MAX_RESPONSE_HEADER_BYTES as usize)
        .handshake(TokioIo::new(HalfClosable { stream, was_reset: false }))
        .await
}

/// A site may answer an upload early, and close. hyper would stop at the failed write, and never
/// read that answer. So such writes are dropped, and the reading side tells how the connection ended.
pub struct HalfClosable {
    stream: Stream,
    /// The system reports a reset only once, and the reading side must not take it for a clean end.
    was_reset: bool,
}

impl HalfClosable {
    fn unless_closed<T>(&mut self, written: io::Result<T>, otherwise: T) -> Poll<io::Result<T>> {
        let kind = written.as_ref().err().map(io::Error::kind);
        self.was_reset |= kind == Some(ConnectionReset);
        Poll::Ready(if matches!(kind, Some(BrokenPipe | ConnectionReset)) {
            Ok(otherwise)
        } else {
            written
        })
    }
}

impl AsyncRead for HalfClosable {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buf.filled().len();
        ready!(Pin::new(&mut self.stream).poll_read(cx, buf))?;
        let is_cut = self.was_reset && buf.filled().len() == before;
        Poll::Ready(if is_cut { Err(ConnectionReset.into()) } else { Ok(()) })
    }
}

impl AsyncWrite for HalfClosable {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        let written = ready!(Pin::new(&mut self.stream).poll_write(cx, buf));
        self.unless_closed(written, buf.len())
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let flushed = ready!(Pin::new(&mut self.stream).poll_flush(cx));
        self.unless_closed(flushed, ())
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
