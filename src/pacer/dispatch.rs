//! Lets the waiting calls go: asks the rules about the first of each line that is due, and admits, fails or parks it.

use smallvec::SmallVec;

use super::host::Pacer;
use crate::{
    base::Time,
    model::{Call, Failure, Part, Reason, Scope, Wait},
    queue::{Queue, WaiterId},
};

/// Calls that are in doubt go before the others of their scope, but only so many in a row. Endless new routes would otherwise
/// keep the rest waiting for ever.
const MAX_JUMPS: u8 = 8;

impl Pacer {
    /// Decides on every waiting call whose time has come or whose circumstances have changed.
    #[inline]
    pub fn advance(&mut self, now: Time) {
        if let Some(mut queue) = self.queue.take() {
            self.run(&mut queue, now);
            self.queue = Some(queue);
        }
    }

    fn run(&mut self, queue: &mut Queue, now: Time) {
        while let Some(scope) = queue.fire_timer(now) {
            self.changed.push(scope);
        }
        let mut changed = std::mem::take(&mut self.changed);
        changed.sort_unstable();
        changed.dedup();
        for &scope in &changed {
            for (first, _, calls) in queue.kinds(scope) {
                self.note_demand(queue.call(first), calls, now);
            }
        }
        self.serve_lines(queue, now);
        for scope in changed.drain(..) {
            self.look_over(queue, scope, now);
        }
        self.changed = changed;
        loop {
            let Some(overdue) = queue.deadlines_through(now).next() else {
                break;
            };
            self.try_waiter(queue, overdue, now);
            self.serve_lines(queue, now);
        }
    }

    fn serve_lines(&mut self, queue: &mut Queue, now: Time) {
        while let Some(first) = queue.next_due() {
            match self.better_first(queue, first, now) {
                Some((other, wait)) => self.admit(queue, other, &wait, now),
                None => self.try_waiter(queue, first, now),
            }
        }
    }

    /// An answer may show that calls do not need what they are parked on. So the first call of each kind is decided again, and
    /// if it goes or fails, so is the next.
    fn look_over(&mut self, queue: &mut Queue, scope: Scope, now: Time) {
        let firsts: SmallVec<[_; 4]> = queue.kinds(scope).map(|(first, ..)| first).collect();
        for first in firsts {
            let mut next = Some(first).filter(|first| queue.is_waiting(*first));
            while let Some(id) = next {
                let (after, _) = queue.next_of_kind(id);
                self.try_waiter(queue, id, now);
                self.serve_lines(queue, now);
                next = after.filter(|after| !queue.is_waiting(id) && queue.is_waiting(*after));
            }
        }
    }

    /// A call of the same scope that can go now, and should go before `first` because its answer will tell more. That is the
    /// best scout after a hold, or else a call that is in doubt.
    fn better_first(&self, queue: &Queue, first: WaiterId, now: Time) -> Option<(WaiterId, Wait)> {
        let (state, call) = (&self.state, queue.call(first));
        let may_go = |id: WaiterId| {
            let wait = state
                .decide(queue.call(id), now)
                .ok()
                .filter(Wait::is_over)?;
            (!self.must_wait_to_ask()).then_some((id, wait))
        };
        if state.scout_rank(call).is_some() && state.held_until(call.scope) <= now {
            let ends = queue
                .kinds(call.scope)
                .flat_map(|(first, last, _)| [first, last]);
            let mut scouts = Vec::from_iter(ends.map(|id| (state.scout_rank(queue.call(id)), id)));
            scouts.sort_unstable();
            return scouts.into_iter().find_map(|(_, id)| may_go(id));
        }
        let firsts = queue.kinds(call.scope).map(|(first, ..)| first);
        let in_doubt = firsts.filter(|id| {
            let other = queue.call(*id);
            self.jumps < MAX_JUMPS
                && other.bulk <= call.bulk
                && state.scopes.get(call.scope).budget.is_in_doubt(other, now)
        });
        let mut in_doubt: SmallVec<[_; 4]> = in_doubt.collect();
        in_doubt.sort_unstable_by_key(|id| (queue.call(*id).bulk, queue.call(*id).history.order));
        in_doubt.into_iter().find_map(may_go)
    }

    /// Admits the call, fails it, or parks it on what it lacks.
    pub(super) fn try_waiter(&mut self, queue: &mut Queue, id: WaiterId, now: Time) {
        let Some((part, wait)) = self.judge(queue, id, now) else {
            return;
        };
        let resource = part.of(queue.call(id).scope);
        if !queue.park(id, part, &wait) || wait.at_least <= now {
            return;
        }
        // The calls behind it that cannot wait for as long fail now, and not at their deadlines.
        let hurried = queue.hurried_for(resource, wait.at_least.shifted(-1));
        for other in hurried.into_iter().filter(|other| *other != id) {
            if let Some((part, wait)) = self.judge(queue, other, now) {
                queue.park(other, part, &wait);
            }
        }
    }

