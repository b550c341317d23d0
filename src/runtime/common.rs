//! What all the hosts of one layer have in common.

use std::{
    sync::atomic::{AtomicI64, AtomicUsize, Ordering},
    time::Duration,
};

use super::clock::Clock;
use crate::base::Time;

/// While there are more hosts or scopes than are kept of idle ones, they are looked over this often. That gives memory back
/// after a burst, when no new one comes to start a sweep.
const SHRINK_INTERVAL: Duration = Duration::from_secs(60);

#[derive(Debug)]
pub(super) struct Common {
    pub clock: Clock,
    /// How many idle hosts are kept, and as many idle scopes.
    pub max_idle: usize,
    /// The scopes of all hosts.
    pub scopes: AtomicUsize,
    /// When to look them over, in microseconds. It is `i64::MAX` while there are not too many.
    next_shrink: AtomicI64,
}

impl Common {
    pub fn new(max_idle: usize) -> Common {
        Common {
            clock: Clock::start(),
            max_idle,
            scopes: AtomicUsize::new(0),
            next_shrink: AtomicI64::new(i64::MAX),
        }
    }

    pub fn has_too_many_scopes(&self) -> bool {
        self.scopes.load(Ordering::Relaxed) > self.max_idle
    }

    pub fn shrink_later(&self, now: Time) {
        self.next_shrink
            .fetch_min((now + SHRINK_INTERVAL).as_micros(), Ordering::Relaxed);
    }

    /// It is true for one caller each time that a look is due.
    #[inline]
    pub fn take_due_shrink(&self) -> bool {
        let due = self.next_shrink.load(Ordering::Relaxed);
        due != i64::MAX
            && self.clock.now().as_micros() >= due
            && (self.next_shrink)
                .compare_exchange(due, i64::MAX, Ordering::Relaxed, Ordering::Relaxed)
                .is_ok()
    }
}
