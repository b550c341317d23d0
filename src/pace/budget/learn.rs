//! What an answer that states a quota teaches its meter.

use std::time::Duration;

use super::{
    Charge, Observation,
    meter::{Kind, LastSent, Meter},
    reset::Reset,
};
use crate::{
    headers::Quota,
    headers::Unit,
    pace::{Time, call::amount},
};

impl Meter {
    pub fn new(quota: &Quota, seen: &Observation<'_>) -> Meter {
        let window = quota
            .window
            .map(|window| window.min(Duration::from_secs(366 * 86_400)));
        let mut meter = Meter::unspent(
            Meter::id_of(quota),
            quota.unit,
            quota.limit.map(amount),
            window,
            seen.now,
        );
        meter.born.seq = seen.next_seq;
        // The calls in flight, this one included, were not charged when they left.
        let used = quota
            .remaining
            .map_or(0, |remaining| meter.size - amount(remaining));
        meter.average.record(used.min(meter.size / 8).max(0) as f64);
        let cost = if quota.unit.id() == Unit::CONCURRENT {
            1
        } else {
            meter.cost(seen.call)
        };
        let others = cost
            .saturating_mul(seen.in_flight.into())
            .min(amount(u64::MAX));
        meter.born.cost = cost;
        meter.credit.spend(cost + others);
        meter.log.on_send(cost, seen.ticket.at, meter.span());
        meter.log.on_send(others, seen.now, meter.span());
        meter.last_sent = LastSent {
            seq: seen.ticket.seq,
            at: seen.ticket.at,
            before: Time::PAST,
        };
        meter.window_cap = meter.credit.sent + meter.size - cost;
        meter
    }

    /// Returns whether the quota is too low for the call.
    pub fn on_stated(&mut self, quota: &Quota, is_spread: bool, seen: &Observation<'_>) -> bool {
        let (ticket, remaining) = (seen.ticket, quota.remaining.map(amount));
        let charged = self.charge(ticket);
        let charge = charged.unwrap_or_else(|| self.charge_late(seen));
        let counted = (seen.now - seen.timing.sure_delay()).max(ticket.at);
        self.credit.finish(charge.cost, remaining);
        if seen.answer.kind.is_refusal() {
            self.log.on_refund(charge.cost, ticket.at);
        } else {
            self.log
                .on_answer(charge.cost, ticket.at, counted, self.span());
        }
        self.passed_over = 0;
        if self.scout.seq == ticket.seq && (ticket.seq >= self.raised_from || !charge.is_scout) {
            // Any reset known now came from calls before this scout, which may have taken what it promised.
            self.scout.next = Time::PAST;
            self.reset = self
                .reset
                .filter(|_| !charge.is_scout || quota.reset_in.is_none());
        }
        let is_first = self.newest.at == Time::PAST;
        self.kind = match remaining {
            _ if self.unit.id() == Unit::CONCURRENT && self.limit.is_some() => Kind::Concurrent,
            Some(_) => Kind::Counted,
            // One answer without the count does not undo the others.
            None if !is_first && !self.is_stale(ticket.at) => return false,
            None if is_spread => Kind::Spread,
            None => Kind::Logged,
        };
        let is_short = match remaining.filter(|_| self.kind == Kind::Counted) {
            Some(remaining) => self.on_count(quota, remaining, &charge, charged.is_some(), seen),
            None => false,
        };
        self.stated_at = seen.now;
        is_short
    }

    /// The call's route was not known to draw on this quota.
    fn charge_late(&mut self, seen: &Observation<'_>) -> Charge {
        let cost = self.cost(seen.call);
        let (sent, done) = self.credit.spend(cost);
        self.log.on_send(cost, seen.now, self.span());
        Charge {
            meter: self.id,
            is_scout: false,
            cost,
            sent,
            done,
        }
    }

    fn on_count(
        &mut self,
        quota: &Quota,
        remaining: i64,
        charge: &Charge,
        was_charged: bool,
        seen: &Observation<'_>,
    ) -> bool {
        let (ticket, now) = (seen.ticket, seen.now);
        let is_first = self.newest.at == Time::PAST;
        let is_newest = ticket.seq >= self.newest.seq;
        self.size = self.limit.unwrap_or(self.size.max(remaining + 1));
        let reset = Reset::stated(quota, self.span().transit, seen);
        if let Some(reset) = reset {
            self.learn_window(quota, reset, charge, seen);
            self.quiet_reset = Some(
                self.quiet_reset
                    .filter(|known| known.latest > reset.latest)
                    .unwrap_or(reset),
            );
        }
        self.habits.omits_reset = reset.is_none();
        if is_newest && self.unit.id() != Unit::REQUESTS.id() {
            self.infer_cost(remaining, is_first, seen);
        }
        let cost = self.cost(seen.call);
        self.test_beliefs(remaining, reset, charge, seen);

        let (floor, is_own_floor) = self.floor(remaining, reset, charge, seen);
        let may_raise =
            ticket.seq >= self.lowered_by && (was_charged || self.credit.in_flight() == 0);
        let before = self.credit.left;
        if is_first {
            self.credit.left = (remaining - self.credit.in_flight()).max(0);
        } else if may_raise && floor > before {
            self.credit.left = floor;
        } else if is_newest {
            self.lower(remaining, charge, seen);
        }
        if self.credit.left > before || is_first {
            self.raised_from = seen.next_seq;
            self.set_reset(
                if is_own_floor {
                    reset
                } else {
                    self.quiet_reset
                },
                now,
            );
        } else if self.credit.left < before {
            self.set_reset(reset, now);
        } else if let Some(reset) = reset {
            let promises = ticket.seq >= self.raised_from || is_own_floor && floor == before;
            self.refine_reset(reset, promises, is_newest, ticket.at);
        }
        if is_newest {
            (self.remaining, self.newest) = (remaining, ticket.mark());
            if quota.reset_in.is_none() {
                self.refill.on_answer(
                    self.credit.left.wrapping_add(self.credit.sent),
                    remaining,
                    self.size,
                    now,
                );
            }
        }
        let is_short = remaining < cost.max(1);
        if seen.answer.kind.is_refusal() {
            self.on_refusal(is_short, charge, seen);
        }
        is_short
    }

