//! The simulated web. One server answers for every name.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use crate::support::{Seen, Site, respond};

pub const PAGES_BEFORE_BLOCK: usize = 10;
const API_LIMIT: usize = 10;
const API_WINDOW: u64 = 20;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Healthy,
    Twin,
    Blog,
    LongDelay,
    /// Its delay is an hour.
    Closed,
    Api,
    Slow,
    Blocking,
}

impl Kind {
    const ALL: [Self; 8] = [
        Self::Healthy,
        Self::Twin,
        Self::Blog,
        Self::LongDelay,
        Self::Closed,
        Self::Api,
        Self::Slow,
        Self::Blocking,
    ];

    pub fn names(self) -> Vec<String> {
        let numbered =
            |count, name: &str| (0..count).map(|it| name.replace('#', &format!("{it}"))).collect();
        match self {
            Self::Healthy => numbered(20, "shop#.test"),
            Self::Twin => vec!["twin.test".into(), "www.twin.test".into()],
            Self::Blog => numbered(30, "blog#.platform.test"),
            Self::LongDelay => numbered(5, "library#.test"),
            Self::Closed => vec!["archive.test".into()],
            Self::Api => vec!["api.test".into()],
            Self::Slow => vec!["forum.test".into()],
            Self::Blocking => vec!["guarded.test".into()],
        }
    }

    /// For each name, with the first page, which links to the rest.
    pub fn pages(self) -> usize {
        match self {
            Self::Healthy | Self::Closed | Self::Slow => 40,
            Self::Twin | Self::Blog => 5,
            Self::LongDelay => 3,
            Self::Api => 30,
            Self::Blocking => 100,
        }
    }

    pub fn crawl_delay(self) -> Option<Duration> {
        match self {
            Self::Twin => Some(5),
            Self::LongDelay => Some(30),
            Self::Closed => Some(3600),
            _ => None,
        }
        .map(Duration::from_secs)
    }
}

pub fn all_names() -> Vec<String> {
    Kind::ALL.into_iter().flat_map(Kind::names).collect()
}

/// A line of a site's own log.
#[derive(Clone)]
pub struct Line {
    pub at: Instant,
    pub kind: Kind,
    pub host: String,
    pub is_page: bool,
    pub status: u16,
    pub latency: Duration,
}

/// Answers by what is in the log so far, and adds to it.
pub fn serve(log: &'static Mutex<Vec<Line>>) -> Site {
    let began = Instant::now();
    let kinds: Vec<_> = Kind::ALL.map(|kind| (kind, kind.names())).into();
    Site::answering("http", move |seen: &Seen| {
        let host = seen.host().to_owned();
        let kind = kinds.iter().find(|(_, names)| names.contains(&host)).unwrap().0;
        let is_page = seen.path() != "/robots.txt";
        let mut line =
            Line { at: seen.at, kind, host, is_page, status: 200, latency: Duration::ZERO };
        let mut log = log.lock().unwrap();
        let since = |from: Instant| {
            log.iter().filter(|it| it.kind == kind && it.is_page && it.at >= from).count()
        };
        let mut fields = String::from("Content-Type: text/html");
        match kind {
            _ if !is_page => fields = "Content-Type: text/plain".into(),
            Kind::Api => {
                let second = (seen.at - began).as_secs();
                let used = since(began + Duration::from_secs(second - second % API_WINDOW)) + 1;
                let (left, reset) =
                    (API_LIMIT.saturating_sub(used), API_WINDOW - second % API_WINDOW);
                fields +=
                    &format!("\r\nX-RateLimit-Remaining: {left}\r\nX-RateLimit-Reset: {reset}");
                line.status = if used > API_LIMIT { 429 } else { 200 };
            }
            // Each request of the last ten seconds adds to its time.
            Kind::Slow => {
                line.latency =
                    Duration::from_millis(400) * since(seen.at - Duration::from_secs(10)) as u32
            }
            Kind::Blocking if since(began) >= PAGES_BEFORE_BLOCK => line.status = 403,
            _ => {}
        }
        log.push(line.clone());
        drop(log);
        std::thread::sleep(line.latency);
        let body = match (seen.path(), kind.crawl_delay()) {
            ("/", _) => {
                (1..kind.pages()).map(|page| format!("<a href='/{page}'>more</a>")).collect()
            }
            ("/robots.txt", Some(delay)) => {
                format!("User-agent: *\nCrawl-delay: {}", delay.as_secs())
            }
            _ => String::new(),
        };
        respond(&format!("{} Status\r\n{fields}", line.status), body)
    })
}
