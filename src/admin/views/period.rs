use jiff::Timestamp;
use serde::{Deserialize, Serialize};

pub const PERIODS: [(u32, &str); 5] =
    [(1, "Hour"), (24, "Day"), (168, "Week"), (720, "30 days"), (0, "All")];

/// The last so many hours. 0 is the whole journal.
#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(default)]
pub struct Period {
    pub hours: u32,
}

impl Default for Period {
    fn default() -> Self {
        Self { hours: 24 }
    }
}

impl Period {
    /// A day or more begins at a whole hour, which the journal's index can answer for.
    pub fn since(self) -> Option<Timestamp> {
        let second = Timestamp::now().as_second() - i64::from(self.hours) * 3600;
        let second = if self.hours < 24 { second } else { second - second % 3600 };
        Timestamp::from_second(second).ok().filter(|_| self.hours > 0 && second > 0)
    }

    pub fn in_words(self) -> String {
        let since = |it: Timestamp| it.strftime("Since %F %R UTC").to_string();
        self.since().map_or("As far back as the journal goes".into(), since)
    }
}
