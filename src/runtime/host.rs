//! One host's state and queue behind a lock, and the steps that change them.

use std::{
    sync::{
        Arc, Mutex, MutexGuard,
        atomic::{AtomicU32, Ordering},
    },
    task::Waker,
    time::Duration,
};

use arc_swap::{ArcSwap, Guard};

use super::{
    Clock, Reach, Sharing,
    lapse::{Holders, Watch},
    queue::{Asking, Plan, Queue, Wakers},
};
use crate::{
    HoldCovers, Policy,
    base::Time,
    limits::Reservation,
    lock,
    model::{Answer, Call, Costs, Denial, Ending, Permit},
    pacer::{Refusal, RetryBudget, State},
    policy::Scope,
    runtime::metrics::Metrics,
};

/// A host, or one scope of it.
#[derive(Debug)]
pub(crate) struct Host {
    pub name: Arc<str>,
    pub scope: Option<Scope>,
    /// It is replaced only while the host is locked.
    policy: ArcSwap<Policy>,
    /// How often that has happened. A call that was read under an earlier policy is read again before it leaves.
    revision: AtomicU32,
    pub clock: Clock,
    /// For a scope, the unscoped entry. It keeps the hold that covers every scope.
    pub(super) parent: Option<Arc<Host>>,
    pub metrics: Metrics,
    pub(super) inner: Mutex<Inner>,
}

#[derive(Debug)]
pub(super) struct Inner {
    /// The same as the host's, which is quicker to read from here once the lock is held.
    pub(super) policy: Arc<Policy>,
    pub(super) state: State,
    pub(super) queue: Queue,
    /// When the queue needs a new plan.
    pub(super) next_plan: Time,
    /// The waiter whose timer is set for that, and the time that it is set for.
    pub(super) timekeeper: Option<(usize, Time)>,
    pub(super) next_order: u64,
    pub(super) last_used: Time,
    /// The latest reading of the clock.
    latest: Time,
    /// Long waits are warned of once a minute.
    pub(super) next_warning: Time,
    pub(super) totals: Totals,
    /// The answered calls whose cost can still be corrected.
    pub(super) open_reservations: u32,
    /// Only that of a whole host is used, for all its scopes.
    retry_budget: RetryBudget,
    /// The hold that stood when a new policy first split the host into scopes. It binds each of them.
    hold_before_scopes: Time,
    pub(super) holders: Holders,
    pub(super) sharing: Option<Box<dyn Sharing>>,
}

/// This process's own figures.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Totals {
    pub in_flight: u32,
    pub sent: u64,
    pub refused: u64,
    pub waited: Duration,
}

impl Totals {
    /// Takes over the figures of a scope that is being forgotten.
    pub fn absorb(&mut self, other: Totals) {
        self.sent += other.sent;
        self.refused += other.refused;
        self.waited = self.waited.saturating_add(other.waited);
    }
}

impl Inner {
    fn new(policy: Arc<Policy>, now: Time) -> Inner {
        Inner {
            policy,
            state: State::new(fastrand::u32(..)),
            queue: Queue::default(),
            next_plan: Time::NEVER,
            timekeeper: None,
            next_order: 0,
            last_used: now,
            latest: now,
            next_warning: Time::PAST,
            totals: Totals::default(),
            open_reservations: 0,
            retry_budget: RetryBudget::default(),
            hold_before_scopes: Time::PAST,
            holders: Holders::default(),
            sharing: None,
        }
    }
}

/// A locked host. Waiters are woken once the lock is released.
pub(crate) struct Locked<'a> {
    pub host: &'a Arc<Host>,
    pub now: Time,
    pub(super) inner: MutexGuard<'a, Inner>,
    // Fields drop in order, so this comes after the guard.
    pub(super) wakes: WakeOnDrop,
}

pub(super) struct WakeOnDrop(pub Wakers);

impl Drop for WakeOnDrop {
    #[inline]
    fn drop(&mut self) {
        if !self.0.is_empty() {
            self.0.drain(..).for_each(Waker::wake);
        }
    }
}

