//! The workloads.

use crate::servers::Proxy::{self, *};

pub const MANY_HOSTS: usize = 1000;
/// More than a row has time to ask, so that each request goes to a new one.
pub const NEW_HOSTS: usize = 100_000;

#[derive(Clone, Copy, PartialEq)]
pub enum Transport {
    Http,
    Https,
    Http2,
}

/// What crawlgate's settings have beyond the defaults.
#[derive(Clone, Copy, PartialEq)]
pub enum Extra {
    Nothing,
    Password,
    Upstream,
    ManySites,
    NoCache,
    Signing,
    Purposes,
    PurposesAndSigning,
    PrivateCache,
    /// It may use the core of the load too, and so has two workers.
    TwoCores,
    /// Three of its pages are asked for in every round.
    AdminOpen,
}

pub struct Row {
    pub name: &'static str,
    pub proxies: &'static [Proxy],
    pub transport: Transport,
    /// A number is added to it, which repeats after `pages`.
    pub path: &'static str,
    pub pages: usize,
    pub status: u16,
    pub hosts: usize,
    pub connections: usize,
    /// Requests at once on each connection.
    pub streams: usize,
    pub keeps_alive: bool,
    pub has_browser_headers: bool,
    pub extra: Extra,
}

const HTTP: Row = Row {
    name: "http-1k",
    proxies: &[Crawlgate, Squid, TrafficServer, Hyper, FaithfulHyper],
    transport: Transport::Http,
    path: "/small/products/item-",
    pages: usize::MAX,
    status: 200,
    hosts: 1,
    connections: 64,
    streams: 1,
    keeps_alive: true,
    has_browser_headers: false,
    extra: Extra::Nothing,
};
const HTTPS: Row = Row {
    name: "https-1k",
    proxies: &[Crawlgate, Squid, Hyper],
    transport: Transport::Https,
    ..HTTP
};
const PAGE: Row =
    Row { name: "page", path: "/page/plain/article-", has_browser_headers: true, ..HTTPS };
const GZIP: Row = Row { name: "page-gzip", path: "/page/gzip/article-", ..PAGE };
const BROTLI: Row = Row { name: "page-br", path: "/page/br/article-", ..PAGE };
const WITH_PURPOSE: Row =
    Row { proxies: &[Crawlgate, Squid], extra: Extra::PurposesAndSigning, ..PAGE };
pub const REFUSED: &str = "/section-7/item-";
const LARGE: &str = "/large/products/item-";

pub const ROWS: &[Row] = &[
    PAGE,
    GZIP,
    BROTLI,
    Row { name: "page-purpose", ..WITH_PURPOSE },
    Row { name: "page-gzip-purpose", path: GZIP.path, ..WITH_PURPOSE },
    Row { name: "page-br-purpose", path: BROTLI.path, ..WITH_PURPOSE },
    Row { name: "page-hit-purpose", path: "/page/cached/article-", pages: 100, ..WITH_PURPOSE },
    Row {
        name: "recrawl",
        proxies: &[Crawlgate, Squid],
        path: "/page/private/article-",
        pages: 500,
        extra: Extra::PrivateCache,
        ..PAGE
    },
    Row {
        name: "new-hosts",
        proxies: &[Crawlgate, Squid],
        hosts: NEW_HOSTS,
        connections: 16,
        keeps_alive: false,
        ..GZIP
    },
    HTTP,
    Row { name: "http-1k-hosts", hosts: MANY_HOSTS, ..HTTP },
    Row { name: "http-100k", path: LARGE, ..HTTP },
    Row { name: "http-connect", keeps_alive: false, ..HTTP },
    Row {
        name: "refused",
        proxies: &[Crawlgate, Squid, Hyper, FaithfulHyper],
        path: REFUSED,
        status: 403,
        ..HTTP
    },
    Row {
        name: "cache-hit",
        proxies: &[Crawlgate, Squid, TrafficServer],
        path: "/cached/item-",
        pages: 100,
        ..HTTP
    },
    HTTPS,
    Row { name: "https-100k", path: LARGE, ..HTTPS },
    Row { name: "https-handshake", connections: 16, keeps_alive: false, ..HTTPS },
    Row { name: "password", proxies: &[Crawlgate, Plain], extra: Extra::Password, ..HTTP },
    Row { name: "upstream", proxies: &[Crawlgate, Plain], extra: Extra::Upstream, ..HTTP },
    Row {
        name: "sites-10k",
        proxies: &[Crawlgate, Plain],
        extra: Extra::ManySites,
        hosts: MANY_HOSTS,
        ..HTTP
    },
    Row { name: "cache-off", proxies: &[Crawlgate, Plain], extra: Extra::NoCache, ..HTTP },
    Row { name: "signing", proxies: &[Crawlgate, Plain], extra: Extra::Signing, ..HTTPS },
    Row { name: "purposes", proxies: &[Crawlgate, Plain], extra: Extra::Purposes, ..HTTP },
    Row { name: "two-cores", proxies: &[Crawlgate, Plain], extra: Extra::TwoCores, ..HTTP },
    Row {
        name: "admin-open",
        proxies: &[Crawlgate, Plain],
        extra: Extra::AdminOpen,
        hosts: MANY_HOSTS,
        ..HTTP
    },
    Row {
        name: "http2",
        proxies: &[Crawlgate, Plain],
        transport: Transport::Http2,
        connections: 8,
        streams: 8,
        ..HTTP
    },
];

impl Row {
    pub fn host(&self, number: usize) -> String {
        match self.hosts {
            NEW_HOSTS => format!("host-{}.new.test", number % NEW_HOSTS),
            hosts => host(number % hosts),
        }
    }
}

pub fn host(number: usize) -> String {
    if number == 0 { "site.test".into() } else { format!("host-{number}.site.test") }
}

/// 100 rules, half of them with wildcards.
pub fn robots_txt() -> String {
    let rule = |number: usize| match number % 4 {
        0 => format!("Disallow: /*?filter{number}=\n"),
        2 => format!("Disallow: /*/draft-{number}/*.pdf$\n"),
        _ => format!("Disallow: /section-{number}/\n"),
    };
    format!("User-agent: *\n{}", (0..100).map(rule).collect::<String>())
}
