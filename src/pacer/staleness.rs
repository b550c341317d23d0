//! Tells a cached answer that has no `Age` by its `Date`.
//!
//! A server's clock may be wrong by any amount, but it is wrong by the same amount from one answer to the next. So an
//! answer is stale if its `Date` lags much further behind our clock than that of the last answer did.

use std::time::Duration;

use crate::{base::Time, model::Dated};

/// The clocks of one host's machines differ by less than this.
const MAX_DISAGREEMENT: Duration = Duration::from_secs(60);
/// `Date` is in whole seconds, so it keeps time with our clock only to within this.
const ROUNDING: Duration = Duration::from_secs(2);
/// Dates that keep time for this long are a clock's. Those of a cache's pages can do so for a moment by chance.
const MIN_TICKING: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Staleness {
    /// The lag of the last answer that was believed, in seconds.
    usual_lag: Option<i64>,
    /// The date and the arrival of the first in a run of stale answers whose dates have kept time.
    doubted: Option<(u64, Time)>,
}

impl Staleness {
    /// Takes in an answer that states a quota, for a call that left at `sent`. Returns whether it is stale.
    pub fn on_answer(&mut self, dated: Option<Dated>, sent: Time, now: Time) -> bool {
        let Some(dated) = dated else {
            self.usual_lag.get_or_insert(0);
            return false;
        };
        let allowed = MAX_DISAGREEMENT.saturating_add(now - sent).as_secs() as i64;
        let lags_more =
            (self.usual_lag).is_some_and(|usual| dated.lag().saturating_sub(usual) > allowed);
        let ticked_since = |date| Duration::from_secs(dated.date.saturating_sub(date));
        let kept_time =
            |(date, at): &(u64, Time)| ticked_since(*date).abs_diff(now - *at) <= ROUNDING;
        let (date, at) = self.doubted.filter(kept_time).unwrap_or((dated.date, now));
        // A `Date` that goes on ticking from its new place is that of a clock which has been set.
        let is_stale = lags_more && ticked_since(date) < MIN_TICKING;
        self.doubted = is_stale.then_some((date, at));
        if !is_stale {
            self.usual_lag = Some(dated.lag());
        }
        is_stale
    }
}