impl Host {
    pub(super) fn new(
        name: Arc<str>,
        scope: Option<Scope>,
        parent: Option<Arc<Host>>,
        policy: Arc<Policy>,
        clock: Clock,
        metrics: Metrics,
    ) -> Host {
        Host {
            name,
            scope,
            policy: ArcSwap::new(policy.clone()),
            revision: AtomicU32::new(0),
            clock,
            parent,
            metrics,
            inner: Mutex::new(Inner::new(policy, clock.now())),
        }
    }

    pub fn policy(&self) -> Guard<Arc<Policy>> {
        self.policy.load()
    }

    /// Read this before the policy, so that a change between the two counts as a later one.
    pub fn revision(&self) -> u32 {
        self.revision.load(Ordering::Acquire)
    }

    pub fn lock(self: &Arc<Self>) -> Locked<'_> {
        // The clock is read first, to keep the lock short. Time still never runs backwards under it.
        let read = self.clock.now();
        let mut inner = lock(&self.inner);
        inner.latest = inner.latest.max(read);
        let now = inner.latest;
        let mut locked = Locked {
            host: self,
            now,
            inner,
            wakes: WakeOnDrop(Wakers::new()),
        };
        // A store passes holds between scopes itself, and knows when they were reset.
        if let Some(parent) = self
            .parent
            .as_ref()
            .filter(|_| self.shares_holds() && !locked.is_following())
        {
            let until = parent.lock().held_until();
            if until > locked.held_until() {
                locked.hold_until(until);
            }
        }
        locked
    }

    /// Changes the budget for retries after errors, which all scopes of a host share.
    pub fn with_retry_budget<T>(&self, change: impl FnOnce(&mut RetryBudget) -> T) -> T {
        let whole = self.parent.as_deref().unwrap_or(self);
        change(&mut lock(&whole.inner).retry_budget)
    }

    /// Whether its holds are the whole host's.
    pub fn shares_holds(&self) -> bool {
        self.scope.is_none() || self.policy().hold_covers != HoldCovers::Scope
    }

    /// Whether it is the entry that the calls of all scopes pass as well as their own.
    pub fn is_common(&self) -> bool {
        self.scope == Some(Scope::COMMON)
    }
}

