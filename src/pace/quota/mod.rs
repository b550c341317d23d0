//! The quotas that a host states, and which calls draw on them.
//!
//! A [`Meter`] keeps one quota. Its `ledger` has the facts, its `outlook` says when spending comes back, and
//! `spread` spaces the calls that have credit.

mod credit;
mod ledger;
mod meter;
mod outlook;
mod routes;
mod spread;
mod terms;
mod uncounted;

use std::time::Duration;

pub(crate) use self::terms::{Kind, Terms};
use self::{
    meter::Meter,
    routes::{Meters, Route, Routes},
};
use super::{
    AnswerKind, Call, Context, Denial, Observation, QuotaView, Reason, Ticket, Time, Wait,
    guess::Scouts, snapshot, wait::Claims,
};
use crate::headers::{Id, Quota};

/// Past this, the quota that was stated longest ago is forgotten.
const MAX_METERS: usize = 60;
/// Lacked by a call that waits for its route's scout. No other call draws on it.
const OWN_ROUTE: Claims = 1 << 62;

/// What one attempt was charged on one quota.
#[derive(Clone, Copy, Debug)]
pub(super) struct Charge {
    meter: Id,
    basis: Basis,
    cost: i64,
    /// The quota's running totals: sent with this call, and finished before it.
    sent: i64,
    done: i64,
}

/// Why a quota let a call go.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Basis {
    Credit,
    /// It is a scout, and takes the unit that a reset promised.
    Reset,
    /// It is a scout that only a guess expects to be accepted, or that goes to test one.
    Test,
    /// It is expected to cost nothing.
    Free,
    /// Its route was not known to draw on the quota, so it was charged only when it was answered.
    Unforeseen,
}

/// What a call asks of a quota.
#[derive(Clone, Copy)]
struct Demand {
    cost: i64,
    /// What the call must leave unspent.
    reserve: i64,
    /// When the last call was charged to the quota.
    last_charged: Time,
}

/// The quotas that an answer shows to be too low for its call.
#[derive(Clone, Copy, Default)]
pub(super) struct Shortage {
    meters: Meters,
    /// The furthest reset that a refusal could be waiting for.
    pub reset_in: Option<Duration>,
    /// One of them states no reset, and so may have more at any time.
    pub may_refill: bool,
    /// The call went by a guess about one of them, or to test one.
    pub was_provoked: bool,
}

impl Shortage {
    pub fn explains_refusal(&self) -> bool {
        self.meters != 0
    }

    fn add(&mut self, position: usize, meter: &Meter, seen: &Observation<'_>) {
        self.meters |= 1 << position;
        self.may_refill |= meter.may_refill(seen.context.rules.max_hold, seen.context.now);
        self.was_provoked |= meter.was_guessing(seen.ticket);
    }
}

#[derive(Clone, Debug, Default)]
pub(super) struct Budget {
    meters: Vec<Meter>,
    routes: Routes,
}

fn positions(mut meters: Meters) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let position = (meters != 0).then(|| meters.trailing_zeros() as usize)?;
        meters &= meters - 1;
        Some(position)
    })
}

fn has(meters: Meters, position: usize) -> bool {
    meters & 1 << position != 0
}

impl Budget {
    pub fn is_stated(&self) -> bool {
        !self.meters.is_empty()
    }

    fn any_binds(&self, meters: Meters, now: Time) -> bool {
        positions(meters).any(|position| self.meters[position].binds(now))
    }

    /// Returns whether a quota says how fast the call may go.
    pub fn check(
        &self,
        call: &Call,
        context: Context<'_>,
        wait: &mut Wait,
    ) -> Result<bool, Denial> {
        let (meters, scouts) = self.routes.look_up(call.route);
        if let Some(scouts) = scouts {
            wait.untested(scouts.next(), Reason::Scout, OWN_ROUTE);
        }
        for position in positions(meters) {
            self.meters[position].check(call, context, 1 << position, wait)?;
        }
        Ok(self.any_binds(meters, context.now))
    }

    /// Returns whether a quota says how fast the call may go.
    pub fn on_send(&mut self, call: &Call, ticket: &mut Ticket, context: Context<'_>) -> bool {
        let (meters, scouts) = self.routes.look_up(call.route);
        let has_budget = self.any_binds(meters, context.now);
        if scouts.is_some() {
            self.routes.scouts(call.route).on_send(
                ticket.seq,
                context.timing.scout_interval(),
                context.now,
            );
        }
        for position in positions(meters) {
            self.meters[position].on_send(call, ticket, context);
        }
        has_budget
    }

