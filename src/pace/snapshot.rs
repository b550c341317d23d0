//! A host's state as plain data, for stores to keep in formats of their own.
//!
//! [`Facts`] are what servers stated, what the user wrote and what was sent. No change to a guess alters them.
//! [`Guesses`] are the few beliefs that are worth handing to another run or worker. A store may drop them.

use std::time::Duration;

use super::{MAX_AMOUNT, Time};
pub(crate) use super::{
    call::Mark,
    log::Entry,
    quota::{Kind, Terms},
    reset::Reset,
};
use crate::headers::Id;

#[derive(Clone, Debug, Default)]
pub(crate) struct Snapshot {
    pub facts: Facts,
    pub guesses: Option<Guesses>,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Facts {
    /// Tells this history of the host from one that was lost. Tickets of another are not counted in it.
    pub generation: u32,
    /// The sequence number of the next attempt.
    pub next_seq: u64,
    /// The first sequence number since the user last reset the host.
    pub first_seq: u64,
    pub in_flight: u32,
    /// When the last call was admitted, and the one before it.
    pub last_admitted: Time,
    pub admitted_before: Time,
    /// The last call whose departure was confirmed.
    pub last_departed: Option<Mark>,
    /// The gap that the host asks for in its robots.txt.
    pub asked_gap: Duration,
    pub hold: Hold,
    pub budget: Budget,
    pub accounts: Vec<Account>,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Budget {
    pub quotas: Vec<Quota>,
    pub routes: Vec<Route>,
    /// Routes are known to draw on different quotas.
    pub routes_differ: bool,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Hold {
    pub until: Time,
    /// A hold up to here followed from a test of ours, so calls wait it out however long it is.
    pub provoked_until: Time,
    /// When the latest burst of refusals began.
    pub began: Mark,
    /// A call has been accepted since the start, or since the last hold.
    pub is_accepting: bool,
    pub scouts: Scouts,
    /// Bursts of refusals with no other answer between them.
    pub streak: u32,
    /// Calls that ran out of attempts in that streak.
    pub spent_calls: u32,
    /// One past the highest sequence number accepted.
    pub accepted_through: u64,
    /// A crawler gave the host up.
    pub is_abandoned: bool,
}

/// The scouts that are out.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Scouts {
    pub wave: u32,
    pub places: u32,
    pub first_seq: u64,
    pub next_wave: Time,
}

/// A quota that the host states.
#[derive(Clone, Debug)]
pub(crate) struct Quota {
    pub terms: Terms,
    /// An upper bound on the furthest reset that accepted answers have stated. Zero if they state none.
    pub longest_reset: Duration,
    pub held_until: Time,
    /// The host's next sequence number when the quota was first stated, and what each call in flight was charged.
    pub born_seq: u64,
    pub born_cost: i64,
    /// The last call charged to it.
    pub last_charged: Option<Mark>,
    pub ledger: Ledger,
    pub log: Log,
}

/// A quota's counts. `Ledger` and `Credit` in the `quota` module explain each.
#[derive(Clone, Debug, Default)]
pub(crate) struct Ledger {
    pub credit: i64,
    pub sent: i64,
    pub done: i64,
    pub remaining: i64,
    pub newest: Option<Mark>,
    pub stated_at: Time,
    pub reset: Option<Reset>,
    pub raised_from: u64,
    pub lowered_by: u64,
    pub scouts: Scouts,
}

/// Recent spending, oldest first.
#[derive(Clone, Debug, Default)]
pub(crate) struct Log {
    /// By the time of departure, for calls whose answer has not narrowed that down.
    pub departed: Vec<Entry>,
    /// By the latest time at which the server can have counted it.
    pub counted: Vec<Entry>,
}

/// The quotas that a route's answers state.
#[derive(Clone, Debug)]
pub(crate) struct Route {
    pub id: Id,
    /// `None` until its scout is answered.
    pub quotas: Option<Vec<Id>>,
    /// Its bucket is named after it, and so is no guess for other routes.
    pub is_special: bool,
    pub scouts: Scouts,
}

/// Spending under one written limit.
#[derive(Clone, Debug)]
pub(crate) struct Account {
    pub unit: Id,
    pub per: Duration,
    pub log: Log,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Guesses {
    pub pace: Option<Pace>,
    pub cycle: Cycle,
    pub cap: Option<Cap>,
    /// Calls accepted since the slow start began.
    pub accepted: u32,
    /// The gap under `Policy::crawler`.
    pub crawl_gap: Option<Duration>,
    /// When the pace or that gap allows the next call.
    pub next_slot: Time,
    /// When a call last left or was answered.
    pub last_active: Time,
}

/// The fields of this type and the next three are explained in the `guess` module.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Pace {
    pub gap: Duration,
    pub trial: Trial,
    pub depth: i64,
    pub kept: Duration,
    pub has_met_chance: bool,
    pub last_gap: Duration,
    pub first_gap: Duration,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Cycle {
    pub began: Option<Time>,
    pub accepted: i64,
    pub accepted_before: i64,
    pub recoveries: u8,
    pub first_refused: Option<Mark>,
    pub refusals: u32,
    pub last_scout: Option<Time>,
    pub was_crowded: bool,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Cap {
    pub cap: u32,
    pub ceiling: u32,
    pub progress: u32,
    pub trial: Trial,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Trial {
    pub confirmations: u8,
    pub since: Time,
}

/// Cuts a stored count to what the rules can compute with, since a store may hold anything.
pub(super) fn count(stored: i64) -> i64 {
    stored.clamp(0, MAX_AMOUNT as i64)
}
