//! Goes through a manifest: first by each site's files, and then, if asked, by each page itself.

use std::collections::BTreeMap;

use anyhow::Result;
use foldhash::HashSet;
use futures_util::{StreamExt, stream};
use hyper::StatusCode;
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
use crate::upstream::decode_start;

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
                Ok(finding) => each(url, finding, false)?,
                Err(error)
                    if matches!(
                        error.downcast_ref(),
                        Some(Unsuccessful(StatusCode::NOT_FOUND | StatusCode::GONE))
                    ) =>
                {
                    each(url, None, true)?
                }
                Err(error) => each(url, Some(Finding::Unknown(format!("{error:#}"))), false)?,
            }
        }
        Ok(())
    }

    async fn look_at(&self, client: &GateClient, url: &str) -> Result<Option<Finding>> {
        let page = client.get_afresh(Target::parse(url)?, HTML_BYTES).await?;
        let agent = Some(&*self.agent).filter(|it| !it.is_empty());
        let mut signals = in_fields(&page.headers, agent);
        if is_html(&page.headers) {
            signals.extend(in_html(&decode_start(&page.headers, &page.body, HTML_BYTES), agent));
        }
        let why = Signal::first_against(&signals, self.purposes)
            .map(|it| format!("{}: {}", it.whereabouts(), it.text));
        Ok(why.map(|why| Finding::Drop { reason: Reason::UsageReserved, why }))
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
        let mut batch = BTreeMap::<Taker, (Vec<String>, Vec<bool>)>::new();
        let mut rows = 0;
        for page in pages.by_ref().take(BATCH) {
            let TakenPage { url, method, crawler, agent, purposes } = page?;
            rows += 1;
            let taker = Taker {
                crawler,
                agent,
                purposes: Purposes::declared(purposes.iter().chain(base.purposes.iter().copied())),
            };
            if !takers.contains_key(&taker) {
                takers.insert(taker.clone(), takers.len() as u64);
            }
            if seen.insert(xxh3_64_with_seed(url.as_bytes(), takers[&taker])) {
                let (urls, can_fetch) = batch.entry(taker).or_default();
                can_fetch.push(matches!(&*method, "" | "GET") && !is_masked(&url));
                urls.push(url);
            }
        }
        if rows == 0 {
            return Ok(());
        }
        for (taker, (urls, can_fetch)) in batch {
            let request = Request::Recheck { options: taker.options(base), urls: urls.clone() };
            let findings: Vec<Option<Finding>> = gate.call(&request).await?;
            for ((url, finding), can_fetch) in urls.into_iter().zip(findings).zip(can_fetch) {
                each(&taker, url, finding, can_fetch)?;
            }
        }
    }
}
