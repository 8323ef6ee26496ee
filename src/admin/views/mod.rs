//! What each view shows. One struct fills both the page's template and the API's JSON.

mod actions;
mod crawlers;
mod hosts;
mod overview;
mod refusals;

use std::fmt::Display;

use askama::Template;
use hyper::StatusCode;
use serde::Serialize;

pub use actions::{Check, check, resume, setup};
pub use crawlers::crawlers;
pub use hosts::hosts;
pub use overview::overview;
pub use refusals::{record, refusals};

pub const MENU: [(&str, &str); 6] = [
    ("/", "Overview"),
    ("/refusals", "Refusals"),
    ("/hosts", "Hosts"),
    ("/crawlers", "Crawlers"),
    ("/check", "Check"),
    ("/setup", "Set up"),
];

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
