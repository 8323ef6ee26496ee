use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use askama::Template;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::refusals::Latest;
use super::{Problem, place};
use crate::admin::Admin;
use crate::journal::Filter;
use crate::pacing::Load;
use crate::review::Chart;
use crate::store::Traffic;
use crate::util::text::{grouped, size};

const PERIODS: [(u32, &str); 3] = [(1, "Hour"), (24, "Day"), (168, "Week")];
const BARS: usize = 60;
const REFUSALS_SHOWN: usize = 8;

#[derive(Deserialize)]
pub struct Asked {
    hours: Option<u32>,
}

#[derive(Template, Serialize)]
#[template(path = "admin/overview.html")]
pub struct Overview {
    hours: u32,
    #[serde(flatten)]
    total: Traffic,
    #[serde(flatten)]
    load: Load,
    warnings: Vec<String>,
    /// Those that had any traffic.
    minutes: Vec<Minute>,
    refusals: Latest,
    #[serde(skip)]
    start: Timestamp,
}
place!(Overview, "/");

#[derive(Serialize)]
struct Minute {
    start: Timestamp,
    #[serde(flatten)]
    traffic: Traffic,
}

pub async fn overview(admin: Arc<Admin>, asked: Asked) -> Result<Overview, Problem> {
    let (gate, hours) = (&admin.gate, asked.hours.unwrap_or(1).clamp(1, 24 * 90));
    // A bar is as many minutes as the period is hours, and starts at a round time so that it stays put.
    let step = i64::from(hours);
    let first_minute = (Timestamp::now().as_second() / 60 / step + 1 - BARS as i64) * step;
    let time = |minute: i64| Timestamp::from_second(minute * 60).unwrap_or_default();
    gate.store_traffic();
    let minute = |(minute, traffic)| Minute { start: time(minute), traffic };
    let minutes: Vec<_> =
        gate.store.traffic_since(first_minute).await?.into_iter().map(minute).collect();

    let mut warnings = admin.obstacles();
    warnings.extend(
        gate.journal
            .health
            .is_failing
            .load(Relaxed)
            .then(|| "The journal cannot be written. Records wait in memory.".into()),
    );
    warnings.extend(
        gate.settings_error
            .lock()
            .as_ref()
            .map(|it| format!("The old settings are still in force. {it}")),
    );
    Ok(Overview {
        hours,
        total: minutes.iter().map(|it| it.traffic).sum(),
        load: gate.pacer.load(),
        warnings,
        minutes,
        refusals: Latest::read(&admin, Filter::default(), REFUSALS_SHOWN).await?,
        start: time(first_minute),
    })
}

impl Overview {
    fn tiles(&self) -> [(&str, String); 8] {
        let (Load { waiting, in_flight, paused, .. }, total) = (&self.load, &self.total);
        [
            ("Allowed", grouped(total.allowed)),
            ("Refused", grouped(total.refused)),
            ("Failed", grouped(total.failed)),
            ("Requests spared", grouped(total.hits)),
            ("Bytes spared", size(total.spared_bytes)),
            ("Waiting now", grouped(*waiting)),
            ("In flight", grouped(*in_flight)),
            ("Hosts paused", grouped(*paused)),
        ]
    }

    fn charts(&self) -> [Chart; 2] {
        let chart = |title, series, values: fn(&Traffic) -> Vec<u64>| {
            let points = self.minutes.iter().map(|minute| (minute.start, values(&minute.traffic)));
            Chart::new(
                title,
                series,
                self.start,
                Duration::from_mins(self.hours.into()),
                BARS,
                points,
            )
        };
        [
            chart("Traffic", &["sent", "cached"], |it| {
                vec![it.allowed.saturating_sub(it.hits), it.hits]
            }),
            chart("Refusals", &["refused", "failed"], |it| vec![it.refused, it.failed]),
        ]
    }
}
