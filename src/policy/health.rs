//! Whether an endpoint is failing, and for how long calls keep away from it.

use std::{sync::Mutex, time::Duration};

use crate::{base::Time, lock};

/// One fault may be stray, so it keeps calls away only briefly. The time doubles with each fault in a row.
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const MAX_PAUSE: Duration = Duration::from_secs(10);

/// It is `None` unless the endpoint's last attempt ended in a fault.
#[derive(Debug, Default)]
pub(crate) struct Health(Mutex<Option<Failing>>);

#[derive(Clone, Copy, Debug)]
struct Failing {
    pause: Duration,
    until: Time,
}

impl Health {
    pub fn on_attempt_over(&self, is_fault: bool, now: Time) {
        let mut failing = lock(&self.0);
        let pause = failing.map_or(FIRST_PAUSE, |failing| MAX_PAUSE.min(failing.pause * 2));
        let until = now + pause;
        *failing = is_fault.then_some(Failing { pause, until });
    }

    /// A call goes to the endpoint. If that is failing, the call is its trial, and others keep away for another pause.
    pub fn on_chosen(&self, now: Time) {
        if let Some(failing) = &mut *lock(&self.0) {
            failing.until = now + failing.pause;
        }
    }

    /// When the next trial is due. `None` unless the endpoint is failing.
    pub fn avoided_until(&self) -> Option<Time> {
        lock(&self.0).map(|failing| failing.until)
    }
}
