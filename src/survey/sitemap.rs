//! Parses one sitemap leniently. The format is detected from the bytes, not from the name or type.

use std::io::{self, BufRead, BufReader, Read};

use anyhow::{Result, bail, ensure};
use encoding_rs::{Encoding, UTF_8};
use encoding_rs_io::DecodeReaderBytesBuilder;
use quick_xml::escape::unescape;
use quick_xml::events::{BytesStart, Event};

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
    /// Of the element that is open.
    text: String,
    /// What the open entry lists if it has no address: its permalink, or its own text.
    fallback: Option<String>,
    has_address: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Element {
    /// `url`, or a feed's `item` or `entry`.
    Page,
    Sitemap,
    Address,
    /// An RSS `guid` that may be the item's URL.
    Permalink,
    /// `urlset` or `sitemapindex`, with whether it is the second.
    List(bool),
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
        let roots =
            ["<urlset", "<sitemapindex", "<rss ", "<rss>", "<feed ", "<feed>"].map(str::as_bytes);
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
        let xml = Xml {
            reader,
            buffer: Vec::new(),
            open: Vec::new(),
            text: String::new(),
            fallback: None,
            has_address: false,
        };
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
                if is_url(&line) {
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

/// Sites write HTML's entities too. One that is unknown is a bare `&` that happens to be followed by a `;`.
fn unescaped(text: &str) -> String {
    let mut pieces = text.split('&');
    let mut plain = String::from(pieces.next().unwrap_or_default());
    for piece in pieces {
        let entity = piece.split_once(';').and_then(|(name, rest)| {
            Some((unescape(&format!("&{name};")).ok()?.into_owned(), rest))
        });
        plain.extend(entity.as_ref().map_or(["&", piece], |(text, rest)| [text, rest]));
    }
    plain
}

fn is_url(text: &str) -> bool {
    text.get(..4).is_some_and(|start| start.eq_ignore_ascii_case("http"))
}

impl Element {
    /// `open` holds the elements that it is in, from the root down.
    fn of(tag: &BytesStart, open: &[Self]) -> Result<Self> {
        let name = tag.local_name();
        let is = |names: &[&str]| names.iter().any(|it| it.eq_ignore_ascii_case(name.as_ref()));
        Ok(match open.last() {
            _ if is(&["urlset", "sitemapindex"]) => Self::List(is(&["sitemapindex"])),
            _ if is(&["rss", "feed", "rdf"]) => Self::Other,
            None => bail!("it is not a sitemap: it starts with <{:.40}>", name.as_ref()),
            Some(Self::List(true)) if is(&["url"]) => Self::Sitemap,
            // In a feed, a `url` is that of its logo.
            _ if is(&["url"]) && open.iter().any(|it| matches!(it, Self::List(_))) => Self::Page,
            _ if is(&["item", "entry"]) => Self::Page,
            _ if is(&["sitemap"]) => Self::Sitemap,
            // An image's `loc` is in an element of its own.
            Some(Self::Page | Self::Sitemap) if is(&["loc", "link"]) => Self::Address,
            Some(Self::List(_)) if is(&["loc"]) => Self::Address,
            Some(Self::Page) if is(&["guid"]) => match tag.try_get_attribute("isPermaLink") {
                Ok(flag)
                    if flag.as_ref().is_none_or(|it| !it.value.eq_ignore_ascii_case("false")) =>
                {
                    Self::Permalink
                }
                _ => Self::Other,
            },
            _ => Self::Other,
        })
    }
}

impl Xml<'_> {
    fn next(&mut self) -> Result<Option<Listed>> {
        loop {
            self.buffer.clear();
            let parent = self.open.last().copied();
            let is_wanted = matches!(
                parent,
                Some(Element::Address | Element::Permalink | Element::Page | Element::Sitemap)
            );
            let is_wanted = is_wanted && self.text.len() <= MAX_URL_BYTES;
            match self.reader.read_event_into(&mut self.buffer)? {
                // An Atom link. A sitemap's `xhtml:link` does not match, because of its prefix.
                ref event @ (Event::Start(ref tag) | Event::Empty(ref tag))
                    if tag.name().as_ref() == "link"
                        && parent == Some(Element::Page)
                        && let Some(href) = tag.try_get_attribute("href")? =>
                {
                    self.open.extend(matches!(event, Event::Start(_)).then_some(Element::Other));
                    if tag.try_get_attribute("rel")?.is_none_or(|it| it.value == "alternate") {
                        self.has_address = true;
                        return Ok(Some(Listed::Page(unescaped(href.value.trim()))));
                    }
                }
                Event::Start(tag) => {
                    ensure!(self.open.len() < MAX_DEPTH, "its elements nest too deeply");
                    let element = Element::of(&tag, &self.open)?;
                    if matches!(element, Element::Page | Element::Sitemap) {
                        (self.has_address, self.fallback) = (false, None);
                    }
                    self.open.push(element);
                    self.text.clear();
                }
                Event::Text(text) if is_wanted => self.text.push_str(&text),
                Event::CData(text) if is_wanted => self.text.push_str(&text),
                Event::GeneralRef(name) if is_wanted => {
                    self.text += &unescaped(&format!("&{};", &*name))
                }
                Event::End(_) => {
                    if let Some(listed) = self.close() {
                        return Ok(Some(listed));
                    }
                }
                Event::Eof if self.open.is_empty() => return Ok(None),
                Event::Eof => bail!("it ends in the middle"),
                _ => {}
            }
        }
    }

    /// Ends the open element, and returns what it lists.
    fn close(&mut self) -> Option<Listed> {
        let text = self.text.trim().to_owned();
        self.text.clear();
        let (entry, url) = match self.open.pop()? {
            Element::Address if !text.is_empty() => (*self.open.last()?, text),
            Element::Permalink => {
                self.fallback = Some(text).filter(|it| is_url(it));
                return None;
            }
            entry @ (Element::Page | Element::Sitemap) if !self.has_address => {
                (entry, self.fallback.take().or(Some(text).filter(|it| is_url(it)))?)
            }
            _ => return None,
        };
        self.has_address = true;
        Some(if matches!(entry, Element::Sitemap | Element::List(true)) {
            Listed::Sitemap(url)
        } else {
            Listed::Page(url)
        })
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
            "<feed><entry><link href='http://a.test/?a=1&#038;b=2'/></entry></feed>",
            "<feed><entry><link href='http://a.test/?a=1&b=2'/></entry></feed>",
            "oops<rss><channel><image><url>http://no</url></image><item><guid>http://a.test/?a=1&amp;b=2</guid></item></channel></rss>",
            "<rss><item><guid>http://no</guid><link>http://a.test/?a=1&amp;b=2</link></item><item><guid isPermaLink='false'>http://no</guid></item></rss>",
            "<URLSET><URL><LOC>http://a.test/?a&equals;1&amp;b=2</LOC></URL></URLSET>",
            "<urlset><br><url><loc>http://a.test/?a=1&amp;b=2</loc></url></br></urlset>",
            "<rdf:RDF><feedburner:info/><item><guid isPermaLink=false>1</guid><link>http://a.test/?a=1&amp;b=2</link></item></rdf:RDF>",
            "<urlset><loc>http://a.test/?a=1&amp;b=2</loc></urlset>",
            "<urlset><url> http://a.test/?a=1&amp;b=2 </url></urlset>",
            "# list\rhttp://a.test/?a=1&b=2\r",
            "<rss><channel><link>no</link><item><link>http://a.test/?a=1&amp;b=2</link></item></channel></rss>",
            "<feed><entry><link rel='edit' href='no'/><link href='http://a.test/?a=1&amp;b=2'/></entry></feed>",
            "\u{feff}\r\nhttp://a.test/?a=1&b=2\r\n\r\n",
        ] {
            let with_bom = format!("\u{feff}{}", text.trim_start_matches('\u{feff}'));
            let utf16: Vec<_> = with_bom.encode_utf16().flat_map(u16::to_le_bytes).collect();
            let with_comment = [gzip(text.as_bytes()), b"\n<!-- cached -->".into()].concat();
            for body in [text.as_bytes(), &with_comment, &utf16] {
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
