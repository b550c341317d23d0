//! The quotas that a host states, and which calls draw on them.

mod credit;
mod habits;
mod learn;
#[cfg(feature = "file")]
mod memory;
mod meter;
mod refill;
mod reset;
mod routes;
mod schedule;

use std::time::Duration;

#[cfg(feature = "file")]
pub(crate) use self::memory::BudgetMemory;
use self::{
    meter::Meter,
    routes::{Meters, Routes},
};
use super::{
    Answer, AnswerKind, Call, Denial, QuotaView, Reason, Rules, Ticket, Time, Wait, timing::Timing,
    wait::Claims,
};
use crate::{headers::Id, headers::Quota};

/// Past this, the quota that was stated longest ago is forgotten.
const MAX_METERS: usize = 60;
/// Held by a call that waits for its route's scout. No other call draws on it.
const OWN_ROUTE: Claims = 1 << 62;

/// What one attempt was charged on one quota.
#[derive(Clone, Copy, Debug)]
pub(super) struct Charge {
    meter: Id,
    /// It went without credit.
    is_scout: bool,
    cost: i64,
    /// The quota's running totals: sent with this call, and finished before it.
    sent: i64,
    done: i64,
}

/// The host as a call finds it.
#[derive(Clone, Copy)]
pub(super) struct Context<'a> {
    pub rules: &'a Rules,
    pub timing: &'a Timing,
    /// The number of workers that each pace themselves.
    pub share: u32,
    pub now: Time,
}

/// An answer, and the attempt that it is for.
pub(super) struct Observation<'a> {
    pub call: &'a Call,
    pub ticket: &'a Ticket,
    pub answer: &'a Answer,
    pub rules: &'a Rules,
    pub timing: &'a Timing,
    pub now: Time,
    /// The host's next sequence number.
    pub next_seq: u64,
    /// The host's other calls in flight.
    pub in_flight: u32,
    /// A refusal that says nothing about the host.
    pub is_own_fault: bool,
}

/// The quotas that an answer shows to be too low for its call.
#[derive(Clone, Copy, Default)]
pub(super) struct Shortage {
    meters: Meters,
    /// The furthest reset that a refusal could be waiting for.
    pub reset_in: Option<Duration>,
}

impl Shortage {
    pub fn explains_refusal(&self) -> bool {
        self.meters != 0
    }
}

#[derive(Clone, Debug, Default)]
#[cfg_attr(feature = "redis", derive(serde::Serialize, serde::Deserialize))]
pub(super) struct Budget {
    meters: Vec<Meter>,
    routes: Routes,
}

fn positions(mut meters: Meters) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let at = (meters != 0).then(|| meters.trailing_zeros() as usize)?;
        meters &= meters - 1;
        Some(at)
    })
}

impl Budget {
    /// The quotas that a route draws on, and when its next scout may go if it needs one.
    fn look_up(&self, route: Id) -> (Meters, Option<Time>) {
        let route = self.routes.get(route);
        match route.and_then(|route| route.meters) {
            Some(meters) => (meters, None),
            None => (
                self.routes.commonest,
                self.routes
                    .differ
                    .then(|| route.map_or(Time::PAST, |r| r.next_scout)),
            ),
        }
    }

    pub fn is_stated(&self) -> bool {
        !self.meters.is_empty()
    }

    /// Returns whether the call draws on any quota.
    pub fn check(
        &self,
        call: &Call,
        context: Context<'_>,
        wait: &mut Wait,
    ) -> Result<bool, Denial> {
        let (meters, next_scout) = self.look_up(call.route);
        wait.draws |= meters;
        wait.soft(next_scout.unwrap_or(Time::PAST), Reason::Scout, OWN_ROUTE);
        for at in positions(meters) {
            self.meters[at].check(call, context, 1 << at, wait)?;
        }
        Ok(meters != 0)
    }

