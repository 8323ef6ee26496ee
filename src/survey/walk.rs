//! Goes through a site's sitemaps, and has the gate judge what they list.

use std::collections::{BTreeMap, HashSet, VecDeque};

use anyhow::{Result, anyhow};
use hyper::StatusCode;
use serde::Serialize;
use xxhash_rust::xxh3::xxh3_64;

use super::GateClient;
use super::client::Unsuccessful;
use super::sitemap::{Listed, MAX_BYTES, Sitemap};
use crate::gate::{BriefVerdict, SiteSummary};
use crate::target::{Origin, Target};
use crate::upstream::decoder;

const BATCH: usize = 4096;
const MAX_NESTING: usize = 5;
/// Each costs a fetch of its robots.txt.
const MAX_OTHER_ORIGINS: usize = 200;
const MAX_URLS_REMEMBERED: usize = 3_500_000;

#[derive(Debug, Default, Serialize)]
pub struct Walk {
    pub files: Vec<File>,
    /// Distinct ones.
    pub urls: u64,
    pub allowed: u64,
    /// How many URLs each rule or reason rules out.
    pub excluded_by: BTreeMap<String, u64>,
    /// By origin.
    pub other_hosts: BTreeMap<String, Share>,
    pub limits_reached: Vec<String>,
    #[serde(skip)]
    seen: foldhash::HashSet<u64>,
}

#[derive(Debug, Serialize)]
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

