//! Tells a cached answer that has no `Age` by its `Date`.
//!
//! A server's clock may be wrong by any amount, but it is wrong by the same amount from one answer to the next. So an
//! answer is stale if its `Date` lags much further behind our clock than that of the last answer did.

use std::time::Duration;

/// The clocks of one host's machines differ by less than this.
const MAX_DISAGREEMENT: Duration = Duration::from_secs(60);
/// `Date` is in whole seconds, so two lags of the same clock can differ by this much.
const ROUNDING_SECONDS: u64 = 2;

/// An answer's `Date`, and the system's clock when it arrived. Both are seconds from the Unix epoch.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Dated {
    pub date: u64,
    pub received: u64,
}

impl Dated {
    fn lag(self) -> i64 {
        self.received.wrapping_sub(self.date) as i64
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Staleness {
    /// The lag of the last answer that was believed, in seconds.
    usual_lag: Option<i64>,
    /// The last answer, if it was taken for stale.
    doubted: Option<Dated>,
}

impl Staleness {
    /// Takes in an answer that states a quota and `took` this long. Returns whether it is stale.
    pub fn on_answer(&mut self, dated: Option<Dated>, took: Duration) -> bool {
        let Some(dated) = dated else {
            self.usual_lag.get_or_insert(0);
            return false;
        };
        let allowed = MAX_DISAGREEMENT.saturating_add(took).as_secs() as i64;
        let lags_more =
            (self.usual_lag).is_some_and(|usual| dated.lag().saturating_sub(usual) > allowed);
        // A `Date` that goes on ticking from its new place is that of a clock which has been set.
        let is_ticking = self.doubted.is_some_and(|last| {
            dated.date > last.date && dated.lag().abs_diff(last.lag()) <= ROUNDING_SECONDS
        });
        let is_stale = lags_more && !is_ticking;
        self.doubted = is_stale.then_some(dated);
        if !is_stale {
            self.usual_lag = Some(dated.lag());
        }
        is_stale
    }
}