    /// Returns whether the call draws on any quota.
    pub fn on_send(&mut self, call: &Call, ticket: &mut Ticket, context: Context<'_>) -> bool {
        let (meters, next_scout) = self.look_up(call.route);
        if next_scout.is_some() {
            self.routes.entry(call.route).next_scout =
                context.now + context.timing.scout_interval();
        }
        for at in positions(meters) {
            self.meters[at].on_send(call, ticket, context);
        }
        meters != 0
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
    pub fn on_no_answer(&mut self, ticket: &Ticket, has_left: bool) {
        self.release_route(ticket.route);
        for meter in &mut self.meters {
            if let Some(charge) = meter.charge(ticket) {
                meter.on_unstated(&charge, ticket, has_left);
            }
        }
    }

    fn release_route(&mut self, route: Id) {
        if self
            .routes
            .get(route)
            .is_some_and(|route| route.meters.is_none())
        {
            self.routes.entry(route).next_scout = Time::PAST;
        }
    }

    pub fn on_answer(&mut self, seen: &Observation<'_>) -> Shortage {
        let (signals, mut shortage) = (&seen.answer.signals, Shortage::default());
        if self.meters.is_empty() && signals.quotas.is_empty() {
            return shortage;
        }
        let mut stated: Meters = 0;
        for quota in &signals.quotas {
            let at = self.find_or_add(quota, stated, seen);
            let is_short = at.is_some_and(|at| {
                let is_counted_too =
                    |other: &Quota| other.unit == quota.unit && other.remaining.is_some();
                let is_spread =
                    quota.remaining.is_none() && !signals.quotas.iter().any(is_counted_too);
                stated |= 1 << at;
                self.meters[at].on_stated(quota, is_spread, seen)
            });
            if let Some(at) = at.filter(|_| is_short) {
                shortage.meters |= 1 << at;
            }
            if is_short || quota.remaining.is_none() {
                shortage.reset_in = shortage
                    .reset_in
                    .max(quota.reset_in.map(|at| at.min(quota.window.unwrap_or(at))));
            }
        }
        if seen.answer.kind.is_refusal() {
            // If some quota was short, the others did no wrong.
            let is_suspect =
                |at: &usize| !shortage.explains_refusal() || shortage.meters & 1 << at != 0;
            for at in (0..self.meters.len()).filter(is_suspect) {
                self.meters[at]
                    .charge(seen.ticket)
                    .into_iter()
                    .for_each(|charge| self.meters[at].doubt(&charge, seen));
            }
        }
        self.settle_route(stated, seen);
        shortage
    }

    /// A quota that is only a reset has nothing to count.
    fn find_or_add(
        &mut self,
        quota: &Quota,
        in_use: Meters,
        seen: &Observation<'_>,
    ) -> Option<usize> {
        quota.limit.or(quota.remaining)?;
        let id = Meter::id_of(quota);
        self.meters
            .iter()
            .position(|meter| meter.id == id)
            .or_else(|| {
                self.routes.differ |= quota.bucket.is_some();
                let meter = Meter::new(quota, seen);
                if self.meters.len() < MAX_METERS {
                    self.meters.reserve_exact(1);
                    self.meters.push(meter);
                    return Some(self.meters.len() - 1);
                }
                let spare = (0..MAX_METERS).filter(|at| in_use & 1 << at == 0);
                let at = spare
                    .min_by_key(|at| self.meters[*at].stated_at.max(self.meters[*at].held_until))?;
                self.routes.on_meter_removed(at, at);
                self.meters[at] = meter;
                Some(at)
            })
    }

    /// Settles the charges that the answer did not confirm, and learns what its route draws on.
    fn settle_route(&mut self, stated: Meters, seen: &Observation<'_>) {
        let (route, signals) = (seen.call.route, &seen.answer.signals);
        let known = self.routes.get(route).and_then(|route| route.meters);
        if known == Some(stated) && seen.ticket.charges.len() <= stated.count_ones() as usize {
            let is_stated =
                |charge: &Charge| positions(stated).any(|at| self.meters[at].id == charge.meter);
            if seen.ticket.charges.iter().all(is_stated) {
                return;
            }
        }
        // An error page or a cached copy may lack the headers that the route usually has.
        let is_telling = stated != 0 || seen.answer.kind == AnswerKind::Success && !signals.cached;
        let (mut meters, mut expired) = (known.unwrap_or(0) | stated, 0);
        for (at, meter) in self
            .meters
            .iter_mut()
            .enumerate()
            .filter(|(at, _)| stated & 1 << at == 0)
        {
            let Some(charge) = meter.charge(seen.ticket) else {
                continue;
            };
            meter.on_unstated(&charge, seen.ticket, stated == 0);
            if is_telling && meters & 1 << at != 0 {
                if meter.is_stale(seen.ticket.at) {
                    expired |= 1 << at;
                } else if stated != 0 && meter.on_passed_over() {
                    meters &= !(1 << at);
                }
            }
        }
        // A route that only ever fails must not stay at one call at a time.
        if known.is_none() && !is_telling && !seen.answer.kind.is_refusal() {
            self.release_route(route);
            if seen.ticket.charges.iter().all(|charge| !charge.is_scout) && self.routes.differ {
                self.routes.set(route, self.routes.commonest, false);
            }
        } else if !is_telling {
            self.release_route(route);
        } else if known != Some(meters) {
            self.routes.set(
                route,
                meters,
                signals
                    .quotas
                    .iter()
                    .any(|quota| quota.bucket == Some(route)),
            );
        }
        for at in (0..self.meters.len())
            .rev()
            .filter(|at| expired & 1u64 << at != 0)
        {
            self.meters.swap_remove(at);
            self.routes.on_meter_removed(at, self.meters.len());
        }
    }

    /// Holds the quotas that caused a refusal, and nothing else.
    pub fn hold(&mut self, shortage: Shortage, until: Time) {
        for at in positions(shortage.meters) {
            if let Some(meter) = self.meters.get_mut(at) {
                meter.held_until = meter.held_until.max(until);
            }
        }
    }

    /// Calls in flight will never be answered: `count` of the host's `in_flight`.
    #[cfg(feature = "redis")]
    pub fn on_abandoned(&mut self, count: u32, in_flight: u32) {
        for meter in &mut self.meters {
            let share = if count == in_flight {
                1.0
            } else {
                f64::from(count) / f64::from(in_flight)
            };
            let lost = (meter.credit.in_flight() as f64 * share) as i64;
            if lost > 0 {
                meter.credit.finish(lost, None);
            }
        }
    }

    #[cfg(feature = "redis")]
    pub fn is_sound(&self) -> bool {
        let drawn = self
            .routes
            .iter()
            .filter_map(|route| route.meters)
            .fold(self.routes.commonest, |all, one| all | one);
        self.meters.len() <= MAX_METERS && drawn >> self.meters.len() == 0
    }

    /// When the last empty or held quota has more.
    pub fn matters_until(&self) -> Time {
        self.meters
            .iter()
            .map(Meter::blocks_until)
            .max()
            .unwrap_or(Time::PAST)
    }

    /// How many average calls the lowest quota has credit for.
    #[cfg(any(feature = "metrics", feature = "redis"))]
    pub fn calls_in_credit(&self) -> Option<i64> {
        let counted = self
            .meters
            .iter()
            .filter(|meter| meter.kind == meter::Kind::Counted);
        counted
            .map(|meter| meter.credit.left / meter.average.guess(meter.unit.id(), meter.size))
            .min()
    }

    pub fn view(&self, now: Time) -> impl Iterator<Item = QuotaView> {
        self.meters.iter().map(move |meter| meter.view(now))
    }
}