pub enum Progress<'a> {
    /// Before each fetch, with how many sitemaps are known to be left.
    Fetching(&'a str, usize),
    Allowed(&'a str),
    Read(&'a File),
}

/// The sitemaps still to read, each with its depth.
struct Pending {
    queue: VecDeque<(Result<Target, String>, usize)>,
    known: HashSet<String>,
    room: usize,
}

impl Walk {
    /// From the URL itself if it looks like a sitemap, else from robots.txt, else from the usual place.
    pub async fn of(
        client: &mut GateClient,
        site: &Target,
        summary: &SiteSummary,
        most_files: usize,
        mut tell: impl FnMut(Progress) -> Result<()>,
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

        let (mut walk, mut pending) = (
            Self::default(),
            Pending { queue: VecDeque::new(), known: HashSet::new(), room: most_files },
        );
        starts.iter().for_each(|url| {
            walk.enqueue(&mut pending, &Target::robots_txt(site.origin.clone()), url, 0)
        });
        while let Some((url, depth)) = pending.queue.pop_front() {
            let mut file = File {
                url: url.as_ref().map_or_else(String::clone, Target::masked),
                urls: 0,
                sitemaps: 0,
                problem: None,
            };
            tell(Progress::Fetching(&file.url, pending.queue.len()))?;
            let page = match url {
                Ok(url) => client.get(url, MAX_BYTES).await,
                Err(_) => Err(anyhow!("it is not an http or https URL")),
            };
            let problem = match page {
                Err(error)
                    if is_guess
                        && depth == 0
                        && matches!(
                            error.downcast_ref(),
                            Some(Unsuccessful(StatusCode::NOT_FOUND))
                        ) =>
                {
                    break;
                }
                Err(error) => Some(error),
                Ok(page) => {
                    let mut sitemap = decoder(&page.fields, &page.body, 2 * MAX_BYTES)
                        .map_err(Into::into)
                        .and_then(Sitemap::open);
                    let mut batch = Vec::new();
                    let problem = loop {
                        match sitemap
                            .as_mut()
                            .map_err(|error| anyhow!("{error:#}"))
                            .and_then(Sitemap::next)
                        {
                            Ok(Some(Listed::Page(url))) => {
                                file.urls += 1;
                                batch.extend(walk.admit(&site.origin, &page.url, url));
                            }
                            Ok(Some(Listed::Sitemap(url))) => {
                                file.sitemaps += 1;
                                walk.enqueue(&mut pending, &page.url, &url, depth + 1);
                            }
                            ended => break ended.err(),
                        }
                        if batch.len() >= BATCH {
                            walk.judge(client, std::mem::take(&mut batch), &mut tell).await?;
                        }
                    };
                    walk.judge(client, batch, &mut tell).await?;
                    page.is_cut
                        .then(|| anyhow!("the limit of {} MiB was reached", MAX_BYTES >> 20))
                        .or(problem)
                }
            };
            file.problem = problem.map(|error| format!("{error:#}"));
            tell(Progress::Read(&file))?;
            walk.files.push(file);
        }
        Ok(walk)
    }

    fn reach(&mut self, limit: String) {
        if !self.limits_reached.contains(&limit) {
            self.limits_reached.push(limit);
        }
    }

    fn enqueue(&mut self, pending: &mut Pending, from: &Target, reference: &str, depth: usize) {
        let url = from.join(reference.trim()).map_err(|_| reference.to_owned());
        let name = url.as_ref().map_or_else(String::clone, Target::to_string);
        if pending.known.contains(&name) {
            return;
        }
        if depth > MAX_NESTING {
            self.reach(format!("the limit of {MAX_NESTING} indexes inside each other was reached, and deeper ones were not read"));
        } else if pending.known.len() >= pending.room {
            self.reach(format!(
                "the limit of {} sitemaps was reached, and the rest were not read (--max-sitemaps)",
                pending.room
            ));
        } else {
            pending.known.insert(name);
            pending.queue.push_back((url, depth));
        }
    }

    /// The URL to judge, with its origin if that is another. `None` for a repeat, or one that cannot be.
    fn admit(
        &mut self,
        ours: &Origin,
        from: &Target,
        mut url: String,
    ) -> Option<(String, Option<String>)> {
        if url.starts_with('/') {
            url = from.join(&url).map_or(url, |it| it.to_string());
        }
        let hash = xxh3_64(url.as_bytes());
        if self.seen.len() >= MAX_URLS_REMEMBERED {
            self.reach(format!(
                "past {MAX_URLS_REMEMBERED} URLs, repeats are no longer all left out"
            ));
            (!self.seen.contains(&hash)).then_some(())?;
        } else {
            self.seen.insert(hash).then_some(())?;
        }
        self.urls += 1;
        // A line break in a URL would make two lines of a seed list, one of them unjudged.
        let is_sound = !url.contains(|c: char| {
            c.is_control() || matches!(c, '\u{fffd}' | '\u{2028}' | '\u{2029}')
        });
        if is_sound && url.strip_prefix(ours.as_str()).is_some_and(|path| path.starts_with('/')) {
            return Some((url, None));
        }
        let why_not = match Target::parse(&url).ok().filter(|_| is_sound).map(|it| it.origin) {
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
                self.reach(format!("the limit of {MAX_OTHER_ORIGINS} other hosts was reached, and URLs on further ones were left out"));
                "not judged"
            }
        };
        *self.excluded_by.entry(why_not.into()).or_default() += 1;
        None
    }

    async fn judge(
        &mut self,
        client: &mut GateClient,
        batch: Vec<(String, Option<String>)>,
        tell: &mut impl FnMut(Progress) -> Result<()>,
    ) -> Result<()> {
        let verdicts: Vec<BriefVerdict> =
            client.check_brief(batch.iter().map(|(url, _)| url.clone()).collect()).await?;
        for ((url, origin), verdict) in batch.iter().zip(verdicts) {
            match (verdict, origin) {
                (Some(why), None) => *self.excluded_by.entry(why).or_default() += 1,
                (Some(why), Some(origin)) => {
                    *self.excluded_by.entry(format!("{why} at {origin}")).or_default() += 1
                }
                (None, _) => {
                    self.allowed += 1;
                    origin
                        .as_ref()
                        .and_then(|it| self.other_hosts.get_mut(it))
                        .into_iter()
                        .for_each(|share| share.allowed += 1);
                    tell(Progress::Allowed(url))?;
                }
            }
        }
        Ok(())
    }

    pub fn most_excluding(&self) -> Vec<(&String, u64)> {
        let mut rules: Vec<_> =
            self.excluded_by.iter().map(|(rule, &count)| (rule, count)).collect();
        rules.sort_by_key(|&(_, count)| std::cmp::Reverse(count));
        rules
    }
}
