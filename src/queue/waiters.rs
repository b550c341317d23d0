//! The waiting calls, the lines that they are parked in, and which line is to be looked at next.

use std::collections::BTreeSet;

use foldhash::HashMap;
use slab::Slab;
use smallvec::SmallVec;

use super::{
    kinds::{Kind, KindKey, Kinds},
    line::{Blocked, DueKey, Line, Status},
    turns::{Turn, Turns},
};
use crate::{
    base::Time,
    model::{Ahead, Call, Failure, Part, Permit, Resource, Scope, Wait},
};

/// See [`Queue::hurried_for`].
const MAX_LOOK_BEYOND_LINE: usize = 64;

/// Names a call from when it joins the queue until it is removed.
pub(crate) type WaiterId = usize;

/// A permit is large, and most waiters have none.
pub(crate) type Decision = Result<Box<Permit>, Failure>;

#[derive(Debug)]
struct Waiter {
    call: Call,
    deadline: Time,
    /// `None` unless it waits for the rules.
    kind: Option<KindKey>,
    parked: Option<(Resource, Turn)>,
    /// The lines that it came from, and that [follow](Status::Following) it.
    followers: SmallVec<[Resource; 1]>,
    decision: Option<Decision>,
}

#[derive(Debug, Default)]
pub(crate) struct Queue {
    waiters: Slab<Waiter>,
    lines: HashMap<Resource, Box<Line>>,
    due: BTreeSet<DueKey>,
    timers: BTreeSet<(Time, Resource)>,
    deadlines: BTreeSet<(Time, WaiterId)>,
    kinds: HashMap<Scope, Kinds>,
    admissions: u64,
    /// The waiters that have a decision, and those of them that the driver has not been told of.
    decided: usize,
    untold: Vec<WaiterId>,
}

/// Coming and going.
impl Queue {
    /// The calls that have no decision yet.
    pub fn len(&self) -> usize {
        self.waiters.len() - self.decided
    }

    pub fn is_unused(&self) -> bool {
        self.waiters.is_empty()
    }

    pub fn has_calls_in(&self, scope: Scope) -> bool {
        self.kinds.contains_key(&scope)
    }

    pub fn call(&self, id: WaiterId) -> &Call {
        &self.waiters[id].call
    }

    #[cfg(feature = "redis")]
    pub fn on_deferred(&mut self, id: WaiterId, part: Part) {
        self.waiters[id].call.history.deferred_on = Some(part);
    }

    pub fn deadline(&self, id: WaiterId) -> Time {
        self.waiters[id].deadline
    }

    /// Whether the call waits for the rules, and not for a store or to be removed.
    pub fn is_waiting(&self, id: WaiterId) -> bool {
        self.waiters
            .get(id)
            .is_some_and(|waiter| waiter.kind.is_some())
    }

    pub fn is_decided(&self, id: WaiterId) -> bool {
        self.waiters[id].decision.is_some()
    }

    /// Adds a call, which must then be [enlisted](Queue::enlist).
    pub fn insert(&mut self, call: Call, deadline: Time) -> WaiterId {
        self.waiters.insert(Waiter {
            call,
            deadline,
            kind: None,
            parked: None,
            followers: SmallVec::new(),
            decision: None,
        })
    }

    /// The call waits for the rules, and must now be parked or decided.
    pub fn enlist(&mut self, id: WaiterId, tells_owners_apart: bool) {
        let waiter = &mut self.waiters[id];
        let kinds = self.kinds.entry(waiter.call.scope).or_default();
        waiter.kind = Some(kinds.insert(&waiter.call, id, tells_owners_apart));
        if waiter.deadline != Time::NEVER {
            self.deadlines.insert((waiter.deadline, id));
        }
    }

    /// The call no longer waits for the rules.
    pub fn withdraw(&mut self, id: WaiterId) {
        self.unpark(id);
        for line in std::mem::take(&mut self.waiters[id].followers) {
            self.make_due(line);
        }
        let waiter = &mut self.waiters[id];
        self.deadlines.remove(&(waiter.deadline, id));
        if let Some((key, kinds)) = waiter
            .kind
            .take()
            .zip(self.kinds.get_mut(&waiter.call.scope))
        {
            kinds.remove(key, &waiter.call);
            if kinds.0.is_empty() {
                self.kinds.remove(&waiter.call.scope);
            }
        }
    }

