//! The guess that a host which states no budget accepts only so many calls a second.
//!
//! - **Starts** with a `cycle` that has signs of a limit: it repeats the one before it, or its `burst` of refusals is unlike
//!   chance. Each cycle that has none speaks for chance, and makes it take more signs.
//! - **Costs** its rest and its rise, and a refusal at the end of each rise. See `estimate`.
//! - **Ends** when it has risen far past its rate, or has gone unconfirmed for its life, a quarter of an hour at first. It is
//!   dropped if a lower rate is refused too, and rises at once if the cycles speak for chance.

mod burst;
mod cycle;
mod estimate;
#[cfg(feature = "redis")]
mod shared;

use std::time::Duration;

pub(crate) use self::burst::Recovery;
#[cfg(feature = "redis")]
pub(crate) use self::shared::ScopeTally;
use self::{cycle::Cycles, estimate::Estimate};
use super::controller::{Cause, Outcome, Traffic};
use crate::{
    base::{Mark, Time},
    model::{Call, Context, Part, Permit, Reason, Wait, snapshot::Snapshot},
};

/// Timers fire late. This much lateness is made up for, so that it does not add up from call to call.
const CATCH_UP: Duration = Duration::from_millis(2);
/// One refusal seldom takes this many times as long as another.
const REFUSAL_TIMES: u32 = 3;
/// The belief in a limit, or in chance, goes no further than this, so that a few cycles can always overturn it.
const MAX_BELIEF: i8 = 3;

#[derive(Clone, Debug, Default)]
pub(super) struct PaceFinder {
    cycles: Cycles,
    estimate: Option<Estimate>,
    /// How far the latest cycles speak for a limit, or below 0 for chance.
    belief: i8,
    /// How long after its slot the last call left, if that is to be made up for.
    lateness: Duration,
    /// When a call last left or was answered.
    last_active: Time,
    /// How long we have been idle, which counts only if a store then says that the others were too.
    unconfirmed_idle: Duration,
    /// How long the last refusal took to come.
    refusal_took: Duration,
}

impl PaceFinder {
    fn live(&self, now: Time) -> Option<&Estimate> {
        self.estimate
            .as_ref()
            .filter(|estimate| !estimate.has_ended(now))
    }

    pub fn is_kept(&self, now: Time) -> bool {
        self.live(now).is_some()
    }

    pub fn gap(&self, now: Time) -> Duration {
        self.live(now).map_or(Duration::ZERO, Estimate::gap)
    }

    fn next_slot(&self, gap: Duration, traffic: Traffic, context: Context<'_>) -> Time {
        traffic.last_sent + gap.saturating_mul(context.share) - self.lateness
    }

    pub fn check(&self, call: &Call, traffic: Traffic, context: Context<'_>, wait: &mut Wait) {
        let Some(estimate) = self.live(context.now) else {
            return self.check_prediction(traffic, context, wait);
        };
        // A host that has said when to come back is taken at its word.
        let is_invited =
            traffic.is_scouting && traffic.was_wait_stated && !call.history.is_to_blame;
        if !context.store_decides && !is_invited {
            // A pace that is a little too fast can refuse one call again and again, so such a call tries after a longer gap.
            let gap = estimate.gap() * (1 + u32::from(call.history.is_to_blame));
            let slot = self.next_slot(gap, traffic, context);
            wait.by_guess(
                slot,
                traffic.last_sent,
                estimate.trial(),
                Reason::Pace,
                Part::Scope,
            );
        }
    }

    /// Before there is a pace, the last cycle predicts the present one. That finds the limit with few refusals.
    fn check_prediction(&self, traffic: Traffic, context: Context<'_>, wait: &mut Wait) {
        if let Some(recovery) = self.cycles.expected_recovery().filter(|_| self.belief >= 0) {
            wait.untested(recovery, Reason::Pace, Part::Scope);
        } else if traffic.in_flight > 0 && self.cycles.expects_refusal() {
            // Each call waits until a refusal of the one before it would have come. It does not wait for that call's answer,
            // which may be a long poll's.
            let patience = self.refusal_took.saturating_mul(REFUSAL_TIMES);
            let heard = traffic.last_sent + patience.min(context.timing.scout_interval());
            wait.untested(heard, Reason::Concurrency, Part::Scope);
        }
    }

