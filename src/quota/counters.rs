//! Says whose count an answer states: all calls', its route's, or its owner's.

use super::{Budget, guess::Split};
use crate::{
    base::amount,
    headers::Quota,
    model::{CountedBy, Draw, Observation, Terms},
};

impl Budget {
    /// Returns the count that the route is expected to draw on, unless this answer shows that to be wrong.
    pub(super) fn choose_counter(
        &mut self,
        quota: &Quota,
        expected: &[Draw],
        seen: &Observation<'_>,
    ) -> Draw {
        let (route, id) = (&seen.call.route, Terms::id_of(quota));
        let draw = expected
            .iter()
            .copied()
            .find(|draw| draw.quota == id)
            .unwrap_or_else(|| self.routes.usual_draw(id));
        let is_settled = route.has_declared_owner() || quota.partition.is_some();
        let counter = match quota.remaining.map(amount) {
            Some(_) if is_settled => draw.counter,
            Some(remaining) if draw.meter(route) == id => {
                self.test_shared_count(draw, quota, remaining, seen)
            }
            Some(remaining) => self.test_own_count(draw, quota, remaining, seen),
            None => draw.counter,
        };
        Draw { counter, ..draw }
    }

    fn test_shared_count(
        &mut self,
        draw: Draw,
        quota: &Quota,
        remaining: i64,
        seen: &Observation<'_>,
    ) -> CountedBy {
        let Some(meter) = self.meters.get_mut(draw.quota) else {
            return draw.counter;
        };
        match meter.compare(quota, remaining, seen) {
            None => draw.counter,
            Some(Split::ByRoute { also }) => {
                if let Some(route) = also {
                    self.routes.count_by_route(route, draw.quota);
                }
                CountedBy::Route
            }
            Some(Split::ByOwner { kept }) => {
                let copy = kept.map(|owner| meter.copy_as(draw.quota.and_id(owner)));
                if let Some(copy) = copy.filter(|copy| self.meters.get(copy.id()).is_none()) {
                    self.meters.insert(copy);
                }
                self.routes.count_by_owner(draw.quota);
                CountedBy::Owner
            }
        }
    }

    fn test_own_count(
        &mut self,
        draw: Draw,
        quota: &Quota,
        remaining: i64,
        seen: &Observation<'_>,
    ) -> CountedBy {
        let route = &seen.call.route;
        let is_shortage = seen.answer.kind.is_over_limit() && remaining == 0;
        let has_ended = self.routes.own_count(route).is_some_and(|guess| {
            match (self.meters.get(draw.meter(route)), quota.limit.map(amount)) {
                (Some(meter), _) => meter.refutes(guess, remaining, seen),
                (None, Some(limit)) => guess.on_first_count(limit - remaining, is_shortage),
                (None, None) => false,
            }
        });
        if !has_ended {
            return draw.counter;
        }
        if let Some(shared) = self.meters.get_mut(draw.quota) {
            shared.confirm_shared_count();
        }
        CountedBy::All
    }
}
