//! Recognises the challenge pages that bot protection serves in a site's place.

use hyper::{HeaderMap, StatusCode};

use crate::http::headers;

/// What marks a challenge. A vendor's cookie or `Server` header is on ordinary pages too.
enum Sign {
    Header(&'static str, &'static str),
    /// A header that counts only with this status.
    HeaderWithStatus(&'static str, u16),
    Status(u16),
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
    let shows = |sign: &Sign| match *sign {
        Sign::Header(name, value) => headers::list_has(fields, name, value),
        Sign::HeaderWithStatus(name, code) => status == code && fields.contains_key(name),
        Sign::Status(code) => status == code,
        Sign::InPage(text) => memchr::memmem::find(page, text.as_bytes()).is_some(),
    };
    SIGNS.iter().find(|(_, sign)| shows(sign)).map(|&(vendor, _)| vendor)
}
