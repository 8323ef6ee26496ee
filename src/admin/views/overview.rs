use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use askama::Template;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::refusals::Latest;
use super::{Problem, menu_entry, seconds};
use crate::admin::Admin;
use crate::gate::Held;
use crate::journal::Filter;
use crate::pacing::{HostState, Load};
use crate::review::Chart;
use crate::store::Traffic;
use crate::upstream::Denial;
use crate::util::text::{grouped, size};

const PERIODS: [(u32, &str); 3] = [(1, "Hour"), (24, "Day"), (168, "Week")];
const BARS: usize = 60;
const REFUSALS_SHOWN: usize = 8;

#[derive(Deserialize)]
pub struct Params {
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
    /// The longest waits first.
    held: Vec<Held>,
    pauses: BTreeMap<String, HostState>,
    denials: Vec<Denial>,
    #[serde(skip)]
    flags: String,
    /// Only minutes with traffic.
    minutes: Vec<Minute>,
    refusals: Latest,
    #[serde(skip)]
    start: Timestamp,
}
menu_entry!(Overview, "/");

#[derive(Serialize)]
struct Minute {
    start: Timestamp,
    #[serde(flatten)]
    traffic: Traffic,
}

pub async fn overview(admin: Arc<Admin>, params: Params) -> Result<Overview, Problem> {
    let gate = &admin.gate;
    let hours = params.hours.unwrap_or(1).clamp(1, 24 * 90);
    // Each of the 60 bars covers `hours` minutes. Bars start at round times, so a refresh does not shift them.
    let step = i64::from(hours);
    let first_minute = (Timestamp::now().as_second() / 60 / step + 1 - BARS as i64) * step;
    let time = |minute: i64| Timestamp::from_second(minute * 60).unwrap_or_default();
    gate.store_traffic();
    let minute = |(minute, traffic)| Minute { start: time(minute), traffic };
    let minutes: Vec<_> =
        gate.store.traffic_since(first_minute).await?.into_iter().map(minute).collect();

    let mut warnings = admin.readiness_problems();
    if gate.journal.health.is_failing.load(Relaxed) {
        warnings.push("The journal cannot be written. Records wait in memory.".into());
    }
    if let Some(error) = &*gate.settings_error.lock() {
        warnings.push(format!("The old settings are still in force. {error}"));
    }
    let (held, mut load) = (gate.held(), gate.pacer.load());
    load.waiting = held.iter().map(|it| it.count).sum();
    Ok(Overview {
        hours,
        total: minutes.iter().map(|it| it.traffic).sum(),
        pauses: std::mem::take(&mut load.pauses).into_iter().collect(),
        load,
        held,
        denials: gate.denials(),
        flags: admin.flags_for(None),
        warnings,
        minutes,
        refusals: Latest::read(&admin, Filter::default(), REFUSALS_SHOWN).await?,
        start: time(first_minute),
    })
}

impl Overview {
    fn tiles(&self) -> [(&str, String); 8] {
        [
            ("Allowed", grouped(self.total.allowed)),
            ("Refused", grouped(self.total.refused)),
            ("Failed", grouped(self.total.failed)),
            ("Requests spared", grouped(self.total.hits)),
            ("Bytes spared", size(self.total.spared_bytes)),
            ("Waiting now", grouped(self.load.waiting)),
            ("In flight", grouped(self.load.in_flight)),
            ("Hosts paused", grouped(self.load.paused)),
        ]
    }

    fn charts(&self) -> [Chart; 2] {
        let chart = |title, series, values: fn(&Traffic) -> Vec<u64>| {
            let points = self.minutes.iter().map(|minute| (minute.start, values(&minute.traffic)));
            let step = Duration::from_mins(self.hours.into());
            Chart::new(title, series, self.start, step, BARS, points)
        };
        let traffic = |it: &Traffic| vec![it.allowed.saturating_sub(it.hits), it.hits];
        [
            chart("Traffic", &["sent", "cached"], traffic),
            chart("Refusals", &["refused", "failed"], |it| vec![it.refused, it.failed]),
        ]
    }
}
