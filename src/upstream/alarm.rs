//! A timer for a deadline that keeps being put off.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::time::{Instant, Sleep, sleep_until};

/// It is moved on only when it rings too early, so most requests set no timer.
#[derive(Default)]
pub struct Alarm(Option<Pin<Box<Sleep>>>);

impl Alarm {
    pub fn poll_until(&mut self, deadline: Instant, cx: &mut Context<'_>) -> Poll<()> {
        let sleep = self.0.get_or_insert_with(|| Box::pin(sleep_until(deadline)));
        if sleep.deadline() < deadline {
            ready!(sleep.as_mut().poll(cx));
        }
        if sleep.deadline() != deadline {
            sleep.as_mut().reset(deadline);
        }
        sleep.as_mut().poll(cx)
    }
}

#[cfg(test)]
mod tests {
    use std::future::poll_fn;
    use std::time::Duration;

    use futures_util::FutureExt;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn it_rings_at_the_last_deadline_whether_that_is_sooner_or_later() {
        for seconds in [[10, 60], [60, 10]] {
            let mut alarm = Alarm::default();
            let [first, last] = seconds.map(|it| Instant::now() + Duration::from_secs(it));
            assert_eq!(poll_fn(|cx| alarm.poll_until(first, cx)).now_or_never(), None);
            poll_fn(|cx| alarm.poll_until(last, cx)).await;
            assert_eq!(Instant::now(), last);
        }
    }
}
