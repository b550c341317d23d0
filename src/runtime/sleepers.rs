//! The wakers of a host's waiting calls, and which of them keeps the host's timer.

use std::{collections::BTreeMap, sync::Arc, task::Waker};

use smallvec::SmallVec;

use super::lapse::Watch;
use crate::base::Time;

/// Wakes its tasks when it is dropped, which is once the host's lock has been released.
#[derive(Default)]
pub(super) struct Wakes(pub SmallVec<[Waker; 2]>);

impl Drop for Wakes {
    #[inline]
    fn drop(&mut self) {
        if !self.0.is_empty() {
            self.0.drain(..).for_each(Waker::wake);
        }
    }
}

#[derive(Debug)]
pub(super) struct Sleeper {
    pub waker: Waker,
    pub watch: Option<Arc<Watch>>,
}

/// The timer is kept by one call, so that the others need not wake for each decision. A future that is no longer polled
/// cannot keep it. So it is handed only to the call that was polled last, and any call that finds it overdue takes it over.
#[derive(Debug, Default)]
pub(super) struct Sleepers {
    /// By order of arrival, each with the number of its last poll.
    by_order: BTreeMap<u64, (Sleeper, u64)>,
    /// The order of arrival of each, by the number of its last poll.
    by_poll: BTreeMap<u64, u64>,
    /// The call that keeps the timer, and when it is to look in next.
    timekeeper: Option<(u64, Time)>,
}

impl Sleepers {
    /// A call that has just arrived is surely being polled, so it keeps time.
    pub fn insert(&mut self, order: u64, sleeper: Sleeper) {
        let poll = self
            .by_poll
            .last_key_value()
            .map_or(0, |(last, _)| last + 1);
        self.by_poll.insert(poll, order);
        self.by_order.insert(order, (sleeper, poll));
        self.timekeeper = Some((order, Time::PAST));
    }

    pub fn remove(&mut self, order: u64) -> Option<Sleeper> {
        self.timekeeper.take_if(|(keeper, _)| *keeper == order);
        let (sleeper, poll) = self.by_order.remove(&order)?;
        self.by_poll.remove(&poll);
        if self.by_order.is_empty() {
            *self = Sleepers::default();
        }
        Some(sleeper)
    }

    /// The call is being polled, so it takes over the timer if that is overdue.
    pub fn on_poll(&mut self, order: u64, waker: &Waker, now: Time) {
        let Some((sleeper, poll)) = self.by_order.get_mut(&order) else {
            return;
        };
        sleeper.waker.clone_from(waker);
        self.by_poll.remove(poll);
        *poll = self
            .by_poll
            .last_key_value()
            .map_or(0, |(last, _)| last + 1);
        self.by_poll.insert(*poll, order);
        if self.timekeeper.is_none_or(|(_, due)| due <= now) {
            self.timekeeper = Some((order, Time::PAST));
        }
    }

    /// The call goes back to sleep. Returns whether it keeps time, in which case it must look in by `next_wake`.
    pub fn sleep(&mut self, order: u64, next_wake: Time) -> bool {
        let keeper = self
            .timekeeper
            .as_mut()
            .filter(|(keeper, _)| *keeper == order);
        keeper.map(|(_, due)| *due = next_wake).is_some()
    }

    /// Sees to it that some call looks in by `next_wake`.
    pub fn keep_time(&mut self, next_wake: Time, now: Time, wakes: &mut Wakes) {
        if self.timekeeper.is_some_and(|(_, due)| due <= next_wake) {
            return;
        }
        let polled_last = self.by_poll.last_key_value().map(|(_, order)| *order);
        self.timekeeper = polled_last.map(|order| (order, now));
        (wakes.0).extend(polled_last.map(|order| self.by_order[&order].0.waker.clone()));
    }

    pub fn wake_all(&self, wakes: &mut Wakes) {
        (wakes.0).extend(
            self.by_order
                .values()
                .map(|(sleeper, _)| sleeper.waker.clone()),
        );
    }
}
