//! The facts about one counted quota: its credit, its last count, and the reset that promises more.

use std::{ops::RangeInclusive, time::Duration};

use super::credit::Credit;
use crate::{
    base::{Gate, Mark, Reset, Time, count},
    model::{Basis, Charge, Context, Observation, Permit},
};

#[derive(Clone, Debug, Default)]
pub(super) struct Ledger {
    credit: Credit,
    /// The remaining count in the answer to the latest call answered, and that call.
    remaining: i64,
    newest: Option<Mark>,
    /// When any answer last stated the quota.
    stated_at: Time,
    /// When there is at least one unit beyond the credit. `None` once a scout has gone to take it.
    reset: Option<Reset>,
    /// The furthest reset stated since the last call left.
    quiet_reset: Option<Reset>,
    /// Calls from this sequence number on left under the present credit, so their resets promise more than it.
    raised_from: u64,
    /// The call that last lowered the credit. Answers to earlier calls are too old to raise it again.
    lowered_by: u64,
    /// It is closed while the quota is held, and its scouts are the calls that went without credit.
    gate: Gate,
    /// The last call that ended without a count, if no later call has brought one. It may not have been counted.
    last_unanswered: Option<u64>,
}

/// One answer's count, and how far guesses say to trust it.
#[derive(Clone, Copy)]
pub(super) struct Count {
    pub remaining: i64,
    pub reset: Option<Reset>,
    /// What we have spent that the count may not show yet, if it is believed to lag.
    pub unseen: Option<i64>,
    /// What is in flight but left over a window ago. The server has long since counted that, or never will.
    pub overdue: i64,
    /// Someone else is believed to spend the quota, so the count says nothing of calls sent after this one.
    pub has_cross_traffic: bool,
    pub is_latest_call: bool,
}

impl Ledger {
    pub fn credit(&self) -> i64 {
        self.credit.available()
    }

    pub fn in_flight(&self) -> i64 {
        self.credit.in_flight()
    }

    /// The bounds on what is left plus all that has ever been sent. Only a refill makes that grow.
    pub fn total(&self) -> RangeInclusive<i64> {
        let sent = self.credit.sent();
        self.credit().wrapping_add(sent)..=self.remaining.max(self.credit()).wrapping_add(sent)
    }

    pub fn sent_after(&self, charge: &Charge) -> i64 {
        self.credit.sent_after(charge)
    }

    pub fn remaining(&self) -> i64 {
        self.remaining
    }

    pub fn has_count(&self) -> bool {
        self.newest.is_some()
    }

    pub fn is_newest(&self, permit: &Permit) -> bool {
        self.newest.is_none_or(|newest| permit.seq >= newest.seq)
    }

    pub fn stated_at(&self) -> Time {
        self.stated_at
    }

    pub fn reset(&self) -> Option<Reset> {
        self.reset
    }

    pub fn held_until(&self) -> Time {
        self.gate.closed_until()
    }

    pub fn hold_until(&mut self, until: Time) {
        self.gate.close_until(until);
    }

    /// When the next scout may go, if one is out.
    pub fn next_scout(&self) -> Option<Time> {
        self.gate.has_scouts_out().then(|| self.gate.next_scout())
    }

    /// Whether calls have been taken off the credit that the server may never have counted.
    pub fn has_unanswered(&self) -> bool {
        self.last_unanswered.is_some()
    }

    pub fn spend(&mut self, cost: i64) -> (i64, i64) {
        self.quiet_reset = None;
        self.credit.spend(cost)
    }

    /// A call goes without credit, and takes the unit that the reset promised.
    pub fn on_scout(&mut self, seq: u64, context: Context<'_>) {
        self.reset = None;
        self.raised_from = seq;
        self.gate
            .on_send(seq, context.timing.scout_interval(), context.now);
    }

    /// The call was surely not counted.
    pub fn refund(&mut self, charge: &Charge, seq: u64) {
        self.credit.refund(charge, self.remaining);
        self.gate.on_no_news(seq);
    }

    /// The call ended without stating this quota.
    pub fn on_unstated(&mut self, charge: &Charge, seq: u64) {
        self.credit.finish(charge.cost, None);
        self.gate.on_no_news(seq);
        self.last_unanswered = self.last_unanswered.max(Some(seq));
    }

    pub fn withhold(&mut self, amount: i64) {
        self.credit.set_available(self.credit() - amount);
    }

    /// The calls in flight will never be answered.
    pub fn abandon_calls(&mut self) {
        if self.in_flight() > 0 {
            self.credit.finish(self.in_flight(), None);
        }
    }

    /// An answer states the quota, with or without a count. `states_reset` if it has a reset of its own.
    pub fn on_stated(
        &mut self,
        charge: &Charge,
        remaining: Option<i64>,
        states_reset: bool,
        seen: &Observation<'_>,
    ) {
        self.credit.finish(charge.cost, remaining);
        let was_scout = matches!(charge.basis, Basis::Reset | Basis::Test);
        if was_scout && seen.permit.seq >= self.raised_from {
            self.gate.end_scouting();
            // Any reset known now came from calls before this scout, which may have taken what it promised.
            self.reset = self.reset.filter(|_| !states_reset);
        }
    }

