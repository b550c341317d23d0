//! The guess that a host which states no budget accepts only so many calls a second.
//!
//! - **Starts** with a [`Cycle`]: the calls accepted between the ends of two holds. Their rate is the *estimate*.
//!   One refusal alone starts it only if the cycle before had as many calls.
//! - **Costs** about its allowance. The pace begins a little under the estimate and rises with the time that it
//!   has kept calls waiting: slowly at first, to twice the estimate at the allowance, and steeply from there. That
//!   is the test. A refusal near the estimate confirms it and starts the rise again.
//! - **Ends** when calls pass at many times the estimate, when refusals go on well under the first estimate, or
//!   when it has gone unconfirmed for its life, a quarter of an hour at first.

use std::time::Duration;

use super::cycle::Cycle;
use crate::{
    base::{Time, Trial, scale, seconds},
    model::snapshot::Rise,
};

const FIRST_LIFE: Duration = Duration::from_secs(15 * 60);
/// The pace starts at this share of the estimate, which is only as exact as a `Retry-After` in whole seconds.
const MARGIN: f64 = 0.95;
/// A pace this many times the estimate shows that the limit is gone.
const LIMIT_GONE: f64 = 10.0;
/// The first estimate is what got through with no pace at all. If refusals go on at this share of it, going slower
/// does not help, and would only feed on itself.
const LEAST_OF_FIRST: f64 = 0.6;
/// The host's *depth* is how many calls it accepts at once. A confirmed pace takes at least the time of this many
/// depths to rise, or it would meet the limit again within each.
const DEPTHS_PER_RISE: f64 = 4.0;
/// It takes at most this many calls, or those depths, so that a limit which was lifted is not kept for long.
const MAX_RISE_CALLS: f64 = 1_000.0;
/// Two counts of one limit differ by at most this share, and one call.
const SAME_COUNT: f64 = 0.02;
/// Two rates of one bucket differ by less than this share.
const SAME_RATE: f64 = 0.01;
/// A single refusal is taken for the limit only up to this many times the estimate.
const NEAR_ESTIMATE: f64 = 1.35;
/// A cycle includes its hold, which a whole-second `Retry-After` can make a third of it at the shortest windows.
/// So the limit may be this many times a cycle's rate.
const MAX_OVER_CYCLE: f64 = 1.5;
/// An estimate that moves by less than this share is confirmed, and no early refusal lowers it by more.
const MAX_CORRECTION: f64 = 0.2;
/// Holds see to hosts that are slower than this.
const MAX_GAP: Duration = Duration::from_secs(60);

#[derive(Clone, Debug)]
pub(crate) struct Pace {
    /// In calls a second.
    estimate: f64,
    trial: Trial,
    pub rise: Rise,
}

/// A window that is pushed to its limit accepts the same number each time, give or take a call at its edges.
fn repeats_count(cycle: Cycle) -> bool {
    cycle.accepted.abs_diff(cycle.accepted_before) as f64
        <= 1.0 + cycle.accepted as f64 * SAME_COUNT
}

impl Pace {
    /// `None` if the cycle is too little evidence.
    pub fn new(cycle: Cycle, now: Time) -> Option<Pace> {
        // A first cycle far longer than this one was a time without the limit, and is no measure of the depth.
        let depth = cycle
            .accepted_before
            .clamp(cycle.accepted, cycle.accepted.max(50) * 2);
        let mut pace = Pace {
            estimate: cycle.rate(),
            trial: Trial::begin(now),
            rise: Rise {
                depth,
                last_gap: seconds(1.0 / cycle.rate()),
                first_gap: seconds(1.0 / cycle.rate()),
                ..Rise::default()
            },
        };
        if repeats_count(cycle) && !cycle.is_weak || cycle.accepted == cycle.accepted_before {
            pace.confirm(now);
        }
        (repeats_count(cycle) || !cycle.is_weak).then_some(pace)
    }

