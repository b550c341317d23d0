//! The quotas that a host states, and which calls draw on them.
//!
//! A [`Meter`] keeps one count of one quota. Its `ledger` has the facts, its `outlook` says when spending comes back,
//! and `spread` spaces the calls that have credit. `routes` says which meters a call needs, `admit` when those let it
//! go, and `standing` where it waits meanwhile. `settle` takes its answer to the meters that `counters` picks.

mod admit;
mod barriers;
mod counters;
mod credit;
mod demand;
mod fleet;
mod guess;
mod ledger;
mod meter;
mod meters;
mod outlook;
mod routes;
mod settle;
mod spread;
mod standing;
mod stated_reset;
mod uncounted;

use self::{barriers::Barriers, meter::Meter, meters::Meters, routes::Routes};
pub(crate) use self::{meter::unseen, settle::Shortage, standing::Standing};
use crate::{
    base::Time,
    model::{QuotaView, snapshot},
};

#[derive(Clone, Debug, Default)]
pub(crate) struct Budget {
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
