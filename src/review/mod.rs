//! Turns the journal into answers: the lost pages, a report, the evidence for one domain, one decision in full.

mod chart;
mod decision;
mod evidence;
mod gaps;
mod groups;
mod lost;
mod manifest;
mod query;
mod redirects;
mod refetches;
mod render;
mod report;
mod runs;
mod section;
mod spreadsheet;
mod tables;
mod traffic;
mod traps;
mod urls;

pub use chart::Chart;
pub use decision::RecordDetail;
pub use lost::Outcome;
pub use manifest::{ManifestFormat, TakenPage, read_manifest};
pub use query::{Access, Journals, LAST_RUN, Log, Query};
pub use render::{Format, STYLE, render};
pub use report::{Refused, Report};
pub use runs::{LostPages, StoredRun};
pub use section::Section;
pub use traffic::Volume;
pub use urls::UrlList;

#[cfg(test)]
mod tests;
