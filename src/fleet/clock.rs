//! Notices the server's clock being set forward, which would make every gap seem over. Pure.

use std::time::{Duration, Instant};

/// More than two clocks drift between one call and the next.
const TOLERANCE: Duration = Duration::from_millis(5);

/// The server's time at some moment between `sent` and `answered`.
#[derive(Clone, Copy)]
pub struct Reading {
    pub time: Duration,
    pub sent: Instant,
    pub answered: Instant,
}

impl Reading {
    /// A slow reply only widens the allowed range, so it is never taken for a leap.
    pub fn has_leapt_since(&self, earlier: &Self) -> bool {
        let most_passed = self.answered.saturating_duration_since(earlier.sent);
        self.time > earlier.time + most_passed + TOLERANCE
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_leap_is_more_time_than_can_have_passed() {
        let start = Instant::now();
        let ms = Duration::from_millis;
        let reading = |time, sent, answered| Reading {
            time: ms(time),
            sent: start + ms(sent),
            answered: start + ms(answered),
        };
        let later = [
            reading(9100, 100, 101),
            reading(9900, 100, 901),
            reading(9200, 100, 101),
            reading(0, 100, 101),
        ];
        let leaps = later.map(|it| it.has_leapt_since(&reading(9000, 0, 1)));
        assert_eq!(leaps, [false, false, true, false]);
    }
}
