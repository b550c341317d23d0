//! The order of the calls in one line: normal before bulk, then flows in turn, and within a flow the order of arrival.
//!
//! Turns go by cost, as in deficit round robin. They are kept in the form that needs no rounds, which is self-clocked fair
//! queueing: each flow has a virtual clock that runs by what it is served, over its weight, and the flow whose first call would
//! finish soonest by its clock goes next. For example, a flow of calls that cost 50 sends one while a flow of calls that cost 1
//! sends 50. A flow that joins starts at the line's clock, so it neither owes nor is owed anything.

use std::collections::{BTreeMap, BTreeSet};

use foldhash::HashMap;

use crate::{
    base::Id,
    headers::Unit,
    model::{Call, Flow, Part},
};

/// Virtual time for one unit of cost at a weight of 1. Every weight up to 16 divides it, so equal shares tie exactly.
const UNIT: u128 = 720_720;

/// A call's claim to a turn.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Turn {
    pub is_bulk: bool,
    pub flow: Flow,
    pub order: u64,
    /// How much it would take of what the line waits for.
    pub cost: i64,
    /// It is a retry, or a store has deferred it, so its flow has paid for it already.
    pub is_paid: bool,
}

impl Turn {
    /// `cost` is what the call would take of `part`. A place or a slot counts as the requests that the call states.
    pub fn of(call: &Call, part: Part, cost: i64) -> Turn {
        let stated = || call.stated_cost(Unit::REQUESTS.id()).unwrap_or(cost).max(1);
        Turn {
            is_bulk: call.bulk,
            flow: call.flow(),
            order: call.history.order,
            is_paid: call.history.has_had_turn,
            cost: if matches!(part, Part::Quota(_) | Part::Account(_)) {
                cost
            } else {
                stated()
            },
        }
    }

    fn flow_key(&self) -> FlowKey {
        (self.is_bulk, self.flow.id)
    }

    fn length(&self) -> u128 {
        if self.is_paid {
            return 0;
        }
        u128::from(self.cost.unsigned_abs()) * UNIT / u128::from(self.flow.weight)
    }
}

/// Each priority of a flow takes its own turns.
type FlowKey = (bool, Id);

/// The place of a flow's first call. The least goes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Rank {
    is_bulk: bool,
    finish: u128,
    order: u64,
    flow: Id,
}

#[derive(Clone, Copy, Debug)]
struct FlowState {
    clock: u128,
    rank: Option<Rank>,
    calls: usize,
}

#[derive(Debug, Default)]
pub(super) struct Turns {
    /// Each call's slot, and the virtual time that it takes.
    calls: BTreeMap<(FlowKey, u64), (usize, u128)>,
    flows: HashMap<FlowKey, FlowState>,
    ranks: BTreeSet<Rank>,
    /// For normal calls and for bulk ones: the line's clock, the number of calls, and the sum of their costs.
    clocks: [u128; 2],
    sums: [(usize, i128); 2],
}

impl Turns {
    pub fn is_empty(&self) -> bool {
        self.calls.is_empty()
    }

    /// The slot of the call whose turn it is, and whether that is a bulk call.
    pub fn first(&self) -> Option<(usize, bool)> {
        let rank = self.ranks.first()?;
        let (slot, _) = self.calls[&((rank.is_bulk, rank.flow), rank.order)];
        Some((slot, rank.is_bulk))
    }

    pub fn slots(&self) -> impl ExactSizeIterator<Item = usize> {
        self.calls.values().map(|(slot, _)| *slot)
    }

    pub fn insert(&mut self, turn: Turn, slot: usize) {
        let key = turn.flow_key();
        self.calls.insert((key, turn.order), (slot, turn.length()));
        let new = FlowState {
            clock: self.clocks[usize::from(turn.is_bulk)],
            rank: None,
            calls: 0,
        };
        let flow = self.flows.entry(key).or_insert(new);
        flow.calls += 1;
        if flow.rank.is_none_or(|first| turn.order < first.order) {
            self.rank_again(key);
        }
        let (calls, cost) = &mut self.sums[usize::from(turn.is_bulk)];
        (*calls, *cost) = (*calls + 1, *cost + i128::from(turn.cost));
    }

    pub fn remove(&mut self, turn: Turn) {
        let key = turn.flow_key();
        self.calls.remove(&(key, turn.order));
        self.flows.entry(key).and_modify(|flow| flow.calls -= 1);
        self.rank_again(key);
        let (calls, cost) = &mut self.sums[usize::from(turn.is_bulk)];
        (*calls, *cost) = (*calls - 1, *cost - i128::from(turn.cost));
    }

    /// A call in the line turns out to cost something else. Its flow keeps its clock.
    pub fn set_cost(&mut self, turn: &mut Turn, cost: i64) {
        self.sums[usize::from(turn.is_bulk)].1 += i128::from(cost - turn.cost);
        turn.cost = cost;
        let call = self.calls.entry((turn.flow_key(), turn.order));
        call.and_modify(|(_, length)| *length = turn.length());
        self.rank_again(turn.flow_key());
    }