    /// Returns the least time between the previous departure and this call's.
    pub fn on_send(&mut self, traffic: Traffic, context: Context<'_>) -> Duration {
        let now = context.now;
        if self
            .estimate
            .take_if(|estimate| estimate.has_ended(now))
            .is_some()
        {
            self.cycles.on_pace_ended(now);
        }
        let gap = self.gap(now);
        let slot = self.next_slot(gap, traffic, context);
        if traffic.in_flight == 0 {
            let waited = self.cycles.expected_recovery().unwrap_or(slot);
            let idle = now
                - self
                    .last_active
                    .max(traffic.held_until)
                    .max(slot)
                    .max(waited);
            match context.store_decides {
                true => self.unconfirmed_idle += idle,
                false => self.cycles.on_idle(idle),
            }
        }
        self.cycles.add_calls(1, now);
        self.last_active = now;
        let Some(estimate) = &mut self.estimate else {
            return Duration::ZERO;
        };
        if now - slot <= CATCH_UP.max(gap / 2) && !context.store_decides {
            estimate.on_kept(now - traffic.last_sent.max(traffic.held_until));
        }
        self.lateness = Some(now - slot)
            .filter(|late| *late <= CATCH_UP)
            .unwrap_or_default();
        // A call that goes before its slot is a test, and must not be sent back as it departs.
        match slot <= now {
            true => (gap.saturating_mul(context.share) / 2).saturating_sub(CATCH_UP),
            false => Duration::ZERO,
        }
    }

    /// `was_crowded` if the call was refused with unusually many others in flight.
    pub fn on_end(&mut self, permit: &Permit, outcome: Outcome, was_crowded: bool, now: Time) {
        let cause = match outcome {
            Outcome::Unsent => return self.cycles.add_calls(-1, now),
            Outcome::Dropped | Outcome::Failed => return,
            Outcome::Accepted | Outcome::ServerError => return self.last_active = now,
            Outcome::Refused(cause) => cause,
        };
        (self.last_active, self.refusal_took) = (now, now - permit.departed);
        self.cycles.add_calls(-1, now);
        let refused = Mark {
            seq: permit.seq_in_scope,
            at: permit.admitted,
        };
        match cause {
            Cause::Unknown | Cause::ScoutTooSoon => self.cycles.on_burst(refused, was_crowded),
            Cause::SameBurst => self.cycles.on_same_burst(),
            // A hold that has another cause spoils the measurement.
            Cause::Explained => self.cycles = Cycles::default(),
            Cause::Incidental => {}
        }
    }

    pub fn is_burst_isolated(&self, recovery: Recovery) -> bool {
        self.cycles.is_burst_isolated(recovery)
    }

    /// `has_cap` if a confirmed cap may explain single refusals. Returns whether a cycle has ended and there is a pace.
    pub fn on_recovery(&mut self, recovery: Recovery, has_cap: bool, now: Time) -> bool {
        let Some(cycle) = self.cycles.on_recovery(recovery, self.estimate.is_some()) else {
            return false;
        };
        let change = if cycle.signs > 0 { cycle.signs } else { -1 };
        self.belief = (self.belief + change).clamp(-MAX_BELIEF, MAX_BELIEF);
        match &mut self.estimate {
            Some(estimate) if self.belief <= 0 => estimate.on_chance(),
            Some(estimate) => {
                let has_helped = estimate.on_limit(cycle, now);
                if !has_helped {
                    (self.estimate, self.belief) = (None, -1);
                }
            }
            None if self.belief == MAX_BELIEF || self.belief > 0 && !has_cap => {
                self.estimate = Some(Estimate::new(cycle, now))
            }
            None => {}
        }
        self.estimate.is_some()
    }

    #[cfg_attr(not(any(feature = "file", feature = "redis")), allow(dead_code))]
    pub fn save(&self, snapshot: &mut Snapshot) {
        let estimate = self.estimate.as_ref();
        snapshot.pace = estimate.map(|estimate| (estimate.measured_gap(), Some(estimate.trial())));
        snapshot.rise = estimate.map(|estimate| estimate.rise);
    }

    /// A saved pace replaces ours only if it comes from a worker with which we keep one pace.
    #[cfg_attr(not(any(feature = "file", feature = "redis")), allow(dead_code))]
    pub fn adopt(&mut self, snapshot: &Snapshot, now: Time) {
        if let Some((gap, trial)) = snapshot
            .pace
            .filter(|_| snapshot.rise.is_some() || self.estimate.is_none())
        {
            let estimate = self.estimate.insert(Estimate::adopted(gap, trial, now));
            estimate.rise = snapshot.rise.unwrap_or(estimate.rise);
        }
    }
}
