//! Parses one sitemap leniently. The format is detected from the bytes, not from the name or type.

use std::io::{self, BufRead, BufReader, Read};

use anyhow::{Result, bail, ensure};
use encoding_rs::{Encoding, UTF_8};
use encoding_rs_io::DecodeReaderBytesBuilder;
use quick_xml::events::Event;

use crate::upstream::gunzipped;
use crate::util::text::counted;

/// The protocol allows 50 MB.
pub const MAX_BYTES: usize = 64 << 20;
/// Of XML elements. Real sitemaps nest four or five deep.
const MAX_DEPTH: usize = 64;
const MAX_BEFORE_ROOT: u64 = 4 << 10;
const MAX_URL_BYTES: usize = 32 << 10;

#[derive(Debug, PartialEq)]
pub enum Listed {
    Page(String),
    Sitemap(String),
}

type Text<'a> = BufReader<Box<dyn Read + 'a>>;

pub enum Sitemap<'a> {
    Xml(Box<Xml<'a>>),
    /// With how many lines were not URLs.
    Lines(Text<'a>, u64),
}

pub struct Xml<'a> {
    reader: quick_xml::Reader<Text<'a>>,
    buffer: Vec<u8>,
    open: Vec<Element>,
    text: String,
}

#[derive(Clone, Copy, PartialEq)]
enum Element {
    /// `url`, or a feed's `item` or `entry`.
    Page,
    Sitemap,
    Address,
    Other,
}

/// Like `Take`, but fails at the limit, so that a truncated file does not look complete.
struct Bounded<R>(R, usize);

impl<R: Read> Read for Bounded<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let read = self.0.read(buffer)?;
        let too_long =
            || io::Error::other(format!("the limit of {} MiB was reached", MAX_BYTES >> 20));
        self.1 = self.1.checked_sub(read).ok_or_else(too_long)?;
        Ok(read)
    }
}

impl<'a> Sitemap<'a> {
    pub fn open(body: impl Read + 'a) -> Result<Self> {
        let mut raw = BufReader::with_capacity(64 << 10, Bounded(gunzipped(body)?, MAX_BYTES));
        let start = String::from_utf8_lossy(raw.fill_buf()?).into_owned();
        let declared = start.split_once("<?xml").and_then(|(_, it)| {
            it.split_once("?>")?.0.split_once("encoding")?.1.split(['"', '\'']).nth(1)
        });
        // `output_encoding` turns UTF-16 into UTF-8: a declaration that reads as ASCII is not UTF-16.
        let encoding = declared
            .and_then(|label| Encoding::for_label(label.as_bytes()))
            .map_or(UTF_8, Encoding::output_encoding);
        let decoded =
            DecodeReaderBytesBuilder::new().encoding(Some(encoding)).bom_override(true).build(raw);
        let mut text = BufReader::new(decoded);
        while let blank @ 1.. =
            text.fill_buf()?.iter().take_while(|byte| byte.is_ascii_whitespace()).count()
        {
            text.consume(blank);
        }
        // Skip what comes before the root element, such as PHP warnings.
        let mut start = Vec::new();
        text.by_ref().take(MAX_BEFORE_ROOT).read_to_end(&mut start)?;
        ensure!(!start.is_empty(), "it is empty");
        let roots = ["<urlset", "<sitemapindex"].map(str::as_bytes);
        let root = roots.iter().find_map(|root| memchr::memmem::find(&start, root));
        start.drain(..root.unwrap_or(0));
        let is_xml = start.starts_with(b"<");
        let text: Text =
            BufReader::with_capacity(64 << 10, Box::new(io::Cursor::new(start).chain(text)));
        if !is_xml {
            return Ok(Self::Lines(text, 0));
        }
        let mut reader = quick_xml::Reader::from_reader(text);
        reader.config_mut().allow_dangling_amp = true;
        reader.config_mut().check_end_names = false;
        let xml = Xml { reader, buffer: Vec::new(), open: Vec::new(), text: String::new() };
        Ok(Self::Xml(xml.into()))
    }

    pub fn next(&mut self) -> Result<Option<Listed>> {
        match self {
            Self::Xml(xml) => xml.next(),
            Self::Lines(text, others) => loop {
                let is_end = |byte: &io::Result<u8>| matches!(byte, Ok(b'\r' | b'\n'));
                let line = text.bytes().take(MAX_URL_BYTES).take_while(|byte| !is_end(byte));
                let line = line.collect::<io::Result<Vec<_>>>()?;
                ensure!(line.len() < MAX_URL_BYTES, "it is neither XML nor a list of URLs");
                let line = String::from_utf8_lossy(line.trim_ascii());
                if line.get(..4).is_some_and(|start| start.eq_ignore_ascii_case("http")) {
                    return Ok(Some(Listed::Page(line.into())));
                }
                *others += u64::from(!line.is_empty() && !line.starts_with('#'));
                if text.fill_buf()?.is_empty() {
                    let lines = counted(*others, "line");
                    ensure!(*others == 0, "it is not XML, and has {lines} with no URL");
                    return Ok(None);
                }
            },
        }
    }
}

