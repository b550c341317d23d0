//! Takes the counts that other workers were given into a ledger.

use super::Ledger;
use crate::{
    base::{Mark, Scouts},
    model::{Basis, Stated, snapshot},
};

impl Ledger {
    /// Whether a call left no earlier than the one whose count we have. It goes by time, since workers that were cut
    /// off have numbered their calls each for itself.
    fn is_as_new(&self, call: Option<Mark>) -> bool {
        self.newest.map(|newest| newest.at) <= call.map(|call| call.at)
    }

    pub fn newest_seq(&self) -> Option<u64> {
        self.newest.map(|newest| newest.seq)
    }

    /// Calls of other workers that were charged this much surely did not count.
    pub fn hear_refund(&mut self, amount: i64) {
        self.credit.take_back(amount, Basis::Credit, self.remaining);
    }

    /// This much of the credit may have been spent by calls that were never charged.
    pub fn withhold(&mut self, amount: i64) {
        self.credit.set_available(self.credit() - amount);
    }

    pub fn hear_lowest(&mut self, lowest: Option<i64>) {
        if let Some(lowest) = lowest {
            self.credit.finish(0, Some(snapshot::count(lowest)));
        }
    }

    /// This much of what other workers had in flight has ended.
    pub fn hear_ended(&mut self, ended: i64) {
        self.credit.correct_in_flight(ended);
        if self.in_flight() == 0 {
            self.scouts.on_no_news(u64::MAX);
        }
    }

    /// Raises the credit to the quiet floor, which no single worker's answers may show.
    pub fn raise_if_quiet(&mut self, next: Mark) {
        let floor = self.credit.quiet_floor().min(self.remaining);
        if floor > self.credit() {
            self.credit.set_available(floor);
            self.raised_from = next.seq;
            self.set_reset(self.quiet_reset, next.at);
        }
    }

    /// A worker's credit, less the spending that it had not seen, is a floor on ours. Returns whether its count lies
    /// below our credit, which shows a dear call or another user of the key.
    pub fn hear(
        &mut self,
        stated: &Stated,
        unseen: i64,
        last_charged: Option<Mark>,
        next: Mark,
    ) -> bool {
        self.stated_at = self.stated_at.max(stated.stated_at);
        let Some(call) = stated.newest else {
            return false;
        };
        let (before, is_first, is_newest) =
            (self.credit(), !self.has_count(), self.is_as_new(Some(call)));
        let (remaining, floor) = (
            snapshot::count(stated.remaining),
            snapshot::count(stated.credit) - unseen,
        );
        self.note_quiet_reset(stated.reset);
        if last_charged.is_some_and(|last| last.seq == call.seq) {
            self.credit.on_latest_answered();
        }
        // A floor from before the credit was last lowered does not know of what lowered it.
        let raises = floor > before && (is_newest || call.seq >= self.lowered_by);
        // A reset promises a unit beyond the credit that it was stated with, so it holds only for that credit.
        let left_under_this_credit = call.seq >= self.raised_from;
        if is_first || raises {
            self.credit.set_available(floor);
            self.raised_from = next.seq;
            self.set_reset(stated.reset, next.at);
        } else if is_newest && remaining < before {
            self.credit.set_available(remaining);
            self.lowered_by = call.seq;
            self.set_reset(stated.reset, next.at);
        } else if let Some(reset) = stated
            .reset
            .filter(|_| left_under_this_credit || floor == before)
        {
            self.narrow_reset(reset, call.at, is_newest);
        } else if left_under_this_credit {
            // If it was a scout, it has been answered.
            self.scouts.end();
        } else if is_newest && !self.scouts.are_out() {
            self.reset = self.reset.or(stated.reset);
        }
        if is_newest {
            self.remaining = remaining;
            self.newest = Some(call);
            self.last_unanswered = self.last_unanswered.filter(|seq| *seq > call.seq);
        }
        self.credit() < before
    }

    /// Takes over another worker's ledger if it is as new as ours, and returns whether it is. `unheard` is what we have
    /// spent that it cannot include.
    pub fn take_in(&mut self, theirs: &snapshot::Ledger, unheard: i64) -> bool {
        // The counts that we never heard of may have been lower than any that we did.
        self.hear_lowest(Some(0));
        let is_as_new = self.is_as_new(theirs.newest);
        if is_as_new {
            self.credit
                .set_available(snapshot::count(theirs.credit) - unheard);
            self.remaining = snapshot::count(theirs.remaining);
            self.newest = theirs.newest;
            self.stated_at = self.stated_at.max(theirs.stated_at);
            self.reset = theirs.reset;
            self.raised_from = theirs.raised_from;
            self.lowered_by = theirs.lowered_by;
            self.scouts = Scouts::restored(theirs.scouts);
        }
        is_as_new
    }
}
