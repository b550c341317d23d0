//! Counts that tell nothing new, and need not be studied.
//!
//! Holding a count against every guess is most of the work that an answer makes. At thousands of answers a second, each
//! shows what the one before it did. So only the first counts of each short span are studied. A later one is *routine*
//! if the quota has plenty left and the count is about what our credit says. It settles its call and leaves the credit
//! alone. A lower count, which could lead to a refusal, and a higher one, which could end a wait, are always studied.

use std::time::Duration;

use super::Meter;
use crate::{
    base::{Time, amount},
    headers::Quota,
    model::{Basis, Charge, Kind, Observation},
    quota::spread,
};

/// Less than a round trip to most servers, so guesses hear of a change about as soon as they would otherwise.
const SPAN: Duration = Duration::from_millis(10);
/// Twice the run of counts that it takes to show that a route is free, which is the longest that any guess needs.
const STUDIED_IN_A_SPAN: u8 = 16;
/// A count may exceed the credit by one part in this many of the quota, which is then at most what goes unspent.
const NEGLIGIBLE_SHARE: i64 = 100;

/// How many counts have been studied in the present span.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Studied {
    counts: u8,
    until: Time,
}

impl Studied {
    pub fn add(&mut self, now: Time) {
        if now >= self.until {
            self.counts = 0;
            self.until = now + SPAN;
        }
        self.counts = self.counts.saturating_add(1);
    }

    fn is_enough(self, now: Time) -> bool {
        self.counts >= STUDIED_IN_A_SPAN && now < self.until
    }
}

impl Meter {
    /// Whether this count, in the answer to an ordinary call, is routine.
    pub fn is_routine(&self, quota: &Quota, charge: &Charge, now: Time) -> bool {
        if !self.studied.is_enough(now) {
            return false;
        }
        let (credit, size) = (self.ledger.credit(), self.terms.size);
        let is_one_request =
            self.terms.counts_requests() && charge.basis == Basis::Credit && charge.cost == 1;
        let has_plenty = self.terms.kind == Kind::Counted && credit > 2 * spread::tail(size);
        let expected = credit..=credit + self.ledger.in_flight() + size / NEGLIGIBLE_SHARE;
        is_one_request
            && has_plenty
            && quota
                .remaining
                .is_some_and(|remaining| expected.contains(&amount(remaining)))
            && self.cross_traffic.trial(self.span().window, now).is_none()
    }

    pub fn on_routine(&mut self, quota: &Quota, charge: &Charge, seen: &Observation<'_>) {
        let remaining = quota.remaining.map_or(0, amount);
        self.ledger.on_routine(charge, remaining, seen);
        self.move_in_log(charge, seen);
        self.outlook.drop_forecast(seen.permit.seq);
        // Otherwise the next count would seem to have fallen by the cost of all calls since the last that was studied.
        self.costs.on_unseen_counts();
    }
}