    pub fn decide(&mut self, id: WaiterId, decision: Decision) {
        self.withdraw(id);
        self.waiters[id].decision = Some(decision);
        self.decided += 1;
        self.untold.push(id);
    }

    /// Tells of each decision that has been made since this was last called.
    pub fn tell_decisions(&mut self, mut tell: impl FnMut(&Call, &Decision)) {
        let waiters = self.untold.drain(..).filter_map(|id| self.waiters.get(id));
        for waiter in waiters {
            waiter
                .decision
                .iter()
                .for_each(|decision| tell(&waiter.call, decision));
        }
    }

    /// Returns the call's decision, if it has one.
    pub fn remove(&mut self, id: WaiterId) -> Option<Decision> {
        self.withdraw(id);
        self.untold.retain(|untold| *untold != id);
        let decision = self.waiters.remove(id).decision;
        self.decided -= usize::from(decision.is_some());
        decision
    }

    /// Changes every call that waits for the rules, and returns them in their order. They are then in no line.
    pub fn unpark_all(&mut self, change: impl Fn(&mut Call)) -> Vec<WaiterId> {
        let mut all = Vec::from_iter(
            self.waiters
                .iter()
                .map(|(id, _)| id)
                .filter(|id| self.is_waiting(*id)),
        );
        all.sort_unstable_by_key(|id| self.call(*id).history.order);
        for &id in &all {
            self.unpark(id);
            self.waiters[id].followers.clear();
            change(&mut self.waiters[id].call);
        }
        all
    }
}

/// The lines.
impl Queue {
    fn set_status(&mut self, resource: Resource, status: Status) {
        let Some(line) = self.lines.get_mut(&resource) else {
            return;
        };
        match std::mem::replace(&mut line.status, status) {
            old if old == status => return,
            Status::Due(key) => self.due.remove(&key),
            Status::Blocked(until) => self.timers.remove(&(until, resource)),
            Status::Following(_) | Status::Unlisted => false,
        };
        match status {
            Status::Due(key) => self.due.insert(key),
            Status::Blocked(until) => self.timers.insert((until, resource)),
            Status::Following(_) | Status::Unlisted => false,
        };
    }

    fn make_due(&mut self, resource: Resource) {
        if let Some(line) = self.lines.get(&resource) {
            let is_bulk = line.turns.first().is_some_and(|(_, is_bulk)| is_bulk);
            self.set_status(resource, Status::Due((is_bulk, line.last_served, resource)));
        }
    }

    /// The thing has changed, so the call that lacks it is to be looked at.
    pub fn on_change(&mut self, resource: Resource) {
        let line = self.lines.get(&resource);
        if line.is_some_and(|line| !matches!(line.status, Status::Following(_))) {
            self.make_due(resource);
        }
    }

    fn first_in(&self, resource: Resource) -> Option<WaiterId> {
        Some(self.lines.get(&resource)?.turns.first()?.0)
    }

    /// Makes due one line whose time has come, and returns the scope of its first call.
    pub fn fire_timer(&mut self, now: Time) -> Option<Scope> {
        let &(_, resource) = self.timers.first().filter(|(until, _)| *until <= now)?;
        self.make_due(resource);
        Some(self.call(self.first_in(resource)?).scope)
    }

    /// The first call of the line that is to be looked at next. The line stays due until that call is parked or withdrawn.
    pub fn next_due(&self) -> Option<WaiterId> {
        self.first_in(self.due.first()?.2)
    }

    /// The waiting calls whose deadlines are at or before `time`.
    pub fn deadlines_through(&self, time: Time) -> impl Iterator<Item = WaiterId> {
        self.deadlines
            .range(..=(time, WaiterId::MAX))
            .map(|(_, id)| *id)
    }

