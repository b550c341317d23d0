//! The calls that wait for one host, and the order in which they go.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet, BinaryHeap},
    task::Waker,
};

use slab::Slab;
use smallvec::SmallVec;

use crate::{
    error::Failure,
    headers::Id,
    pace::{Call, Claims, Reason, Rules, State, Ticket, Time},
};

/// Past this many lanes, new routes share one.
const MAX_LANES: usize = 256;

pub(super) type Wakers = SmallVec<[Waker; 2]>;
pub(crate) type Decision = Result<Ticket, Failure>;

#[derive(Debug)]
pub(super) struct Waiter {
    pub call: Call,
    /// Its place in the order of arrival, which a retry keeps.
    pub order: u64,
    pub deadline: Time,
    pub waker: Waker,
    lane: LaneKey,
    decision: Option<Decision>,
}

/// Calls in one lane get the same answer from the rules, so only the first needs asking about.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct LaneKey {
    route: Id,
    bulk: bool,
    /// Refusals so far, if two or more. Such calls are the last choice for a scout.
    suspicion: u8,
}

#[derive(Debug, Default)]
struct Lane {
    /// Slots by order.
    line: BTreeMap<u64, usize>,
    deadlines: BTreeSet<(Time, u64)>,
    blocked: Option<Blocked>,
}

/// Why a lane does not move. Times are local.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Blocked {
    pub reason: Reason,
    pub until: Time,
    pub at_least: Time,
    #[cfg_attr(
        not(feature = "redis"),
        allow(dead_code, reason = "only a shared host takes turns")
    )]
    pub is_bulk: bool,
}

/// A moment on both clocks: the rules' may be a store's.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Now {
    pub local: Time,
    /// How far the rules' clock is ahead, in microseconds.
    pub skew: i64,
}

impl Now {
    pub fn time(self) -> Time {
        self.local.shifted(self.skew)
    }

    pub fn to_local(self, time: Time) -> Time {
        if time == Time::NEVER {
            time
        } else {
            time.shifted(-self.skew)
        }
    }
}

/// What the rules say about a queue. Making one changes only the state, so a store can discard it.
#[derive(Debug)]
pub(crate) struct Plan {
    /// Slot, order and decision.
    decisions: Vec<(usize, u64, Decision)>,
    blocked: SmallVec<[(LaneKey, Blocked); 2]>,
    /// When to plan again.
    pub next: Time,
    /// Before this, planning again is of no use unless calls come or go.
    pub at_least: Time,
}

impl Plan {
    pub fn admitted(&self) -> u32 {
        self.decisions
            .iter()
            .filter(|(.., decision)| decision.is_ok())
            .count() as u32
    }

    #[cfg(feature = "redis")]
    pub fn has_failures(&self) -> bool {
        self.decisions
            .iter()
            .any(|(.., decision)| decision.is_err())
    }

    #[cfg(feature = "redis")]
    pub fn first_blocked(&self) -> Option<Blocked> {
        self.blocked
            .iter()
            .map(|(_, blocked)| *blocked)
            .min_by_key(|blocked| blocked.until)
    }
}

#[derive(Debug, Default)]
pub(super) struct Queue {
    /// Those that wait, and those that have a decision and have not yet been polled for it.
    waiters: Slab<Waiter>,
    lanes: BTreeMap<LaneKey, Lane>,
    waiting: usize,
}

impl Queue {
    pub fn len(&self) -> usize {
        self.waiting
    }