    pub fn trial(&self) -> Trial {
        self.trial
    }

    /// The time that the host's depth of calls takes at the estimate.
    fn depth_time(&self) -> Duration {
        seconds(self.rise.depth as f64 / self.estimate)
    }

    fn confirm(&mut self, now: Time) {
        self.trial
            .confirm_for(scale(self.depth_time(), DEPTHS_PER_RISE), now);
    }

    /// The pace over the estimate, once it has kept calls waiting for this long.
    fn speed(&self, kept: Duration) -> f64 {
        let longest =
            seconds(MAX_RISE_CALLS / self.estimate).max(scale(self.depth_time(), DEPTHS_PER_RISE));
        let progress = kept.div_duration_f64(self.trial.allowance().min(longest));
        MARGIN * progress.powi(3).exp2()
    }

    /// The time between calls.
    pub fn gap(&self) -> Duration {
        seconds(1.0 / (self.estimate * self.speed(self.rise.kept))).min(MAX_GAP)
    }

    pub fn has_ended(&self, now: Time) -> bool {
        let has_sunk = self.estimate * self.rise.first_gap.as_secs_f64() < LEAST_OF_FIRST;
        !self.trial.is_alive(FIRST_LIFE, now) || self.speed(self.rise.kept) > LIMIT_GONE || has_sunk
    }

    /// A call left that the pace had kept waiting for this long.
    pub fn on_kept(&mut self, wait: Duration) {
        self.rise.kept = self.rise.kept.saturating_add(wait);
    }

    /// Another cycle has ended in a refusal.
    pub fn on_cycle(&mut self, cycle: Cycle, now: Time) {
        let last_gap = std::mem::replace(&mut self.rise.last_gap, seconds(1.0 / cycle.rate()));
        let repeats_rate = (cycle.rate() * last_gap.as_secs_f64() - 1.0).abs() < SAME_RATE;
        let was_over_estimate = self.speed(self.rise.kept) > 1.0;
        let is_sure = !cycle.is_weak
            || repeats_count(cycle) && (was_over_estimate || !self.rise.has_met_chance);
        let was_near_estimate = self.speed_a_depth_ago() < NEAR_ESTIMATE;

        if self.rise.has_met_chance && repeats_rate && !repeats_count(cycle) {
            // Cycles of different lengths have one rate only at a bucket, which keeps refilling during a hold.
            self.restart_from(cycle.rate());
            self.trial.confirm(now);
        } else if was_over_estimate && (is_sure || was_near_estimate && !self.rise.has_met_chance) {
            self.on_limit_found(cycle, is_sure, now);
        } else {
            self.on_unexpected_refusal(cycle, is_sure, was_over_estimate);
        }
    }

    /// A limit lets its depth of calls through before it refuses, so this is about the speed at which it was reached.
    fn speed_a_depth_ago(&self) -> f64 {
        self.speed(self.rise.kept.saturating_sub(self.depth_time()))
    }

    fn restart_from(&mut self, estimate: f64) {
        self.estimate = estimate;
        self.rise.kept = Duration::ZERO;
        self.rise.has_met_chance = false;
    }

    /// The rise has reached the limit.
    fn on_limit_found(&mut self, cycle: Cycle, is_sure: bool, now: Time) {
        let (before, rate) = (self.estimate, cycle.rate());
        self.restart_from((before * self.speed_a_depth_ago()).clamp(rate, rate * MAX_OVER_CYCLE));
        let is_settled = (self.estimate / before - 1.0).abs() < MAX_CORRECTION;
        if is_settled && is_sure {
            self.confirm(now);
        } else if is_settled {
            self.trial.confirm(now);
        }
    }

