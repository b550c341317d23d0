//! The evidence for a pace: how many calls a host accepted between two recoveries from a hold.
//!
//! Such a span is a *cycle*. A limiter is empty at both of its ends, so the calls accepted in it, over its length, are the
//! limiter's rate. Time in which no call was waiting or in flight is left out, because it shows only the client's own demand.

use std::time::Duration;

use super::burst::{Burst, Recovery};
use crate::base::{Mark, Time};

/// Fewer accepted calls than this are no evidence, and are added to the next cycle.
const MIN_CALLS: i64 = 10;
/// They are evidence if it took this many holds to get them through.
const MIN_RECOVERIES: u8 = 3;
/// A cycle that has paused for longer is no evidence, just as a pace would have faded by then.
const MAX_IDLE: Duration = Duration::from_secs(15 * 60);
/// Where chance refuses enough calls to matter, it seldom lets this many through in a row.
const LONG_RUN: i64 = 200;
/// A first cycle with more calls than this, and over twice as many as a later one, was a time without the limit.
const MAX_LIKELY_DEPTH: i64 = 100;
/// A hold is expected to last no longer than the last one, nor than the backoff would at its longest.
const MAX_EXPECTED_HOLD: Duration = Duration::from_secs(60);
/// A hold is a small part of its cycle if it is at most one part in this many.
const SMALL_PART: u32 = 6;
/// People give limiters windows that are a multiple of one of these, in seconds. The earlier, the likelier.
const ROUND_LENGTHS: [f64; 6] = [3_600.0, 60.0, 30.0, 10.0, 5.0, 1.0];

/// A finished cycle.
#[derive(Clone, Copy, Debug)]
pub(super) struct Cycle {
    /// About how many calls the host accepts at once.
    pub depth: i64,
    /// In calls a second.
    pub rate: f64,
    /// The rate if the limit is a window of a round length. It is `None` unless the cycle had as many calls as the last.
    pub window_rate: Option<f64>,
    /// It had as many calls as the last, as at a window, or the same rate, as at a token bucket.
    pub repeats: bool,
    pub length: Duration,
    /// It took several holds to get its few calls through.
    pub took_many_holds: bool,
    /// From the first refusal to the recovery.
    pub hold: Duration,
    /// How many signs of a limit it has. With none, it may well have ended by chance.
    pub signs: i8,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Cycles {
    /// When the present cycle began, moved later by any idle time. `None` before the first call.
    began: Option<Time>,
    /// Calls sent in it and not refused.
    accepted: i64,
    /// Those of them since the last recovery.
    since_recovery: i64,
    /// How long it took of late until a scout was accepted, where several were refused and only a few calls have passed since.
    backoff: Option<Duration>,
    /// Recoveries that came too soon to end it.
    recoveries: u8,
    burst: Option<Burst>,
    /// `None` in the first cycle, which did not begin with an empty limiter, and so only predicts the second.
    last: Option<Measure>,
    /// The calls that the first cycle had.
    depth: i64,
}

#[derive(Clone, Copy, Debug)]
struct Measure {
    accepted: i64,
    length: Duration,
    hold: Duration,
    /// The likeliest window that would explain the length.
    window: Duration,
}

impl Measure {
    /// A window that is pushed to its limit accepts the same number each time, give or take a call at its edges.
    fn accepted_about(self, accepted: i64) -> bool {
        self.accepted.abs_diff(accepted) <= 1 + self.accepted.unsigned_abs() / 50
    }

    fn has_rate_of(self, other: Measure) -> bool {
        let expected = self.accepted as f64 * other.length.div_duration_f64(self.length);
        (expected - other.accepted as f64).abs() <= 1.0
    }
}

/// The likeliest window, if a limit lifted at most `slack` before a cycle of this `length` ended. The cycle may have begun a
/// little late as well.
fn round_length(length: Duration, slack: Duration) -> Duration {
    let (least, most) = (length.saturating_sub(slack), length + slack / 8);
    let next_multiple =
        |unit: f64| Duration::from_secs_f64(((least.as_secs_f64() / unit).floor() + 1.0) * unit);
    let mut lengths = ROUND_LENGTHS.into_iter().map(next_multiple);
    lengths.find(|length| *length <= most).unwrap_or(length)
}

impl Cycles {
    /// Whether this cycle has had as many calls as the last had when it was refused.
    pub fn expects_refusal(&self) -> bool {
        (self.last).is_some_and(|last| {
            last.accepted >= MIN_CALLS && (0..=2).contains(&(self.accepted - last.accepted))
        })
    }

    /// When the hold should end, if the refusal came just where the last cycle's did, or soon after a long backoff.
    pub fn expected_recovery(&self) -> Option<Time> {
        let after = |hold: Duration| Some(self.burst?.began() + hold.min(MAX_EXPECTED_HOLD));
        if self.since_recovery < MIN_CALLS {
            // To back off from the start again would use up the attempts of the few calls that wait.
            return after(self.backoff?);
        }
        let last = self
            .last
            .filter(|last| last.accepted_about(self.accepted))?;
        Some((self.began? + last.window).min(after(last.hold)?))
    }

    /// These calls have been sent, or with a negative number turn out not to have been accepted.
    pub fn add_calls(&mut self, calls: i64, now: Time) {
        self.accepted = self.accepted.saturating_add(calls);
        self.since_recovery = self.since_recovery.saturating_add(calls);
        if self.began.is_none() && self.burst.is_none() && calls > 0 {
            *self = Cycles {
                began: Some(now),
                accepted: calls,
                since_recovery: calls,
                ..Cycles::default()
            };
        }
    }

    /// A long cycle under a pace that has ended shows only that pace, and would bring it back.
    pub fn on_pace_ended(&mut self, now: Time) {
        if self.began.is_some_and(|began| now - began > MAX_IDLE) {
            *self = Cycles::default();
        }
    }

