//! Puts a reset that an answer states on our clock.

use std::time::Duration;

use crate::{base::Reset, headers::Quota, model::Observation};

impl Reset {
    /// The wait is cut to `window`. `transit` is the longest that a call is taken to need until the server counts it.
    pub(super) fn stated(
        quota: &Quota,
        window: Option<Duration>,
        transit: Duration,
        seen: &Observation<'_>,
    ) -> Option<Reset> {
        let stated = quota.reset_in?;
        let furthest = seen.context.rules.furthest_reset();
        let bound = window.map_or(furthest, |window| window.min(furthest));
        let (wait, grain) = (stated.min(bound), grain(stated));
        let (sent, now) = (seen.permit.departed, seen.context.now);
        if !quota.reset_is_absolute {
            let read = now.min(sent + transit);
            let likely = sent + wait;
            // A wait of a whole window cannot have been rounded down.
            let latest = read + wait.saturating_add(grain).min(bound);
            return Some(Reset {
                earliest: sent + wait - grain,
                likely,
                latest,
                grain,
            });
        }
        let on_our_clock = seen
            .answer
            .signals
            .date
            .and_then(|date| seen.context.timing.local(date.saturating_add(wait)));
        let likely = on_our_clock.unwrap_or(now + wait);
        let latest = (likely + grain).min(now + bound);
        // `Date` is itself rounded down to the second.
        Some(Reset {
            earliest: sent + wait - grain - Duration::from_secs(1),
            likely: likely.min(latest),
            latest,
            grain,
        })
    }
}

fn grain(stated: Duration) -> Duration {
    let nanos = stated.subsec_nanos();
    let grain = [1_000_000_000, 100_000_000, 10_000_000]
        .into_iter()
        .find(|grain| nanos.is_multiple_of(*grain));
    Duration::from_nanos(grain.unwrap_or(1_000_000).into())
}
