//! A manifest summed up, as material for the EU's summary of training data.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt::Write;
use std::hash::BuildHasher;

use foldhash::{HashMap, HashSet};

use crate::config::Purposes;
use crate::http::refusal::Reason;
use crate::journal::{Decision, Record};
use crate::policy::Exception;
use crate::review::groups::Tally;
use crate::target::registrable;
use crate::util::text::{counted, grouped, printable, size};

/// Small crawls get this many domains, although that is more than a tenth.
const MIN_DOMAINS: usize = 20;
const CAVEAT: &str = "This is material for a summary of training data. It says what was fetched through the gate, and not what was \
    kept or trained on. It does not say that any law has been complied with.";

#[derive(Default, Clone, Copy)]
struct Amount {
    pages: u64,
    bytes: u64,
}

#[derive(Default)]
pub(super) struct Summary {
    period: Tally,
    /// Each version of a page counts once, and so does each refusal of a URL.
    seen: HashSet<u64>,
    /// By name, agent and purposes.
    crawlers: BTreeMap<(String, String, String), Amount>,
    domains: HashMap<String, Amount>,
    honoured: BTreeMap<&'static str, u64>,
    not_honoured: BTreeMap<&'static str, u64>,
}

/// The kind of opt-out that a record cites, if any.
fn opt_out(record: &Record) -> Option<&'static str> {
    let kinds = [
        ("Content-Signal", "Content-Signal in robots.txt"),
        ("Content-Usage", "Content-Usage in robots.txt or a header"),
        ("User-agent", "a rule in robots.txt for AI crawlers"),
        ("tdm-reservation", "TDMRep, in tdmrep.json or a header"),
        ("<meta name=\"tdm-", "TDMRep, in a meta tag"),
        ("X-Robots-Tag", "X-Robots-Tag"),
        ("<meta", "a robots meta tag"),
    ];
    match record.reason? {
        Reason::RobotsDisallow => Some("Disallow in robots.txt"),
        Reason::UsageReserved => Some(
            kinds
                .iter()
                .find(|it| record.rule.starts_with(it.0))
                .map_or("another signal", |it| it.1),
        ),
        _ => None,
    }
}

impl Amount {
    fn add(&mut self, bytes: u64) {
        (self.pages, self.bytes) = (self.pages + 1, self.bytes.saturating_add(bytes));
    }

    fn in_words(self) -> String {
        format!("{}, {}", counted(self.pages, "page"), size(self.bytes))
    }
}

impl Summary {
    pub fn add(&mut self, record: &Record, is_taken: bool) {
        let is_refused = record.decision == Decision::Deny && !record.metadata_only;
        let opt_out = opt_out(record).filter(|_| is_taken || is_refused);
        if !is_taken && opt_out.is_none() {
            return;
        }
        self.period.add(record.time);
        let version =
            (&record.url, record.url_hash, &record.sha256, &record.crawler, is_taken, opt_out);
        if !self.seen.insert(foldhash::quality::FixedState::default().hash_one(version)) {
            return;
        }
        let is_permitted = record.exception.contains(Exception::Permission.name())
            && record.rule.starts_with("Disallow");
        if let Some(kind) = opt_out
            .or(is_permitted
                .then_some("Disallow in robots.txt, under a permission in the settings"))
        {
            *if is_taken { &mut self.not_honoured } else { &mut self.honoured }
                .entry(kind)
                .or_default() += 1;
        }
        if is_taken {
            let purposes = |it: Purposes| {
                if it.is_empty() { "no declared purpose".into() } else { it.to_string() }
            };
            let crawler =
                (record.crawler.to_string(), record.agent.to_string(), purposes(record.purposes));
            let (host, bytes) = (record.host(), record.bytes.unwrap_or_default());
            let is_address = host.starts_with('[') || host.parse::<std::net::Ipv4Addr>().is_ok();
            self.crawlers.entry(crawler).or_default().add(bytes);
            self.domains
                .entry(if is_address { host } else { registrable(host) }.into())
                .or_default()
                .add(bytes);
        }
    }

    pub fn finish(self) -> String {
        let mut text = format!("Summary of the pages taken\n\n{CAVEAT}\n");
        let mut section = |title: &str, lines: Vec<String>| {
            _ = writeln!(text, "\n{title}");
            let lines = if lines.is_empty() { vec!["None.".into()] } else { lines };
            lines.iter().for_each(|line| _ = writeln!(text, "  {}", printable(line)));
        };
        let [first, last] = [self.period.first, self.period.last].map(|it| it.0.strftime("%F %T"));
        section(
            "Period",
            (self.period.count > 0)
                .then(|| format!("From {first} to {last} UTC"))
                .into_iter()
                .collect(),
        );
        let crawlers = self.crawlers.iter().map(|((name, agent, purposes), amount)| {
            let agent = if agent.is_empty() { "no name" } else { agent };
            format!("{name}, known to sites as {agent}, for {purposes}: {}", amount.in_words())
        });
        section(
            "Crawlers. A page that was fetched again with the same digest counts once",
            crawlers.collect(),
        );
        let counts = |all: &BTreeMap<_, u64>| {
            all.iter().map(|(kind, &count)| format!("{kind}: {}", counted(count, "URL"))).collect()
        };
        section("Opt-outs honoured", counts(&self.honoured));
        section(
            "Taken despite an opt-out, in report mode or by permission",
            counts(&self.not_honoured),
        );

        let mut domains: Vec<_> = self.domains.into_iter().collect();
        domains.sort_by(|a, b| (Reverse(a.1.bytes), &a.0).cmp(&(Reverse(b.1.bytes), &b.0)));
        let tenth = domains.len().div_ceil(10);
        let title = format!(
            "Domains by size as delivered: {} in all, of which the top tenth is the first {}",
            grouped(domains.len() as u64),
            grouped(tenth as u64)
        );
        let listed = domains.iter().take(tenth.max(MIN_DOMAINS));
        section(
            &title,
            listed.map(|(name, amount)| format!("{name}: {}", amount.in_words())).collect(),
        );
        text
    }
}