    /// Either the estimate is too high or the refusal was chance. Sure evidence sets the estimate to the cycle's
    /// rate, but at most a fifth lower. Otherwise only the first such refusal lowers it, and only if the pace was
    /// not over it. Each further one hastens the rise, since a real limit then shows itself and chance does not.
    fn on_unexpected_refusal(&mut self, cycle: Cycle, is_sure: bool, was_over_estimate: bool) {
        let is_first = !self.rise.has_met_chance;
        if is_sure {
            // A cycle measures our own pacing too, so on its own it would sink the estimate each time.
            self.restart_from(cycle.rate().max(self.estimate * (1.0 - MAX_CORRECTION)));
        } else if is_first && !was_over_estimate {
            self.estimate *= MARGIN;
        }
        self.rise.has_met_chance = true;
        if is_first {
            return;
        }
        if self.trial.is_confirmed() {
            // The rise keeps its place, and goes on twice as fast.
            self.trial.weaken();
            self.rise.kept /= 2;
        } else {
            self.rise.kept = self.rise.kept.saturating_add(self.rise.kept / 4);
        }
    }

    /// The time between calls at the rate that was measured.
    #[cfg_attr(not(any(feature = "file", feature = "redis")), allow(dead_code))]
    pub fn measured_gap(&self) -> Duration {
        seconds(1.0 / self.estimate)
    }

    /// The pace of an earlier run or another worker. Unless refusals confirmed it lately, it is an untested guess that begins
    /// now.
    #[cfg_attr(not(any(feature = "file", feature = "redis")), allow(dead_code))]
    pub fn adopted(gap: Duration, trial: Option<Trial>, now: Time) -> Pace {
        let gap = gap.clamp(Duration::from_micros(1), MAX_GAP);
        let trial = trial.filter(|trial| trial.is_alive(FIRST_LIFE, now));
        Pace {
            estimate: 1.0 / gap.as_secs_f64(),
            trial: trial.unwrap_or(Trial::begin(now)),
            rise: Rise {
                first_gap: gap,
                ..Rise::default()
            },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::testing::*;

    /// So many calls at 2 a second, ended by one refusal.
    fn weak(accepted: i64, accepted_before: i64) -> Cycle {
        Cycle {
            accepted,
            accepted_before,
            busy: secs(accepted as f64 / 2.0),
            is_weak: true,
        }
    }

    /// Calls wait for the pace until it ends. Returns for how long.
    fn seconds_until_ended(mut pace: Pace) -> f64 {
        let mut time = 0.0;
        while !pace.has_ended(at(time)) {
            time += pace.gap().as_secs_f64();
            pace.on_kept(pace.gap());
        }
        time
    }

    #[test]
    fn one_refusal_starts_it_only_if_the_count_repeats() {
        assert!(Pace::new(weak(20, 57), at(0.0)).is_none());
        assert_eq!(
            Pace::new(weak(20, 20), at(0.0)).unwrap().gap().as_millis(),
            526
        );
    }

    #[test]
    fn an_untested_pace_is_gone_soon_after_its_allowance_or_after_its_life() {
        let pace = Pace::new(
            Cycle {
                is_weak: false,
                ..weak(20, 57)
            },
            at(0.0),
        )
        .unwrap();
        assert!(!pace.has_ended(at(899.0)) && pace.has_ended(at(900.0)));
        assert!((14.0..16.0).contains(&seconds_until_ended(pace)));
    }

    #[test]
    fn a_refusal_near_the_estimate_confirms_it_and_early_ones_take_that_back() {
        let mut pace = Pace::new(weak(20, 20), at(0.0)).unwrap();
        let allowance = pace.trial().allowance();
        pace.on_kept(allowance / 2);
        pace.on_cycle(weak(80, 20), at(40.0));
        assert_eq!(pace.trial().allowance(), allowance * 2);

        pace.on_cycle(
            Cycle {
                busy: secs(20.0),
                ..weak(30, 80)
            },
            at(60.0),
        );
        pace.on_cycle(weak(50, 30), at(90.0));
        assert_eq!(pace.trial().allowance(), allowance);
    }
}