    /// Ranks a flow by its present first call, or forgets it if it has none.
    fn rank_again(&mut self, key: FlowKey) {
        let Some(flow) = self.flows.get_mut(&key) else {
            return;
        };
        if let Some(rank) = flow.rank.take() {
            self.ranks.remove(&rank);
        }
        let Some((&(_, order), (_, length))) = self.calls.range((key, 0)..=(key, u64::MAX)).next()
        else {
            self.flows.remove(&key);
            return;
        };
        self.ranks.insert(*flow.rank.insert(Rank {
            is_bulk: key.0,
            finish: flow.clock + length,
            order,
            flow: key.1,
        }));
    }

    fn finish(&self, turn: Turn) -> u128 {
        let flow = self.flows.get(&turn.flow_key());
        flow.map_or(self.clocks[usize::from(turn.is_bulk)], |flow| flow.clock) + turn.length()
    }

    /// Whether the line has a normal call and this is a bulk one, or has an earlier call of its flow.
    pub fn has_precedence_over(&self, turn: Turn) -> bool {
        let earlier = self.flows.get(&turn.flow_key()).and_then(|flow| flow.rank);
        earlier.is_some_and(|first| first.order < turn.order) || turn.is_bulk && self.sums[0].0 > 0
    }

    /// Whether a call that is not in the line would be its first.
    pub fn would_be_first(&self, turn: Turn) -> bool {
        let rank = (turn.is_bulk, self.finish(turn), turn.order);
        let is_before = |first: &Rank| rank < (first.is_bulk, first.finish, first.order);
        !self.has_precedence_over(turn) && self.ranks.first().is_none_or(is_before)
    }

    /// A call takes what the line waits for, whether it stood here or not.
    pub fn charge(&mut self, turn: Turn) {
        let finish = self.finish(turn);
        // A call that goes out of turn, such as a scout, must not carry the line's clock past the flows that wait.
        let first = self
            .ranks
            .first()
            .filter(|first| first.is_bulk == turn.is_bulk);
        let clock = &mut self.clocks[usize::from(turn.is_bulk)];
        *clock = first
            .map_or(finish, |first| first.finish.min(finish))
            .max(*clock);
        self.flows
            .entry(turn.flow_key())
            .and_modify(|flow| flow.clock = finish);
        self.rank_again(turn.flow_key());
    }

    /// About how many calls of the flow came before this one. They are taken to have come evenly among the host's others.
    fn calls_before(&self, turn: Turn) -> usize {
        let key = turn.flow_key();
        let mut orders = self
            .calls
            .range((key, 0)..=(key, u64::MAX))
            .map(|((_, order), _)| *order);
        let (Some(flow), Some(first)) = (self.flows.get(&key), orders.next()) else {
            return 0;
        };
        let share = turn.order.saturating_sub(first) as f64
            / (orders.next_back().unwrap_or(first) - first + 1) as f64;
        (flow.calls as f64 * share.min(1.0)).round() as usize
    }

    /// About how much the calls in the line take before this one has its turn. With `None` it is all that normal calls take.
    pub fn cost_ahead_of(&self, turn: Option<Turn>, has_arrived: bool) -> i64 {
        let [normal, bulk] = self.sums;
        let ahead = match turn {
            None => normal.1,
            Some(turn) => {
                let (calls, cost) = if turn.is_bulk { bulk } else { normal };
                let own = self.calls_before(if has_arrived {
                    turn
                } else {
                    Turn {
                        order: u64::MAX,
                        ..turn
                    }
                });
                let other_flows =
                    self.flows.len() - usize::from(self.flows.contains_key(&turn.flow_key()));
                let in_turns = calls.min(own + other_flows * (own + 1));
                cost * in_turns as i128 / calls.max(1) as i128 + i128::from(turn.is_bulk) * normal.1
            }
        };
        ahead.min(i128::from(i64::MAX / 2)) as i64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Queues 1,000 calls for each `(weight, cost)`, and returns how many of each go among the first `served`.
    fn shares<const N: usize>(flows: [(u32, i64); N], served: usize) -> [usize; N] {
        let (mut turns, mut calls, mut shares) = (Turns::default(), Vec::new(), [0; N]);
        for (number, (weight, cost)) in flows.into_iter().enumerate() {
            let flow = Flow {
                id: Id::from_number(number as u64),
                weight,
            };
            for _ in 0..1_000 {
                let turn = Turn {
                    is_bulk: false,
                    flow,
                    order: calls.len() as u64,
                    cost,
                    is_paid: false,
                };
                turns.insert(turn, calls.len());
                calls.push((number, turn));
            }
        }
        for _ in 0..served {
            let (number, turn) = calls[turns.first().unwrap().0];
            turns.charge(turn);
            turns.remove(turn);
            shares[number] += 1;
        }
        shares
    }

    #[test]
    fn flows_are_served_by_weight_and_cost() {
        assert_eq!(shares([(1, 1), (1, 1), (1, 1)], 300), [100; 3]);
        assert_eq!(shares([(3, 1), (1, 1)], 400), [300, 100]);
        assert_eq!(shares([(1, 50), (1, 1)], 510), [10, 500]);
    }
}
