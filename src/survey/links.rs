//! Finds the links on a home page that a person should read before a crawl.

use html5gum::Token;
use serde::Serialize;

use crate::signals::tokens;
use crate::target::Target;

const MAX_OF_A_KIND: usize = 3;
/// Each kind of link, and the words that mark it.
const KINDS: [(&str, &str); 3] = [
    ("privacy", "privacy datenschutz datenschutzerklärung confidentialité privacidad gdpr"),
    ("terms", "terms tos conditions legal agb nutzungsbedingungen cgu términos licence license"),
    ("api", "api apis developer developers opendata"),
];

#[derive(Debug, PartialEq, Serialize)]
pub struct Link {
    pub kind: &'static str,
    pub url: String,
}

/// Chooses links by the words in their text or URL.
pub fn worth_reading(page: &Target, html: &str) -> Vec<Link> {
    let mut links = Vec::<Link>::new();
    // The `href` and the text so far of the open `<a>`.
    let mut href = None;
    let mut text = String::new();
    for token in tokens(html) {
        match token {
            Token::StartTag(tag) if tag.name.as_slice() == b"a" => {
                let value = tag.attributes.get(&b"href"[..]);
                href = value.map(|it| String::from_utf8_lossy(it).into_owned());
                text.clear();
            }
            Token::String(more) if href.is_some() => {
                text.extend([" ", &String::from_utf8_lossy(&more)])
            }
            Token::EndTag(tag) if tag.name.as_slice() == b"a" => {
                let link = href.take().and_then(|href| classify(page, &href, &text));
                if let Some(link) = link
                    && !links.contains(&link)
                    && links.iter().filter(|it| it.kind == link.kind).count() < MAX_OF_A_KIND
                {
                    links.push(link);
                }
            }
            _ => {}
        }
    }
    links
}

fn classify(page: &Target, href: &str, text: &str) -> Option<Link> {
    let all = format!("{text} {}", href.split('?').next()?).to_lowercase();
    let has_word = |known| all.split(|c: char| !c.is_alphabetic()).any(|word| word == known);
    let (kind, _) = KINDS.iter().find(|(_, words)| words.split(' ').any(has_word))?;
    Some(Link { kind, url: page.join(href).ok()?.masked() })
}
