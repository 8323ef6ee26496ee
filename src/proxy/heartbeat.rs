//! Keeps a waiting HTTP/1.1 client from timing out.
//!
//! Most timeouts measure silence, and every answer begins with the same nine bytes. So those are
//! sent early, one at a time, and are then left out of the real answer. A 1xx would not do, since
//! requests and urllib take it for the answer.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::{Sleep, sleep_until};

use crate::gate::Forecast;

const PREFIX: &[u8] = b"HTTP/1.1 ";
/// Within httpx's default timeout of 5 s.
pub const SHORT_GAP: Duration = Duration::from_millis(4500);
/// Within the common timeout of 30 s.
const LONG_GAP: Duration = Duration::from_secs(28);
/// After this much silence, a byte goes out as the request is sent, so that the site has the whole timeout.
const MIN_SILENCE: Duration = Duration::from_secs(1);

/// The silence before the next byte, once `sent` have gone and the last went `elapsed` after arrival.
fn gap(sent: usize, elapsed: Duration, forecast: Forecast) -> Duration {
    let count = PREFIX.len() as u32;
    let left = count - sent as u32;
    if forecast.likely > SHORT_GAP * (count - 1) + LONG_GAP * 2 {
        // A short timeout cannot last that long whatever is done, so spread them out for the long ones.
        (forecast.at_most.saturating_sub(elapsed) / (left + 1)).clamp(SHORT_GAP, LONG_GAP)
    } else if left == 1 && forecast.likely > SHORT_GAP * (count + 1) {
        LONG_GAP
    } else {
        SHORT_GAP
    }
}

/// What a connection's request tells its `WithHeartbeat`.
#[derive(Default)]
pub struct Heartbeat(Mutex<Option<Wait>>);

#[derive(Clone, Copy)]
struct Wait {
    began: Instant,
    last_byte_at: Instant,
    forecast: Forecast,
    is_sent: bool,
}

impl Heartbeat {
    pub fn start(&self, began: Instant) {
        *self.0.lock() = Some(Wait {
            began,
            last_byte_at: began,
            forecast: Forecast::default(),
            is_sent: false,
        });
    }

    pub fn expect(&self, forecast: Forecast) {
        if let Some(wait) = &mut *self.0.lock() {
            *wait = Wait { forecast, is_sent: false, ..*wait };
        }
    }

    /// From here on any silence is the site's, which the client's timeout is there to notice.
    pub fn end(&self) {
        let mut wait = self.0.lock();
        *wait = wait
            .filter(|it| it.last_byte_at.elapsed() >= MIN_SILENCE)
            .map(|it| Wait { is_sent: true, ..it });
    }
}

pub struct WithHeartbeat<T> {
    pub io: T,
    heartbeat: Arc<Heartbeat>,
    /// How much of the next answer has gone already.
    sent: usize,
    timer: Option<Pin<Box<Sleep>>>,
}

impl<T: AsyncWrite + Unpin> WithHeartbeat<T> {
    pub fn new(io: T, heartbeat: Arc<Heartbeat>) -> Self {
        Self { io, heartbeat, sent: 0, timer: None }
    }

    /// Pending until the wait is over or the bytes are used up.
    fn poll_beat(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let mut shared = self.heartbeat.0.lock();
        while let Some(wait) = shared.as_mut().filter(|_| self.sent < PREFIX.len()) {
            if !wait.is_sent {
                let due = (wait.last_byte_at
                    + gap(self.sent, wait.last_byte_at - wait.began, wait.forecast))
                .into();
                let timer = self.timer.get_or_insert_with(|| Box::pin(sleep_until(due)));
                timer.as_mut().reset(due);
                ready!(timer.as_mut().poll(cx));
            }
            self.sent +=
                ready!(Pin::new(&mut self.io).poll_write(cx, &PREFIX[self.sent..=self.sent]))?;
            wait.last_byte_at = Instant::now();
            shared.take_if(|it| it.is_sent);
        }
        Poll::Ready(Ok(()))
    }
}

impl<T: AsyncRead + Unpin> AsyncRead for WithHeartbeat<T> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_read(cx, buf)
    }
}

impl<T: AsyncWrite + Unpin> AsyncWrite for WithHeartbeat<T> {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(buf)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        pieces: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        // The tail of the last answer may still be going out when the next request begins to wait.
        if pieces.first().is_some_and(|it| it.starts_with(PREFIX)) {
            *self.heartbeat.0.lock() = None;
            if self.sent > 0 {
                return Poll::Ready(Ok(std::mem::take(&mut self.sent)));
            }
        }
        Pin::new(&mut self.io).poll_write_vectored(cx, pieces)
    }

    fn is_write_vectored(&self) -> bool {
        self.io.is_write_vectored()
    }

    /// hyper calls this whenever it is woken, and only when it has nothing left to write.
    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let _is_over = self.poll_beat(cx)?;
        Pin::new(&mut self.io).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_shutdown(cx)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// When a client with this timeout gives up, in a wait that is forecast to last `likely` of 120 s.
    fn gives_up_at(timeout: u64, likely: u64) -> u64 {
        let [timeout, likely, at_most] = [timeout, likely, 120].map(Duration::from_secs);
        let mut last = Duration::ZERO;
        for sent in 0..PREFIX.len() {
            match gap(sent, last, Forecast { likely, at_most }) {
                gap if gap < timeout => last += gap,
                _ => break,
            }
        }
        (last + timeout).as_secs()
    }

    #[test]
    fn a_short_timeout_lasts_40_seconds_and_a_long_one_the_whole_wait() {
        for likely in 0..=120 {
            assert!(gives_up_at(30, likely) > likely, "{likely}");
            assert!(gives_up_at(5, likely) > 40 || likely > 92, "{likely}");
        }
    }
}
