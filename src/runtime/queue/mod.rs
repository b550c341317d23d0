//! The calls that wait for one host, and the order in which they go.
//!
//! Calls that need the same quotas and accounts wait in one *lane*, so that they keep no other kind waiting.
//!
//! Calls go in the order of their arrival, except that cheap calls pass dear ones for a time. A call that counts as 50
//! requests would otherwise keep 50 others waiting, each of which could have gone with the first unit to come back.

mod ahead;
mod plan;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    task::Waker,
};

use slab::Slab;
use smallvec::SmallVec;

use self::ahead::CostSums;
pub(crate) use self::plan::{Desk, Plan};
use super::lapse::{Holders, Watch};
use crate::{
    base::{Id, Time},
    error::Failure,
    model::{Call, Form, Permit, Reason, Rules},
    pacer::State,
};

/// Past this many lanes, calls that need the same quotas share one, whatever their route.
const MAX_FINE_LANES: usize = 64;
/// Past this many, further calls share a lane with those whose wait is about as long. Each plan asks the rules about
/// every lane.
const MAX_LANES: usize = 1_024;

pub(super) type Wakers = SmallVec<[Waker; 2]>;
pub(crate) type Decision = Result<Permit, Failure>;

/// A call as it joins the queue.
#[derive(Debug)]
pub(super) struct Arrival {
    pub call: Call,
    /// Its place in the order of arrival, which a retry keeps.
    pub order: u64,
    pub deadline: Time,
    pub watch: Option<Arc<Watch>>,
}

/// What it takes to ask the rules about a call.
#[derive(Clone, Copy)]
pub(super) struct Asking<'a> {
    pub state: &'a State,
    pub rules: &'a Rules,
    pub now: Time,
}

#[derive(Debug)]
struct Waiter {
    call: Call,
    order: u64,
    deadline: Time,
    watch: Option<Arc<Watch>>,
    waker: Waker,
    lane: LaneKey,
    decision: Option<Decision>,
}

/// Calls in one lane need the same things and go in their order, so the rules are asked only about the first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct LaneKey {
    needs: Id,
    /// Empty for a lane that several routes share.
    route: Id,
    form: Form,
    bulk: bool,
    /// How often it has been refused as a scout. Such calls are the last choice for the next scout.
    scout_refusals: u8,
}

#[derive(Debug, Default)]
struct Lane {
    /// Slots by order.
    line: BTreeMap<u64, usize>,
    deadlines: BTreeSet<(Time, u64)>,
    costs: CostSums,
    /// The queue's `spent` when the lane began or last sent a call.
    last_served: u64,
    blocked: Option<Blocked>,
}

/// Why a lane does not move.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Blocked {
    pub reason: Reason,
    pub until: Time,
    pub at_least: Time,
    pub is_bulk: bool,
}

#[derive(Debug, Default)]
pub(super) struct Queue {
    /// Those that wait, and those that have a decision and have not yet been polled for it.
    waiters: Slab<Waiter>,
    lanes: BTreeMap<LaneKey, Lane>,
    waiting: usize,
    /// The requests that the calls admitted from this queue have counted as.
    spent: u64,
}

impl Queue {
    pub fn len(&self) -> usize {
        self.waiting
    }

    pub fn push(&mut self, arrival: Arrival, ask: Asking<'_>, waker: Waker) -> usize {
        let Arrival {
            call,
            order,
            deadline,
            watch,
        } = arrival;
        let lane = self.lane_for(&call, ask);
        let slot = self.waiters.insert(Waiter {
            call,
            order,
            deadline,
            watch,
            waker,
            lane,
            decision: None,
        });
        self.join_lane(slot);
        slot
    }

    fn lane_for(&self, call: &Call, ask: Asking<'_>) -> LaneKey {
        let standing = ask.state.standing(call, ask.rules, ask.now);
        let fine = LaneKey {
            needs: standing.needs,
            route: standing.route,
            form: call.form,
            bulk: call.bulk,
            scout_refusals: call.history.as_scout.min(8) as u8,
        };
        let coarse = LaneKey {
            route: Id::EMPTY,
            ..fine
        };
        let has_room = |(key, most): &(LaneKey, usize)| {
            self.lanes.len() < *most || self.lanes.contains_key(key)
        };
        let choice = [(fine, MAX_FINE_LANES), (coarse, MAX_LANES)]
            .into_iter()
            .find(has_room);
        choice.map(|(key, _)| key).unwrap_or_else(|| {
            let wait = ask.state.check(call, ask.rules, ask.now);
            let seconds = wait.map_or(0, |wait| (wait.until - ask.now).as_secs());
            LaneKey {
                needs: Id::EMPTY
                    .and_number(seconds.checked_ilog2().map_or(0, |log| log + 1).into()),
                ..coarse
            }
        })
    }

    fn join_lane(&mut self, slot: usize) {
        let waiter = &self.waiters[slot];
        let lane = self.lanes.entry(waiter.lane).or_insert_with(|| Lane {
            last_served: self.spent,
            ..Lane::default()
        });
        lane.line.insert(waiter.order, slot);
        lane.costs.add(&waiter.call.costs);
        if waiter.deadline != Time::NEVER {
            lane.deadlines.insert((waiter.deadline, waiter.order));
        }
        self.waiting += 1;
    }

