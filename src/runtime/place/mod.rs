//! One call's place at its host: in the queue, admitted, or in flight. Dropping it frees the place.

mod answer;
mod turn;

use std::{pin::Pin, sync::Arc, task::Waker, time::Duration};

use tokio::time::Sleep;

pub(crate) use self::answer::{Elsewhere, Setback};
use super::{
    ExpectedWait, Flush, Host, Locked, OpenStream, lapse::Watch, queue::Decision,
    receipt::OpenReservation,
};
use crate::{
    Error,
    base::Time,
    error::Failure,
    model::{Call, Ending, Estimate, Permit, Reason, check_pause},
};

/// A request as it was read under the policy of one host or scope.
pub(crate) struct Reading {
    pub host: Arc<Host>,
    /// The host's policy revision when the request was read.
    pub revision: u32,
    pub call: Call,
    pub max_wait: Option<Duration>,
    /// The policy has `max_concurrency`.
    pub is_capped: bool,
}

pub(crate) struct Place {
    host: Arc<Host>,
    revision: u32,
    call: Call,
    order: Option<u64>,
    stage: Stage,
    /// The present attempt's, from its admission on. It is large, so it stays put while the stage changes.
    permit: Option<Permit>,
    max_wait: Option<Duration>,
    /// Waits that have ended, and when the present one began.
    waited: Duration,
    waiting_since: Option<Time>,
    /// What the call has waited at its other place, if it has two.
    waited_elsewhere: Duration,
    /// The rules keep it in the queue, and not just a store's round trip.
    is_blocked: bool,
    /// What its last attempt was charged under written limits, if that may need correcting.
    reservation: Option<Box<OpenReservation>>,
    /// The place that its last attempt's body keeps, until the body is given it.
    stream: Option<Box<OpenStream>>,
    timer: Option<Pin<Box<Sleep>>>,
    /// Set under `max_concurrency`, where a place can lapse.
    watch: Option<Arc<Watch>>,
    recording: Option<Flush>,
}

#[derive(Clone, Copy, Debug)]
enum Stage {
    Outside,
    /// Waiting alone, before it queues again.
    BackingOff(Time),
    Queued(usize),
    /// `is_fresh` until time may have passed since the rules said go.
    Admitted {
        is_fresh: bool,
    },
    InFlight,
}

impl Place {
    #[inline(always)]
    pub fn new(reading: Reading) -> Place {
        Place {
            watch: reading.is_capped.then(Watch::new),
            host: reading.host,
            revision: reading.revision,
            call: reading.call,
            order: None,
            stage: Stage::Outside,
            permit: None,
            max_wait: reading.max_wait,
            waited: Duration::ZERO,
            waiting_since: None,
            waited_elsewhere: Duration::ZERO,
            is_blocked: false,
            reservation: None,
            stream: None,
            timer: None,
            recording: None,
        }
    }

    /// Whether the policy has been replaced since the request was read.
    pub(super) fn is_outdated(&self) -> bool {
        self.revision != self.host.revision()
    }

    /// Goes on with a new reading of the request. A decision that rested on the old one is taken back. At the same host
    /// the call keeps its place in the queue, and no other can pass it meanwhile.
    pub(super) fn renew(&mut self, reading: Reading) {
        let old_host = std::mem::replace(&mut self.host, reading.host);
        let mut host = old_host.lock();
        let was_in_line = self.withdraw(&mut host, Ending::Unsent);
        self.revision = reading.revision;
        self.max_wait = reading.max_wait;
        self.watch = reading.is_capped.then(Watch::new);
        self.call = Call {
            history: self.call.history,
            ..reading.call
        };
        self.order = self.order.filter(|_| Arc::ptr_eq(&old_host, &self.host));
        if let Some(order) = self.order.filter(|_| was_in_line) {
            // The call is being polled, and leaves its waker when it looks in.
            self.waiting_since.get_or_insert(host.now);
            self.stage = Stage::Queued(self.join_queue(&mut host, order, Waker::noop().clone()));
        }
        host.dispatch();
    }

    /// How long the call is expected to wait from now, or why it would fail. `None` if it need not wait.
    pub(super) fn expected_wait(&self) -> Result<Option<ExpectedWait>, Error> {
        let host = self.host.lock();
        let wait = match self.stage {
            Stage::Admitted { .. } | Stage::InFlight => return Ok(None),
            _ => host.expected_wait(&self.call, self.order),
        };
        let wait =
            wait.map_err(|denial| Error::new(self.host.name.clone(), Failure::Denied(denial)))?;
        let backoff = match self.stage {
            Stage::BackingOff(until) => Some(ExpectedWait::new(
                &host,
                Estimate {
                    until,
                    reason: Reason::Backoff,
                },
            )),
            _ => None,
        };
        Ok(wait
            .into_iter()
            .chain(backoff)
            .max_by_key(ExpectedWait::duration))
    }

    /// How long the call would wait if no other were ahead of it.
    pub fn wait_at_front(&self) -> Duration {
        let wait = self.host.lock().expected_wait(&self.call, Some(0));
        wait.ok()
            .flatten()
            .map_or(Duration::ZERO, |wait| wait.duration())
    }

    pub fn host(&self) -> &Arc<Host> {
        &self.host
    }

    /// The sum of the waits that have ended.
    pub fn waited(&self) -> Duration {
        self.waited
    }

    /// The call has waited this long in all, here or at other endpoints, and now begins to wait for its next attempt.
    pub(super) fn resume(&mut self, waited: Duration) {
        self.waited = waited;
        if let Stage::BackingOff(until) = self.stage {
            let now = self.host.clock.now();
            self.waiting_since = (until > now).then_some(now);
        }
    }

