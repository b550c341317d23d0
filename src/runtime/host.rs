//! One host's pacer behind a lock.

use std::{
    fmt, io,
    pin::Pin,
    sync::{
        Arc, Mutex, MutexGuard, OnceLock, Weak,
        atomic::{AtomicU32, Ordering},
    },
    time::Duration,
};

use arc_swap::{ArcSwap, Guard};

use super::{
    clock::Clock,
    common::Common,
    lapse::{Holders, Watch},
    metrics::Metrics,
    sleepers::{Sleepers, Wakes},
};
use crate::{
    Policy,
    base::Time,
    lock,
    model::{Ending, Permit, Scope},
    pacer::{Pacer, RetryBudget},
};

pub(crate) type Flush = Pin<Box<dyn Future<Output = io::Result<()>> + Send + Sync>>;

/// A store's side of one host. Every method is called with the host locked.
pub(crate) trait HostStore: fmt::Debug + Send + Sync {
    /// The host is about to enter the table.
    fn on_new(&self, host: &mut Locked<'_>);

    fn on_new_scope(&self, _host: &mut Locked<'_>, _scope: Scope) {}

    /// Takes note of what has changed, for a store that is saved from time to time. The host may be about to be forgotten.
    fn save(&self, _host: &Locked<'_>) {}

    /// These scopes are about to be forgotten.
    fn on_forget_scopes(&self, _host: &Locked<'_>, _scopes: &[Scope]) {}

    /// An attempt that is charged under a written limit is about to leave.
    fn on_spend(&self, _host: &Locked<'_>, _permit: &Permit) {}

    /// The pacer may have something to ask or tell.
    fn on_change(&self, _host: &Locked<'_>) {}

    /// Resolves once other workers can hear of all that has happened. `None` if they can already, or there are none. While the
    /// store is out of reach it is tried only if the caller `must_reach` it.
    fn flush(&self, _host: &Locked<'_>, _must_reach: bool) -> Option<Flush> {
        None
    }
}

/// The hosts that may have calls, a hold or a spent budget. It is kept only once somebody has asked for the layer's load.
pub(super) type BusyHosts = OnceLock<Mutex<Vec<Weak<Host>>>>;

#[derive(Debug)]
pub(crate) struct Host {
    pub name: Arc<str>,
    /// It is replaced only while the host is locked.
    policy: ArcSwap<Policy>,
    /// How often that has happened. A call that was read under an earlier policy is read again before it leaves.
    revision: AtomicU32,
    pub metrics: Metrics,
    pub(super) store: Option<Arc<dyn HostStore>>,
    common: Arc<Common>,
    busy_hosts: Arc<BusyHosts>,
    pub(super) inner: Mutex<Inner>,
}

#[derive(Debug)]
pub(super) struct Inner {
    pub pacer: Pacer,
    pub sleepers: Sleepers,
    pub holders: Holders,
    pub totals: Totals,
    pub last_used: Time,
    /// The latest reading of the clock.
    latest: Time,
    /// Long waits are warned of once a minute.
    pub next_warning: Time,
    /// The number of scopes at which idle ones are next looked for.
    sweep_scopes_at: usize,
    /// How many of its scopes are in the layer's count.
    counted_scopes: usize,
    pub is_listed_as_busy: bool,
}

/// This process's own figures.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Totals {
    pub in_flight: u32,
    pub streams: u32,
    pub sent: u64,
    pub refused: u64,
    pub waited: Duration,
}

/// A locked host. Waiters are woken once the lock is released.
pub(crate) struct Locked<'a> {
    pub host: &'a Arc<Host>,
    pub now: Time,
    pub(super) inner: MutexGuard<'a, Inner>,
    // Fields drop in order, so this comes after the guard.
    wakes: Wakes,
}

impl Host {
    pub(super) fn new(
        name: Arc<str>,
        policy: Arc<Policy>,
        metrics: Metrics,
        store: Option<Arc<dyn HostStore>>,
        common: Arc<Common>,
        busy_hosts: Arc<BusyHosts>,
    ) -> Host {
        let now = common.clock.now();
        Host {
            inner: Mutex::new(Inner {
                pacer: Pacer::new(policy.rules.clone()),
                sleepers: Sleepers::default(),
                holders: Holders::default(),
                totals: Totals::default(),
                last_used: now,
                latest: now,
                next_warning: Time::PAST,
                sweep_scopes_at: 0,
                counted_scopes: 0,
                is_listed_as_busy: false,
            }),
            name,
            policy: ArcSwap::new(policy),
            revision: AtomicU32::new(0),
            metrics,
            store,
            common,
            busy_hosts,
        }
    }

    pub fn policy(&self) -> Guard<Arc<Policy>> {
        self.policy.load()
    }

    /// Read this before the policy, so that a change between the two counts as a later one.
    pub fn revision(&self) -> u32 {
        self.revision.load(Ordering::Acquire)
    }

    pub fn clock(&self) -> &Clock {
        &self.common.clock
    }

    #[inline]
    pub fn lock(self: &Arc<Self>) -> Locked<'_> {
        // The clock is read first, to keep the lock short. Time still never runs backwards under it.
        let read = self.clock().now();
        let mut inner = lock(&self.inner);
        inner.latest = inner.latest.max(read);
        Locked {
            host: self,
            now: inner.latest,
            inner,
            wakes: Wakes::default(),
        }
    }

    /// Locks the host from a thread on which Tokio's clock may not be the layer's, and so leaves the host's time as it is.
    #[cfg(feature = "file")]
    pub fn lock_from_outside(self: &Arc<Self>) -> Locked<'_> {
        let inner = lock(&self.inner);
        Locked {
            host: self,
            now: inner.latest.max(self.clock().now()),
            inner,
            wakes: Wakes::default(),
        }
    }

    /// Changes the budget for retries after errors.
    pub fn with_retry_budget<T>(&self, change: impl FnOnce(&mut RetryBudget) -> T) -> T {
        change(&mut lock(&self.inner).pacer.retry_budget)
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        let scopes = lock(&self.inner).counted_scopes;
        self.common.scopes.fetch_sub(scopes, Ordering::Relaxed);
    }
}

impl Locked<'_> {
    #[cfg(any(feature = "file", feature = "redis"))]
    pub fn pacer(&self) -> &Pacer {
        &self.inner.pacer
    }

    #[cfg(any(feature = "file", feature = "redis", feature = "robots"))]
    pub fn pacer_mut(&mut self) -> &mut Pacer {
        &mut self.inner.pacer
    }

    /// This process's calls that wait or are in flight, and its open streams.
    pub fn calls(&self) -> usize {
        let Totals {
            in_flight, streams, ..
        } = self.inner.totals;
        (in_flight + streams) as usize + self.inner.pacer.queued()
    }

    /// When a call last came or ended.
    #[cfg(any(feature = "file", feature = "redis"))]
    pub fn last_used(&self) -> Time {
        self.inner.last_used
    }

    /// A call in this scope comes, or is asked about.
    #[inline]
    pub fn enter(&mut self, scope: Scope) {
        self.inner.last_used = self.now;
        if scope != Scope::NONE && self.inner.pacer.open_scope(scope, self.now) {
            self.on_new_scope(scope);
        }
        if !self.inner.is_listed_as_busy
            && let Some(busy_hosts) = self.host.busy_hosts.get()
        {
            self.inner.is_listed_as_busy = true;
            lock(busy_hosts).push(Arc::downgrade(self.host));
        }
    }

    fn on_new_scope(&mut self, scope: Scope) {
        self.count_scopes();
        if let Some(store) = &self.host.store {
            store.on_new_scope(self, scope);
        }
        if self.inner.pacer.scope_count() >= self.inner.sweep_scopes_at {
            self.forget_idle_scopes(Some(scope));
        }
    }

    fn count_scopes(&mut self) {
        let scopes = self.inner.pacer.scope_count();
        let change = scopes.wrapping_sub(std::mem::replace(&mut self.inner.counted_scopes, scopes));
        self.host.common.scopes.fetch_add(change, Ordering::Relaxed);
    }

    /// Forgets the idle scopes that were used longest ago, if the layer has too many. The scope `in_use` is kept.
    pub(super) fn forget_idle_scopes(&mut self, in_use: Option<Scope>) {
        let common = &self.host.common;
        if !common.has_too_many_scopes() {
            return;
        }
        let keep = self.inner.pacer.scope_count().min(common.max_idle) / 2;
        let mut idle = self.inner.pacer.idle_scopes(keep, self.now);
        idle.retain(|scope| Some(*scope) != in_use);
        if let Some(store) = &self.host.store {
            store.on_forget_scopes(self, &idle);
        }
        self.inner.pacer.forget_scopes(&idle);
        self.count_scopes();
        // Sweeps grow further apart as busy scopes pile up, so each new scope pays a bounded share.
        self.inner.sweep_scopes_at = self.inner.pacer.scope_count() * 3 / 2;
        if common.has_too_many_scopes() {
            common.shrink_later(self.now);
        }
    }

    /// Lets go whoever may, now that something has changed or the time has come.
    #[inline]
    pub fn dispatch(&mut self) {
        if self.inner.pacer.has_queue() {
            self.dispatch_queue();
        }
        self.host.metrics.on_queued(self.inner.pacer.queued());
        if let Some(store) = &self.host.store {
            store.on_change(self);
        }
    }

    fn dispatch_queue(&mut self) {
        let Inner {
            pacer,
            sleepers,
            holders,
            totals,
            ..
        } = &mut *self.inner;
        pacer.advance(self.now);
        let is_capped = pacer.is_capped();
        pacer.tell_decisions(|call, decision| {
            let order = call.history.order;
            let Some(sleeper) = sleepers.remove(order) else {
                return;
            };
            totals.in_flight += u32::from(decision.is_ok());
            // A call that has not been polled since the policy got its cap has no watch of its own yet.
            let watch = sleeper
                .watch
                .or_else(|| is_capped.then(|| Watch::woken(*self.host.clock())));
            if let (Ok(permit), Some(watch)) = (decision, watch) {
                holders.insert(order, Permit::clone(permit), watch);
            }
            self.wakes.0.push(sleeper.waker);
        });
        let next_wake = pacer.next_wake().min(holders.next_check());
        sleepers.keep_time(next_wake, self.now, &mut self.wakes);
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

    pub(super) fn on_no_answer(&mut self, permit: &Permit, ending: Ending) {
        let inner = &mut *self.inner;
        inner.totals.in_flight -= 1;
        inner.totals.sent += u64::from(ending != Ending::Unsent);
        inner.last_used = self.now;
        inner.pacer.on_no_answer(permit, ending, self.now);
    }

    pub fn save(&self) {
        self.host.store.iter().for_each(|store| store.save(self));
    }

    /// Resolves once a store that others share has everything so far. `None` if it has already, or there is none.
    pub fn flush(&self, must_reach: bool) -> Option<Flush> {
        self.host.store.as_ref()?.flush(self, must_reach)
    }

    /// Each waiting call is woken to read its request under the new policy.
    pub(super) fn set_policy(&mut self, policy: Arc<Policy>) {
        self.inner.pacer.set_rules(policy.rules.clone(), self.now);
        self.host.policy.store(policy);
        self.host.revision.fetch_add(1, Ordering::Release);
        self.inner.last_used = self.now;
        self.inner.sleepers.wake_all(&mut self.wakes);
        self.dispatch();
    }

    pub(super) fn reset(&mut self) {
        self.inner.pacer.reset(self.now);
        self.inner.last_used = self.now;
        self.dispatch();
    }
}