    /// Some waiting calls that surely need `resource`, and whose deadlines are at or before `time`. Where far more calls have such
    /// deadlines than wait in its line, as with many keys, only that line is looked through.
    pub fn hurried_for(&self, resource: Resource, time: Time) -> Vec<WaiterId> {
        let Some(line) = self.lines.get(&resource) else {
            return Vec::new();
        };
        let in_line = line.turns.slots();
        match self
            .deadlines_through(time)
            .nth(in_line.len() + MAX_LOOK_BEYOND_LINE)
        {
            Some(_) => in_line.filter(|id| self.deadline(*id) <= time).collect(),
            None => self
                .deadlines_through(time)
                .filter(|id| self.needs(*id, resource))
                .collect(),
        }
    }

    /// When a line's time or a call's deadline comes next.
    pub fn next_wake(&self) -> Time {
        if !self.due.is_empty() {
            return Time::PAST;
        }
        let timer = self.timers.first().map_or(Time::NEVER, |(until, _)| *until);
        self.deadlines
            .first()
            .map_or(timer, |(deadline, _)| timer.min(*deadline))
    }

    fn turn(&self, id: WaiterId, part: Part, cost: i64) -> Turn {
        Turn::of(self.call(id), part, cost)
    }

    fn unpark(&mut self, id: WaiterId) {
        let Some((resource, turn)) = self.waiters[id].parked.take() else {
            return;
        };
        let was_first = self.first_in(resource) == Some(id);
        let Some(line) = self.lines.get_mut(&resource) else {
            return;
        };
        line.turns.remove(turn);
        if line.turns.is_empty() {
            self.set_status(resource, Status::Unlisted);
            self.lines.remove(&resource);
        } else if was_first {
            self.on_change(resource);
        }
    }

    /// Parks the call on `part`. It lacks that by the rules' `wait`, or if the wait is over, it must let others there go first.
    /// Returns whether the line is now sure to be blocked for longer than before.
    pub fn park(&mut self, id: WaiterId, part: Part, wait: &Wait) -> bool {
        let (scope, from) = (
            self.call(id).scope,
            self.waiters[id].parked.map(|(from, _)| from),
        );
        let followers = self.followers_to_join(id, part, wait);
        let (part, joins_followers) = (followers.unwrap_or(part), followers.is_some());
        let resource = part.of(scope);
        let cost = wait
            .draws()
            .find(|(drawn, _)| *drawn == part)
            .map_or(1, |(_, cost)| cost);
        let (turn, was_first) = (
            self.turn(id, part, cost),
            self.first_in(resource) == Some(id),
        );
        let has_moved = from != Some(resource);
        if has_moved {
            self.move_to(id, resource, turn, wait);
        }
        let is_first = self.first_in(resource) == Some(id);
        let (Some(line), Some((_, parked))) =
            (self.lines.get_mut(&resource), &mut self.waiters[id].parked)
        else {
            return false;
        };
        if parked.cost != turn.cost {
            line.turns.set_cost(parked, turn.cost);
        }
        // A new cost can take the call's first place from it.
        let stays_first = is_first && line.turns.first().is_some_and(|(first, _)| first == id);
        if stays_first && !wait.is_over() && !joins_followers {
            // The first call's wait is the whole line's.
            let before = std::mem::replace(&mut line.blocked, Blocked::of(wait));
            self.set_status(resource, Status::Blocked(wait.until));
            return has_moved || wait.at_least > before.at_least;
        }
        // A line that a call has just joined follows no other, so lines cannot follow each other in a circle.
        let stops_following =
            has_moved && matches!(line.status, Status::Following(_)) && !joins_followers;
        if was_first || is_first || stops_following {
            self.make_due(resource);
        }
        false
    }

    /// A line that follows the line of `part`, and whose thing the call needs too. The call takes its turns there, or it would
    /// get as many as all those followers together.
    fn followers_to_join(&self, id: WaiterId, part: Part, wait: &Wait) -> Option<Part> {
        let Waiter {
            call,
            parked,
            followers,
            ..
        } = &self.waiters[id];
        let lacked = part.of(call.scope);
        let leads = parked.is_some_and(|(own, _)| own == lacked || self.first_in(own) == Some(id))
            || !followers.is_empty();
        let follows = |other: &Part| {
            let line = self.lines.get(&other.of(call.scope));
            line.is_some_and(|line| line.status == Status::Following(lacked))
        };
        wait.draws()
            .map(|(other, _)| other)
            .find(follows)
            .filter(|_| !leads)
    }

