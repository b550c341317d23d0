//! What the guesses about a quota are shown of an answer.

use std::time::Duration;

use crate::base::{Reset, Time};

/// One answer's count of a quota, with what guesses need to judge it by.
#[derive(Clone, Copy, Debug)]
pub(in crate::quota) struct Evidence {
    pub remaining: i64,
    /// The quota's limit, or else the most that it has been seen to hold.
    pub size: i64,
    /// What the call is known to cost.
    pub cost: i64,
    /// The quota's window, stated or guessed.
    pub window: Duration,
    pub reset: Option<Reset>,
    /// The call was refused as over a limit.
    pub is_refusal: bool,
    pub retry_after: Option<Duration>,
    /// How many calls other workers had sent on the quota before this one. It wraps.
    pub others: u32,
    /// Other workers' calls were in flight beside it, so it may not be the first after a reset.
    pub has_company: bool,
    pub departed: Time,
    pub now: Time,
}

impl Evidence {
    /// Whether the call was refused because this quota was too low for it.
    pub fn is_shortage(&self) -> bool {
        self.is_refusal && self.remaining < self.cost.max(1)
    }
}
