//! The quotas that a host states, and which calls draw on them.
//!
//! A [`Meter`] keeps one count of one quota. Its `ledger` has the facts, its `refill` says when spending comes back,
//! and `spread` spaces the calls that have credit. `routes` says which meters a call needs, and `admit` when those let it
//! go. `settle` takes its answer to the meters that `counters` picks. `shared` has the steps for a store.

mod admit;
mod books;
mod counters;
mod credit;
mod demand;
mod guess;
mod ledger;
mod meter;
mod meters;
mod probe_gates;
mod refill;
mod routes;
mod settle;
mod shared;
mod spread;
mod stated_reset;
mod uncounted;

pub(crate) use self::settle::Shortage;
use self::{meter::Meter, meters::Meters, probe_gates::ProbeGates, routes::Routes};
use crate::{
    base::Time,
    model::{Draw, QuotaView, Route, snapshot::Snapshot},
};

#[derive(Clone, Debug, Default)]
pub(crate) struct Budget {
    meters: Meters,
    routes: Routes,
    gates: ProbeGates,
    /// A call with a lower sequence number may have been charged to a meter that was made while it was in flight.
    last_birth: u64,
    /// Some of the ids come from a release before 0.3.
    has_narrow_ids: bool,
}

impl Budget {
    pub fn is_stated(&self) -> bool {
        !self.meters.is_empty()
    }

    /// When the last empty or held quota or route has more.
    pub fn matters_until(&self) -> Time {
        self.meters.matters_until().max(self.gates.matters_until())
    }

    /// How many ordinary calls the lowest quota has credit for.
    #[cfg(feature = "metrics")]
    pub fn calls_in_credit(&self) -> Option<i64> {
        self.meters.iter().filter_map(Meter::calls_in_credit).min()
    }

    pub fn view(&self, now: Time) -> impl Iterator<Item = QuotaView> {
        self.meters.in_order().map(move |meter| meter.view(now))
    }

    /// Whether the route's quotas are known, and count the calls of all owners together.
    pub fn treats_owners_alike(&self, route: &Route, is_answered: bool) -> bool {
        let lookup = self.routes.look_up(route);
        let is_shared = |draw: &Draw| {
            let meter = self.meters.get(draw.meter(route));
            meter.is_some_and(|meter| meter.shared_count().is_sure_of_owners())
        };
        // Until the first answer, any id may turn out to have a count of its own.
        lookup.draws.iter().all(is_shared)
            && (lookup.guess.is_none() || is_answered && !self.is_stated())
    }

    #[cfg_attr(not(any(feature = "file", feature = "redis")), allow(dead_code))]
    pub fn save(&self, snapshot: &mut Snapshot) {
        snapshot.quotas = self.meters.in_order().map(Meter::snapshot).collect();
        (snapshot.routes, snapshot.routes_differ) = self.routes.snapshot();
        snapshot.held_routes = self.gates.holds().collect();
        snapshot.is_narrow = self.has_narrow_ids;
    }

    /// Takes over the quotas and routes that are not known here, and the holds on routes.
    #[cfg_attr(not(any(feature = "file", feature = "redis")), allow(dead_code))]
    pub fn adopt(&mut self, snapshot: &Snapshot, now: Time) {
        for quota in &snapshot.quotas {
            if self.meters.get(quota.terms.id).is_none() {
                self.meters.insert(Meter::adopted(quota));
            }
        }
        self.routes.adopt(&snapshot.routes, snapshot.routes_differ);
        for &(gate, until) in snapshot
            .held_routes
            .iter()
            .filter(|(_, until)| *until > now)
        {
            self.gates.hold(gate, until);
        }
        self.has_narrow_ids |= snapshot.is_narrow;
    }

    /// Gives their present ids to whatever an earlier release stored for the owner of this route.
    #[inline]
    pub fn widen_ids(&mut self, route: &Route) {
        if !self.has_narrow_ids || route.owner.is_none() {
            return;
        }
        self.routes.widen_id(route.instance());
        self.gates.widen_id(route.gate());
        for draw in self.routes.look_up(route).draws {
            self.meters.widen_id(draw.meter(route));
        }
    }
}