    /// The best floor on credit that this answer gives, and whether its own count is what gives it.
    fn floor(
        &mut self,
        remaining: i64,
        reset: Option<Reset>,
        charge: &Charge,
        seen: &Observation<'_>,
    ) -> (i64, bool) {
        let own = self.credit.floor(charge, remaining);
        let quiet = self
            .credit
            .quiet_floor(seen.ticket.seq == self.last_sent.seq);
        match self.lagged_floor(own.max(quiet), remaining, reset, charge, seen) {
            Some(lagged) => (own.min(lagged), true),
            None => (own.max(quiet), own >= quiet),
        }
    }

    /// A count below our credit is how another user of the key shows.
    fn lower(&mut self, remaining: i64, charge: &Charge, seen: &Observation<'_>) {
        if remaining < self.credit.left {
            self.on_stranger_sign(seen.now);
        }
        let later = if self.has_stranger(seen.now) {
            self.credit.sent_after(charge)
        } else {
            0
        };
        if remaining - later < self.credit.left {
            (self.credit.left, self.lowered_by) = ((remaining - later).max(0), seen.ticket.seq);
        }
    }

    fn set_reset(&mut self, reset: Option<Reset>, now: Time) {
        // Some servers state the reset only when they refuse.
        self.reset = reset.or(self.reset.filter(|known| known.earliest > now));
        self.scout.next = Time::PAST;
    }

    /// `promises` is whether this reset brings a unit beyond all that has been sent or credited.
    fn refine_reset(&mut self, stated: Reset, promises: bool, is_newest: bool, sent: Time) {
        let is_later = self.reset.is_none_or(|known| stated.latest > known.latest);
        if promises {
            let same = self
                .reset
                .filter(|known| sent < known.latest && self.scout.next == Time::PAST)
                .and_then(|known| known.intersect(stated));
            if same.is_some() || is_newest || is_later {
                (self.reset, self.scout.next) = (same.or(Some(stated)), Time::PAST);
            }
        } else if is_newest && self.reset.is_none() {
            self.reset = Some(stated);
        }
    }

    /// Learns what a call costs from how the count falls, until calls say so themselves.
    fn infer_cost(&mut self, remaining: i64, is_first: bool, seen: &Observation<'_>) {
        if let Some(cost) = seen
            .call
            .stated_cost(self.unit.id())
            .filter(|_| !self.has_stated_costs)
        {
            self.average = Default::default();
            self.average.record(cost as f64);
            self.has_stated_costs = true;
        } else if !(self.has_stated_costs || is_first || seen.answer.kind.is_refusal())
            && seen.ticket.seq > self.newest.seq
        {
            let elapsed =
                (seen.ticket.at - self.newest.at).as_secs_f64() / self.span().window.as_secs_f64();
            let spent = (self.remaining - remaining) as f64 + self.size as f64 * elapsed;
            // After a long pause the refill is too uncertain to subtract.
            if elapsed < 0.1 && spent > 0.0 && remaining < self.size - self.size / 8
                || elapsed < 0.001 && spent > 0.0
            {
                self.average
                    .record(spent / (seen.ticket.seq - self.newest.seq) as f64);
            }
        }
    }

    fn on_refusal(&mut self, is_short: bool, charge: &Charge, seen: &Observation<'_>) {
        let now = seen.now;
        if let Some(wait) = seen
            .answer
            .signals
            .retry_after
            .filter(|wait| is_short && !wait.is_zero())
        {
            // `Retry-After` outranks the reset, unless the two differ only by rounding.
            let asked = now + wait.min(seen.rules.max_hold);
            let near = self
                .reset
                .filter(|reset| reset.likely - asked <= reset.grain);
            self.reset = Some(Reset::exactly(
                near.map_or(asked, |reset| reset.likely.max(asked)),
            ));
            self.scout.next = Time::PAST;
        }
        if is_short {
            self.on_shortage(charge, seen);
        }
    }
}
