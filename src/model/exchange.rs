//! What a host's rules ask of a store that several clients share, what they tell it, and what it replies.
//!
//! The store keeps one counter for each [`Part`]. It grants a call all that the call needs, or defers it.

#![cfg_attr(
    not(feature = "redis"),
    allow(dead_code, reason = "only Redis shares a host")
)]

use std::time::Duration;

use super::{
    part::{Part, Scope},
    snapshot::{Account, Holder, NarrowAccount, Snapshot, Spending},
    wait::Reason,
};
use crate::base::{Reset, Span, Time};

/// Names one counter.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Counter {
    pub scope: Scope,
    pub part: Part,
    /// Set for a [`Part::Account`].
    pub holder: Option<Holder>,
}

impl Counter {
    pub fn of(part: Part, scope: Scope) -> Counter {
        Counter {
            scope: if part == Part::Host {
                Scope::NONE
            } else {
                scope
            },
            part,
            holder: None,
        }
    }

    pub fn of_account(holder: Holder) -> Counter {
        Counter {
            scope: holder.scope.unwrap_or_default(),
            part: Part::Account(holder.account_id()),
            holder: Some(holder),
        }
    }
}

/// A call that the rules have admitted, if the store agrees.
#[derive(Clone, Debug)]
pub(crate) struct Ask {
    /// The sequence number of its permit.
    pub seq: u64,
    pub scope: Scope,
    /// The store's version of the scope's snapshot when we last had it. It is `None` before the first reply.
    pub version: Option<u64>,
    pub is_bulk: bool,
    pub deadline: Time,
    pub needs: Vec<Need>,
}

/// What a call needs of one counter. Each condition that is set must hold.
#[derive(Clone, Debug)]
pub(crate) struct Need {
    pub counter: Counter,
    pub cost: i64,
    /// At most this much counts at once, the call included.
    pub room: Option<i64>,
    /// How long the call counts. Without it, the call counts while it is in flight.
    pub span: Option<Span>,
    /// The least time from this call to the next.
    pub gap: Duration,
    /// The call is deferred for this long in any case. It is still put to the store, so that the worker has a place in line.
    pub fallback_wait: Duration,
    /// One call goes at a time until one has been accepted, as always after a hold.
    pub needs_scout: bool,
    pub credit: Option<CreditTerms>,
    /// Some spending is known to count, so the store has lost the counter if it has none.
    pub is_in_use: bool,
    /// The limit applies to all calls, so whatever any limit of its unit has recorded for the key counts under it too.
    pub counts_all_calls: bool,
    /// The limit is for all scopes together, or the policy has none.
    pub covers_all_scopes: bool,
}

impl Need {
    pub fn new(counter: Counter, cost: i64) -> Need {
        Need {
            counter,
            cost,
            room: None,
            span: None,
            gap: Duration::ZERO,
            fallback_wait: Duration::ZERO,
            needs_scout: false,
            credit: None,
            is_in_use: false,
            counts_all_calls: false,
            covers_all_scopes: false,
        }
    }
}

/// How a call may use the credit of a stated quota. Each span is counted from when the quota was last stated.
#[derive(Clone, Copy, Debug)]
pub(crate) struct CreditTerms {
    /// The most that the quota holds.
    pub size: i64,
    /// The least that the call may cost. The need's own cost is what is set aside for it.
    pub least_cost: i64,
    /// What the call must leave unspent.
    pub reserve: i64,
    /// The time that one unit stands for at the quota's steady rate.
    pub steady: Duration,
    /// A guess says that a scout would be refused before this.
    pub least_wait: Duration,
    /// A scout goes after this, whatever the reset.
    pub longest_wait: Duration,
}

/// What an answer stated of a quota.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Count {
    pub remaining: i64,
    pub reset: Option<Reset>,
    /// When there is more, if the server rounds its resets up.
    pub aim: Option<Time>,
    /// What the call is believed to have taken.
    pub cost: i64,
    /// The quota's window is at least this long.
    pub window: Option<Duration>,
    /// The time that one unit takes to come back, if the quota is believed to come back bit by bit.
    pub refill: Option<Duration>,
}

