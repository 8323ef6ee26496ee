//! A request's right to be sent: a slot at its site, a slot at its domain, and a place in its
//! crawler's daily count. It may need any of these.
//!
//! It joins the domain's queue only once the site has granted its slot. So a slow site never holds
//! its domain up, the domain's queue holds few requests for each name, and names take turns.

use std::sync::Arc;
use std::time::Duration;

use xxhash_rust::xxh3::xxh3_64;

use super::limiter::Limiter;
use super::queue::Ticket;
use super::reservation::{CommitOutcome, Progress, Reservation};
use super::{Flow, Pace, Pacer, Quotas};
use crate::fleet::Pairing;
use crate::store::StoreError;
use crate::target::{Target, site_name};

#[derive(Default)]
pub struct Permit {
    /// Boxed, since a waiting request has room for several permits.
    site: Option<Box<Reservation>>,
    domain: Option<Box<Domain>>,
    /// From the commit until it is sent.
    crawler: Option<Box<Reservation>>,
}

struct Domain {
    limiter: Arc<Limiter>,
    flow: Flow,
    pace: Pace,
    pairing: Pairing,
    /// The place that it has given up while it dials.
    old_ticket: Option<Ticket>,
    /// `None` while the site's slot is still to come.
    reservation: Option<Reservation>,
}

impl Domain {
    fn join(&mut self) -> &mut Reservation {
        let Self { limiter, flow, pace, pairing, old_ticket, reservation } = self;
        reservation.get_or_insert_with(|| {
            Reservation::new(
                limiter.clone(),
                limiter.key.clone(),
                flow,
                *pace,
                Some(*pairing),
                old_ticket.take(),
            )
        })
    }
}

impl Permit {
    pub(super) fn new(site: Reservation) -> Self {
        Self { site: Some(Box::new(site)), ..Self::default() }
    }

    /// The slot at its site, which must be told of the site's answer.
    pub fn site(&self) -> Option<&Reservation> {
        self.site.as_deref()
    }

    pub fn is_at(&self, key: &str) -> bool {
        self.site.as_ref().is_some_and(|site| site.is_at(key))
    }

    /// Follows a new verdict, keeping the place in the queue.
    pub fn set_pace(&mut self, pace: Pace) {
        self.site.iter_mut().for_each(|site| site.set_pace(pace));
    }

    /// Makes it keep `pace` with the other requests under the domain of `target`.
    pub fn set_domain_pace(
        &mut self,
        pacer: &Pacer,
        target: &Target,
        flow: &Flow,
        pace: Option<Pace>,
    ) {
        let host = target.origin.host();
        match (&mut self.domain, pace) {
            (domain, None) => *domain = None,
            (Some(domain), Some(pace)) => {
                domain.pace = pace;
                domain.reservation.iter_mut().for_each(|it| it.set_pace(pace));
            }
            (None, Some(pace)) => {
                let Some(limiter) = host.domain().map(|name| pacer.domain(name)) else { return };
                let pairing =
                    if target.is_robots_txt() { Pairing::RobotsTxt } else { Pairing::Page };
                let pairing = pairing(xxh3_64(site_name(host.as_str()).as_bytes()));
                self.domain = Some(
                    Domain {
                        limiter,
                        flow: flow.clone(),
                        pace,
                        pairing,
                        old_ticket: None,
                        reservation: None,
                    }
                    .into(),
                );
            }
        }
    }

    /// Whether a gap is measured from the moment that it is written.
    pub fn keeps_a_gap(&self) -> bool {
        self.domain.is_some() || self.site.as_ref().is_some_and(|site| !site.gap().is_zero())
    }

    /// Its place in its domain's queue, once the site has granted its slot.
    pub fn domain(&self) -> Option<&Reservation> {
        self.domain.as_ref()?.reservation.as_ref()
    }

    /// Lets the domain's other names go first, until it is next polled. For a dial that is slow.
    pub fn step_aside(&mut self) {
        if let Some(domain) = &mut self.domain {
            domain.old_ticket = domain.reservation.take().map(|it| it.ticket);
        }
    }

    /// Moves on to the domain's queue if it can, and says whether every slot has come.
    pub fn poll_granted(&mut self) -> bool {
        let has_site = self.site().is_none_or(Reservation::is_granted);
        match &mut self.domain {
            Some(domain) if has_site => return domain.join().is_granted(),
            Some(domain) => domain.reservation = None,
            None => {}
        }
        has_site
    }

    /// Waits for every slot, or with `warn_ahead` until shortly before the next. Safe to cancel.
    pub async fn progress(&mut self, warn_ahead: bool) -> Progress {
        let progress = match &mut self.site {
            Some(site) => site.progress(warn_ahead).await,
            None => Progress::Granted,
        };
        match (progress, &mut self.domain) {
            (Progress::Granted, Some(domain)) => domain.join().progress(warn_ahead).await,
            (progress, _) => progress,
        }
    }

    /// How long until a request like this one could go.
    pub fn retry_after(&self, max_wait: Duration) -> Duration {
        self.domain().or(self.site()).map(|it| it.retry_after(max_wait)).unwrap_or_default()
    }

    /// The last step before sending. Unless every part goes, nothing is counted.
    pub async fn commit(
        &mut self,
        pacer: &Pacer,
        quotas: Quotas,
    ) -> Result<CommitOutcome, StoreError> {
        let mut domain = self.domain.as_mut().and_then(|it| it.reservation.as_mut());
        if let Some(domain) = &mut domain
            && domain.commit(None).await? != CommitOutcome::Go
        {
            return Ok(CommitOutcome::Later);
        }
        let Some(site) = &mut self.site else { return Ok(CommitOutcome::Go) };
        let mut outcome = site.commit(quotas.site).await?;
        if outcome == CommitOutcome::Go {
            if quotas.crawler.is_some() {
                let count = self.crawler.insert(daily_count(pacer, &site.flow));
                outcome = Box::pin(count.commit_when_granted(quotas.crawler)).await?;
            }
            // A later part may have taken so long that an earlier one's lease has run out.
            if outcome == CommitOutcome::Go
                && !(site.is_in_time() && domain.is_none_or(|it| it.is_in_time()))
            {
                outcome = CommitOutcome::Later;
            }
            if outcome != CommitOutcome::Go {
                self.crawler = None;
                site.roll_back();
            }
        }
        if let Some(domain) = self.domain.as_mut().filter(|_| outcome != CommitOutcome::Go) {
            domain.reservation = None;
        }
        Ok(outcome)
    }

    /// Uses the slots: the request has just been written, or its dial has failed.
    pub fn stamp(&mut self) {
        self.site.iter_mut().for_each(|site| site.stamp());
        // Only a site limits the requests in flight.
        let domain = self.domain.take().and_then(|it| it.reservation);
        for mut reservation in domain.into_iter().chain(self.crawler.take().map(|it| *it)) {
            reservation.stamp();
        }
    }
}

/// A place in the crawler's own limiter, which only counts.
fn daily_count(pacer: &Pacer, flow: &Flow) -> Box<Reservation> {
    let limiter = pacer.crawler(&flow.name);
    let key = limiter.key.clone();
    Reservation::new(limiter, key, flow, Pace::new(u32::MAX), None, None).into()
}
