//! The robots.txt name in a User-Agent.

use crate::config::is_name_byte;

/// The products that browsers themselves list.
const BROWSER_PARTS: &str = "Mozilla AppleWebKit KHTML Gecko like compatible Chrome Chromium \
    HeadlessChrome CriOS Safari Version Mobile Firefox FxiOS Edg Edge EdgA EdgiOS OPR OPT OPX Opera \
    Presto Trident MSIE Vivaldi Brave SamsungBrowser YaBrowser Yowser Ubuntu Debian Fedora Build Ddg GSA";

/// What libraries, frameworks and runtimes call themselves. It tells a site nothing of who is crawling.
const LIBRARIES: &str = "crawlgate curl libcurl PycURL Wget HTTPie aria2 python-requests requests \
    Python-urllib python-urllib3 urllib3 python-httpx httpx Python-httplib2 Python CPython PyPy aiohttp \
    Twisted Scrapy curl_cffi cloudscraper Mechanize MechanicalSoup feedparser newspaper trafilatura node node-fetch undici \
    axios got superagent Deno Bun Crawlee jsdom Electron PhantomJS QtWebEngine Playwright Puppeteer \
    Selenium Go-http-client go-resty fasthttp colly Java Java-http-client Apache-HttpClient okhttp \
    Jsoup ktor-client Dalvik Nutch heritrix StormCrawler crawler4j Ruby Faraday rest-client HTTParty \
    Typhoeus libwww-perl LWP WWW-Mechanize PHP GuzzleHttp Symfony RestSharp reqwest ureq Dart httr \
    httr2 r-curl CFNetwork Darwin Linux Windows OpenSSL GnuTLS LibreSSL BoringSSL zlib brotli zstd \
    c-ares libidn2 libpsl libssh libssh2 nghttp2 librtmp OpenLDAP";

const BOT_ENDINGS: [&str; 5] = ["Bot", "bot", "rawler", "pider", "craper"];
const SEPARATORS: [char; 8] = ['(', ')', '[', ']', ';', ',', ' ', '\t'];
const MAX_NAMES: usize = 16;

fn is_in(list: &str, name: &str) -> bool {
    list.split(' ').any(|known| known.eq_ignore_ascii_case(name))
}

/// The crawler's own name wherever it stands, or else its library's. A plain browser has none.
pub fn agent_name(user_agent: &str) -> Option<&str> {
    agent_names(user_agent).first().copied()
}

/// Every name that a site might know the crawler by, with the likeliest first. No list knows
/// every library and browser, so the first may be one of those.
pub fn agent_names(user_agent: &str) -> Vec<&str> {
    let (mut depth, mut follows_compatible) = (0u32, false);
    let mut names = Vec::new();
    for piece in user_agent.split_inclusive(SEPARATORS) {
        let word = piece.trim_end_matches(SEPARATORS);
        if let Some(name) = product_name(word).filter(|_| names.len() < MAX_NAMES) {
            let is_product = follows_compatible
                || word[name.len()..].strip_prefix('/').is_some_and(is_version)
                || BOT_ENDINGS.iter().any(|ending| word.ends_with(ending));
            // Any other word is prose, unless it leads. In a browser's comment it is the platform.
            let is_prose = !is_product && (depth > 0 || !names.is_empty());
            if !is_prose || !names.is_empty() {
                names.push((is_prose, is_in(LIBRARIES, name), name));
            }
        }
        if !word.is_empty() {
            follows_compatible = word.eq_ignore_ascii_case("compatible");
        }
        depth = (depth + u32::from(piece.ends_with(['(', '['])))
            .saturating_sub(u32::from(piece.ends_with([')', ']'])));
    }
    names.sort_by_key(|&(is_prose, is_library, _)| (is_prose, is_library));
    names.into_iter().map(|(.., name)| name).collect()
}

fn is_version(text: &str) -> bool {
    text.trim_start_matches('v').starts_with(|c: char| c.is_ascii_digit())
}

fn product_name(word: &str) -> Option<&str> {
    let name = &word[..word.bytes().take_while(|&byte| is_name_byte(byte)).count()];
    let is_contact = word.contains('@') || word[name.len()..].starts_with("://");
    let is_name = name.trim_start_matches('v').contains(|c: char| c.is_ascii_alphabetic());
    (is_name && !is_contact && !is_in(BROWSER_PARTS, name)).then_some(name)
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
            "python-requests/2.32 AcmeBot/1.0",
            "Scrapy/2.11 (compatible; AcmeBot/1.0)",
            "Python/3.13 aiohttp/3.9 AcmeBot",
            "Faraday v2.7 (AcmeBot)",
            "AcmeBot Pywikibot/9.0",
            "AcmeBot/1.0 OtherBot/2.0 python-requests/2.32",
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
    fn a_library_a_description_or_a_comparison_does_not_replace_a_name() {
        for (user_agent, name) in [
            ("Scrapy/2.11 (+https://scrapy.org)", "Scrapy"),
            ("PycURL/7.45 libcurl/8.5 OpenSSL/3.0 zlib/1.3", "PycURL"),
            ("Scrapy/2.11 for research, contact: me@acme.example", "Scrapy"),
            ("curl/8.5 Acme/1.0", "Acme"),
            ("Acme/1.0 (web crawler) research-bot", "Acme"),
            ("Acme/1.0 (compatible; Googlebot/2.1; like TwitterBot/1.0)", "Acme"),
            ("Mozilla/5.0 (compatible; Googlebot/2.1)", "Googlebot"),
        ] {
            assert_eq!(agent_name(user_agent), Some(name), "{user_agent}");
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
