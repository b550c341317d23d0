//! Asks the rules about the calls that wait, in their order, and decides which go and which fail.

use std::{cmp::Reverse, collections::BinaryHeap};

use smallvec::SmallVec;

use super::{Blocked, Decision, Lane, LaneKey, Queue, Waiter};
use crate::{
    base::{Id, Time},
    error::Failure,
    model::{Call, Claimed, Denial, Grounds, Permit, Rules, Wait},
    pacer::State,
};

/// A dear call lets cheaper ones pass until they have spent this many times its cost. So they get most of a quota
/// that both want, as they would without a queue, and it still gets a ninth.
const PASSING_FACTOR: u64 = 8;

/// Where a plan's calls are admitted: a host's state, or a copy on which a store tries them.
pub(crate) trait Desk {
    fn state(&self) -> &State;

    fn check(&mut self, call: &Call, rules: &Rules, now: Time) -> Result<Wait, Denial> {
        self.state().check(call, rules, now)
    }

    /// Whether a call that the rules let go need not make way for another worker's.
    fn is_turn(&mut self, _call: &Call, _rules: &Rules, _now: Time) -> bool {
        true
    }

    fn admit(&mut self, call: &Call, rules: &Rules, now: Time) -> Permit;
}

impl Desk for State {
    fn state(&self) -> &State {
        self
    }

    fn admit(&mut self, call: &Call, rules: &Rules, now: Time) -> Permit {
        self.on_send(call, rules, now)
    }
}

/// What the rules say about a queue. Making one changes only the desk, so a store can discard it.
#[derive(Debug)]
pub(crate) struct Plan {
    /// Slot, order and decision.
    pub(super) decisions: Vec<(usize, u64, Decision)>,
    /// The lanes that still have calls.
    pub(super) blocked: SmallVec<[(LaneRank, Blocked); 2]>,
    /// The queue's `spent` with this plan's calls added.
    pub(super) spent: u64,
    /// When to plan again.
    pub next: Time,
    /// Before this, planning again is of no use unless calls come or go.
    pub at_least: Time,
    /// The moment that it was made for.
    at: Time,
    /// What the calls that still wait lack.
    claimed: Claimed,
}

impl Plan {
    pub fn admitted(&self) -> u32 {
        self.decisions
            .iter()
            .filter(|(.., decision)| decision.is_ok())
            .count() as u32
    }

    pub fn has_failures(&self) -> bool {
        self.decisions
            .iter()
            .any(|(.., decision)| decision.is_err())
    }

    /// Moves the failures to a plan of their own.
    pub fn take_failures(&mut self) -> Plan {
        let failures = self
            .decisions
            .extract_if(.., |(.., decision)| decision.is_err());
        Plan {
            decisions: failures.collect(),
            blocked: SmallVec::new(),
            claimed: Claimed::default(),
            ..*self
        }
    }

    /// The keys of the parts that the calls which still wait lack.
    pub fn lacks(&self) -> impl Iterator<Item = Id> {
        self.claimed.keys()
    }

    pub fn first_blocked(&self) -> Option<Blocked> {
        self.blocked
            .iter()
            .map(|(_, blocked)| *blocked)
            .min_by_key(|blocked| blocked.until)
    }
}

/// A lane's place among the lanes. The first field that differs decides.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct LaneRank {
    is_bulk: bool,
    /// The requests that its first call counts as, or at most 1 once that call has let enough others pass.
    cost: u64,
    /// False if its first call may not need the quota at all. Such a call goes first, so that its answer settles that.
    /// Also false once it has let enough others pass, or endless new routes would keep it waiting for ever.
    gives_way: bool,
    /// If lanes take turns, the queue's `spent` at this lane's last call.
    round: Option<u64>,
    /// The place of its first call in the order of arrival.
    order: u64,
    pub key: LaneKey,
    pub last_served: u64,
}