    pub fn requests(&self, call: &Call, now: Time) -> u64 {
        let (meters, _) = self.routes.look_up(call.route);
        positions(meters)
            .filter_map(|position| self.meters[position].requests(call, now))
            .max()
            .unwrap_or(1)
    }

    /// Whether the quotas still allow a call that was admitted earlier.
    pub fn allows(&self, ticket: &Ticket, now: Time) -> bool {
        self.meters.iter().all(|meter| {
            meter
                .charge(ticket)
                .is_none_or(|charge| meter.allows(&charge, ticket, now))
        })
    }

    /// The attempt ended without an answer, or never left.
    pub fn on_no_answer(&mut self, ticket: &Ticket, has_left: bool, now: Time) {
        self.routes.on_no_news(ticket.route, ticket.seq);
        for meter in &mut self.meters {
            match meter.charge(ticket) {
                Some(charge) if has_left => meter.on_unstated(&charge, ticket, now),
                Some(charge) => meter.refund(&charge, ticket, now),
                None => {}
            }
        }
    }

    pub fn on_answer(&mut self, seen: &Observation<'_>) -> Shortage {
        let (quotas, mut shortage) = (&seen.answer.signals.quotas, Shortage::default());
        if self.meters.is_empty() && quotas.is_empty() {
            return shortage;
        }
        let mut stated: Meters = 0;
        for quota in quotas {
            let mut is_short = false;
            if let Some(position) = self.find_or_add(quota, stated, seen) {
                let is_counted =
                    |other: &Quota| other.unit == quota.unit && other.remaining.is_some();
                let is_alone = quota.remaining.is_none() && !quotas.iter().any(is_counted);
                let meter = &mut self.meters[position];
                stated |= 1 << position;
                is_short = meter.on_stated(
                    quota,
                    if is_alone { Kind::Spread } else { Kind::Logged },
                    seen,
                );
                if is_short {
                    shortage.add(position, meter, seen);
                }
            }
            if is_short || quota.remaining.is_none() {
                let reset_in = quota
                    .reset_in
                    .map(|wait| wait.min(quota.window.unwrap_or(wait)));
                shortage.reset_in = shortage.reset_in.max(reset_in);
            }
        }
        let known = self.routes.known(seen.call.route);
        let is_stated = |charge: &Charge| {
            positions(stated).any(|position| self.meters[position].id() == charge.meter)
        };
        let is_as_expected = known == Some(stated) && seen.ticket.charges.iter().all(is_stated);
        if !is_as_expected {
            let unstated = self.settle_unstated(stated, &mut shortage, seen);
            self.learn_route(stated, unstated, seen);
        }
        shortage
    }

    /// Returns the quota's position. `None` if it is only a reset, and so has nothing to count.
    fn find_or_add(
        &mut self,
        quota: &Quota,
        in_use: Meters,
        seen: &Observation<'_>,
    ) -> Option<usize> {
        quota.limit.or(quota.remaining)?;
        let id = Terms::id_of(quota);
        if let Some(position) = self.meters.iter().position(|meter| meter.id() == id) {
            return Some(position);
        }
        if quota.bucket.is_some() {
            self.routes.set_differ();
        }
        let meter = Meter::new(quota, seen);
        if self.meters.len() < MAX_METERS {
            self.meters.reserve_exact(1);
            self.meters.push(meter);
            return Some(self.meters.len() - 1);
        }
        let spare = (0..MAX_METERS).filter(|position| !has(in_use, *position));
        let position = spare.min_by_key(|position| self.meters[*position].last_relevant())?;
        self.routes.on_meter_removed(position, position);
        self.meters[position] = meter;
        Some(position)
    }

    /// Settles the charges on quotas that the answer does not state, and returns those quotas.
    fn settle_unstated(
        &mut self,
        stated: Meters,
        shortage: &mut Shortage,
        seen: &Observation<'_>,
    ) -> Meters {
        let (ticket, now, mut unstated) = (seen.ticket, seen.context.now, 0);
        for (position, meter) in self.meters.iter_mut().enumerate() {
            let Some(charge) = meter.charge(ticket).filter(|_| !has(stated, position)) else {
                continue;
            };
            unstated |= 1 << position;
            if stated != 0 {
                meter.refund(&charge, ticket, now);
            } else if seen.answer.signals.cached && !seen.answer.kind.is_refusal() {
                meter.on_cached(seen, &charge);
            } else if seen.answer.kind.is_over_limit() && meter.on_bare_refusal(&charge, seen) {
                meter.refund(&charge, ticket, now);
                meter.on_found_empty(now);
                shortage.add(position, meter, seen);
            } else {
                meter.on_unstated(&charge, ticket, now);
            }
        }
        unstated
    }

