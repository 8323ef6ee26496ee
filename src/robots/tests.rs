use std::time::Duration;

use proptest::prelude::*;

use super::*;

fn parse(text: impl AsRef<[u8]>) -> RobotsTxt {
    RobotsTxt::parse(text.as_ref().to_vec())
}

const SHOP: &str = "\
User-agent: *
Disallow: /cart/
Disallow: /search
Disallow: /*?sessionid=
Allow: /search/help
Crawl-delay: 5

User-agent: GPTBot
Disallow: /

User-agent: PartnerFeedBot
Allow: /
";

#[test]
fn a_shop_treats_three_agents_differently_however_the_file_is_saved() {
    let utf16 = |bytes: fn(u16) -> [u8; 2]| {
        format!("\u{feff}{SHOP}").encode_utf16().flat_map(bytes).collect()
    };
    let saved: [Vec<u8>; 7] = [
        SHOP.into(),
        SHOP.replace('\n', "\r\n").into(),
        SHOP.replace('\n', "\r").into(),
        format!("\u{feff}{SHOP}").into(),
        [b"\xef\xbb", SHOP.as_bytes()].concat(),
        utf16(u16::to_le_bytes),
        utf16(u16::to_be_bytes),
    ];
    for file in saved.map(parse) {
        for (agent, path, allowed, line, delay) in [
            ("AcmePriceWatch", "/search/help", true, 5, Some(5)),
            ("AcmePriceWatch", "/search?q=1", false, 3, Some(5)),
            ("AcmePriceWatch", "/cart/1", false, 2, Some(5)),
            ("AcmePriceWatch", "/p?sessionid=2", false, 4, Some(5)),
            ("PartnerFeedBot", "/cart/1", true, 12, None),
            ("gptbot", "/", false, 9, None),
        ] {
            let judgement = file.judge(Some(agent), path);
            assert_eq!(judgement.allowed(), allowed, "{agent} {path}");
            assert_eq!(judgement.citation().unwrap().line, line);
            assert_eq!(judgement.crawl_delay().delay, delay.map(Duration::from_secs));
        }
        assert!(file.judge(Some("gptbot"), "/robots.txt").allowed());
    }
}

#[test]
fn groups_and_sloppy_lines() {
    for (text, allowed) in [
        ("User-agent: Bot9/2.1\nDisallow: /", false),
        ("User-agent: Bot\nDisallow: /", true),
        ("User-agent: Bot9-News\nDisallow: /", true),
        ("User-agent: *WordPress*\nDisallow: /", true),
        ("User-agent: * all\nDisallow: /", false),
        ("User-agent: *\nDisallow: /\nUser-agent: bot9\nDisallow:", true),
        ("User-agent: bot9\nDisallow: /a\nUser-agent: BOT9\nDisallow: /x", false),
        ("User-agent: bot9\nCrawl-delay: 1\nSitemap: /s\nUser-agent: b\nDisallow: /", false),
        ("User-agent: bot9\nDisallow:\nUser-agent: b\nDisallow: /", true),
        ("user agent : bot9\nDISSALOW /x # why", false),
        ("User-agent: *\nDisallow: /x\nAllow: /x", true),
        ("Disallow: /\nUser-agent: *\nDisallow: x\nDisallow: https://a.test/x", true),
    ] {
        assert_eq!(parse(text).judge(Some("Bot9"), "/x").allowed(), allowed, "{text}");
    }
}

#[test]
fn a_rule_in_another_encoding_keeps_its_bytes() {
    let file = parse(b"User-agent: *\nDisallow: /\xea\xee\xf2");
    assert!(file.judge(None, "/news").allowed());
    assert!(!file.judge(None, "/%ea%ee%f2").allowed());
}

#[test]
fn delays() {
    for (text, seconds) in [
        ("User-agent: a\nCrawl-delay: 0,5", Some(0.5)),
        ("User-agent: a\nCrawl-delay: 10s\nCrawl-delay: 3", Some(10.0)),
        ("User-agent: a\nCrawl-delay: -3\nCrawl-delay: NaN\nCrawl-delay: Infinity", None),
        ("User-agent: a\nCrawl-delay: 99999999999999999999999", Some(u32::MAX.into())),
        ("User-agent: a\nRequest-rate: 3 / 1m", Some(20.0)),
        ("User-agent: a\nRequest-rate: 0/1", None),
        ("User-agent: a\nCrawl-delay: 5\nUser-agent: b\nCrawl-delay: 10", Some(5.0)),
        ("User-agent: *\nCrawl-delay: 5\nUser-agent: a\nDisallow: /x", None),
        ("Crawl-delay: 7\nUser-agent: a\nDisallow: /x", Some(7.0)),
    ] {
        let delay = parse(text).judge(Some("a"), "/").crawl_delay().delay;
        assert_eq!(delay.map(|delay| delay.as_secs_f64()), seconds, "{text}");
    }
}

#[test]
fn agents_named_together_share_their_delay() {
    let file = parse("User-agent: b\nUser-agent: a\nCrawl-delay: 5\nUser-agent: c\nCrawl-delay: 5");
    let owners = ["a", "b", "c"].map(|name| file.judge(Some(name), "/").crawl_delay().owner);
    assert_eq!(owners, [b"a", b"a", b"c"]);
}

#[test]
fn the_line_that_the_limit_cuts_is_dropped() {
    let start = "User-agent: *\nDisallow: /first\n";
    let padding = "#".repeat(MAX_BYTES - start.len() - "\nDisallow: /".len());
    let file = parse(format!("{start}{padding}\nDisallow: /last\n"));
    assert!(!file.judge(None, "/first").allowed());
    assert!(file.judge(None, "/other").allowed());
    assert_eq!(file.notes()[0].line, 4);
}

#[test]
fn ignored_lines_are_pointed_out() {
    let file = parse(
        "Disallow: /a\nUser-agent: *\nDisallow: b\nAllow: http://a.test/\nHost: a.test\nDisallow:",
    );
    assert_eq!(file.notes().iter().map(|note| note.line).collect::<Vec<_>>(), [1, 3, 4, 5]);
}

/// RFC 9309 2.2.2 with no cleverness, for text that needs no respelling but `%2F`.
fn naive_line(rules: &[(bool, String)], path: &str) -> Option<(bool, u32)> {
    fn fits(pattern: &[u8], path: &[u8]) -> bool {
        match pattern {
            [] => true,
            [b'$'] => path.is_empty(),
            [b'*', rest @ ..] => (0..=path.len()).any(|skip| fits(rest, &path[skip..])),
            [first, rest @ ..] => path.first() == Some(first) && fits(rest, &path[1..]),
        }
    }
    let loosen = |text: &str| match text.split_once('?') {
        Some((path, query)) => format!("{path}?{}", query.replace("%2F", "/")),
        None => text.into(),
    };
    let matching = rules.iter().zip(2..).filter(|((_, pattern), _)| {
        let path = if pattern.contains('?') { loosen(path) } else { path.into() };
        fits(loosen(pattern).as_bytes(), path.as_bytes())
    });
    let best = matching
        .max_by_key(|((allow, pattern), line)| (loosen(pattern).len(), *allow, u32::MAX - line));
    best.map(|((allow, _), line)| (*allow, line))
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(4000))]

    #[test]
    fn the_index_agrees_with_a_naive_matcher(
        rules in prop::collection::vec((any::<bool>(), r"[/*]([ab/*?]|%2F){0,5}\$?"), 0..30),
        path in r"/([ab/?]|%2F){0,9}",
        // The index tells rules apart by their first 8 or 16 bytes where it can.
        stem in "(/a{1,16})?",
    ) {
        let under_stem = |text: &str| if text.starts_with('/') { format!("{stem}{text}") } else { text.into() };
        let rules: Vec<_> = rules.iter().map(|(allow, pattern)| (*allow, under_stem(pattern))).collect();
        let path = under_stem(&path);
        let line = |(allow, pattern): &(bool, String)| format!("{}llow: {pattern}\n", if *allow { "A" } else { "Disa" });
        let file = parse(format!("User-agent: *\n{}", rules.iter().map(line).collect::<String>()));

        let (head, query) = path.split_at(path.find('?').unwrap_or(path.len()));
        let merged = (0..9).fold(head.to_owned(), |it, _| it.replace("//", "/")) + query;
        let (as_sent, merged) = (naive_line(&rules, &path), naive_line(&rules, &merged));
        let expected = [as_sent, merged].into_iter().flatten().find(|(allow, _)| !allow).or(as_sent);

        let judgement = file.judge(None, &path);
        prop_assert_eq!(judgement.citation().map(|it| (judgement.allowed(), it.line)), expected);
    }

    #[test]
    fn any_bytes_can_be_read(body in prop::collection::vec(any::<u8>(), 0..200)) {
        let file = parse([b"User-agent: *\nDisallow: /", &body[..]].concat());
        prop_assert!(file.judge(None, "/robots.txt").allowed());
        prop_assert!(file.notes().iter().all(|note| note.line > 2));
    }
}
