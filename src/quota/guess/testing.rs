//! Evidence for unit tests.

use super::Evidence;
pub use crate::base::testing::{at, secs};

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
        has_company: false,

        departed: at(seconds),
        now: at(seconds + 0.05),
    }
}
