//! Takes an answer to the meters that it states, settles the call's other charges, and learns about its route.

use std::time::Duration;

use smallvec::SmallVec;

use super::{
    Budget,
    meter::Meter,
    routes::{Draws, Lesson},
};
use crate::{
    base::{Id, Time},
    headers::Quota,
    model::{AnswerKind, Charge, CountedBy, Draw, HoldCovers, Kind, Observation, Permit, Route},
};

type Ids = SmallVec<[Id; 4]>;

/// What an answer shows of the quotas behind a refusal.
#[derive(Clone, Default)]
pub(crate) struct Shortage {
    /// The meters that the answer states, and those that it shows to be too low for its call.
    pub(super) stated: Ids,
    short: Ids,
    /// The furthest reset that a refusal could be waiting for.
    pub reset_in: Option<Duration>,
    /// One of them states no reset, and so may have more at any time.
    pub may_refill: bool,
    /// The call went by a guess about one of them, or to test one.
    pub was_provoked: bool,
    /// The meters whose whole quota the call costs more than, among those that the answer states. If it states none, they are
    /// among those that the call was charged to.
    too_small: Ids,
    /// The answer has changed which quotas its route is thought to draw on.
    pub has_changed_draws: bool,
}

impl Shortage {
    pub fn explains_refusal(&self) -> bool {
        !self.short.is_empty()
    }

    /// Whether a refusal that holds only its bucket holds its route, for want of a quota.
    pub fn holds_route(&self) -> bool {
        self.short.is_empty() && self.stated.is_empty()
    }

    /// Whether the call was refused for its size, as far as can be told. Another quota that is empty is a better explanation.
    pub fn is_too_large(&self) -> bool {
        !self.too_small.is_empty() && self.short.iter().all(|id| self.too_small.contains(id))
    }

    /// Whether the answer itself states the quota that the call is too large for.
    pub fn is_stated_too_large(&self) -> bool {
        self.is_too_large() && !self.stated.is_empty()
    }

    fn add(&mut self, meter: &Meter, seen: &Observation<'_>) {
        self.short.push(meter.id());
        self.may_refill |= meter.may_refill(seen.context.rules.max_hold, seen.context.now);
        self.was_provoked |= meter.was_guessing(seen);
    }
}

impl Budget {
    /// The meters that were charged for a call, as it left or as they were made.
    fn charged(&self, permit: &Permit) -> Ids {
        if permit.seq < self.last_birth {
            let charged = self
                .meters
                .iter()
                .filter(|meter| meter.charge(permit).is_some());
            return charged.map(Meter::id).collect();
        }
        permit.charges.iter().map(|charge| charge.meter).collect()
    }

    /// The attempt ended without an answer, or never left.
    pub fn on_no_answer(&mut self, permit: &Permit, has_left: bool, now: Time) {
        if let Some(gate) = permit.gate {
            self.gates.on_return(gate, permit.seq, false);
        }
        for id in self.charged(permit) {
            let Some(meter) = self.meters.get_mut(id) else {
                continue;
            };
            match meter.charge(permit) {
                Some(charge) if has_left => meter.on_unstated(&charge, permit, now),
                Some(charge) => meter.refund(&charge, permit, now),
                None => {}
            }
        }
    }

    pub fn on_answer(&mut self, seen: &Observation<'_>) -> Shortage {
        let (permit, answer) = (seen.permit, seen.answer);
        let (quotas, mut shortage) = (&answer.signals.quotas, Shortage::default());
        if let Some(gate) = permit.gate {
            self.gates
                .on_return(gate, permit.seq, !answer.kind.is_refusal());
        }
        if self.meters.is_empty() && quotas.is_empty() {
            return shortage;
        }
        let lookup = self.routes.look_up(&seen.call.route);
        let (expected, was_guessed) = (Draws::from_slice(lookup.draws), lookup.guess.is_some());
        let mut stated = Draws::new();
        for quota in quotas {
            // A quota that is only a reset has nothing to count.
            let draw = quota
                .limit
                .or(quota.remaining)
                .map(|_| self.choose_counter(quota, &expected, seen));
            let Some(draw) =
                draw.filter(|draw| !stated.iter().any(|other| other.quota == draw.quota))
            else {
                shortage.reset_in = shortage.reset_in.max(quota.reset_in);
                continue;
            };
            self.on_stated(quota, draw, &mut shortage, seen);
            stated.push(draw);
        }
        if permit.is_test && answer.kind.is_over_limit() {
            self.on_test_refused(&expected, &mut shortage, seen);
        }
        let is_route_unlimited = self.learn_route(&stated, &expected, was_guessed, seen);
        shortage.has_changed_draws = stated.iter().any(|draw| !expected.contains(draw))
            || was_guessed && stated.len() < expected.len();
        self.settle_unstated(is_route_unlimited, &mut shortage, seen);
        shortage
    }

