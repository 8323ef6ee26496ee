//! What each view shows. One struct fills both the page's template and the API's JSON.

mod actions;
mod check;
mod crawlers;
mod host;
mod hosts;
mod overview;
mod period;
mod refusals;
mod runs;
mod setup;

use std::fmt::Display;
use std::time::Duration;

use askama::Template;
use hyper::StatusCode;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::{Deserialize, Serialize};

pub use actions::{confirm, deny, lift, resume};
pub use check::check;
pub use crawlers::crawlers;
pub use host::{host, owners_report};
pub use hosts::hosts;
pub use overview::overview;
pub use refusals::{record, refusals};
pub use runs::{lost_urls, run, runs};
pub use setup::setup;

use crate::util::text::format_duration;

pub const MENU: [(&str, &str); 7] = [
    ("/", "Overview"),
    ("/runs", "Runs"),
    ("/refusals", "Refusals"),
    ("/hosts", "Hosts"),
    ("/crawlers", "Crawlers"),
    ("/check", "Check"),
    ("/setup", "Set up"),
];

/// The rows of each table in a report.
const ROWS_SHOWN: usize = 200;

#[derive(Deserialize)]
pub struct NoParams {}

pub struct Download {
    pub name: String,
    pub content_type: &'static str,
    pub content: Vec<u8>,
}

pub fn host_path(host: &str) -> String {
    const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'.').remove(b'-').remove(b'_');
    format!("/hosts/{}", utf8_percent_encode(host, ESCAPED))
}

fn seconds(seconds: &f64) -> String {
    format_duration(Duration::from_secs_f64(if *seconds < 10.0 {
        *seconds
    } else {
        seconds.round()
    }))
}

/// Runs work that reads files, off the thread that serves requests.
async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> anyhow::Result<T> + Send + 'static,
) -> Result<T, Problem> {
    Ok(tokio::task::spawn_blocking(work).await??)
}

/// Sets the menu entry that is highlighted on a view's page.
macro_rules! menu_entry {
    ($view:ty, $path:literal) => {
        impl $view {
            const MENU_ENTRY: &str = $path;
        }
    };
}
use menu_entry;

#[derive(Template, Serialize)]
#[template(path = "admin/problem.html")]
pub struct Problem {
    #[serde(skip)]
    pub status: StatusCode,
    error: String,
}
menu_entry!(Problem, "");

impl Problem {
    pub fn bad(error: impl Display) -> Self {
        Self { status: StatusCode::BAD_REQUEST, error: error.to_string() }
    }

    pub fn not_found(error: &str) -> Self {
        Self { status: StatusCode::NOT_FOUND, error: error.into() }
    }
}

impl<E: Into<anyhow::Error>> From<E> for Problem {
    fn from(error: E) -> Self {
        Self { status: StatusCode::INTERNAL_SERVER_ERROR, error: format!("{:#}", error.into()) }
    }
}
