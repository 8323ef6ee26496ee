//! Recognises the challenge pages that bot protection serves in a site's place.

use hyper::{HeaderMap, StatusCode};
use memchr::{memmem, memrchr2};

use super::Codings;
use crate::http::headers;

/// A challenge is a small page, so a larger one is not searched for it.
const MAX_PAGE_BYTES: usize = 32 << 10;
const MAX_ENCODED_PAGE_BYTES: usize = 8 << 10;

/// What marks a challenge. A vendor's cookie or `Server` header is on ordinary pages too.
enum Sign {
    Header(&'static str, &'static str),
    /// A header that counts only with this status.
    HeaderWithStatus(&'static str, u16),
    Status(u16),
    /// An attribute of some tag, and not the same words in a page about that vendor.
    InPage(&'static str),
}

const SIGNS: &[(&str, Sign)] = &[
    ("Cloudflare", Sign::Header("cf-mitigated", "challenge")),
    ("AWS WAF", Sign::Header("x-amzn-waf-action", "challenge")),
    ("AWS WAF", Sign::Header("x-amzn-waf-action", "captcha")),
    ("Vercel", Sign::Header("x-vercel-mitigated", "challenge")),
    ("DataDome", Sign::HeaderWithStatus("x-dd-b", 403)),
    ("Shopify", Sign::Status(430)),
    ("Anubis", Sign::InPage("id=\"anubis_challenge\"")),
    ("Cloudflare's pay per crawl", Sign::HeaderWithStatus("crawler-price", 402)),
];

/// The vendor whose challenge this response is. `page` is as much of the decoded body as is known.
pub fn challenger(status: StatusCode, fields: &HeaderMap, page: &[u8]) -> Option<&'static str> {
    // Quicker than a look-up, which must parse the name.
    let has = |name: &str| fields.keys().any(|it| it.as_str() == name);
    let shows = |sign: &Sign| match *sign {
        Sign::Header(name, value) => has(name) && headers::list_has(fields, name, value),
        Sign::HeaderWithStatus(name, code) => status == code && has(name),
        Sign::Status(code) => status == code,
        Sign::InPage(text) => {
            let is_in_tag =
                |at| memrchr2(b'<', b'>', &page[..at]).is_some_and(|it| page[it] == b'<');
            !page.is_empty() && memmem::find(page, text.as_bytes()).is_some_and(is_in_tag)
        }
    };
    SIGNS.iter().find(|(_, sign)| shows(sign)).map(|&(vendor, _)| vendor)
}

/// Looks at a page as it passes, for the challenges that show nowhere else.
pub struct PageScan {
    codings: Codings,
    page: Vec<u8>,
}

impl PageScan {
    /// `None` if this cannot be such a page.
    pub fn start(fields: &HeaderMap, length: Option<u64>) -> Option<Self> {
        if length == Some(0) || !headers::is_html(fields) {
            return None;
        }
        let scan = Self { codings: Codings::of(fields), page: Vec::new() };
        scan.has_room_for(length.unwrap_or_default()).then_some(scan)
    }

    fn has_room_for(&self, more: u64) -> bool {
        let limit = if self.codings.is_empty() { MAX_PAGE_BYTES } else { MAX_ENCODED_PAGE_BYTES };
        more <= (limit - self.page.len()) as u64
    }

    /// False once the page has proved too large.
    pub fn push(&mut self, data: &[u8]) -> bool {
        let fits = self.has_room_for(data.len() as u64);
        if fits {
            self.page.extend_from_slice(data);
        }
        fits
    }

    pub fn challenger(self) -> Option<&'static str> {
        let page = self.codings.decode_start(&self.page, MAX_PAGE_BYTES);
        challenger(StatusCode::OK, &HeaderMap::new(), &page)
    }
}
