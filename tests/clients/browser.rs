//! What only a browser asks of the gate.

use std::time::Duration;

use aws_lc_rs::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};
use base64::prelude::*;

use crate::support::*;
use crate::tools::*;

const SCRIPT: &str = "node/playwright-title.js";
const NO_ICON: &str = "<link rel=icon href=data:,>";
const ASSETS: usize = 20;

/// Its pages take as their title the number of images and scripts that loaded.
fn gallery(scheme: &'static str, delay: Duration) -> Site {
    Site::answering(scheme, move |seen| match seen.path() {
        "/robots.txt" => {
            ok(format!("User-agent: *\nCrawl-delay: {}\nDisallow: /ads/", delay.as_secs_f64()))
        }
        path if path.ends_with(".svg") => respond(
            "200 OK\r\nContent-Type: image/svg+xml",
            "<svg xmlns='http://www.w3.org/2000/svg' width='1' height='1'/>",
        ),
        path if path.ends_with(".js") => respond("200 OK\r\nContent-Type: text/javascript", "n++"),
        path => {
            let pair = |at| {
                format!("<img src={path}/{at}.svg onload=n++><script src={path}/{at}.js></script>")
            };
            let assets: String = (0..ASSETS / 2).map(pair).collect();
            html(format!(
                "{NO_ICON}<script>let n = 0; onload = () => document.title = n</script>\
                 {assets}<img src=/ads/1.svg onload=n++>"
            ))
        }
    })
}

fn bursting() -> Home {
    Home::new(&format!(
        "crawler = [{{ name = 'browser', subresources = 'burst' }}]{ONLY_THE_TEST_SITE}"
    ))
}

fn titles(home: &Home, urls: &[String]) -> Vec<String> {
    let ran = Ran::of(run_script(home, &["--crawler", "browser"], SCRIPT).args(urls)).success();
    ran.out.lines().map(str::to_owned).collect()
}

#[test]
#[ignore = "needs real clients: tests/clients/run"]
fn assets_burst_but_keep_to_the_rules() {
    // With an hour's delay, an asset that had to wait for a slot would be refused.
    let (home, site) = (bursting(), gallery("https", Duration::from_secs(3600)));
    assert_eq!(titles(&home, &[site.url("/a")]), [ASSETS.to_string()]);
    assert_eq!(site.pages().len(), 1 + ASSETS);
    assert!(home.run(&["log", "--denied"]).success().out.contains("/ads/1.svg"));
}

#[test]
#[ignore = "needs real clients: tests/clients/run"]
fn pages_keep_their_pace_between_bursts() {
    let delay = Duration::from_secs(2);
    let (home, site) = (bursting(), gallery("https", delay));
    let pages = ["/a", "/b"].map(|path| site.url(path));
    assert_eq!(titles(&home, &pages), pages.each_ref().map(|_| ASSETS.to_string()));
    let mut sent = sent_to(&home, &site);
    sent.retain(|record| pages.iter().any(|page| record["url"] == *page));
    assert_gaps(&sent, delay);
}

#[test]
#[ignore = "needs real clients: tests/clients/run"]
fn a_flag_lets_assets_burst_on_http_too() {
    let (home, site) = (Home::new(ONLY_THE_TEST_SITE), gallery("http", Duration::from_secs(3600)));
    let ran = Ran::of(run_script(&home, &["--subresources", "burst"], SCRIPT).arg(site.url("/a")));
    assert_eq!(ran.success().out.trim(), ASSETS.to_string());
}

#[test]
#[ignore = "needs real clients: tests/clients/run"]
fn assets_that_queue_are_named_once_and_are_no_failures() {
    let (home, site) = (Home::new(ONLY_THE_TEST_SITE), gallery("https", Duration::from_secs(3600)));
    // Playwright gives up on the page after 30 s.
    let said = Ran::of(run_script(&home, &[], SCRIPT).arg(site.url("/a"))).err;
    assert_eq!(said.matches("--subresources burst").count(), 1, "{said}");
    assert!(said.find("--subresources") < said.find("Timeout"), "{said}");
    assert!(said.contains("a browser cancelled") && !said.contains("abandoned"), "{said}");
}

/// Accepts a WebSocket, and sends its first short message back (RFC 6455).
fn echo(key: &str, wire: &mut Wire) {
    let proof = format!("{key}258EAFA5-E914-47DA-95CA-C5AB0DC85B11");
    wire.send(format!(
        "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\
         Sec-WebSocket-Accept: {}\r\n\r\n",
        BASE64_STANDARD.encode(digest(&SHA1_FOR_LEGACY_USE_ONLY, proof.as_bytes()))
    ));
    let head = wire.read_exactly(6).unwrap();
    let (length, mask) = (head[1] & 0x7f, &head[2..]);
    let masked = wire.read_exactly(length.into()).unwrap();
    let text: Vec<_> = masked.iter().zip(mask.iter().cycle()).map(|(a, b)| a ^ b).collect();
    wire.send([head[0], length]).send(text).is_closed();
}

#[test]
#[ignore = "needs real clients: tests/clients/run"]
fn a_websocket_is_relayed_unless_it_is_disallowed() {
    let page = format!(
        "{NO_ICON}<script>
        const ask = (path) => new Promise((answer) => {{
            const socket = new WebSocket(location.origin.replace('http', 'ws') + path);
            socket.onopen = () => socket.send('hello');
            socket.onmessage = (message) => answer(message.data);
            socket.onerror = () => answer('refused');
        }});
        Promise.all(['/feed', '/cart/feed'].map(ask)).then((all) => document.title = all);
        </script>"
    );
    let sites = [None, Some(TestCa::shared().server())].map(|tls| {
        let page = page.clone();
        Site::start("127.0.0.1:0", tls, move |seen, wire| {
            if let Some(key) = seen.request.header("sec-websocket-key") {
                echo(key, wire);
                return false;
            }
            let is_robots = seen.path() == "/robots.txt";
            wire.send(if is_robots { ok("User-agent: *\nDisallow: /cart/") } else { html(&page) });
            true
        })
    });
    let urls = sites.each_ref().map(|site| site.url("/"));
    assert_eq!(titles(&Home::new(ONLY_THE_TEST_SITE), &urls), ["hello,refused"; 2]);
    for site in sites {
        assert_eq!(site.paths(), ["/robots.txt", "/", "/feed"]);
    }
}
