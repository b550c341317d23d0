//! A stated reset, as the interval that it really is.

use std::time::Duration;

use super::time::Time;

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
