//! The rule by which every guess is tested and fades.

use std::time::Duration;

use super::time::Time;

/// The longest that an untested guess keeps a call waiting. A person notices this, but no usual timeout ends
/// a job over it.
pub(crate) const FIRST_ALLOWANCE: Duration = Duration::from_secs(10);
/// This many doublings make the allowance about a day, which is the longest that any wait lasts by default.
const MAX_CONFIRMATIONS: u8 = 13;
/// A guess lives at most 16 times its first life, so that even a well-confirmed one ends soon after its cause.
const MAX_LIFE_DOUBLINGS: u8 = 4;

/// How far a guess has been proved.
///
/// Each confirmation doubles its *allowance*, which is how long it may keep a call waiting before one call goes
/// to test it, and its *life*, which is how long it lasts without another confirmation. A guess that was
/// confirmed twice may keep a call for 40 s, and lasts four times its first life.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Trial {
    confirmations: u8,
    /// When the guess began or was last confirmed.
    since: Time,
}

impl Trial {
    pub fn begin(now: Time) -> Trial {
        Trial {
            confirmations: 0,
            since: now,
        }
    }

    /// A guess that has been confirmed so often, last at `since`.
    pub fn resumed(confirmations: u8, since: Time) -> Trial {
        Trial {
            confirmations: confirmations.min(MAX_CONFIRMATIONS),
            since,
        }
    }

    /// Records new evidence for a guess: it confirms one that is alive, and begins one that is not.
    pub fn support(trial: &mut Option<Trial>, first_life: Duration, now: Time) {
        match trial {
            Some(trial) if trial.is_alive(first_life, now) => trial.confirm(now),
            _ => *trial = Some(Trial::begin(now)),
        }
    }

    pub fn confirm(&mut self, now: Time) {
        self.confirmations = MAX_CONFIRMATIONS.min(self.confirmations + 1);
        self.since = now;
    }

    /// A test showed the guess to hold for as long as `span`, which is worth as many confirmations as it takes to
    /// allow that.
    pub fn confirm_for(&mut self, span: Duration, now: Time) {
        self.confirm(now);
        while self.allowance() < span && self.confirmations < MAX_CONFIRMATIONS {
            self.confirm(now);
        }
    }

    /// Evidence against the guess takes one confirmation back.
    pub fn weaken(&mut self) {
        self.confirmations = self.confirmations.saturating_sub(1);
    }

    /// When the guess began or was last confirmed.
    pub fn since(&self) -> Time {
        self.since
    }

    pub fn confirmations(&self) -> u8 {
        self.confirmations
    }

    pub fn is_confirmed(&self) -> bool {
        self.confirmations > 0
    }

    pub fn is_fully_confirmed(&self) -> bool {
        self.confirmations == MAX_CONFIRMATIONS
    }

    pub fn allowance(&self) -> Duration {
        FIRST_ALLOWANCE * (1 << self.confirmations)
    }

    pub fn is_alive(&self, first_life: Duration, now: Time) -> bool {
        let doublings = self.confirmations.min(MAX_LIFE_DOUBLINGS);
        now < self.since + first_life.saturating_mul(1 << doublings)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::testing::*;

    #[test]
    fn each_confirmation_doubles_the_allowance_and_the_life() {
        let mut trial = Trial::begin(at(0.0));
        assert_eq!(trial.allowance(), secs(10.0));
        assert!(trial.is_alive(secs(60.0), at(59.0)) && !trial.is_alive(secs(60.0), at(60.0)));
        trial.confirm(at(10.0));
        trial.confirm(at(20.0));
        assert_eq!(trial.allowance(), secs(40.0));
        assert!(trial.is_alive(secs(60.0), at(259.0)) && !trial.is_alive(secs(60.0), at(260.0)));
    }

    #[test]
    fn no_number_of_confirmations_makes_a_guess_last_for_good() {
        let mut trial = Trial::begin(at(0.0));
        (0..1_000).for_each(|_| trial.confirm(at(0.0)));
        assert!(trial.allowance() < secs(86_400.0));
        assert!(!trial.is_alive(secs(60.0), at(960.0)));
    }

    #[test]
    fn evidence_for_a_faded_guess_begins_it_afresh() {
        let mut trial = None;
        for seconds in [0.0, 30.0] {
            Trial::support(&mut trial, secs(60.0), at(seconds));
        }
        assert!(trial.unwrap().is_confirmed());
        Trial::support(&mut trial, secs(60.0), at(1_000.0));
        assert_eq!(trial, Some(Trial::begin(at(1_000.0))));
    }
}
