//! A request's right to be sent: a slot at its site, and if it has one, a slot at its domain.
//!
//! It joins the domain's queue only once the site has granted its slot. So a slow site never holds
//! its domain up, and the domain's queue holds few requests for each name.

use std::sync::Arc;
use std::time::Duration;

use super::pacer::HostLimiter;
use super::reservation::{CommitOutcome, Progress, Reservation};
use super::{Pace, Pacer, Quota};
use crate::store::StoreError;

pub struct Permit {
    site: Reservation,
    domain: Option<Box<Domain>>,
}

struct Domain {
    limiter: Arc<HostLimiter>,
    pace: Pace,
    /// `None` while the site's slot is still to come.
    reservation: Option<Reservation>,
}

impl Domain {
    fn join(&mut self, crawler: &Arc<str>) -> &mut Reservation {
        let Self { limiter, pace, reservation } = self;
        reservation.get_or_insert_with(|| {
            Reservation::new(limiter.clone(), limiter.key.clone(), crawler, *pace)
        })
    }
}

impl Permit {
    pub(super) fn new(site: Reservation) -> Self {
        Self { site, domain: None }
    }

    /// Makes it keep `pace` with all other requests under `domain` too.
    pub fn within(mut self, pacer: &Pacer, domain: &str, pace: Pace) -> Self {
        self.domain =
            Some(Box::new(Domain { limiter: pacer.domain(domain), pace, reservation: None }));
        self
    }

    /// The pace at its site.
    pub fn pace(&self) -> &Pace {
        self.site.pace()
    }

    /// Whether a gap is measured from the moment that it is written.
    pub fn keeps_a_gap(&self) -> bool {
        self.domain.is_some() || !self.pace().longest().is_zero()
    }

    pub fn is_at(&self, key: &str) -> bool {
        self.site.is_at(key)
    }

    /// Follows a new verdict, keeping the place in the queue.
    pub fn set_pace(&mut self, pace: Pace) {
        self.site.set_pace(pace);
        self.update_domain();
    }

    /// Joins the domain's queue if the site's slot is granted, and leaves it otherwise.
    fn update_domain(&mut self) {
        match &mut self.domain {
            Some(domain) if self.site.is_granted() => _ = domain.join(self.site.crawler()),
            Some(domain) => domain.reservation = None,
            None => {}
        }
    }

    fn domain_reservation(&mut self) -> Option<&mut Reservation> {
        self.domain.as_mut()?.reservation.as_mut()
    }

    /// Moves on to the domain's queue if it can, and says whether every slot has come.
    pub fn poll_granted(&mut self) -> bool {
        let has_site = self.site.is_granted();
        self.update_domain();
        has_site && self.domain_reservation().is_none_or(|it| it.is_granted())
    }

    /// Waits for every slot, or with `warn_ahead` until shortly before the last. Safe to cancel.
    pub async fn progress(&mut self, warn_ahead: bool) -> Progress {
        match (self.site.progress(warn_ahead).await, &mut self.domain) {
            (Progress::Granted, Some(domain)) => {
                domain.join(self.site.crawler()).progress(warn_ahead).await
            }
            (progress, _) => progress,
        }
    }

    /// How long until a request like this one could go.
    pub fn retry_after(&self, max_wait: Duration) -> Duration {
        let domain = self.domain.as_ref().and_then(|it| it.reservation.as_ref());
        domain.unwrap_or(&self.site).retry_after(max_wait)
    }

    /// The last step before sending. The site is last, so that only a request which goes is counted.
    pub async fn commit(&mut self, quota: Option<Quota>) -> Result<CommitOutcome, StoreError> {
        if let Some(domain) = self.domain_reservation()
            && domain.commit(None).await? != CommitOutcome::Go
        {
            return Ok(CommitOutcome::Later);
        }
        let outcome = self.site.commit(quota).await?;
        if let Some(domain) = self.domain.as_mut().filter(|_| outcome != CommitOutcome::Go) {
            domain.reservation = None;
        }
        Ok(outcome)
    }

    /// Uses the slots: the request has just been written, or its dial has failed.
    pub fn stamp(&mut self) {
        self.site.stamp();
        // A domain limits gaps, and not requests in flight.
        if let Some(mut domain) = self.domain.take().and_then(|it| it.reservation) {
            domain.stamp();
        }
    }

    /// The slot at its site, which must be told of the site's answer.
    pub fn site(&self) -> &Reservation {
        &self.site
    }
}
