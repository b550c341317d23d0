//! What a store says of the calls that others send. Every worker measures the same cycles from it. The one whose
//! scout ends a hold fits the pace to that cycle, and the others take its pace over.

use super::{PaceFinder, burst::Recovery};
use crate::{
    base::{Mark, Time},
    model::exchange::{Granted, Tally},
};

/// A scope's counter, beside what was known of it.
#[derive(Clone, Copy)]
pub(crate) struct ScopeTally<'a> {
    pub tally: &'a Tally,
    /// Its totals after our last exchange.
    pub earlier: Granted,
    /// The end of the last hold that we knew of.
    pub known_hold: Time,
    /// A gap has kept a call of this exchange waiting.
    pub was_spaced: bool,
}

impl PaceFinder {
    pub fn hear(&mut self, heard: ScopeTally<'_>, now: Time) {
        let ScopeTally {
            tally,
            earlier,
            known_hold,
            was_spaced,
        } = heard;
        let others = tally.granted_before.since(earlier);
        let idle = std::mem::take(&mut self.unconfirmed_idle);
        match others.calls {
            0 => self.cycles.on_idle(idle),
            _ => self.last_active = now,
        }
        if let Some(pace) = self.estimate.as_mut().filter(|_| was_spaced) {
            let calls = tally.granted.since(earlier).calls;
            pace.on_kept(
                pace.gap()
                    .saturating_mul(calls.try_into().unwrap_or(u32::MAX)),
            );
        }

        let reopened = tally
            .reopened
            .filter(|(_, amount)| *amount > earlier.amount);
        let mut refused = others.calls - others.amount;
        if refused > 0 && known_hold <= now && (tally.held_until > now || reopened.is_some()) {
            self.cycles.on_burst(
                Mark {
                    seq: u64::MAX,
                    at: now,
                },
                false,
            );
            refused -= 1;
        }
        if refused > 0 {
            self.cycles.on_same_burst();
        }
        let before_hold = reopened.map_or(0, |(_, amount)| {
            (amount - earlier.amount).min(others.amount)
        });
        self.cycles.add_calls(before_hold, now);
        if let Some((scouted, _)) = reopened {
            let recovery = Recovery {
                held_until: known_hold,
                scouted,
                held_from: 0,
            };
            self.cycles.on_recovery(recovery, self.estimate.is_some());
        }
        self.cycles.add_calls(others.amount - before_hold, now);
    }
}
