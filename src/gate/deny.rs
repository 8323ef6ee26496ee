//! The emergency stop: `crawlgate deny`, stored, journalled and shared with the fleet.

use std::io::ErrorKind;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use jiff::Timestamp;

use super::Gate;
use crate::config::{ConfigDuration, HostName};
use crate::journal::Record;
use crate::store::write_atomically;
use crate::target::{is_public_suffix, site_name};
use crate::upstream::Denial;
use crate::util::text::printable;

/// A `www.` or a wildcard stands for the whole site, but `www.gov.uk` is not all of `gov.uk`.
pub fn parse_domain(text: &str) -> Result<String, String> {
    let host: HostName = text.trim().trim_start_matches("*.").trim_start_matches('.').parse()?;
    let site = site_name(&host.0);
    Ok(if is_public_suffix(site) { host.0 } else { site.into() })
}

pub fn parse_why(text: &str) -> Result<String, &'static str> {
    match text.trim() {
        "" => Err("give the reason, which refusals show"),
        text if text.len() > 1000 => Err("keep it within 1,000 bytes"),
        text => Ok(text.into()),
    }
}

pub fn parse_length(text: &str) -> Result<ConfigDuration, String> {
    let length: ConfigDuration = text.parse()?;
    if length.0.is_zero() { Err("it must be longer than zero".into()) } else { Ok(length) }
}

/// A damaged file is an error, since a gate that went on without it would visit those domains.
pub fn stored_denials(file: &Path) -> Result<Vec<Denial>> {
    let read = match std::fs::read(file) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        read => read.map_err(anyhow::Error::from).and_then(|it| Ok(serde_json::from_slice(&it)?)),
    };
    read.with_context(|| format!("cannot read the denied domains in {}", file.display()))
}

impl Gate {
    /// Those in force.
    pub fn denials(&self) -> Vec<Denial> {
        let mut all = self.policy().network.denials.all();
        all.retain(|it| it.is_in_force(Timestamp::now()));
        all
    }

    pub fn deny(&self, domain: String, why: String, length: Option<Duration>) -> Result<Denial> {
        let now = Timestamp::now();
        let until = length.map(|it| now.checked_add(it)).transpose()?;
        let denial = Denial { domain, why, changed_at: now, until, is_lifted: false };
        let detail = format!("{}: {}", denial.term(), denial.why);
        self.change_denial(denial.clone(), "DENY", detail).map(|()| denial)
    }

    /// Returns a wider denial that still covers the domain, if there is one.
    pub fn lift(&self, domain: &str) -> Result<Option<Denial>> {
        let denials = &self.policy().network.denials;
        let denial = match denials.find(domain) {
            Some(denial) if denial.domain == domain => denial,
            Some(wider) => bail!("{domain} is denied as part of {0}: lift {0}", wider.domain),
            None => bail!("{domain} is not denied. `crawlgate deny` lists the domains that are"),
        };
        let detail = format!("it was denied because: {}", denial.why);
        let lifted = Denial { changed_at: Timestamp::now(), is_lifted: true, ..denial };
        self.change_denial(lifted, "LIFT", detail)?;
        Ok(denials.find(domain))
    }

    /// The change takes effect first, so that a full disk cannot keep traffic from stopping.
    fn change_denial(&self, mut denial: Denial, action: &str, detail: String) -> Result<()> {
        // It must count as the latest, even if the last change came from a gate whose clock is ahead.
        let all = self.policy().network.denials.all();
        if let Some(last) = all.iter().find(|it| it.domain == denial.domain) {
            denial.changed_at = denial.changed_at.max(last.changed_at + Duration::from_millis(1));
        }
        self.publish_denial(&denial);
        let stored = self.merge_denials(std::slice::from_ref(&denial));
        self.note(Record::of_action(action, &denial.domain, detail));
        stored.context("the change is in force, but a restart would undo it")?;
        self.journal.flush().context("the change is in force, but the journal cannot be written")
    }

    pub(super) fn publish_denial(&self, denial: &Denial) {
        if let Some(fleet) = &self.pacer.fleet {
            let text = serde_json::to_string(denial).expect("plain data");
            fleet.publish_denial(&denial.domain, denial.changed_at, denial.expires(), &text);
        }
    }

    pub(super) fn merge_denials(&self, incoming: &[Denial]) -> Result<()> {
        let denials = &self.policy().network.denials;
        let news = denials.merge(incoming, Timestamp::now());
        if news.is_empty() {
            return Ok(());
        }
        self.judge_all_again();
        for denial in news {
            let Denial { domain, why, .. } = &denial;
            match denial.is_in_force(Timestamp::now()) {
                true => tracing::warn!("{domain} is denied {}: {}", denial.term(), printable(why)),
                false => tracing::info!("{domain} is no longer denied"),
            }
        }
        let (_writing, file) = (self.denials_lock.lock(), self.state.denials());
        write_atomically(&file, &serde_json::to_vec_pretty(&denials.all())?, 0o600)
            .with_context(|| format!("cannot write {}", file.display()))
    }
}
