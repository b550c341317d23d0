//! What may be sent on one quota, bounded from both sides by the remaining counts that answers state.

use super::Charge;

#[derive(Clone, Debug, Default)]
#[cfg_attr(feature = "redis", derive(serde::Serialize, serde::Deserialize))]
pub(super) struct Credit {
    /// What is surely left. Never negative.
    pub left: i64,
    /// Running totals of cost sent and cost finished. They wrap; only differences are used.
    pub sent: i64,
    done: i64,
    /// The lowest remaining count stated since the last call left.
    lowest: i64,
    /// That call has been answered.
    is_quiet: bool,
}

impl Credit {
    pub fn in_flight(&self) -> i64 {
        self.sent.wrapping_sub(self.done)
    }

    /// Cost sent after the call of this charge.
    pub fn sent_after(&self, charge: &Charge) -> i64 {
        self.sent.wrapping_sub(charge.sent).max(0)
    }

    /// Returns the totals for the call's charge: sent with it, and finished before it.
    pub fn spend(&mut self, cost: i64) -> (i64, i64) {
        self.left = (self.left - cost).max(0);
        self.sent = self.sent.wrapping_add(cost);
        (self.lowest, self.is_quiet) = (i64::MAX, false);
        (self.sent, self.done)
    }

    /// The call never counted. `most` is the last remaining count, which credit cannot exceed.
    pub fn refund(&mut self, charge: &Charge, most: i64) {
        self.sent = self.sent.wrapping_sub(charge.cost.min(self.in_flight()));
        if !charge.is_scout {
            self.left = self.left.max(most.min(self.left + charge.cost));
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
        remaining - (self.sent.wrapping_sub(charge.done) - charge.cost).max(0)
    }

    /// Once the latest call is answered, the last finished call that the server counted is among those
    /// answered since it left. So the lowest of their counts, less what is in flight, is a floor too.
    pub fn quiet_floor(&mut self, is_latest_call: bool) -> i64 {
        self.is_quiet |= is_latest_call;
        if self.is_quiet {
            self.lowest - self.in_flight()
        } else {
            i64::MIN
        }
    }
}