    /// The call's future is being polled. Returns the waker that its parts must be polled with, if not the task's.
    pub fn on_poll(&self, task: &Waker) -> Option<Waker> {
        self.watch.as_ref().map(|watch| watch.on_poll(task))
    }

    /// The key of the call's place among those that can lapse, if it is one.
    fn holder(&self) -> Option<u64> {
        self.order.filter(|_| self.watch.is_some())
    }

    pub(super) fn set_waited_elsewhere(&mut self, waited: Duration) {
        self.waited_elsewhere = waited;
    }

    /// Whether it neither waits nor has a permit.
    pub(super) fn is_outside(&self) -> bool {
        matches!(self.stage, Stage::Outside)
    }

    pub(super) fn is_queued(&self) -> bool {
        matches!(self.stage, Stage::Queued(_))
    }

    pub(super) fn is_blocked(&self) -> bool {
        self.is_queued() && self.is_blocked
    }

    pub(super) fn take_reservation(&mut self) -> Option<Box<OpenReservation>> {
        self.reservation.take()
    }

    pub fn take_stream(&mut self) -> Option<OpenStream> {
        self.stream.take().map(|stream| *stream)
    }

    /// Gives back the permit of an attempt that has not left. The call keeps its place in the order of arrival.
    pub(super) fn give_back(&mut self) {
        if matches!(self.stage, Stage::Admitted { .. } | Stage::InFlight) {
            self.vacate(Ending::Unsent);
        }
    }

    /// Frees the place, wherever the call is. An attempt in flight is taken to have ended without an answer.
    pub(super) fn leave(&mut self) {
        match self.stage {
            Stage::Outside | Stage::BackingOff(_) => {}
            Stage::Queued(_) | Stage::Admitted { .. } => self.vacate(Ending::Unsent),
            Stage::InFlight => self.vacate(Ending::Dropped),
        }
    }

    /// The network or the server failed the attempt in flight.
    pub fn on_failure(&mut self) {
        self.vacate(Ending::Failed);
    }

    fn vacate(&mut self, ending: Ending) {
        let host = self.host.clone();
        let mut host = host.lock();
        self.withdraw(&mut host, ending);
        end_wait(&mut host, &mut self.waiting_since);
        host.dispatch();
    }

    /// Leaves the queue, or hands in the permit of an attempt that will have no answer. Returns false if the call had
    /// neither a permit nor a place in the queue.
    fn withdraw(&mut self, host: &mut Locked<'_>, ending: Ending) -> bool {
        let permit = match self.stage {
            Stage::Outside | Stage::BackingOff(_) => return false,
            Stage::Queued(slot) => leave_queue(host, slot).and_then(Result::ok),
            Stage::Admitted { .. } | Stage::InFlight => self.permit.take(),
        };
        self.stage = Stage::Outside;
        let has_place = release(host, self.holder());
        if let Some(permit) = permit.filter(|_| has_place) {
            host.on_no_answer(&permit, ending);
        }
        true
    }

    /// The call waits for this many other endpoints as well.
    pub fn set_alternatives(&mut self, endpoints: usize) {
        self.call.history.alternatives = endpoints;
    }

    pub fn is_patient(&self) -> bool {
        self.call.bulk || self.host.policy().rules.patient
    }

    fn wait_left(&self) -> Duration {
        self.max_wait.map_or(Duration::MAX, |max_wait| {
            max_wait.saturating_sub(self.waited + self.waited_elsewhere)
        })
    }

    /// The server has asked for this wait before the call. It fails the call where a hold of that length would.
    pub fn delay(&mut self, wait: Duration) -> Result<(), Error> {
        let (now, policy) = (self.host.clock.now(), self.host.policy());
        let fail = |failure| Error::new(self.host.name.clone(), failure);
        check_pause(now + wait, &self.call, &policy.rules, now)
            .map_err(|denial| fail(Failure::Denied(denial)))?;
        if wait > self.wait_left() {
            return Err(fail(Failure::WaitTooLong { needs: Some(wait) }));
        }
        self.back_off(wait);
        Ok(())
    }

    /// Waits alone for this long before the next attempt queues.
    pub fn back_off(&mut self, wait: Duration) {
        if !wait.is_zero() {
            let now = self.host.clock.now();
            self.stage = Stage::BackingOff(now + wait);
            self.waiting_since = Some(now);
        }
    }
}

/// Ends the watch on a call's place. Returns false if the place has lapsed, and so is free already.
fn release(host: &mut Locked<'_>, holder: Option<u64>) -> bool {
    holder.is_none_or(|order| host.inner.holders.remove(order))
}

fn leave_queue(host: &mut Locked<'_>, slot: usize) -> Option<Decision> {
    let decision = host.inner.queue.remove(slot);
    if host
        .inner
        .timekeeper
        .is_some_and(|(keeper, _)| keeper == slot)
    {
        host.inner.timekeeper = None;
        host.keep_time();
    }
    decision
}

fn end_wait(host: &mut Locked<'_>, since: &mut Option<Time>) -> Duration {
    let Some(since) = since.take() else {
        return Duration::ZERO;
    };
    let waited = host.now - since;
    host.inner.totals.waited = host.inner.totals.waited.saturating_add(waited);
    host.host.metrics.on_waited(waited);
    waited
}

impl Drop for Place {
    fn drop(&mut self) {
        self.leave();
    }
}