    /// Admits or fails the call if it can, and otherwise returns what it is to be parked on.
    fn judge(&mut self, queue: &mut Queue, id: WaiterId, now: Time) -> Option<(Part, Wait)> {
        let deadline = queue.deadline(id);
        let mut wait = match self.state.decide(queue.call(id), now) {
            _ if self.lacks_required_store() => {
                return self.fail(queue, id, Failure::StoreUnavailable, now);
            }
            Err(denial) => return self.fail(queue, id, Failure::Denied(denial), now),
            Ok(wait) => wait,
        };
        if wait.is_over() && self.must_wait_to_ask() {
            wait.untested(Time::NEVER, Reason::Queue, Part::Store);
        }
        let is_overdue = deadline <= now;
        let ahead = (wait.is_over() || is_overdue)
            .then(|| queue.must_yield(id, &wait))
            .flatten();
        // If the layer is only guessing that a call must wait, it sends the call at its deadline instead of failing it.
        let is_only_guessed =
            wait.rests_on_untested_guesses() && ahead.is_none_or(|(_, is_sure)| !is_sure);
        if wait.is_over() && ahead.is_none() || is_overdue && is_only_guessed {
            self.admit(queue, id, &wait, now);
            return None;
        }
        let may_be_corrected = wait.rests_on_estimates && self.open_reservations > 0;
        if is_overdue || deadline < wait.at_least && !may_be_corrected {
            let is_known = !wait.is_over() && wait.until != Time::NEVER;
            let needs = is_known.then(|| wait.until.max(wait.at_least) - now);
            return self.fail(queue, id, Failure::WaitTooLong { needs }, now);
        }
        Some((ahead.map_or(wait.lacks, |(part, _)| part), wait))
    }

    fn admit(&mut self, queue: &mut Queue, id: WaiterId, wait: &Wait, now: Time) {
        self.jumps = if wait.is_in_doubt {
            self.jumps.saturating_add(1)
        } else {
            0
        };
        let mut permit = None;
        self.state.charge(queue.call(id), &mut permit, now);
        queue.take_turn(id, wait);
        if let Some(permit) = permit
            .map(Box::new)
            .and_then(|permit| self.ask_store(queue, id, permit, now))
        {
            queue.decide(id, Ok(permit));
        }
    }

    fn fail<T>(
        &mut self,
        queue: &mut Queue,
        id: WaiterId,
        failure: Failure,
        now: Time,
    ) -> Option<T> {
        if !self.ask_store_before_failing(queue, id, now) {
            queue.decide(id, Err(failure));
        }
        None
    }

    /// This many calls like `call` wait, which tells its quotas whether they are too small for the demand.
    fn note_demand(&mut self, call: &Call, calls: usize, now: Time) {
        // Bulk calls never reach the end of a quota, and calls that several endpoints can take need only a share of each.
        if !call.bulk {
            let parts = self.state.parts(call.scope, now);
            let share = calls.div_ceil(1 + call.history.alternatives);
            (parts.scope.budget).on_waiting(call, share, parts.step.with(&parts.scope.timing));
        }
    }

    pub(super) fn join_queue(
        &mut self,
        call: &Call,
        deadline: Time,
        is_new: bool,
        now: Time,
    ) -> WaiterId {
        let mut queue = self.queue.take().unwrap_or_default();
        if is_new {
            self.run(&mut queue, now);
        }
        let id = queue.insert(call.clone(), deadline);
        self.enlist(&mut queue, id, now);
        let limit = self.state.rules.max_queued;
        if is_new && queue.is_waiting(id) && queue.len() > limit {
            queue.decide(id, Err(Failure::QueueFull { limit }));
        }
        self.serve_lines(&mut queue, now);
        self.queue = Some(queue);
        id
    }

    /// Has a call in the queue wait for the rules, and asks them about it.
    pub(super) fn enlist(&mut self, queue: &mut Queue, id: WaiterId, now: Time) {
        let (call, scope) = (queue.call(id), self.state.scopes.get(queue.call(id).scope));
        let is_answered = !scope.hold.is_scouting();
        let tells_owners_apart = !call.route.has_declared_owner()
            && !scope.budget.treats_owners_alike(&call.route, is_answered);
        queue.enlist(id, tells_owners_apart);
        self.try_waiter(queue, id, now);
        if queue.is_waiting(id) {
            self.note_demand(queue.call(id), queue.next_of_kind(id).1, now);
        }
    }

    /// Makes a change to every waiting call, and decides on each again in their order.
    pub(super) fn decide_all_again(&mut self, now: Time, change: impl Fn(&mut Call)) {
        let Some(mut queue) = self.queue.take() else {
            return;
        };
        let mut all = queue.unpark_all(change);
        all.sort_by_key(|id| queue.call(*id).bulk);
        for id in all {
            // An earlier call may have found it hopeless.
            if queue.is_waiting(id) {
                self.try_waiter(&mut queue, id, now);
            }
        }
        self.queue = Some(queue);
    }
}
