//! What an answer that states a quota teaches its meter.

use std::time::Duration;

use super::{
    Charge, Observation,
    meter::{Belief, Kind, Meter},
    reset::Reset,
};
use crate::{
    headers::Quota,
    id::Unit,
    pace::{AnswerKind, Time, call::amount},
};

/// How far a lagging count is taken to trail our calls.
const LAG: Duration = Duration::from_millis(1_250);
/// Answers quicker than this have crossed no network, so no distant counter trails them.
const MIN_LAGGING_ANSWER: Duration = Duration::from_millis(1);
/// A budget that proved wrong is spent evenly for two windows, within these bounds.
const DOUBT: (Duration, Duration) = (Duration::from_secs(10), Duration::from_secs(120));
/// A lag or a stranger is remembered for this many windows.
const MEMORY_WINDOWS: u32 = 10;
const MAX_TRANSIT_DOUBLINGS: u8 = 5;

impl Meter {
    pub fn new(quota: &Quota, seen: &Observation<'_>) -> Meter {
        let window = quota.window.map(|window| window.min(Duration::from_secs(366 * 86_400)));
        let mut meter =
            Meter::unspent(Meter::id_of(quota), quota.unit, quota.limit.map(amount), window, seen.now);
        meter.born = seen.next_seq;
        // The calls in flight, this one included, were not charged when they left.
        let calls = i64::from(seen.in_flight) + 1;
        meter.credit.spend(calls);
        meter.log.on_send(1, seen.ticket.at, meter.span());
        meter.log.on_send(calls - 1, seen.now, meter.span());
        meter.last_sent = (seen.ticket.seq, seen.ticket.at, Time::PAST);
        meter.window_cap = meter.credit.sent + meter.size - 1;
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
            self.log.on_answer(charge.cost, ticket.at, counted, self.span());
        }
        self.passed_over = 0;
        if self.scout.0 == ticket.seq && (ticket.seq >= self.raised_from || !charge.is_scout) {
            // Any reset known now came from calls before this scout, which may have taken what it promised.
            self.scout.2 = Time::PAST;
            self.reset = self.reset.filter(|_| !charge.is_scout || quota.reset_in.is_none());
        }
        let is_first = self.newest.1 == Time::PAST;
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
        Charge { meter: self.id, is_scout: false, cost, sent, done }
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
        let is_first = self.newest.1 == Time::PAST;
        let is_newest = ticket.seq >= self.newest.0;
        self.size = self.limit.unwrap_or(self.size.max(remaining + 1));
        let reset = Reset::stated(quota, self.span().transit, seen);
        if let Some(reset) = reset {
            let wait = if quota.reset_is_absolute {
                reset.likely - ticket.left
            } else {
                quota.reset_in.unwrap_or_default()
            };
            let longest = window_bound(wait.min(seen.rules.max_hold), reset.grain);
            self.habits.longest_reset = self.habits.longest_reset.max(longest);
            self.quiet_reset =
                Some(self.quiet_reset.filter(|known| known.latest > reset.latest).unwrap_or(reset));
        }
        if is_newest && self.unit.id() != Unit::REQUESTS.id() {
            self.infer_cost(remaining, is_first, seen);
        }
        let cost = self.cost(seen.call);
        self.test_beliefs(remaining, reset, charge, seen);

