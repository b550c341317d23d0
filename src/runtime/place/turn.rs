//! Waiting for a turn, and leaving on it.

use std::{
    task::{Context, Poll, Waker, ready},
    time::Duration,
};

use super::{Place, Stage, end_wait, leave_queue, release};
use crate::{
    Error,
    base::Time,
    error::Failure,
    model::Reason,
    runtime::{Locked, Reach, lapse, queue::Arrival},
};

const LONG_WAIT: Duration = Duration::from_secs(60);
/// The soonest that a waiter looks whether the queue's timekeeper is still being polled.
const MIN_LOOK_IN: Duration = Duration::from_secs(1);
const LOOK_IN_PER_WAITER: Duration = Duration::from_millis(1);

impl Place {
    /// Ready once the rules have admitted the next attempt.
    pub fn poll_turn(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        loop {
            let wake_at = match self.stage {
                Stage::Admitted { .. } | Stage::InFlight => return Poll::Ready(Ok(())),
                Stage::BackingOff(until) if self.host.clock.now() < until => {
                    Ok(self.host.clock.next_look(until))
                }
                Stage::Outside | Stage::BackingOff(_) => self.arrive(cx),
                Stage::Queued(slot) => self.look_in(slot, false, cx),
            };
            let wake_at = wake_at.map_err(|failure| Error::new(self.host.name.clone(), failure))?;
            if !matches!(self.stage, Stage::Admitted { .. }) {
                ready!(self.host.clock.poll_until(wake_at, &mut self.timer, cx));
            }
        }
    }

    /// Returns when to look again, unless the call is admitted.
    fn arrive(&mut self, cx: &Context<'_>) -> Result<Time, Failure> {
        let mut host = self.host.lock();
        let is_new = self.order.is_none();
        let order = *self.order.get_or_insert(host.inner.next_order);
        if is_new {
            host.inner.next_order += 1;
            host.state().on_arrival(&mut self.call, host.now);
        }
        self.stage = Stage::Outside;
        if host.may_skip_queue(&self.call).map_err(Failure::Denied)? {
            let permit = host.admit(&self.call, &mut self.permit, order, self.watch.as_ref());
            self.waited += end_wait(&mut host, &mut self.waiting_since);
            self.stage = Stage::Admitted {
                is_fresh: !permit.is_spaced(),
            };
            return Ok(Time::NEVER);
        }
        // With a store, every call queues for its round trip.
        let limit = host.inner.policy.max_queued.max(host.is_following().into());
        if is_new && host.inner.queue.len() >= limit {
            return Err(Failure::QueueFull { limit });
        }
        self.waiting_since.get_or_insert(host.now);
        let slot = self.join_queue(&mut host, order, cx.waker().clone());
        if host.inner.queue.needs_plan(slot) || host.is_following() {
            host.dispatch();
        }
        drop(host);
        self.stage = Stage::Queued(slot);
        self.look_in(slot, true, cx)
    }

    /// Returns the call's slot.
    pub(super) fn join_queue(&self, host: &mut Locked<'_>, order: u64, waker: Waker) -> usize {
        let arrival = Arrival {
            call: self.call.clone(),
            order,
            deadline: self.waiting_since.unwrap_or(host.now) + self.wait_left(),
            watch: self.watch.clone(),
        };
        let (queue, ask) = host.queue_and_rules();
        let slot = queue.push(arrival, ask, waker);
        // The newest arrival keeps time: it will wait the longest, and it is surely being polled.
        host.inner.timekeeper = Some((slot, Time::PAST));
        slot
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
            let decision = decision.transpose();
            if let Some(permit) =
                decision.map_err(|failure| host.with_queue_counted(failure, &self.call))?
            {
                self.stage = Stage::Admitted { is_fresh: false };
                self.permit = Some(permit);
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
            wake_at = wake_at.min(self.host.clock.next_look(inner.next_plan));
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
        let (Stage::Admitted { is_fresh }, Some(permit)) = (self.stage, &mut self.permit) else {
            return false;
        };
        if !is_fresh || holder.is_some() {
            let mut host = self.host.lock();
            let has_place = holder.is_none_or(|order| host.inner.holders.contains(order));
            if !(has_place && (is_fresh || host.on_departure(permit))) {
                release(&mut host, holder);
                self.stage = Stage::Outside;
                return false;
            }
            if let Some(order) = holder {
                host.inner.holders.on_departure(order, permit);
            }
        }
        self.host.metrics.on_sent();
        self.stage = Stage::InFlight;
        true
    }
}
