//! The one definition of a lost page: a URL that a crawler wanted, and never obtained.

use std::collections::BTreeSet;
use std::hash::BuildHasher;
use std::io::{self, BufRead, BufReader, BufWriter, Read, Seek, Write};

use foldhash::HashMap;
use tempfile::SpooledTempFile;

use super::redirects::Redirects;
use crate::http::refusal::Reason;
use crate::journal::{Decision, Record};
use crate::policy::Exception;

/// Past this, what has been seen waits in a temporary file.
const MAX_BYTES_IN_MEMORY: usize = 4 << 20;

/// What one record means for its URL.
#[derive(Debug, PartialEq)]
pub enum Outcome {
    /// The crawler has the page, or knows that there is none.
    Obtained,
    /// Another try might get it.
    Failed,
    /// Policy or the site has said no, so an earlier failure no longer matters.
    Answered,
    /// As good as an answer, unless it is part of a loop.
    Redirected,
    /// It was no request for a page.
    Unrelated,
}

impl Outcome {
    pub fn of(record: &Record) -> Self {
        use Reason::*;
        if record.is_own_fetch()
            || !record.is_request()
            || record.method.is_empty()
            || !record.url.starts_with("http")
            || record.path_and_query() == "/robots.txt"
            || record.dropped_asset
            || record.metadata_only
            || record.exception.contains(Exception::PassThrough.name())
        {
            return Self::Unrelated;
        }
        // Report mode sends a request whatever the reason against it.
        let reason = record.reason.filter(|_| record.decision != Decision::WouldDeny);
        match (reason, record.status) {
            (Some(AuthRequired | ClientNotAllowed | NotCached), _) => Self::Unrelated,
            (
                Some(
                    RobotsDisallow | UsageReserved | SiteDenied | OutOfScope | SiteUnreviewed
                    | PrivateAddress,
                ),
                _,
            ) => Self::Answered,
            // Clients often leave these unread.
            (None | Some(Abandoned), Some(101 | 304 | 404 | 410)) if record.blocked.is_empty() => {
                Self::Obtained
            }
            (None | Some(Abandoned), Some(300..400)) if record.blocked.is_empty() => {
                Self::Redirected
            }
            (Some(_), _) | (_, None | Some(403 | 408 | 429 | 500..)) => Self::Failed,
            _ if !record.blocked.is_empty() || record.cut => Self::Failed,
            (_, Some(..300)) => Self::Obtained,
            _ => Self::Answered,
        }
    }
}

/// Why a record `Failed`: the gate's reason, or what the site answered.
pub fn cause_of_loss(record: &Record) -> String {
    match (record.reason.filter(|_| record.decision != Decision::WouldDeny), record.status) {
        _ if record.blocked.starts_with("challenge") => "site_challenge".into(),
        _ if Outcome::of(record) == Outcome::Redirected => "redirect_loop".into(),
        (None | Some(Reason::Abandoned), Some(status @ 402..)) => format!("site_{status}"),
        (reason, _) => reason.unwrap_or(Reason::Abandoned).name().into(),
    }
}

/// Says which requests are for the same page.
struct Pages {
    /// A run is one crawler, even if its clients have different names.
    is_one_run: bool,
}

impl Pages {
    fn with(&self, record: &Record, method: &str, request_hash: Option<u32>) -> u64 {
        let crawler = Some(&record.crawler).filter(|_| !self.is_one_run);
        foldhash::quality::FixedState::default().hash_one((
            crawler,
            method,
            &record.url,
            record.url_hash,
            request_hash,
        ))
    }

    fn of(&self, record: &Record) -> u64 {
        self.with(record, &record.method, record.request_hash)
    }

    /// For a redirect, whose record knows the next page by its masked URL alone.
    fn at(&self, record: &Record, url: &str) -> u64 {
        let crawler = Some(&record.crawler).filter(|_| !self.is_one_run);
        foldhash::quality::FixedState::default().hash_one((crawler, url))
    }
}

