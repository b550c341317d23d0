//! What is worth carrying from one run to the next. This is the state file's format: change it only together
//! with its version.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Rules, State, Time, budget::BudgetMemory, written::Spending};

/// Times are by the wall clock.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Memory {
    pub held_until: Time,
    /// The discovered time between calls, in microseconds.
    gap: Option<u64>,
    budget: BudgetMemory,
    written: Vec<Spending>,
}

impl State {
    /// `None` if there is nothing to remember. `wall` is `now` by the wall clock.
    pub fn remember(&self, rules: &Rules, now: Time, wall: Time) -> Option<Memory> {
        let to_wall = |time: Time| {
            if time > now {
                wall + (time - now)
            } else {
                Time::PAST
            }
        };
        let memory = Memory {
            held_until: to_wall(self.hold.until),
            gap: self
                .discovery
                .found_gap(rules)
                .map(|gap| gap.as_micros() as u64),
            budget: self.budget.remember(to_wall),
            written: self.written.remember(now, to_wall),
        };
        let is_empty =
            memory.held_until == Time::PAST && memory.gap.is_none() && memory.written.is_empty();
        (!is_empty || self.budget.is_stated()).then_some(memory)
    }

    pub fn recall(&mut self, memory: &Memory, rules: &Rules, now: Time, wall: Time) {
        let from_wall = |time: Time| {
            if time > wall {
                now + (time - wall).min(rules.max_hold)
            } else {
                Time::PAST
            }
        };
        self.hold_until(from_wall(memory.held_until), now);
        if let Some(gap) = memory.gap {
            self.discovery
                .start_from(Duration::from_micros(gap).min(rules.max_hold), rules);
        }
        self.budget.recall(&memory.budget, now, from_wall);
        self.written.recall(&memory.written, rules, now, wall);
    }
}
