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

#[derive(Debug, Default)]
pub(super) struct Sleepers {
    /// By order of arrival.
    by_order: BTreeMap<u64, Sleeper>,
    /// The call whose timer is set for the pacer's next decision, and the time that it is set for.
    timekeeper: Option<(u64, Time)>,
}

impl Sleepers {
    /// The newest arrival keeps time: it is likely to wait the longest, and it is surely being polled.
    pub fn insert(&mut self, order: u64, sleeper: Sleeper) {
        self.by_order.insert(order, sleeper);
        self.hand_timer_to(order);
    }

    pub fn remove(&mut self, order: u64) -> Option<Sleeper> {
        self.timekeeper.take_if(|(keeper, _)| *keeper == order);
        let sleeper = self.by_order.remove(&order);
        if self.by_order.is_empty() {
            *self = Sleepers::default();
        }
        sleeper
    }

    /// The call is being polled, and has yet to set its timer.
    pub fn hand_timer_to(&mut self, order: u64) {
        self.timekeeper = Some((order, Time::PAST));
    }

    /// The call goes back to sleep. Returns whether it keeps time, in which case its timer must fire by `next_wake`.
    pub fn sleep(&mut self, order: u64, waker: &Waker, next_wake: Time) -> bool {
        self.by_order
            .entry(order)
            .and_modify(|sleeper| sleeper.waker.clone_from(waker));
        let keeper = self
            .timekeeper
            .as_mut()
            .filter(|(keeper, _)| *keeper == order);
        keeper.map(|(_, set_for)| *set_for = next_wake).is_some()
    }

    /// Sees to it that some call's timer fires by `next_wake`.
    pub fn keep_time(&mut self, next_wake: Time, wakes: &mut Wakes) {
        if self
            .timekeeper
            .is_some_and(|(_, set_for)| set_for <= next_wake)
        {
            return;
        }
        let newest = || self.by_order.last_key_value().map(|(order, _)| *order);
        let keeper = self.timekeeper.map(|(order, _)| order).or_else(newest);
        self.timekeeper = keeper.map(|order| (order, next_wake));
        (wakes.0).extend(keeper.map(|order| self.by_order[&order].waker.clone()));
    }

    pub fn wake_all(&self, wakes: &mut Wakes) {
        (wakes.0).extend(self.by_order.values().map(|sleeper| sleeper.waker.clone()));
    }
}