/// Finds the lost pages in one pass. Only they and the redirects take memory.
pub struct Losses {
    pages: Pages,
    /// For each page whose last word was a failure, the number of that line in `failures`.
    failed: HashMap<u64, u64>,
    /// For each HEAD among those, by the page of its GET, which does as well.
    heads: HashMap<u64, u64>,
    /// A record is its page, and the number of its line in `failures`.
    redirects: Redirects<(u64, u64)>,
    failure_count: u64,
    failures: BufWriter<SpooledTempFile>,
    obtained: BufWriter<SpooledTempFile>,
}

fn rewound(spool: &mut BufWriter<SpooledTempFile>) -> io::Result<impl BufRead> {
    spool.rewind().map_err(no_room)?;
    Ok(BufReader::new(spool.get_mut()))
}

fn no_room(error: io::Error) -> io::Error {
    io::Error::other(format!(
        "cannot use a temporary file in {}: {error}",
        std::env::temp_dir().display()
    ))
}

impl Losses {
    pub fn new(is_one_run: bool) -> Self {
        let spool = || BufWriter::new(SpooledTempFile::new(MAX_BYTES_IN_MEMORY));
        let (failed, heads, redirects) = Default::default();
        Self {
            pages: Pages { is_one_run },
            failed,
            heads,
            redirects,
            failure_count: 0,
            failures: spool(),
            obtained: spool(),
        }
    }

    /// `line` is the record as the journal has it, with its newline.
    pub fn add(&mut self, record: &Record, line: &[u8]) -> io::Result<()> {
        let (outcome, page) = (Outcome::of(record), self.pages.of(record));
        // A form often redirects to its own URL, which is then fetched with GET.
        if outcome != Outcome::Unrelated && record.method == "GET" {
            let is_redirect = outcome == Outcome::Redirected && !record.location.is_empty();
            let next = is_redirect.then(|| self.pages.at(record, &record.location));
            let url = self.pages.at(record, &record.url);
            if self.redirects.add(url, next, (page, self.failure_count)) {
                self.keep_failure(line)?;
            }
        }
        match outcome {
            Outcome::Obtained | Outcome::Answered | Outcome::Redirected => {
                self.failed.remove(&page);
                // A body that was refused unread has no hash, and a download is resumed with a range.
                if record.request_hash.is_some() {
                    self.failed.remove(&self.pages.with(record, &record.method, None));
                }
            }
            Outcome::Failed => {
                self.failed.insert(page, self.failure_count);
                self.keep_failure(line)?;
                if record.method == "HEAD" {
                    self.heads.insert(self.pages.with(record, "GET", None), page);
                }
            }
            Outcome::Unrelated => {}
        }
        match outcome {
            Outcome::Obtained => self.obtained.write_all(&page.to_ne_bytes()).map_err(no_room),
            _ => Ok(()),
        }
    }

    fn keep_failure(&mut self, line: &[u8]) -> io::Result<()> {
        self.failure_count += 1;
        self.failures.write_all(line).map_err(no_room)
    }

    /// Passes on every failure in order, with whether it is the last record of a lost page.
    pub fn finish(
        mut self,
        mut each: impl FnMut(&Record, &[u8], bool) -> io::Result<()>,
    ) -> io::Result<()> {
        // Sorted, so that the result does not depend on a map's order.
        self.failed.extend(self.redirects.loops().collect::<BTreeSet<_>>());
        let (mut obtained, mut bytes) = (rewound(&mut self.obtained)?, [0; 8]);
        while !self.failed.is_empty() && !obtained.fill_buf()?.is_empty() {
            obtained.read_exact(&mut bytes)?;
            let page = u64::from_ne_bytes(bytes);
            for page in [page].iter().chain(self.heads.get(&page)) {
                self.failed.remove(page);
            }
        }
        let (mut failures, mut line) = (rewound(&mut self.failures)?, Vec::new());
        for number in 0..self.failure_count {
            line.clear();
            failures.read_until(b'\n', &mut line)?;
            let record = Record::parse(&line).ok_or(io::ErrorKind::InvalidData)?;
            let is_lost = self.failed.get(&self.pages.of(&record)) == Some(&number);
            if is_lost || Outcome::of(&record) == Outcome::Failed {
                each(&record, &line, is_lost)?;
            }
        }
        Ok(())
    }
}