impl Queue {
    /// Admits the calls that may go: normal before bulk, cheap before dear, and otherwise first come
    /// first served among calls that want the same thing.
    pub fn plan(
        &self,
        desk: &mut impl Desk,
        rules: &Rules,
        now: Time,
        has_open_reservations: bool,
    ) -> Plan {
        let plan = Plan {
            decisions: Vec::new(),
            blocked: SmallVec::new(),
            spent: self.spent,
            next: Time::NEVER,
            at_least: Time::NEVER,
            at: now,
            claimed: Claimed::default(),
        };
        let firsts = self.lanes.iter().filter_map(|(key, lane)| {
            Some((
                *key,
                &self.waiters[*lane.line.first_key_value()?.1],
                lane.last_served,
            ))
        });
        let mut planner = Planner {
            takes_turns: firsts
                .clone()
                .any(|(_, first, _)| first.call.route.has_declared_owner()),
            plan,
            desk,
            rules,
            now,
            has_open_reservations,
        };
        let scout = self.admit_scout(&mut planner);
        let mut ranks: BinaryHeap<_> = firsts
            .map(|(key, first, last_served)| planner.rank(key, first, last_served))
            .collect();

        while let Some(Reverse(rank)) = ranks.pop() {
            let LaneRank { key, order, .. } = rank;
            let lane = &self.lanes[&key];
            let slot = lane.line[&order];
            let wait = (scout != Some(slot)).then(|| planner.decide(slot, &self.waiters[slot]));
            let Some(wait) = wait.flatten() else {
                let next = lane.line.range(order + 1..).next();
                let spent = planner.plan.spent;
                ranks.extend(next.map(|(_, slot)| planner.rank(key, &self.waiters[*slot], spent)));
                continue;
            };
            planner.claim(rank, &wait);
            // The lane is blocked, but a call further back whose `max_wait` runs out cannot be left waiting.
            for &(deadline, later) in lane.deadlines.iter().filter(|(_, later)| *later >= order) {
                let slot = lane.line[&later];
                if scout != Some(slot) && !planner.decide_if_due(slot, &self.waiters[slot], &wait) {
                    planner.plan.next = planner.plan.next.min(deadline);
                    break;
                }
            }
        }
        planner.plan
    }

    /// After a hold, admits the best scout among the calls that may go. Returns its slot.
    fn admit_scout(&self, planner: &mut Planner<'_, impl Desk>) -> Option<usize> {
        let (state, rules, now) = (planner.desk.state(), planner.rules, planner.now);
        if !state.is_recovering() || now < state.held_until() {
            return None;
        }
        let is_fresh = |(_, slot): &(&u64, &usize)| self.waiters[**slot].call.history.refusals == 0;
        // Refused calls keep their places, so a lane has them at its front.
        let ends = self.lanes.values().flat_map(|Lane { line, .. }| {
            [
                line.first_key_value(),
                line.iter().find(is_fresh),
                line.last_key_value(),
            ]
        });
        let mut candidates: Vec<_> = (ends.flatten())
            .map(|(order, slot)| (state.scout_rank(&self.waiters[*slot].call, *order), *slot))
            .collect();
        candidates.sort_unstable();
        let (_, slot) = candidates.into_iter().find(|(_, slot)| {
            let call = &self.waiters[*slot].call;
            let wait = planner.desk.check(call, rules, now);
            wait.is_ok_and(|wait| wait.is_over()) && planner.desk.is_turn(call, rules, now)
        })?;
        let waiter = &self.waiters[slot];
        let permit = planner.admit(waiter);
        planner
            .plan
            .decisions
            .push((slot, waiter.order, Ok(permit)));
        Some(slot)
    }

    /// Admits to `state` the calls that a plan admitted on a copy, as far as they still wait and the rules still let
    /// them go.
    pub fn admit_again(&self, plan: &mut Plan, state: &mut State, rules: &Rules, now: Time) {
        plan.decisions.retain_mut(|(slot, order, decision)| {
            let waiter = self.waiters.get(*slot);
            let waiter =
                waiter.filter(|waiter| waiter.order == *order && waiter.decision.is_none());
            let (Some(waiter), Ok(permit)) = (waiter, decision) else {
                return false;
            };
            let may_go = state.check(&waiter.call, rules, now).is_ok_and(|wait| {
                wait.is_over() || waiter.deadline <= plan.at && wait.rests_on_untested_guesses()
            });
            if may_go {
                *permit = state.on_send(&waiter.call, rules, now);
            }
            may_go
        });
    }
}

/// A plan in the making.
struct Planner<'a, D> {
    plan: Plan,
    desk: &'a mut D,
    rules: &'a Rules,
    now: Time,
    /// Some caller still has the means to correct a cost.
    has_open_reservations: bool,
    /// Some of the calls have a count for each key. In order of arrival, the last key would begin to spend its count
    /// only when all others had finished, so the lanes take turns instead.
    takes_turns: bool,
}

