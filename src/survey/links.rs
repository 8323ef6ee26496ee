//! Finds the links on a home page that a person should read before a crawl.

use html5gum::Token;
use serde::Serialize;

use crate::signals::tokens;
use crate::target::Target;

const MAX_OF_A_KIND: usize = 3;
const KINDS: [(&str, &[&str]); 3] = [
    (
        "privacy",
        &[
            "privacy",
            "datenschutz",
            "datenschutzerklärung",
            "confidentialité",
            "privacidad",
            "gdpr",
        ],
    ),
    (
        "terms",
        &[
            "terms",
            "tos",
            "conditions",
            "legal",
            "agb",
            "nutzungsbedingungen",
            "cgu",
            "términos",
            "licence",
            "license",
        ],
    ),
    ("api", &["api", "apis", "developer", "developers", "opendata"]),
];

#[derive(Debug, PartialEq, Serialize)]
pub struct Link {
    pub kind: &'static str,
    pub url: String,
}

/// By the words of a link's text or address.
pub fn worth_reading(page: &Target, html: &str) -> Vec<Link> {
    let (mut links, mut open) = (Vec::<Link>::new(), None);
    for token in tokens(html) {
        match (token, &mut open) {
            (Token::StartTag(tag), open) if tag.name.as_slice() == b"a" => {
                *open = tag
                    .attributes
                    .get(&b"href"[..])
                    .map(|href| (String::from_utf8_lossy(href).into_owned(), String::new()));
            }
            (Token::String(text), Some((_, words))) => {
                words.extend([" ", &String::from_utf8_lossy(&text)])
            }
            (Token::EndTag(tag), open) if tag.name.as_slice() == b"a" => {
                let is_new = |link: &Link| {
                    !links.contains(link)
                        && links.iter().filter(|it| it.kind == link.kind).count() < MAX_OF_A_KIND
                };
                links.extend(
                    open.take()
                        .and_then(|(href, text)| classify(page, &href, &text))
                        .filter(is_new),
                );
            }
            _ => {}
        }
    }
    links
}

fn classify(page: &Target, href: &str, text: &str) -> Option<Link> {
    let all = format!("{text} {}", href.split('?').next()?).to_lowercase();
    let (kind, _) = KINDS.iter().find(|(_, known)| {
        all.split(|c: char| !c.is_alphabetic()).any(|word| known.contains(&word))
    })?;
    Some(Link { kind, url: page.join(href).ok()?.masked() })
}
