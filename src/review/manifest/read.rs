//! Reads a manifest back, as JSON lines or as CSV.

use std::io::{self, BufRead, BufReader, Read};

use anyhow::{Context, Result, anyhow, ensure};
use clap::ValueEnum;
use encoding_rs_io::DecodeReaderBytesBuilder;
use serde::Deserialize;

use crate::config::{Purpose, Purposes};
use crate::review::spreadsheet::unescape_formulas;

/// A row can hold a whole robots.txt.
const MAX_LINE_BYTES: u64 = 16 << 20;

/// What `recheck` needs of a row.
#[derive(Default, Deserialize)]
pub struct TakenPage {
    pub url: String,
    #[serde(default)]
    pub method: String,
    #[serde(default)]
    pub crawler: String,
    #[serde(default)]
    pub agent: String,
    #[serde(default)]
    pub purposes: Purposes,
}

pub fn read_manifest(
    file: impl Read + 'static,
) -> Result<Box<dyn Iterator<Item = Result<TakenPage>>>> {
    let text = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(file);
    let mut text = BufReader::with_capacity(64 << 10, text);
    let mut first = Vec::new();
    while first.trim_ascii().is_empty()
        && text.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut first)? > 0
    {}
    let heading = first.trim_ascii_start().to_vec();
    let text = io::Cursor::new(first).chain(text);
    match heading.first() {
        None | Some(b'{') => Ok(Box::new(json_lines(text))),
        // Where the comma is the decimal mark, a spreadsheet saves with semicolons.
        Some(_) => Ok(Box::new(csv_rows(
            text,
            [b',', b';', b'\t'].into_iter().find(|it| heading.contains(it)).unwrap_or(b','),
        )?)),
    }
}

fn json_lines(mut text: impl BufRead) -> impl Iterator<Item = Result<TakenPage>> {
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

fn csv_rows(text: impl Read, delimiter: u8) -> Result<impl Iterator<Item = Result<TakenPage>>> {
    let mut sheet = csv::ReaderBuilder::new().delimiter(delimiter).flexible(true).from_reader(text);
    let heading = sheet.byte_headers()?.clone();
    let column = |name: &str| {
        heading.iter().position(|it| it.trim_ascii().eq_ignore_ascii_case(name.as_bytes()))
    };
    let columns = ["url", "method", "crawler", "agent", "purposes"].map(column);
    ensure!(columns[0].is_some(), "it is neither JSON lines nor CSV with a `url` column");
    let is_blank = |row: &csv::Result<csv::StringRecord>| {
        row.as_ref().is_ok_and(|row| row.iter().all(|it| it.trim().is_empty()))
    };
    Ok(sheet.into_records().filter(move |row| !is_blank(row)).map(move |row| {
        let row = row?;
        let line = row.position().map_or(0, csv::Position::line);
        ensure!(
            columns.iter().flatten().all(|&at| at < row.len()),
            "line {line} has fewer columns than the heading"
        );
        let mut cells = columns.map(|at| at.map_or("", |at| row[at].trim()).to_owned());
        cells.iter_mut().for_each(unescape_formulas);
        let [url, method, crawler, agent, purposes] = cells;
        let purposes = purposes.split([' ', ',']).filter(|it| !it.is_empty());
        let parse = |name| {
            Purpose::from_str(name, true)
                .map_err(|_| anyhow!("line {line}: `{name}` is not a purpose"))
        };
        Ok(TakenPage {
            url,
            method,
            crawler,
            agent,
            purposes: purposes.map(parse).collect::<Result<_>>()?,
        })
    }))
}
