//! Learns how fast a quota refills when its server states no reset.

use std::time::Duration;

use crate::pace::{Time, time::seconds};

#[derive(Clone, Debug, Default)]
#[cfg_attr(feature = "redis", derive(serde::Serialize, serde::Deserialize))]
pub(super) struct Refill {
    /// Units gained, and the seconds that took, of late.
    gained: f64,
    took: f64,
    /// The time and the credit plus all spending at the last sample, if the quota had room to refill then.
    last: Option<(Time, i64)>,
}

impl Refill {
    pub fn on_answer(&mut self, total: i64, remaining: i64, size: i64, now: Time) {
        // A quota that has filled up stopped gaining at some unknown time.
        if let Some((then, before)) = self.last.filter(|_| remaining < size - size / 8) {
            self.gained += total.wrapping_sub(before).max(0) as f64;
            self.took += (now - then).as_secs_f64();
            if self.gained > size.max(16) as f64 {
                (self.gained, self.took) = (self.gained / 2.0, self.took / 2.0);
            }
        }
        self.last = (remaining <= size / 2).then_some((now, total));
    }

    /// The time that `cost` takes to come back, given the time that it would take by a first guess.
    pub fn time_for(&self, cost: i64, guess: Duration) -> Duration {
        let cost = cost as f64;
        seconds(cost * (self.took + guess.as_secs_f64()) / (self.gained + cost).max(1.0))
    }
}
