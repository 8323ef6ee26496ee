//! What the gate is for: crawlers that know nothing of it, or of each other, keep one pace.

use std::time::{Duration, Instant};

use serde_json::json;

use crate::support::*;
use crate::tools::*;

const ROBOTS: &str = "User-agent: *\nCrawl-delay: 1\nDisallow: /cart/\nDisallow: /*?sort=\n";
const ALLOWED: [&str; 5] = ["/", "/item/1", "/item/2", "/item/3", "/item/4"];
/// Each with the rule that forbids it, and that rule's line.
const DISALLOWED: [(&str, &str, u32); 3] = [
    ("/cart/1", "Disallow: /cart/", 3),
    ("/cart/2", "Disallow: /cart/", 3),
    ("/items?sort=price", "Disallow: /*?sort=", 4),
];

fn shop(seen: &Seen) -> Vec<u8> {
    let paths = ALLOWED.into_iter().chain(DISALLOWED.map(|(path, ..)| path));
    let links: String = paths.map(|path| format!("<a href='{path}'>more</a>")).collect();
    match seen.path() {
        "/robots.txt" => ok(ROBOTS),
        path => html(format!("<title>{path}</title>{links}")),
    }
}

#[test]
#[ignore = "needs real clients: tests/clients/run"]
fn two_spiders_share_one_robots_txt_and_one_pace() {
    let (home, site) = (Home::new(ONLY_THE_TEST_SITE), Site::answering("https", shop));
    let crawl = |name, obeys| {
        let mut command = run_scrapy(&home, &["--crawler", name]);
        command.arg("runspider").arg(source("python/spider.py"));
        command.args(["-a", &format!("url={}", site.url("/")), "-o", "-:jsonlines"]);
        Ran::of(command.args(["-s", &format!("ROBOTSTXT_OBEY={obeys}")])).success()
    };
    let began = Instant::now();
    let crawls = std::thread::scope(|scope| {
        [scope.spawn(|| crawl("careless", "False")), scope.spawn(|| crawl("careful", "True"))]
            .map(|thread| thread.join().unwrap())
    });

    for crawl in crawls {
        let mut items = crawl.json_lines();
        items.sort_by_key(|item| item["title"].as_str().map(str::to_owned));
        assert_eq!(items, ALLOWED.map(|path| json!({ "title": path })), "{}", crawl.err);
    }
    assert_eq!(site.robots_fetches(), 1);
    assert_eq!(sorted_paths(&site.pages()), ALLOWED.map(|path| [path; 2]).concat());
    assert_arrivals(began, &site.pages(), Duration::from_secs(1));
    assert_gaps(&sent_to(&home, &site), Duration::from_secs(1));

    // The careful one never asked: it read the gate's copy of robots.txt.
    let mut denied = home.run(&["log", "--denied", "--json"]).success().json_lines();
    denied.sort_by_key(|record| record["url"].as_str().map(str::to_owned));
    let fields = ["crawler", "reason", "url", "rule", "line"];
    assert_eq!(
        denied.iter().map(|record| json!(fields.map(|it| &record[it]))).collect::<Vec<_>>(),
        DISALLOWED.map(|(path, rule, line)| {
            json!(["careless", "robots_disallow", site.url(path), rule, line])
        })
    );
}
