//! Commercial upstream proxies, which decrypt https and answer inside the tunnel.

use base64::prelude::*;

use crate::blocks::NO_WAITING;
use crate::robots::NO_CART;
use crate::support::*;
use crate::upstreams::{exit, through, url_of};

/// It answers in the site's place.
fn vendor(answer: impl Fn(&Seen) -> Vec<u8> + Send + Sync + 'static) -> Site {
    Site::answering("http", answer)
}

#[test]
fn a_vendors_own_error_in_a_tunnel_is_named_and_pauses_no_site() {
    let exit = exit();
    for (mark, name) in [
        ("Zyte-Error-Type: /limits/over-user-limit", "Zyte's own (/limits/over-user-limit)"),
        ("x-brd-err-code: client_10110", "Bright Data's own"),
        ("Proxy-Status: brd.superproxy.io; error=http_request_denied", "Bright Data's own"),
    ] {
        let site = Site::with_pages("https", move |seen| match seen.path() {
            "/busy" => respond(&format!("429 Slow\r\nRetry-After: 900\r\n{mark}"), ""),
            _ => ok(""),
        });
        let gate = through(&[url_of(&exit)], NO_WAITING);
        let refusal = gate.get(&site.url("/busy"));
        assert_eq!(refusal.outcome(), "502 upstream_failed");
        assert!(refusal.text().contains(name), "{}", refusal.text());
        assert_eq!(gate.get(&site.url("/")).status(), 200);
    }
}

#[test]
fn only_zyte_is_told_not_to_follow_redirects() {
    let is_told = |host: &str, mark: &'static str| {
        let vendor = vendor(move |_| respond(&format!("200 OK\r\n{mark}: 1"), ""));
        through(&[vendor.url_at(host, "")], &pinned(&["api.zyte.com"])).get("http://site.test/");
        let told =
            |seen: &Seen| seen.request.header("zyte-disable-follow-redirect") == Some("true");
        vendor.log().iter().map(told).collect::<Vec<_>>()
    };
    assert_eq!(is_told("api.zyte.com", "Server"), [true, true]);
    assert_eq!(is_told("127.0.0.1", "Zyte-Request-ID"), [false, true]);
    assert_eq!(is_told("127.0.0.1", "Server"), [false, false]);
}

#[test]
fn a_page_that_a_vendor_took_from_a_forbidden_url_is_withheld() {
    let vendor = vendor(|seen| match seen.path().split_once("?to=") {
        Some((_, end)) => respond(
            &format!("200 OK\r\nCache-Control: max-age=60\r\nX-Oxylabs-Final-Url: {end}"),
            "the page",
        ),
        None => ok(NO_CART),
    });
    let gate = through(&[vendor.url("")], "");
    assert_eq!(gate.get("http://site.test/?to=http://other.test/shop").text(), "the page");
    for _ in 0..2 {
        let refusal = gate.get("http://site.test/?to=http://other.test/cart/1");
        assert_eq!(refusal.outcome(), "403 robots_disallow");
        assert!(refusal.text().contains("followed a redirect to http://other.test/cart/1"));
    }
    assert_eq!(gate.home.records(3)[2]["rule"], "Disallow: /cart/");
}

#[test]
fn a_session_keeps_one_exit_and_reaches_the_vendor() {
    let vendors = [(); 3].map(|()| vendor(|_| ok("")));
    let urls =
        vendors.each_ref().map(|it| format!("http://acme-{{session}}:secret@{}", it.address));
    let gate = through(&urls, "crawler = [{ name = 'prices', password = 'pw' }]");
    let mut sent = Vec::new();
    for user in
        ["prices-session-a.1", "prices-session-b-country-us", "prices", "prices-session-a.1"]
    {
        let client = gate.client().as_crawler(&format!("{user}:pw"));
        vendors.iter().for_each(Site::forget);
        (0..3).for_each(|page| {
            assert_eq!(client.get(&format!("http://site.test/{page}")).status(), 200)
        });
        let used: Vec<_> = vendors.iter().map(Site::log).filter(|log| !log.is_empty()).collect();
        assert_eq!(used.len(), 1);
        let credentials = |seen: &Seen| {
            BASE64_STANDARD
                .decode(&seen.request.header("proxy-authorization").unwrap()[6..])
                .unwrap()
        };
        sent.extend(used[0].iter().map(|seen| String::from_utf8(credentials(seen)).unwrap()));
    }
    sent.dedup();
    assert!(sent.len() == 4 && sent[0] == sent[3] && sent[0] != sent[2], "{sent:?}");
    assert!(sent.iter().all(|it| it.len() == "acme-0123456789ab:secret".len()), "{sent:?}");
    assert!(gate.home.records(12).iter().all(|record| record["crawler"] == "prices"));
    assert_eq!(
        gate.client().as_crawler("prices-session-a1:no").get("http://site.test/").status(),
        407
    );
}
