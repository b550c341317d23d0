//! What may be sent on one quota, bounded from both sides by the remaining counts that answers state.

use crate::model::{Basis, Charge};

#[derive(Clone, Debug, Default)]
pub(super) struct Credit {
    /// What is surely left. Never negative.
    available: i64,
    /// Running totals of cost sent and cost finished. They wrap; only differences are used.
    sent: i64,
    done: i64,
    /// The lowest remaining count stated since the last call left.
    lowest: i64,
    /// That call has been answered.
    is_quiet: bool,
}

impl Credit {
    pub fn available(&self) -> i64 {
        self.available
    }

    pub fn set_available(&mut self, available: i64) {
        self.available = available.max(0);
    }

    pub fn sent(&self) -> i64 {
        self.sent
    }

    pub fn in_flight(&self) -> i64 {
        self.sent.wrapping_sub(self.done)
    }

    /// Cost sent after the call of this charge.
    pub fn sent_after(&self, charge: &Charge) -> i64 {
        self.sent.wrapping_sub(charge.sent).max(0)
    }

    /// Returns the totals for the call's charge: sent with it, and finished before it.
    pub fn spend(&mut self, cost: i64) -> (i64, i64) {
        self.available = (self.available - cost).max(0);
        self.sent = self.sent.wrapping_add(cost);
        self.lowest = i64::MAX;
        self.is_quiet = false;
        (self.sent, self.done)
    }

    /// The call never counted. `count` is the last remaining count. The credit rises no higher than that less the calls
    /// still in flight, because calls that left before the first count may have been charged more than there was.
    pub fn refund(&mut self, charge: &Charge, count: i64) {
        let (cost, basis) = (charge.cost, charge.basis);
        self.sent = self.sent.wrapping_sub(cost.min(self.in_flight()));
        if basis == Basis::Credit {
            let most = count - self.in_flight();
            self.available = self.available.max(most.min(self.available + cost));
        }
    }

    /// `remaining` is `None` if the call ended without stating this quota.
    pub fn finish(&mut self, cost: i64, remaining: Option<i64>) {
        self.done = self.done.wrapping_add(cost.min(self.in_flight()));
        self.lowest = self.lowest.min(remaining.unwrap_or(0));
    }

    /// Only what had finished when a call left is sure to be in its remaining count, so that count less
    /// every other call since is a floor, in whatever order answers come.
    pub fn floor(&self, charge: &Charge, remaining: i64) -> i64 {
        remaining
            - self
                .sent
                .wrapping_sub(charge.done)
                .saturating_sub(charge.cost)
                .max(0)
    }

    pub fn on_latest_answered(&mut self) {
        self.is_quiet = true;
    }

    /// Once the latest call is answered, the last finished call that the server counted is among those
    /// answered since it left. So the lowest of their counts, less what is in flight, is a floor too.
    pub fn quiet_floor(&self) -> i64 {
        if self.is_quiet {
            self.lowest - self.in_flight()
        } else {
            i64::MIN
        }
    }
}
