//! The quotas that a host states, and which calls draw on them.
//!
//! A [`Meter`] keeps one count of one quota. Its `ledger` has the facts, its `outlook` says when spending comes back,
//! and `spread` spaces the calls that have credit. `routes` says which meters a call needs, `admit` when those let it
//! go, and `standing` where it waits meanwhile. `settle` takes its answer to the meters that `counters` picks.

mod admit;
mod barriers;
mod counters;
mod credit;
mod fleet;
mod ledger;
mod meter;
mod meters;
mod outlook;
mod routes;
mod settle;
mod spread;
mod standing;
mod terms;
mod uncounted;

pub(super) use self::settle::Shortage;
use self::{barriers::Barriers, meter::Meter, meters::Meters, routes::Routes};
pub(crate) use self::{
    meter::unseen,
    routes::{Counter, Draw},
    standing::Standing,
    terms::{Kind, Terms},
};
use super::{QuotaView, Time, guess::Witness, snapshot};
use crate::headers::Id;

/// What one attempt was charged on one quota.
#[derive(Clone, Copy, Debug)]
pub(super) struct Charge {
    meter: Id,
    basis: Basis,
    cost: i64,
    /// It took the last of the credit, so later calls were to wait for the reset in any case.
    was_last: bool,
    /// The quota's running totals: sent with this call, and finished before it.
    sent: i64,
    done: i64,
    /// The quota's lowest count as the call left.
    witness: Option<Witness>,
    /// How many calls other workers had sent on the quota by then. It wraps.
    others: u32,
}

impl Charge {
    /// Whether its call went without credit, as a scout.
    pub fn is_scouts(&self) -> bool {
        matches!(self.basis, Basis::Reset | Basis::Test)
    }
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

#[derive(Clone, Debug, Default)]
pub(super) struct Budget {
    meters: Meters,
    routes: Routes,
    barriers: Barriers,
    /// A call with a lower sequence number may have been charged to a meter that was made while it was in flight.
    last_birth: u64,
}

impl Budget {
    pub fn is_stated(&self) -> bool {
        !self.meters.is_empty()
    }

    /// When the last empty or held quota or route has more.
    pub fn matters_until(&self) -> Time {
        self.meters
            .matters_until()
            .max(self.barriers.matters_until())
    }

    /// How many ordinary calls the lowest quota has credit for.
    pub fn calls_in_credit(&self) -> Option<i64> {
        self.meters.iter().filter_map(Meter::calls_in_credit).min()
    }

    pub fn view(&self, now: Time) -> impl Iterator<Item = QuotaView> {
        self.meters.in_order().map(move |meter| meter.view(now))
    }

    pub fn snapshot(&self) -> snapshot::Budget {
        let (routes, routes_differ) = self.routes.snapshot();
        snapshot::Budget {
            quotas: self.meters.in_order().map(Meter::snapshot).collect(),
            routes,
            barriers: self.barriers.snapshot(),
            routes_differ,
        }
    }

    /// Replaces the facts and the table of routes. This worker's guesses about each quota that it knows are kept.
    pub fn restore(&mut self, saved: &snapshot::Budget) {
        let mut own = std::mem::take(&mut self.meters);
        for quota in &saved.quotas {
            let mut meter = own
                .remove(quota.terms.id)
                .unwrap_or_else(|| Meter::blank(quota.terms));
            meter.restore(quota);
            self.meters.insert(meter);
        }
        self.last_birth = saved
            .quotas
            .iter()
            .map(|quota| quota.born_seq)
            .fold(0, u64::max);
        self.routes.restore(&saved.routes, saved.routes_differ);
        self.barriers = Barriers::restored(&saved.barriers);
    }
}
