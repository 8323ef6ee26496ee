//! Explains a URL that hyper will not parse. hyper answers one with an empty 400, and keeps nothing
//! of it. So the request line is noted on its way in, and that 400 is replaced on its way out.

use std::io::{self, IoSlice, Write};
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use hyper::{HeaderMap, Method, Request, Uri, Version};
use percent_encoding::percent_encode;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::client::{ClientConnection, ClientRequest, bad_request};
use crate::target::NOT_ON_THE_WIRE;

const HYPERS_400: &[u8] = b"HTTP/1.1 400 ";
const MAX_LINE_BYTES: usize = 33 << 10;

/// What a connection's requests tell its `ExplainBadUrl` or its `Downgrade`.
#[derive(Default)]
pub struct Parsing {
    /// Set from when hyper has parsed a request until its answer begins.
    pub has_request: AtomicBool,
    /// Set once a bad URL has been answered and recorded.
    pub is_explained: AtomicBool,
    /// Set once an HTTP/2 request has had a body.
    pub has_uploaded: AtomicBool,
}

pub struct ExplainBadUrl<T> {
    pub io: T,
    /// Weak, because after an upgrade this outlives it.
    client: Weak<ClientConnection>,
    /// The first line that has come since the last answer began.
    line: Vec<u8>,
    /// What is left to write in place of hyper's answer.
    answer: Option<Bytes>,
}

impl<T> ExplainBadUrl<T> {
    pub fn new(io: T, client: &Arc<ClientConnection>) -> Self {
        Self { io, client: Arc::downgrade(client), line: Vec::new(), answer: None }
    }

    /// Records the request and makes its answer, if the URL is at fault and encoding would mend it.
    fn explain(&self, client: &Arc<ClientConnection>) -> Option<Bytes> {
        let line = self.line.trim_ascii();
        let (first, last) = (memchr::memchr(b' ', line)?, memchr::memrchr(b' ', line)?);
        let sent = line.get(first + 1..last).filter(|_| line[last..].starts_with(b" HTTP/1."))?;
        let encoded = percent_encode(sent, NOT_ON_THE_WIRE).to_string();
        let is_parsable = str::from_utf8(sent).is_ok_and(|it| it.parse::<Uri>().is_ok());
        let method = Method::from_bytes(&line[..first]).ok().filter(|_| !is_parsable)?;
        let (head, ()) = Request::builder().method(method).uri(encoded).body(()).ok()?.into_parts();

        let mut context =
            ClientRequest::new(client.clone(), Some(head.method.clone()), Version::HTTP_11);
        let target = client.target(&head);
        context.set_url(target.map_or_else(|_| client.tunnel_url(), |it| it.masked()));
        _ = context.identify(&HeaderMap::new());
        // A quote is at fault only in a query, so any other cause comes first.
        let raw = sent.iter().find(|byte| b"<>` ".contains(byte) || byte.is_ascii_control());
        let cause = match raw
            .or(str::from_utf8(sent).is_ok().then_some(&b'"'))
            .filter(|it| sent.contains(it))
        {
            Some(&byte) => format!(
                "the URL holds a raw {:?}, which must be written as %{byte:02X}",
                char::from(byte)
            ),
            None => "the URL holds raw bytes that are not UTF-8, which must each be written as %XX"
                .into(),
        };
        let refusal = bad_request(cause)
            .advise("Percent-encode the URL in the scraper, as it is shown above.");
        let (head, body) = context.refuse(refusal, &head.headers).into_parts();
        let mut answer = format!(
            "HTTP/1.1 {}\r\nconnection: close\r\ncontent-length: {}\r\n",
            head.status,
            body.text().len()
        )
        .into_bytes();
        for (name, value) in &head.headers {
            writeln!(answer, "{name}: {}\r", value.to_str().ok()?).ok()?;
        }
        client.parsing.is_explained.store(true, Relaxed);
        Some([&answer, &b"\r\n"[..], body.text()].concat().into())
    }
}

impl<T: AsyncRead + Unpin> AsyncRead for ExplainBadUrl<T> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buf.filled().len();
        ready!(Pin::new(&mut self.io).poll_read(cx, buf))?;
        if !self.line.ends_with(b"\n") && self.line.len() < MAX_LINE_BYTES {
            let read = &buf.filled()[before..];
            self.line.extend(&read[..memchr::memchr(b'\n', read).map_or(read.len(), |at| at + 1)]);
        }
        Poll::Ready(Ok(()))
    }
}

impl<T: AsyncWrite + Unpin> AsyncWrite for ExplainBadUrl<T> {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(buf)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        pieces: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let this = self.get_mut();
        let start = pieces.first().map_or(&[][..], |it| it);
        if start.starts_with(b"HTTP/1.")
            && !start.starts_with(b"HTTP/1.1 100 ")
            && this.answer.is_none()
            && let Some(client) = this.client.upgrade()
        {
            let has_request = client.parsing.has_request.swap(false, Relaxed);
            if !has_request && start.starts_with(HYPERS_400) {
                this.answer = this.explain(&client);
            }
            this.line.clear();
        }
        let Some(answer) = &mut this.answer else {
            return Pin::new(&mut this.io).poll_write_vectored(cx, pieces);
        };
        ready!(poll_write_all(&mut this.io, cx, answer))?;
        Poll::Ready(Ok(pieces.iter().map(|it| it.len()).sum()))
    }

    fn is_write_vectored(&self) -> bool {
        self.io.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_shutdown(cx)
    }
}

/// Takes what it has written off the front of `bytes`.
pub fn poll_write_all(
    io: &mut (impl AsyncWrite + Unpin),
    cx: &mut Context<'_>,
    bytes: &mut Bytes,
) -> Poll<io::Result<()>> {
    while !bytes.is_empty() {
        match ready!(Pin::new(&mut *io).poll_write(cx, bytes))? {
            0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
            written => bytes.advance(written),
        }
    }
    Poll::Ready(Ok(()))
}
