//! The guess that a quota is a token bucket whose reset is when it is full, so that it gains a unit at a steady
//! interval and nobody need wait for the reset.
//!
//! - **Starts** when the wait until the reset has stayed in proportion to what is used while that doubled. A
//!   window's reset cannot do so, because it does not move later as calls are made.
//! - **Costs** one refused scout.
//! - **Ends** with that refusal, or with one answer that is out of proportion.

use std::time::Duration;

use super::Evidence;
use crate::base::seconds;

/// An answer is evidence only if rounding leaves its interval per unit this exact. It is under the square root
/// of 2, so that two such answers cannot agree on a reset that stood still while the use doubled.
const MAX_UNCERTAINTY: f64 = 1.4;

#[derive(Clone, Debug, Default)]
pub(in crate::quota) struct TokenBucket {
    fit: Option<Fit>,
}

/// What an unbroken run of answers agrees on.
#[derive(Clone, Copy, Debug)]
struct Fit {
    /// The bounds on the seconds that one unit takes to come back.
    shortest: f64,
    longest: f64,
    least_used: i64,
    most_used: i64,
}

impl TokenBucket {
    /// The longest that `amount` takes to come back, if the quota is believed to be such a bucket.
    pub fn time_for(&self, amount: i64) -> Option<Duration> {
        let fit = self.fit.filter(|fit| fit.most_used >= 2 * fit.least_used)?;
        Some(seconds(fit.longest * amount as f64))
    }

    pub fn on_count(&mut self, count: &Evidence) {
        let used = count.size - count.remaining;
        let Some(reset) = count.reset.filter(|_| used > 1) else {
            return;
        };
        // The count is rounded down, so up to a unit less may be used than it says.
        let shortest = (reset.earliest - count.now).as_secs_f64() / used as f64;
        let longest = (reset.latest - count.departed).as_secs_f64() / (used - 1) as f64;
        self.fit = self
            .fit
            .filter(|fit| shortest <= fit.longest && fit.shortest <= longest);
        if longest > shortest * MAX_UNCERTAINTY {
            return;
        }
        let fit = self.fit.get_or_insert(Fit {
            shortest,
            longest,
            least_used: used,
            most_used: used,
        });
        fit.shortest = fit.shortest.max(shortest);
        fit.longest = fit.longest.min(longest);
        fit.least_used = fit.least_used.min(used);
        fit.most_used = fit.most_used.max(used);
    }

    /// A scout that went before the reset was refused.
    pub fn on_refused(&mut self) {
        self.fit = None;
    }
}

#[cfg(test)]
mod tests {
    use super::{super::testing::*, *};
    use crate::base::Reset;

    /// A burst that spends the whole quota, where `reset` gives the wait for each amount used.
    fn after_burst(reset: impl Fn(f64) -> f64) -> TokenBucket {
        let mut bucket = TokenBucket::default();
        for used in 1..=100 {
            let reset = Some(Reset::exactly(at(reset(used as f64))));
            bucket.on_count(&Evidence {
                reset,
                ..count(0.0, 100 - used)
            });
        }
        bucket
    }

    #[test]
    fn a_reset_in_proportion_to_the_use_gives_the_time_for_a_unit() {
        let mut bucket = after_burst(|used| used * 36.0);
        assert_eq!(bucket.time_for(2).unwrap().as_secs(), 72);
        bucket.on_refused();
        assert_eq!(bucket.time_for(2), None);
    }

    #[test]
    fn a_window_and_a_bucket_that_refills_in_steps_do_not_fit() {
        assert_eq!(after_burst(|_| 3_600.0).time_for(1), None);
        assert_eq!(
            after_burst(|used| (used / 20.0).ceil() * 720.0).time_for(1),
            None
        );
    }
}
