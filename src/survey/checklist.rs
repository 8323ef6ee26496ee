//! Prints an audit as text.

use std::fmt;
use std::time::Duration;

use super::Audit;
use crate::http::refusal::Reason;
use crate::signing::Form;
use crate::util::text::{counted, format_duration, grouped, printable};

const MAX_LISTED: usize = 30;

/// The lines under a heading. Most hold text from the site, so each is escaped when printed.
#[derive(Default)]
struct Section(Vec<String>);

impl Section {
    fn line(&mut self, line: impl Into<String>) {
        self.0.push(line.into());
    }

    fn list(&mut self, lines: impl ExactSizeIterator<Item = String>) {
        let more = lines.len().saturating_sub(MAX_LISTED);
        self.0.extend(lines.take(MAX_LISTED).map(|line| format!("  {line}")));
        self.0.extend((more > 0).then(|| format!("  and {more} more, which --json lists")));
    }

    fn list_under(&mut self, heading: &str, lines: impl Iterator<Item = String>) {
        let lines: Vec<_> = lines.collect();
        if !lines.is_empty() {
            self.line(heading);
            self.list(lines.into_iter());
        }
    }
}

fn seconds(seconds: f64) -> String {
    format_duration(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX))
}

impl Audit {
    fn robots_txt(&self, out: &mut Section) {
        let robots = &self.summary.robots;
        if let Some((reason, cause)) = &self.summary.refusal
            && *reason != Reason::RobotsDisallow
        {
            out.line(format!("The gate refuses this site ({}): {cause}", reason.name()));
        }
        let Some(status) = robots.status else { return };
        let redirect =
            robots.redirected_to.as_ref().map(|url| format!(", at {url}")).unwrap_or_default();
        let rules = counted(robots.rules.len() as u64, "rule");
        let group = match &robots.group {
            Some(group) => format!("The group for {group} applies, with {rules}."),
            None => "No group applies, so nothing is disallowed.".into(),
        };
        out.line(format!("It answered {status}{redirect}. {group}"));
        out.list(robots.rules.iter().map(|it| format!("line {:<4} {}", it.line, it.rule)));
        let asked = robots.delay.map_or("no delay".into(), seconds);
        let kept = seconds(self.summary.pace.delay);
        out.line(format!("It asks for {asked}. The gate will keep {kept} between requests."));
        out.list_under("Ignored or surprising:", robots.notes.iter().map(ToString::to_string));
    }

    fn ai_crawlers(&self, out: &mut Section) {
        for it in &self.summary.ai_crawlers {
            let named = if it.named { ", by name" } else { "" };
            out.line(format!("{:28} {:9} {}{named}", it.name, it.purpose.name(), it.treatment));
        }
    }

    fn signals(&self, out: &mut Section) {
        let signals = &self.summary.signals;
        let ours = self.summary.purposes;
        out.line(match (signals.len(), ours.is_empty()) {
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
            return out.line("robots.txt names none, and there is no /sitemap.xml.");
        }
        let urls = counted(walk.urls, "URL");
        let files = counted(walk.files.len() as u64, "file");
        out.line(format!("{urls} in {files}, of which we may fetch {}.", grouped(walk.allowed)));
        let time = seconds(self.crawl_seconds);
        out.line(format!("At the pace in force, those on this site take {time}."));
        let rules = walk.top_exclusions().into_iter();
        let rules = rules.map(|(rule, count)| format!("{:>9}  {rule}", grouped(count)));
        out.list_under("Excluded by:", rules);
        let others = walk.other_hosts.iter().map(|(origin, it)| {
            format!("{origin}: {}, {} allowed", counted(it.urls, "URL"), grouped(it.allowed))
        });
        out.list_under("Other hosts, each with its own robots.txt:", others);
        let problems = walk
            .files
            .iter()
            .filter_map(|it| Some(format!("{}: {}", it.url, it.problem.as_ref()?)));
        out.list_under("Not read in full:", problems.chain(walk.limits_reached.iter().cloned()));
    }

    fn identity(&self, out: &mut Section) {
        let identity = &self.summary.identity;
        out.line(&identity.user_agent);
        out.line(if identity.names_us {
            "It names us."
        } else {
            "It does not say who we are. Set identity.user_agent."
        });
        out.line(if identity.gives_contact {
            "It gives a contact."
        } else {
            "It gives no contact. Add a URL or an address, like (+https://acme.example/bot)."
        });
        out.line(match &identity.signature {
            Some(it) => {
                let form = if it.form == Form::Ietf { "ietf" } else { "cloudflare" };
                format!("We sign our requests as {}, in the {form} form, with the key {}.", it.agent, it.key_id)
            }
            None if identity.has_signing_key => "We do not sign requests to this site: it is plain http, or has signature = \"off\".".into(),
            None => "We do not sign our requests, so anyone can claim this name. See identity.signing_key.".into(),
        });
    }

    fn for_a_person(&self, out: &mut Section) {
        out.line("Nothing above makes a crawl legal or illegal. Someone has to answer these:");
        out.list(self.questions.iter().map(|question| format!("[ ] {question}")));
        out.line(match &self.home_page_problem {
            Some(problem) => format!("The home page could not be read: {problem}"),
            None if self.links.is_empty() => {
                "The home page has no link that looks like terms, privacy or an API.".into()
            }
            None => "From the home page:".into(),
        });
        out.list(self.links.iter().map(|link| format!("{:8} {}", link.kind, link.url)));
        if let Some(review) = &self.summary.review {
            let note = review.note.as_deref().unwrap_or_default();
            out.line(format!("Reviewed by {} on {}. {note}", review.by, review.on));
        }
        if let Some(block) = &self.summary.site_block {
            out.list_under("Then record it in the settings:", block.lines().map(String::from));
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
            }
            for line in &section.0 {
                writeln!(f, "  {}", printable(line.trim_end()))?;
            }
        }
        Ok(())
    }
}
