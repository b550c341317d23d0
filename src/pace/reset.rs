//! A stated reset, as the interval that it really is.

use std::time::Duration;

use super::{Observation, Time};
use crate::headers::Quota;

/// When a call must leave to arrive after the reset.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Reset {
    pub earliest: Time,
    /// Right if the server rounds up.
    pub likely: Time,
    pub latest: Time,
    /// What the server rounds to.
    pub grain: Duration,
}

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
        let (sent, now) = (seen.ticket.departed, seen.context.now);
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

    pub fn exactly(at: Time) -> Reset {
        Reset {
            earliest: at,
            likely: at,
            latest: at,
            grain: Duration::ZERO,
        }
    }

    /// `None` if the two cannot be the same reset.
    pub fn intersect(self, other: Reset) -> Option<Reset> {
        let (earliest, latest) = (
            self.earliest.max(other.earliest),
            self.latest.min(other.latest),
        );
        (earliest <= latest).then(|| Reset {
            earliest,
            likely: self.likely.min(other.likely).clamp(earliest, latest),
            latest,
            grain: self.grain.max(other.grain),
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