    pub fn on_idle(&mut self, idle: Duration) {
        self.began = self
            .began
            .filter(|_| idle < MAX_IDLE)
            .map(|began| began + idle);
    }

    /// A hold begins or is renewed, and nothing explains it.
    pub fn on_burst(&mut self, refused: Mark, was_crowded: bool) {
        match &mut self.burst {
            Some(burst) => burst.on_scout_refused(refused.at),
            None => self.burst = Some(Burst::new(refused, was_crowded)),
        }
    }

    pub fn on_same_burst(&mut self) {
        self.burst.iter_mut().for_each(Burst::on_refusal);
    }

    pub fn is_burst_isolated(&self, recovery: Recovery) -> bool {
        self.burst.is_some_and(|burst| burst.is_isolated(recovery))
    }

    /// Returns the cycle that this recovery ends, if it shows a rate.
    pub fn on_recovery(&mut self, recovery: Recovery, has_pace: bool) -> Option<Cycle> {
        let burst = self.burst.take()?;
        let may_be_cap = !has_pace && self.backoff.is_none() && burst.may_be_for_crowd(recovery);
        // The scout that was just accepted belongs to the next cycle.
        let (accepted, length) = (
            self.accepted - 1,
            recovery.scouted - self.began.unwrap_or(recovery.scouted),
        );
        self.recoveries = self.recoveries.saturating_add(1);
        let earlier = self
            .backoff
            .filter(|_| self.since_recovery <= MIN_CALLS && !has_pace);
        (self.backoff, self.since_recovery) = (burst.backoff(recovery).or(earlier), 1);
        let took_many_holds = self.recoveries >= MIN_RECOVERIES;
        if self.last.is_some()
            && !may_be_cap
            && accepted < if took_many_holds { 1 } else { MIN_CALLS }
        {
            return None;
        }

        let (last, slack, hold) = (self.last, burst.slack(recovery), burst.hold(recovery));
        let same_count = last.filter(|last| last.accepted_about(accepted));
        let same_window = same_count
            .filter(|last| (length.saturating_sub(slack)..=length).contains(&last.window));
        let window = same_window.map_or(round_length(length, slack), |last| last.window);
        let this = Measure {
            accepted,
            length,
            hold,
            window,
        };
        *self = Cycles {
            began: Some(recovery.scouted),
            accepted: 1,
            since_recovery: 1,
            backoff: self.backoff,
            last: Some(this),
            depth: if last.is_some() { self.depth } else { accepted },
            ..Cycles::default()
        };

        let last = last.filter(|_| !may_be_cap && accepted > 0 && !length.is_zero())?;
        // A cycle whose hold is a small part of it has about the rate at which we send, whatever ended it. A first pace would
        // gain little there, and cost much if it were wrong.
        let is_mostly_sending = hold <= length / SMALL_PART;
        let repeats = match same_count {
            Some(_) => has_pace || !is_mostly_sending,
            None => last.has_rate_of(this) && !is_mostly_sending,
        };
        // Chance seldom does any of these. Needing many holds for a few calls is as good as two of them.
        let signs = [
            repeats,
            repeats && accepted == last.accepted,
            has_pace && accepted > LONG_RUN,
        ];
        Some(Cycle {
            depth: self
                .depth
                .clamp(accepted, MAX_LIKELY_DEPTH.max(accepted.saturating_mul(2))),
            rate: accepted as f64
                / (length - burst.overshoot(recovery).min(length / 4)).as_secs_f64(),
            window_rate: same_count
                .filter(|_| !took_many_holds)
                .map(|_| accepted as f64 / window.as_secs_f64()),
            repeats,
            length,
            took_many_holds,
            hold,
            signs: signs.into_iter().map(i8::from).sum::<i8>()
                + burst.signs(recovery)
                + 2 * i8::from(took_many_holds),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::testing::*;

    /// So many calls are accepted from `start` on, and the next is refused. So are `scouts` more, and one is accepted at `end`.
    fn run(cycles: &mut Cycles, calls: i64, start: f64, scouts: &[f64], end: f64) -> Option<Cycle> {
        cycles.add_calls(calls - cycles.accepted, at(start));
        for refused in [start + 0.1].iter().chain(scouts) {
            cycles.on_burst(
                Mark {
                    seq: 100,
                    at: at(*refused),
                },
                false,
            );
        }
        cycles.add_calls(1, at(end));
        cycles.on_recovery(
            Recovery {
                held_until: at(end),
                scouted: at(end),
                held_from: 101,
            },
            false,
        )
    }

    #[test]
    fn a_rate_takes_two_recoveries_and_leaves_idle_time_out() {
        let mut cycles = Cycles::default();
        assert!(run(&mut cycles, 50, 0.0, &[], 5.0).is_none());
        cycles.on_idle(secs(100.0));
        let cycle = run(&mut cycles, 20, 105.0, &[], 110.0).unwrap();
        assert_eq!((cycle.rate, cycle.signs, cycle.depth), (4.0, 0, 50));
    }

    #[test]
    fn a_count_that_repeats_shows_a_round_window_however_far_the_backoff_overshot() {
        for (scouts, end, window) in [
            (&[1.2][..], 3.3, 2.0),
            (&[1.2, 3.3, 7.5], 15.8, 10.0),
            (&[], 60.7, 60.0),
        ] {
            let mut cycles = Cycles::default();
            run(&mut cycles, 60, 0.0, scouts, end);
            let later = Vec::from_iter(scouts.iter().map(|scout| end + scout));
            let cycle = run(&mut cycles, 60, end, &later, 2.0 * end).unwrap();
            assert_eq!(cycle.window_rate, Some(60.0 / window));
        }
    }
}