        let (floor, is_own_floor) = self.floor(remaining, reset, charge, seen);
        let may_raise = ticket.seq >= self.lowered_by && (was_charged || self.credit.in_flight() == 0);
        let before = self.credit.left;
        if is_first {
            // The others in flight were charged one unit each, for want of a better guess.
            self.credit.left = (remaining - self.credit.in_flight().saturating_mul(cost)).max(0);
        } else if may_raise && floor > before {
            self.credit.left = floor;
        } else if is_newest {
            self.lower(remaining, charge, seen);
        }
        if self.credit.left > before || is_first {
            self.raised_from = seen.next_seq;
            self.set_reset(if is_own_floor { reset } else { self.quiet_reset }, now);
        } else if self.credit.left < before {
            self.set_reset(reset, now);
        } else if let Some(reset) = reset {
            let promises = ticket.seq >= self.raised_from || is_own_floor && floor == before;
            self.refine_reset(reset, promises, is_newest, ticket.at);
        }
        if is_newest {
            (self.remaining, self.newest) = (remaining, (ticket.seq, ticket.at));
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
        let quiet = self.credit.quiet_floor(seen.ticket.seq == self.last_sent.0);
        let floor = own.max(quiet);
        let room = self.room_in_window(reset, charge, seen.now);
        let (window, habits) = (self.span().window, &mut self.habits);
        // A count that left out its own call, and then allows more than one window holds, is not keeping up.
        habits.misses_own_call |= remaining >= self.size;
        if floor > room
            && habits.misses_own_call
            && !habits.ignores_calls
            && seen.timing.usual() >= MIN_LAGGING_ANSWER
        {
            habits.lags_until = seen.now + window.saturating_mul(MEMORY_WINDOWS);
        }
        if seen.now >= habits.lags_until {
            return (floor, own >= quiet);
        }
        let recent = self.log.answered_since(seen.ticket.at - LAG.min(window / 4) - seen.timing.sure_delay());
        let lagged = own.min(remaining - self.credit.in_flight() - recent);
        if lagged > room.saturating_add(self.size / 2) {
            (habits.ignores_calls, habits.lags_until) = (true, Time::PAST);
        }
        (lagged, true)
    }

    /// The most that can be left if nothing has been given back since the present reset was first stated.
    fn room_in_window(&mut self, stated: Option<Reset>, charge: &Charge, now: Time) -> i64 {
        let Some(stated) = stated.filter(|_| self.limit.is_some()) else { return i64::MAX };
        if !self.reset.is_some_and(|known| now < known.earliest && known.intersect(stated).is_some()) {
            self.window_cap = self.credit.sent.wrapping_add(self.size - charge.cost);
        }
        self.window_cap.wrapping_sub(self.credit.sent)
    }

    /// A count below our credit is how another user of the key shows.
    fn lower(&mut self, remaining: i64, charge: &Charge, seen: &Observation<'_>) {
        if remaining < self.credit.left {
            let (signs, until) = self.habits.stranger;
            let signs = if seen.now < until { signs.saturating_add(1) } else { 1 };
            self.habits.stranger = (signs, seen.now + self.span().window.saturating_mul(MEMORY_WINDOWS));
        }
        let later = if self.has_stranger(seen.now) { self.credit.sent_after(charge) } else { 0 };
        if remaining - later < self.credit.left {
            (self.credit.left, self.lowered_by) = ((remaining - later).max(0), seen.ticket.seq);
        }
    }

    fn set_reset(&mut self, reset: Option<Reset>, now: Time) {
        // Some servers state the reset only when they refuse.
        self.reset = reset.or(self.reset.filter(|known| known.earliest > now));
        self.scout.2 = Time::PAST;
    }

    /// `promises` is whether this reset brings a unit beyond all that has been sent or credited.
    fn refine_reset(&mut self, stated: Reset, promises: bool, is_newest: bool, sent: Time) {
        let is_later = self.reset.is_none_or(|known| stated.latest > known.latest);
        if promises {
            let same = self
                .reset
                .filter(|known| sent < known.latest && self.scout.2 == Time::PAST)
                .and_then(|known| known.intersect(stated));
            if same.is_some() || is_newest || is_later {
                (self.reset, self.scout.2) = (same.or(Some(stated)), Time::PAST);
            }
        } else if is_newest && self.reset.is_none() {
            self.reset = Some(stated);
        }
    }

    /// Learns what a call costs from how the count falls, until calls say so themselves.
    fn infer_cost(&mut self, remaining: i64, is_first: bool, seen: &Observation<'_>) {
        if let Some(cost) = seen.call.stated_cost(self.unit.id()).filter(|_| !self.has_stated_costs) {
            self.average = Default::default();
            self.average.record(cost as f64);
            self.has_stated_costs = true;
        } else if self.has_stated_costs || seen.answer.kind.is_refusal() {
        } else if is_first {
            self.average.record((self.size - remaining).min(self.size / 8) as f64);
        } else if seen.ticket.seq > self.newest.0 {
            let elapsed = (seen.ticket.at - self.newest.1).as_secs_f64() / self.span().window.as_secs_f64();
            let spent = (self.remaining - remaining) as f64 + self.size as f64 * elapsed;
            // After a long pause the refill is too uncertain to subtract.
            if elapsed < 0.1 && spent > 0.0 && remaining < self.size - self.size / 8
                || elapsed < 0.001 && spent > 0.0
            {
                self.average.record(spent / (seen.ticket.seq - self.newest.0) as f64);
            }
        }
    }

