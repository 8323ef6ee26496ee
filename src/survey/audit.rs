//! Gathers the checklist for one site.

use anyhow::Result;
use encoding_rs::{Encoding, UTF_8};
use html5gum::Token;
use hyper::header::{CONTENT_TYPE, HeaderMap};
use serde::Serialize;

use super::links::{self, Link};
use super::{GateClient, Progress, Walk};
use crate::gate::{PaceSummary, SiteSummary};
use crate::http::headers;
use crate::signals::{HTML_BYTES, in_fields, in_html, tokens};
use crate::target::Target;
use crate::upstream::Codings;

/// Large, because the links to find are usually in the footer.
const HOME_PAGE_BYTES: usize = 8 << 20;

pub const QUESTIONS: [&str; 4] = [
    "Do the site's terms of service allow this crawl, and this use?",
    "Is there an official API, a feed or a data licence to use instead?",
    "Do the pages need a login, and what was agreed to get one?",
    "Do the pages hold personal data, and on what basis would you keep it?",
];

#[derive(Debug, Serialize)]
pub struct Audit {
    pub site: String,
    #[serde(flatten)]
    pub summary: SiteSummary,
    pub sitemaps: Walk,
    /// For the allowed URLs on this site, at the pace in force.
    pub crawl_seconds: f64,
    /// Why the home page could not be read, if it could not.
    pub home_page_problem: Option<String>,
    pub links: Vec<Link>,
    /// What only a person can settle.
    pub questions: [&'static str; 4],
}

impl Audit {
    pub async fn of(
        client: &mut GateClient,
        site: &str,
        max_sitemaps: usize,
        mut on_progress: impl FnMut(Progress) -> Result<()>,
    ) -> Result<Self> {
        on_progress(Progress::Fetching(&format!("the robots.txt of {site}"), 0))?;
        let (url, mut summary) = client.find(site, true).await?;
        let root = Target::new(url.origin.clone(), None)?;
        on_progress(Progress::Fetching(&root.to_string(), 0))?;
        let mut links = Vec::new();
        let mut home_page_problem = None;
        match client.get(root, HOME_PAGE_BYTES).await {
            Ok(page) => {
                let html = Codings::of(&page.headers).decode_start(&page.body, HOME_PAGE_BYTES);
                let agent = summary.identity.agent.as_deref();
                summary.signals.extend(in_fields(&page.headers, agent));
                summary.signals.extend(in_html(&html[..html.len().min(HTML_BYTES)], agent));
                let text = declared_encoding(&page.headers, &html).decode(&html).0;
                links = links::worth_reading(&page.url, &text);
            }
            Err(error) => home_page_problem = Some(format!("{error:#}")),
        }
        let sitemaps = Walk::of(client, &url, &summary, max_sitemaps, on_progress).await?;
        let elsewhere: u64 = sitemaps.other_hosts.values().map(|it| it.allowed).sum();
        Ok(Self {
            site: url.origin.to_string(),
            crawl_seconds: crawl_seconds(sitemaps.allowed - elsewhere, &summary.pace),
            summary,
            sitemaps,
            home_page_problem,
            links,
            questions: QUESTIONS,
        })
    }
}

/// The charset in `Content-Type`, else in a `<meta>` tag, else UTF-8.
fn declared_encoding(headers: &HeaderMap, html: &[u8]) -> &'static Encoding {
    let in_content_type = |value: &str| {
        let value = value.to_ascii_lowercase();
        let label = value.split_once("charset=")?.1.split(';').next()?;
        Encoding::for_label(label.trim_matches(['"', ' ']).as_bytes())
    };
    let in_meta = |token| match token {
        Token::StartTag(tag) if tag.name.as_slice() == b"meta" => {
            // A tag that reads as ASCII is not in UTF-16, so `output_encoding` makes that UTF-8.
            Some(Encoding::for_label(tag.attributes.get(&b"charset"[..])?)?.output_encoding())
        }
        _ => None,
    };
    let in_header = headers::text(headers, CONTENT_TYPE).and_then(in_content_type);
    in_header.or_else(|| tokens(&String::from_utf8_lossy(html)).find_map(in_meta)).unwrap_or(UTF_8)
}

/// If the site's hours or daily limit cap the pages per day, each full batch takes a whole day.
fn crawl_seconds(pages: u64, pace: &PaceSummary) -> f64 {
    let in_hours = (pace.hours_per_day * 3600.0 / pace.delay).floor().max(1.0);
    let per_day = pace.daily_limit.map_or(in_hours, |limit| in_hours.min(limit.into()));
    if pace.hours_per_day >= 24.0 && per_day == in_hours || pages as f64 <= per_day {
        return pages as f64 * pace.delay;
    }
    let full_days = ((pages - 1) as f64 / per_day).floor();
    full_days * 86_400.0 + (pages as f64 - full_days * per_day) * pace.delay
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hours_and_a_daily_limit_stretch_a_crawl() {
        for (delay, hours_per_day, daily_limit, seconds) in [
            (2.0, 24.0, None, 10_000.0),
            (0.0, 24.0, None, 0.0),
            (2.0, 1.0, None, 2.0 * 86_400.0 + 2800.0),
            (2.0, 24.0, Some(1000), 4.0 * 86_400.0 + 2000.0),
        ] {
            let pace = PaceSummary { delay, hours_per_day, daily_limit };
            assert_eq!(crawl_seconds(5000, &pace), seconds);
        }
    }
}
