//! Estimates an unstated rate from the calls accepted between two recoveries from a hold.

use std::time::Duration;

use crate::pace::{Ticket, Time, call::Mark, time::seconds};

/// The pace starts at this share of the estimate.
const MARGIN: f64 = 0.95;
/// Fewer accepted calls than this are no evidence; they are added to the next cycle.
const MIN_CALLS: i64 = 10;
/// Unless it took this many holds to get them through.
const MIN_RECOVERIES: u8 = 3;
/// No passing hiccup lasts this long.
const LONG_HOLD: Duration = Duration::from_millis(2_500);
/// The pace creeps back up to the estimate over this many calls: few at first, more once the limit is found.
const FIRST_CREEP_CALLS: i64 = 80;
const MAX_CREEP_CALLS: i64 = 400;
/// A pace this many times the estimate shows that the limit is gone.
const LIMIT_GONE: f64 = 50.0;
const MAX_DOUBT: u8 = 6;
/// A guess never keeps calls further apart than this. Holds see to slower hosts.
const MAX_GAP: Duration = Duration::from_secs(60);

#[derive(Clone, Debug, Default)]
#[cfg_attr(feature = "redis", derive(serde::Serialize, serde::Deserialize))]
pub(super) struct Rate {
    /// When the cycle began, moved later by any idle time. `None` before the first recovery.
    began: Option<Time>,
    /// Calls sent in this cycle and not refused.
    passed: i64,
    /// The same count for the cycle before.
    passed_before: i64,
    burst: Option<Burst>,
    /// Recoveries in this cycle that came too soon to end it.
    recoveries: u8,
    /// About how many calls the host takes in one burst.
    depth: i64,
    /// The last few cycles, newest first.
    recent: [Cycle; 4],
    /// The calls a second that the pace is set by, or zero.
    estimate: f64,
    /// Calls passed and time taken since the limit was last surely reached. Random refusals cut that into cycles.
    run_passed: i64,
    run_busy: Duration,
    creep_calls: i64,
    /// Refusals in a row that the pace did not explain. Each doubles the pace, to see if it matters.
    doubt: u8,
    /// The last refusal came sooner than the estimate allows for, and lowered it.
    was_early: bool,
    /// A push has paid off, so some of this host's refusals are chance.
    is_noisy: bool,
}

#[derive(Clone, Copy, Debug, Default)]
#[cfg_attr(feature = "redis", derive(serde::Serialize, serde::Deserialize))]
struct Cycle {
    /// Calls a second.
    rate: f64,
    busy: Duration,
}

/// The refusals that end a cycle.
#[derive(Clone, Copy, Debug)]
#[cfg_attr(feature = "redis", derive(serde::Serialize, serde::Deserialize))]
struct Burst {
    first: Mark,
    refusals: u32,
    /// When the latest scout that was refused as well left.
    last_scout: Option<Time>,
    crowded: bool,
}

impl Rate {
    pub fn is_paced(&self) -> bool {
        self.estimate > 0.0
    }

    /// Level near the estimate, where the limit is expected, and ever steeper beyond it.
    fn creep(&self, passed: i64) -> f64 {
        let progress = passed.max(0) as f64 / self.creep_calls as f64;
        MARGIN
            * (0.03 * progress + 0.025 * progress.powi(2) + (progress / 7.0).powi(6)).exp()
            * f64::from(1 << self.doubt)
    }

    pub fn gap(&self) -> Duration {
        if self.is_paced() {
            seconds(1.0 / (self.estimate * self.creep(self.passed))).min(MAX_GAP)
        } else {
            Duration::ZERO
        }
    }

    /// Whether this cycle has had as many calls as the last had when it was refused. Going one at a time
    /// just there finds the same limit again with one refusal instead of a burst.
    pub fn is_near_last_refusal(&self) -> bool {
        !self.is_paced()
            && self.passed_before >= MIN_CALLS
            && (0..=2).contains(&(self.passed - self.passed_before))
    }

    pub fn on_send(&mut self) {
        self.passed += 1;
        if self.is_paced() && self.doubt == 0 && self.creep(self.passed) > LIMIT_GONE {
            *self = Rate::default();
        }
    }

    pub fn on_not_accepted(&mut self) {
        self.passed -= 1;
    }

    pub fn on_idle(&mut self, idle: Duration) {
        self.began = self.began.map(|began| began + idle);
    }

    pub fn on_burst(&mut self, ticket: &Ticket, crowded: bool) {
        match &mut self.burst {
            Some(burst) => burst.last_scout = Some(ticket.at),
            None => {
                self.burst = Some(Burst {
                    first: ticket.mark(),
                    refusals: 1,
                    last_scout: None,
                    crowded,
                })
            }
        }
    }

    pub fn on_same_burst(&mut self) {
        if let Some(burst) = &mut self.burst {
            burst.refusals += 1;
        }
    }

