//! Takes back the places of calls whose futures are kept but no longer polled.
//!
//! Under `max_concurrency` nothing but a call's end frees its place, so one forgotten future could block a host
//! for good. A call that has been woken and then not polled for [`LAPSE`] loses its place. One that only waits
//! for a slow answer has not been woken, and keeps it.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Mutex},
    task::{Wake, Waker},
    time::Duration,
};

use super::clock::Clock;
use crate::{base::Time, lock, model::Permit};

/// Far longer than a busy runtime leaves a woken task waiting.
const LAPSE: Duration = Duration::from_secs(10);

/// Stands between a call's future and its task's waker, and sees whether a poll follows each wake.
#[derive(Debug)]
pub(super) struct Watch {
    clock: Clock,
    task: Mutex<Task>,
}

#[derive(Debug)]
struct Task {
    waker: Waker,
    /// When it was first woken since its last poll.
    woken: Option<Time>,
}

impl Watch {
    pub fn new(clock: Clock) -> Arc<Watch> {
        Arc::new(Watch {
            clock,
            task: Mutex::new(Task {
                waker: Waker::noop().clone(),
                woken: None,
            }),
        })
    }

    pub fn woken(clock: Clock) -> Arc<Watch> {
        let watch = Watch::new(clock);
        watch.wake_by_ref();
        watch
    }

    /// The future is being polled. Returns the waker to poll its parts with.
    pub fn on_poll(self: &Arc<Self>, task: &Waker) -> Waker {
        let Task { waker, woken } = &mut *lock(&self.task);
        waker.clone_from(task);
        *woken = None;
        self.clone().into()
    }

    /// When the call's place lapses, unless it is polled first. If it has not been woken, that is no sooner than this.
    fn lapses_at(&self, now: Time) -> Time {
        lock(&self.task).woken.unwrap_or(now) + LAPSE
    }
}

impl Wake for Watch {
    fn wake(self: Arc<Self>) {
        let mut task = lock(&self.task);
        task.woken.get_or_insert_with(|| self.clock.now());
        let waker = task.waker.clone();
        drop(task);
        waker.wake();
    }
}

/// The watched calls that have a place, by their order of arrival.
#[derive(Debug, Default)]
pub(super) struct Holders {
    places: BTreeMap<u64, Holder>,
    /// The calls whose places have lapsed, and that have yet to find out.
    lapsed: BTreeSet<u64>,
    /// No place lapses before this.
    next_check: Time,
}

#[derive(Debug)]
pub(super) struct Holder {
    pub permit: Permit,
    pub has_left: bool,
    watch: Arc<Watch>,
}

impl Holders {
    /// When the places must next be looked over, if calls wait.
    pub fn next_check(&self) -> Time {
        match self.places.is_empty() {
            true => Time::NEVER,
            false => self.next_check,
        }
    }

    pub fn insert(&mut self, order: u64, permit: Permit, watch: Arc<Watch>) {
        if self.places.is_empty() {
            self.next_check = permit.admitted + LAPSE;
        }
        self.places.insert(
            order,
            Holder {
                permit,
                has_left: false,
                watch,
            },
        );
    }

    pub fn on_departure(&mut self, order: u64, permit: &Permit) {
        if let Some(holder) = self.places.get_mut(&order) {
            holder.permit.clone_from(permit);
            holder.has_left = true;
        }
    }

    /// Whether the call's place has lapsed, which the call then knows.
    pub fn was_taken_back(&mut self, order: u64) -> bool {
        !self.lapsed.is_empty() && self.lapsed.remove(&order)
    }

    /// Ends any watch on the call's place. Returns false if the place has lapsed, and so is free already.
    #[inline]
    pub fn release(&mut self, order: u64) -> bool {
        if !self.places.is_empty() && self.places.remove(&order).is_some() {
            return true;
        }
        !self.was_taken_back(order)
    }

    /// Takes out the calls whose places lapse now.
    pub fn take_lapsed(&mut self, now: Time) -> Vec<Holder> {
        if now < self.next_check {
            return Vec::new();
        }
        self.next_check = Time::NEVER;
        let mut lapsed = Vec::new();
        for (order, holder) in &self.places {
            match holder.watch.lapses_at(now) {
                time if time <= now => lapsed.push(*order),
                time => self.next_check = self.next_check.min(time),
            }
        }
        self.lapsed.extend(&lapsed);
        lapsed
            .iter()
            .filter_map(|order| self.places.remove(order))
            .collect()
    }
}
