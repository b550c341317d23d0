//! The waiting calls of one scope, grouped into a few kinds of which the rules would say much the same.
//!
//! The first and last calls of each kind stand for the rest where the pacer chooses a scout, looks what an answer has changed,
//! or adds up the demand for a quota.

use std::collections::BTreeMap;

use crate::{
    base::Id,
    model::{Call, Costs, Form},
};

/// Past this many kinds, calls on one route are of one kind whatever their owner and tenant. Past twice as many, further routes
/// are of one kind too.
const MAX_FINE_KINDS: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct KindKey {
    pub is_bulk: bool,
    route: Id,
    form: Form,
    /// Which of the written limits apply, one bit each.
    limits: u16,
    /// Calls that have been refused are a later choice for a scout, so they are kept apart from the rest.
    refusals: (u8, u8),
}

#[derive(Debug, Default)]
pub(super) struct Kind {
    /// Slots by order of arrival.
    pub calls: BTreeMap<u64, usize>,
    /// For each unit, the sum of the costs that the calls state, and how many state one.
    costs: BTreeMap<Id, (u128, u128)>,
}

impl Kind {
    pub fn average_costs(&self) -> Costs {
        let sums = self.costs.iter();
        sums.map(|(unit, (sum, calls))| (*unit, (sum / calls) as u64))
            .collect()
    }

    /// About how many of its calls came before the one with this place in the order of arrival. They are taken to have
    /// come evenly among those of other kinds.
    pub fn calls_before(&self, order: u64) -> usize {
        let ends = self
            .calls
            .first_key_value()
            .zip(self.calls.last_key_value());
        ends.map_or(0, |((first, _), (last, _))| {
            let share = order.saturating_sub(*first) as f64 / (last - first + 1) as f64;
            (self.calls.len() as f64 * share.min(1.0)).round() as usize
        })
    }
}

#[derive(Debug, Default)]
pub(super) struct Kinds(pub BTreeMap<KindKey, Kind>);

impl Kinds {
    /// `tells_owners_apart` unless all the owners on the call's route are known to share their counts.
    pub fn insert(&mut self, call: &Call, slot: usize, tells_owners_apart: bool) -> KindKey {
        let route = if tells_owners_apart {
            call.route.instance()
        } else {
            call.route.id
        };
        let limits = call.limit_keys.iter().map(|key| u16::from(key.is_some()));
        let with_route = |route| KindKey {
            is_bulk: call.bulk,
            route,
            form: call.form,
            limits: limits.clone().fold(0, |bits, bit| bits << 1 | bit),
            refusals: (
                call.history.refusals.min(2) as u8,
                call.history.as_scout.min(8) as u8,
            ),
        };
        let fine = call.tenant.map_or(route, |tenant| route.and_id(tenant.id));
        let choices = [(fine, MAX_FINE_KINDS), (call.route.id, 2 * MAX_FINE_KINDS)];
        let key = (choices
            .into_iter()
            .map(|(route, most)| (with_route(route), most)))
        .find(|(key, most)| self.0.len() < *most || self.0.contains_key(key))
        .map_or(with_route(Id::EMPTY), |(key, _)| key);
        let kind = self.0.entry(key).or_default();
        kind.calls.insert(call.history.order, slot);
        for (unit, cost) in &call.costs {
            let (sum, calls) = kind.costs.entry(*unit).or_default();
            (*sum, *calls) = (*sum + u128::from(*cost), *calls + 1);
        }
        key
    }

    pub fn remove(&mut self, key: KindKey, call: &Call) {
        let Some(kind) = self.0.get_mut(&key) else {
            return;
        };
        kind.calls.remove(&call.history.order);
        for (unit, cost) in &call.costs {
            let (sum, calls) = kind.costs.entry(*unit).or_default();
            (*sum, *calls) = (*sum - u128::from(*cost), *calls - 1);
        }
        kind.costs.retain(|_, (_, calls)| *calls > 0);
        if kind.calls.is_empty() {
            self.0.remove(&key);
        }
    }
}
