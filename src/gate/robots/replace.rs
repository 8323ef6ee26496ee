//! Whether a new answer replaces the file that is known. Only the site's own word lifts its rules:
//! a broken deploy, a login wall or a firewall must not. Pure.

use std::time::Duration;

use jiff::Timestamp;
use serde::de::IgnoredAny;

use super::Document;
use crate::policy::CachedRobots;
use crate::store::{MAX_STALE, Stale, StoredCopy};

/// How often the site is asked again, and how long it must go on saying that the file is gone.
const RETRY_EVERY: Duration = Duration::from_hours(1);

#[derive(PartialEq)]
enum Kind {
    File,
    /// A 404, a 410 or an empty file.
    Removed,
    Other,
}

fn kind(document: Document, copy: &CachedRobots) -> Kind {
    let StoredCopy { status, final_url, body, .. } = &copy.answer;
    let is_genuine = || match document {
        Document::RobotsTxt => copy.file.has_directives(),
        Document::TdmRep => {
            serde_json::from_str::<Vec<IgnoredAny>>(&encoding_rs::UTF_8.decode(body).0).is_ok()
        }
    };
    // What a login page or an error page answers says nothing about the file.
    let is_about_file = final_url.as_deref().is_none_or(|url| document.is_named_in(url));
    match status {
        200..300 if is_genuine() => Kind::File,
        200 if is_about_file && copy.file.is_blank() => Kind::Removed,
        404 | 410 if is_about_file => Kind::Removed,
        _ => Kind::Other,
    }
}

/// What the site answers, if that says neither what its rules are nor that it has none.
pub fn in_place_of_file(document: Document, copy: &CachedRobots) -> Option<String> {
    match &copy.answer.stale {
        Some(stale) => stale.removed_at.is_none().then(|| stale.answer.clone()),
        None => (kind(document, copy) == Kind::Other || copy.file.is_html_page())
            .then(|| in_words(copy)),
    }
}

/// The known file, marked as stale, if it is to stay in force in place of the new answer.
pub fn kept(document: Document, known: &CachedRobots, new: &CachedRobots) -> Option<StoredCopy> {
    let new_kind = match kind(document, new) {
        // A page may quote a robots.txt. It is believed only where the known file is a page too.
        Kind::File if new.file.is_html_page() && !known.file.is_html_page() => Kind::Other,
        other => other,
    };
    if new_kind == Kind::File || kind(document, known) != Kind::File {
        return None;
    }
    let now = new.answer.fetched_at;
    let has_passed = |time: Duration, since: Timestamp| since + time <= now;
    let mut removed_at = known.answer.stale.as_ref().and_then(|it| it.removed_at);
    if new_kind == Kind::Removed {
        let first_seen = *removed_at.get_or_insert(now);
        if known.was_resumed() || has_passed(RETRY_EVERY, first_seen) {
            return None;
        }
    }
    let last_served = known.last_served();
    (!has_passed(MAX_STALE, last_served)).then(|| StoredCopy {
        fetched_at: now,
        max_age: Some(new.answer.max_age.unwrap_or(RETRY_EVERY).min(RETRY_EVERY)),
        // A 403 for one agent leaves the others to fetch the file for themselves.
        only_for: new.answer.only_for.clone(),
        stale: Some(Stale { last_served, answer: in_words(new), removed_at }),
        ..known.answer.clone()
    })
}

fn in_words(copy: &CachedRobots) -> String {
    let (status, final_url) = (copy.answer.status_in_words(), &copy.answer.final_url);
    let body = match copy.has_file() {
        true if copy.file.is_blank() => " with an empty body",
        true => " with some other page",
        false => "",
    };
    let redirect = final_url.as_ref().map(|url| format!(" after a redirect to {url:.200}"));
    format!("{status}{body}{}", redirect.unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tls::sha256_hex;

    const RULES: &str = "User-agent: *\nDisallow: /private/";

    fn answer(status: u16, body: &'static str, minute: i64) -> StoredCopy {
        StoredCopy {
            status,
            body: body.into(),
            sha256: sha256_hex(body.as_bytes()),
            fetched_at: Timestamp::from_second(minute * 60).unwrap(),
            ..StoredCopy::default()
        }
    }

    /// The minute at which the rules are replaced, if the site goes on answering like this.
    fn replaced_at(document: Document, known: &'static str, new: StoredCopy) -> i64 {
        let mut known = answer(200, known, 0);
        let replaces = |&minute: &i64| {
            let new = StoredCopy { fetched_at: answer(0, "", minute).fetched_at, ..new.clone() };
            let kept = kept(document, &CachedRobots::new(known.clone()), &CachedRobots::new(new));
            kept.map(|kept| known = kept).is_none()
        };
        (30..).step_by(30).find(replaces).unwrap()
    }

    #[test]
    fn a_file_replaces_at_once_its_removal_after_an_hour_and_anything_else_after_30_days() {
        let (at_once, in_an_hour, in_30_days) = (30, 90, 30 * 24 * 60);
        for (status, body, path, expected) in [
            (200, "User-agent: *\nDisallow:", "", at_once),
            (200, "\u{feff}# Welcome\r\n\r\nuser-agent: *\r\n", "", at_once),
            (200, "Sitemap: https://a.test/s.xml", "", at_once),
            (200, "<b>Warning</b>\nUser-agent: *\nDisallow: /x", "", at_once),
            (200, "User-agent: *\nAllow: /", "/rules", at_once),
            (404, "", "", in_an_hour),
            (410, "", "/robots.txt", in_an_hour),
            (200, "\r\n# Nothing here\n", "", in_an_hour),
            (200, "", "/login?next=/robots.txt", in_30_days),
            (404, "", "/login", in_30_days),
            (200, "<html>\nUser-Agent: AcmeBot\nHost: a.test", "", in_30_days),
            (200, "{\"error\": \"maintenance\"}", "", in_30_days),
            (200, "Allow: GET, HEAD", "", in_30_days),
            (200, "User-Agent: AcmeBot/1.0\nRequest blocked", "", in_30_days),
            (200, "<!DOCTYPE html><pre>\nUser-agent: *\nDisallow: /x\n</pre>", "", in_30_days),
            (202, "", "", in_30_days),
            (302, "", "/robots.txt", in_30_days),
            (400, "", "", in_30_days),
            (403, "", "", in_30_days),
        ] {
            let final_url = (!path.is_empty()).then(|| format!("https://a.test{path}"));
            let new = StoredCopy { final_url, ..answer(status, body, 0) };
            assert_eq!(replaced_at(Document::RobotsTxt, RULES, new), expected, "{status} {body}");
        }
        assert_eq!(replaced_at(Document::RobotsTxt, "<html>", answer(403, "", 0)), at_once);
        for (body, expected) in [("[]", at_once), ("", in_an_hour), ("<html>", in_30_days)] {
            assert_eq!(replaced_at(Document::TdmRep, "[{}]", answer(200, body, 0)), expected);
        }
    }
}