    /// Whether the line of `follower` should stay together while its first call waits for `lacked`. The line of a whole scope or
    /// host has calls of every kind, so it does that only where they could otherwise be sent back and forth.
    fn should_follow(&self, follower: Resource, lacked: Resource) -> bool {
        let all_need = |line, need| {
            self.lines
                .get(&line)
                .map(|line| line.common_needs.contains(&need))
        };
        let is_wide = matches!(follower.part, Part::Host | Part::Scope);
        follower != lacked
            && all_need(follower, lacked) == Some(true)
            && (!is_wide || all_need(lacked, follower) == Some(false))
    }

    fn move_to(&mut self, id: WaiterId, resource: Resource, turn: Turn, wait: &Wait) {
        let (scope, from) = (
            self.call(id).scope,
            self.waiters[id].parked.map(|(from, _)| from),
        );
        let led = from.filter(|from| self.first_in(*from) == Some(id));
        self.unpark(id);
        for follower in std::mem::take(&mut self.waiters[id].followers)
            .into_iter()
            .chain(led)
        {
            if self.should_follow(follower, resource) {
                self.lines
                    .entry(follower)
                    .and_modify(|line| line.blocked = Blocked::of(wait));
                self.set_status(follower, Status::Following(resource));
                self.waiters[id].followers.push(follower);
            } else {
                self.make_due(follower);
            }
        }
        let is_sure = |part: &Part| !(wait.is_in_doubt && matches!(part, Part::Quota(_)));
        let needs = || {
            wait.draws()
                .map(|(part, _)| part)
                .filter(is_sure)
                .map(|part| part.of(scope))
        };
        let line = self.lines.entry(resource).or_insert_with(|| {
            Box::new(Line {
                turns: Turns::default(),
                common_needs: needs().collect(),
                status: Status::Unlisted,
                blocked: Blocked::of(wait),
                last_served: self.admissions,
            })
        });
        line.common_needs
            .retain(|common| needs().any(|need| need == *common));
        line.turns.insert(turn, id);
        self.waiters[id].parked = Some((resource, turn));
    }

    /// A part that the call draws on and for which other calls come first, and whether those surely lack it.
    pub fn must_yield(&self, id: WaiterId, wait: &Wait) -> Option<(Part, bool)> {
        let (scope, parked) = (self.call(id).scope, self.waiters[id].parked);
        let ahead = wait.draws().filter_map(|(part, cost)| {
            let (resource, turn) = (part.of(scope), self.turn(id, part, cost));
            let line = self.lines.get(&resource)?;
            let is_behind = match line.status {
                _ if parked.is_some_and(|(own, _)| own == resource) => {
                    self.first_in(resource) != Some(id)
                }
                Status::Blocked(_) => !line.turns.would_be_first(turn),
                Status::Due(_) => line.turns.has_precedence_over(turn),
                Status::Following(_) | Status::Unlisted => false,
            };
            is_behind.then_some((part, line.blocked.is_sure))
        });
        // It stays where it is if it can.
        ahead.max_by_key(|(part, is_sure)| {
            (
                *is_sure,
                parked.is_some_and(|(own, _)| own == part.of(scope)),
            )
        })
    }

    /// The call is admitted. Its flow has had a turn at all that it draws on.
    pub fn take_turn(&mut self, id: WaiterId, wait: &Wait) {
        self.admissions += 1;
        for (part, cost) in wait.draws() {
            let (resource, turn) = (part.of(self.call(id).scope), self.turn(id, part, cost));
            if let Some(line) = self.lines.get_mut(&resource) {
                line.last_served = self.admissions;
                line.turns.charge(turn);
                self.on_change(resource);
            }
        }
        self.waiters[id].call.history.has_had_turn = true;
        self.withdraw(id);
    }