    pub fn push(&mut self, call: Call, order: u64, deadline: Time, waker: Waker) -> usize {
        let suspicion = if call.history.refusals < 2 {
            0
        } else {
            call.history.refusals.min(8) as u8
        };
        let mut key = LaneKey {
            route: call.route,
            bulk: call.bulk,
            suspicion,
        };
        if self.lanes.len() >= MAX_LANES && !self.lanes.contains_key(&key) {
            key.route = Id::EMPTY;
        }
        let slot = self.waiters.insert(Waiter {
            call,
            order,
            deadline,
            waker,
            lane: key,
            decision: None,
        });
        let lane = self.lanes.entry(key).or_default();
        lane.line.insert(order, slot);
        if deadline != Time::NEVER {
            lane.deadlines.insert((deadline, order));
        }
        self.waiting += 1;
        slot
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

    pub fn waiter(&mut self, slot: usize) -> &mut Waiter {
        &mut self.waiters[slot]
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
        lane.deadlines.remove(&(waiter.deadline, waiter.order));
        self.waiting -= 1;
        if lane.line.is_empty() {
            self.lanes.remove(&waiter.lane);
        }
    }

    /// Admits up to `allowance` calls to `state`: normal before bulk, and first come first served among calls
    /// that want the same thing.
    pub fn plan(&self, state: &mut State, rules: &Rules, now: Now, mut allowance: u32) -> Plan {
        let mut plan = Plan {
            decisions: Vec::new(),
            blocked: SmallVec::new(),
            next: Time::NEVER,
            at_least: Time::NEVER,
        };
        let is_scouting = state.is_scouting();
        let turn = |key: &LaneKey, order: u64| {
            Reverse((
                if is_scouting { key.suspicion } else { 0 },
                key.bulk,
                order,
                *key,
            ))
        };
        let mut turns: BinaryHeap<_> = self
            .lanes
            .iter()
            .filter_map(|(key, lane)| Some(turn(key, *lane.line.first_key_value()?.0)))
            .collect();
        let mut claimed: Claims = 0;

        while let Some(Reverse((.., order, key))) = turns.pop() {
            let lane = &self.lanes[&key];
            let slot = lane.line[&order];
            let waiter = &self.waiters[slot];
            let decision = match state.check(&waiter.call, rules, now.time()) {
                Err(denial) => Err(Failure::Denied(denial)),
                Ok(wait) if wait.is_over() && wait.draws & claimed == 0 && allowance > 0 => {
                    allowance -= 1;
                    Ok(state.on_send(&waiter.call, rules, now.time()))
                }
                Ok(wait) => {
                    let (until, at_least) = (now.to_local(wait.until), now.to_local(wait.at_least));
                    let is_too_late = |deadline: Time| deadline < at_least || deadline <= now.local;
                    let needs =
                        (!wait.is_over() && until != Time::NEVER).then(|| until - now.local);
                    if is_too_late(waiter.deadline) {
                        Err(Failure::WaitTooLong { needs })
                    } else {
                        for &(deadline, late) in
                            lane.deadlines.iter().filter(|(_, late)| *late >= order)
                        {
                            if !is_too_late(deadline) {
                                plan.next = plan.next.min(deadline);
                                break;
                            }
                            plan.decisions.push((
                                lane.line[&late],
                                late,
                                Err(Failure::WaitTooLong { needs }),
                            ));
                        }
                        if wait.draws & claimed == 0 {
                            plan.at_least = plan.at_least.min(at_least);
                        }
                        if !wait.is_over() {
                            plan.next = plan.next.min(until);
                        }
                        claimed |= wait.lacks;
                        plan.blocked.push((
                            key,
                            Blocked {
                                reason: wait.reason,
                                until,
                                at_least,
                                is_bulk: key.bulk,
                            },
                        ));
                        continue;
                    }
                }
            };
            plan.decisions.push((slot, order, decision));
            turns.extend(
                lane.line
                    .range(order + 1..)
                    .next()
                    .map(|(order, _)| turn(&key, *order)),
            );
        }
        plan
    }

    /// Hands out a plan's decisions. Returns the tickets of calls that were dropped since it was made.
    pub fn apply(&mut self, plan: Plan, wakers: &mut Wakers) -> Vec<Ticket> {
        let mut unclaimed = Vec::new();
        for (slot, order, decision) in plan.decisions {
            if self.is_waiting(slot) && self.waiters[slot].order == order {
                self.decide(slot, decision, wakers);
            } else {
                unclaimed.extend(decision.ok());
            }
        }
        for (key, blocked) in plan.blocked {
            self.lanes
                .entry(key)
                .and_modify(|lane| lane.blocked = Some(blocked));
        }
        unclaimed
    }

    fn decide(&mut self, slot: usize, decision: Decision, wakers: &mut Wakers) {
        self.leave_lane(slot);
        let waiter = &mut self.waiters[slot];
        waiter.decision = Some(decision);
        wakers.push(std::mem::replace(&mut waiter.waker, Waker::noop().clone()));
    }

    #[cfg(feature = "redis")]
    pub fn fail_all(&mut self, failure: Failure, wakers: &mut Wakers) {
        while let Some(slot) = self.last() {
            self.decide(slot, Err(failure), wakers);
        }
    }
}
