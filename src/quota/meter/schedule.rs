//! When a quota lets a call go.

use std::time::Duration;

use super::Meter;
use crate::{
    base::{Time, Trial},
    model::{Basis, Call, Context, Denial, Form, Kind, Pacing, Part, Reason, Wait, check_pause},
    quota::{
        demand::Demand,
        guess::{CrossTraffic, Price},
        spread,
    },
};

/// How long a call waits for a quota that states no reset and refuses every scout. Most such quotas are back within an hour.
const UNSTATED_RESET_WAIT: Duration = Duration::from_secs(60 * 60);

/// Whether a call is so often free that it need not be spaced like the others. Even pacing spaces every call.
fn goes_unspaced(price: Price, context: Context<'_>) -> bool {
    price == Price::OftenFree && context.rules.pacing != Pacing::Even
}

impl Meter {
    pub fn check(&self, call: &Call, context: Context<'_>, wait: &mut Wait) -> Result<(), Denial> {
        let price = self.price(call, context.now);
        check_pause(self.held_until(), call, context.rules, context.now)?;
        let demand = self.demand(call, price, context);
        let is_counted = self.terms.kind == Kind::Counted;
        let has_credit = is_counted && self.has_credit_for(demand);
        let part = Part::Quota(self.id());
        wait.firm(self.held_until(), Reason::Hold, part);
        // A free call draws on nothing, so it does not wait behind those that lack the quota.
        let seems_free =
            (!has_credit || goes_unspaced(price, context)) && self.may_be_free(call, context.now);
        if is_counted && (demand.cost == 0 || seems_free) {
            return Ok(());
        }
        wait.draw_on(part, demand.cost);
        // The store says when the call may go. Only what would fail it is decided here.
        let wait = match context.store_decides {
            true => &mut Wait::none(context.now),
            false => wait,
        };
        match self.terms.kind {
            Kind::Counted if has_credit => {
                self.check_with_credit(price, demand, context, part, wait)
            }
            Kind::Counted => self.check_without_credit(call, price, demand, context, part, wait)?,
            Kind::Spread | Kind::Logged => {
                self.uncounted
                    .check(demand, self.books(context), part, wait)
            }
            Kind::Concurrent
                if self.ledger.in_flight()
                    < (self.terms.size / i64::from(context.share)).max(1) => {}
            Kind::Concurrent => wait.soft(
                self.bounded(Time::NEVER, context),
                Reason::Concurrency,
                part,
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
        if self.cross_traffic.trial(window, context.now).is_some() {
            let margin = cost + CrossTraffic::margin(size, window, context.timing.usual());
            reserve = reserve.max(margin.min(size - cost));
        }
        Demand {
            cost,
            reserve,
            last_charged: self.spacer.last(),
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
        if context.store_decides && !self.may_be_free(call, context.now) {
            return Basis::Credit;
        }
        let has_reset_passed = match self.ledger.reset() {
            Some(reset) => context.now >= self.bounded(reset.latest, context),
            None => self.refill.longest_reset().is_some() && self.ledger.next_scout().is_none(),
        };
        match has_reset_passed {
            true => Basis::Reset,
            false if self.may_be_free(call, context.now) => Basis::Free,
            false => Basis::Test,
        }
    }

    pub(super) fn gap(&self, price: Price, demand: Demand, context: Context<'_>) -> Duration {
        let is_free = demand.cost == 0 || goes_unspaced(price, context);
        if is_free {
            Duration::ZERO
        } else {
            spread::gap(demand, &self.refill, self.books(context))
        }
    }

    fn check_with_credit(
        &self,
        price: Price,
        demand: Demand,
        context: Context<'_>,
        part: Part,
        wait: &mut Wait,
    ) {
        let spaced = demand.last_charged + self.gap(price, demand, context);
        if context.share > 1 {
            // The gap is what keeps workers that cannot see each other within the quota.
            self.bind(spaced, Reason::Pace, context, part, wait);
        } else {
            wait.untested(self.bounded(spaced, context), Reason::Pace, part);
        }
        if price.charge() > self.ledger.credit() && self.ledger.in_flight() > 0 {
            // The call may be dearer than the credit allows for, and an answer on its way will tell.
            wait.untested(
                demand.last_charged + context.timing.scout_interval(),
                Reason::Scout,
                part,
            );
        }
    }

    fn check_without_credit(
        &self,
        call: &Call,
        price: Price,
        demand: Demand,
        context: Context<'_>,
        part: Part,
        wait: &mut Wait,
    ) -> Result<(), Denial> {
        let Demand {
            cost,
            reserve,
            last_charged,
        } = demand;
        let due = self.refill.due(cost, reserve, self.books(context));
        let since = self.ledger.stated_at().max(last_charged);
        match self.guess_that_withholds(call, price, context) {
            Some(trial) => wait.by_guess(
                self.bounded(due.by_facts, context),
                since,
                trial,
                Reason::Budget,
                part,
            ),
            None => {
                self.check_far_reset(call, cost, due.by_facts, context)?;
                self.bind(due.by_facts, Reason::Budget, context, part, wait)
            }
        }
        if let Some((until, trial)) = due.by_guess {
            let until = self.next_scout_for(call, until, context)?;
            wait.by_guess(
                self.bounded(until, context),
                since,
                trial,
                Reason::Budget,
                part,
            );
        }
        Ok(())
    }

    /// Fails a call that is `due` only at a reset that is too far off. After `max_hold` a call goes all the same.
    fn check_far_reset(
        &self,
        call: &Call,
        cost: i64,
        due: Time,
        context: Context<'_>,
    ) -> Result<(), Denial> {
        let Context { rules, now, .. } = context;
        let is_too_far = (self.ledger.reset())
            .is_some_and(|reset| rules.is_too_far(due.min(reset.earliest) - now, call.bulk));
        let may_get_credit = self.ledger.in_flight() > 0 && self.ledger.remaining() >= cost;
        if is_too_far && !may_get_credit && now < self.bounded(due, context) {
            return Err(Denial::Spent { left: due - now });
        }
        Ok(())
    }

    /// When the call may go as a scout, which a guess puts at `guessed`. Where the quota refuses scouts and states no reset,
    /// the call fails with the first scout that is refused after it has waited for an hour.
    fn next_scout_for(
        &self,
        call: &Call,
        guessed: Time,
        context: Context<'_>,
    ) -> Result<Time, Denial> {
        let refused_at = self.ledger.stated_at();
        let empty_for = self.refill.empty_for(refused_at);
        let is_scout_out = self.ledger.next_scout().is_some();
        if empty_for.is_zero() || is_scout_out || context.rules.waits_for_any_quota(call.bulk) {
            return Ok(guessed);
        }
        let next = guessed.min(refused_at + UNSTATED_RESET_WAIT / 4);
        let waited =
            (call.history.arrived).map_or(Duration::ZERO, |arrived| refused_at - arrived.at);
        if waited.min(empty_for) >= UNSTATED_RESET_WAIT {
            let next_scout = Some(next - context.now);
            return Err(Denial::GaveUp { next_scout });
        }
        Ok(next)
    }

    /// This many calls like `call` wait, for whatever reason.
    pub fn on_waiting(&mut self, call: &Call, calls: usize, context: Context<'_>) {
        let (now, price) = (context.now, self.price(call, context.now));
        let demand = self.demand(call, price, context);
        let wanted = match price {
            // That a request counts as many is too unsure a guess to multiply.
            Price::Guessed(cost, _) if self.terms.counts_requests() => cost + calls as i64 - 1,
            _ => demand.cost.saturating_mul(calls as i64),
        };
        // The credit is only a floor on what is left, and the last count may be nearer the truth.
        let left = self.ledger.credit().max(self.ledger.remaining());
        let short_by = wanted - (left - demand.reserve).max(0);
        // While the tail is spread, a lone caller waits for the last unit and never for more. That counts as well, or every
        // other window would go unspread.
        let runs_out = short_by > 0
            || short_by > -demand.cost && self.refill.had_excess_demand(&self.terms, now);
        let is_current = self.terms.kind == Kind::Counted && !self.is_stale(now);
        if is_current && price != Price::OftenFree && runs_out {
            let reset = self.ledger.reset().map_or(now, |reset| reset.latest);
            self.refill.on_excess_demand(reset);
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
            _ if spare >= cost => self.cross_traffic.trial(window, now),
            Price::Guessed(_, trial) if spare > 0 => Some(trial),
            _ if stated_spare < cost || self.ledger.in_flight() > 0 => None,
            // That calls which ended without a count were counted is a guess as well.
            _ if self.ledger.has_unanswered() => Some(Trial::begin(now)),
            _ => self.lag.trial(window, now),
        }
    }

    /// No wait for a quota is longer than `max_hold`.
    fn bounded(&self, until: Time, context: Context<'_>) -> Time {
        until.min(self.ledger.stated_at().max(self.spacer.last()) + context.rules.max_hold)
    }

    /// A wait that rests on facts. While calls are in flight, an answer may still bring credit or a nearer reset.
    fn bind(&self, until: Time, reason: Reason, context: Context<'_>, part: Part, wait: &mut Wait) {
        let until = self.bounded(until, context);
        if self.ledger.in_flight() == 0 {
            wait.firm(until, reason, part)
        } else {
            wait.soft(until, reason, part)
        }
    }
}