    /// Compares what the server says around a reset with what our log expected.
    fn test_beliefs(
        &mut self,
        remaining: i64,
        stated: Option<Reset>,
        charge: &Charge,
        seen: &Observation<'_>,
    ) {
        let (ticket, habits) = (seen.ticket, &mut self.habits);
        if let Some((known, stated)) = self.reset.zip(stated) {
            let was_aimed = !charge.is_scout && ticket.at >= known.likely && ticket.at < known.latest;
            habits.rounds_down |= was_aimed && remaining < charge.cost && known.intersect(stated).is_some();
        }
        // A whole window passed and left next to nothing: the old one fades out instead.
        if let Some(stated) = stated {
            let (last, window) = (habits.last_reset, habits.longest_reset);
            habits.last_reset = last.max(stated.likely);
            let has_just_reset = stated.earliest - last > window / 2 && ticket.left - last < window / 4;
            habits.resets_whole |= has_just_reset && remaining >= self.size / 2;
            // A reset that only ever means the next unit looks the same, until one brings many.
            let is_window = habits.resets_whole || self.window.is_some_and(|stated| window > stated / 2);
            if has_just_reset && is_window && remaining < self.size / 4 && habits.trickles == Belief::Untested
            {
                habits.trickles = Belief::Confirmed;
            }
        }
        let (scout, expected, _) = self.scout;
        if scout != ticket.seq || self.limit.is_none() || stated.is_none() {
            return;
        }
        let found = remaining + charge.cost;
        if found < expected / 2 && expected >= self.size / 2 {
            habits.refills = Belief::Refuted;
        } else if habits.refills == Belief::Untested
            && found >= expected
            && found > (self.size / 2).max(charge.cost)
        {
            habits.refills = Belief::Confirmed;
        }
    }

    fn on_refusal(&mut self, is_short: bool, charge: &Charge, seen: &Observation<'_>) {
        let (now, span) = (seen.now, self.span());
        if let Some(wait) = seen.answer.signals.retry_after.filter(|wait| is_short && !wait.is_zero()) {
            // `Retry-After` outranks the reset, unless the two differ only by rounding.
            let asked = now + wait.min(seen.rules.max_hold);
            let near = self.reset.filter(|reset| reset.likely - asked <= reset.grain);
            self.reset = Some(Reset::exactly(near.map_or(asked, |reset| reset.likely.max(asked))));
            self.scout.2 = Time::PAST;
        }
        if seen.is_own_fault || seen.answer.kind == AnswerKind::Unavailable || seen.ticket.seq < self.born {
            return;
        }
        let habits = &mut self.habits;
        if !charge.is_scout {
            habits.doubted_until = now + span.window.saturating_mul(2).clamp(DOUBT.0, DOUBT.1);
            if is_short {
                habits.lags_until = now + span.window.saturating_mul(MEMORY_WINDOWS);
            }
        } else if !is_short {
        } else if seen.timing.usual() > span.transit {
            habits.transit_doublings = MAX_TRANSIT_DOUBLINGS.min(habits.transit_doublings + 1);
        } else if habits.resets_late && habits.trickles == Belief::Confirmed {
            habits.trickles = Belief::Refuted;
        } else {
            (habits.resets_late, habits.refills) = (true, Belief::Refuted);
        }
    }
}

/// The longest that a window can be if `wait` is all of it. Servers that round to seconds have windows of seconds.
fn window_bound(wait: Duration, grain: Duration) -> Duration {
    let bound = wait.saturating_add(grain);
    if grain.as_secs() > 0 { Duration::from_secs(bound.as_secs()) } else { bound }
}
