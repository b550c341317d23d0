//! The guess that a new route draws on the same quotas as the others of its family.
//!
//! - **Starts** with the first answer in the family.
//! - **Costs** a wait for a quota that the route does not need, for the allowance at most. If the quota needs longer
//!   than that, one call goes at once to test the guess, since waiting first would not save it from a refusal.
//! - **Ends** with new routes that draw on something else. Each halves the confirmations, and one that finds none
//!   replaces the guess. Each new route that turns out alike confirms it.

use std::time::Duration;

use crate::base::{Time, Trial};

/// Until this many routes have turned out alike, a new one sends a scout even on a host whose routes never differed.
const CONFIRMATIONS_WITHOUT_SCOUTS: u8 = 3;

/// It is checked against every new route, so it needs no life, and its trial no times.
#[derive(Clone, Copy, Debug)]
pub(in crate::quota) struct Likeness(Trial);

impl Default for Likeness {
    fn default() -> Likeness {
        Likeness(Trial::begin(Time::PAST))
    }
}

impl Likeness {
    pub fn confirmations(self) -> u8 {
        self.0.confirmations()
    }

    pub fn is_confirmed(self) -> bool {
        self.0.is_confirmed()
    }

    /// Whether no further route could raise the allowance.
    pub fn is_settled(self) -> bool {
        self.0.is_fully_confirmed()
    }

    pub fn wants_scouts(self) -> bool {
        self.confirmations() < CONFIRMATIONS_WITHOUT_SCOUTS
    }

    pub fn allowance(self) -> Duration {
        self.0.allowance()
    }

    pub fn max(self, other: Likeness) -> Likeness {
        std::cmp::max_by_key(self, other, |likeness| likeness.confirmations())
    }

    pub fn confirm(&mut self) {
        self.0.confirm(Time::PAST);
    }

    /// A test was refused, and asked to wait this long.
    pub fn confirm_for(&mut self, wait: Duration) {
        self.0.confirm_for(wait, Time::PAST);
    }

    /// Returns whether the guess had nothing to speak for it, and so is to be replaced.
    pub fn refute(&mut self) -> bool {
        let was_unconfirmed = !self.is_confirmed();
        *self = Likeness::restored(Some(self.confirmations() / 2));
        was_unconfirmed
    }

    /// `None` stands for as many confirmations as there can be.
    pub fn restored(confirmations: Option<u8>) -> Likeness {
        Likeness(Trial::resumed(confirmations.unwrap_or(u8::MAX), Time::PAST))
    }
}

#[cfg(test)]
mod tests {
    use super::{super::testing::*, *};

    #[test]
    fn routes_that_differ_halve_it_and_then_replace_it() {
        let mut likeness = Likeness::default();
        likeness.confirm_for(secs(60.0));
        assert_eq!(likeness.allowance(), secs(80.0));
        assert_eq!([(); 3].map(|()| likeness.refute()), [false, false, true]);
        assert_eq!(likeness.allowance(), secs(10.0));
    }
}
