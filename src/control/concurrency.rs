//! The guess at how many calls a host bears at once, kept as a window like TCP's.
//!
//! - **Starts** at 8 calls for a host that states no budget, and grows by one with each accepted call. Refusals that nothing
//!   explains narrow it to 2, if several come together or the refused call had more company than the host has been accepting.
//!   A call's *level* is the number in flight as it left, and that of the refused call is then the *ceiling*.
//! - **Costs** a round trip for each doubling. It grows to just under the ceiling, and tries that level more rarely each time
//!   that it is refused there again.
//! - **Ends** when the ceiling has gone unconfirmed for its life, five minutes at first, or when refusals come well under it.
//!   Silence widens it too, so that calls which stay open, such as long polls, do not starve the others.

use std::time::Duration;

use super::controller::{Cause, Traffic};
use crate::{
    base::{Time, Trial},
    model::{Context, Part, Permit, Reason, Wait},
};

/// About what a browser opens to one host, so no public server minds it. The scout's answer makes it 8.
const FIRST_WIDTH: u32 = 7;
/// After a refusal the window grows from here, since the limit may have barely begun to refill. The scout's answer makes it 2.
const NARROWED_WIDTH: u32 = 1;
const FIRST_LIFE: Duration = Duration::from_secs(5 * 60);
/// Round trips at just under the ceiling before it is first tried again. Each refusal there doubles them.
const FIRST_PATIENCE: u32 = 8;
/// Trying the ceiling costs a hold of a second or so, which after this many round trips is a small share.
const MAX_PATIENCE: u32 = 75;
/// However often a ceiling was confirmed, calls that stay open for longer than this are tested again.
const MAX_SILENCE: Duration = Duration::from_secs(60);
/// What each accepted call takes off the peak, which so halves in about three round trips at its level.
const PEAK_DECAY: f32 = 0.2;
/// Where answers come this quickly, more calls in flight gain little, and they would all be refused together. So the window
/// grows only once in each round trip until it has doubled.
const QUICK: Duration = Duration::from_millis(10);

#[derive(Clone, Debug)]
pub(super) struct ConcurrencyWindow {
    width: u32,
    /// The calls accepted since the width last changed.
    progress: u32,
    /// `None` unless refusals have narrowed the window.
    narrowing: Option<Narrowing>,
    /// The most calls in flight, of late, as an accepted call left.
    peak: f32,
    /// Since when calls have been in flight with no answer, and no call has gone to test that silence.
    silent_since: Time,
    /// The refusals of the present burst, and the width before it.
    refusals: u32,
    width_before: u32,
}

#[derive(Clone, Copy, Debug)]
struct Narrowing {
    /// The fewest calls in flight at which a burst refused one. `None` if something else is the likelier cause.
    ceiling: Option<u32>,
    trial: Trial,
}

impl Default for ConcurrencyWindow {
    fn default() -> ConcurrencyWindow {
        ConcurrencyWindow {
            width: FIRST_WIDTH,
            progress: 0,
            narrowing: None,
            peak: 0.0,
            silent_since: Time::PAST,
            refusals: 0,
            width_before: FIRST_WIDTH,
        }
    }
}

/// Letting calls go.
impl ConcurrencyWindow {
    fn live_narrowing(&self, now: Time) -> Option<Narrowing> {
        self.narrowing
            .filter(|narrowing| narrowing.trial.is_alive(FIRST_LIFE, now))
    }

    pub fn cap(&self, now: Time) -> Option<u32> {
        self.live_narrowing(now).map(|_| self.width)
    }

    pub fn has_confirmed_cap(&self) -> bool {
        self.narrowing
            .is_some_and(|narrowing| narrowing.trial.is_confirmed())
    }

    fn is_full(&self, traffic: Traffic, context: Context<'_>) -> bool {
        let starts_slowly = !traffic.has_budget && !context.rules.starts_at_full_speed;
        traffic.in_flight.saturating_mul(context.share) >= self.width
            && (starts_slowly || self.live_narrowing(context.now).is_some())
    }

    pub fn check(&self, traffic: Traffic, context: Context<'_>, wait: &mut Wait) {
        // Calls that outlast a hold may be long polls, so the scout after it tests a new cap at once.
        if self.is_full(traffic, context) && (!traffic.is_scouting || self.has_confirmed_cap()) {
            // After a silence one more call goes, to test whether the calls in flight compete with it at all.
            let trial = (self.live_narrowing(context.now))
                .map_or(Trial::begin(context.now), |narrowing| narrowing.trial);
            let silence = context.timing.scout_interval() * (1 << trial.confirmations());
            let until = self.silent_since + silence.min(MAX_SILENCE);
            wait.by_guess(
                until,
                self.silent_since,
                trial,
                Reason::Concurrency,
                Part::Scope,
            );
        }
    }

    /// Returns whether the call goes although the window is full.
    pub fn on_send(&mut self, traffic: Traffic, context: Context<'_>) -> bool {
        if self
            .narrowing
            .take_if(|narrowing| !narrowing.trial.is_alive(FIRST_LIFE, context.now))
            .is_some()
        {
            self.width = self.width.max(FIRST_WIDTH + 1);
        }
        let is_over = self.is_full(traffic, context);
        if is_over && self.narrowing.is_none() {
            self.width = self.width.saturating_add(traffic.in_flight);
        }
        if is_over || traffic.in_flight == 0 {
            self.silent_since = context.now;
        }
        is_over
    }
}

