//! Estimates an unstated rate from the calls accepted between two recoveries from a hold.

use std::time::Duration;

use crate::pace::{Time, time::seconds};

/// The pace starts at this share of the estimate.
const MARGIN: f64 = 0.95;
/// Fewer accepted calls than this are no evidence; they are added to the next cycle.
const MIN_CALLS: i64 = 10;
/// The pace creeps back up to the estimate over this many calls at least.
const MIN_CREEP_CALLS: i64 = 200;
/// A pace this many times the estimate shows that the limit is gone.
const LIMIT_GONE: f64 = 50.0;
const MAX_DOUBT: u8 = 6;

#[derive(Clone, Debug, Default)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub(super) struct Rate {
    /// When the cycle began, moved later by any idle time. `None` before the first recovery.
    began: Option<Time>,
    /// Calls sent in this cycle and not refused.
    passed: i64,
    /// The same count for the cycle before.
    passed_before: i64,
    burst: Option<Burst>,
    /// Calls a second in the last few cycles, newest first.
    recent: [f64; 4],
    /// The calls a second that the pace is set by, or zero.
    estimate: f64,
    creep_calls: i64,
    /// Refusals in a row that the pace did not explain. Each doubles the pace, to see if it matters.
    doubt: u8,
}

/// The refusals that end a cycle.
#[derive(Clone, Copy, Debug)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
struct Burst {
    first: u64,
    refusals: u32,
    /// A scout was refused as well.
    lasted: bool,
    crowded: bool,
}

impl Rate {
    pub fn is_paced(&self) -> bool {
        self.estimate > 0.0
    }

    /// Level near the estimate, where the limit is expected, and ever steeper beyond it.
    fn creep(&self) -> f64 {
        let progress = self.passed as f64 / self.creep_calls as f64;
        MARGIN * (0.05 * progress + (progress / 3.0).powi(4)).exp() * f64::from(1 << self.doubt)
    }

    pub fn gap(&self) -> Duration {
        if self.is_paced() { seconds(1.0 / (self.estimate * self.creep())) } else { Duration::ZERO }
    }

    /// Whether this cycle has had as many calls as the last had when it was refused. Going one at a time
    /// just there finds the same limit again with one refusal instead of a burst.
    pub fn is_near_last_refusal(&self) -> bool {
        !self.is_paced() && self.passed_before >= MIN_CALLS && (0..=2).contains(&(self.passed - self.passed_before))
    }

    pub fn on_send(&mut self) {
        self.passed += 1;
        if self.is_paced() && self.doubt == 0 && self.creep() > LIMIT_GONE {
            *self = Rate::default();
        }
    }

    pub fn on_not_accepted(&mut self) {
        self.passed -= 1;
    }

    pub fn on_idle(&mut self, idle: Duration) {
        self.began = self.began.map(|began| began + idle);
    }

    pub fn on_burst(&mut self, seq: u64, crowded: bool) {
        match &mut self.burst {
            Some(burst) => burst.lasted = true,
            None => self.burst = Some(Burst { first: seq, refusals: 1, lasted: false, crowded }),
        }
    }

    pub fn on_same_burst(&mut self) {
        if let Some(burst) = &mut self.burst {
            burst.refusals += 1;
        }
    }

    pub fn on_recovery(&mut self, now: Time, accepted_after: impl Fn(u64) -> bool) {
        let Some(burst) = self.burst.take() else { return };
        // The scout that was just accepted belongs to the next cycle.
        let passed = self.passed - 1;
        let isolated = burst.refusals == 1 && accepted_after(burst.first);
        let shows_rate = self.is_paced() || burst.lasted || !(burst.crowded || isolated);
        if let Some(busy) = self.began.map(|began| now - began).filter(|busy| shows_rate && !busy.is_zero()) {
            if passed < MIN_CALLS {
                return;
            }
            self.learn(passed, passed as f64 / busy.as_secs_f64(), burst);
        }
        (self.began, self.passed_before, self.passed) = (Some(now), passed, 1);
    }

    fn learn(&mut self, passed: i64, rate: f64, burst: Burst) {
        let (pace, last) = (self.estimate * self.creep(), self.recent[0]);
        let best = self.recent.into_iter().fold(rate, f64::max);
        // A real limit yields the same rate however hard it is pushed. Random refusals do not.
        let same_when_pushed = pace > 1.15 * rate && (rate / last - 1.0).abs() < 0.07;
        if !self.is_paced() {
            (self.estimate, self.creep_calls) = (rate, MIN_CREEP_CALLS.max(2 * passed));
        } else if burst.lasted || same_when_pushed {
            // The estimate measures our own pacing too, so on its own it would sink cycle by cycle.
            (self.estimate, self.doubt) = (rate.max(best / 2.0), 0);
        } else if self.doubt == 0 && pace > self.estimate {
            self.estimate = rate.max(self.estimate);
        } else {
            (self.estimate, self.doubt) = (best, MAX_DOUBT.min(self.doubt + 1));
        }
        self.recent.rotate_right(1);
        self.recent[0] = rate;
    }

    #[cfg(feature = "file")]
    pub fn safe_gap(&self) -> Duration {
        if self.is_paced() && self.doubt == 0 { seconds(1.0 / self.estimate) } else { Duration::ZERO }
    }

    #[cfg(feature = "file")]
    pub fn start_from(&mut self, gap: Duration) {
        self.estimate = 1.0 / gap.as_secs_f64().max(1e-6);
        (self.recent[0], self.creep_calls) = (self.estimate, MIN_CREEP_CALLS);
    }
}
