//! When a quota lets a call go.

use super::Meter;
use crate::pace::{
    Call, Context, Denial, Form, Pacing, Reason, Time, Wait,
    guess::{Price, Stranger, Trial},
    hold::check_pause,
    quota::{
        Basis, Demand, Kind,
        spread::{self, Gap},
    },
    wait::{Claims, NO_CLAIM},
};

/// Whether a call is so often free that it need not be spaced like the others. Even pacing spaces every call.
fn goes_unspaced(price: Price, context: Context<'_>) -> bool {
    price == Price::OftenFree && context.rules.pacing != Pacing::Even
}

impl Meter {
    pub fn check(&self, call: &Call, context: Context<'_>, wait: &mut Wait) -> Result<(), Denial> {
        let price = self.price(call, context.now);
        if let (Price::Known(cost), Some(limit)) = (price, self.terms.limit)
            && cost > limit
            && !self.is_stale(context.now)
        {
            return Err(Denial::NeverFits {
                unit: self.terms.unit,
                cost: cost.unsigned_abs(),
                limit: limit.unsigned_abs(),
            });
        }
        check_pause(self.held_until, call, context.rules, context.now)?;
        let demand = self.demand(call, price, context);
        let is_counted = self.terms.kind == Kind::Counted;
        let has_credit = is_counted && self.has_credit_for(demand);
        // A free call draws on nothing, so it does not wait behind those that lack the quota.
        let seems_free =
            (!has_credit || goes_unspaced(price, context)) && self.may_be_free(call, context.now);
        if is_counted && (demand.cost == 0 || seems_free) {
            wait.firm(self.held_until, Reason::Hold, NO_CLAIM);
            return Ok(());
        }
        let claim = wait.draw_on(self.id());
        wait.firm(self.held_until, Reason::Hold, claim);
        match self.terms.kind {
            Kind::Counted if has_credit => {
                self.check_with_credit(price, demand, context, claim, wait)
            }
            Kind::Counted => self.check_without_credit(call, price, demand, context, claim, wait),
            Kind::Spread | Kind::Logged => {
                self.uncounted
                    .check(demand, self.books(context), claim, wait)
            }
            Kind::Concurrent
                if self.ledger.in_flight()
                    < (self.terms.size / i64::from(context.share)).max(1) => {}
            Kind::Concurrent => wait.soft(
                self.bounded(Time::NEVER, context),
                Reason::Concurrency,
                claim,
            ),
        }
        Ok(())
    }

    /// What the policy has a call of this cost leave unspent.
    fn policy_reserve(&self, call: &Call, cost: i64, context: Context<'_>) -> i64 {
        context
            .rules
            .reserve(self.terms.size, call.bulk)
            .min(self.terms.size - cost)
            .max(0)
    }

    pub(super) fn demand(&self, call: &Call, price: Price, context: Context<'_>) -> Demand {
        let (cost, size, window) = (price.need(), self.terms.size, self.span().window);
        let mut reserve = self.policy_reserve(call, cost, context);
        if self.stranger.trial(window, context.now).is_some() {
            let margin = cost + Stranger::margin(size, window, context.timing.usual());
            reserve = reserve.max(margin.min(size - cost));
        }
        Demand {
            cost,
            reserve,
            last_charged: self.last_charged_at(),
        }
    }

    fn has_credit_for(&self, demand: Demand) -> bool {
        self.ledger.credit() - demand.reserve >= demand.cost
    }

    fn may_be_free(&self, call: &Call, now: Time) -> bool {
        let is_often_free = call.form != Form::Plain;
        self.terms.counts_requests()
            && call.stated_cost(self.terms.unit.id()).is_none()
            && self
                .costs
                .may_go_when_empty(call.cost_key(), is_often_free, self.span().window, now)
    }