    pub fn on_recovery(
        &mut self,
        held_until: Time,
        now: Time,
        accepted_after: impl Fn(u64) -> bool,
    ) {
        let Some(burst) = self.burst.take() else {
            return;
        };
        // The scout that was just accepted belongs to the next cycle.
        let passed = self.passed - 1;
        let lasted = burst.last_scout.is_some() || held_until - burst.first.at > LONG_HOLD;
        let isolated = burst.refusals == 1 && accepted_after(burst.first.seq);
        let shows_rate =
            self.is_paced() || lasted || passed < MIN_CALLS || !(burst.crowded || isolated);
        // The limit lifted at some point of the last backoff.
        let lifted = now
            - burst
                .last_scout
                .map_or(Duration::ZERO, |scout| (now - scout) / 4);
        if let Some(busy) = self
            .began
            .map(|began| lifted - began)
            .filter(|busy| shows_rate && !busy.is_zero())
        {
            self.recoveries += 1;
            if passed < MIN_CALLS && self.recoveries < MIN_RECOVERIES || passed < 1 {
                return;
            }
            let cycle = Cycle {
                rate: passed as f64 / busy.as_secs_f64(),
                busy,
            };
            self.learn(passed, cycle, lasted || self.recoveries >= MIN_RECOVERIES);
        }
        if self.began.is_none() {
            self.depth = passed;
        }
        (self.began, self.passed_before, self.passed, self.recoveries) = (Some(now), passed, 1, 0);
    }

    /// `is_clear` if the refusals were too many or too lasting to be chance.
    fn learn(&mut self, passed: i64, cycle: Cycle, is_clear: bool) {
        let (pace, rate) = (self.estimate * self.creep(passed), cycle.rate);
        // A real limit yields the same however hard it is pushed. Random refusals do not.
        let is_near = |a: f64, b: f64| (a / b - 1.0).abs() < 0.08;
        let is_same =
            is_near(rate, self.recent[0].rate) || is_near(passed as f64, self.passed_before as f64);
        let (before, was_early) = (self.estimate, std::mem::take(&mut self.was_early));
        (self.run_passed, self.run_busy) = (
            self.run_passed + passed,
            self.run_busy.saturating_add(cycle.busy),
        );
        let sustained = rate.max(self.run_passed as f64 / self.run_busy.as_secs_f64());
        if !self.is_paced() {
            // A first cycle far longer than this one was a time without the limit, not a burst.
            self.depth = self.depth.max(passed).min(passed.max(50) * 2);
            self.estimate = rate;
        } else if self.doubt == 0 && pace > before && passed > self.creep_calls / 2 {
            // The creep found the limit. The pace of one full burst ago was about right.
            self.estimate = rate.max(before * self.creep(passed - self.depth));
        } else if is_clear {
            // The estimate measures our own pacing too, so on its own it would sink cycle by cycle.
            // A much shorter cycle is no comparison: it may have been only a burst that the limit allows.
            let comparable = self
                .recent
                .iter()
                .filter(|other| other.busy >= cycle.busy / 2);
            (self.estimate, self.doubt) = (
                comparable
                    .map(|other| other.rate / 2.0)
                    .fold(sustained, f64::max),
                0,
            );
        } else if self.doubt > 0 && is_same {
            (self.estimate, self.doubt) = ((before * 0.85).clamp(sustained, sustained * 1.5), 0);
        } else if self.doubt == 0 && !was_early && !self.is_noisy {
            (self.estimate, self.was_early) = (rate.clamp(before * 0.9, before * 0.97), true);
        } else {
            self.is_noisy |= self.doubt > 0 && rate > before * 1.15;
            (self.estimate, self.doubt) = (before.max(rate), MAX_DOUBT.min(self.doubt + 1));
        }
        if self.doubt == 0 && !self.was_early {
            (self.run_passed, self.run_busy) = (0, Duration::ZERO);
        }
        self.creep_calls = match (self.estimate / before - 1.0).abs() < 0.2 {
            true => (self.creep_calls * 3 / 2).min(MAX_CREEP_CALLS.max(4 * self.depth)),
            false => FIRST_CREEP_CALLS.max(self.depth),
        };
        self.recent.rotate_right(1);
        self.recent[0] = cycle;
    }

    #[cfg(feature = "file")]
    pub fn safe_gap(&self) -> Duration {
        if self.is_paced() && self.doubt == 0 {
            seconds(1.0 / self.estimate)
        } else {
            Duration::ZERO
        }
    }

    #[cfg(feature = "file")]
    pub fn start_from(&mut self, gap: Duration) {
        self.estimate = 1.0 / gap.as_secs_f64().max(1e-6);
        (self.recent[0].rate, self.creep_calls, self.depth) =
            (self.estimate, MAX_CREEP_CALLS, FIRST_CREEP_CALLS);
    }
}
