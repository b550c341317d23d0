//! The steps that a store needs: taking a snapshot, and going on from one.

use super::{
    State,
    fleet::{MAX_IN_FLIGHT, MAX_SEQ},
};
use crate::model::{
    Rules,
    snapshot::{Facts, Snapshot},
};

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
}