impl Xml<'_> {
    fn next(&mut self) -> Result<Option<Listed>> {
        loop {
            self.buffer.clear();
            let is_in_address =
                self.open.last() == Some(&Element::Address) && self.text.len() <= MAX_URL_BYTES;
            match self.reader.read_event_into(&mut self.buffer)? {
                // An Atom link. A sitemap's `xhtml:link` does not match, because of its prefix.
                ref event @ (Event::Start(ref tag) | Event::Empty(ref tag))
                    if tag.name().as_ref() == "link"
                        && self.open.last() == Some(&Element::Page)
                        && tag.try_get_attribute("href")?.is_some() =>
                {
                    self.open.extend(matches!(event, Event::Start(_)).then_some(Element::Other));
                    let href = tag.try_get_attribute("href")?;
                    let rel = tag.try_get_attribute("rel")?;
                    if let Some(href) = href
                        && rel.is_none_or(|it| it.value == "alternate")
                    {
                        let url = href.value.replace("&amp;", "&");
                        return Ok(Some(Listed::Page(url)));
                    }
                }
                Event::Start(tag) => {
                    let is_in_entry =
                        matches!(self.open.last(), Some(Element::Page | Element::Sitemap));
                    ensure!(self.open.len() < MAX_DEPTH, "its elements nest too deeply");
                    self.open.push(match tag.local_name().as_ref() {
                        "urlset" | "sitemapindex" | "rss" | "feed" | "RDF" => Element::Other,
                        root if self.open.is_empty() => {
                            bail!("it is not a sitemap: it starts with <{root:.40}>")
                        }
                        "url" | "item" | "entry" => Element::Page,
                        "sitemap" => Element::Sitemap,
                        // An image's `loc` is in an element of its own.
                        "loc" | "link" if is_in_entry => Element::Address,
                        _ => Element::Other,
                    });
                }
                Event::Text(text) if is_in_address => self.text.push_str(&text),
                Event::CData(text) if is_in_address => self.text.push_str(&text),
                Event::GeneralRef(name) if is_in_address => {
                    match (name.resolve_char_ref(), quick_xml::escape::resolve_xml_entity(&name)) {
                        (Ok(Some(character)), _) => self.text.push(character),
                        (_, Some(text)) => self.text.push_str(text),
                        // A bare `&` that happened to be followed by a `;`.
                        _ => self.text.extend(["&", &name, ";"]),
                    }
                }
                Event::End(_) => {
                    let closed = self.open.pop();
                    if closed == Some(Element::Address) && !self.text.is_empty() {
                        let url = self.text.trim().to_owned();
                        self.text.clear();
                        return Ok(Some(match self.open.last() {
                            Some(Element::Sitemap) => Listed::Sitemap(url),
                            _ => Listed::Page(url),
                        }));
                    }
                }
                Event::Eof if self.open.is_empty() => return Ok(None),
                Event::Eof => bail!("it ends in the middle"),
                _ => {}
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    /// What it lists, and then any error.
    fn read(body: &[u8]) -> Vec<String> {
        let mut sitemap = Sitemap::open(body).unwrap();
        let mut found = Vec::new();
        loop {
            match sitemap.next() {
                Ok(Some(Listed::Page(url))) => found.push(url),
                Ok(Some(Listed::Sitemap(url))) => found.push(format!("sitemap {url}")),
                Ok(None) => return found,
                Err(error) => return [found, vec![format!("{error:#}")]].concat(),
            }
        }
    }

    fn gzip(bytes: &[u8]) -> Vec<u8> {
        let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
        encoder.write_all(bytes).unwrap();
        encoder.finish().unwrap()
    }

    #[test]
    fn every_way_of_publishing_gives_the_same_url() {
        for text in [
            "<urlset><url><loc>http://a.test/?a=1&amp;b=2</loc></url></urlset>",
            "\u{feff}\r\n\r\n<?xml version='1.0'?><urlset><url><loc>\r\n http://a.test/?a=1&b=2 </loc></url></urlset>",
            "<s:urlset xmlns:s='x'><s:url><s:loc><![CDATA[http://a.test/?a=1&b=2]]></s:loc></s:url></s:urlset>",
            "<urlset><url><i:image><i:loc>no</i:loc></i:image><x:link href='no'/><loc>http://a.test/?a=1&#38;b=2</loc></url></urlset>",
            "<b>Warning</b>: oops\n<urlset><url><loc>http://a.test/?a=1&amp;b=2</loc></url></urlset>",
            "<feed><entry><link href='http://a.test/?a=1&amp;b=2'></link></entry></feed>",
            "# list\rhttp://a.test/?a=1&b=2\r",
            "<rss><channel><link>no</link><item><link>http://a.test/?a=1&amp;b=2</link></item></channel></rss>",
            "<feed><entry><link rel='edit' href='no'/><link href='http://a.test/?a=1&amp;b=2'/></entry></feed>",
            "\u{feff}\r\nhttp://a.test/?a=1&b=2\r\n\r\n",
        ] {
            let with_bom = format!("\u{feff}{}", text.trim_start_matches('\u{feff}'));
            let utf16: Vec<_> = with_bom.encode_utf16().flat_map(u16::to_le_bytes).collect();
            for body in [text.as_bytes(), &gzip(text.as_bytes()), &utf16] {
                assert_eq!(read(body), ["http://a.test/?a=1&b=2"], "{text}");
            }
        }
    }

    #[test]
    fn a_broken_one_gives_what_it_has_and_then_says_so() {
        assert_eq!(
            read(b"<sitemapindex><sitemap><loc>/a</loc></sitemap><sitemap><loc>/b"),
            ["sitemap /a", "it ends in the middle"]
        );
        assert_eq!(read(b"<!doctype html><html>"), ["it is not a sitemap: it starts with <html>"]);
        assert_eq!(read(b"Not found"), ["it is not XML, and has 1 line with no URL"]);
        assert_eq!(read(b"<?xml version='1.0' encoding='ISO-8859-1'?><urlset><url><loc>/caf\xe9</loc></url>")[0], "/café");
        let padding = gzip(&[b"<a/>".repeat(1 << 18), vec![b' '; 1 << 22]].concat()).repeat(14);
        let said = read(&[gzip(b"<urlset>"), padding].concat());
        assert!(said[0].contains("limit of 64 MiB"), "{said:?}");
    }
}
