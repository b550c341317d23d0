//! How many calls a host bears at once.

use std::time::Duration;

/// Where answers come this quickly, more calls in flight gain little and are all refused together. So the cap
/// grows at a fraction of its usual speed over the first calls, and again after each hold.
const QUICK: Duration = Duration::from_millis(10);
const GENTLE_CALLS: u32 = 64;
const GENTLE_STEP: u32 = 8;
const FIRST_CAP: u32 = 8;
/// In round trips.
const FIRST_PATIENCE: u32 = 6;
const MAX_PATIENCE: u32 = 75;

#[derive(Clone, Debug)]
#[cfg_attr(feature = "redis", derive(serde::Serialize, serde::Deserialize))]
pub(super) struct Crowd {
    cap: u32,
    halved: bool,
    /// The fewest calls in flight at which the last burst refused one.
    ceiling: u32,
    /// Round trips before the ceiling is tried again.
    patience: u32,
    /// Calls accepted with the cap in use since it last changed.
    progress: u32,
    /// Calls accepted since the last hold.
    accepted: u32,
    /// The average number in flight when an accepted call left.
    usual_level: f32,
    /// The host has answered within `QUICK`.
    is_quick: bool,
}

impl Default for Crowd {
    fn default() -> Crowd {
        // The first scout's answer makes it `FIRST_CAP`.
        let cap = FIRST_CAP - 1;
        Crowd {
            cap,
            halved: false,
            ceiling: 0,
            patience: 0,
            progress: 0,
            accepted: 0,
            usual_level: 1.0,
            is_quick: false,
        }
    }
}

impl Crowd {
    /// A host that states its budget is capped only once it has refused for some other reason.
    pub fn cap(&self, has_budget: bool) -> u32 {
        let held_back = if self.is_quick && self.accepted < GENTLE_CALLS {
            self.accepted.saturating_sub(1) - self.accepted / GENTLE_STEP
        } else {
            0
        };
        match (self.halved, has_budget) {
            // After a hold the cap is approached from below: the limit may have barely begun to refill.
            (true, _) => self.cap.min(self.accepted.saturating_add(1) - held_back),
            (false, false) => self.cap - held_back,
            (false, true) => u32::MAX,
        }
    }

    pub fn halved_cap(&self) -> Option<u32> {
        self.halved.then_some(self.cap)
    }

    /// A scout interval passed without an answer.
    pub fn on_silence(&mut self) {
        if !self.halved {
            self.cap = self.cap.saturating_add(1);
        }
    }

    pub fn on_accepted(&mut self, level: u32, in_flight: u32, took: Duration, stays_halved: bool) {
        self.is_quick |= !took.is_zero() && took < QUICK;
        self.usual_level += (level as f32 - self.usual_level) / 4.0;
        self.accepted = self.accepted.saturating_add(1);
        if !self.halved {
            self.cap = self.cap.saturating_add(1);
        } else if !stays_halved && level.max(in_flight) >= self.cap.div_ceil(2) + self.cap / 4 {
            self.progress += 1;
            if self.progress >= self.progress_needed() {
                (self.cap, self.progress) = (self.cap + 1, 0);
            }
        }
    }

    /// Quickly up to just under the ceiling, slowly through it, and quickly again once it proves gone.
    fn progress_needed(&self) -> u32 {
        match (self.cap + 1).checked_sub(self.ceiling) {
            Some(0) => self.patience.saturating_mul(self.cap.max(2)),
            Some(1..=2) if self.ceiling > 1 => self.cap,
            _ if self.accepted <= self.cap => self.cap,
            _ => 1,
        }
    }

    /// Whether a refusal came with more in flight than the host has been accepting.
    pub fn was_crowded(&self, level: u32) -> bool {
        level as f32 > self.usual_level + 0.5
    }

    /// Where a pace is kept, the pace is the likely cause, so the cap grows back unchecked.
    pub fn on_burst(&mut self, level: u32, in_flight: u32, is_paced: bool) {
        let same_ceiling = self.halved && level.abs_diff(self.ceiling) <= 1;
        self.patience = if same_ceiling {
            (self.patience * 3).min(MAX_PATIENCE)
        } else {
            FIRST_PATIENCE
        };
        self.cap = (level.max(in_flight) / 2).max(1);
        (self.halved, self.ceiling, self.progress, self.accepted) =
            (true, if is_paced { 0 } else { level }, 0, 0);
    }

    pub fn on_recovery(&mut self) {
        self.accepted = 0;
    }

    pub fn on_same_burst(&mut self, level: u32) {
        self.ceiling = self.ceiling.min(level);
    }
}
