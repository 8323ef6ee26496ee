//! Counts over time as stacked bars, drawn in SVG with no script.

use std::time::Duration;

use askama::Template;
use jiff::Timestamp;

use crate::util::text::{format_duration, grouped};

#[derive(Template)]
#[template(path = "chart.html")]
pub struct Chart {
    title: &'static str,
    /// The names of the series, which are also their classes in the style sheet.
    series: &'static [&'static str],
    bars: Vec<(Timestamp, Vec<u64>)>,
    step: Duration,
    top: u64,
}

impl askama::filters::HtmlSafe for Chart {}

/// In hundredths of the chart's height, from its top.
struct Block {
    class: &'static str,
    y: f64,
    height: f64,
}

impl Chart {
    pub fn new(
        title: &'static str,
        series: &'static [&'static str],
        start: Timestamp,
        step: Duration,
        count: usize,
        points: impl Iterator<Item = (Timestamp, Vec<u64>)>,
    ) -> Self {
        let starts =
            (0..count as u32).map(|at| start.checked_add(step * at).unwrap_or(Timestamp::MAX));
        let mut bars: Vec<_> = starts.map(|start| (start, vec![0; series.len()])).collect();
        for (time, values) in points {
            if let Some(at) = bars.partition_point(|(start, _)| *start <= time).checked_sub(1) {
                bars[at].1.iter_mut().zip(values).for_each(|(sum, value)| *sum += value);
            }
        }
        let highest = bars.iter().map(|(_, values)| values.iter().sum()).max().unwrap_or(0);
        let round_numbers =
            (0..18).flat_map(|power| [2, 4, 6, 8, 10].map(|digit| digit * 10u64.pow(power)));
        let top = round_numbers.into_iter().find(|&top| top >= highest).unwrap_or(highest);
        Self { title, series, bars, step, top }
    }

    fn blocks(&self, values: &[u64]) -> Vec<Block> {
        let mut y = 100.0;
        let block = |(&class, &value): (&&'static str, &u64)| {
            let height = value as f64 * 100.0 / self.top as f64;
            y -= height;
            (value > 0).then_some(Block { class, y, height })
        };
        self.series.iter().zip(values).filter_map(block).collect()
    }

    fn time_at(&self, bar: usize) -> String {
        self.label(self.bars[bar].0)
    }

    /// The last bar may not be over yet.
    fn end(&self) -> String {
        let last = self.bars[self.bars.len() - 1].0;
        self.label(last.checked_add(self.step).unwrap_or(last).min(Timestamp::now()))
    }

    fn label(&self, time: Timestamp) -> String {
        let is_long = self.step * self.bars.len() as u32 >= Duration::from_hours(24);
        time.strftime(if is_long { "%b %-d %H:%M" } else { "%H:%M" }).to_string()
    }

    fn in_words(&self, values: &[u64]) -> String {
        let part = |(name, &value)| format!("{} {name}", grouped(value));
        self.series.iter().zip(values).map(part).collect::<Vec<_>>().join(", ")
    }

    fn totals(&self) -> Vec<u64> {
        let total = |at: usize| self.bars.iter().map(|(_, values)| values[at]).sum();
        (0..self.series.len()).map(total).collect()
    }
}