impl<D: Desk> Planner<'_, D> {
    fn rank(&self, key: LaneKey, first: &Waiter, last_served: u64) -> Reverse<LaneRank> {
        let state = self.desk.state();
        let standing = state.standing(&first.call, self.rules, self.now);
        let cost = standing.requests;
        let passed = self.plan.spent.wrapping_sub(last_served);

        let has_let_enough_pass = passed >= cost.max(1) * PASSING_FACTOR;
        Reverse(LaneRank {
            is_bulk: key.bulk,
            gives_way: !standing.is_in_doubt && !has_let_enough_pass,
            cost: if has_let_enough_pass {
                cost.min(1)
            } else {
                cost
            },
            round: self.takes_turns.then_some(last_served),
            order: first.order,
            key,
            last_served,
        })
    }

    /// Admits or fails the first call of a lane, or else returns what it waits for.
    fn decide(&mut self, slot: usize, waiter: &Waiter) -> Option<Wait> {
        let decision = match self.desk.check(&waiter.call, self.rules, self.now) {
            Err(denial) => Err(Failure::Denied(denial)),
            Ok(wait)
                if wait.is_over()
                    && self.plan.claimed.against(&wait).is_none()
                    && self.desk.is_turn(&waiter.call, self.rules, self.now) =>
            {
                Ok(self.admit(waiter))
            }
            Ok(wait) => match self.at_deadline(waiter, &wait) {
                Some(decision) => decision,
                None => return Some(wait),
            },
        };
        self.plan.decisions.push((slot, waiter.order, decision));
        None
    }

    /// Admits or fails a call further back in a lane, if its `max_wait` does not let it wait as long as the `first`
    /// must. Returns whether it did.
    fn decide_if_due(&mut self, slot: usize, waiter: &Waiter, first: &Wait) -> bool {
        let wait = if first.rests_on_untested_guesses() && waiter.deadline <= self.now {
            // Calls that were admitted at their deadlines just now may have spent what the facts allowed.
            self.desk.check(&waiter.call, self.rules, self.now)
        } else {
            Ok(first.clone())
        };
        let decision = match wait {
            Ok(wait) => self.at_deadline(waiter, &wait),
            Err(denial) => Some(Err(Failure::Denied(denial))),
        };
        decision
            .map(|decision| self.plan.decisions.push((slot, waiter.order, decision)))
            .is_some()
    }

    /// Admits or fails a call whose `max_wait` does not let it wait any longer. `None` if it does.
    fn at_deadline(&mut self, waiter: &Waiter, wait: &Wait) -> Option<Decision> {
        let is_overdue = waiter.deadline <= self.now;
        let is_only_guessed = wait.rests_on_untested_guesses()
            && self.plan.claimed.against(wait) != Some(Grounds::Sure);
        if is_overdue && is_only_guessed {
            return Some(Ok(self.admit(waiter)));
        }
        let is_known = !wait.is_over() && wait.until != Time::NEVER;
        let needs = is_known.then(|| wait.until - self.now);
        let may_be_corrected = wait.rests_on_estimates && self.has_open_reservations;
        let is_hopeless = waiter.deadline < wait.at_least && !may_be_corrected;
        (is_overdue || is_hopeless).then_some(Err(Failure::WaitTooLong { needs }))
    }

    fn admit(&mut self, waiter: &Waiter) -> Permit {
        let cost = self
            .desk
            .state()
            .standing(&waiter.call, self.rules, self.now)
            .requests;
        self.plan.spent = self.plan.spent.wrapping_add(cost.max(1));
        self.desk.admit(&waiter.call, self.rules, self.now)
    }

    /// Records what a lane's first call lacks, which later calls then wait behind.
    fn claim(&mut self, rank: LaneRank, wait: &Wait) {
        let (until, at_least) = (wait.until, wait.at_least);
        if self.plan.claimed.against(wait).is_none() {
            self.plan.at_least = self.plan.at_least.min(at_least);
        }
        if !wait.is_over() {
            self.plan.next = self.plan.next.min(until);
        }
        self.plan.claimed.add(wait);
        self.plan.blocked.push((
            rank,
            Blocked {
                reason: wait.reason,
                until,
                at_least,
                is_bulk: rank.is_bulk,
            },
        ));
    }
}
