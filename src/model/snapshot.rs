//! A host's state as plain data, for stores to keep in formats of their own.
//!
//! [`Facts`] are what servers stated, what the user wrote and what was sent. No change to a guess alters them.
//! [`Guesses`] are the few beliefs that are worth handing to another run or worker. A store may drop them.

use std::time::Duration;

pub(crate) use super::{
    draw::{Counter, Draw},
    terms::{Kind, Terms},
};
use crate::base::{Id, Time};
pub(crate) use crate::base::{
    Mark, Reset, count,
    saved::{Entry, Log, Scouts, Trial},
};

#[derive(Clone, Debug, Default)]
pub(crate) struct Snapshot {
    pub facts: Facts,
    pub guesses: Option<Guesses>,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Facts {
    /// Tells this history of the host from one that was lost. Permits of another are not counted in it.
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
    pub barriers: Vec<Barrier>,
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
    /// These are guesses, so a store may drop them.
    pub costs: Vec<Cost>,
}

/// What a call on one route is thought to take from a quota: at most so many requests, or so much on average of another
/// unit.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Cost {
    pub route: Id,
    pub amount: i64,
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

/// The quotas that the answers on a route, or on a family of routes, state.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Route {
    pub id: Id,
    pub draws: Vec<Draw>,
    /// How many new routes of the family have turned out to draw on the same. Format 1 kept no such number, and
    /// its routes are taken as fully confirmed.
    pub confirmations: Option<u8>,
    /// No answer has told yet, so the draws are those of its family.
    pub is_assumed: bool,
    /// Which quotas it draws on depends on the first id in the path.
    pub varies_by_owner: bool,
}

impl Route {
    /// Format 1 of both stores has a route for each first segment of a path, or for each name that a policy gives.
    pub fn of_format_1(id: Id, quotas: impl IntoIterator<Item = Id>) -> Route {
        Route {
            id,
            draws: quotas.into_iter().map(Draw::shared).collect(),
            confirmations: None,
            is_assumed: false,
            varies_by_owner: false,
        }
    }
}

/// A hold on one route, or the scouts that are out for one. `Barrier` in the `quota` module explains the fields.
#[derive(Clone, Debug)]
pub(crate) struct Barrier {
    pub id: Id,
    pub held_until: Time,
    pub scouts: Scouts,
    pub answers_needed: u8,
}

/// Spending under one written limit, or under one value of its key.
#[derive(Clone, Debug)]
pub(crate) struct Account {
    pub id: Id,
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
    /// How long answers take, as that policy reckons it.
    pub crawl_answer_time: Option<Duration>,
    /// When the pace or that gap allows the next call.
    pub next_slot: Time,
    /// When a call last left or was answered.
    pub last_active: Time,
}

/// The fields of this type and the next three are explained in the `control` module.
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
