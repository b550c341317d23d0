//! What an attempt is charged, and what is kept to settle that charge.

use crate::base::{Id, Time};

/// What one attempt was charged on one quota.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Charge {
    pub meter: Id,
    pub basis: Basis,
    pub cost: i64,
    /// It took the last of the credit, so later calls were to wait for the reset in any case.
    pub was_last: bool,
    /// The quota's running totals: sent with this call, and finished before it.
    pub sent: i64,
    pub done: i64,
    /// The quota's lowest count as the call left.
    pub witness: Option<Witness>,
    /// How many calls a store had granted to others on the quota by then. It wraps.
    pub others: u32,
    /// A store granted the call while others were in flight, whose answers we may not hear.
    pub has_company: bool,
}

impl Charge {
    /// Whether its call went without credit, as a scout.
    pub fn is_for_scout(&self) -> bool {
        matches!(self.basis, Basis::Reset | Basis::Test)
    }
}

/// Why a quota let a call go.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Basis {
    Credit,
    /// It is a scout, and takes the unit that a reset promised.
    Reset,
    /// It is a scout that only a guess expects to be accepted, or that goes to test one.
    Test,
    /// It is expected to cost nothing.
    Free,
    /// Its route was not known to draw on the quota, so it was charged only when it was answered.
    Unforeseen,
}

/// Whose call a count came with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Payer {
    pub route: Id,
    pub owner: Option<Id>,
}

/// A count that later calls' counts can be held against.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Witness {
    pub payer: Payer,
    pub remaining: i64,
    /// When its call left, and the soonest that its reset can be.
    pub departed: Time,
    pub until: Time,
}

/// What one attempt was charged under one limit.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Spent {
    pub unit: Id,
    pub account: Id,
    pub cost: i64,
    /// A store is not to grant it before this, because the worker still keeps to its fallback share.
    pub not_before: Time,
}
