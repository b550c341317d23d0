//! The steps that a store needs: taking a snapshot, going on from one, and going on without the store.

use super::{
    Rules, State, Time,
    snapshot::{Facts, Snapshot},
};

/// Stored counters are cut to this, so that counting on from them cannot overflow.
const MAX_SEQ: u64 = u64::MAX / 2;
const MAX_IN_FLIGHT: u32 = u32::MAX / 2;

impl State {
    pub fn snapshot(&self, rules: &Rules) -> Snapshot {
        let facts = Facts {
            generation: self.generation,
            next_seq: self.next_seq,
            first_seq: self.first_seq,
            in_flight: self.in_flight,
            last_admitted: self.last_admitted,
            admitted_before: self.admitted_before,
            last_departed: self.last_departed,
            asked_gap: self.asked_gap,
            hold: self.hold.snapshot(),
            accounts: self.written.snapshot(),
            budget: self.budget.snapshot(),
        };
        Snapshot {
            facts,
            guesses: Some(self.discovery.snapshot(rules)),
        }
    }

    /// Takes the snapshot's facts for its own. The guesses that the snapshot does not have are kept.
    pub fn restore(&mut self, snapshot: &Snapshot, rules: &Rules) {
        let facts = &snapshot.facts;
        self.generation = facts.generation;
        self.next_seq = facts.next_seq.min(MAX_SEQ);
        self.first_seq = facts.first_seq;
        self.in_flight = facts.in_flight.min(MAX_IN_FLIGHT);
        self.share = 1;
        self.last_admitted = facts.last_admitted;
        self.admitted_before = facts.admitted_before;
        self.last_departed = facts.last_departed;
        self.asked_gap = facts.asked_gap;
        self.hold.restore(&facts.hold);
        self.written.restore(&facts.accounts);
        self.budget.restore(&facts.budget);
        if let Some(guesses) = &snapshot.guesses {
            self.discovery.restore(guesses, facts.last_admitted, rules);
        }
    }

    /// Corrects the count of calls in flight to what the workers report. The rest will never be answered.
    pub fn set_in_flight(&mut self, in_flight: u32) {
        if in_flight == 0 {
            self.budget.on_abandoned(1.0);
        } else if in_flight < self.in_flight {
            self.budget
                .on_abandoned(1.0 - f64::from(in_flight) / f64::from(self.in_flight));
        }
        self.in_flight = in_flight.min(MAX_IN_FLIGHT);
    }

    /// Turns a copy of the shared state into one worker's part of it, for use while the store is out of reach.
    pub fn split(&mut self, workers: u32, generation: u32) {
        self.share = workers.max(1);
        self.generation = generation;
        self.written.divide(self.share);
        self.set_in_flight(0);
    }

    /// Makes one worker's part stand for the whole, when the store has come back empty.
    pub fn make_whole(&mut self) {
        self.share = 1;
    }

    /// Enters what a worker spent under written limits while it was on its own.
    pub fn absorb(&mut self, alone: &State, since: Time, now: Time) {
        self.written.absorb(&alone.written, since, now);
    }

    /// Keeps what a worker knows and the store may not. `shift` is how far the clock has jumped since.
    pub fn inherit(&mut self, known: &State, shift: i64, now: Time) {
        self.hold_until(known.hold.until().shifted(shift), now);
        self.asked_gap = self.asked_gap.max(known.asked_gap);
    }
}
