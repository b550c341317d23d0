//! What the queue needs to know of a call, to put it in a lane and to order the lanes.

use super::{Budget, meter::Meter};
use crate::{
    base::{Id, Time},
    model::{Call, Draw},
};

/// How a call stands among the others that wait.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Standing {
    /// Stands for the quotas, barriers and accounts that it needs.
    pub needs: Id,
    /// Stands for its route, and for its owner too unless all owners are known to share their counts.
    pub route: Id,
    /// Its answer would show which quotas it needs, and it may not need those that the others wait for.
    pub is_in_doubt: bool,
    /// How many requests it is expected to count as.
    pub requests: u64,
}

impl Budget {
    /// `is_answered` if the host has accepted a call. Its `needs` leave out the written limits.
    pub fn standing(&self, call: &Call, is_answered: bool, now: Time) -> Standing {
        let (route, lookup) = (&call.route, self.routes.look_up(&call.route));
        let doubt = self.doubt(lookup, route, now);
        // A meter or barrier that does not exist yet keeps no call back, so it is left out. A key that
        // the policy declares is always included.
        let barrier = self
            .barrier(lookup, route)
            .filter(|id| self.barriers.has(*id));
        let needs = self
            .drawn(lookup, route)
            .map(Meter::id)
            .chain(barrier)
            .chain(route.owner_id().filter(|_| route.has_declared_owner()))
            .fold(Id::EMPTY, Id::and_id);
        let is_shared = |draw: &Draw| {
            self.meters
                .get(draw.meter(route))
                .is_some_and(|meter| meter.shared_count().is_sure_of_owners())
        };
        // Until the first answer, any id may turn out to have a count of its own.
        let is_owner_known = lookup.draws.iter().all(is_shared)
            && !route.has_declared_owner()
            && (lookup.guess.is_none() || is_answered && !self.is_stated());
        let requests = self
            .drawn(lookup, route)
            .filter_map(|meter| meter.requests(call, now));
        Standing {
            needs,
            route: if is_owner_known {
                route.id
            } else {
                route.instance()
            },
            is_in_doubt: doubt.is_some_and(|doubt| doubt.is_telling),
            requests: requests.max().unwrap_or(1),
        }
    }
}
