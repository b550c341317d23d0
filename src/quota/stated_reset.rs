//! Puts a reset that an answer states on our clock.

use std::time::Duration;

use crate::{
    base::{Reset, Time},
    headers::Quota,
    model::Observation,
};

const SECOND: Duration = Duration::from_secs(1);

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
        // Some servers state the reset a second late, beside a `Retry-After` that is right. Others round that down, so it
        // only shows how soon the reset may be.
        let asked = (seen.answer.signals.retry_after)
            .filter(|asked| *asked < wait && wait - *asked <= 3 * SECOND);
        let soonest =
            |by_reset: Time| asked.map_or(by_reset, |asked| by_reset.min(sent + asked - SECOND));
        if !quota.reset_is_absolute {
            let read = now.min(sent + transit);
            let likely = sent + wait;
            // A wait of a whole window cannot have been rounded down.
            let latest = read + wait.saturating_add(grain).min(bound);
            return Some(Reset {
                earliest: soonest(sent + wait - grain),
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
            earliest: soonest(sent + wait - grain - SECOND),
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