    /// Whether the call surely needs this, as far as its line tells.
    fn needs(&self, id: WaiterId, resource: Resource) -> bool {
        let line = self.waiters[id]
            .parked
            .and_then(|(own, _)| self.lines.get(&own));
        line.is_some_and(|line| line.common_needs.contains(&resource))
    }

    /// Why the call's line does not move.
    pub fn blocked(&self, id: WaiterId) -> Option<Blocked> {
        Some(self.lines.get(&self.waiters[id].parked?.0)?.blocked)
    }

    /// About how much the calls that are parked on this take before `call` has its turn, or with `None` in all.
    pub fn cost_ahead(&self, resource: Resource, call: Option<&Call>) -> i64 {
        let line = self.lines.get(&resource);
        line.map_or(0, |line| {
            let turn = call.map(|call| Turn::of(call, resource.part, 0));
            line.turns.cost_ahead_of(
                turn,
                call.is_some_and(|call| call.history.arrived.is_some()),
            )
        })
    }
}

/// The kinds of call in a scope.
impl Queue {
    /// The first and the last call of each kind, and how many it has.
    pub fn kinds(&self, scope: Scope) -> impl Iterator<Item = (WaiterId, WaiterId, usize)> {
        let kinds = self
            .kinds
            .get(&scope)
            .into_iter()
            .flat_map(|kinds| kinds.0.values());
        kinds.filter_map(|kind| {
            let (first, last) = kind
                .calls
                .first_key_value()
                .zip(kind.calls.last_key_value())?;
            Some((*first.1, *last.1, kind.calls.len()))
        })
    }

    /// The call that comes after this one in its kind, and how many the kind has.
    pub fn next_of_kind(&self, id: WaiterId) -> (Option<WaiterId>, usize) {
        let waiter = &self.waiters[id];
        let kind = waiter
            .kind
            .and_then(|key| self.kinds.get(&waiter.call.scope)?.0.get(&key));
        kind.map_or((None, 0), |kind| {
            let next = kind.calls.range(waiter.call.history.order + 1..).next();
            (next.map(|(_, id)| *id), kind.calls.len())
        })
    }

    /// The calls of the scope that go before `call`, or with `None` all its normal calls. Each other flow has as many turns
    /// meanwhile as the call's own.
    pub fn ahead_of(&self, scope: Scope, call: Option<&Call>) -> Vec<Ahead> {
        let is_bulk = call.is_some_and(|call| call.bulk);
        let kinds = self
            .kinds
            .get(&scope)
            .into_iter()
            .flat_map(|kinds| &kinds.0);
        let kinds = kinds.filter(|(key, _)| is_bulk || !key.is_bulk);
        let kinds = kinds.filter_map(|(_, kind)| Some((*kind.calls.first_key_value()?.1, kind)));
        let own_before = |first: WaiterId, kind: &Kind| {
            let call = call.filter(|call| {
                (call.bulk, call.flow().id) == (self.call(first).bulk, self.call(first).flow().id)
            })?;
            Some(match call.history.arrived {
                Some(_) => kind.calls_before(call.history.order),
                None => kind.calls.len(),
            })
        };
        let turns = 1 + kinds
            .clone()
            .filter_map(|(first, kind)| own_before(first, kind))
            .sum::<usize>();
        let keys = |id| (&self.call(id).limit_keys, self.call(id).route.owner);
        let ahead = kinds.map(|(first, kind)| {
            let last = kind.calls.last_key_value().map_or(first, |(_, last)| *last);
            let is_one_flow = self.call(first).flow().id == self.call(last).flow().id;
            let takes_turns = call.is_some() && self.call(first).bulk == is_bulk && is_one_flow;
            let of_other_flow = kind
                .calls
                .len()
                .min(if takes_turns { turns } else { usize::MAX });
            Ahead {
                call: Call {
                    costs: kind.average_costs(),
                    ..self.call(first).clone()
                },
                calls: own_before(first, kind).unwrap_or(of_other_flow),
                reason: self.blocked(first).map(|blocked| blocked.reason),
                is_alike: keys(first) == keys(last),
            }
        });
        ahead.collect()
    }
}
