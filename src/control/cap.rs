//! The guess that a host bears only so many calls at once.
//!
//! - **Starts** with refusals that no quota explains, if several come together or the refused call had more
//!   company than the host has been accepting. The cap is half the calls that were in flight.
//! - **Costs** a few round trips at less than full width. It climbs quickly to just under the *ceiling*, the
//!   level that was refused, and tries that level more rarely each time that it is refused again.
//! - **Ends** when it has gone unconfirmed for its life, five minutes at first. A call that goes over it and is
//!   accepted raises it at once, so calls that stay open, such as long polls, do not starve the others. Refusals
//!   well under the ceiling take the ceiling away.

use std::time::Duration;

use crate::base::{Time, Trial};

const FIRST_LIFE: Duration = Duration::from_secs(5 * 60);
/// Round trips at just under the ceiling before it is first tried again. Each refusal there doubles them.
const FIRST_PATIENCE: u32 = 8;
/// Trying the ceiling costs a hold of a second or so, which after this many round trips is a small share.
const MAX_PATIENCE: u32 = 75;
/// What each accepted call takes off the peak, which so halves in about three round trips at its level.
const PEAK_DECAY: f32 = 0.2;

#[derive(Clone, Debug, Default)]
pub(crate) struct Cap {
    found: Option<Found>,
    /// The most calls in flight, of late, as an accepted call left.
    peak: f32,
}

#[derive(Clone, Debug)]
struct Found {
    cap: u32,
    /// The fewest calls in flight at which the last burst refused one. Zero if the level was not the cause.
    ceiling: u32,
    /// Calls accepted with the cap in use since it last changed.
    progress: u32,
    trial: Trial,
}

impl Cap {
    pub fn get(&self) -> Option<u32> {
        self.found.as_ref().map(|found| found.cap)
    }

    pub fn trial(&self) -> Option<Trial> {
        self.found.as_ref().map(|found| found.trial)
    }

    pub fn is_confirmed(&self) -> bool {
        self.trial().is_some_and(|trial| trial.is_confirmed())
    }

    pub fn has_faded(&self, now: Time) -> bool {
        self.trial()
            .is_some_and(|trial| !trial.is_alive(FIRST_LIFE, now))
    }

    pub fn end(&mut self) {
        self.found = None;
    }

    /// Whether a call that left at this level had more company than the host has been accepting.
    pub fn was_crowded(&self, level: u32) -> bool {
        let is_at_ceiling = self
            .found
            .as_ref()
            .is_some_and(|found| (2..=level).contains(&found.ceiling));
        level as f32 > self.peak.max(1.0) + 0.5 || is_at_ceiling
    }

    /// `level` is the number in flight when the call left, and `in_flight` the number now. Both include it.
    pub fn on_accepted(&mut self, level: u32, in_flight: u32) {
        self.peak = (self.peak - PEAK_DECAY).max(level as f32);
        let Some(found) = &mut self.found else { return };
        let is_in_use = level.max(in_flight) >= found.cap - found.cap / 4;
        found.progress += u32::from(is_in_use);
        if found.progress >= found.progress_needed() {
            found.cap = found.cap.saturating_add(1);
            found.progress = 0;
        }
    }

    /// A call that was admitted over the cap, at this level, was accepted.
    pub fn on_refuted(&mut self, level: u32) {
        if let Some(found) = &mut self.found {
            found.cap = found.cap.max(level);
        }
    }

    /// `ceiling` is the level that was refused, or `None` if something else is the likelier cause.
    pub fn on_burst(&mut self, ceiling: Option<u32>, in_flight: u32, now: Time) {
        self.found = Some(Found {
            cap: (in_flight / 2).max(1),
            ceiling: ceiling.unwrap_or(0),
            progress: 0,
            trial: Trial::begin(now),
        });
    }

    /// A call was refused at this level. Returns whether that is the ceiling, which it then confirms.
    pub fn on_ceiling_refused(&mut self, level: u32, now: Time) -> bool {
        let is_ceiling = |found: &&mut Found| {
            found.ceiling > 1 && (found.ceiling..=found.ceiling + 1).contains(&level)
        };
        let Some(found) = self.found.as_mut().filter(is_ceiling) else {
            return false;
        };
        found.trial.confirm(now);
        found.cap = found.ceiling - 1;
        found.progress = 0;
        true
    }

    /// Most calls around the burst were accepted, which is too little to start a cap. Only the ceiling is kept,
    /// for a second refusal there to confirm.
    pub fn on_isolated(&mut self) {
        if let Some(found) = self
            .found
            .as_mut()
            .filter(|found| !found.trial.is_confirmed())
        {
            found.cap = found
                .cap
                .saturating_mul(2)
                .max(found.ceiling)
                .saturating_add(2);
        }
    }

    /// A call was refused at this level. If that is well under the ceiling, something else refuses calls, and may
    /// have been the cause at the ceiling too.
    pub fn on_refused(&mut self, level: u32) {
        let Some(found) = self
            .found
            .as_mut()
            .filter(|found| level <= found.ceiling / 2)
        else {
            return;
        };
        if found.trial.is_confirmed() {
            found.trial.weaken();
        } else {
            found.ceiling = 0;
        }
    }

    /// Another call of the same burst was refused at this level.
    pub fn on_same_burst(&mut self, level: u32) {
        if let Some(found) = &mut self.found {
            found.ceiling = found.ceiling.min(level);
        }
    }
}

impl Found {
    /// Quickly up to just under the ceiling, slowly through it, and quickly again once it proves gone.
    fn progress_needed(&self) -> u32 {
        let patience = MAX_PATIENCE.min(FIRST_PATIENCE << self.trial.confirmations());
        match self.cap.saturating_add(1).checked_sub(self.ceiling) {
            Some(0) => patience.saturating_mul(self.cap.max(2)),
            Some(1..=2) if self.ceiling > 1 => self.cap,
            _ => 1,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::testing::*;

    /// How many calls, accepted with the cap full, take it to `level`.
    fn calls_to_reach(cap: &mut Cap, level: u32) -> usize {
        let accept = || {
            cap.get()
                .filter(|full| *full < level)
                .map(|full| cap.on_accepted(full, full))
        };
        std::iter::from_fn(accept).count()
    }

    #[test]
    fn it_climbs_to_the_ceiling_quickly_and_tries_it_ever_more_rarely() {
        let mut cap = Cap::default();
        cap.on_burst(Some(9), 9, at(0.0));
        assert_eq!(cap.get(), Some(4));
        assert_eq!(calls_to_reach(&mut cap, 8), 4);
        for patience in [8, 16, 32] {
            assert_eq!(calls_to_reach(&mut cap, 9), patience * 8);
            assert!(cap.on_ceiling_refused(9, at(0.0)));
        }
    }

    #[test]
    fn an_accepted_test_raises_it_and_time_ends_it() {
        let mut cap = Cap::default();
        cap.on_burst(Some(12), 12, at(0.0));
        cap.on_refuted(11);
        assert_eq!(cap.get(), Some(11));
        assert!(!cap.has_faded(at(299.0)) && cap.has_faded(at(300.0)));
    }

    #[test]
    fn the_usual_company_is_no_crowd() {
        let mut cap = Cap::default();
        (0..20).for_each(|_| cap.on_accepted(2, 2));
        assert!(!cap.was_crowded(2) && cap.was_crowded(3));
    }
}