    /// Learns what the call's route draws on, and drops the quotas that it has stopped stating.
    fn learn_route(&mut self, stated: Meters, unstated: Meters, seen: &Observation<'_>) {
        let (route, answer) = (seen.call.route, seen.answer);
        let known = self.routes.known(route);
        // An error page or a cached copy may lack the headers that the route usually has.
        let is_telling =
            stated != 0 || answer.kind == AnswerKind::Success && !answer.signals.cached;
        if !is_telling {
            self.routes.on_no_news(route, seen.ticket.seq);
            // A route that only ever fails, or is always cached, must not stay at one call at a time.
            let had_credit = seen
                .ticket
                .charges
                .iter()
                .all(|charge| charge.basis == Basis::Credit);
            if known.is_none() && !answer.kind.is_refusal() && had_credit && self.routes.differ() {
                self.routes.set_ordinary(route);
            }
            return;
        }
        let (mut meters, mut expired) = (known.unwrap_or(0) | stated, 0);
        for position in positions(meters & unstated) {
            if self.meters[position].is_stale(seen.ticket.admitted) {
                expired |= 1 << position;
            } else if stated != 0 && self.meters[position].on_passed_over() {
                meters &= !(1 << position);
            }
        }
        if known != Some(meters) {
            let is_special = answer
                .signals
                .quotas
                .iter()
                .any(|quota| quota.bucket == Some(route));
            self.routes.set(route, meters, is_special);
        }
        for position in (0..self.meters.len())
            .rev()
            .filter(|position| has(expired, *position))
        {
            self.meters.swap_remove(position);
            self.routes.on_meter_removed(position, self.meters.len());
        }
    }

    /// Holds the quotas that caused a refusal, and nothing else.
    pub fn hold(&mut self, shortage: Shortage, until: Time) {
        for position in positions(shortage.meters) {
            if let Some(meter) = self.meters.get_mut(position) {
                meter.hold_until(until);
            }
        }
    }

    /// This share of the calls in flight will never be answered.
    pub fn on_abandoned(&mut self, share: f64) {
        self.meters
            .iter_mut()
            .for_each(|meter| meter.on_abandoned(share));
    }

    /// When the last empty or held quota has more.
    pub fn matters_until(&self) -> Time {
        self.meters
            .iter()
            .map(Meter::blocks_until)
            .max()
            .unwrap_or(Time::PAST)
    }

    /// How many ordinary calls the lowest quota has credit for.
    pub fn calls_in_credit(&self) -> Option<i64> {
        self.meters.iter().filter_map(Meter::calls_in_credit).min()
    }

    pub fn view(&self, now: Time) -> impl Iterator<Item = QuotaView> {
        self.meters.iter().map(move |meter| meter.view(now))
    }

    pub fn snapshot(&self) -> snapshot::Budget {
        let ids = |meters| {
            positions(meters)
                .map(|position| self.meters[position].id())
                .collect()
        };
        let routes = self.routes.iter().map(|route| snapshot::Route {
            id: route.id,
            quotas: route.meters.map(ids),
            is_special: route.is_special,
            scouts: route.scouts.snapshot(),
        });
        snapshot::Budget {
            quotas: self.meters.iter().map(Meter::snapshot).collect(),
            routes: routes.collect(),
            routes_differ: self.routes.differ(),
        }
    }

    /// Replaces the facts. The guesses about each quota that is known already are kept.
    pub fn restore(&mut self, saved: &snapshot::Budget) {
        let mut own = std::mem::take(&mut self.meters);
        for quota in saved.quotas.iter().take(MAX_METERS) {
            let known = own.iter().position(|meter| meter.id() == quota.terms.id);
            let mut meter = known.map_or_else(
                || Meter::blank(quota.terms),
                |position| own.swap_remove(position),
            );
            meter.restore(quota);
            self.meters.push(meter);
        }
        let meters_of = |ids: &Vec<Id>| {
            let drawn = self
                .meters
                .iter()
                .enumerate()
                .filter(|(_, meter)| ids.contains(&meter.id()));
            drawn.fold(0, |meters, (position, _)| meters | 1 << position)
        };
        let routes = saved.routes.iter().map(|route| Route {
            id: route.id,
            meters: route.quotas.as_ref().map(meters_of),
            scouts: Scouts::restored(route.scouts),
            is_special: route.is_special,
        });
        self.routes = Routes::restored(routes, saved.routes_differ);
    }
}
