//! The quotas of a scope whose counts a store keeps.

#![cfg_attr(
    not(feature = "redis"),
    allow(dead_code, reason = "only Redis shares a host")
)]

use std::time::Duration;

use super::{Budget, settle::Shortage};
use crate::{
    base::{Id, Time},
    model::{
        Call, Context, Observation, Part, Permit, Scope, Terms,
        exchange::{Count, Counter, CreditTerms, Need, Tally, Update},
    },
};

impl Budget {
    /// Adds what an admitted call needs of its quotas and probe gate.
    pub fn add_needs(
        &self,
        call: &Call,
        permit: &Permit,
        context: Context<'_>,
        needs: &mut Vec<Need>,
    ) {
        let counter = |part| Counter::of(part, call.scope);
        for draw in self.routes.look_up(&call.route).draws {
            let id = draw.meter(&call.route);
            let charge = permit.charges.iter().find(|charge| charge.meter == id);
            let cost = charge.map_or(1, |charge| charge.cost);
            // A test may not draw on the quota at all, so it does not wait for it.
            let cost = if permit.is_test { 0 } else { cost };
            let mut need = Need::new(counter(Part::Quota(id)), cost);
            match self.meters.get(id) {
                Some(meter) => meter.add_terms(&mut need, call, context),
                // Others may have seen this owner's count already.
                None => {
                    need.credit = Some(CreditTerms {
                        size: 1,
                        least_cost: cost,
                        reserve: 0,
                        steady: Duration::ZERO,
                        least_wait: Duration::ZERO,
                        longest_wait: context.rules.max_hold,
                    })
                }
            }
            needs.push(need);
        }
        needs.extend(permit.gate.map(|id| Need {
            needs_scout: true,
            ..Need::new(counter(Part::ProbeGate(id)), 1)
        }));
    }

    /// Whether a quota says how fast the call may go.
    pub fn binds(&self, call: &Call, now: Time) -> bool {
        self.has_budget(self.routes.look_up(&call.route), &call.route, now)
    }

    /// The counts in an answer that [`on_answer`](Budget::on_answer) has taken in.
    pub fn stated_counts(&self, seen: &Observation<'_>) -> Vec<(Counter, Count)> {
        let (route, quotas) = (&seen.call.route, &seen.answer.signals.quotas);
        let counts = self.routes.look_up(route).draws.iter().filter_map(|draw| {
            let quota = quotas
                .iter()
                .find(|quota| Terms::id_of(quota) == draw.quota)?;
            let id = draw.meter(route);
            let count = self.meters.get(id)?.stated_count(quota, seen)?;
            Some((Counter::of(Part::Quota(id), seen.call.scope), count))
        });
        counts.collect()
    }

    /// The holds on the quotas that a refusal states.
    pub fn holds(
        &self,
        shortage: &Shortage,
        scope: Scope,
        now: Time,
    ) -> impl Iterator<Item = Update> {
        let meters = shortage.stated.iter().filter_map(|id| self.meters.get(*id));
        let held = meters.filter(move |meter| meter.held_until() > now);
        held.map(move |meter| Update::Held {
            counter: Counter::of(Part::Quota(meter.id()), scope),
            until: meter.held_until(),
            streak: 0,
        })
    }

    /// Every credit and hold, for a store that may not have them.
    pub fn tell_all(&self, scope: Scope, now: Time, updates: &mut Vec<Update>) {
        for meter in self.meters.iter().filter(|meter| !meter.is_stale(now)) {
            let (counter, until) = (
                Counter::of(Part::Quota(meter.id()), scope),
                meter.held_until(),
            );
            updates.extend(
                meter
                    .credit_as_count()
                    .map(|count| Update::AtMost(counter, count)),
            );
            updates.extend((until > now).then_some(Update::Held {
                counter,
                until,
                streak: 0,
            }));
        }
    }

    pub fn hear(&mut self, meter: Id, tally: &Tally, now: Time) {
        if let Some(meter) = self.meters.get_mut(meter) {
            meter.hear(tally, now);
        }
    }

    pub fn on_granted(&self, permit: &mut Permit) {
        for position in 0..permit.charges.len() {
            if let Some(meter) = self.meters.get(permit.charges[position].meter) {
                meter.on_granted(permit);
            }
        }
    }
}
