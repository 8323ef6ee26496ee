//! Clients whose timeouts are shorter than their wait.

use std::time::{Duration, Instant};

use crate::support::*;
use crate::tools::*;

#[test]
#[ignore = "needs real clients: tests/clients/run"]
fn httpx_with_its_timeout_of_5_seconds_gets_20_pages_at_once() {
    std::thread::scope(|scope| {
        for (scheme, protocol, version) in
            [("http", "h1", "1.1"), ("https", "h1", "1.1"), ("https", "h2", "2")]
        {
            scope.spawn(move || {
                let web = Web::new();
                let (home, site) =
                    (Home::new(&web.settings()), web.with_robots(scheme, "Crawl-delay: 1"));
                let (began, urls) =
                    (Instant::now(), (0..20).map(|page| site.url(&format!("/{page}"))));
                let ran = Ran::of(
                    run_script(&home, &[], "python/httpx_at_once.py").arg(protocol).args(urls),
                );
                let pages: String =
                    (0..20).map(|page| format!("HTTP/{version} page /{page}\n")).collect();
                assert_eq!(ran.success().out, pages);
                assert_paced(&[&home], began, &site.pages(), Duration::from_secs(1));
            });
        }
    });
}

#[test]
#[ignore = "needs real clients: tests/clients/run"]
fn every_client_takes_an_answer_whose_first_bytes_came_early() {
    let scripts = "shell/curl.sh shell/wget.sh python/with_urllib.py python/with_requests.py python/with_aiohttp.py \
        python/with_scrapy.py node/fetch.js node/axios.js node/playwright.js java/Fetch.java go/fetch.go php/fetch.php perl/fetch.pl";
    std::thread::scope(|scope| {
        for script in scripts.split(' ') {
            scope.spawn(move || {
                let web = Web::new();
                let (home, site) =
                    (Home::new(&web.settings()), web.with_robots("http", "Crawl-delay: 10"));
                let ran =
                    Ran::of(run_script(&home, &[], script).args([site.url("/a"), site.url("/b")]));
                assert!(
                    ran.out.contains("page /a") && ran.out.contains("page /b"),
                    "{script}: {ran:?}"
                );
            });
        }
    });
}
