//! Asks the rules about the calls that wait, in their order, and decides which go and which fail.

use std::{cmp::Reverse, collections::BinaryHeap};

use smallvec::SmallVec;

use super::{Blocked, Decision, LaneKey, Queue, Waiter};
use crate::{
    error::Failure,
    gate::clock::Now,
    pace::{Claimed, Grounds, Rules, State, Ticket, Time, Wait},
};

/// A dear call lets cheaper ones pass until they have spent this many times its cost. So they get most of a quota
/// that both want, as they would without a queue, and it still gets a ninth.
const PASSING_FACTOR: u64 = 8;

/// What the rules say about a queue. Making one changes only the state, so a store can discard it.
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
    /// A call that is likely to be refused for its own sake is a poor scout, so it goes last while one is needed.
    scout_refusals: Option<(bool, u8)>,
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
    /// Admits up to `max_admitted` calls to `state`: normal before bulk, cheap before dear, and otherwise first come
    /// first served among calls that want the same thing.
    pub fn plan(
        &self,
        state: &mut State,
        rules: &Rules,
        now: Now,
        max_admitted: u32,
        has_open_bills: bool,
    ) -> Plan {
        let plan = Plan {
            decisions: Vec::new(),
            blocked: SmallVec::new(),
            spent: self.spent,
            next: Time::NEVER,
            at_least: Time::NEVER,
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
            state,
            rules,
            now,
            max_admitted,
            claimed: Claimed::default(),
            has_open_bills,
        };
        let mut ranks: BinaryHeap<_> = firsts
            .map(|(key, first, last_served)| planner.rank(key, first, last_served))
            .collect();

        while let Some(Reverse(rank)) = ranks.pop() {
            let LaneRank { key, order, .. } = rank;
            let lane = &self.lanes[&key];
            let slot = lane.line[&order];
            let Some(wait) = planner.decide(slot, &self.waiters[slot]) else {
                let next = lane.line.range(order + 1..).next();
                let spent = planner.plan.spent;
                ranks.extend(next.map(|(_, slot)| planner.rank(key, &self.waiters[*slot], spent)));
                continue;
            };
            planner.claim(rank, &wait);
            // The lane is blocked, but a call further back whose `max_wait` runs out cannot be left waiting.
            for &(deadline, later) in lane.deadlines.iter().filter(|(_, later)| *later >= order) {
                let slot = lane.line[&later];
                if !planner.decide_if_due(slot, &self.waiters[slot], &wait) {
                    planner.plan.next = planner.plan.next.min(deadline);
                    break;
                }
            }
        }
        planner.plan
    }
}

/// A plan in the making.
struct Planner<'a> {
    plan: Plan,
    state: &'a mut State,
    rules: &'a Rules,
    now: Now,
    /// How many more calls may be admitted.
    max_admitted: u32,
    claimed: Claimed,
    /// Some caller still has the means to correct a cost.
    has_open_bills: bool,
    /// Some of the calls have a count for each key. In order of arrival, the last key would begin to spend its count
    /// only when all others had finished, so the lanes take turns instead.
    takes_turns: bool,
}

impl Planner<'_> {
    fn rank(&self, key: LaneKey, first: &Waiter, last_served: u64) -> Reverse<LaneRank> {
        let state = &*self.state;
        let standing = state.standing(&first.call, self.rules, self.now.time());
        let cost = standing.requests;
        let passed = self.plan.spent.wrapping_sub(last_served);

        let has_let_enough_pass = passed >= cost.max(1) * PASSING_FACTOR;
        Reverse(LaneRank {
            scout_refusals: state
                .is_scouting()
                .then(|| (state.is_poor_scout(first.call.route.id), key.scout_refusals)),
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
        let decision = match self.state.check(&waiter.call, self.rules, self.now.time()) {
            Err(denial) => Err(Failure::Denied(denial)),
            Ok(wait)
                if wait.is_over()
                    && self.claimed.against(&wait).is_none()
                    && self.max_admitted > 0 =>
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
        let wait = if first.rests_on_untested_guesses() && waiter.deadline <= self.now.local {
            // Calls that were admitted at their deadlines just now may have spent what the facts allowed.
            self.state.check(&waiter.call, self.rules, self.now.time())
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
        let is_overdue = waiter.deadline <= self.now.local;
        let is_only_guessed =
            wait.rests_on_untested_guesses() && self.claimed.against(wait) != Some(Grounds::Sure);
        if is_overdue && is_only_guessed && self.max_admitted > 0 {
            return Some(Ok(self.admit(waiter)));
        }
        let is_known = !wait.is_over() && wait.until != Time::NEVER;
        let needs = is_known.then(|| wait.until - self.now.time());
        let may_be_corrected = wait.rests_on_estimates && self.has_open_bills;
        let is_hopeless = waiter.deadline < self.now.to_local(wait.at_least) && !may_be_corrected;
        (is_overdue || is_hopeless).then_some(Err(Failure::WaitTooLong { needs }))
    }

    fn admit(&mut self, waiter: &Waiter) -> Ticket {
        self.max_admitted -= 1;
        let cost = self
            .state
            .standing(&waiter.call, self.rules, self.now.time())
            .requests;
        self.plan.spent = self.plan.spent.wrapping_add(cost.max(1));
        self.state
            .on_send(&waiter.call, self.rules, self.now.time())
    }

    /// Records what a lane's first call lacks, which later calls then wait behind.
    fn claim(&mut self, rank: LaneRank, wait: &Wait) {
        let (until, at_least) = (
            self.now.to_local(wait.until),
            self.now.to_local(wait.at_least),
        );
        if self.claimed.against(wait).is_none() {
            self.plan.at_least = self.plan.at_least.min(at_least);
        }
        if !wait.is_over() {
            self.plan.next = self.plan.next.min(until);
        }
        self.claimed.add(wait);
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