    /// Why a call may go now, given that it does.
    pub(super) fn basis(&self, call: &Call, demand: Demand, context: Context<'_>) -> Basis {
        if self.has_credit_for(demand) || demand.cost == 0 {
            return Basis::Credit;
        }
        let has_reset_passed = match self.ledger.reset() {
            Some(reset) => context.now >= reset.latest,
            None => self.outlook.longest_reset().is_some() && self.ledger.next_scout().is_none(),
        };
        match has_reset_passed {
            true => Basis::Reset,
            false if self.may_be_free(call, context.now) => Basis::Free,
            false => Basis::Test,
        }
    }

    pub(super) fn gap(&self, price: Price, demand: Demand, context: Context<'_>) -> Gap {
        let is_free = demand.cost == 0 || goes_unspaced(price, context);
        if is_free {
            Gap::default()
        } else {
            spread::gap(demand, &self.outlook, self.books(context))
        }
    }

    fn check_with_credit(
        &self,
        price: Price,
        demand: Demand,
        context: Context<'_>,
        claim: Claims,
        wait: &mut Wait,
    ) {
        let gap = self.gap(price, demand, context);
        self.bind(
            demand.last_charged + gap.by_policy,
            Reason::Pace,
            context,
            claim,
            wait,
        );
        wait.untested(demand.last_charged + gap.for_test, Reason::Pace, claim);
        if price.charge() > self.ledger.credit() && self.ledger.in_flight() > 0 {
            // The call may be dearer than the credit allows for, and an answer on its way will tell.
            wait.untested(
                demand.last_charged + context.timing.scout_interval(),
                Reason::Scout,
                claim,
            );
        }
    }

    fn check_without_credit(
        &self,
        call: &Call,
        price: Price,
        demand: Demand,
        context: Context<'_>,
        claim: Claims,
        wait: &mut Wait,
    ) {
        let Demand {
            cost,
            reserve,
            last_charged,
        } = demand;
        let due = self.outlook.due(cost, reserve, self.books(context));
        let since = self.ledger.stated_at().max(last_charged);
        match self.guess_that_withholds(call, price, context) {
            Some(trial) => wait.by_guess(
                self.bounded(due.by_facts, context),
                since,
                trial,
                Reason::Budget,
                claim,
            ),
            None => self.bind(due.by_facts, Reason::Budget, context, claim, wait),
        }
        if let Some((until, trial)) = due.by_guess {
            wait.by_guess(
                self.bounded(until, context),
                since,
                trial,
                Reason::Budget,
                claim,
            );
        }
    }

    /// The guess that keeps a call back for which the stated count has enough, if there is one.
    fn guess_that_withholds(
        &self,
        call: &Call,
        price: Price,
        context: Context<'_>,
    ) -> Option<Trial> {
        let (window, now, cost) = (self.span().window, context.now, price.need());
        let reserve = self.policy_reserve(call, cost, context);
        let spare = self.ledger.credit() - reserve;
        let stated_spare = self.ledger.remaining() - reserve;
        match price {
            _ if spare >= cost => self.stranger.trial(window, now),
            Price::Guessed(_, trial) if spare > 0 => Some(trial),
            _ if stated_spare < cost || self.ledger.in_flight() > 0 => None,
            // That calls which ended without a count were counted is a guess as well.
            _ if self.ledger.has_unanswered() => Some(Trial::begin(now)),
            _ => self.lag.trial(window, now),
        }
    }

    /// No wait for a quota is longer than `max_hold`.
    fn bounded(&self, until: Time, context: Context<'_>) -> Time {
        until.min(self.ledger.stated_at().max(self.last_charged_at()) + context.rules.max_hold)
    }

    /// A wait that rests on facts. While calls are in flight, an answer may still bring credit or a nearer reset.
    fn bind(
        &self,
        until: Time,
        reason: Reason,
        context: Context<'_>,
        claim: Claims,
        wait: &mut Wait,
    ) {
        let until = self.bounded(until, context);
        if self.ledger.in_flight() == 0 {
            wait.firm(until, reason, claim)
        } else {
            wait.soft(until, reason, claim)
        }
    }
}
