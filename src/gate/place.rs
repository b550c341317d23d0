//! One call's place at its host: in the queue, admitted, or in flight. Dropping it frees the place.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, Waker, ready},
    time::Duration,
};

use tokio::time::Sleep;

use super::{
    Flush, Host, Locked, Reach,
    lapse::{self, Watch},
    queue::{Arrival, Decision},
    receipt::OpenBill,
};
use crate::{
    Error,
    error::Failure,
    pace::{Answer, Call, Reason, Refusal, Ticket, Time},
};

const LONG_WAIT: Duration = Duration::from_secs(60);
/// The soonest that a waiter looks whether the queue's timekeeper is still being polled.
const MIN_LOOK_IN: Duration = Duration::from_secs(1);
const LOOK_IN_PER_WAITER: Duration = Duration::from_millis(1);

pub(crate) struct Place {
    host: Arc<Host>,
    call: Call,
    order: Option<u64>,
    stage: Stage,
    /// The present attempt's, from its admission on. It is large, so it stays put while the stage changes.
    ticket: Option<Ticket>,
    max_wait: Option<Duration>,
    /// Waits that have ended, and when the present one began.
    waited: Duration,
    waiting_since: Option<Time>,
    /// What the call has waited at its other place, if it has two.
    waited_elsewhere: Duration,
    /// The rules keep it in the queue, and not just a store's round trip.
    is_blocked: bool,
    /// What its last attempt was charged under written limits, if that may need correcting.
    bill: Option<Box<OpenBill>>,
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

/// What a refusal means for the call.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Setback {
    pub refusal: Refusal,
    /// The least wait before a retry, or `None` if that would fail the call.
    pub retry_in: Option<Duration>,
}

impl Place {
    pub fn new(host: Arc<Host>, call: Call, max_wait: Option<Duration>) -> Place {
        Place {
            watch: host.policy.rules.max_concurrency.map(|_| Watch::new()),
            host,
            call,
            order: None,
            stage: Stage::Outside,
            ticket: None,
            max_wait,
            waited: Duration::ZERO,
            waiting_since: None,
            waited_elsewhere: Duration::ZERO,
            is_blocked: false,
            bill: None,
            timer: None,
            recording: None,
        }
    }

    pub fn host(&self) -> &Arc<Host> {
        &self.host
    }

