//! The guess that what we spend comes back one window later, so that our own log tells when there is more.
//!
//! A reset promises only one call, and finding out the rest costs a round trip. This guess holds for windows,
//! sliding logs and most buckets, but not for sliding counters or for a key that someone else uses too.
//!
//! - **Starts** once the log's forecasts have been right about more than half the quota.
//! - **Costs** a burst of refusals. Each time that happens, it needs twice the proof to start again.
//! - **Ends** with one wrong forecast, or after four windows without a right one.

use std::time::Duration;

use super::Evidence;
use crate::base::{Time, Trial};

const FIRST_LIFE_IN_WINDOWS: u32 = 4;
const MAX_SETBACKS: u8 = 6;

/// What our log said that a call would find, made as the call left.
#[derive(Clone, Copy, Debug)]
pub(in crate::quota) struct Forecast {
    /// The call's sequence number.
    pub seq: u64,
    /// What was sure to be there anyway.
    pub credit: i64,
    /// The last count. Only what is found beyond it has come back.
    pub stated: i64,
    /// What there is if spending comes back after the window's proved length.
    pub proved: i64,
    /// The same for the window's tight length, while that is untested.
    pub tight: i64,
    /// The tight length promised more than the credit only a moment before, so a second more would not have.
    pub is_sharp: bool,
}

#[derive(Clone, Debug, Default)]
pub(in crate::quota) struct Comeback {
    /// How much has come back as forecast since the last wrong one.
    proof: i64,
    trial: Option<Trial>,
    /// The last forecast was wrong.
    was_wrong: bool,
    /// How often acting on the guess has met a refusal.
    setbacks: u8,
}

impl Comeback {
    pub fn is_believed(&self, window: Duration, now: Time) -> bool {
        let life = window.saturating_mul(FIRST_LIFE_IN_WINDOWS);
        self.trial.is_some_and(|trial| trial.is_alive(life, now))
    }

    pub fn was_wrong(&self) -> bool {
        self.was_wrong
    }

    /// A forecast was right, and `returned` more than our credit was there.
    pub fn on_right(&mut self, returned: i64, count: &Evidence) {
        self.was_wrong = false;
        self.proof = self.proof.saturating_add(returned);
        if self.proof > (count.size / 2).max(count.cost - 1) << self.setbacks {
            let life = count.window.saturating_mul(FIRST_LIFE_IN_WINDOWS);
            Trial::support(&mut self.trial, life, count.now);
        }
    }

    pub fn on_wrong(&mut self) {
        self.was_wrong = true;
        self.proof = 0;
        self.trial = None;
    }

    /// A call that went without credit was refused.
    pub fn on_refused(&mut self) {
        if self.trial.is_some() {
            self.setbacks = MAX_SETBACKS.min(self.setbacks + 1);
        }
        self.on_wrong();
    }
}

#[cfg(test)]
mod tests {
    use super::{super::testing::*, *};

    fn is_believed_after(comeback: &mut Comeback, returned: i64) -> bool {
        comeback.on_right(returned, &count(0.0, 0));
        comeback.is_believed(secs(60.0), at(1.0))
    }

    #[test]
    fn it_acts_only_after_half_the_quota_came_back_as_forecast() {
        let mut comeback = Comeback::default();
        assert!(!is_believed_after(&mut comeback, 50));
        comeback.on_wrong();
        assert!(!is_believed_after(&mut comeback, 50));
        assert!(is_believed_after(&mut comeback, 1));
        assert!(!comeback.is_believed(secs(60.0), at(241.0)));
    }

    #[test]
    fn a_refusal_doubles_the_proof_that_it_needs() {
        let mut comeback = Comeback::default();
        is_believed_after(&mut comeback, 100);
        comeback.on_refused();
        assert!(!is_believed_after(&mut comeback, 100));
        assert!(is_believed_after(&mut comeback, 1));
    }
}