/// Learning from answers.
impl ConcurrencyWindow {
    /// `in_flight` includes the call.
    pub fn on_accepted(&mut self, permit: &Permit, in_flight: u32, now: Time) {
        self.silent_since = now;
        self.peak = (self.peak - PEAK_DECAY).max(permit.level as f32);
        if permit.is_over_cap {
            self.width = self.width.max(permit.level);
        }
        // Only a window that is in use shows that the host bears it.
        let is_in_use = permit.level.max(in_flight) >= self.width - self.width / 4;
        self.progress += u32::from(is_in_use || self.narrowing.is_none());
        if self.progress >= self.calls_to_grow(now - permit.departed) {
            self.width = self.width.saturating_add(1);
            self.progress = 0;
        }
    }

    /// Quickly up to just under the ceiling, slowly through it, and quickly again once it proves gone.
    fn calls_to_grow(&self, took: Duration) -> u32 {
        let ceiling = self
            .narrowing
            .and_then(|narrowing| narrowing.ceiling.zip(Some(narrowing.trial)));
        match ceiling {
            Some((ceiling, trial)) if self.width + 1 == ceiling => MAX_PATIENCE
                .min(FIRST_PATIENCE << trial.confirmations())
                .saturating_mul(self.width.max(2)),
            Some((ceiling, _)) if (ceiling..=ceiling + 1).contains(&self.width) => self.width,
            _ if !took.is_zero() && took < QUICK && self.width < 2 * FIRST_WIDTH => self.width,
            _ => 1,
        }
    }

    /// Whether the call had more company than the host has been accepting.
    pub fn was_crowded(&self, permit: &Permit) -> bool {
        let ceiling = self.narrowing.and_then(|narrowing| narrowing.ceiling);
        permit.is_over_cap
            || permit.level as f32 > self.peak.max(1.0) + 0.5
            || ceiling.is_some_and(|ceiling| permit.level >= ceiling)
    }

    /// `has_pace` if a pace is kept, which is then the likelier cause.
    pub fn on_refused(&mut self, permit: &Permit, cause: Cause, has_pace: bool, now: Time) {
        let level = permit.level;
        self.silent_since = now;
        match cause {
            Cause::Unknown => {
                (self.refusals, self.width_before) = (1, self.width);
                self.doubt_ceiling(level);
                if self.was_crowded(permit) {
                    self.narrow(level, has_pace, now);
                }
            }
            Cause::ScoutTooSoon if permit.is_over_cap => self.narrow(level, has_pace, now),
            Cause::ScoutTooSoon => self.doubt_ceiling(level),
            Cause::SameBurst => {
                self.refusals = self.refusals.saturating_add(1);
                if self.refusals == 2 && (self.narrowing.is_none() || self.width >= level) {
                    self.narrow(level, has_pace, now);
                }
                if let Some(narrowing) = &mut self.narrowing {
                    narrowing.ceiling = narrowing
                        .ceiling
                        .map(|ceiling| ceiling.min(level))
                        .filter(|ceiling| *ceiling > 1);
                }
            }
            Cause::Explained | Cause::Incidental => {}
        }
    }

    /// A refusal well under the ceiling has another cause, which may have been that at the ceiling too.
    fn doubt_ceiling(&mut self, level: u32) {
        match &mut self.narrowing {
            Some(Narrowing { ceiling, .. })
                if ceiling.is_none_or(|ceiling| level > ceiling / 2) => {}
            Some(narrowing) if narrowing.trial.is_confirmed() => narrowing.trial.weaken(),
            Some(narrowing) => narrowing.ceiling = None,
            None => {}
        }
    }

    fn narrow(&mut self, level: u32, has_pace: bool, now: Time) {
        let may_be_cap = (!has_pace || self.has_confirmed_cap()) && level > 1;
        self.progress = 0;
        match &mut self.narrowing {
            Some(Narrowing {
                ceiling: Some(ceiling),
                trial,
            }) if may_be_cap && (*ceiling..=*ceiling + 1).contains(&level) => {
                trial.confirm(now);
                self.width = *ceiling - 1;
            }
            narrowing => {
                *narrowing = Some(Narrowing {
                    ceiling: may_be_cap.then_some(level),
                    trial: Trial::begin(now),
                });
                self.width = NARROWED_WIDTH;
            }
        }
    }

    /// If most calls around the burst were accepted, it is too little to narrow the window for. Only the ceiling is kept, for a
    /// second refusal there to confirm.
    pub fn on_recovery(&mut self, was_isolated: bool) {
        if let Some(narrowing) = self
            .narrowing
            .filter(|narrowing| was_isolated && !narrowing.trial.is_confirmed())
        {
            self.width = self.width_before.max(narrowing.ceiling.unwrap_or(0) + 2);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::testing::*;

    #[test]
    fn it_grows_to_just_under_the_ceiling_quickly_and_tries_that_ever_more_rarely() {
        let mut window = ConcurrencyWindow::default();
        window.narrow(9, false, at(0.0));
        assert_eq!(
            (window.cap(at(299.0)), window.cap(at(300.0))),
            (Some(1), None)
        );
        assert_eq!(window.calls_to_grow(secs(0.1)), 1);
        for patience in [16, 32, 64, 75] {
            window.narrow(9, false, at(0.0));
            assert_eq!(
                (window.width, window.calls_to_grow(secs(0.1))),
                (8, patience * 8)
            );
        }
    }

    #[test]
    fn refusals_well_under_the_ceiling_take_it_away() {
        let mut window = ConcurrencyWindow::default();
        (0..2).for_each(|_| window.narrow(9, false, at(0.0)));
        let ceilings = [5, 4, 4].map(|level| {
            window.doubt_ceiling(level);
            window.narrowing.unwrap().ceiling
        });
        assert_eq!(ceilings, [Some(9), Some(9), None]);
    }
}