    /// The first call of each lane, and how many wait in that lane.
    pub fn demand(&self) -> impl Iterator<Item = (&Call, usize)> {
        self.lanes.values().filter_map(|lane| {
            let (_, slot) = lane.line.first_key_value()?;
            Some((&self.waiters[*slot].call, lane.line.len()))
        })
    }

    /// Whether some lane may have calls that need different things.
    pub fn has_mixed_lanes(&self) -> bool {
        self.lanes.keys().any(|key| key.route == Id::EMPTY)
    }

    /// Moves the calls at the front of each lane to the lanes that they belong in now, since answers change what a
    /// call is known to need. Returns whether any moved.
    pub fn regroup(&mut self, ask: Asking<'_>) -> bool {
        let mut has_moved = false;
        for key in self.lanes.keys().copied().collect::<SmallVec<[_; 4]>>() {
            while let Some((_, &slot)) = self
                .lanes
                .get(&key)
                .and_then(|lane| lane.line.first_key_value())
            {
                let call = &self.waiters[slot].call;
                let lane = self.lane_for(call, ask);
                if lane == key {
                    break;
                }
                self.leave_lane(slot);
                self.waiters[slot].lane = lane;
                self.join_lane(slot);
                has_moved = true;
            }
        }
        has_moved
    }

    /// Whether this call's arrival can change what the last plan said.
    pub fn needs_plan(&self, slot: usize) -> bool {
        let waiter = &self.waiters[slot];
        let lane = self.lanes.get(&waiter.lane);
        lane.is_none_or(|lane| {
            let is_first = lane
                .line
                .first_key_value()
                .is_none_or(|(order, _)| *order == waiter.order);
            is_first || lane.blocked.is_none() || waiter.deadline != Time::NEVER
        })
    }

    pub fn waker(&mut self, slot: usize) -> &mut Waker {
        &mut self.waiters[slot].waker
    }

    pub fn is_waiting(&self, slot: usize) -> bool {
        self.waiters
            .get(slot)
            .is_some_and(|waiter| waiter.decision.is_none())
    }

    pub fn blocked(&self, slot: usize) -> Option<Blocked> {
        self.lanes.get(&self.waiters[slot].lane)?.blocked
    }

    /// The call that came last.
    pub fn last(&self) -> Option<usize> {
        self.lanes
            .values()
            .filter_map(|lane| lane.line.last_key_value())
            .max()
            .map(|(_, slot)| *slot)
    }

    /// Frees a slot. Returns the decision, if one was made.
    pub fn remove(&mut self, slot: usize) -> Option<Decision> {
        if self.is_waiting(slot) {
            self.leave_lane(slot);
        }
        let decision = self.waiters.remove(slot).decision;
        if self.waiters.is_empty() {
            *self = Queue::default();
        }
        decision
    }

    fn leave_lane(&mut self, slot: usize) {
        let waiter = &self.waiters[slot];
        let Some(lane) = self.lanes.get_mut(&waiter.lane) else {
            return;
        };
        lane.line.remove(&waiter.order);
        lane.costs.take_out(&waiter.call.costs);
        lane.deadlines.remove(&(waiter.deadline, waiter.order));
        self.waiting -= 1;
        if lane.line.is_empty() {
            self.lanes.remove(&waiter.lane);
        }
    }

    /// Hands out the decisions of a plan that was made for the queue as it is.
    pub fn apply(&mut self, plan: Plan, holders: &mut Holders, wakers: &mut Wakers) {
        for (slot, order, decision) in plan.decisions {
            if let (Ok(permit), Some(watch)) = (&decision, &self.waiters[slot].watch) {
                holders.insert(order, permit.clone(), watch.clone());
            }
            self.decide(slot, decision, wakers);
        }
        self.spent = plan.spent;
        for (rank, blocked) in plan.blocked {
            if let Some(lane) = self.lanes.get_mut(&rank.key) {
                lane.last_served = rank.last_served;
                lane.blocked = Some(blocked);
            }
        }
    }

    fn decide(&mut self, slot: usize, decision: Decision, wakers: &mut Wakers) {
        self.leave_lane(slot);
        let waiter = &mut self.waiters[slot];
        waiter.decision = Some(decision);
        wakers.push(std::mem::replace(&mut waiter.waker, Waker::noop().clone()));
    }

    /// Wakes every waiter, in order. Until one has read its request again, it is taken to need every written limit.
    pub fn on_new_rules(&mut self, rules: &Rules, wakers: &mut Wakers) {
        let mut waiters: Vec<_> = self.waiters.iter_mut().map(|(_, waiter)| waiter).collect();
        waiters.sort_unstable_by_key(|waiter| waiter.order);
        for waiter in waiters {
            waiter.call.accounts = rules.every_account();
            wakers.push(waiter.waker.clone());
        }
    }

    pub fn fail_all(&mut self, failure: Failure, wakers: &mut Wakers) {
        while let Some(slot) = self.last() {
            self.decide(slot, Err(failure), wakers);
        }
    }
}
