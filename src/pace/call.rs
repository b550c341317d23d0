//! What the rules are told about a call, and the ticket that they give each attempt.

use std::time::Duration;

use smallvec::SmallVec;

use super::{Time, budget::Charge};
use crate::{
    headers::Signals,
    headers::{Id, Unit},
};

/// Counts and costs are cut to this, so that sums of them cannot overflow.
pub(crate) const MAX_AMOUNT: u64 = 1 << 48;

pub(crate) fn amount(count: u64) -> i64 {
    count.min(MAX_AMOUNT) as i64
}

/// The costs that a call states, by unit.
pub(crate) type Costs = SmallVec<[(Id, u64); 2]>;

#[derive(Clone, Debug)]
pub(crate) struct Call {
    pub route: Id,
    pub bulk: bool,
    pub costs: Costs,
    pub history: History,
}

impl Call {
    pub(super) fn stated_cost(&self, unit: Id) -> Option<i64> {
        self.costs
            .iter()
            .find(|(id, _)| *id == unit)
            .map(|(_, cost)| amount(*cost))
    }
}

/// A call's refusals so far.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct History {
    pub refusals: u32,
    /// How many of them were its own fault and not the host's.
    pub own: u32,
    /// The host's next sequence number at the time of the first.
    pub since: u64,
}

/// The recent average cost in one unit, for calls that state none.
#[derive(Clone, Copy, Debug, Default)]
#[cfg_attr(feature = "redis", derive(serde::Serialize, serde::Deserialize))]
pub(super) struct AverageCost(f64);

impl AverageCost {
    pub fn record(&mut self, cost: f64) {
        self.0 = if self.0 == 0.0 {
            cost
        } else {
            self.0 + (cost - self.0) / 8.0
        };
    }

    /// A request counts as one unless it says otherwise. A guess never exceeds `limit`.
    pub fn of(self, call: &Call, unit: Id, limit: i64) -> i64 {
        call.stated_cost(unit)
            .unwrap_or_else(|| self.guess(unit, limit))
    }

    pub fn guess(self, unit: Id, limit: i64) -> i64 {
        if unit == Unit::REQUESTS.id() {
            1
        } else {
            (self.0.round() as i64).min(limit).max(1)
        }
    }
}

/// Permission for one attempt, and what was known when it was given.
#[derive(Clone, Debug)]
pub(crate) struct Ticket {
    pub(super) generation: u32,
    /// Its place among all the host's attempts.
    pub(super) seq: u64,
    pub(super) route: Id,
    /// When it was admitted, and when it left.
    pub(super) at: Time,
    pub(crate) left: Time,
    /// Calls in flight when it left, itself included.
    pub(super) level: u32,
    /// The least time between the previous departure and this one.
    pub(super) gap: Duration,
    /// The last call to have left when this one was admitted.
    pub(super) follows: u64,
    pub(super) charges: SmallVec<[Charge; 4]>,
    /// What it was charged under each written limit.
    pub(super) written: SmallVec<[i64; 2]>,
}

/// A point in a host's traffic: a sequence number, and its time.
#[derive(Clone, Copy, Debug, Default)]
#[cfg_attr(feature = "redis", derive(serde::Serialize, serde::Deserialize))]
pub(super) struct Mark {
    pub seq: u64,
    pub at: Time,
}

impl Ticket {
    pub(super) fn mark(&self) -> Mark {
        Mark {
            seq: self.seq,
            at: self.at,
        }
    }

    /// Whether the moment of its departure goes into the state.
    #[cfg(feature = "redis")]
    pub fn is_timed(&self) -> bool {
        self.is_spaced() || !self.written.is_empty()
    }

    /// Whether its departure must be confirmed even if it leaves at once.
    pub fn is_spaced(&self) -> bool {
        !self.gap.is_zero()
    }
}

/// A response, as the rules see it.
#[derive(Clone, Debug)]
pub(crate) struct Answer {
    pub kind: AnswerKind,
    pub signals: Signals,
    /// The call has no attempt left after this one.
    pub is_last_attempt: bool,
    /// A random fraction below one.
    pub jitter: f64,
}

impl Answer {
    /// An answer that says nothing, which is all that is known of a redirect followed beneath the layer.
    #[inline]
    pub fn bare() -> Answer {
        Answer {
            kind: AnswerKind::Other,
            signals: Signals::default(),
            is_last_attempt: false,
            jitter: 0.0,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum AnswerKind {
    Success,
    /// A redirect or a client error: not refused, yet no proof that the host has stopped stating its quotas.
    Other,
    ServerError,
    /// Over a rate limit.
    Refused,
    /// Over the limit of the bucket that the response names.
    BucketEmpty,
    /// The host is down for a time, which says nothing about its budget.
    Unavailable,
}

impl AnswerKind {
    pub fn is_refusal(self) -> bool {
        matches!(
            self,
            AnswerKind::Refused | AnswerKind::BucketEmpty | AnswerKind::Unavailable
        )
    }
}
