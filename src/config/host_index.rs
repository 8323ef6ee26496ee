//! Finds the entry for a host with one look-up per label, however many entries there are.

use foldhash::HashMap;

use super::HostPattern;
use crate::target::site_name;

#[derive(Debug, Default)]
pub struct HostIndex {
    exact: HashMap<String, usize>,
    /// The entries that also cover a name's twin, by the name that the two share.
    by_site: HashMap<String, usize>,
    /// Keyed by what follows the `*`: `.example.com`, or nothing for `*` alone.
    by_suffix: HashMap<String, usize>,
}

impl HostIndex {
    /// Returns the entry that already had this pattern, if one did.
    pub(super) fn insert(
        &mut self,
        pattern: &HostPattern,
        entry: usize,
        covers_twin: bool,
    ) -> Option<usize> {
        if let Some(suffix) = pattern.0.strip_prefix('*') {
            return self.by_suffix.insert(suffix.into(), entry);
        }
        if covers_twin {
            self.by_site.insert(site_name(&pattern.0).into(), entry);
        }
        self.exact.insert(pattern.0.clone(), entry)
    }

    /// The entry whose pattern fits the host most closely.
    pub(super) fn matching(&self, host: &str) -> Option<usize> {
        self.exact.get(host).copied().or_else(|| self.by_wildcard(host))
    }

    /// As `matching`, but the twin's entry comes before a wildcard that is wider than the site.
    pub(super) fn covering(&self, host: &str) -> Option<usize> {
        let twin = || {
            let name = site_name(host);
            let entry = self.by_site.get(name)?;
            // `*.example.com` names `www.example.com`.
            let dot = (host.len() - name.len()).checked_sub(1);
            dot.and_then(|dot| self.by_suffix.get(&host[dot..])).or(Some(entry))
        };
        self.exact.get(host).or_else(twin).copied().or_else(|| self.by_wildcard(host))
    }

    fn by_wildcard(&self, host: &str) -> Option<usize> {
        if self.by_suffix.is_empty() {
            return None;
        }
        let suffixes = host.match_indices('.').map(|(at, _)| &host[at..]);
        suffixes.chain([""]).find_map(|suffix| self.by_suffix.get(suffix)).copied()
    }
}
