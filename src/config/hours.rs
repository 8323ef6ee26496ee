//! A daily window on a site's own clock.

use std::fmt;
use std::str::FromStr;

use jiff::Timestamp;
use jiff::civil::Time;
use jiff::tz::TimeZone;

#[derive(Debug, Clone)]
pub struct Hours {
    from: Time,
    to: Time,
    pub zone: TimeZone,
}

super::values::serde_as_text!(Hours);

impl Hours {
    /// When the window next opens, or `None` while it is open.
    pub fn closed_until(&self, now: Timestamp) -> Option<Timestamp> {
        if self.is_open(now) {
            return None;
        }
        // It opens when the clock reads `from`, which may happen twice on the day that clocks
        // go back, or when a clock change jumps into the window.
        let today = self.zone.to_datetime(now).date();
        let readings = today.series(jiff::Span::new().days(1)).take(4).flat_map(|day| {
            let reading = || self.zone.to_ambiguous_timestamp(day.to_datetime(self.from));
            [reading().earlier(), reading().later()]
        });
        let jump = self.zone.following(now).next().map(|change| change.timestamp());
        let opening = readings.flatten().chain(jump).filter(|&at| at > now && self.is_open(at));
        Some(opening.min().unwrap_or(Timestamp::MAX))
    }

    /// In hours, on a day with no clock change.
    pub fn length(&self) -> f64 {
        let hours = self.from.duration_until(self.to).as_secs_f64() / 3600.0;
        if hours > 0.0 { hours } else { hours + 24.0 }
    }

    fn is_open(&self, at: Timestamp) -> bool {
        let time = self.zone.to_datetime(at).time();
        let after_start = self.from <= time;
        let before_end = time < self.to;
        if self.from < self.to { after_start && before_end } else { after_start || before_end }
    }
}

impl FromStr for Hours {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let wrong = || {
            format!(
                "`{text}` is not a window with a time zone: write it like \"01:00-06:00 Europe/Berlin\""
            )
        };
        let time = |text: &str| match text.trim() {
            "24:00" => Ok(Time::midnight()),
            text => Time::strptime("%H:%M", text).map_err(|_| wrong()),
        };
        let (from, rest) = text.split_once(['-', '–']).ok_or_else(wrong)?;
        let (to, zone) = rest.trim().split_once(' ').ok_or_else(wrong)?;
        let zone = zone.trim();
        let hours = Self {
            from: time(from)?,
            to: time(to)?,
            zone: TimeZone::get(zone).map_err(|_| {
                format!("`{zone}` is not a time zone: use a name like \"Europe/Berlin\" or \"UTC\"")
            })?,
        };
        if hours.from == hours.to && to != "24:00" {
            let message = "the window ends when it starts: for the whole day, write 00:00-24:00";
            return Err(message.into());
        }
        Ok(hours)
    }
}

impl fmt::Display for Hours {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [from, to] = [self.from, self.to].map(|time| time.strftime("%H:%M").to_string());
        let to = if to == "00:00" { "24:00" } else { &to };
        write!(f, "{from}-{to} {}", self.zone.iana_name().unwrap_or("UTC"))
    }
}

pub fn end_of_day(zone: &TimeZone, now: Timestamp) -> Timestamp {
    let tomorrow = zone.to_datetime(now).date().tomorrow();
    tomorrow.and_then(|day| zone.to_timestamp(day.into())).unwrap_or(Timestamp::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn windows_follow_the_local_clock() {
        for (hours, now, opens) in [
            ("01:00-06:00 Europe/Berlin", "2027-01-10T00:00Z", None),
            ("01:00-06:00 Europe/Berlin", "2027-01-10T05:00Z", Some("2027-01-11T00:00Z")),
            ("22:00 - 4:00 utc", "2027-01-10T03:59Z", None),
            ("22:00-04:00 UTC", "2027-01-10T23:00Z", None),
            ("22:00-04:00 UTC", "2027-01-10T12:00Z", Some("2027-01-10T22:00Z")),
            ("00:00-24:00 Asia/Tokyo", "2027-01-10T12:00Z", None),
            // On 28 March, Berlin goes from 02:00 straight to 03:00.
            ("02:30-06:00 Europe/Berlin", "2027-03-28T00:30Z", Some("2027-03-28T01:00Z")),
            ("02:15-02:45 Europe/Berlin", "2027-03-28T00:30Z", Some("2027-03-29T00:15Z")),
            // On 31 October, it has 02:00 to 03:00 twice.
            ("02:15-02:45 Europe/Berlin", "2027-10-31T00:50Z", Some("2027-10-31T01:15Z")),
            ("01:00-02:30 Europe/Berlin", "2027-10-31T00:45Z", Some("2027-10-31T01:00Z")),
        ] {
            let found = hours.parse::<Hours>().unwrap().closed_until(now.parse().unwrap());
            assert_eq!(found, opens.map(|at| at.parse().unwrap()), "{hours} at {now}");
        }
    }
}
