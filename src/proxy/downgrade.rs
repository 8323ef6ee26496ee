//! Moves a client to HTTP/1.1 when hyper cannot parse its HTTP/2 request, as with a raw `"` in a query.
//!
//! hyper resets such a stream, and keeps nothing of it. So its PROTOCOL_ERROR becomes HTTP_1_1_REQUIRED
//! on the way out. curl then asks again over HTTP/1.1, where `bad_url` can say what is wrong.

use std::io::{self, IoSlice};
use std::ops::Range;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use h2::Reason;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::{Sleep, sleep};

use super::bad_url::poll_write_all;
use super::client::{ClientConnection, ClientRequest, bad_request};

/// curl overlooks a reset that it reads together with a GOAWAY, so that comes later.
const GOAWAY_DELAY: Duration = Duration::from_millis(500);
const FRAME_HEAD: usize = 9;
const RST_STREAM: u8 = 3;
const GOAWAY: u8 = 7;

/// Each frame that starts in `pieces`, after the first `skip` bytes: its place, and what its piece holds of it.
///
/// h2 hands over a frame's head, and the whole of a control frame, in one piece.
fn frames<'a>(
    pieces: &'a [IoSlice],
    skip: usize,
) -> impl Iterator<Item = (Range<usize>, &'a [u8])> {
    let (mut next, mut passed, mut pieces) = (skip, 0, pieces);
    std::iter::from_fn(move || {
        while let Some(piece) = pieces.first().filter(|it| passed + it.len() <= next) {
            (passed, pieces) = (passed + piece.len(), &pieces[1..]);
        }
        let bytes = &pieces.first()?[next - passed..];
        let &[high, middle, low] = bytes.first_chunk()?;
        let length = FRAME_HEAD + u32::from_be_bytes([0, high, middle, low]) as usize;
        next += length;
        Some((next - length..next, &bytes[..length.min(bytes.len())]))
    })
}

/// What to send in place of a frame that says PROTOCOL_ERROR (RFC 9113 6.4, 6.8).
fn replacement(frame: &[u8]) -> Option<Vec<u8>> {
    let word = |at: usize| Some(u32::from_be_bytes(*frame.get(at..)?.first_chunk()?));
    let (stream, code) = match *frame.get(3)? {
        RST_STREAM => (word(5)?, word(FRAME_HEAD)?),
        // Bytes that are not UTF-8 end the connection. They were in the stream after the last good one.
        GOAWAY => ((word(FRAME_HEAD)? + 1) | 1, word(FRAME_HEAD + 4)?),
        _ => return None,
    };
    let [stream, required] = [stream, Reason::HTTP_1_1_REQUIRED.into()].map(u32::to_be_bytes);
    (Reason::from(code) == Reason::PROTOCOL_ERROR)
        .then(|| [&[0, 0, 4, RST_STREAM, 0][..], &stream, &required].concat())
}

pub struct Downgrade<T> {
    io: T,
    client: Arc<ClientConnection>,
    /// How much of the last frame is still to be written.
    frame_left: usize,
    /// What is left to write in place of the next frame.
    replacement: Option<Bytes>,
    goaway: Option<(Pin<Box<Sleep>>, Bytes)>,
}

impl<T> Downgrade<T> {
    pub fn new(io: T, client: Arc<ClientConnection>) -> Self {
        Self { io, client, frame_left: 0, replacement: None, goaway: None }
    }

    fn report(&self) {
        let cause = "the HTTP/2 request is malformed, perhaps by a raw byte in its URL, \
                     so the client was told to use HTTP/1.1";
        ClientRequest::unparsed(self.client.clone(), bad_request(cause));
    }
}

impl<T: AsyncRead + Unpin> AsyncRead for Downgrade<T> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_read(cx, buf)
    }
}

impl<T: AsyncWrite + Unpin> AsyncWrite for Downgrade<T> {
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
        // The error may be an upload's, which has reached the site and must not be sent again.
        let may_repeat = || !this.client.parsing.has_uploaded.load(Relaxed);
        let error = frames(pieces, this.frame_left).find_map(|(place, frame)| {
            Some((place, frame, replacement(frame).filter(|_| may_repeat())?))
        });
        let written = match error {
            Some((place, frame, bytes)) if place.start == 0 => {
                let rest = this.replacement.get_or_insert(bytes.into());
                ready!(poll_write_all(&mut this.io, cx, rest))?;
                this.replacement = None;
                if frame[3] == GOAWAY {
                    this.goaway = Some((Box::pin(sleep(GOAWAY_DELAY)), frame.to_vec().into()));
                }
                this.report();
                place.end
            }
            Some((place, ..)) => {
                let first = pieces.iter().find(|it| !it.is_empty()).expect("a frame was found");
                ready!(
                    Pin::new(&mut this.io).poll_write(cx, &first[..place.start.min(first.len())])
                )?
            }
            None => ready!(Pin::new(&mut this.io).poll_write_vectored(cx, pieces))?,
        };
        let begun = frames(pieces, this.frame_left).take_while(|(place, _)| place.start < written);
        this.frame_left = begun.last().map_or(this.frame_left, |(place, _)| place.end) - written;
        Poll::Ready(Ok(written))
    }

    fn is_write_vectored(&self) -> bool {
        self.io.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if let Self { io, goaway: Some((delay, frame)), .. } = &mut *self {
            ready!(delay.as_mut().poll(cx));
            ready!(poll_write_all(io, cx, frame))?;
        }
        Pin::new(&mut self.io).poll_shutdown(cx)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_frame_that_says_protocol_error_is_replaced() {
        let frame = |kind, payload: &[u8]| {
            [&[0, 0, payload.len() as u8, kind, 0, 0, 0, 0, 3], payload].concat()
        };
        let [reset, cancel, required] = [1, 8, 13].map(|code| frame(RST_STREAM, &[0, 0, 0, code]));
        let (data, goaway) = (frame(0, &reset), frame(GOAWAY, &[0, 0, 0, 1, 0, 0, 0, 1]));
        let rest = [&cancel[..], &reset, &goaway].concat();
        let pieces =
            [b"end of a frame", &data[..FRAME_HEAD], &data[FRAME_HEAD..], &rest].map(IoSlice::new);
        let found: Vec<_> = frames(&pieces, pieces[0].len()).map(|it| replacement(it.1)).collect();
        assert_eq!(found, [None, None, Some(required.clone()), Some(required)]);
    }
}
