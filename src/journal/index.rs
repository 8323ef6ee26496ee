//! The rollups of each sealed file, so that the admin page need not read the whole journal.
//!
//! An index is one line of JSON with the length of each part, and then the parts, each a zstd frame
//! of JSON lines. It can always be made again, and a file that has none is read whole.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::hash::BuildHasher;
use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use foldhash::HashMap;
use jiff::Timestamp;
use xxhash_rust::xxh3::xxh3_64;

use super::files::{Segment, Start, lines};
use super::rollup::{HOUR_MICROS, Key, Rollup, Sums};
use super::{Filter, Record};
use crate::store::write_atomically;
use crate::target::{is_public_suffix, registrable};

/// Domains are spread over this many parts. One more holds each crawler's totals.
const DOMAIN_PARTS: usize = 64;
const TOTALS: usize = DOMAIN_PARTS;

fn part_of(host: &str) -> usize {
    xxh3_64(registrable(host).as_bytes()) as usize % DOMAIN_PARTS
}

impl Segment {
    pub(super) fn index_path(&self) -> PathBuf {
        let name = self.path.with_added_extension("index-1");
        self.folder().with_file_name("journal-index").join(name.file_name().unwrap_or_default())
    }

    /// Damaged lines are passed over, as is the rest of a file that breaks off.
    fn each_rollup(&self, filter: &Filter, mut each: impl FnMut(Rollup)) -> io::Result<()> {
        let start = filter.since.map_or(Start::Beginning, Start::Time);
        let Some(mut opened) = self.open(start)? else { return Ok(()) };
        let (mut line, may_match) = (Vec::new(), filter.may_match());
        while opened.lines.read_until(b'\n', &mut line).is_ok_and(|length| length > 0) {
            let record = may_match(&line).then(|| Record::parse(&line)).flatten();
            record
                .iter()
                .filter(|it| filter.matches(it))
                .filter_map(Rollup::of)
                .for_each(&mut each);
            line.clear();
        }
        Ok(())
    }

    fn write_index(&self) -> io::Result<()> {
        // By the hash of a key: its part, its JSON and its sums.
        let mut rows = HashMap::<u64, (usize, String, Sums)>::default();
        let mut totals = BTreeMap::<_, Sums>::new();
        self.each_rollup(&Filter::default(), |Rollup { key, sums }| {
            let new = || {
                (
                    part_of(&key.host),
                    serde_json::to_string(&key).expect("plain data"),
                    Sums::default(),
                )
            };
            let hash = foldhash::quality::FixedState::default().hash_one(&key);
            let (.., row) = rows.entry(hash).or_insert_with(new);
            row.add(&sums);
            row.add_times(&sums);
        })?;
        let mut parts = vec![Vec::new(); DOMAIN_PARTS + 1];
        for (part, key, sums) in rows.values() {
            let key: Key = serde_json::from_str(key)?;
            let total = (key.hour, key.crawler.clone(), key.client.clone(), key.decision);
            totals.entry(total).or_default().add(sums);
            write_line(&mut parts[*part], &key, sums)?;
        }
        for ((hour, crawler, client, decision), sums) in totals {
            write_line(
                &mut parts[TOTALS],
                &Key { hour, crawler, client, decision, ..Key::default() },
                &sums,
            )?;
        }
        let parts: Vec<_> = parts.iter().map(|it| compress(it)).collect::<io::Result<_>>()?;
        let lengths = serde_json::to_vec(&parts.iter().map(Vec::len).collect::<Vec<_>>())?;
        let path = self.index_path();
        path.parent().map(fs::create_dir_all).transpose()?;
        write_atomically(&path, &[lengths, vec![b'\n'], parts.concat()].concat(), 0o600)
    }

    fn read_index(&self, parts: std::ops::Range<usize>) -> io::Result<Vec<u8>> {
        let (mut file, mut line) = (BufReader::new(File::open(self.index_path())?), String::new());
        file.read_line(&mut line)?;
        let lengths: Vec<u32> = serde_json::from_str(&line)?;
        let up_to_end = lengths.get(..parts.end).ok_or(io::ErrorKind::InvalidData)?;
        let (skipped, wanted) = up_to_end.split_at(parts.start);
        let sum = |lengths: &[u32]| lengths.iter().copied().map(u64::from).sum::<u64>();
        file.seek_relative(sum(skipped) as i64)?;
        zstd::decode_all(file.take(sum(wanted)))
    }
}

fn write_line(out: &mut Vec<u8>, key: &Key, sums: &Sums) -> io::Result<()> {
    serde_json::to_writer(&mut *out, &(key, sums))?;
    out.push(b'\n');
    Ok(())
}

fn compress(part: &[u8]) -> io::Result<Vec<u8>> {
    let mut compressor = zstd::bulk::Compressor::new(1)?;
    compressor.include_checksum(true)?;
    compressor.compress(part)
}

/// Indexes sealed files, newest first, for as long as `may_go_on`. Returns whether all are done.
pub fn write_indexes(journal: &Path, may_go_on: impl Fn() -> bool) -> io::Result<bool> {
    let all = Segment::list_all(journal)?;
    for segment in all.iter().rev().filter(|it| it.last.is_some() && !it.index_path().exists()) {
        if !may_go_on() {
            return Ok(false);
        }
        segment.write_index()?;
    }
    Ok(true)
}

/// The rollups of a domain, or with none, of each crawler over all hosts. It is quickest if `since` is a whole hour.
pub fn read_rollups(
    journal: &Path,
    domain: Option<&str>,
    since: Option<Timestamp>,
    mut each: impl FnMut(&Rollup),
) -> io::Result<()> {
    let filter =
        Filter { host: domain.map(Into::into), is_domain: true, since, ..Filter::default() };
    let parts = match domain {
        None => TOTALS..TOTALS + 1,
        Some(domain) if is_public_suffix(domain) => 0..DOMAIN_PARTS,
        Some(domain) => part_of(domain)..part_of(domain) + 1,
    };
    let (since, may_match) = (since.map_or(0, Timestamp::as_microsecond), filter.may_match());
    for segment in Segment::list_all(journal)?.iter().filter(|it| filter.wants(it)) {
        let is_exact = since % HOUR_MICROS == 0 || since <= segment.first.as_microsecond();
        let Some(Ok(text)) = is_exact.then(|| segment.read_index(parts.clone())) else {
            segment.each_rollup(&filter, |it| each(&it))?;
            continue;
        };
        for line in lines(&text).filter(|it| may_match(it)) {
            let rollup: Rollup = serde_json::from_slice(line)?;
            if rollup.key.hour >= since / HOUR_MICROS && filter.matches_host(&rollup.key.host) {
                each(&rollup);
            }
        }
    }
    Ok(())
}
