//! Reads a manifest back, as JSON lines or as CSV.

use std::io::{self, BufRead, BufReader, Read};

use anyhow::{Context, Result, anyhow, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use clap::ValueEnum;
use encoding_rs_io::DecodeReaderBytesBuilder;
use foldhash::HashSet;
use serde::Deserialize;

use crate::config::{Purpose, Purposes};
use crate::review::spreadsheet::unescape_formulas;
use crate::robots::RobotsTxt;

/// A row can hold a whole robots.txt.
const MAX_LINE_BYTES: u64 = 16 << 20;

/// What `recheck` needs to know of a page.
pub struct TakenPage {
    pub url: String,
    pub method: String,
    pub crawler: String,
    pub agent: String,
    pub purposes: Purposes,
    /// Whether its site had a real robots.txt, and not a web page in its place.
    pub had_rules: bool,
}

#[derive(Deserialize)]
struct Row {
    url: String,
    #[serde(default)]
    method: String,
    #[serde(default)]
    crawler: String,
    #[serde(default)]
    agent: String,
    #[serde(default)]
    purposes: Purposes,
    robots_sha256: Option<String>,
    robots_txt: Option<String>,
    robots_txt_base64: Option<String>,
}

pub fn read_manifest(file: impl Read + 'static) -> Result<impl Iterator<Item = Result<TakenPage>>> {
    let mut rows = rows(file)?.peekable();
    // A command that failed leaves such a file, which must not pass for a clean result.
    ensure!(rows.peek().is_some(), "it has no rows");
    let mut without_rules = HashSet::default();
    Ok(rows.map(move |row| {
        let Row {
            url,
            method,
            crawler,
            agent,
            purposes,
            robots_sha256,
            robots_txt,
            robots_txt_base64,
        } = row?;
        let file = robots_txt
            .map(String::into_bytes)
            .or_else(|| BASE64_STANDARD.decode(robots_txt_base64?).ok());
        if file.map(RobotsTxt::parse).is_some_and(|it| !it.has_directives() || it.is_html_page()) {
            without_rules.extend(robots_sha256.clone());
        }
        let had_rules = robots_sha256.is_some_and(|it| !without_rules.contains(&it));
        Ok(TakenPage { url, method, crawler, agent, purposes, had_rules })
    }))
}

fn rows(file: impl Read + 'static) -> Result<Box<dyn Iterator<Item = Result<Row>>>> {
    let text = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(file);
    let mut text = BufReader::with_capacity(64 << 10, text);
    let mut first = Vec::new();
    while first.trim_ascii().is_empty()
        && text.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut first)? > 0
    {}
    let is_json = matches!(first.trim_ascii_start().first(), None | Some(b'{'));
    // Where the comma is the decimal mark, a spreadsheet saves with semicolons.
    let delimiter = [b',', b';', b'\t'].into_iter().find(|it| first.contains(it)).unwrap_or(b',');
    let text = io::Cursor::new(first).chain(text);
    Ok(if is_json { Box::new(json_lines(text)) } else { Box::new(csv_rows(text, delimiter)?) })
}

fn json_lines(mut text: impl BufRead) -> impl Iterator<Item = Result<Row>> {
    let (mut line, mut number) = (Vec::new(), 0);
    std::iter::from_fn(move || {
        line.clear();
        while line.trim_ascii().is_empty() {
            number += 1;
            line.clear();
            match text.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut line) {
                Ok(0) => return None,
                Ok(_) => {}
                Err(error) => return Some(Err(error.into())),
            }
        }
        let cause = |error: serde_json::Error| {
            anyhow!("{}", error.to_string().split(" at line ").next().unwrap_or_default())
        };
        Some(
            serde_json::from_slice(&line)
                .map_err(cause)
                .with_context(|| format!("line {number} is not a manifest's row")),
        )
    })
}

fn csv_rows(text: impl Read, delimiter: u8) -> Result<impl Iterator<Item = Result<Row>>> {
    let mut sheet = csv::ReaderBuilder::new().delimiter(delimiter).flexible(true).from_reader(text);
    let heading = sheet.byte_headers()?.clone();
    let column = |name: &str| {
        heading.iter().position(|it| it.trim_ascii().eq_ignore_ascii_case(name.as_bytes()))
    };
    let names =
        ["url", "method", "crawler", "agent", "purposes", "robots_sha256", "robots_txt_base64"];
    let columns = names.map(column);
    ensure!(
        columns[0].is_some(),
        "it is neither JSON lines nor CSV with a `url` column in its first line"
    );
    let is_blank = |row: &csv::Result<csv::ByteRecord>| {
        row.as_ref().is_ok_and(|it| it.as_slice().trim_ascii().is_empty())
    };
    Ok(sheet.into_byte_records().filter(move |row| !is_blank(row)).map(move |row| {
        let row = row?;
        let start = String::from_utf8_lossy(row.as_slice());
        let wrong = |what: &str| anyhow!("the row that starts with `{start:.60}` {what}");
        // A spreadsheet may leave out empty cells at the end, which only the last two can be.
        if columns[..5].iter().flatten().any(|&at| at >= row.len()) {
            return Err(wrong("has fewer columns than the heading"));
        }
        let cells =
            columns.map(|at| str::from_utf8(at.and_then(|at| row.get(at)).unwrap_or_default()));
        if cells.iter().any(Result::is_err) {
            return Err(wrong("is not UTF-8: save the file as UTF-8"));
        }
        let mut cells = cells.map(|it| it.unwrap_or_default().trim().to_owned());
        cells.iter_mut().for_each(unescape_formulas);
        let [url, method, crawler, agent, purposes, sha256, file] = cells;
        let purposes = purposes.split([' ', ',']).filter(|it| !it.is_empty());
        let parse = |name| {
            Purpose::from_str(name, true)
                .map_err(|_| wrong(&format!("has `{name}`, which is not a purpose")))
        };
        let [robots_sha256, robots_txt_base64] =
            [sha256, file].map(|it| Some(it).filter(|it| !it.is_empty()));
        let purposes = purposes.map(parse).collect::<Result<_>>()?;
        Ok(Row {
            url,
            method,
            crawler,
            agent,
            purposes,
            robots_sha256,
            robots_txt: None,
            robots_txt_base64,
        })
    }))
}