/// How an attempt ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum End {
    Unsent,
    /// It left and had no answer.
    Unanswered,
    Accepted,
    Refused,
}

/// Something that the store must hear.
#[derive(Clone, Debug)]
pub(crate) enum Update {
    /// A stream keeps its place in the scope until [`Update::StreamEnded`].
    Ended {
        seq: u64,
        end: End,
        is_stream: bool,
        counts: Vec<(Counter, Count)>,
    },
    /// The call has a place in the scope, of which the store may have no lease.
    InFlight {
        seq: u64,
        scope: Scope,
    },
    StreamEnded {
        seq: u64,
    },
    /// `streak` is how many bursts of refusals have come in a row.
    Held {
        counter: Counter,
        until: Time,
        streak: u32,
    },
    /// Spending that the store did not grant. A negative amount is given back.
    Spent(Account),
    /// The account has this much at least.
    AtLeast(Account),
    /// The quota has this much credit at most.
    AtMost(Counter, Count),
    /// The scope's snapshot has something new that others need.
    Learned(Scope),
    /// The user has reset the host.
    Reset,
}

/// All that a store replies in one exchange.
#[derive(Debug, Default)]
pub(crate) struct Reply {
    /// Someone else has reset the host.
    pub was_reset: bool,
    /// By the sequence number of each ask, in their order.
    pub rulings: Vec<(u64, Ruling)>,
    pub tallies: Vec<Tally>,
    pub scopes: Vec<ScopeNews>,
    pub narrow_accounts: Vec<NarrowAccount>,
}

/// What others have learned of one scope.
#[derive(Debug)]
pub(crate) struct ScopeNews {
    pub scope: Scope,
    /// The version of its snapshot, and that snapshot if we did not have it.
    pub version: u64,
    pub stored: Option<Snapshot>,
    /// What an earlier release had learned, of which the store has yet to be told.
    pub imported: Option<Snapshot>,
}

/// The store's word on one [`Ask`].
#[derive(Clone, Copy, Debug)]
pub(crate) enum Ruling {
    Granted {
        not_before: Time,
    },
    Deferred(Deferral),
    /// It was not judged, and is to be decided again.
    Returned,
}

/// Calls that need `cost` or more of this part need not ask before `until`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Deferral {
    pub part: Part,
    pub cost: i64,
    pub reason: Reason,
    pub until: Time,
    /// Nothing that happens meanwhile lets them go before this.
    pub at_least: Time,
}

/// A counter as the store has it.
#[derive(Clone, Debug)]
pub(crate) struct Tally {
    pub counter: Counter,
    pub held_until: Time,
    pub streak: u32,
    /// When each amount that still counts expires.
    pub expiries: Spending,
    /// All that was granted to anyone, before this exchange and with it.
    pub granted_before: Granted,
    pub granted: Granted,
    /// When the scout left that ended the last hold, and the amount that had been granted with it.
    pub reopened: Option<(Time, i64)>,
    pub quota: Option<QuotaTally>,
}

/// Running totals. A call that never left is not in the amount, and for a scope neither is one that was refused.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Granted {
    pub calls: i64,
    pub amount: i64,
}

impl Granted {
    /// How much these totals are beyond the `earlier` ones.
    pub fn since(self, earlier: Granted) -> Granted {
        Granted {
            calls: self.calls.saturating_sub(earlier.calls).max(0),
            amount: self.amount.saturating_sub(earlier.amount),
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct QuotaTally {
    pub credit: i64,
    pub remaining: i64,
    /// How many calls have been answered since the quota was last refilled.
    pub answered: i64,
    pub in_flight: i64,
    pub stated_at: Time,
    pub reset: Option<Time>,
    /// One of our counts lay below the credit, as when someone outside spends the quota.
    pub has_fallen: bool,
}
