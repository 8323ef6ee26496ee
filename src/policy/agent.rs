//! The robots.txt name in a User-Agent.

use crate::config::is_name_byte;

/// The products that browsers themselves list.
const BROWSER_PARTS: &[&str] = &[
    "Mozilla",
    "AppleWebKit",
    "KHTML",
    "Gecko",
    "like",
    "compatible",
    "Chrome",
    "Chromium",
    "HeadlessChrome",
    "CriOS",
    "Safari",
    "Version",
    "Mobile",
    "Firefox",
    "FxiOS",
    "Edg",
    "Edge",
    "EdgA",
    "EdgiOS",
    "OPR",
    "OPT",
    "OPX",
    "Opera",
    "Presto",
    "Trident",
    "MSIE",
    "Vivaldi",
    "Brave",
    "SamsungBrowser",
    "YaBrowser",
    "Yowser",
    "Ubuntu",
    "Debian",
    "Fedora",
    "Build",
    "Ddg",
    "GSA",
];

/// What HTTP libraries call themselves, which tells a site nothing of who is crawling.
const LIBRARIES: &[&str] = &[
    "crawlgate",
    "curl",
    "Wget",
    "python-requests",
    "Python-urllib",
    "python-urllib3",
    "python-httpx",
    "Python",
    "aiohttp",
    "Scrapy",
    "node",
    "node-fetch",
    "undici",
    "axios",
    "got",
    "Go-http-client",
    "Java",
    "Java-http-client",
    "Apache-HttpClient",
    "okhttp",
    "Ruby",
    "libwww-perl",
    "GuzzleHttp",
    "colly",
];

fn is_in(list: &[&str], name: &str) -> bool {
    list.iter().any(|known| known.eq_ignore_ascii_case(name))
}

/// The first product that is no part of a browser's own string.
pub fn agent_name(user_agent: &str) -> Option<&str> {
    let (mut depth, mut follows_compatible) = (0u32, false);
    for piece in user_agent.split_inclusive(['(', ')', '[', ']', ';', ',', ' ', '\t']) {
        let word = piece.trim_end_matches(['(', ')', '[', ']', ';', ',', ' ', '\t']);
        // A comment describes the platform, except after `compatible`, in `Name/1.0`, or in a telling name.
        let has_version = word
            .split_once('/')
            .is_some_and(|(_, it)| it.starts_with(|c: char| c.is_ascii_digit()));
        let is_telling =
            ["Bot", "bot", "rawler", "pider"].iter().any(|ending| word.ends_with(ending));
        if let Some(name) = product_name(word)
            .filter(|_| depth == 0 || follows_compatible || has_version || is_telling)
        {
            return Some(name);
        }
        follows_compatible =
            word.eq_ignore_ascii_case("compatible") || follows_compatible && word.is_empty();
        depth = (depth + u32::from(piece.ends_with(['(', '['])))
            .saturating_sub(u32::from(piece.ends_with([')', ']'])));
    }
    None
}

fn product_name(word: &str) -> Option<&str> {
    let name = &word[..word.bytes().take_while(|&byte| is_name_byte(byte)).count()];
    let is_contact = word.contains('@') || word[name.len()..].starts_with("://");
    (name.contains(|c: char| c.is_ascii_alphabetic()) && !is_contact && !is_in(BROWSER_PARTS, name))
        .then_some(name)
}

/// Whether a site could not tell from this name who to contact, or whom to address in robots.txt.
pub fn is_anonymous(agent: Option<&str>) -> bool {
    agent.is_none_or(|name| is_in(LIBRARIES, name))
}

#[cfg(test)]
mod tests {
    use super::agent_name;

    #[test]
    fn a_crawlers_name_is_found_wherever_it_stands() {
        for user_agent in [
            "AcmeBot",
            "AcmeBot/1.2 (+https://acme.example/bot)",
            "Mozilla/5.0 (compatible; AcmeBot/1.2)",
            "Mozilla/5.0 (compatible, AcmeBot/1.2)",
            "Mozilla/5.0 (X11; Linux x86_64 AcmeBot/1.0)",
            "Mozilla/5.0 (X11; Linux; AcmeBot; +https://a)",
            "Mozilla/5.0 (X11) Safari/537.36 [AcmeBot/1]",
            "Mozilla/5.0 (compatible; AcmeBot; ops@acme.example)",
            "Mozilla/5.0 (X11; Linux) Chrome/156 Safari/537.36 AcmeBot/1.2",
            "Mozilla/5.0 AppleWebKit/537.36 (KHTML, like Gecko; compatible; AcmeBot/2.1; +http://a) Chrome/9",
            "Mozilla/5.0 AppleWebKit/537.36 (KHTML, like Gecko); compatible; AcmeBot/1.0; +https://a",
            "Mozilla/5.0 (Macintosh) AppleWebKit/605 (KHTML, like Gecko) Version/17 Safari/605 (AcmeBot/0.1; +http://a)",
        ] {
            assert_eq!(agent_name(user_agent), Some("AcmeBot"), "{user_agent}");
        }
    }

    #[test]
    fn a_plain_browser_has_no_name() {
        for user_agent in [
            "",
            "Mozilla/5.0 (Windows NT 10.0; Win64; x64) AppleWebKit/537.36 (KHTML, like Gecko) Chrome/156.0 Safari/537.36 Edg/156.0",
            "Mozilla/5.0 (X11; Ubuntu; Linux x86_64; rv:140.0) Gecko/20100101 Firefox/140.0",
            "Mozilla/5.0 (iPhone; CPU iPhone OS 17_0 like Mac OS X) AppleWebKit/605.1.15 (KHTML, like Gecko) Version/17.0 Mobile/15E148 Safari/604.1",
            "Mozilla/5.0 (Linux; Android 9; moto g(7) play Build/PPY29; wv) Chrome/90 Mobile Safari/537.36",
            "Mozilla/5.0 (compatible; MSIE 9.0; Windows NT 6.1; Trident/5.0)",
            "Mozilla/5.0 (Windows NT 10.0; Trident/7.0; rv:11.0) like Gecko",
        ] {
            assert_eq!(agent_name(user_agent), None, "{user_agent}");
        }
    }
}
