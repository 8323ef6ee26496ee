//! An audit, for a person.

use std::fmt;
use std::time::Duration;

use super::Audit;
use crate::http::refusal::Reason;
use crate::util::text::{counted, format_duration, grouped, printable};

const MAX_LISTED: usize = 30;

/// Lines under a heading. Each is made printable, as most hold a site's own words.
#[derive(Default)]
struct Section(Vec<String>);

impl Section {
    fn say(&mut self, line: impl Into<String>) {
        self.0.push(line.into());
    }

    fn list(&mut self, lines: impl ExactSizeIterator<Item = String>) {
        let more = lines.len().saturating_sub(MAX_LISTED);
        self.0.extend(lines.take(MAX_LISTED).map(|line| format!("  {line}")));
        self.0.extend((more > 0).then(|| format!("  and {more} more, which --json lists")));
    }
}

fn seconds(seconds: f64) -> String {
    format_duration(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX))
}

impl Audit {
    fn robots_txt(&self, out: &mut Section) {
        let robots = &self.summary.robots;
        if let Some((reason, cause)) =
            self.summary.refusal.as_ref().filter(|(reason, _)| *reason != Reason::RobotsDisallow)
        {
            out.say(format!("The gate refuses this site ({}): {cause}", reason.name()));
        }
        let Some(status) = robots.status else { return };
        let redirect =
            robots.redirected_to.as_ref().map(|url| format!(", at {url}")).unwrap_or_default();
        match &robots.group {
            Some(group) => out.say(format!(
                "It answered {status}{redirect}. The group for {group} applies, with {}.",
                counted(robots.rules.len() as u64, "rule")
            )),
            None => out.say(format!(
                "It answered {status}{redirect}. No group applies, so nothing is disallowed."
            )),
        }
        out.list(robots.rules.iter().map(|it| format!("line {:<4} {}", it.line, it.rule)));
        let asked = robots.delay.map_or("no delay".into(), seconds);
        out.say(format!(
            "It asks for {asked}. The gate will keep {} between requests.",
            seconds(self.summary.pace.delay)
        ));
        if !robots.notes.is_empty() {
            out.say("Ignored or surprising:");
            out.list(robots.notes.iter().map(|note| note.to_string()));
        }
    }

    fn ai_crawlers(&self, out: &mut Section) {
        for it in &self.summary.ai_crawlers {
            out.say(format!(
                "{:20} {:9} {}{}",
                it.name,
                it.purpose.name(),
                it.treatment,
                if it.named { ", by name" } else { "" }
            ));
        }
    }

    fn signals(&self, out: &mut Section) {
        let (signals, ours) = (&self.summary.signals, self.summary.purposes);
        out.say(match (signals.len(), ours.is_empty()) {
            (0, _) => "None were found. Other pages than the home page may have their own.".into(),
            (_, true) => {
                "No purposes are declared, so none of these refuses anything. See --purpose.".into()
            }
            (_, false) => format!("Our purposes are: {ours}."),
        });
        out.list(signals.iter().map(|it| {
            let effect = match it.reserves.shared_with(ours).is_empty() {
                _ if it.reserves.is_empty() => "reserves nothing".into(),
                true => format!("reserves {}", it.reserves),
                false => format!("reserves {}: REFUSES US", it.reserves),
            };
            format!("{} ({}) {effect}", it.text, it.whereabouts())
        }));
    }

    fn sitemaps(&self, out: &mut Section) {
        let walk = &self.sitemaps;
        if walk.files.is_empty() {
            return out.say("robots.txt names none, and there is no /sitemap.xml.");
        }
        out.say(format!(
            "{} in {}, of which we may fetch {}.",
            counted(walk.urls, "URL"),
            counted(walk.files.len() as u64, "file"),
            grouped(walk.allowed)
        ));
        out.say(format!(
            "At the pace in force, those on this site take {}.",
            seconds(self.crawl_seconds)
        ));
        let problems = walk
            .files
            .iter()
            .filter_map(|file| Some(format!("{}: {}", file.url, file.problem.as_ref()?)));
        let others = walk.other_hosts.iter().map(|(origin, it)| {
            format!("{origin}: {}, {} allowed", counted(it.urls, "URL"), grouped(it.allowed))
        });
        for (heading, lines) in [
            (
                "Excluded by:",
                walk.most_excluding()
                    .iter()
                    .map(|&(rule, count)| format!("{:>9}  {rule}", grouped(count)))
                    .collect(),
            ),
            ("Other hosts, each with its own robots.txt:", others.collect()),
            (
                "Not read in full:",
                problems.chain(walk.limits_reached.iter().cloned()).collect::<Vec<_>>(),
            ),
        ] {
            if !lines.is_empty() {
                out.say(heading);
                out.list(lines.into_iter());
            }
        }
    }

    fn identity(&self, out: &mut Section) {
        let identity = &self.summary.identity;
        out.say(&identity.user_agent);
        out.say(if identity.names_us {
            "It names us."
        } else {
            "It does not say who we are. Set identity.user_agent."
        });
        out.say(if identity.gives_contact {
            "It gives a contact."
        } else {
            "It gives no contact. Add a URL or an address, like (+https://acme.example/bot)."
        });
    }

    fn for_a_person(&self, out: &mut Section) {
        out.say("Nothing above makes a crawl legal or illegal. Someone has to answer these:");
        out.list(self.questions.iter().map(|question| format!("[ ] {question}")));
        out.say(match &self.home_page_problem {
            Some(problem) => format!("The home page could not be read: {problem}"),
            None if self.links.is_empty() => {
                "The home page has no link that looks like terms, privacy or an API.".into()
            }
            None => "From the home page:".into(),
        });
        out.list(self.links.iter().map(|link| format!("{:8} {}", link.kind, link.url)));
        if let Some(review) = &self.summary.review {
            out.say(format!(
                "Reviewed by {} on {}. {}",
                review.by,
                review.on,
                review.note.as_deref().unwrap_or_default()
            ));
        }
        if let Some(block) = &self.summary.site_block {
            out.say("Then record it in the settings:");
            out.list(block.lines().map(String::from).collect::<Vec<_>>().into_iter());
        }
    }
}

impl fmt::Display for Audit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        type Write = fn(&Audit, &mut Section);
        let sections: [(&str, Write); 6] = [
            ("robots.txt", Self::robots_txt),
            ("AI crawlers", Self::ai_crawlers),
            ("Usage signals and licences", Self::signals),
            ("Sitemaps", Self::sitemaps),
            ("Our User-Agent", Self::identity),
            ("What only a person can settle", Self::for_a_person),
        ];
        writeln!(f, "Audit of {}", self.site)?;
        for (heading, write) in sections {
            let mut section = Section::default();
            write(self, &mut section);
            if !section.0.is_empty() {
                writeln!(f, "\n{heading}")?;
                section
                    .0
                    .iter()
                    .try_for_each(|line| writeln!(f, "  {}", printable(line.trim_end())))?;
            }
        }
        Ok(())
    }
}
