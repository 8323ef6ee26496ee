//! Goes through a site's sitemaps, and has the gate judge what they list.

use std::collections::{BTreeMap, HashSet, VecDeque};

use anyhow::{Result, anyhow};
use hyper::StatusCode;
use serde::Serialize;
use xxhash_rust::xxh3::xxh3_64;

use super::GateClient;
use super::client::{Page, Unsuccessful};
use super::sitemap::{Listed, MAX_BYTES, Sitemap};
use crate::gate::SiteSummary;
use crate::target::{Origin, Target};
use crate::upstream::Codings;

const BATCH: usize = 4096;
const MAX_NESTING: usize = 5;
/// Each costs a fetch of its robots.txt.
const MAX_OTHER_ORIGINS: usize = 200;
const MAX_URLS_REMEMBERED: usize = 3_500_000;

#[derive(Debug, Default, Serialize)]
pub struct Walk {
    pub files: Vec<File>,
    /// The number of distinct URLs.
    pub urls: u64,
    pub allowed: u64,
    /// How many URLs each rule or reason rules out.
    pub excluded_by: BTreeMap<String, u64>,
    /// By origin.
    pub other_hosts: BTreeMap<String, Share>,
    pub limits_reached: Vec<String>,
    #[serde(skip)]
    seen: foldhash::HashSet<u64>,
    /// The sitemaps still to read, each with its depth. An `Err` holds text that is not a URL.
    #[serde(skip)]
    queue: VecDeque<(Result<Target, String>, usize)>,
    /// Every sitemap that was ever queued.
    #[serde(skip)]
    queued: HashSet<String>,
    #[serde(skip)]
    max_files: usize,
}

#[derive(Debug, Default, Serialize)]
pub struct File {
    pub url: String,
    pub urls: u64,
    pub sitemaps: u64,
    pub problem: Option<String>,
}

#[derive(Debug, Default, Serialize)]
pub struct Share {
    pub urls: u64,
    pub allowed: u64,
}

/// A URL to judge, and its origin if that is not the site's.
type Candidate = (String, Option<String>);

