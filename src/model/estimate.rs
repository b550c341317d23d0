//! How long a call is likely to wait, and what is ahead of it.

use foldhash::HashMap;
use std::time::Duration;

use super::{call::Call, part::Part, wait::Reason};
use crate::base::{Time, scale};

/// Waiting calls of one kind.
pub(crate) struct Ahead {
    /// One of them, with their average cost.
    pub call: Call,
    pub calls: usize,
    pub reason: Option<Reason>,
    /// They seem to have the same keys and owner.
    pub is_alike: bool,
}

/// When a call is likely to go, and what keeps it longest.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Estimate {
    pub until: Time,
    pub reason: Reason,
}

impl Estimate {
    pub fn raise(&mut self, until: Time, reason: Reason) {
        if until > self.until {
            *self = Estimate { until, reason };
        }
    }
}

/// What the calls ahead will take of each part.
#[derive(Clone, Default)]
pub(crate) struct Backlog(pub HashMap<Part, i64>);

impl Backlog {
    pub fn of(&self, part: Part) -> i64 {
        self.0.get(&part).copied().unwrap_or(0)
    }
}

/// The time to spend `amount` at `room` for each `period`, when the first `room` is there at once.
pub(crate) fn further_rounds(amount: i64, room: i64, period: Duration) -> Duration {
    scale(period, ((amount - 1).max(0) / room.max(1)) as f64)
}
