//! Takes back the places of calls whose futures are kept but no longer polled.
//!
//! Under `max_concurrency` nothing but a call's end frees its place, so one forgotten future could block a host
//! for good. A call that has been woken and then not polled for [`LAPSE`] loses its place. One that only waits
//! for a slow answer has not been woken, and keeps it.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{
        Arc, Mutex,
        atomic::{AtomicU8, Ordering},
    },
    task::{Wake, Waker},
    time::Duration,
};

use crate::{base::Time, lock, model::Permit};

/// Far longer than a busy runtime leaves a woken task waiting.
const LAPSE: Duration = Duration::from_secs(10);
/// How often the places are looked over while calls wait.
pub(super) const ROUND: Duration = Duration::from_secs(2);

/// The values of [`Watch::state`].
const POLLED: u8 = 0;
const WOKEN: u8 = 1;
/// Woken, and seen so by a round.
const NOTED: u8 = 2;

/// Stands between a call's future and its task's waker, and sees whether a poll follows each wake.
#[derive(Debug)]
pub(super) struct Watch {
    task: Mutex<Waker>,
    state: AtomicU8,
}

impl Watch {
    pub fn new() -> Arc<Watch> {
        Arc::new(Watch {
            task: Mutex::new(Waker::noop().clone()),
            state: AtomicU8::new(POLLED),
        })
    }

    /// The future is being polled. Returns the waker to poll its parts with.
    pub fn on_poll(self: &Arc<Self>, task: &Waker) -> Waker {
        lock(&self.task).clone_from(task);
        self.state.store(POLLED, Ordering::Relaxed);
        self.clone().into()
    }

    fn advance(&self, from: u8, to: u8) -> Result<u8, u8> {
        self.state
            .compare_exchange(from, to, Ordering::Relaxed, Ordering::Relaxed)
    }
}

impl Wake for Watch {
    fn wake(self: Arc<Self>) {
        let _woken_before = self.advance(POLLED, WOKEN);
        let task = lock(&self.task).clone();
        task.wake();
    }
}

/// The watched calls that have a place, by their order of arrival.
#[derive(Debug, Default)]
pub(super) struct Holders {
    places: BTreeMap<u64, Holder>,
    /// The calls whose places have lapsed, and that have yet to find out.
    lapsed: BTreeSet<u64>,
    next_round: Time,
}

#[derive(Debug)]
pub(super) struct Holder {
    pub permit: Permit,
    pub has_left: bool,
    watch: Arc<Watch>,
    /// When a round first found the call woken and not polled.
    noted: Time,
}

impl Holders {
    pub fn is_empty(&self) -> bool {
        self.places.is_empty()
    }

    pub fn insert(&mut self, order: u64, permit: Permit, watch: Arc<Watch>) {
        self.places.insert(
            order,
            Holder {
                permit,
                has_left: false,
                watch,
                noted: Time::NEVER,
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
    pub fn take_lapse(&mut self, order: u64) -> bool {
        !self.lapsed.is_empty() && self.lapsed.remove(&order)
    }

    /// Ends any watch on the call's place. Returns false if the place has lapsed, and so is free already.
    #[inline]
    pub fn release(&mut self, order: u64) -> bool {
        !self.is_empty() && self.places.remove(&order).is_some() || !self.take_lapse(order)
    }

    /// Takes out the calls whose places lapse now.
    pub fn take_lapsed(&mut self, now: Time) -> Vec<Holder> {
        if now < self.next_round {
            return Vec::new();
        }
        self.next_round = now + ROUND / 2;
        let mut lapsed = Vec::new();
        for (order, holder) in &mut self.places {
            match holder.watch.advance(WOKEN, NOTED) {
                Ok(_) => holder.noted = now,
                Err(NOTED) if now - holder.noted >= LAPSE => lapsed.push(*order),
                Err(_) => {}
            }
        }
        self.lapsed.extend(&lapsed);
        lapsed
            .iter()
            .filter_map(|order| self.places.remove(order))
            .collect()
    }
}
