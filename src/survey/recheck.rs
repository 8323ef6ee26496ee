//! Goes through a manifest: first by each site's files, and then, if asked, by each page itself.

use std::collections::BTreeMap;
use std::io::Read;

use anyhow::{Result, bail, ensure};
use foldhash::HashSet;
use futures_util::{StreamExt, stream};
use hyper::StatusCode;
use hyper::header::{CACHE_CONTROL, HeaderMap, HeaderValue};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::GateClient;
use super::client::Unsuccessful;
use crate::app::Channel;
use crate::app::protocol::Request;
use crate::config::Purposes;
use crate::gate::Finding;
use crate::http::headers::is_html;
use crate::http::refusal::Reason;
use crate::policy::RunOptions;
use crate::review::TakenPage;
use crate::signals::{HTML_BYTES, Signal, in_fields, in_html};
use crate::target::{Target, is_masked};
use crate::upstream::{Codings, challenger};

/// Large, so that a batch has many sites to fetch at once.
const BATCH: usize = 16_384;
const MAX_SITES_AT_ONCE: usize = 32;

/// Who took some pages, and what for.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Taker {
    crawler: String,
    agent: String,
    pub purposes: Purposes,
}

impl Taker {
    pub fn options(&self, base: &RunOptions) -> RunOptions {
        let some = |text: &String| Some(text.clone()).filter(|it| !it.is_empty());
        let purposes = self.purposes.iter().collect();
        RunOptions {
            crawler: some(&self.crawler),
            agent: some(&self.agent),
            purposes,
            is_recorded_name: true,
            is_reviewing: true,
            ..base.clone()
        }
    }

    /// Looks at each page's headers and meta tags. Each site's pages go one by one, at its pace.
    /// `each` is also told whether the site no longer has the page.
    pub async fn fetch(
        &self,
        client: &GateClient,
        urls: Vec<String>,
        mut each: impl FnMut(&str, Option<Finding>, bool) -> Result<()>,
    ) -> Result<()> {
        let mut sites = BTreeMap::<_, Vec<_>>::new();
        for url in &urls {
            sites.entry(url.split('/').nth(2)).or_default().push(url);
        }
        let look = |url| async move { (url, self.look_at(client, url).await) };
        let sites = sites
            .into_values()
            .map(|urls| stream::iter(urls).then(|url| look(url.as_str())).boxed_local());
        let mut looks = stream::iter(sites).flatten_unordered(MAX_SITES_AT_ONCE);
        while let Some((url, seen)) = looks.next().await {
            match seen {
                Ok((finding, is_gone)) => each(url, finding, is_gone)?,
                Err(error) => each(url, Some(Finding::Unknown(format!("{error:#}"))), false)?,
            }
        }
        Ok(())
    }

    /// An error unless it has seen the page itself, an opt-out in its place, or that it is gone.
    async fn look_at(&self, client: &GateClient, url: &str) -> Result<(Option<Finding>, bool)> {
        let afresh = HeaderMap::from_iter([(CACHE_CONTROL, HeaderValue::from_static("no-cache"))]);
        let page = client.get_once(Target::parse(url)?, HTML_BYTES, afresh).await?;
        if matches!(page.status, StatusCode::NOT_FOUND | StatusCode::GONE) {
            return Ok((None, true));
        }
        if let Some(location) = page.redirect() {
            bail!("it now redirects to {}", page.url.join_header(location)?.masked());
        }
        let mut html = Vec::new();
        if is_html(&page.headers) && !page.body.is_empty() {
            let decoded = Codings::of(&page.headers)
                .decoder(&page.body, 2 * HTML_BYTES)
                .and_then(|it| it.take(HTML_BYTES as u64).read_to_end(&mut html));
            ensure!(
                decoded.is_ok() || page.is_truncated && !html.is_empty(),
                "its body cannot be decompressed"
            );
        }
        if let Some(vendor) = challenger(page.status, &page.headers, &html) {
            bail!("the site answered with a bot challenge from {vendor}");
        }
        ensure!(page.status == StatusCode::OK, Unsuccessful(page.status));
        let agent = Some(&*self.agent).filter(|it| !it.is_empty());
        let signals = [in_fields(&page.headers, agent), in_html(&html, agent)].concat();
        let why = Signal::first_against(&signals, self.purposes)
            .map(|it| format!("{}: {}", it.whereabouts(), it.text));
        Ok((why.map(|why| Finding::Drop { reason: Reason::UsageReserved, why }), false))
    }
}

/// Judges each page once for each taker, by its site's robots.txt and tdmrep.json. `base.purposes` are added to those recorded.
/// `each` is also told whether a GET could fetch the page again.
pub async fn by_rules(
    gate: &mut Channel,
    base: &RunOptions,
    mut pages: impl Iterator<Item = Result<TakenPage>>,
    mut each: impl FnMut(&Taker, String, Option<Finding>, bool) -> Result<()>,
) -> Result<()> {
    let (mut seen, mut takers) = (HashSet::default(), BTreeMap::<Taker, u64>::new());
    loop {
        let mut batch = BTreeMap::<(Taker, bool), (Vec<String>, Vec<bool>)>::new();
        let mut rows = 0;
        for page in pages.by_ref().take(BATCH) {
            let TakenPage { url, method, crawler, agent, purposes, had_rules } = page?;
            rows += 1;
            let taker = Taker {
                crawler,
                agent,
                purposes: Purposes::declared(purposes.iter().chain(base.purposes.iter().copied())),
            };
            if !takers.contains_key(&taker) {
                takers.insert(taker.clone(), takers.len() as u64);
            }
            if seen.insert(xxh3_64_with_seed(
                url.as_bytes(),
                takers[&taker] * 2 + u64::from(method == "POST"),
            )) {
                let (urls, can_fetch) = batch.entry((taker, had_rules)).or_default();
                can_fetch.push(matches!(&*method, "" | "GET") && !is_masked(&url));
                urls.push(url);
            }
        }
        if rows == 0 {
            return Ok(());
        }
        for ((taker, had_rules), (urls, can_fetch)) in batch {
            let request =
                Request::Recheck { options: taker.options(base), urls: urls.clone(), had_rules };
            let findings: Vec<Option<Finding>> = gate.call(&request).await?;
            for ((url, finding), can_fetch) in urls.into_iter().zip(findings).zip(can_fetch) {
                each(&taker, url, finding, can_fetch)?;
            }
        }
    }
}