pub enum Progress<'a> {
    /// Before each fetch, with how many sitemaps are known to be left.
    Fetching(&'a str, usize),
    Allowed(&'a str),
    Read(&'a File),
}

impl Walk {
    /// Starts from `site` if it looks like a sitemap, else from robots.txt, else from /sitemap.xml.
    pub async fn of(
        client: &mut GateClient,
        site: &Target,
        summary: &SiteSummary,
        max_files: usize,
        mut on_progress: impl FnMut(Progress) -> Result<()>,
    ) -> Result<Self> {
        let path = site.path_and_query().path().to_lowercase();
        let is_sitemap = !site.is_robots_txt()
            && (path.contains("sitemap")
                || [".xml", ".gz", ".txt"].iter().any(|it| path.ends_with(it)));
        let is_guess = !is_sitemap && summary.robots.sitemaps.is_empty();
        let starts = if is_sitemap {
            vec![site.to_string()]
        } else if is_guess {
            vec!["/sitemap.xml".into()]
        } else {
            summary.robots.sitemaps.clone()
        };

        let mut walk = Self { max_files, ..Self::default() };
        let robots_txt = Target::robots_txt(site.origin.clone());
        starts.iter().for_each(|url| walk.enqueue(&robots_txt, url, 0));
        while let Some((url, depth)) = walk.queue.pop_front() {
            let name = url.as_ref().map_or_else(String::clone, Target::masked);
            on_progress(Progress::Fetching(&name, walk.queue.len()))?;
            let page = match url {
                Ok(url) => client.get(url, MAX_BYTES).await,
                Err(_) => Err(anyhow!("it is not an http or https URL")),
            };
            let status = page.as_ref().err().and_then(|error| error.downcast_ref());
            if is_guess && depth == 0 && matches!(status, Some(Unsuccessful(StatusCode::NOT_FOUND)))
            {
                break;
            }
            let file = match page {
                Ok(page) => walk.read(client, &site.origin, &page, depth, &mut on_progress).await?,
                Err(error) => File { problem: Some(format!("{error:#}")), ..File::default() },
            };
            let file = File { url: name, ..file };
            on_progress(Progress::Read(&file))?;
            walk.files.push(file);
        }
        Ok(walk)
    }

    /// Judges the pages that one sitemap lists, and queues the sitemaps that it lists.
    async fn read(
        &mut self,
        client: &mut GateClient,
        ours: &Origin,
        page: &Page,
        depth: usize,
        on_progress: &mut impl FnMut(Progress) -> Result<()>,
    ) -> Result<File> {
        let body = Codings::of(&page.headers).decoder(&page.body, 2 * MAX_BYTES);
        let mut sitemap = body.map_err(Into::into).and_then(Sitemap::open);
        let mut file = File::default();
        let mut batch = Vec::new();
        file.problem = loop {
            let opened = sitemap.as_mut().map_err(|error| anyhow!("{error:#}"));
            match opened.and_then(Sitemap::next) {
                Ok(Some(Listed::Page(url))) => {
                    file.urls += 1;
                    batch.extend(self.admit(ours, &page.url, url));
                }
                Ok(Some(Listed::Sitemap(url))) => {
                    file.sitemaps += 1;
                    self.enqueue(&page.url, &url, depth + 1);
                }
                ended => break ended.err().map(|error| format!("{error:#}")),
            }
            if batch.len() >= BATCH {
                self.judge(client, std::mem::take(&mut batch), on_progress).await?;
            }
        };
        self.judge(client, batch, on_progress).await?;
        if page.is_truncated {
            file.problem = Some(format!("the limit of {} MiB was reached", MAX_BYTES >> 20));
        }
        Ok(file)
    }

    fn note_limit(&mut self, limit: String) {
        if !self.limits_reached.contains(&limit) {
            self.limits_reached.push(limit);
        }
    }

    fn enqueue(&mut self, from: &Target, reference: &str, depth: usize) {
        let url = from.join(reference.trim()).map_err(|_| reference.to_owned());
        let name = url.as_ref().map_or_else(String::clone, Target::to_string);
        if self.queued.contains(&name) {
            return;
        }
        if depth > MAX_NESTING {
            self.note_limit(format!("the limit of {MAX_NESTING} indexes inside each other was reached, and deeper ones were not read"));
        } else if self.queued.len() >= self.max_files {
            self.note_limit(format!(
                "the limit of {} sitemaps was reached, and the rest were not read (--max-sitemaps)",
                self.max_files
            ));
        } else {
            self.queued.insert(name);
            self.queue.push_back((url, depth));
        }
    }

    /// Counts a listed URL. Returns `None` if it is a repeat or cannot be used.
    fn admit(&mut self, ours: &Origin, from: &Target, mut url: String) -> Option<Candidate> {
        if url.starts_with('/') {
            url = from.join(&url).map_or(url, |it| it.to_string());
        }
        let hash = xxh3_64(url.as_bytes());
        let is_new = if self.seen.len() < MAX_URLS_REMEMBERED {
            self.seen.insert(hash)
        } else {
            self.note_limit(format!(
                "past {MAX_URLS_REMEMBERED} URLs, repeats are no longer all left out"
            ));
            !self.seen.contains(&hash)
        };
        if !is_new {
            return None;
        }
        self.urls += 1;
        // A line break would print as two URLs, and the second would not have been judged.
        let is_unsafe =
            |c: char| c.is_control() || matches!(c, '\u{fffd}' | '\u{2028}' | '\u{2029}');
        let is_clean = !url.contains(is_unsafe);
        if is_clean && url.strip_prefix(ours.as_str()).is_some_and(|path| path.starts_with('/')) {
            return Some((url, None));
        }
        let why_not = match Target::parse(&url).ok().filter(|_| is_clean).map(|it| it.origin) {
            None => "not a URL",
            Some(origin) if origin == *ours => return Some((url, None)),
            Some(origin)
                if self.other_hosts.len() < MAX_OTHER_ORIGINS
                    || self.other_hosts.contains_key(origin.as_str()) =>
            {
                self.other_hosts.entry(origin.to_string()).or_default().urls += 1;
                return Some((url, Some(origin.to_string())));
            }
            Some(_) => {
                self.note_limit(format!("the limit of {MAX_OTHER_ORIGINS} other hosts was reached, and URLs on further ones were left out"));
                "not judged"
            }
        };
        *self.excluded_by.entry(why_not.into()).or_default() += 1;
        None
    }

    async fn judge(
        &mut self,
        client: &mut GateClient,
        batch: Vec<Candidate>,
        on_progress: &mut impl FnMut(Progress) -> Result<()>,
    ) -> Result<()> {
        let verdicts =
            client.check_brief(batch.iter().map(|(url, _)| url.clone()).collect()).await?;
        for ((url, origin), verdict) in batch.into_iter().zip(verdicts) {
            if let Some(mut why) = verdict {
                why.extend(origin.map(|origin| format!(" at {origin}")));
                *self.excluded_by.entry(why).or_default() += 1;
                continue;
            }
            self.allowed += 1;
            if let Some(share) = origin.and_then(|it| self.other_hosts.get_mut(&it)) {
                share.allowed += 1;
            }
            on_progress(Progress::Allowed(&url))?;
        }
        Ok(())
    }

    /// `excluded_by`, with the largest count first.
    pub fn top_exclusions(&self) -> Vec<(&String, u64)> {
        let mut rules: Vec<_> = self.excluded_by.iter().map(|(rule, &n)| (rule, n)).collect();
        rules.sort_by_key(|&(_, count)| std::cmp::Reverse(count));
        rules
    }
}
