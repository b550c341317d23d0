//! The guess at how fast a quota refills, where its server states a count and no reset.
//!
//! - **Starts** as the whole quota in a window, and moves to what counts in its lower half show.
//! - **Costs** a little speed near the quota's end, or one refused scout.
//! - **Ends** piece by piece: each quota's worth of refill halves the weight of all that came before.

use std::{ops::RangeInclusive, time::Duration};

use super::Evidence;
use crate::base::{Time, seconds};

/// Counts are whole numbers, so a rate from fewer units than this would be mostly rounding.
const MIN_REMEMBERED: i64 = 16;

#[derive(Clone, Debug, Default)]
pub(in crate::quota) struct Refill {
    /// Units gained of late, and the time that this took.
    gained: f64,
    took: Duration,
    /// The time of the last sample and the total counted so far, if the quota had room to refill then.
    last: Option<(Time, i64)>,
}

impl Refill {
    /// `total` is the bounds on what is left plus all that we have ever spent, which only a refill makes grow.
    /// Calls in flight blur it, so a gain counts from the upper bound at the start to the lower bound now.
    pub fn on_count(&mut self, total: RangeInclusive<i64>, count: &Evidence) {
        // A quota that has filled up stopped gaining at some unknown time.
        let may_have_filled = count.remaining >= count.size - count.size / 8;
        let mut counted = *total.end();
        if let Some((then, before)) = self.last.filter(|_| !may_have_filled) {
            // A refused call is in the total as sent, but took nothing.
            let gain = if count.is_refusal {
                0
            } else {
                total.start().wrapping_sub(before).max(0)
            };
            if !count.is_refusal {
                counted = before.wrapping_add(gain);
            }
            self.gained += gain as f64;
            self.took = self.took.saturating_add(count.now - then);
            if self.gained > count.size.max(MIN_REMEMBERED) as f64 {
                self.gained /= 2.0;
                self.took /= 2;
            }
        }
        self.last = (count.remaining <= count.size / 2).then_some((count.now, counted));
    }

    /// The time that `amount` takes to come back, given what it would take at the quota's steady rate.
    pub fn time_for(&self, amount: i64, steady: Duration) -> Duration {
        let (amount, took) = (
            amount as f64,
            self.took.saturating_add(steady).as_secs_f64(),
        );
        seconds(amount * took / (self.gained + amount).max(1.0))
    }
}

#[cfg(test)]
mod tests {
    use super::{super::testing::*, *};

    /// The time for one unit after the quota has gained one each `gap` seconds.
    fn time_after(refill: &mut Refill, from: i32, gap: f64) -> f64 {
        for unit in from..from + 500 {
            refill.on_count(unit.into()..=unit.into(), &count(f64::from(unit) * gap, 5));
        }
        refill.time_for(1, secs(0.6)).as_secs_f64()
    }

    #[test]
    fn it_moves_from_the_first_guess_to_the_rate_seen_of_late() {
        let mut refill = Refill::default();
        assert_eq!(refill.time_for(1, secs(0.6)), secs(0.6));
        assert!((time_after(&mut refill, 0, 2.0) - 2.0).abs() < 0.05);
        refill.on_count(0..=0, &count(1_000.0, 100));
        assert!((time_after(&mut refill, 10_000, 0.1) - 0.1).abs() < 0.05);
    }
}
