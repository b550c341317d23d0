//! The settings that the rules read.

use std::time::Duration;

use crate::headers::Unit;

/// How the credit of a stated quota is spread over the time until its reset.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Pacing {
    /// Full speed while plenty remains. The last tenth is spread toward the reset, at most 3 s apart. For a
    /// few windows the last unit may wait up to 10 s, to find a short window's exact length.
    #[default]
    Adaptive,
    /// Always spread: with 4 left and 12 s to go, calls are 3 s apart.
    Even,
    /// Never spread.
    Burst,
}

/// At most `count` of `unit` in any span of `per`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct WrittenLimit {
    pub unit: Unit,
    pub count: u64,
    pub per: Duration,
}

#[derive(Clone, Debug)]
pub(crate) struct Rules {
    pub pacing: Pacing,
    pub limits: Vec<WrittenLimit>,
    pub max_concurrency: Option<u32>,
    pub min_gap: Duration,
    /// The share of each quota that no call spends.
    pub headroom: f64,
    /// The share of each quota that bulk calls do not spend.
    pub bulk_reserve: f64,
    pub max_pause: Duration,
    pub min_hold: Duration,
    pub max_hold: Duration,
    /// Every call sits out long holds, as bulk calls do.
    pub patient: bool,
    /// Probe for the pace instead of estimating it, and stay wary once refused.
    pub crawler: bool,
}

impl Rules {
    /// How much of a quota of this size a call must leave unspent.
    pub fn reserve(&self, size: i64, bulk: bool) -> i64 {
        let share = self.headroom
            + if bulk {
                self.bulk_reserve * (1.0 - self.headroom)
            } else {
                0.0
            };
        // The epsilon keeps 30% of 10 at 3.
        if share == 0.0 {
            0
        } else {
            (size as f64 * share - 1e-9).ceil() as i64
        }
    }
}

impl Default for Rules {
    fn default() -> Rules {
        Rules {
            pacing: Pacing::Adaptive,
            limits: Vec::new(),
            max_concurrency: None,
            min_gap: Duration::ZERO,
            headroom: 0.0,
            bulk_reserve: 0.3,
            max_pause: Duration::from_secs(5 * 60),
            min_hold: Duration::ZERO,
            max_hold: Duration::from_secs(24 * 60 * 60),
            patient: false,
            crawler: false,
        }
    }
}
