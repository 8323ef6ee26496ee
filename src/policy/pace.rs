//! How fast a request may go: the clocks that it waits on, and its hours and daily limits.

use std::time::Duration;

use jiff::Timestamp;
use jiff::tz::TimeZone;

use super::{PolicyRequest, explain};
use crate::config::{Permission, end_of_day};
use crate::http::refusal::Refusal;
use crate::pacing::{Clock, Pace, Quota};
use crate::robots::CrawlDelay;

impl PolicyRequest<'_> {
    /// Every clock that a request waits on is chosen here. `asked` is what robots.txt says, and
    /// `permission` is the one that covers the request's path.
    pub(super) fn pace(
        &self,
        asked: Option<CrawlDelay>,
        permission: Option<&Permission>,
        now: Timestamp,
    ) -> Pace {
        let pacing = &self.caller.policy.settings.pacing;
        let operator_delay = self.site.and_then(|it| it.delay).unwrap_or(pacing.default_delay).0;
        let max_in_flight =
            self.site.and_then(|it| it.max_in_flight).unwrap_or(pacing.max_in_flight);
        let CrawlDelay { delay: site_delay, owner } =
            asked.unwrap_or(CrawlDelay { delay: None, owner: b"*" });
        let mut pace = Pace::new(max_in_flight.get());

        // Permitted requests have a clock of their own, so that neither kind holds the other up.
        if let Some(permitted) = self.site.and_then(|site| site.permission_at(now)?.delay) {
            let usual_delay = operator_delay.max(site_delay.unwrap_or_default());
            pace = pace.with(Clock::MIXED, permitted.0.min(usual_delay));
            if permission.is_some() {
                return pace.with(Clock::PERMISSION, permitted.0);
            }
        }
        pace = pace.with(Clock::OPERATOR, operator_delay);
        // A group with no delay is still stamped, in case the site adds one. Under a shared pace
        // it is not, because the stamp would delay the other hosts of that group.
        if site_delay.is_none() && self.site.is_some_and(|site| site.shared_pace) {
            return pace;
        }
        // Twins may put one agent in two groups, which are two clocks. Its own name is one for both.
        let agent = self.caller.agent.as_deref().map(str::as_bytes);
        if let Some((agent, delay)) =
            agent.filter(|it| !it.eq_ignore_ascii_case(owner)).zip(site_delay)
        {
            pace = pace.with(Clock::group(agent), delay);
        }
        pace.with(Clock::group(owner), site_delay.unwrap_or_default())
    }

    /// A shorter delay in the settings wins. It has a clock of its own, so that it holds no other name up.
    pub fn domain_gap(&self, permission: Option<&Permission>) -> Option<(Clock, Duration)> {
        let usual = self.caller.policy.settings.pacing.domain_delay();
        let own = permission.and_then(|it| it.delay).or(self.site.and_then(|it| it.delay));
        let gap = match own {
            Some(own) if own.0 < usual => (Clock::PERMISSION, own.0),
            _ => (Clock::OPERATOR, usual),
        };
        (!gap.1.is_zero() && self.target.origin.host().address().is_none()).then_some(gap)
    }

    /// The crawler's daily limit if it has one, or a refusal once that is used up.
    pub fn crawler_quota(
        &self,
        is_used_up: impl FnOnce(Quota) -> bool,
        now: Timestamp,
    ) -> Result<Option<Quota>, Refusal> {
        let Some(limit) = self.caller.entry().and_then(|it| it.daily_limit) else {
            return Ok(None);
        };
        let quota = Quota { limit: limit.get(), day_ends: end_of_day(&TimeZone::UTC, now) };
        if is_used_up(quota) {
            let resets_in = now.duration_until(quota.day_ends).unsigned_abs();
            return Err(explain::crawler_limit(&self.caller.crawler, quota.limit, resets_in));
        }
        Ok(Some(quota))
    }

    /// The site's daily limit if it has one, or a refusal while that limit or its hours rule out sending.
    pub fn site_quota(
        &self,
        is_used_up: impl FnOnce(Quota) -> bool,
        now: Timestamp,
    ) -> Result<Option<Quota>, Refusal> {
        let host = self.target.origin.host();
        let hours = self.site.and_then(|site| site.hours.as_ref());
        let opening = |from| hours.and_then(|hours| hours.closed_until(from));
        let until = |at: Timestamp| now.duration_until(at).unsigned_abs();
        let limited = self.caller.policy.settings.limited_site(host.as_str());
        let quota = limited.and_then(|site| {
            Some(Quota { limit: site.daily_limit?.get(), day_ends: site.end_of_day(now) })
        });
        if let Some(quota) = quota.filter(|&quota| is_used_up(quota)) {
            let resets_at = opening(quota.day_ends).unwrap_or(quota.day_ends);
            return Err(explain::daily_limit(host, quota.limit, until(resets_at)));
        }
        match (hours, opening(now)) {
            (Some(hours), Some(opens)) => Err(explain::outside_hours(host, hours, until(opens))),
            _ => Ok(quota),
        }
    }
}
