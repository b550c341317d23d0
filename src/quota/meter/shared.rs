//! One quota whose count a store keeps: what a call asks for, what an answer tells, and what the store replies.

#![cfg_attr(
    not(feature = "redis"),
    allow(dead_code, reason = "only Redis shares a host")
)]

use std::time::Duration;

use super::Meter;
use crate::{
    base::{Reset, Time, amount, count},
    headers::Quota,
    model::{
        Basis, Call, Context, Kind, Observation, Pacing, Permit,
        exchange::{Count, CreditTerms, Need, Tally},
    },
    quota::{books::TRANSIT, guess::Evidence, spread},
};

impl Meter {
    /// Fills in the conditions of a call that was charged `need.cost` here.
    pub fn add_terms(&self, need: &mut Need, call: &Call, context: Context<'_>) {
        let (terms, books) = (&self.terms, self.books(context));
        let demand = self.demand(call, self.price(call, context.now), context);
        match terms.kind {
            Kind::Counted => {
                need.cost = self.set_aside(call, need.cost, demand.cost);
                let due = self.refill.due(demand.cost, demand.reserve, books);
                let guessed = due
                    .by_guess
                    .map(|(until, trial)| (until - self.ledger.stated_at()).min(trial.allowance()));
                need.credit = Some(CreditTerms {
                    size: terms.size,
                    least_cost: demand.cost.min(need.cost),
                    reserve: demand.reserve,
                    steady: self.refill.steady(1, terms),
                    least_wait: guessed.unwrap_or_default(),
                    longest_wait: context.rules.max_hold,
                });
                if context.rules.pacing == Pacing::Even && need.cost > 0 {
                    need.gap = spread::gap(demand, &self.refill, books).min(context.rules.max_hold);
                }
            }
            Kind::Concurrent => need.room = Some(terms.size),
            Kind::Spread | Kind::Logged if self.binds(context.now) => {
                need.gap = self.uncounted.gap(need.cost, books);
                need.span = Some(self.uncounted.span(terms.window));
                need.room = Some((terms.size - demand.reserve).max(need.cost));
            }
            Kind::Spread | Kind::Logged => {}
        }
    }

    /// What a store sets aside for a call that was `charged` so much here, and costs at least `least`. Until a worker has learned
    /// what a route costs, it goes by the average of the fleet's calls.
    fn set_aside(&self, call: &Call, charged: i64, least: i64) -> i64 {
        let average = (self.terms.size - self.ledger.remaining()) / self.answered_in_store.max(1);
        let is_unsure = self.terms.counts_requests()
            && call.stated_cost(self.terms.unit.id()).is_none()
            && self.costs.may_be_dear(call.cost_key());
        match is_unsure && charged > 0 && average <= self.terms.size / 8 {
            true => average.max(least),
            false => charged.min(average.max(least)),
        }
    }

    /// What an answer states of this quota, as far as the guesses trust it.
    pub fn stated_count(&self, quota: &Quota, seen: &Observation<'_>) -> Option<Count> {
        let now = seen.context.now;
        let remaining = quota
            .remaining
            .filter(|_| self.terms.kind == Kind::Counted)?;
        let lag = self.lag.span(self.span().window, now);
        let unseen = lag.map_or(0, |lag| self.log.counted_since(seen.permit.admitted - lag));
        let reset = match seen.answer.kind.is_over_limit() {
            // The ledger has weighed the reset against the refusal's `Retry-After`.
            true => self.ledger.reset(),
            false => Reset::stated(quota, self.reset_bound(), TRANSIT, seen),
        };
        Some(Count {
            remaining: (amount(remaining) - unseen).max(0),
            reset,
            aim: reset.map(|reset| reset.likely.max(reset.latest - reset.grain)),
            cost: self.price(seen.call, now).need(),
            window: (self.terms.window.or(quota.reset_in)).filter(|window| !window.is_zero()),
            refill: self
                .refill
                .unit_time(&self.terms, now)
                .filter(|unit| *unit > Duration::ZERO),
        })
    }

    /// The credit as a count, for a store that has not heard of our latest calls.
    pub fn credit_as_count(&self) -> Option<Count> {
        (self.terms.kind == Kind::Counted).then(|| Count {
            remaining: self.ledger.credit(),
            reset: self.ledger.reset(),
            aim: None,
            cost: 0,
            window: None,
            refill: None,
        })
    }

    /// Takes over the store's figures. What it has granted to others is logged, so that it is not taken for cross traffic or
    /// for the cost of our own calls.
    pub fn hear(&mut self, tally: &Tally, now: Time) {
        let earlier = self.granted.replace(tally.granted);
        let others = tally
            .granted_before
            .since(earlier.unwrap_or(tally.granted_before));
        self.others = self.others.wrapping_add(others.calls as u32);
        self.log.enter(count(others.amount), now, self.span());
        self.hold_until(tally.held_until);
        if let Some(quota) = tally.quota {
            (self.ledger).adopt(quota.credit, quota.remaining, quota.stated_at, quota.reset);
            (self.answered_in_store, self.in_flight_in_store) = (quota.answered, quota.in_flight);
            let count = Evidence {
                remaining: self.ledger.remaining(),
                size: self.terms.size,
                cost: 1,
                window: self.span().window,
                reset: self.ledger.reset(),
                is_refusal: false,
                retry_after: None,
                others: self.others,
                has_company: true,
                departed: quota.stated_at,
                now,
            };
            self.refill.on_count_of_another(&count);
            if quota.has_fallen {
                self.cross_traffic.on_sign(self.span().window, now);
            }
        }
    }

    /// The store has granted the call, after all the others that we have heard of.
    pub fn on_granted(&self, permit: &mut Permit) {
        for charge in permit
            .charges
            .iter_mut()
            .filter(|charge| charge.meter == self.id())
        {
            charge.others = self.others;
            charge.has_company = self.in_flight_in_store > charge.cost;
            // A call that the store lets go without credit takes the reset's promise with it.
            if charge.basis == Basis::Credit
                && self.ledger.credit() == 0
                && self.ledger.reset().is_none()
            {
                charge.basis = Basis::Test;
            }
        }
    }
}
