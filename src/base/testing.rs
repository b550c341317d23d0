//! Times for unit tests.

use std::time::Duration;

use super::Time;

/// So many seconds after a test began.
pub fn at(seconds: f64) -> Time {
    Time::from_micros(1_800_000_000_000_000) + Duration::from_secs_f64(seconds)
}

pub fn secs(seconds: f64) -> Duration {
    Duration::from_secs_f64(seconds)
}
