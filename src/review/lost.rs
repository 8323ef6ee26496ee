//! The one definition of a lost page: a URL that a crawler wanted, and never obtained.

use std::hash::BuildHasher;
use std::io::{self, BufRead, BufReader, BufWriter, Read, Seek, Write};

use foldhash::HashMap;
use tempfile::SpooledTempFile;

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
    /// Policy or the site has said no for good, so an earlier failure no longer matters.
    Ruled,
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
            || record.url.ends_with("/robots.txt")
            || record.dropped_asset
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
            ) => Self::Ruled,
            // Clients often leave these unread.
            (None | Some(Abandoned), Some(101 | 300..400 | 404 | 410))
                if record.blocked.is_empty() =>
            {
                Self::Obtained
            }
            (Some(_), _) | (_, None | Some(403 | 429 | 500..)) => Self::Failed,
            _ if !record.blocked.is_empty() => Self::Failed,
            (_, Some(..300)) => Self::Obtained,
            _ => Self::Ruled,
        }
    }
}

/// Why a record `Failed`: the gate's reason, or what the site answered.
pub fn cause_of_loss(record: &Record) -> String {
    match (record.reason.filter(|_| record.decision != Decision::WouldDeny), record.status) {
        _ if record.blocked.starts_with("challenge") => "site_challenge".into(),
        (None | Some(Reason::Abandoned), Some(status @ 402..)) => format!("site_{status}"),
        (reason, _) => reason.unwrap_or(Reason::Abandoned).name().into(),
    }
}

fn page_of(record: &Record) -> u64 {
    let page = (&record.crawler, &record.method, &record.url, record.url_hash);
    foldhash::quality::FixedState::default().hash_one(page)
}

/// Finds the lost pages in one pass. Only they take memory.
pub struct Losses {
    /// For each page whose last word was a failure, the number of that line in `failures`.
    failed: HashMap<u64, u64>,
    failure_count: u64,
    failures: BufWriter<SpooledTempFile>,
    obtained: BufWriter<SpooledTempFile>,
}

impl Default for Losses {
    fn default() -> Self {
        let spool = || BufWriter::new(SpooledTempFile::new(MAX_BYTES_IN_MEMORY));
        Self { failed: HashMap::default(), failure_count: 0, failures: spool(), obtained: spool() }
    }
}

fn rewound(spool: BufWriter<SpooledTempFile>) -> io::Result<BufReader<SpooledTempFile>> {
    let mut file = spool.into_inner().map_err(|it| no_room(it.into_error()))?;
    file.rewind().map(|()| BufReader::new(file))
}

fn no_room(error: io::Error) -> io::Error {
    io::Error::other(format!(
        "cannot use a temporary file in {}: {error}",
        std::env::temp_dir().display()
    ))
}

impl Losses {
    /// `line` is the record as the journal has it, with its newline.
    pub fn add(&mut self, record: &Record, line: &[u8]) -> io::Result<()> {
        match Outcome::of(record) {
            Outcome::Obtained => {
                let page = page_of(record);
                self.failed.remove(&page);
                self.obtained.write_all(&page.to_ne_bytes()).map_err(no_room)?;
            }
            Outcome::Failed => {
                self.failed.insert(page_of(record), self.failure_count);
                self.failure_count += 1;
                self.failures.write_all(line).map_err(no_room)?;
            }
            Outcome::Ruled => _ = self.failed.remove(&page_of(record)),
            Outcome::Unrelated => {}
        }
        Ok(())
    }

    /// Passes on every failure in order, with whether it is the last record of a lost page.
    pub fn finish(
        mut self,
        mut each: impl FnMut(&Record, &[u8], bool) -> io::Result<()>,
    ) -> io::Result<()> {
        let (mut obtained, mut page) = (rewound(self.obtained)?, [0; 8]);
        while !self.failed.is_empty() && !obtained.fill_buf()?.is_empty() {
            obtained.read_exact(&mut page)?;
            self.failed.remove(&u64::from_ne_bytes(page));
        }
        let (mut failures, mut line) = (rewound(self.failures)?, Vec::new());
        for number in 0..self.failure_count {
            line.clear();
            failures.read_until(b'\n', &mut line)?;
            let record = Record::parse(&line).ok_or(io::ErrorKind::InvalidData)?;
            each(&record, &line, self.failed.get(&page_of(&record)) == Some(&number))?;
        }
        Ok(())
    }
}
