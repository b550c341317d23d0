//! The evidence for a [`Pace`](super::pace::Pace): how many calls a host accepted between two recoveries from a hold.
//!
//! Such a span is a *cycle*. A limiter is empty at both of its ends, so the calls accepted in it, over its
//! length, are the limiter's rate. Time in which no call was waiting or in flight is left out, because it shows
//! only the client's own demand.

use std::time::Duration;

use crate::base::{Mark, Time};

/// Fewer accepted calls than this are no evidence, and are added to the next cycle.
const MIN_CALLS: i64 = 10;
/// They are evidence if it took this many holds to get them through.
const MIN_RECOVERIES: u8 = 3;
/// A refusal by chance asks for a few seconds. A longer hold is a limiter's.
const LONG_HOLD: Duration = Duration::from_secs(10);

/// A cycle that has paused for longer is no evidence, just as a pace would have faded by then.
const MAX_IDLE: Duration = Duration::from_secs(15 * 60);

/// A burst is taken for chance if at most one in this many of the calls that left during it was refused.
const ISOLATED_ONE_IN: u64 = 3;

/// A finished cycle.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Cycle {
    pub accepted: i64,
    /// The same count for the cycle before.
    pub accepted_before: i64,
    pub busy: Duration,
    /// What ended it may have been chance: one refusal or isolated ones, and a short hold.
    pub is_weak: bool,
}

impl Cycle {
    /// In calls a second.
    pub fn rate(&self) -> f64 {
        self.accepted as f64 / self.busy.as_secs_f64()
    }
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Cycles {
    /// When the present cycle began, moved later by any idle time. `None` before the first recovery.
    began: Option<Time>,
    /// Calls sent in it and not refused.
    accepted: i64,
    accepted_before: i64,
    /// Recoveries that came too soon to end it.
    recoveries: u8,
    burst: Option<Burst>,
}

/// The refusals that end a cycle.
#[derive(Clone, Copy, Debug)]
struct Burst {
    first: Mark,
    refusals: u32,
    /// When the latest scout that was refused as well left.
    last_scout: Option<Time>,
    /// Too many calls at once may be the cause, and not their rate.
    was_crowded: bool,
}

/// How a hold ended.
#[derive(Clone, Copy)]
pub(crate) struct Recovery {
    pub held_until: Time,
    /// When the accepted scout left.
    pub scouted: Time,
    /// The first sequence number that the hold kept back.
    pub held_from: u64,
    pub is_paced: bool,
}

impl Cycles {
    /// Whether this cycle has had as many calls as the last had when it was refused. Going one at a time just
    /// there finds the same limit again with one refusal instead of a burst.
    pub fn is_near_last_refusal(&self) -> bool {
        self.accepted_before >= MIN_CALLS
            && (0..=2).contains(&(self.accepted - self.accepted_before))
    }

    pub fn on_send(&mut self, calls: i64) {
        self.accepted = self.accepted.saturating_add(calls);
    }

    pub fn on_not_accepted(&mut self) {
        self.accepted -= 1;
    }

    pub fn on_idle(&mut self, idle: Duration) {
        self.began = self
            .began
            .filter(|_| idle < MAX_IDLE)
            .map(|began| began + idle);
    }

    pub fn on_burst(&mut self, refused: Mark, was_crowded: bool) {
        match &mut self.burst {
            Some(burst) => burst.last_scout = Some(refused.at),
            None => {
                self.burst = Some(Burst {
                    first: refused,
                    refusals: 1,
                    last_scout: None,
                    was_crowded,
                })
            }
        }
    }

    /// Returns how many refusals the burst has had.
    pub fn on_same_burst(&mut self) -> u32 {
        self.burst.as_mut().map_or(0, |burst| {
            burst.refusals = burst.refusals.saturating_add(1);
            burst.refusals
        })
    }

    /// Whether most of the calls that left just after the burst's first refusal got through. A host that is at a
    /// limit refuses nearly all of them. `held_from` is the sequence number at which the hold began.
    pub fn is_isolated(&self, held_from: u64) -> bool {
        self.burst.is_some_and(|burst| {
            let sent = held_from.saturating_sub(burst.first.seq);
            burst.last_scout.is_none() && u64::from(burst.refusals) * ISOLATED_ONE_IN <= sent
        })
    }

    /// Whether the burst was one refusal, and the first scout after it was accepted.
    pub fn is_single(&self) -> bool {
        self.burst
            .is_some_and(|burst| burst.refusals == 1 && burst.last_scout.is_none())
    }

    /// A hold that has another cause spoils the measurement.
    pub fn discard(&mut self) {
        self.began = None;
        self.burst = None;
    }

    /// Returns the cycle that this recovery ends, if it shows a rate.
    pub fn on_recovery(&mut self, recovery: Recovery) -> Option<Cycle> {
        let was_isolated = self.is_isolated(recovery.held_from);
        let burst = self.burst.take()?;
        // The scout that was just accepted belongs to the next cycle.
        let accepted = self.accepted - 1;
        let has_lasted =
            burst.last_scout.is_some() || recovery.held_until - burst.first.at > LONG_HOLD;
        let has_other_cause = !has_lasted && (burst.was_crowded || was_isolated);
        // The limit lifted at some point of the last backoff.
        let overshoot = burst
            .last_scout
            .map_or(Duration::ZERO, |scout| (recovery.scouted - scout) / 4);
        let busy = self
            .began
            .map_or(Duration::ZERO, |began| recovery.scouted - overshoot - began);
        let mut cycle = None;
        if !busy.is_zero() && (recovery.is_paced || !has_other_cause) {
            self.recoveries = self.recoveries.saturating_add(1);
            let took_many_holds = self.recoveries >= MIN_RECOVERIES;
            if accepted < if took_many_holds { 1 } else { MIN_CALLS } {
                return None;
            }
            cycle = Some(Cycle {
                accepted,
                accepted_before: self.accepted_before,
                busy,
                is_weak: (burst.refusals == 1 || was_isolated) && !has_lasted && !took_many_holds,
            });
        }
        *self = Cycles {
            began: Some(recovery.scouted),
            accepted: 1,
            accepted_before: accepted,
            ..Cycles::default()
        };
        cycle
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::testing::*;

    /// 20 calls are accepted from `start` on, the next is refused, and a scout is accepted at `end`.
    fn run(cycles: &mut Cycles, start: f64, end: f64, was_crowded: bool) -> Option<Cycle> {
        (0..20).for_each(|_| cycles.on_send(1));
        cycles.on_burst(
            Mark {
                seq: 100,
                at: at(start + 1.0),
            },
            was_crowded,
        );
        cycles.on_recovery(Recovery {
            held_until: at(end),
            scouted: at(end),
            held_from: 101,
            is_paced: false,
        })
    }

    #[test]
    fn a_rate_takes_two_recoveries_and_leaves_idle_time_out() {
        let mut cycles = Cycles::default();
        assert!(run(&mut cycles, 0.0, 10.0, false).is_none());
        assert_eq!(run(&mut cycles, 10.0, 20.0, false).unwrap().rate(), 2.0);
        cycles.on_idle(secs(100.0));
        assert_eq!(run(&mut cycles, 120.0, 130.0, false).unwrap().rate(), 2.0);
    }

    #[test]
    fn a_crowd_or_an_outage_shows_no_rate() {
        let mut cycles = Cycles::default();
        run(&mut cycles, 0.0, 2.0, false);
        assert!(run(&mut cycles, 2.0, 4.0, true).is_none());
        cycles.discard();
        assert!(run(&mut cycles, 4.0, 300.0, false).is_none());
    }
}
