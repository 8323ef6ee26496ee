//! The domains that an operator has stopped all traffic to. Every transfer checks here.

use std::collections::BTreeMap;
use std::time::Duration;

use arc_swap::ArcSwap;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{ErrorKind, UpstreamError};
use crate::target::{Host, with_parents};
use crate::util::text::printable;

/// A denial that has ended is kept for this long, so that a gate which was away does not bring it back.
const KEEP_ENDED: Duration = Duration::from_hours(90 * 24);

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Denial {
    pub domain: String,
    pub why: String,
    /// Of two for one domain, the later counts.
    pub changed_at: Timestamp,
    pub until: Option<Timestamp>,
    /// Not a time, since another gate's clock may be behind.
    pub is_lifted: bool,
}

impl Denial {
    pub fn is_in_force(&self, now: Timestamp) -> bool {
        !self.is_lifted && self.until.is_none_or(|until| now < until)
    }

    /// When nobody needs to know of it any more.
    pub fn expires(&self) -> Option<Timestamp> {
        let ended = if self.is_lifted { self.changed_at } else { self.until? };
        ended.checked_add(KEEP_ENDED).ok()
    }

    /// As in "until 2027-01-09 14:30 UTC".
    pub fn term(&self) -> String {
        let until = |it: Timestamp| it.strftime("until %F %R UTC").to_string();
        self.until.map_or("until it is lifted".into(), until)
    }
}

#[derive(Default)]
pub struct Denials(ArcSwap<BTreeMap<String, Denial>>);

impl Denials {
    /// The one in force for a host, or for a domain that it is under.
    pub fn find(&self, host: &str) -> Option<Denial> {
        let all = self.0.load();
        if all.is_empty() {
            return None;
        }
        let mut found = with_parents(host).filter_map(|name| all.get(name));
        found.find(|it| it.is_in_force(Timestamp::now())).cloned()
    }

    pub fn check(&self, host: &Host) -> Result<(), UpstreamError> {
        let Some(denial) = self.find(host.as_str()) else { return Ok(()) };
        let (domain, term, why) = (&denial.domain, denial.term(), printable(&denial.why));
        let message = format!("all traffic to {domain} is stopped {term}: {why}");
        Err(UpstreamError::new(ErrorKind::Denied, message))
    }

    /// With those that have ended.
    pub fn all(&self) -> Vec<Denial> {
        self.0.load().values().cloned().collect()
    }

    /// Takes in the denials that are news, and returns them.
    pub fn merge(&self, denials: &[Denial], now: Timestamp) -> Vec<Denial> {
        let mut news = Vec::new();
        self.0.rcu(|known| {
            let is_news = |it: &&Denial| {
                known.get(&it.domain).is_none_or(|known| known.changed_at < it.changed_at)
            };
            news = denials.iter().filter(is_news).cloned().collect();
            let mut all = BTreeMap::clone(known);
            all.extend(news.iter().map(|it| (it.domain.clone(), it.clone())));
            all.retain(|_, it| it.expires().is_none_or(|at| now < at));
            all
        });
        news
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_denial_covers_the_names_below_it_until_a_later_change_ends_it() {
        let (denials, now) = (Denials::default(), Timestamp::now());
        let denial = Denial {
            domain: "a.test".into(),
            why: "asked".into(),
            changed_at: now,
            until: None,
            is_lifted: false,
        };
        let denied =
            || ["a.test", "x.y.a.test", "aa.test", "test"].map(|it| denials.find(it).is_some());
        denials.merge(std::slice::from_ref(&denial), now);
        assert_eq!(denied(), [true, true, false, false]);
        let lifted =
            Denial { changed_at: now + Duration::from_secs(1), is_lifted: true, ..denial.clone() };
        assert_eq!(denials.merge(&[lifted], now).len(), 1);
        assert!(denials.merge(&[denial], now).is_empty(), "a gate that was away still has it");
        assert_eq!(denied(), [false; 4]);
        denials.merge(&[], now + KEEP_ENDED * 2);
        assert!(denials.all().is_empty());
    }
}
