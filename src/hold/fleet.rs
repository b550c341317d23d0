//! A hold that stands for a whole fleet's refusals and acceptances.

use super::Hold;
use crate::{
    base::{Mark, Scouts, Time},
    model::snapshot,
};

impl Hold {
    /// Some worker has had the call before this sequence number accepted.
    pub fn hear_accepted(&mut self, accepted_through: u64, now: Time) {
        if accepted_through <= self.accepted_through {
            return;
        }
        self.accepted_through = accepted_through;
        self.streak = 0;
        self.spent_calls = 0;
        if accepted_through > self.began.seq && self.until <= now {
            self.is_accepting = true;
            self.scouts.end();
        }
    }

    /// Another worker's hold, after a refusal there. Returns whether that was of a new burst. Workers that are refused
    /// together each begin the same burst, so their streaks are not added up.
    pub fn hear(&mut self, theirs: &snapshot::Hold, next: Mark) -> bool {
        self.is_abandoned |= theirs.is_abandoned;
        if theirs.until <= next.at {
            return false;
        }
        let is_new_burst = self.until <= next.at || theirs.streak > self.streak;
        self.until = self.until.max(theirs.until);
        self.provoked_until = self.provoked_until.max(theirs.provoked_until);
        self.streak = self.streak.max(theirs.streak);
        self.spent_calls = self.spent_calls.max(theirs.spent_calls);
        if is_new_burst {
            self.begin(next);
            self.scouts = Scouts::restored(theirs.scouts);
        }
        is_new_burst
    }

    /// The fleet has heard of our hold. The calls that other workers had sent by then left before it.
    pub fn on_told(&mut self, next: Mark) {
        if self.until > next.at {
            self.began.seq = self.began.seq.max(next.seq);
        }
    }

    /// Takes over another worker's hold if that has seen more of the host's traffic than ours.
    pub fn take_in(&mut self, theirs: &snapshot::Hold, next: Mark) {
        let (until, is_abandoned) = (self.until, self.is_abandoned);
        let theirs_through = theirs.accepted_through.max(theirs.began.seq);
        if theirs_through >= self.accepted_through.max(self.began.seq) {
            self.restore(theirs);
        }
        self.extend(until.max(theirs.until), next);
        self.is_abandoned = is_abandoned || theirs.is_abandoned;
    }
}