    /// The sum of the waits that have ended.
    pub fn waited(&self) -> Duration {
        self.waited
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

    /// Whether it neither waits nor has a ticket.
    pub(super) fn is_outside(&self) -> bool {
        matches!(self.stage, Stage::Outside)
    }

    pub(super) fn is_queued(&self) -> bool {
        matches!(self.stage, Stage::Queued(_))
    }

    pub(super) fn is_blocked(&self) -> bool {
        self.is_queued() && self.is_blocked
    }

    pub(super) fn take_bill(&mut self) -> Option<OpenBill> {
        self.bill.take().map(|bill| *bill)
    }

    /// Gives back the ticket of an attempt that has not left. The call keeps its place in the order of arrival.
    pub(super) fn give_back(&mut self) {
        if matches!(self.stage, Stage::Admitted { .. } | Stage::InFlight) {
            self.vacate(false);
        }
    }

    /// Leaves the queue, or hands in the ticket of an attempt that will have no answer.
    fn vacate(&mut self, has_left: bool) {
        let mut host = self.host.lock();
        let has_place = release(&mut host, self.holder());
        let ticket = match std::mem::replace(&mut self.stage, Stage::Outside) {
            Stage::Queued(slot) => {
                end_wait(&mut host, &mut self.waiting_since);
                leave_queue(&mut host, slot).and_then(Result::ok)
            }
            _ => self.ticket.take(),
        };
        if let Some(ticket) = ticket.filter(|_| has_place) {
            host.on_no_answer(&ticket, has_left);
        }
        host.dispatch();
    }

    pub fn is_patient(&self) -> bool {
        self.call.bulk || self.host.policy.rules.patient
    }

    fn wait_left(&self) -> Duration {
        self.max_wait.map_or(Duration::MAX, |max_wait| {
            max_wait.saturating_sub(self.waited + self.waited_elsewhere)
        })
    }

    /// Ready once the rules have admitted the next attempt.
    pub fn poll_turn(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        loop {
            let wake_at = match self.stage {
                Stage::Admitted { .. } | Stage::InFlight => return Poll::Ready(Ok(())),
                Stage::BackingOff(until) if self.host.clock.now() < until => Ok(until),
                Stage::Outside | Stage::BackingOff(_) => self.arrive(cx),
                Stage::Queued(slot) => self.look_in(slot, false, cx),
            };
            let wake_at = wake_at.map_err(|failure| Error::new(self.host.name.clone(), failure))?;
            if !matches!(self.stage, Stage::Admitted { .. }) {
                let deadline = self.host.clock.instant(wake_at);
                let timer = self
                    .timer
                    .get_or_insert_with(|| Box::pin(tokio::time::sleep_until(deadline)));
                timer.as_mut().reset(deadline);
                ready!(timer.as_mut().poll(cx));
            }
        }
    }

    /// Returns when to look again, unless the call is admitted.
    fn arrive(&mut self, cx: &Context<'_>) -> Result<Time, Failure> {
        let wait_left = self.wait_left();
        let mut host = self.host.lock();
        let is_new = self.order.is_none();
        let order = *self.order.get_or_insert(host.inner.next_order);
        host.inner.next_order += u64::from(is_new);
        self.stage = Stage::Outside;
        if host.may_skip_queue(&self.call).map_err(Failure::Denied)? {
            let ticket = self
                .ticket
                .insert(host.admit(&self.call, order, self.watch.as_ref()));
            self.waited += end_wait(&mut host, &mut self.waiting_since);
            self.stage = Stage::Admitted {
                is_fresh: !ticket.is_spaced(),
            };
            return Ok(Time::NEVER);
        }
        // With a store, every call queues for its round trip.
        let limit = self.host.policy.max_queued.max(host.is_following().into());
        if is_new && host.inner.queue.len() >= limit {
            return Err(Failure::QueueFull { limit });
        }
        let deadline = *self.waiting_since.get_or_insert(host.now) + wait_left;
        let arrival = Arrival {
            call: self.call.clone(),
            order,
            deadline,
            watch: self.watch.clone(),
        };
        let (queue, ask) = host.queue_and_rules();
        let slot = queue.push(arrival, ask, cx.waker().clone());
        // The newest arrival keeps time: it will wait the longest, and it is surely being polled.
        host.inner.timekeeper = Some((slot, Time::PAST));
        if host.inner.queue.needs_plan(slot) || host.is_following() {
            host.dispatch();
        }
        drop(host);
        self.stage = Stage::Queued(slot);
        self.look_in(slot, true, cx)
    }

    fn look_in(
        &mut self,
        slot: usize,
        has_just_come: bool,
        cx: &Context<'_>,
    ) -> Result<Time, Failure> {
        let mut host = self.host.lock();
        let now = host.now;
        let is_plan_overdue = host.inner.next_plan <= now || host.reach() == Some(Reach::Unknown);
        if host.inner.queue.is_waiting(slot) && (host.free_lapsed_places() || is_plan_overdue) {
            // Whoever finds the plan overdue is being polled, which the timekeeper may not be.
            host.inner.timekeeper = Some((slot, Time::PAST));
            host.dispatch();
        }
        if !host.inner.queue.is_waiting(slot) {
            let decision = leave_queue(&mut host, slot);
            self.waited += end_wait(&mut host, &mut self.waiting_since);
            self.stage = Stage::Outside;
            self.timer = None;
            if let Some(ticket) = decision.transpose()? {
                self.stage = Stage::Admitted { is_fresh: false };
                self.ticket = Some(ticket);
            }
            return Ok(now);
        }

        let waited = self
            .waiting_since
            .map_or(Duration::ZERO, |since| now - since);
        let inner = &mut *host.inner;
        inner.queue.waker(slot).clone_from(cx.waker());
        // Looks grow rarer with the wait and with the queue, so that a waiter costs the same however many there are.
        let spread =
            LOOK_IN_PER_WAITER.saturating_mul(inner.queue.len().try_into().unwrap_or(u32::MAX));
        let mut wake_at = now + MIN_LOOK_IN.max(spread).max(waited / 2);
        if let Some((_, set_for)) = inner
            .timekeeper
            .as_mut()
            .filter(|(keeper, _)| *keeper == slot)
        {
            *set_for = inner.next_plan;
            wake_at = wake_at.min(inner.next_plan);
            if !inner.holders.is_empty() {
                wake_at = wake_at.min(now + lapse::ROUND);
            }
        }
        let blocked = inner
            .queue
            .blocked(slot)
            .map(|blocked| (blocked.reason, blocked.until, blocked.at_least));
        self.is_blocked = blocked.is_some();
        let (reason, until, at_least) = blocked.unwrap_or((Reason::Queue, now, now));
        let is_long = waited + (at_least - now) > LONG_WAIT && inner.next_warning <= now;
        if is_long {
            inner.next_warning = now + LONG_WAIT;
        }
        drop(host);
        let (host, reason) = (&*self.host.name, reason.as_str());
        let duration = if until == Time::NEVER {
            Duration::ZERO
        } else {
            until - now
        };
        if is_long {
            tracing::warn!(host, reason, duration = ?waited + duration, "calls wait for over a minute");
        }
        if has_just_come {
            tracing::debug!(host, reason, ?duration, "wait");
        }
        Ok(wake_at)
    }

    /// The inner service was not ready at once, so the departure needs confirming.
    pub fn on_delay(&mut self) {
        if let Stage::Admitted { is_fresh } = &mut self.stage {
            *is_fresh = false;
        }
    }

    /// Returns false if the call must wait for another turn, which it does in its old place.
    pub fn depart(&mut self) -> bool {
        let holder = self.holder();
        let (Stage::Admitted { is_fresh }, Some(ticket)) = (self.stage, &mut self.ticket) else {
            return false;
        };
        if !is_fresh || holder.is_some() {
            let mut host = self.host.lock();
            let has_place = holder.is_none_or(|order| host.inner.holders.contains(order));
            if !(has_place && (is_fresh || host.on_departure(ticket))) {
                release(&mut host, holder);
                self.stage = Stage::Outside;
                return false;
            }
            if let Some(order) = holder {
                host.inner.holders.on_departure(order, ticket);
            }
        }
        self.host.metrics.on_sent();
        self.stage = Stage::InFlight;
        true
    }

    /// `None` unless the answer is a refusal.
    pub fn on_answer(&mut self, answer: &Answer) -> Option<Setback> {
        let holder = self.holder();
        // Dropping a bill locks the host.
        self.bill = None;
        let ticket = self.ticket.as_mut()?;
        let mut host = self.host.lock();
        let was_scouting = host.state().is_scouting();
        let refusal = match release(&mut host, holder) {
            true => host.on_answer(&self.call, ticket, answer),
            false => host.on_late_answer(&self.call, ticket, answer),
        };
        self.stage = Stage::Outside;
        let bill = ticket.bill(&self.call, &self.host.policy.rules, host.now);
        self.bill = bill.map(|bill| Box::new(OpenBill::new(&mut host, bill)));
        if host.must_be_heard(|| was_scouting || ticket.is_scout()) {
            self.recording = host.flush();
        }
        host.dispatch();
        let refusal = refusal?;
        self.call.history = refusal.history;
        self.call
            .costs
            .retain(|(unit, _)| answer.needs.iter().all(|(needed, _)| needed != unit));
        self.call.costs.extend_from_slice(&answer.needs);
        Some(Setback {
            refusal,
            retry_in: self.retry_in(&host, refusal),
        })
    }

    /// The call was redirected beneath the layer, and `other` gave the answer.
    pub fn on_answer_from(&mut self, other: &Arc<Host>, answer: &Answer) -> Option<Setback> {
        let ticket = self.ticket.as_ref()?;
        let took = self.host.lock().now - ticket.departed();
        self.on_answer(&Answer::bare());
        let mut other = other.lock();
        let mut refusal = other.on_redirected_answer(&self.call, took, answer);
        other.dispatch();
        // The retry will not queue at the other host, so it sits out that hold alone.
        let refusal = refusal.as_mut()?;
        refusal.own_backoff = self.retry_in(&other, *refusal).unwrap_or_default();
        Some(Setback {
            refusal: *refusal,
            retry_in: self.retry_in(&other, *refusal),
        })
    }

    fn retry_in(&self, host: &Locked<'_>, refusal: Refusal) -> Option<Duration> {
        let now = host.now;
        let wait = host
            .inner
            .state
            .check(&self.call, &host.host.policy.rules, now)
            .ok()?;
        Some(refusal.own_backoff.max(wait.at_least - now)).filter(|wait| *wait <= self.wait_left())
    }

    /// Makes the response wait until a shared store has heard of the refusal, since a
    /// worker may exit as soon as it has its response.
    pub fn record_refusal(&mut self) {
        self.recording = self.host.lock().flush();
    }

    /// Ready once a shared store has heard of the last answer, if other workers would be kept waiting without it.
    pub(super) fn poll_recorded(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if let Some(recording) = &mut self.recording {
            let _stored_or_not = ready!(recording.as_mut().poll(cx));
            self.recording = None;
        }
        Poll::Ready(())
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
        if !matches!(self.stage, Stage::Outside | Stage::BackingOff(_)) {
            self.vacate(matches!(self.stage, Stage::InFlight));
        }
    }
}
