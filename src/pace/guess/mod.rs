//! What the layer believes about a host without having been told.
//!
//! Each guess is one type, in a file that opens with the evidence that starts it, what it costs when wrong, and
//! what ends it. [`Trial`] is the rule for testing and fading that they share. No guess changes a fact.

mod cap;
mod comeback;
mod cost;
mod cycle;
mod falls;
mod lag;
mod likeness;
mod lone_limit;
mod own_count;
mod pace;
mod refill;
mod scouts;
mod shared_count;
mod slow_start;
mod stranger;
mod token_bucket;
mod trial;
mod trickle;
mod unstated_reset;
mod window;

use std::time::Duration;

pub(super) use self::{
    cap::Cap,
    comeback::{Comeback, Forecast},
    cost::{Price, RouteCosts},
    cycle::{Cycles, Recovery},
    lag::Lag,
    likeness::Likeness,
    lone_limit::{LoneLimit, Spacing},
    own_count::OwnCount,
    pace::Pace,
    refill::Refill,
    scouts::Scouts,
    shared_count::{Payer, SharedCount, Split, Witness},
    slow_start::SlowStart,
    stranger::Stranger,
    token_bucket::TokenBucket,
    trial::{FIRST_ALLOWANCE, Trial},
    trickle::Trickle,
    unstated_reset::UnstatedReset,
    window::Window,
};
use super::{Time, reset::Reset};

/// One answer's count of a quota, with what guesses need to judge it by.
#[derive(Clone, Copy, Debug)]
pub(super) struct Evidence {
    pub remaining: i64,
    /// The quota's limit, or else the most that it has been seen to hold.
    pub size: i64,
    /// What the call is known to cost.
    pub cost: i64,
    /// The quota's window, stated or guessed.
    pub window: Duration,
    pub reset: Option<Reset>,
    /// The call was refused as over a limit.
    pub is_refusal: bool,
    pub retry_after: Option<Duration>,
    /// How many calls other workers had sent on the quota before this one. It wraps.
    pub others: u32,
    pub departed: Time,
    pub now: Time,
}

impl Evidence {
    /// Whether the call was refused because this quota was too low for it.
    pub fn is_shortage(&self) -> bool {
        self.is_refusal && self.remaining < self.cost.max(1)
    }
}

#[cfg(test)]
pub(super) mod testing {
    use std::time::Duration;

    use super::Evidence;
    use crate::pace::Time;

    /// So many seconds after a test began.
    pub fn at(seconds: f64) -> Time {
        Time::from_micros(1_800_000_000_000_000) + Duration::from_secs_f64(seconds)
    }

    pub fn secs(seconds: f64) -> Duration {
        Duration::from_secs_f64(seconds)
    }

    /// An accepted call's count of a quota of 100 a minute. The call left at `seconds` and took 50 ms.
    pub fn count(seconds: f64, remaining: i64) -> Evidence {
        Evidence {
            remaining,
            size: 100,
            cost: 1,
            window: secs(60.0),
            reset: None,
            is_refusal: false,
            retry_after: None,
            others: 0,
            departed: at(seconds),
            now: at(seconds + 0.05),
        }
    }
}