    pub fn set_stated_at(&mut self, now: Time) {
        self.stated_at = now;
    }

    /// Moves the credit and the reset to what the count shows.
    pub fn on_count(&mut self, count: Count, charge: &Charge, seen: &Observation<'_>) {
        let (permit, now) = (seen.permit, seen.context.now);
        let (before, is_first, is_newest) =
            (self.credit(), !self.has_count(), self.is_newest(permit));
        self.note_quiet_reset(count.reset);
        let (floor, is_own_floor) = self.floor(count, charge);
        // A call that was charged only now does not know which others were in flight beside it.
        let knows_company = charge.basis != Basis::Unforeseen || self.in_flight() == 0;
        if is_first {
            self.credit
                .set_available(count.remaining - self.in_flight() - count.unseen.unwrap_or(0));
        } else if floor > before && permit.seq >= self.lowered_by && knows_company {
            self.credit.set_available(floor);
        } else if is_newest {
            self.lower(count, charge, permit.seq);
        }

        if self.credit() > before || is_first {
            self.raised_from = seen.next_seq;
            self.set_reset(
                if is_own_floor {
                    count.reset
                } else {
                    self.quiet_reset
                },
                now,
            );
        } else if self.credit() < before {
            self.set_reset(count.reset, now);
        } else if let Some(reset) = count.reset {
            if permit.seq >= self.raised_from || is_own_floor && floor == before {
                self.narrow_reset(reset, permit.admitted, is_newest);
            } else if is_newest && self.reset.is_none() {
                self.reset = Some(reset);
            }
        }
        if count.reset.is_none() && is_newest && count.remaining == 0 {
            // The count is from after that reset, so what it promised is spent.
            self.reset.take_if(|reset| reset.latest <= permit.admitted);
        }
        self.note_if_newest(count.remaining, permit);
    }

    fn note_if_newest(&mut self, remaining: i64, permit: &Permit) {
        if self.is_newest(permit) {
            self.remaining = remaining;
            self.newest = Some(permit.mark());
            self.last_unanswered = self.last_unanswered.filter(|seq| *seq > permit.seq);
        }
    }

    fn note_quiet_reset(&mut self, reset: Option<Reset>) {
        let resets = self.quiet_reset.into_iter().chain(reset);
        self.quiet_reset = resets.max_by_key(|reset| reset.latest);
    }

    /// The best floor on credit that this answer gives, and whether its own count is what gives it.
    fn floor(&mut self, count: Count, charge: &Charge) -> (i64, bool) {
        let own = self
            .credit
            .floor(charge, count.remaining + count.overdue)
            .min(count.remaining);
        if count.is_latest_call {
            self.credit.on_latest_answered();
        }
        let quiet = self.credit.quiet_floor();
        match count.unseen {
            Some(unseen) => (
                own.min(count.remaining + count.overdue - self.in_flight() - unseen),
                true,
            ),
            None => (own.max(quiet), own >= quiet),
        }
    }

    /// A count below our credit is how a dear call, or another user of the key, shows.
    fn lower(&mut self, count: Count, charge: &Charge, seq: u64) {
        let later = if count.has_cross_traffic {
            self.sent_after(charge)
        } else {
            0
        };
        if count.remaining - later < self.credit() {
            self.credit.set_available(count.remaining - later);
            self.lowered_by = seq;
        }
    }

    fn set_reset(&mut self, reset: Option<Reset>, now: Time) {
        // Some servers state the reset only when they refuse, so one that is still ahead is kept.
        self.reset = reset.or(self.reset.filter(|known| known.earliest > now));
        self.gate.end_scouting();
    }

    /// Takes in a reset that promises a unit beyond all that has been sent or credited.
    fn narrow_reset(&mut self, stated: Reset, admitted: Time, is_newest: bool) {
        let is_later = self.reset.is_none_or(|known| stated.latest > known.latest);
        let comparable = self
            .reset
            .filter(|known| admitted < known.latest && !self.gate.has_scouts_out());
        let same = comparable.and_then(|known| known.intersect(stated));
        if same.is_some() || is_newest || is_later {
            self.reset = same.or(Some(stated));
            self.gate.end_scouting();
        }
    }

    /// A refusal for want of this quota asks for a wait, which outranks the reset unless the two differ only by
    /// rounding.
    pub fn on_retry_after(&mut self, wait: Duration, now: Time) {
        let asked = now + wait;
        let near = self
            .reset
            .filter(|reset| reset.likely - asked <= reset.grain);
        self.set_reset(
            Some(Reset::exactly(
                near.map_or(asked, |reset| reset.likely.max(asked)),
            )),
            now,
        );
    }

    /// A call was refused without a count when we had no credit, so there is none.
    pub fn on_empty(&mut self, now: Time) {
        self.remaining = 0;
        self.last_unanswered = None;
        self.stated_at = now;
    }

    /// Takes over the figures that a store has.
    #[cfg_attr(not(any(feature = "file", feature = "redis")), allow(dead_code))]
    pub fn adopt(&mut self, credit: i64, remaining: i64, stated_at: Time, reset: Option<Time>) {
        self.credit.set_available(count(credit));
        self.remaining = count(remaining);
        self.stated_at = stated_at;
        self.reset = reset.map(Reset::exactly);
    }
}
