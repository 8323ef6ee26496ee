//! Turns the journal into answers: a report, the evidence for one host, one decision in full.

mod chart;
mod decision;
mod evidence;
mod groups;
mod render;
mod report;
mod tables;

pub use chart::Chart;
pub use decision::RecordDetail;
pub use render::{Format, STYLE, render};
pub use report::Report;

#[cfg(test)]
mod tests;