impl Locked<'_> {
    pub fn held_until(&self) -> Time {
        self.inner.state.held_until()
    }

    pub fn hold_until(&mut self, until: Time) {
        self.inner.last_used = self.now;
        self.inner.state.hold_until(until, self.now);
    }

    /// The host's robots.txt asks for this time between calls.
    pub fn ask_for_gap(&mut self, gap: Duration) {
        if self.inner.state.ask_for_gap(gap) {
            self.dispatch();
        }
    }

    /// Whether a call was in flight, waiting or answered at or after `time`.
    pub fn has_changed_since(&self, time: Time) -> bool {
        self.inner.last_used >= time
            || self.inner.totals.in_flight > 0
            || self.inner.queue.len() > 0
    }

    pub fn state(&self) -> &State {
        &self.inner.state
    }

    pub fn state_mut(&mut self) -> &mut State {
        &mut self.inner.state
    }

    /// `None` unless the host is shared through a store.
    pub(super) fn reach(&self) -> Option<Reach> {
        self.inner.sharing.as_ref().map(|sharing| sharing.reach())
    }

    /// Whether each call needs a store's leave as well as the rules'.
    pub(super) fn is_following(&self) -> bool {
        self.reach()
            .is_some_and(|reach| reach != Reach::Lost || self.inner.policy.require_store)
    }

    /// Whether nothing keeps a new call waiting.
    pub(super) fn may_skip_queue(&self, call: &Call) -> Result<bool, Denial> {
        let (rules, now) = (&self.inner.policy.rules, self.now);
        Ok(!self.is_following()
            && self.inner.state.check(call, rules, now)?.is_over()
            && self.inner.queue.len() == 0)
    }

    /// The permit is made in `slot`, because it is large.
    #[inline]
    pub(super) fn admit<'a>(
        &mut self,
        call: &Call,
        slot: &'a mut Option<Permit>,
        order: u64,
        watch: Option<&Arc<Watch>>,
    ) -> &'a Permit {
        let inner = &mut *self.inner;
        inner.totals.in_flight += 1;
        let permit = slot.insert(inner.state.next_permit(call, self.now));
        inner.state.charge(call, permit, &inner.policy.rules);
        if let Some(watch) = watch {
            inner.holders.insert(order, permit.clone(), watch.clone());
        }
        permit
    }

    /// Frees the places of calls that are no longer polled. Returns whether there were any.
    pub(super) fn free_lapsed_places(&mut self) -> bool {
        let lapsed = self.inner.holders.take_lapsed(self.now);
        for holder in &lapsed {
            let ending = if holder.has_left {
                Ending::Dropped
            } else {
                Ending::Unsent
            };
            self.on_no_answer(&holder.permit, ending);
        }
        !lapsed.is_empty()
    }

    /// Lets go whoever may, now that something has changed.
    pub fn dispatch(&mut self) {
        self.tell_store();
        self.regroup();
        let inner = &mut *self.inner;
        for (call, calls) in inner.queue.demand() {
            (inner.state).on_waiting(call, calls, &inner.policy.rules, self.now);
        }
        if self.is_following() {
            self.inner.next_plan = Time::NEVER;
        } else if self.inner.queue.len() > 0 {
            // In a mixed lane, a call that has come to the front may be in the way of those behind it.
            while self.admit_waiters() > 0 && self.inner.queue.has_mixed_lanes() && self.regroup() {
            }
            self.keep_time();
        }
        self.host
            .metrics
            .on_change(self.inner.queue.len(), &self.inner.state);
    }

    /// The queue, and the means to ask the rules about its calls.
    pub(super) fn queue_and_rules(&mut self) -> (&mut Queue, Asking<'_>) {
        let Inner {
            state,
            queue,
            policy,
            ..
        } = &mut *self.inner;
        (
            queue,
            Asking {
                state,
                rules: &policy.rules,
                now: self.now,
            },
        )
    }

    fn regroup(&mut self) -> bool {
        let (queue, ask) = self.queue_and_rules();
        queue.len() > 0 && queue.regroup(ask)
    }

    /// Plans the queue and acts on the plan. Returns how many calls it admitted.
    fn admit_waiters(&mut self) -> u32 {
        let inner = &mut *self.inner;
        let plan = inner.queue.plan(
            &mut inner.state,
            &inner.policy.rules,
            self.now,
            inner.open_reservations > 0,
        );
        let admitted = plan.admitted();
        self.inner.next_plan = plan.next;
        self.apply(plan);
        admitted
    }

    pub(super) fn apply(&mut self, plan: Plan) {
        let inner = &mut *self.inner;
        inner.totals.in_flight += plan.admitted();
        inner
            .queue
            .apply(plan, &mut inner.holders, &mut self.wakes.0);
    }

    /// Sees to it that some waiter's timer fires in time for the next plan.
    pub(super) fn keep_time(&mut self) {
        let inner = &mut *self.inner;
        let keeper = inner
            .timekeeper
            .filter(|(slot, _)| inner.queue.is_waiting(*slot));
        if keeper.is_some_and(|(_, set_for)| set_for <= inner.next_plan) {
            return;
        }
        let slot = keeper.map(|(slot, _)| slot).or_else(|| inner.queue.last());
        inner.timekeeper = slot.map(|slot| (slot, inner.next_plan));
        self.wakes
            .0
            .extend(slot.map(|slot| inner.queue.waker(slot).clone()));
    }

    /// Returns whether an admitted call may leave now. If not, its permit is given back.
    pub(super) fn on_departure(&mut self, permit: &mut Permit) -> bool {
        let (inner, now) = (&mut *self.inner, self.now);
        let may_leave = inner.state.on_departure(permit, &inner.policy.rules, now);
        if !may_leave {
            self.on_no_answer(permit, Ending::Unsent);
            // The call comes back at once, and must not find the last plan still standing.
            self.inner.next_plan = Time::PAST;
        }
        may_leave
    }

    pub(super) fn on_no_answer(&mut self, permit: &Permit, ending: Ending) {
        let inner = &mut *self.inner;
        inner.totals.in_flight -= 1;
        inner.totals.sent += u64::from(ending != Ending::Unsent);
        inner.last_used = self.now;
        inner
            .state
            .on_no_answer(permit, ending, &inner.policy.rules, self.now);
    }

    pub(super) fn on_answer(
        &mut self,
        call: &Call,
        permit: &Permit,
        answer: &Answer,
    ) -> Option<Refusal> {
        let (inner, now) = (&mut *self.inner, self.now);
        inner.totals.in_flight -= 1;
        inner.totals.sent += 1;
        inner.last_used = self.now;
        let refusal = inner
            .state
            .on_answer(call, permit, answer, &inner.policy.rules, now);
        refusal.inspect(|refusal| self.on_refusal(answer, refusal))
    }

    /// An answer to a call whose place had lapsed. It has been counted already, but a refusal still holds the host.
    pub(super) fn on_late_answer(
        &mut self,
        call: &Call,
        permit: &mut Permit,
        answer: &Answer,
    ) -> Option<Refusal> {
        permit.cancel();
        self.inner.totals.in_flight += 1;
        self.inner.totals.sent -= 1;
        self.on_answer(call, permit, answer)
    }

    /// An answer to a call that another host redirected here, beneath the layer.
    pub(super) fn on_redirected_answer(
        &mut self,
        call: &Call,
        took: Duration,
        answer: &Answer,
    ) -> Option<Refusal> {
        let (inner, now) = (&mut *self.inner, self.now);
        inner.totals.sent += 1;
        inner.last_used = now;
        let refusal = inner
            .state
            .on_uninvited_answer(call, took, answer, &inner.policy.rules, now);
        refusal.inspect(|refusal| self.on_refusal(answer, refusal))
    }

    /// An answered call turns out to have cost this.
    pub(super) fn correct(&mut self, reservation: &Reservation, costs: &Costs) {
        let inner = &mut *self.inner;
        inner.last_used = self.now;
        inner
            .state
            .correct(reservation, costs, &inner.policy.rules, self.now);
        self.dispatch();
    }

    fn on_refusal(&mut self, answer: &Answer, refusal: &Refusal) {
        self.inner.totals.refused += 1;
        self.host.metrics.on_refused();
        let holds_host =
            answer.covers == HoldCovers::Host && refusal.hold.is_some() && self.host.shares_holds();
        if let Some(parent) = self.host.parent.as_ref().filter(|_| holds_host) {
            let until = self.held_until();
            if let Some(sharing) = &mut self.inner.sharing {
                sharing.on_host_hold(until);
            }
            let mut parent = parent.lock();
            parent.hold_until(until);
            parent.dispatch();
        }
    }

    /// Keeps what was spent, the hold and the queue. Each waiter is woken to read its request under the new policy.
    pub(super) fn set_policy(&mut self, policy: Arc<Policy>) {
        self.keep_hold_across_scopes(&policy);
        let (inner, rules) = (&mut *self.inner, &policy.rules);
        inner.state.on_new_rules(&inner.policy.rules, rules);
        inner.queue.on_new_rules(rules, &mut self.wakes.0);
        self.host.policy.store(policy.clone());
        self.host.revision.fetch_add(1, Ordering::Release);
        self.inner.policy = policy;
        self.dispatch();
    }

    /// A policy that adds or removes scopes moves calls to other entries, where the hold must still bind them.
    fn keep_hold_across_scopes(&mut self, new: &Policy) {
        let until = self.held_until();
        match (&self.inner.policy.scope, &new.scope, &self.host.parent) {
            (None, Some(_), None) => self.inner.hold_before_scopes = until,
            (Some(_), None, Some(whole)) => whole.lock().hold_until(until),
            _ => {}
        }
    }

    /// A new scope begins under the hold that its host had before it was split.
    pub(super) fn inherit_hold(&mut self, whole: &Arc<Host>) {
        let whole = whole.lock();
        // The host's own hold is the shorter if the user has reset it since.
        let until = whole.inner.hold_before_scopes.min(whole.held_until());
        drop(whole);
        self.hold_until(until);
    }

    /// Forgets all that was learned, and lets the queue go.
    pub(super) fn reset(&mut self) {
        self.inner.state.forget();
        if let Some(sharing) = &mut self.inner.sharing {
            sharing.on_reset();
        }
        self.dispatch();
    }
}
