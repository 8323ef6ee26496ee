use hyper::HeaderMap;

use super::*;
use crate::robots::RobotsTxt;

fn reserved(signals: impl IntoIterator<Item = Signal>) -> String {
    signals.into_iter().flat_map(|signal| signal.reserves.iter()).collect::<Purposes>().to_string()
}

#[test]
fn in_robots() {
    for (lines, expected) in [
        ("Content-Signal: search=yes, AI-Train = No, use=x", "ai-train"),
        ("Content-Signal: ai-train=no|Content-Signal: /blog ai-train=yes", ""),
        ("Content-Signal: ai-train=no|Content-Signal: /blog search=no", "search, ai-train"),
        ("Content-Signal: ai-train=yes|Content-Signal: /shop ai-train=no", ""),
        ("Content-Signal: /blog ai-input=yes|Content-Signal: /blog ai-input=no", "ai-input"),
        ("Content-Signal: ai-train=no|Allow: /|User-agent: Ours|Allow: /", "ai-train"),
        ("Content-Signal: ai-train=no|Allow: /|User-agent: Ours|Content-Signal: search=yes", ""),
        ("Allow: /|User-agent: Theirs|Content-Signal: ai-train=no", ""),
        ("Content-Usage: train-ai=n, ai-use=n;a=1, search=y", "ai-input, ai-train"),
        ("Content-Usage: train-ai=n, train-ai=y", ""),
        ("Content-Usage: train-ai=no, search=\"n\"", ""),
        ("Content-Usage: Train-AI=n, search=n", ""),
        ("Content-Usage: train-ai=n|Content-Usage: /blog/ search=n", "search"),
        ("Allow: /|User-agent: __usage_ai-training|Disallow: /blog", "ai-train"),
        ("Disallow: /blog|User-agent: Theirs|Disallow: /", ""),
        ("Allow: /|User-agent: gptbot|Disallow: /", "ai-train"),
        (
            "Allow: /|User-agent: PerplexityBot|Disallow: /blog|User-agent: CCBot|Disallow: /shop",
            "ai-input",
        ),
        ("Allow: /|User-agent: GPTBot|Disallow: /|User-agent: Ours|Allow: /", ""),
        ("License: https://a.test/license.xml", ""),
    ] {
        let file = RobotsTxt::parse(format!("User-agent: *\n{}", lines.replace('|', "\n")));
        let signals = in_robots_txt(&file, Some("Ours"), "/blog/1", &Default::default());
        assert_eq!(reserved(signals), expected, "{lines}");
    }
}

#[test]
fn in_headers() {
    for (name, lines, expected) in [
        ("x-robots-tag", "NoIndex, noimageai", "search, ai-train"),
        ("x-robots-tag", "theirs: noindex, noai", ""),
        ("x-robots-tag", "theirs: noindex|noai", "ai-train"),
        ("x-robots-tag", "theirs: noai, ours: none", "search"),
        ("x-robots-tag", "max-image-preview: none, noai", "ai-train"),
        ("x-robots-tag", "unavailable_after: Fri, 25 Jun 2027 15:00:00 GMT, noai", "ai-train"),
        ("tdm-reservation", "1", "tdm"),
        ("tdm-reservation", "0", ""),
        ("content-usage", "search=n|search=y, train-ai=n", "ai-train"),
    ] {
        let fields: HeaderMap =
            lines.split('|').map(|line| (name.parse().unwrap(), line.parse().unwrap())).collect();
        assert_eq!(reserved(in_fields(&fields, Some("Ours"))), expected, "{lines}");
    }
}

#[test]
fn in_pages() {
    for (html, expected) in [
        ("<META CONTENT='no&#97;i' NAME=Robots>", "ai-train"),
        ("<meta name=ours content=noindex><meta name=theirs content=noai>", "search"),
        ("<svg><title/></svg><meta name=robots content=noai>", "ai-train"),
        ("<noscript><meta name=robots content=noai></noscript>", "ai-train"),
        ("<meta name='tdm-reservation' content='1'/>", "tdm"),
        (
            "<!-- <meta name=robots content=noai> --><script>'<meta name=robots content=noai>'</script>",
            "",
        ),
        ("<title><meta name=robots content=noai></title><input name=robots content=noai>", ""),
    ] {
        assert_eq!(reserved(in_html(html.as_bytes(), Some("Ours"))), expected, "{html}");
    }
}

#[test]
fn in_tdm_rep_the_first_match_wins() {
    let file = TdmRep::parse(
        br#"[7, {"location": "/a/*", "tdm-reservation": 1}, {"location": "/a/free", "tdm-reservation": 0},
            {"location": "/b", "tdm-reservation": 0}, {"location": "/", "tdm-reservation": "1"}]"#,
    );
    let found = ["/a/free", "/b", "/c"].map(|path| reserved(file.signal_for(path)));
    assert_eq!(found, ["tdm", "", "tdm"]);
    assert_eq!(TdmRep::parse(b"<html>").signal_for("/"), None);
}

#[test]
fn a_page_is_tokenized_only_as_far_as_its_last_signal() {
    let head = "<meta charset=utf-8><meta name=robots content=noai>";
    let body = "<p>text<meta itemprop=price content=3><meta name=theirs content=noai>".repeat(9);
    assert_eq!(html::end_of_signals(&format!("{head}{body}"), Some("ours")), head.len());
    assert_eq!(html::end_of_signals(&body, Some("ours")), 0);
}

#[rustfmt::skip]
const PIECES_OF_HTML: &[&str] = &[
    "<meta", "<META", "<mEta", "<metadata", "<meta name=robots content=noai>", "<meta name=x>",
    "<meta name=robots content='", "<Meta content=noindex name='Ours'/>", " name=robots", " NAME",
    " name='tdm-reservation'", " name=\"r&#111;bots\"", " content=1", " content=noai", "=", "ours",
    ">", "/>", "/", "<", "'", "\"", " ", "\r\n", "\r", "\0", "&", "&gt", "é", "<p", "</p", "<!--", "-->",
    "<script>", "</script>", "<title>", "</title>", "<style>", "</style", "<![CDATA[", "<?", "<!",
    "<plaintext>", "<noscript>", "</noscript>",
];

proptest::proptest! {
    #![proptest_config(proptest::test_runner::Config::with_cases(5_000))]

    #[test]
    fn a_page_has_the_signals_that_the_full_tokenizer_finds(
        pieces in proptest::collection::vec(proptest::sample::select(PIECES_OF_HTML), 0..30),
    ) {
        let (page, agent) = (pieces.concat(), Some("ours"));
        assert_eq!(in_html(page.as_bytes(), agent), html::in_every_tag(&page, agent), "{page:?}");
    }
}
