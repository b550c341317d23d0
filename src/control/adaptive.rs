//! The usual controller. It lets calls go freely until refusals suggest a pace or a cap, and then tests those.

use std::time::Duration;

#[cfg(feature = "redis")]
use super::pace::ScopeTally;
use super::{
    concurrency::ConcurrencyWindow,
    controller::{Cause, Controller, Outcome, Recovery, Traffic},
    pace::PaceFinder,
};
use crate::{
    base::Time,
    model::{Call, Context, Denial, Permit, Wait, snapshot::Snapshot},
};

#[derive(Debug, Default)]
pub(super) struct Adaptive {
    window: ConcurrencyWindow,
    pace: PaceFinder,
}

impl Controller for Adaptive {
    fn check(
        &self,
        call: &Call,
        traffic: Traffic,
        context: Context<'_>,
        wait: &mut Wait,
    ) -> Result<(), Denial> {
        self.window.check(traffic, context, wait);
        self.pace.check(call, traffic, context, wait);
        Ok(())
    }

    fn on_send(&mut self, permit: &mut Permit, traffic: Traffic, context: Context<'_>) {
        permit.is_over_cap = self.window.on_send(traffic, context);
        permit.gap = permit.gap.max(self.pace.on_send(traffic, context));
    }

    fn on_end(
        &mut self,
        permit: &Permit,
        outcome: Outcome,
        in_flight: u32,
        _: u64,
        context: Context<'_>,
    ) {
        let (now, has_pace) = (context.now, self.pace.is_kept(context.now));
        let was_crowded =
            outcome == Outcome::Refused(Cause::Unknown) && self.window.was_crowded(permit);
        self.pace.on_end(permit, outcome, was_crowded, now);
        match outcome {
            Outcome::Accepted | Outcome::ServerError => {
                self.window.on_accepted(permit, in_flight, now)
            }
            Outcome::Refused(cause) => self.window.on_refused(permit, cause, has_pace, now),
            Outcome::Unsent | Outcome::Dropped | Outcome::Failed => {}
        }
    }

    fn on_recovery(&mut self, recovery: Recovery, now: Time) -> bool {
        self.window
            .on_recovery(self.pace.is_burst_isolated(recovery));
        self.pace
            .on_recovery(recovery, self.window.has_confirmed_cap(), now)
    }

    fn gap(&self, _: bool, now: Time) -> Duration {
        self.pace.gap(now)
    }

    fn cap(&self, now: Time) -> Option<u32> {
        self.window.cap(now)
    }

    fn save(&self, snapshot: &mut Snapshot) {
        self.pace.save(snapshot);
    }

    fn adopt(&mut self, snapshot: &Snapshot, now: Time) {
        self.pace.adopt(snapshot, now);
    }

    #[cfg(feature = "redis")]
    fn hear(&mut self, heard: ScopeTally<'_>, now: Time) {
        self.pace.hear(heard, now);
    }
}
