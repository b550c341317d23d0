//! What waits ahead of a call. It is worked out for each lane, so that a long queue costs no more than a short one.

use std::collections::BTreeMap;

use super::{Lane, Queue};
use crate::{
    base::Id,
    model::{Ahead, Costs},
};

/// For each unit, the sum of the costs that a lane's calls state, and how many state one.
#[derive(Debug, Default)]
pub(super) struct CostSums(BTreeMap<Id, (u128, u128)>);

impl CostSums {
    pub fn add(&mut self, costs: &Costs) {
        for (unit, cost) in costs {
            let (sum, calls) = self.0.entry(*unit).or_default();
            *sum += u128::from(*cost);
            *calls += 1;
        }
    }

    pub fn take_out(&mut self, costs: &Costs) {
        for (unit, cost) in costs {
            let (sum, calls) = self.0.entry(*unit).or_default();
            *sum -= u128::from(*cost);
            *calls -= 1;
            if *calls == 0 {
                self.0.remove(unit);
            }
        }
    }

    fn averages(&self) -> Costs {
        let sums = self.0.iter();
        sums.map(|(unit, (sum, calls))| (*unit, (sum / calls) as u64))
            .collect()
    }
}

impl Lane {
    /// About how many of its calls came before the one with this place in the order of arrival. They are taken to have
    /// come evenly among those of other lanes.
    fn calls_before(&self, order: u64) -> usize {
        let ends = self.line.first_key_value().zip(self.line.last_key_value());
        ends.map_or(0, |((first, _), (last, _))| {
            let share = order.saturating_sub(*first) as f64 / (last - first + 1) as f64;
            (self.line.len() as f64 * share.min(1.0)).round() as usize
        })
    }
}

impl Queue {
    /// The calls that go before one with this place in the order of arrival, or with `None` before a new one.
    pub fn ahead_of(&self, is_bulk: bool, order: Option<u64>) -> Vec<Ahead> {
        let lanes = self.lanes.iter().filter(|(key, _)| is_bulk || !key.bulk);
        let ahead = lanes.filter_map(|(key, lane)| {
            let calls = match order.filter(|_| key.bulk == is_bulk) {
                Some(order) => lane.calls_before(order),
                None => lane.line.len(),
            };
            let mut call = self.waiters[*lane.line.first_key_value()?.1].call.clone();
            call.costs = lane.costs.averages();
            let reason = lane.blocked.map(|blocked| blocked.reason);
            Some(Ahead {
                call,
                calls,
                reason,
            })
        });
        ahead.collect()
    }
}
