use std::sync::Arc;

use askama::Template;
use hyper::HeaderMap;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::{Deserialize, Serialize};

use super::{Problem, menu_entry};
use crate::admin::Admin;
use crate::proxy::FINGERPRINT_MARK;
use crate::target::Host;
use crate::util::text::shell_word;

/// For a gate with no `[[crawler]]`, where any name will do.
const EXAMPLE_NAME: &str = "shop";

#[derive(Deserialize)]
pub struct Params {
    crawler: Option<String>,
}

#[derive(Template, Serialize)]
#[template(path = "admin/setup.html")]
pub struct Setup {
    crawler: String,
    #[serde(skip)]
    crawlers: Vec<String>,
    /// What a command on this machine needs in order to use this gate as that crawler.
    flags: String,
    has_password: bool,
    proxy_url: String,
    join_url: String,
    fingerprint: String,
    is_loopback_only: bool,
}
menu_entry!(Setup, "/setup");

impl Admin {
    pub(super) fn flags_for(&self, crawler: Option<&str>) -> String {
        let settings = &self.gate.policy().settings;
        let first = settings.crawlers().next().map_or(EXAMPLE_NAME, |it| &it.name);
        format!("{} --crawler {}", self.flags, shell_word(crawler.unwrap_or(first)))
    }
}

pub async fn setup(
    admin: Arc<Admin>,
    headers: HeaderMap,
    params: Params,
) -> Result<Setup, Problem> {
    let (address, settings) = (admin.listener.address, &admin.gate.policy().settings);
    // If the proxy listens on every address, the name that reached this page reaches it too.
    let reached_as = crate::http::headers::text(&headers, "host")
        .and_then(|it| Host::with_port(it).ok())
        .filter(|_| address.ip().is_unspecified());
    let host = reached_as.map_or(address.ip().into(), |(host, _)| host);
    let chosen = settings.crawlers().find(|it| params.crawler.as_ref() == Some(&it.name));
    let entry = chosen.or(settings.crawlers().next());
    let crawler = entry.map_or(EXAMPLE_NAME, |it| &it.name);
    let has_password = entry.is_some_and(|it| it.password.is_some());
    // Some clients send no name unless it has a password.
    let password = if has_password { "PASSWORD" } else { "x" };
    let name = utf8_percent_encode(crawler, NON_ALPHANUMERIC);
    let proxy_url = format!("http://{name}:{password}@{host}:{}", address.port());
    let fingerprint = crate::tls::fingerprint(&admin.gate.certificates.authority.chain[0]);
    Ok(Setup {
        crawler: crawler.into(),
        crawlers: settings.crawlers().map(|it| it.name.clone()).collect(),
        flags: admin.flags_for(Some(crawler)),
        has_password,
        join_url: format!("{proxy_url}{FINGERPRINT_MARK}{fingerprint}"),
        proxy_url,
        fingerprint,
        is_loopback_only: address.ip().is_loopback(),
    })
}