    fn on_stated(
        &mut self,
        quota: &Quota,
        draw: Draw,
        shortage: &mut Shortage,
        seen: &Observation<'_>,
    ) {
        let id = draw.meter(&seen.call.route);
        let is_new = self.meters.get(id).is_none();
        if is_new && id == draw.quota {
            self.last_birth = seen.next_seq;
            self.meters.insert(Meter::new(quota, seen));
        } else if is_new {
            self.meters.insert(Meter::of_one(id, quota));
        }
        // Unless the call went as the scout for this count, the others that were charged to the shared one may draw on it too.
        let shared = self
            .meters
            .get(draw.quota)
            .filter(|_| is_new && id != draw.quota && seen.permit.gate != Some(id));
        let uncharged = shared.map_or(0, |shared| shared.in_flight_beside(seen.permit));
        let Some(meter) = self.meters.get_mut(id) else {
            return;
        };
        let is_counted = |other: &Quota| other.unit == quota.unit && other.remaining.is_some();
        let is_alone =
            quota.remaining.is_none() && !seen.answer.signals.quotas.iter().any(is_counted);
        let kind_if_uncounted = if is_alone { Kind::Spread } else { Kind::Logged };
        let is_short = meter.on_stated(quota, kind_if_uncounted, seen);
        meter.withhold(uncharged);
        shortage.stated.push(id);
        if meter.refused_as_too_large(seen) {
            shortage.too_small.push(id);
        }
        if is_short {
            shortage.add(meter, seen);
            // That a route or an owner has a count of its own is a guess too. The retry waits for the count that this
            // refusal states, so a second refusal is not the guess's doing.
            shortage.was_provoked |=
                draw.counter != CountedBy::All && seen.call.history.refusals == 0;
        }
        if is_short || quota.remaining.is_none() {
            shortage.reset_in = shortage.reset_in.max(meter.reset_in(quota));
        }
    }

    /// The refusal confirms the guess that the call tested, unless it states other quotas.
    fn on_test_refused(
        &mut self,
        expected: &[Draw],
        shortage: &mut Shortage,
        seen: &Observation<'_>,
    ) {
        let (route, now) = (&seen.call.route, seen.context.now);
        for id in expected.iter().map(|draw| draw.meter(route)) {
            let is_cause = shortage.stated.is_empty() || shortage.short.contains(&id);
            if let Some(meter) = self.meters.get_mut(id).filter(|_| is_cause) {
                shortage.was_provoked = true;
                self.routes
                    .on_test_refused(route, meter.blocks_until() - now);
                if meter.shared_count().has_busy_owner() {
                    meter.confirm_shared_count();
                }
            }
        }
    }

    /// Learns what the call's route draws on. Returns whether that is known to be nothing.
    fn learn_route(
        &mut self,
        stated: &[Draw],
        expected: &[Draw],
        was_guessed: bool,
        seen: &Observation<'_>,
    ) -> bool {
        let (route, answer) = (&seen.call.route, seen.answer);
        // An error page or a cached copy may lack the headers that the route usually has.
        let is_telling =
            !stated.is_empty() || answer.kind == AnswerKind::Success && !answer.signals.cached;
        if !is_telling {
            if !answer.kind.is_refusal() {
                self.routes.assume(route);
            }
            return !was_guessed && expected.is_empty();
        }
        let mut expired = Ids::new();
        for draw in expected
            .iter()
            .filter(|draw| stated.iter().all(|other| other.quota != draw.quota))
        {
            let id = draw.meter(route);
            if self
                .meters
                .get(id)
                .is_none_or(|meter| meter.is_stale(seen.permit.admitted))
            {
                expired.push(draw.quota);
                if !was_guessed {
                    self.meters.remove(id);
                }
            }
        }
        let lesson = Lesson {
            stated,
            bucket: answer.signals.quotas.iter().find_map(Quota::bucket_id),
            expired: &expired,
        };
        if let Some(last_hop) = &answer.redirected_to {
            self.routes.learn(last_hop, lesson);
        }
        self.routes.learn(route, lesson).is_empty()
    }

    /// Settles the charges on quotas that the answer does not state.
    fn settle_unstated(
        &mut self,
        is_route_unlimited: bool,
        shortage: &mut Shortage,
        seen: &Observation<'_>,
    ) {
        let (permit, answer, now) = (seen.permit, seen.answer, seen.context.now);
        let may_be_for_quota = answer.kind.is_over_limit() && answer.covers != HoldCovers::Call;
        let is_stated = |charge: &Charge| shortage.stated.contains(&charge.meter);
        if permit.seq >= self.last_birth && permit.charges.iter().all(is_stated) {
            return;
        }
        for id in self.charged(permit) {
            let meter = self
                .meters
                .get_mut(id)
                .filter(|_| !shortage.stated.contains(&id));
            let Some((charge, meter)) =
                meter.and_then(|meter| Some((meter.charge(permit)?, meter)))
            else {
                continue;
            };
            if shortage.stated.is_empty() && meter.refused_as_too_large(seen) {
                shortage.too_small.push(id);
            }
            if !shortage.stated.is_empty() || is_route_unlimited {
                meter.refund(&charge, permit, now);
            } else if answer.signals.cached && !answer.kind.is_refusal() {
                meter.on_cached(seen, &charge);
            } else if may_be_for_quota && meter.on_bare_refusal(&charge, seen) {
                meter.refund(&charge, permit, now);
                meter.on_found_empty(now);
                shortage.add(meter, seen);
            } else {
                meter.on_unstated(&charge, permit, now);
            }
        }
    }

    /// Holds the quotas that caused a refusal, or else those that it states, or else the call's route.
    pub fn hold(&mut self, shortage: &Shortage, route: &Route, until: Time) {
        let ids = if shortage.explains_refusal() {
            &shortage.short
        } else {
            &shortage.stated
        };
        if ids.is_empty() {
            self.gates.hold(route.gate(), until);
        }
        for id in ids {
            if let Some(meter) = self.meters.get_mut(*id) {
                meter.hold_until(until);
            }
        }
    }

    /// The cost that the quotas count as in flight.
    #[cfg(test)]
    pub fn in_flight(&self) -> i64 {
        self.meters.iter().map(Meter::in_flight).sum()
    }
}
