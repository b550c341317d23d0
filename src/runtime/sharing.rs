//! The seam to a store that several workers share.
//!
//! While such a store is in reach, every call queues. The store's task plans the queue on a copy of the state, wins the
//! fleet's leave for those calls, and then admits them here.

use std::{any::Any, fmt, sync::Arc};

use super::{Desk, Flush, Host, Locked, Plan};
use crate::{base::Time, error::Failure};

/// One host's link to a shared store. Every method is called with the host locked.
pub(crate) trait Sharing: Any + fmt::Debug + Send {
    fn reach(&self) -> Reach;

    /// The host's state or queue changed. `has_work` if calls wait or there is news to tell.
    fn on_change(&mut self, host: &Arc<Host>, has_work: bool);

    /// A refusal in this scope holds every scope of its host.
    fn on_host_hold(&mut self, until: Time);

    /// The user reset the host.
    fn on_reset(&mut self);

    /// Whether the other workers would leave this one a share of the written limits if it fell silent now.
    fn keeps_share(&self) -> bool;

    /// Resolves once the store has all the news so far. `None` if it has that already.
    fn flush(&mut self, has_news: bool) -> Option<Flush>;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reach {
    /// No task talks to the store for this host, so nobody knows. The next change starts one.
    Unknown,
    Within,
    /// The worker goes on with its share of the budget, unless its policy requires the store.
    Lost,
}

/// The steps that a shared store takes, and those that tell it of changes.
impl Locked<'_> {
    pub fn share_through(&mut self, sharing: Box<dyn Sharing>) {
        self.inner.sharing = Some(sharing);
        self.inner.state.join_fleet();
    }

    /// What [`share_through`](Self::share_through) was given, if it is an `S`.
    pub fn sharing<S: Sharing>(&mut self) -> Option<&mut S> {
        (self.inner.sharing.as_deref_mut()? as &mut dyn Any).downcast_mut()
    }

    pub(super) fn tell_store(&mut self) {
        let inner = &mut *self.inner;
        let Some(sharing) = &mut inner.sharing else {
            return;
        };
        sharing.on_change(self.host, inner.queue.len() > 0 || inner.state.has_news());
        if sharing.reach() == Reach::Lost && inner.policy.require_store {
            inner
                .queue
                .fail_all(Failure::StoreUnavailable, &mut self.wakes.0);
        }
    }

    /// Whether an answer that has just come should be stored before its caller has it. A worker with nothing else to do
    /// may exit then, and the others would wait for a call that they take to be still in flight.
    pub(super) fn must_be_heard(&self, was_scout: impl FnOnce() -> bool) -> bool {
        self.inner.sharing.as_ref().is_some_and(|sharing| {
            let is_first = self.inner.totals.sent == 1;
            let has_cap = self.inner.policy.rules.max_concurrency.is_some();
            self.load() == (0, 0) && (is_first || has_cap || sharing.keeps_share() || was_scout())
        })
    }

    /// Resolves once a shared store has everything so far. `None` if it has already, or there is none.
    pub fn flush(&mut self) -> Option<Flush> {
        let has_news = self.inner.state.has_news();
        let flush = self.inner.sharing.as_mut()?.flush(has_news)?;
        self.tell_store();
        Some(flush)
    }

    /// The task that talks to the store has ended. This wakes a waiter, if there is one, which starts another.
    pub fn on_store_task_gone(&mut self) {
        self.inner.timekeeper = None;
        self.keep_time();
    }

    /// This worker's calls in flight, open streams included, and its calls that wait.
    pub fn load(&self) -> (u32, usize) {
        (
            self.inner.totals.in_flight + self.inner.state.open_streams(),
            self.inner.queue.len(),
        )
    }

    /// Plans the queue for the moment `at`, on a desk that leaves the host's state as it is.
    pub fn plan(&self, desk: &mut impl Desk, at: Time) -> Plan {
        let inner = &*self.inner;
        let has_open_reservations = inner.open_reservations > 0;
        inner
            .queue
            .plan(desk, &inner.policy.rules, at, has_open_reservations)
    }

    /// Fails the calls that such a plan fails, and takes them out of it. The plan must have just been made.
    pub fn carry_out_failures(&mut self, plan: &mut Plan) {
        self.apply(plan.take_failures());
    }

    /// Acts on the rest of such a plan. The calls that it admitted are put to the rules again, since news may have come
    /// meanwhile. Returns how many of them go.
    pub fn carry_out(&mut self, mut plan: Plan) -> u32 {
        let inner = &mut *self.inner;
        inner
            .queue
            .admit_again(&mut plan, &mut inner.state, &inner.policy.rules, self.now);
        let admitted = plan.admitted();
        self.inner.next_plan = Time::NEVER;
        self.apply(plan);
        self.host
            .metrics
            .on_change(self.inner.queue.len(), &self.inner.state);
        admitted
    }
}
