//! The steps that a state needs when several workers share it.

use super::{Rules, State, Time, call::amount};
use crate::headers::Unit;

impl State {
    /// Corrects the count of calls in flight to what the workers report. The rest will never be answered.
    pub fn set_in_flight(&mut self, in_flight: u32) {
        if in_flight < self.in_flight || in_flight == 0 {
            self.budget
                .on_abandoned(self.in_flight - in_flight, self.in_flight);
        }
        self.in_flight = in_flight;
    }

    /// Turns a copy of the shared state into one worker's part of it, for use while the store is out of reach.
    pub fn split(&mut self, workers: u32, generation: u32) {
        (self.share, self.generation) = (workers.max(1), generation);
        self.written.divide(self.share);
        self.set_in_flight(0);
    }

    /// Makes one worker's part stand for the whole, when the store has come back empty.
    pub fn make_whole(&mut self) {
        self.share = 1;
    }

    /// Enters what a worker spent under written limits while it was on its own.
    pub fn absorb(&mut self, alone: &State, since: Time, rules: &Rules, now: Time) {
        self.written.absorb(&alone.written, since, rules, now);
    }

    /// Keeps what a worker knows and the store may not. `shift` is how far the clock has jumped since.
    pub fn inherit(&mut self, known: &State, shift: i64, now: Time) {
        self.hold_until(known.hold.until.shifted(shift), now);
        self.asked_gap = self.asked_gap.max(known.asked_gap);
    }

    /// How many more calls the quotas and the concurrency cap have room for, if any is known.
    pub fn room(&self, rules: &Rules, now: Time) -> Option<i64> {
        let counted = rules
            .limits
            .iter()
            .filter(|limit| limit.unit == Unit::REQUESTS);
        let written = counted.map(|limit| amount(limit.count) - self.written.used(limit, now));
        let free = self
            .concurrency_cap(rules)
            .map(|cap| i64::from(cap) - i64::from(self.in_flight));
        written
            .chain(free)
            .chain(self.budget.calls_in_credit())
            .min()
    }

    /// Whether stored bytes that decoded are also safe to compute with.
    pub fn is_sound(&self) -> bool {
        self.share == 1 && self.budget.is_sound()
    }
}
